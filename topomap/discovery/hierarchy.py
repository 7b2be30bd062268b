"""How the parts of the processors nest, going by their CPUs."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING, NamedTuple

from topomap.discovery.selectors.names import REGIONS, counted_groups
from topomap.model.cpuset import CpuSet
from topomap.model.parts import cpus_near

if TYPE_CHECKING:
    from topomap.discovery.machine import Machine


class Part(NamedTuple):
    kind: str
    number: int
    cpus: CpuSet

    @property
    def name(self) -> str:
        return self.kind if self.kind == "machine" else f"{self.kind}:{self.number}"


class Hierarchy:
    """`parents` has each part of these kinds, after its parent: the smallest that has its CPUs."""

    def __init__(self, machine: Machine, kinds: Collection[str] = REGIONS) -> None:
        self.top = Part("machine", 0, machine.cpus)
        self.parents: dict[Part, Part] = {}
        self._holders = {cpu: [self.top] for cpu in machine.cpus}  # outermost first
        nodes = {cpu: node.cpus for node in machine.numa_nodes for cpu in node.cpus}
        parts = [part for kind in REGIONS if kind in kinds for part in _parts(machine, kind)]
        # The sort is stable, so parts with the same CPUs stay in the order of REGIONS.
        for part in sorted(parts, key=lambda part: -len(part.cpus)):
            touched = {nodes[cpu] for cpu in part.cpus if cpu in nodes}
            if not part.cpus:
                node = next(node for node in machine.numa_nodes if node.id == part.number)
                self.parents[part] = self.home(cpus_near(node, machine.numa_nodes))
            elif all(node <= part.cpus or part.cpus <= node for node in touched):
                self.parents[part] = self._smallest(part.cpus, REGIONS)
                for cpu in part.cpus:
                    self._holders[cpu].append(part)

    def home(self, cpus: CpuSet) -> Part:
        """Where memory or a device hangs that is near these CPUs."""
        return self._smallest(cpus, ("package", "numa"))

    def _smallest(self, cpus: CpuSet, kinds: Collection[str]) -> Part:
        holders = reversed(self._holders.get(cpus.first, ())) if cpus else ()
        return next((p for p in holders if p.kind in kinds and cpus <= p.cpus), self.top)


def _parts(machine: Machine, kind: str) -> Iterator[Part]:
    if kind == "numa":
        return (Part(kind, node.id, node.cpus) for node in machine.numa_nodes)
    if kind == "cpu":
        return (Part(kind, cpu, CpuSet([cpu])) for cpu in machine.cpus)
    return (Part(kind, *each) for each in enumerate(counted_groups(machine, kind)))
