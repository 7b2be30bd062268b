"""`--widen package`: workers divide the cores that would be idle in their packages."""

import heapq
from collections.abc import Mapping, Sequence

from topomap.discovery.machine import Machine
from topomap.model.cpuset import CpuSet
from topomap.model.parts import distance, positions


def widen(
    machine: Machine,
    cores: Sequence[CpuSet],
    shares: Sequence[CpuSet],
    homes: Sequence[CpuSet],
    most: int | None = None,
) -> list[CpuSet]:
    """Return the shares, grown as evenly as can be with idle cores, to at most `most` cores.

    `homes` are the CPUs near each worker's GPUs. A worker grows only in the packages of those.
    """
    shares = list(shares)
    in_use = CpuSet().union(*shares)
    first_threads = CpuSet(core.first for core in cores)
    node_of = positions(node.cpus for node in machine.numa_nodes)
    l3_of = positions(machine.hardware.l3)
    for package in machine.packages:
        idle: dict[tuple[int, int], list[CpuSet]] = {}  # by node and L3
        for core in cores:
            if core <= package and core.isdisjoint(in_use):
                place = node_of.get(core.first, -1), l3_of.get(core.first, -1)
                idle.setdefault(place, []).append(core)
        ranks = [rank for rank, home in enumerate(homes) if home & package]
        if ranks:
            sizes = {rank: len(shares[rank] & first_threads) for rank in ranks}
            due = _cores_due(sizes, sum(map(len, idle.values())), most)
            _give_nearest(machine, shares, due, list(idle.values()))
    return shares


def _cores_due(sizes: Mapping[int, int], idle: int, most: int | None) -> dict[int, int]:
    """Return how many idle cores each rank gets, if each core goes to the smallest share."""
    due = dict.fromkeys(sizes, 0)
    smallest = sorted((size, rank) for rank, size in sizes.items())  # A sorted list is a heap.
    for _ in range(idle):
        size, rank = smallest[0]
        if size == most:
            break
        due[rank] += 1
        heapq.heapreplace(smallest, (size + 1, rank))
    return due


def _give_nearest(
    machine: Machine, shares: list[CpuSet], due: dict[int, int], idle: list[list[CpuSet]]
) -> None:
    """Add to each rank's share the cores that it is due, from the nearest groups of idle cores."""
    ranks = sorted(due, key=lambda rank: shares[rank].first)
    offers = []
    for turn, rank in enumerate(ranks):
        if not due[rank]:
            continue
        # Among cores that are equally near, each worker starts at its own part of the package.
        start = turn * len(idle) // len(ranks)
        for group, cores in enumerate(idle):
            steps = distance(shares[rank], cores[0], machine.numa_nodes, machine.hardware.l3)
            offers.append((steps, (group - start) % len(idle), rank, group))
    for _, _, rank, group in sorted(offers):
        taken = idle[group][: due[rank]]
        del idle[group][: len(taken)]
        shares[rank] = shares[rank].union(*taken)
        due[rank] -= len(taken)
