"""Gives each GPU its part of the nearest NICs of the job's fabric, and each worker its GPUs'."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from topomap.discovery.machine import Machine
from topomap.model.address import PciAddress
from topomap.model.cpuset import CpuSet
from topomap.model.errors import Notice, listing
from topomap.model.lazy import cached_property
from topomap.model.network import HPC, Nic
from topomap.model.parts import UNKNOWN_DISTANCE, PciDevice, nodes_of
from topomap.model.paths import PATH_KINDS
from topomap.network.fabric import DOWN, NO_ADDRESS, OTHER_NETWORK, WITHHELD, Fabric
from topomap.placement.matching import Matching
from topomap.placement.values import Placement

Distance = tuple[int, ...]  # only for comparing: the lesser is the nearer
_ON_A_SWITCH = PATH_KINDS.index("PXB")


class Choice(NamedTuple):
    """The NICs that a worker or a GPU gets."""

    names: tuple[str, ...]
    note: str = ""  # which nearer NIC was passed over, and why


class Network:
    """A machine's fabric, and the NICs that each GPU has in it.

    The choice is made for all of a machine's GPUs, so it does not depend on who asks.
    """

    def __init__(
        self, machine: Machine, users: Mapping[str, str], patterns: str | Sequence[str] | None
    ) -> None:
        """`users` are the variables that the user set, and `patterns` those of `--nics`."""
        self._machine = machine
        self._gpus = _gpu_addresses(machine)
        self._route = machine.paths.route
        # There may be many workers, and these functions depend only on their arguments.
        self.distance = cache(self._find_distance)
        self._node_distance = cache(self._find_node_distance)
        self._nearest = cache(self._find_nearest)
        self._choice_for_devices = cache(self._find_choice_for_devices)
        self.fabric = Fabric(machine, users, patterns, self._switch_mates, self._gpus)
        self.ports: dict[str, list[Nic]] = {}  # the fabric's ports, by the name of their device
        for nic in self.fabric.nics:
            self.ports.setdefault(nic.name, []).append(nic)

    def give(self, placement: Placement) -> Placement:
        """Return the placement with its NICs filled in."""
        names, note = self.choice(placement.pci, placement.cpus)
        reason = f"{placement.reason}; {note}" if note else placement.reason
        return placement._replace(nic=names[0] if names else None, nics=names, reason=reason)

    def choice(self, devices: tuple[PciAddress, ...], cpus: CpuSet) -> Choice:
        """Return the NICs of some devices or, if none is on the PCI bus, those nearest `cpus`."""
        if on_bus := tuple(a for a in devices if a in self._machine.hardware.pci_classes):
            return self._choice_for_devices(on_bus)
        return self._nearest(nodes_of(cpus, self._machine.numa_nodes))

    @cached_property
    def in_use(self) -> list[Nic]:
        """The ports that any of the machine's GPUs has: with no GPU, the whole fabric."""
        names = {name for own in self._names_by_gpu.values() for name in own} or self.ports
        return [nic for nic in self.fabric.nics if nic.name in names]

    def of_gpu(self, gpu: PciAddress) -> list[Nic]:
        """Return the ports that a GPU has."""
        return [nic for name in self._names_by_gpu.get(gpu, ()) for nic in self.ports[name]]

    def warnings(self, placements: Iterable[Placement]) -> Iterator[Notice]:
        """Yield the warnings about the fabric, and about the NICs of these workers' GPUs."""
        fabric = self.fabric
        yield from self._slow_nic_warnings()
        if doubtful := [nic.name for nic in self.in_use if nic in fabric.doubtful]:
            message = f"a GPU has no usable NIC on its switch, and gets {listing(doubtful, 3)}"
            yield Notice(
                "nic-fallback",
                f"{message}, which may be on another network; choose the NICs with --nics",
            )
        gpus = {gpu for placement in placements for gpu in placement.pci}
        yield from self._shared_rail_warnings(gpus)
        yield from self._lost_fabric_warnings()
        if fabric.unmatched:
            yield Notice("entry-skipped", f"--nics: no NIC matches {listing(fabric.unmatched, 3)}")

    def _slow_nic_warnings(self) -> Iterator[Notice]:
        """Warn of chosen NICs that are slower than the others, or than a NIC that is left out."""
        best = max((nic.rate or 0 for nic in self.in_use), default=0)
        if not best:
            return
        slow = [f"{nic.name} ({nic.rate:g})" for nic in self.in_use if nic.rate and nic.rate < best]
        if slow:
            message = f"the rail of {listing(slow, 3)} is slower than the others' {best:g} Gb/s"
            yield Notice(
                "nic-slow", f"{message}, and may hold the job back; to leave it out, use --nics"
            )
        for nic in self.fabric.every:
            cause = self.fabric.causes.get(nic)
            if cause in (OTHER_NETWORK, NO_ADDRESS) and (nic.rate or 0) > 2 * best:
                message = f"{nic.name} has {nic.rate:g} Gb/s and the chosen NICs {best:g}"
                yield Notice(
                    "nic-slow",
                    f"{message}, but it is not used, since it is {cause}; to use it, name it in "
                    "--nics",
                )
                break

    def _lost_fabric_warnings(self) -> Iterator[Notice]:
        """Warn if the machine has an HPC network, but the job gets a lesser one without asking."""
        causes = self.fabric.causes
        lost = [nic for nic in self.fabric.every if nic.kind in HPC and nic in causes]
        user_asked = any(causes[nic].endswith(("--nics", "UCX_NET_DEVICES")) for nic in lost)
        if lost and not user_asked and self.in_use and self.in_use[0].kind not in HPC:
            nic = min(lost, key=lambda nic: nic.up is False)  # Name a NIC that is up, if any is.
            message = f"{nic.name} is {causes[nic]}, so only {self.in_use[0].kind} is left"
            yield Notice("nic-fallback", message)

    def _shared_rail_warnings(self, gpus: set[PciAddress]) -> Iterator[Notice]:
        """Warn of each GPU that shares another's rail, unless the user left its own out."""
        fabric = self.fabric
        causes = fabric.causes
        gpus_on = Counter(name for names in self._names_by_gpu.values() for name in names)
        for gpu in self._gpus:
            if gpu not in gpus:
                continue
            own = [nic for nic in fabric.every if nic.kind in HPC and self._is_beside(gpu, nic)]
            lost = [f"{n.name} is {causes[n]}" for n in own if causes.get(n) in (DOWN, WITHHELD)]
            lacks_own_rail = bool(lost) or (fabric.expects_rails and not own)
            given = [nic for nic in self.of_gpu(gpu) if nic not in fabric.doubtful]
            is_given_a_rail = any(self._switch_mates(nic) for nic in given)
            shared = [nic.name for nic in given if gpus_on[nic.name] > 1 or nic not in own]
            if lacks_own_rail and is_given_a_rail and shared:
                cause = listing(lost, 2) if lost else "its own PCIe switch has no NIC"
                message = f"the GPU at {gpu} shares {shared[0]} with another GPU, since {cause}"
                yield Notice("nic-fallback", message)

    def _find_choice_for_devices(self, devices: tuple[PciAddress, ...]) -> Choice:
        """Return the NICs of some devices: a GPU's own, and for any other device the nearest."""
        names: dict[str, None] = {}
        notes = []
        for address in devices:
            nearest = self._nearest(address)
            names |= dict.fromkeys(self._names_by_gpu.get(address, nearest.names))
            notes.append(nearest.note)
        return Choice(tuple(names), next(filter(None, notes), ""))

    def _find_nearest(self, origin: PciAddress | tuple[int, ...]) -> Choice:
        """Return all the fabric's NICs that are nearest to a device, or to some NUMA nodes."""

        def distance(nic: Nic) -> Distance:
            if isinstance(origin, PciAddress):
                return min(self.distance(origin, address) for address in nic.addresses)
            adapters = (self._route(address)[0] for address in nic.addresses)
            return min(self._node_distance(origin, adapter.numa_nodes) for adapter in adapters)

        if not self.ports:
            return Choice(())
        distances = {name: distance(nics[0]) for name, nics in self.ports.items()}
        least = min(distances.values())
        causes = self.fabric.causes
        passed_over = [nic for nic in self.fabric.every if nic in causes and distance(nic) < least]
        names = tuple(name for name in distances if distances[name] == least)
        if isinstance(origin, PciAddress):
            names = self._in_domain(origin, names)
        if not passed_over:
            return Choice(names)
        nic = min(
            passed_over, key=lambda n: (distance(n), n.kind not in HPC, causes[n] == OTHER_NETWORK)
        )
        return Choice(names, f"{nic.name} is nearer, but {causes[nic]}")

    def _in_domain(self, gpu: PciAddress, names: tuple[str, ...]) -> tuple[str, ...]:
        """Narrow a GPU's nearest NICs to those in its PCI domain, if the domain means anything.

        Some machines show which NICs go with a GPU only by giving them a PCI domain together.
        """
        own = tuple(name for name in names if self.ports[name][0].addresses[0].domain == gpu.domain)
        if len(own) in (0, len(names)):
            return names
        nic = self.ports[own[0]][0].addresses[0]
        rivals = [g for g in self._gpus if self.distance(g, nic) == self.distance(gpu, nic)]
        # Where the GPUs all have one domain it tells nothing, and must not leave NICs idle.
        is_telling = len(rivals) <= len(own) or any(g.domain != gpu.domain for g in rivals)
        return own if is_telling else names

    @cached_property
    def _names_by_gpu(self) -> dict[PciAddress, list[str]]:
        """The names of each GPU's NICs."""
        if not self.ports:
            return {}
        nearest = [self._nearest(gpu).names for gpu in self._gpus]
        return dict(zip(self._gpus, _divide_nics(list(self.ports), nearest), strict=True))

    def _switch_mates(self, nic: Nic) -> set[PciAddress]:
        """Return the GPUs that are on the same PCIe switch as a NIC."""
        return {gpu for gpu in self._gpus if self._is_beside(gpu, nic)}

    def _is_beside(self, gpu: PciAddress, nic: Nic) -> bool:
        """Say whether a GPU and a NIC are on the same PCIe switch."""
        return any(self.distance(gpu, address)[0] <= _ON_A_SWITCH for address in nic.addresses)

    def _find_distance(self, one: PciAddress, other: PciAddress) -> Distance:
        """Return how far apart two devices are: by the kind of path, its bridges, and NUMA."""
        if one == other:
            return (-1,)
        ours, theirs = self._route(one), self._route(other)
        kind = self._machine.paths.pcie_kind(one, other)
        bridges = len(_bridges(ours) ^ _bridges(theirs)) if kind == "PXB" else 0
        by_nodes = self._node_distance(ours[0].numa_nodes, theirs[0].numa_nodes)
        return PATH_KINDS.index(kind), bridges, *by_nodes

    def _find_node_distance(self, one: tuple[int, ...], other: tuple[int, ...]) -> Distance:
        """Return how far apart two sets of nodes are: by firmware's distances, then by package."""
        nodes = self._machine.numa_nodes
        packages = self._machine.packages
        ours = [node for node in nodes if node.id in one]
        theirs = [node for node in nodes if node.id in other]
        distances = []
        for a, b in itertools.product(ours, theirs):
            steps = 0 if a is b else a.distances.get(b.id, UNKNOWN_DISTANCE)
            share_a_package = any(package & a.cpus and package & b.cpus for package in packages)
            distances.append((steps, not share_a_package))
        # A NIC whose node is not known comes after a NIC of the same node, and before the rest.
        return min(distances, default=(1, False))


