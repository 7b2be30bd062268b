"""Chooses the one network that a job uses. It is the same for every rank of a machine."""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence

from topomap.discovery.machine import Machine
from topomap.model.address import PciAddress
from topomap.model.cpuset import CpuSet
from topomap.model.errors import PlanError, listing, quoted
from topomap.model.network import HPC, SOCKETS, Nic
from topomap.network.libraries import LIBRARIES, matches

DOWN, WITHHELD = "down", "withheld"
OTHER_NETWORK, NO_ADDRESS = "on another network", "without an address"


class Fabric:
    """`nics` are its members. `causes` says why each other NIC is not one."""

    def __init__(
        self,
        machine: Machine,
        users: Mapping[str, str],
        patterns: str | Sequence[str] | None,
        switch_mates: Callable[[Nic], set[PciAddress]],
        gpus: Sequence[PciAddress],
    ) -> None:
        """`users` are the user's variables. `switch_mates` gives the GPUs on a NIC's switch."""
        self._machine, self.settings = machine, _settings(machine, users)
        self.unmatched: list[str] = []  # the patterns that name nothing
        # One without a name stands in only where a partial copy or a container has no names.
        self.every = [nic for nic in machine.bus.nics if nic.is_named] or list(machine.bus.nics)
        wanted = self._wanted(patterns)
        self.causes = {nic: cause for nic in self.every if (cause := self._fault(nic, wanted))}
        nics = [nic for nic in self.every if nic not in self.causes]
        if addressed := [nic for nic in nics if nic.has_address is not False]:
            self.causes |= dict.fromkeys(set(nics).difference(addressed), NO_ADDRESS)
        nics = self._outermost(addressed or nics)
        tier = min(map(_tier, nics), default=0)
        nics = [nic for nic in nics if _tier(nic) == tier]
        # Dead rails count here, so that losing one does not let the storage adapters in.
        rails = {
            nic: mates for nic in self.every if _tier(nic) == tier and (mates := switch_mates(nic))
        }
        on_rails = [nic for nic in nics if nic in rails]
        served = set().union(*rails.values())
        has_rails = bool(on_rails) and set(gpus) <= served
        nics = self._widest(on_rails if has_rails else nics, lambda nic: nic.kind)
        main = set(self._without_side_ports(nics, rails))
        # A GPU's only rail stays, however slow.
        covered = set().union(*(rails.get(nic, ()) for nic in main))
        self.nics = [nic for nic in nics if nic in main or (has_rails and rails[nic] - covered)]
        # Where rails are the rule, any other adapter may be there for another purpose.
        self.expects_rails = tier == 0 and 2 * len(served) > len(gpus) and patterns is None
        self.doubtful = {nic for nic in self.nics if self.expects_rails and nic not in rails}
        others = set(self.every).difference(self.nics, self.causes)
        self.causes |= dict.fromkeys(others, OTHER_NETWORK)

    def _wanted(self, patterns: str | Sequence[str] | None) -> set[Nic]:
        if patterns is None:
            return set(self.every)
        text = patterns if isinstance(patterns, str) else ",".join(patterns)
        entries = [e.strip() for e in text.strip().removeprefix("^").split(",") if e.strip()]
        if not entries or any("^" in entry for entry in entries):
            raise PlanError(f"{quoted(text)} is not a list of NICs, such as mlx5_0,ib* or ^eth0")
        if entries[0].startswith("="):  # as in NCCL_IB_HCA, it goes for the whole list
            entries = ["=" + entry.removeprefix("=") for entry in entries]
        # An RDMA device also goes by the names of its interfaces.
        interfaces: dict[PciAddress, list[str]] = {}
        for nic in self.every:
            if not nic.port and not nic.members:
                interfaces.setdefault(nic.addresses[0], []).append(nic.name)

        def names(nic: Nic) -> Iterable[str]:
            yield from (nic.name, nic.label, nic.device or nic.name, *nic.members)
            yield from map(str, nic.addresses)
            yield from interfaces.get(nic.addresses[0], ()) if nic.port else ()

        found = {
            e: {n for n in self.every if any(matches(e, x) for x in names(n))} for e in entries
        }
        hits = set().union(*found.values())
        self.unmatched = [entry for entry in entries if not found[entry]]
        if wanted := set(self.every) - hits if text.strip().startswith("^") else hits:
            return wanted
        have = listing(list(dict.fromkeys(nic.name for nic in self.every)), 12)
        raise PlanError(f"--nics {quoted(text)} leaves no NIC: this machine has {have}")

    def _fault(self, nic: Nic, wanted: set[Nic]) -> str | None:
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
        """A bond or a VLAN stands for its members, and a physical function for its virtual ones."""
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
        """Gb/s. Where the port's was not recorded, that of its PCIe link stands in."""
        return nic.rate or 8 * (self._machine.link(nic.addresses[0]).bandwidth or 0)

    def _widest(self, nics: list[Nic], key: Callable[[Nic], object]) -> list[Nic]:
        """The group with the most bandwidth in all."""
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
        """A slow rail is the same model as the others. A management port is a lesser one."""

        def model(nic: Nic) -> object:
            pci = self._machine.bus.device(nic.addresses[0])
            return pci.vendor_id, pci.device_id

        if len(main := self._widest(nics, model)) == len(nics):
            return nics
        half = max(map(self._rate, main)) / 2
        fast = CpuSet().union(*(self._package(nic) for nic in main if self._rate(nic) > half))

        def is_side_port(nic: Nic) -> bool:
            if (rate := self._rate(nic)) == half:  # as a Grace's front-end adapter is
                return rate > 0 and nic not in rails and not fast.isdisjoint(self._package(nic))
            return 0 < rate < half

        return [nic for nic in nics if model(nic) == model(main[0]) or not is_side_port(nic)]

    def _package(self, nic: Nic) -> CpuSet:
        near = self._machine.bus.device(nic.addresses[0]).cpus
        return near.union(*(package for package in self._machine.packages if package & near))


def _tier(nic: Nic) -> int:
    return 0 if nic.kind in HPC else 2 if nic.kind == "wireless" else 1


def _settings(machine: Machine, users: Mapping[str, str]) -> dict[str, str]:
    """The libraries' variables that the user set, in the environment or in their files."""
    values = {name: setting.value for name, setting in machine.hints.settings.items()} | {**users}
    return {each.variable: values[each.variable] for each in LIBRARIES if each.variable in values}
