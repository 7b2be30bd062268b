"""Chooses the one network that a job uses. It is the same for every rank of a machine."""

from collections.abc import Callable, Container, Mapping, Sequence

from topomap.discovery.machine import Machine
from topomap.model.address import PciAddress
from topomap.model.cpuset import CpuSet
from topomap.model.errors import PlanError, listing, quoted
from topomap.model.network import HPC, SOCKETS, Nic
from topomap.network.libraries import LIBRARIES, matches

# Why a NIC is not in the fabric. Each completes the sentence "mlx5_0 is ...".
DOWN = "down"
WITHHELD = "withheld"
OTHER_NETWORK = "on another network"
NO_ADDRESS = "without an address"

# The tiers of networks, the best first.
_HPC_TIER, _WIRED_TIER, _WIRELESS_TIER = range(3)


class Fabric:
    """The NICs of the network that a job uses.

    A *rail* is a NIC that is on the same PCIe switch as a GPU.

    `every` has all the machine's NICs, and `nics` the fabric's. `causes` says why each other NIC
    is left out. `expects_rails` says that most GPUs have a rail, and then `doubtful` has the
    fabric's NICs that are no rails.
    """

    def __init__(
        self,
        machine: Machine,
        users: Mapping[str, str],
        patterns: str | Sequence[str] | None,
        switch_mates: Callable[[Nic], set[PciAddress]],
        gpus: Sequence[PciAddress],
    ) -> None:
        """`users` are the user's variables. `switch_mates` returns the GPUs on a NIC's switch."""
        self._machine = machine
        self.settings = _settings(machine, users)
        self.unmatched: list[str] = []  # the patterns that name nothing
        self.causes: dict[Nic, str] = {}
        # NICs without names count only where none has a name, as in a partial copy or a container.
        self.every = [nic for nic in machine.bus.nics if nic.is_named] or list(machine.bus.nics)

        usable = self._outermost(self._usable(patterns))
        tier = min(map(_tier, usable), default=_HPC_TIER)
        usable = [nic for nic in usable if _tier(nic) == tier]
        # Dead rails count here, so that losing one does not let the storage adapters in.
        mates = {nic: switch_mates(nic) for nic in self.every if _tier(nic) == tier}
        rails = {nic: beside for nic, beside in mates.items() if beside}
        served = set().union(*rails.values())
        self.nics = self._choose(usable, rails, all_have_rails=set(gpus) <= served)

        # Where rails are the rule, any other adapter may be there for another purpose.
        self.expects_rails = tier == _HPC_TIER and 2 * len(served) > len(gpus) and patterns is None
        self.doubtful = {nic for nic in self.nics if self.expects_rails and nic not in rails}
        others = set(self.every).difference(self.nics, self.causes)
        self.causes |= dict.fromkeys(others, OTHER_NETWORK)

    def _usable(self, patterns: str | Sequence[str] | None) -> list[Nic]:
        """Return the NICs that work and that the user wants. Note in `causes` why others do not."""
        wanted = self._wanted(patterns)
        for nic in self.every:
            if cause := self._fault(nic, wanted):
                self.causes[nic] = cause
        working = [nic for nic in self.every if nic not in self.causes]
        addressed = [nic for nic in working if nic.has_address is not False]
        if not addressed:
            return working
        self.causes |= dict.fromkeys(set(working).difference(addressed), NO_ADDRESS)
        return addressed

    def _choose(
        self, nics: list[Nic], rails: Mapping[Nic, set[PciAddress]], *, all_have_rails: bool
    ) -> list[Nic]:
        """Return the NICs of the kind with the most bandwidth, less its management ports.

        If every GPU has a rail, only rails count. `rails` has the GPUs beside each rail.
        """
        usable_rails = [nic for nic in nics if nic in rails]
        only_rails = all_have_rails and bool(usable_rails)
        nics = self._widest(usable_rails if only_rails else nics, lambda nic: nic.kind)
        main = set(self._without_side_ports(nics, rails))
        # A GPU's only rail stays, however slow.
        covered = set().union(*(rails.get(nic, ()) for nic in main))
        return [nic for nic in nics if nic in main or (only_rails and rails[nic] - covered)]

    def _wanted(self, patterns: str | Sequence[str] | None) -> set[Nic]:
        """Return the NICs that `--nics` leaves. Note in `unmatched` the patterns that name none."""
        if patterns is None:
            return set(self.every)
        text = patterns if isinstance(patterns, str) else ",".join(patterns)
        entries = _patterns_in(text)
        aliases = _aliases(self.every)
        named: set[Nic] = set()
        for entry in entries:
            hits = {nic for nic in self.every if any(matches(entry, a) for a in aliases[nic])}
            named |= hits
            if not hits:
                self.unmatched.append(entry)
        wanted = set(self.every) - named if text.strip().startswith("^") else named
        if not wanted:
            have = listing(list(dict.fromkeys(nic.name for nic in self.every)), 12)
            raise PlanError(f"--nics {quoted(text)} leaves no NIC: this machine has {have}")
        return wanted

    def _fault(self, nic: Nic, wanted: set[Nic]) -> str | None:
        """Return why a NIC cannot or may not be used, or None if it can."""
        if nic.up is False:
            return DOWN
        if nic.withheld:
            return WITHHELD
        for library in LIBRARIES:
            value = self.settings.get(library.variable)
            if value and nic.kind in library.narrows and not library.takes(value, nic):
                return f"left out by {library.variable}"
        return None if nic in wanted else "left out by --nics"

    def _outermost(self, nics: list[Nic]) -> list[Nic]:
        """Return the NICs that no other NIC among them stands for.

        A bond or a VLAN stands for its members, and a physical function for its virtual functions.
        """
        below = {member for nic in nics for member in nic.members}
        present = {(nic.addresses[0], nic.kind) for nic in nics}
        kept: dict[object, Nic] = {}
        for nic in nics:
            parent = self._machine.hardware.physical_function(nic.addresses[0])
            if nic.name not in below and (parent, nic.kind) not in present:
                # Of several VLANs on the same adapters, the first stays.
                kept.setdefault(nic.addresses if nic.members else nic, nic)
        return list(kept.values())

    def _rate(self, nic: Nic) -> float:
        """Return a NIC's Gb/s. Where the port's rate is unknown, its PCIe link's stands in."""
        return nic.rate or 8 * (self._machine.link(nic.addresses[0]).bandwidth or 0)

    def _widest(self, nics: list[Nic], key: Callable[[Nic], object]) -> list[Nic]:
        """Group the NICs by `key`, and return the group with the most bandwidth in all."""
        groups: dict[object, list[Nic]] = {}
        for nic in nics:
            groups.setdefault(key(nic), []).append(nic)
        if len(groups) < 2:
            return nics
        order = (*HPC, *SOCKETS)
        return max(
            groups.values(),
            key=lambda group: (
                sum(map(self._rate, group)),
                len(group),
                -order.index(group[0].kind),
            ),
        )

    def _without_side_ports(self, nics: list[Nic], rails: Container[Nic]) -> list[Nic]:
        """Return the NICs without management ports, which are of another model and slow.

        A NIC of the main model stays however slow it is: it is only a slow rail.
        """

        def model(nic: Nic) -> object:
            pci = self._machine.bus.device(nic.addresses[0])
            return pci.vendor_id, pci.device_id

        main = self._widest(nics, model)
        if len(main) == len(nics):
            return nics
        half = max(map(self._rate, main)) / 2
        fast = CpuSet().union(*(self._package(nic) for nic in main if self._rate(nic) > half))

        def is_side_port(nic: Nic) -> bool:
            rate = self._rate(nic)
            if rate == half:  # A Grace's front-end adapter has just half the rate.
                return rate > 0 and nic not in rails and not fast.isdisjoint(self._package(nic))
            return 0 < rate < half

        return [nic for nic in nics if model(nic) == model(main[0]) or not is_side_port(nic)]

    def _package(self, nic: Nic) -> CpuSet:
        """Return the CPUs of the packages that a NIC is near."""
        near = self._machine.bus.device(nic.addresses[0]).cpus
        return near.union(*(package for package in self._machine.packages if package & near))