def _gpu_addresses(machine: Machine) -> list[PciAddress]:
    """Return the addresses of the whole GPUs on the PCI bus or, with no GPU, the accelerators'."""
    on_bus = machine.hardware.pci_classes
    whole = [d for d in machine.catalog.devices if not d.parent and d.pci in on_bus]
    gpus = [device for device in whole if device.kind == "gpu"] or whole
    return [gpu.pci for gpu in gpus if gpu.pci]


def _divide_nics(names: Sequence[str], nearest: Sequence[tuple[str, ...]]) -> list[list[str]]:
    """Return each GPU's part of its `nearest` NICs. GPUs share NICs only if there are too few.

    The matching that divides cores among workers does this, with NICs in the place of cores.
    """
    distinct = {wanted: set(wanted) for wanted in nearest}
    blocks: dict[tuple[bool, ...], list[int]] = {}  # NICs, by which of `distinct` they are in
    for number, name in enumerate(names):
        membership = tuple(name in wanted for wanted in distinct.values())
        blocks.setdefault(membership, []).append(number)
    pool_of = {
        wanted: tuple(block for block, membership in enumerate(blocks) if membership[index])
        for index, wanted in enumerate(distinct)
    }
    pools = [pool_of[wanted] for wanted in nearest]
    matching = Matching(list(blocks.values()))

    # First each GPU gets one NIC, with as few GPUs on a NIC as can be.
    waiting = list(range(len(pools)))
    gpus_per_nic = 0
    while waiting:
        gpus_per_nic += 1
        waiting = [gpu for gpu in waiting if not matching.take(pools[gpu], 1, gpus_per_nic)]

    # Then the GPUs take the idle NICs in turn.
    counts = [1] * len(pools)
    growing = list(range(len(pools)))
    while growing:
        growing = [gpu for gpu in growing if matching.take(pools[gpu])]
        for gpu in growing:
            counts[gpu] += 1
    return [[names[number] for number in own] for own in matching.hand_out(pools, counts)]


def _bridges(route: list[PciDevice]) -> set[PciAddress]:
    return {device.address for device in route if device.is_bridge}
