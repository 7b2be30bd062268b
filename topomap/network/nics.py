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
from topomap.model.parts import PciDevice, nodes_of
from topomap.model.paths import PATH_KINDS
from topomap.network.fabric import DOWN, NO_ADDRESS, OTHER_NETWORK, WITHHELD, Fabric
from topomap.placement.matching import Matching
from topomap.placement.values import Placement

Distance = tuple[int, ...]
_ON_A_SWITCH = PATH_KINDS.index("PXB")


class Choice(NamedTuple):
    names: tuple[str, ...]
    note: str = ""  # which nearer NIC was passed over, and why


class Network:
    """The choice is made for all of a machine's GPUs, so it does not depend on who asks."""

    def __init__(
        self, machine: Machine, users: Mapping[str, str], patterns: str | Sequence[str] | None
    ) -> None:
        """`users` are the variables that the user set, and `patterns` those of `--nics`."""
        self._machine = machine
        whole = [
            d
            for d in machine.catalog.devices
            if not d.parent and d.pci in machine.hardware.pci_classes
        ]
        self._gpus = [d.pci for d in [d for d in whole if d.kind == "gpu"] or whole if d.pci]
        # Workers are many, and these depend only on their arguments.
        self._route, self._by_nodes = machine.paths.route, cache(self._node_distance)
        self.distance, self._near = cache(self._path_distance), cache(self._near_to)
        self._of_devices = cache(self._for_devices)
        self.fabric = Fabric(machine, users, patterns, self._switch_mates, self._gpus)
        self.ports: dict[str, list[Nic]] = {}  # the fabric's, by device
        for nic in self.fabric.nics:
            self.ports.setdefault(nic.name, []).append(nic)

    def give(self, placement: Placement) -> Placement:
        names, note = self.choice(placement.pci, placement.cpus)
        reason = f"{placement.reason}; {note}" if note else placement.reason
        return placement._replace(nic=names[0] if names else None, nics=names, reason=reason)

    def choice(self, devices: tuple[PciAddress, ...], cpus: CpuSet) -> Choice:
        """The NICs of some devices or, where none is on the PCI bus, those nearest to `cpus`."""
        if on_bus := tuple(a for a in devices if a in self._machine.hardware.pci_classes):
            return self._of_devices(on_bus)
        return self._near(nodes_of(cpus, self._machine.numa_nodes))

    @cached_property
    def in_use(self) -> list[Nic]:
        """The ports that any of the machine's GPUs has: with no GPU, the whole fabric."""
        names = {name for own in self._parts.values() for name in own} or self.ports
        return [nic for nic in self.fabric.nics if nic.name in names]

    def of_gpu(self, gpu: PciAddress) -> list[Nic]:
        return [nic for name in self._parts.get(gpu, ()) for nic in self.ports[name]]

    def warnings(self, placements: Iterable[Placement]) -> Iterator[Notice]:
        best = max((nic.rate or 0 for nic in self.in_use), default=0)
        if slow := [f"{n.name} ({n.rate:g})" for n in self.in_use if n.rate and n.rate < best]:
            message = f"the rail of {listing(slow, 3)} is slower than the others' {best:g} Gb/s"
            yield Notice("nic-slow", f"{message}, and may hold the job back; see --nics")
        fabric, causes = self.fabric, self.fabric.causes
        passed = (n for n in fabric.every if causes.get(n) in (OTHER_NETWORK, NO_ADDRESS))
        if best and (nic := next((n for n in passed if (n.rate or 0) > 2 * best), None)):
            message = f"{nic.name} has {nic.rate:g} Gb/s and the chosen NICs {best:g}"
            yield Notice("nic-slow", f"{message}, but it is {causes[nic]}; see --nics")
        if others := [nic.name for nic in self.in_use if nic in fabric.doubtful]:
            message = f"a GPU has no usable NIC on its switch, and gets {listing(others, 3)}"
            yield Notice("nic-fallback", f"{message}, perhaps of another network; see --nics")
        yield from self._borrowed({gpu for placement in placements for gpu in placement.pci})
        lost = [n for n in fabric.every if n.kind in HPC and n in causes]
        asked = any(causes[nic].endswith(("--nics", "UCX_NET_DEVICES")) for nic in lost)
        if lost and not asked and self.in_use and self.in_use[0].kind not in HPC:
            nic = min(lost, key=lambda nic: nic.up is False)
            message = f"{nic.name} is {causes[nic]}, so only {self.in_use[0].kind} is left"
            yield Notice("nic-fallback", message)
        if fabric.unmatched:
            yield Notice("entry-skipped", f"--nics: no NIC matches {listing(fabric.unmatched, 3)}")

    def _borrowed(self, gpus: set[PciAddress]) -> Iterator[Notice]:
        """For those of the GPUs that share another's rail, unless the user has left theirs out."""
        fabric, causes = self.fabric, self.fabric.causes
        users = Counter(name for names in self._parts.values() for name in names)
        for gpu in (gpu for gpu in self._gpus if gpu in gpus):
            own = [nic for nic in fabric.every if nic.kind in HPC and self._is_beside(gpu, nic)]
            lost = [f"{n.name} is {causes[n]}" for n in own if causes.get(n) in (DOWN, WITHHELD)]
            given = [nic for nic in self.of_gpu(gpu) if nic not in fabric.doubtful]
            is_rail = any(self._switch_mates(nic) for nic in given)
            shared = [nic.name for nic in given if users[nic.name] > 1 or nic not in own]
            if is_rail and shared and (lost or (fabric.expects_rails and not own)):
                cause = listing(lost, 2) if lost else "its switch has none"
                message = f"the GPU at {gpu} shares {shared[0]} with another, since {cause}"
                yield Notice("nic-fallback", message)

    def _for_devices(self, devices: tuple[PciAddress, ...]) -> Choice:
        names: dict[str, None] = {}
        notes = []
        for address in devices:
            nearest = self._near(address)
            names |= dict.fromkeys(self._parts.get(address, nearest.names))
            notes.append(nearest.note)
        return Choice(tuple(names), next(filter(None, notes), ""))

    def _near_to(self, origin: PciAddress | tuple[int, ...]) -> Choice:
        """All that are equally nearest to a device, or to some NUMA nodes."""

        def distance(nic: Nic) -> Distance:
            if isinstance(origin, PciAddress):
                return min(self.distance(origin, address) for address in nic.addresses)
            return min(self._by_nodes(origin, self._route(a)[0].numa_nodes) for a in nic.addresses)

        if not (distances := {name: distance(nics[0]) for name, nics in self.ports.items()}):
            return Choice(())
        least, causes = min(distances.values()), self.fabric.causes
        nearer = [nic for nic in self.fabric.every if nic in causes and distance(nic) < least]
        names = tuple(name for name, far in distances.items() if far == least)
        names = self._in_domain(origin, names) if isinstance(origin, PciAddress) else names
        if not nearer:
            return Choice(names)
        nic = min(
            nearer, key=lambda n: (distance(n), n.kind not in HPC, causes[n] == OTHER_NETWORK)
        )
        return Choice(names, f"{nic.name} is nearer, but {causes[nic]}")

    def _in_domain(self, gpu: PciAddress, names: tuple[str, ...]) -> tuple[str, ...]:
        """Some machines show which NICs go with a GPU only by giving them a PCI domain together."""
        own = tuple(name for name in names if self.ports[name][0].addresses[0].domain == gpu.domain)
        if len(own) in (0, len(names)):
            return names
        nic = self.ports[own[0]][0].addresses[0]
        rivals = [g for g in self._gpus if self.distance(g, nic) == self.distance(gpu, nic)]
        # Where the GPUs all have one domain it tells nothing, and must not leave NICs idle.
        is_telling = len(rivals) <= len(own) or any(g.domain != gpu.domain for g in rivals)
        return own if is_telling else names

    @cached_property
    def _parts(self) -> dict[PciAddress, list[str]]:
        """Each GPU's NICs. It shares one only if the nearest are fewer than their GPUs."""
        wanted = [self._near(gpu).names for gpu in self._gpus] if self.ports else []
        choices = {names: set(names) for names in wanted}
        names, blocks = list(self.ports), dict[tuple[bool, ...], list[int]]()
        for number, name in enumerate(names):
            blocks.setdefault(tuple(name in each for each in choices.values()), []).append(number)
        pool_of = {
            each: tuple(block for block, within in enumerate(blocks) if within[index])
            for index, each in enumerate(choices)
        }
        matching, pools = Matching(list(blocks.values())), [pool_of[each] for each in wanted]
        waiting, counts = list(range(len(pools))), [1] * len(pools)
        for level in itertools.count(1):  # one each, with as few GPUs on a NIC as can be
            if not (waiting := [n for n in waiting if not matching.take(pools[n], 1, level)]):
                break
        growing = list(range(len(pools)))
        while growing := [n for n in growing if matching.take(pools[n])]:  # then the idle ones
            for n in growing:
                counts[n] += 1
        parts = zip(self._gpus, matching.hand_out(pools, counts), strict=False)
        return {gpu: [names[number] for number in own] for gpu, own in parts}

    def _switch_mates(self, nic: Nic) -> set[PciAddress]:
        return {gpu for gpu in self._gpus if self._is_beside(gpu, nic)}

    def _is_beside(self, gpu: PciAddress, nic: Nic) -> bool:
        return any(self.distance(gpu, address)[0] <= _ON_A_SWITCH for address in nic.addresses)

    def _path_distance(self, one: PciAddress, other: PciAddress) -> Distance:
        if one == other:
            return (-1,)
        a, b = self._route(one), self._route(other)
        kind = self._machine.paths.pcie_kind(one, other)
        bridges = len(_bridges(a) ^ _bridges(b)) if kind == "PXB" else 0
        return PATH_KINDS.index(kind), bridges, *self._by_nodes(a[0].numa_nodes, b[0].numa_nodes)

    def _node_distance(self, one: tuple[int, ...], other: tuple[int, ...]) -> Distance:
        """By firmware's distances and, where those tie or are missing, by package."""
        nodes, packages = self._machine.numa_nodes, self._machine.packages
        pairs = itertools.product(*([n for n in nodes if n.id in ids] for ids in (one, other)))
        return min(
            (
                (
                    0 if a is b else a.distances.get(b.id, 256),
                    not any(package & a.cpus and package & b.cpus for package in packages),
                )
                for a, b in pairs
            ),
            default=(1, False),  # not known: after a NIC of the same node, and before the rest
        )


def _bridges(route: list[PciDevice]) -> set[PciAddress]:
    return {device.address for device in route if device.is_bridge}
