"""The cores that the workers of neighbouring GPUs share.

A worker on shared cores may use all the cores near its GPU, and those of its package that are near
no GPU. It keeps off the *home core* of every other GPU, which is the last core of that GPU's slice.
So the thread that feeds a GPU always has a core to go to, however busy the neighbours are.
"""

from collections.abc import Sequence
from math import ceil
from typing import NamedTuple

from topomap.discovery.machine import Machine
from topomap.model.cpuset import CpuSet
from topomap.model.device import Device
from topomap.model.lazy import cached_property
from topomap.placement.mapping import Gpus

_SMALLEST_SLICE_WITH_A_HOME = 4  # cores


class Slice(NamedTuple):
    """What belongs to one GPU."""

    cpus: CpuSet
    widened: CpuSet  # the same, with its part of the cores that its package would leave idle
    near: CpuSet  # the CPUs near the GPU, usable or not; a block of nodes if those are unknown


class SharedCores:
    """Works out shared cores from the slices of all the GPUs that have one."""

    def __init__(
        self,
        machine: Machine,
        cores: Sequence[CpuSet],
        owners: Gpus,
        slices: Sequence[Slice],
        near_others: CpuSet,
    ) -> None:
        """`cores` are the usable cores, in the order in which slices run.

        `slices` has the slice of each GPU in `owners`.
        `near_others` are the CPUs near the machine's other GPUs, which are not spare either.
        """
        self._machine = machine
        self._cores = cores
        self._slices = slices
        self._near_others = near_others
        self._by_name: dict[str | None, list[int]] = {}  # A split GPU has its partitions' slices.
        for index, owner in enumerate(owners):
            for name in (owner.name, owner.parent):
                self._by_name.setdefault(name, []).append(index)
        self._neighbours: dict[CpuSet, list[int]] = {}  # the GPUs that have the same near CPUs
        for index, gpu_slice in enumerate(slices):
            self._neighbours.setdefault(gpu_slice.near, []).append(index)

    def has_slice(self, gpu: Device) -> bool:
        return gpu.name in self._by_name

    def cpus(self, gpus: Gpus) -> CpuSet:
        """Return the CPUs on which a worker with these GPUs may run."""
        own = self._indices(gpus)
        reach = CpuSet().union(*(self._reach[self._slices[index].near] for index in own))
        own_slices = CpuSet().union(*(self._slices[index].cpus for index in own))
        return (reach - self._home_cores) | own_slices

    def slices_and_spare(self, gpus: Gpus) -> CpuSet:
        """Return these GPUs' slices, with the CPUs in their packages that are near no GPU."""
        own = [self._slices[index] for index in self._indices(gpus)]
        near = CpuSet().union(*(gpu_slice.near for gpu_slice in own))
        return self._spare_beside(near).union(*(gpu_slice.cpus for gpu_slice in own))

    def threads(self, gpus: Gpus, ranks: int | None, job_gpus: int) -> int:
        """Return a worker's part of the cores, when as many workers share them as ever can.

        The job has `ranks` workers, which are dealt evenly over `job_gpus` GPUs.
        """
        own = self._indices(gpus)
        total = 0
        for near in {self._slices[index].near for index in own}:
            neighbours = self._neighbours[near]
            widened = CpuSet().union(*(self._slices[index].widened for index in neighbours))
            cores = len(self._core_numbers(widened & self._reach[near]))
            ours = len(set(own).intersection(neighbours))
            ranks_per_gpu = self._ranks_per_gpu(own, ranks, job_gpus)
            even_part = cores * ours // (len(neighbours) * ranks_per_gpu)
            total += max(even_part, cores // ranks) if ranks else even_part
        return max(total, 1)

    def meets_others(self, gpus: Gpus, ranks: int | None, job_gpus: int) -> bool:
        """Say whether another worker of the job may run on one of this worker's cores.

        The arguments are those of `threads`.
        """
        own = self._indices(gpus)
        if self._ranks_per_gpu(own, ranks, job_gpus) > 1:
            return True
        cores = self._core_numbers(self.cpus(gpus))
        return any(
            not cores.isdisjoint(self._reached_cores[near])
            for near, neighbours in self._neighbours.items()
            if not set(neighbours) <= set(own)
        )

    def _ranks_per_gpu(self, own: Sequence[int], ranks: int | None, job_gpus: int) -> int:
        """Return how many ranks an even deal gives each GPU."""
        if not ranks:
            return 1
        if len(own) == len(self._slices):  # No other GPU has a slice, so all the ranks come here.
            return ranks
        return ceil(ranks * len(own) / job_gpus)

    def _indices(self, gpus: Gpus) -> list[int]:
        """Return the positions of these GPUs' slices."""
        return sorted({index for gpu in gpus for index in self._by_name[gpu.name]})

    def _core_numbers(self, cpus: CpuSet) -> CpuSet:
        return CpuSet(self._machine.core_numbers[cpu] for cpu in cpus)

    @cached_property
    def smallest_slice(self) -> int:
        """The number of cores in the smallest slice."""
        return min(len(self._core_numbers(gpu_slice.cpus)) for gpu_slice in self._slices)

    @cached_property
    def _home_cores(self) -> CpuSet:
        """The CPUs of the last core of every slice, unless the slices are too small for that."""
        if self.smallest_slice < _SMALLEST_SLICE_WITH_A_HOME:
            return CpuSet()
        position = {cpu: number for number, core in enumerate(self._cores) for cpu in core}
        last = (max(position[cpu] for cpu in gpu_slice.cpus) for gpu_slice in self._slices)
        return CpuSet().union(*(self._cores[number] for number in last))

    @cached_property
    def _spare(self) -> CpuSet:
        """The CPUs of the usable cores that are near no GPU."""
        near_any = self._near_others.union(*self._neighbours)
        return CpuSet().union(*(core for core in self._cores if core.isdisjoint(near_any)))

    def _spare_beside(self, near: CpuSet) -> CpuSet:
        """Return the spare CPUs in the packages that have any of the CPUs `near`."""
        packages = (package for package in self._machine.packages if package & near)
        return self._spare & CpuSet().union(*packages)

    @cached_property
    def _reach(self) -> dict[CpuSet, CpuSet]:
        """The CPUs that the workers of each group of neighbours share, home cores included.

        Their slices are among them, since a slice takes far cores where too few are near.
        """
        reach = {}
        for near, neighbours in self._neighbours.items():
            near_cores = [core for core in self._cores if not core.isdisjoint(near)]
            slices = [self._slices[index].cpus for index in neighbours]
            reach[near] = self._spare_beside(near).union(*near_cores, *slices)
        return reach

    @cached_property
    def _reached_cores(self) -> dict[CpuSet, CpuSet]:
        """The same as `_reach`, but in numbers of physical cores."""
        return {near: self._core_numbers(cpus) for near, cpus in self._reach.items()}
