"""Each worker's share of some cores: near its GPUs, not too small, and widened if asked."""

from collections.abc import Sequence

from topomap.discovery.machine import Machine
from topomap.model.cpuset import CpuSet
from topomap.model.device import Device, nearest_cpus
from topomap.placement.cores import Preference, divide, ordered_cores
from topomap.placement.mapping import Gpus
from topomap.placement.widen import widen


def cores_within(cores: Sequence[CpuSet], cpus: CpuSet) -> list[CpuSet]:
    """Return the threads of each core that are among `cpus`, leaving out cores that have none."""
    return [threads for core in cores if (threads := core & cpus)]


def are_cpu_regions(gpus: Gpus) -> bool:
    """Say whether a worker's targets are all sets of CPUs, such as numa:1, and not devices."""
    return bool(gpus) and all(device.kind == "region" for device in gpus)


def has_known_locality(gpus: Gpus) -> bool:
    """Say whether a worker has devices, and it is known where all of them are."""
    return bool(gpus) and all(device.locality != "unknown" for device in gpus)


def preferences_of(
    machine: Machine, assigned: Sequence[Gpus], cores: list[CpuSet]
) -> list[Preference]:
    """Return the CPUs that each worker should have: those near its GPUs.

    Workers without GPUs, and GPUs whose locality is unknown, are spread over the NUMA nodes.
    """
    nodes = [node.cpus for node in machine.numa_nodes if node.cpus]
    if nodeless := machine.cpus - CpuSet().union(*nodes):
        nodes.append(nodeless)
    if not any(assigned):
        usable = CpuSet().union(*cores)
        nodes = [cpus for cpus in nodes if cpus & usable]
        blocks = [_block(nodes, rank, len(assigned)) for rank in range(len(assigned))]
        return [Preference(cpus, known=False) for cpus in blocks]

    def wanted(device: Device) -> CpuSet:
        if device.locality == "unknown":
            unplaced = [gpu.pci for gpu in machine.gpus if gpu.locality == "unknown"]
            if device.pci in unplaced:
                return _block(nodes, unplaced.index(device.pci), len(unplaced))
        return nearest_cpus(device, machine.numa_nodes)

    near = {device: wanted(device) for gpus in set(assigned) for device in gpus}
    preferences = []
    for gpus in assigned:
        cpus = CpuSet().union(*(near[device] for device in gpus))
        known = has_known_locality(gpus) and all(device.cpus for device in gpus)
        preferences.append(Preference(cpus, known))
    return preferences


def _block(nodes: Sequence[CpuSet], index: int, count: int) -> CpuSet:
    """Split the nodes into `count` runs, and return the CPUs of one. It has at least one node."""
    start = index * len(nodes) // count
    stop = (index + 1) * len(nodes) // count
    return CpuSet().union(*nodes[start : max(stop, start + 1)])


def even_shares(machine: Machine, assigned: Sequence[Gpus], cores: list[CpuSet]) -> list[CpuSet]:
    """Return an even share of its near cores for each worker, but none below the worker's floor.

    The floor is half of the cores per worker. If the worker would have fewer than that even with
    every CPU allowed, then the floor is half of what it would have.
    """
    preferences = preferences_of(machine, assigned, cores)
    cores_per_worker = len(cores) // len(assigned)
    shares = divide(machine, cores, preferences)
    sizes = _sizes(cores, shares)
    if min(sizes) >= cores_per_worker // 2:
        return shares
    all_cores = ordered_cores(machine, machine.cpus)
    unlimited = divide(machine, all_cores, preferences_of(machine, assigned, all_cores))
    floors = [min(cores_per_worker, size) // 2 for size in _sizes(all_cores, unlimited)]
    for rank, gpus in enumerate(assigned):
        # A worker keeps to a set of CPUs that it asked for, however small, if any of it is usable.
        if are_cpu_regions(gpus) and any(
            not core.isdisjoint(preferences[rank].cpus) for core in cores
        ):
            floors[rank] = 0
    if all(size >= floor for size, floor in zip(sizes, floors, strict=True)):
        return shares
    return divide(machine, cores, preferences, floors=floors)


def _sizes(cores: Sequence[CpuSet], shares: Sequence[CpuSet]) -> list[int]:
    """Return the number of cores in each share."""
    first_threads = CpuSet(core.first for core in cores)
    return [len(cpus & first_threads) for cpus in shares]


def widened_shares(
    machine: Machine,
    assigned: Sequence[Gpus],
    cores: list[CpuSet],
    shares: list[CpuSet],
    count: int | None = None,
) -> list[CpuSet]:
    """Return the shares as `--widen package` changes them.

    With `count`, each share keeps that size. Cores in the GPUs' packages then replace farther
    cores, if there are enough for every worker.
    """
    near = [preference.cpus for preference in preferences_of(machine, assigned, cores)]
    grow_near = [
        CpuSet() if are_cpu_regions(gpus) else cpus
        for gpus, cpus in zip(assigned, near, strict=True)
    ]
    if not count:
        return widen(machine, cores, shares, grow_near)
    if all(share <= cpus for share, cpus in zip(shares, near, strict=True)):
        return shares
    # Too few cores are near, so each worker starts again from its even part of the near cores.
    near_shares = even_shares(machine, assigned, cores)
    starts = [CpuSet().union(*cores_within(cores, share)[:count]) for share in near_shares]
    grown = widen(machine, cores, starts, grow_near, count)
    has_enough = all(len(cores_within(cores, share)) == count for share in grown)
    return grown if has_enough else shares