def _patterns_in(text: str) -> list[str]:
    """Return the patterns in a value of `--nics`, without its leading "^"."""
    parts = text.strip().removeprefix("^").split(",")
    entries = [part.strip() for part in parts if part.strip()]
    if not entries or any("^" in entry for entry in entries):
        raise PlanError(f"{quoted(text)} is not a list of NICs, such as mlx5_0,ib* or ^eth0")
    if entries[0].startswith("="):  # As in NCCL_IB_HCA, a leading "=" goes for the whole list.
        return ["=" + entry.removeprefix("=") for entry in entries]
    return entries


def _aliases(nics: Sequence[Nic]) -> dict[Nic, list[str]]:
    """Return all the names by which `--nics` may mean each NIC."""
    interfaces: dict[PciAddress, list[str]] = {}
    for nic in nics:
        if not nic.port and not nic.members:
            interfaces.setdefault(nic.addresses[0], []).append(nic.name)
    aliases = {}
    for nic in nics:
        names = [nic.name, nic.label, nic.device or nic.name, *nic.members]
        names += map(str, nic.addresses)
        if nic.port:  # An RDMA device also goes by the names of its interfaces.
            names += interfaces.get(nic.addresses[0], ())
        aliases[nic] = names
    return aliases


def _tier(nic: Nic) -> int:
    if nic.kind in HPC:
        return _HPC_TIER
    return _WIRELESS_TIER if nic.kind == "wireless" else _WIRED_TIER


def _settings(machine: Machine, users: Mapping[str, str]) -> dict[str, str]:
    """Return the libraries' variables that the user set, in the environment or in their files."""
    values = {name: setting.value for name, setting in machine.hints.settings.items()}
    values.update(users)
    variables = [library.variable for library in LIBRARIES]
    return {variable: values[variable] for variable in variables if variable in values}
