"""How the parts of the processors nest, going by their CPUs."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from topomap.discovery.selectors.names import REGIONS, counted_groups
from topomap.discovery.topology import Topology
from topomap.model.cpuset import CpuSet
from topomap.model.parts import cpus_near


class Part(NamedTuple):
    """One part of the processors, such as a package, a NUMA node or a core."""

    kind: str
    number: int
    cpus: CpuSet

    @property
    def name(self) -> str:
        return self.kind if self.kind == "machine" else f"{self.kind}:{self.number}"


class Hierarchy:
    """The tree of a machine's parts of some kinds.

    `parents` maps each part to the smallest part that has all its CPUs, and lists a parent before
    its children. A part that cuts across a NUMA node is left out.
    """

    def __init__(self, machine: Topology, kinds: Collection[str] = REGIONS) -> None:
        self.top = Part("machine", 0, machine.cpus)
        self.parents: dict[Part, Part] = {}
        self._parts_of_cpu = {cpu: [self.top] for cpu in machine.cpus}  # outermost first
        node_of_cpu = {cpu: node.cpus for node in machine.numa_nodes for cpu in node.cpus}
        parts = [part for kind in REGIONS if kind in kinds for part in _parts(machine, kind)]
        # The sort is stable, so parts with the same CPUs stay in the order of REGIONS.
        for part in sorted(parts, key=lambda part: -len(part.cpus)):
            touched = {node_of_cpu[cpu] for cpu in part.cpus if cpu in node_of_cpu}
            if not part.cpus:  # Only a NUMA node can be without CPUs.
                node = next(node for node in machine.numa_nodes if node.id == part.number)
                self.parents[part] = self.home(cpus_near(node, machine.numa_nodes))
            elif all(node <= part.cpus or part.cpus <= node for node in touched):
                self.parents[part] = self._smallest(part.cpus, REGIONS)
                for cpu in part.cpus:
                    self._parts_of_cpu[cpu].append(part)

    def home(self, cpus: CpuSet) -> Part:
        """Return the part under which memory or a device belongs that is near these CPUs."""
        return self._smallest(cpus, ("package", "numa"))

    def _smallest(self, cpus: CpuSet, kinds: Collection[str]) -> Part:
        """Return the smallest part of these kinds that has all these CPUs, or else the top."""
        if not cpus:
            return self.top
        for part in reversed(self._parts_of_cpu.get(cpus.first, ())):
            if part.kind in kinds and cpus <= part.cpus:
                return part
        return self.top


def _parts(machine: Topology, kind: str) -> Iterator[Part]:
    if kind == "numa":
        return (Part(kind, node.id, node.cpus) for node in machine.numa_nodes)
    if kind == "cpu":
        return (Part(kind, cpu, CpuSet([cpu])) for cpu in machine.cpus)
    return (Part(kind, number, cpus) for number, cpus in enumerate(counted_groups(machine, kind)))
