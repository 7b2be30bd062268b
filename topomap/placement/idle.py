"""Finds the NUMA nodes that workers on their own cores leave idle, because no GPU is near them."""

from collections.abc import Iterator, Sequence

from topomap.discovery.machine import Machine
from topomap.model.cpuset import CpuSet
from topomap.model.errors import Notice
from topomap.placement.options import Options
from topomap.placement.usable import usable_cores
from topomap.placement.values import Placement


def idle_nodes(
    machine: Machine, placements: Sequence[Placement], options: Options
) -> Iterator[Notice]:
    """Yield advice if `--widen package` would put whole idle nodes to work."""
    on_gpus = [
        worker.cpus
        for worker in placements
        if worker.fit == "local" and any(name.startswith("gpu:") for name in worker.devices)
    ]
    if not on_gpus or options["widen"] or options["cores_per_worker"]:
        return
    used = CpuSet().union(*(worker.cpus for worker in placements))
    near_gpus = CpuSet().union(*(gpu.cpus for gpu in machine.gpus))
    packages = (package for package in machine.packages if any(package & cpus for cpus in on_gpus))
    usable = CpuSet().union(*usable_cores(machine, machine.allowed_cpus | used, options))
    within_reach = usable & CpuSet().union(*packages)
    idle = CpuSet(
        node.id
        for node in machine.numa_nodes
        if node.cpus & within_reach and node.cpus.isdisjoint(used | near_gpus)
    )
    if idle:
        yield Notice(
            "nodes-idle",
            f"no GPU is near node(s) {idle}, so their cores stay idle; "
            "--widen package divides them among the workers",
        )
