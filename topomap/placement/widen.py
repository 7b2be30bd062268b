"""`--widen package`: workers divide the cores that would be idle in their packages."""

import heapq
from collections.abc import Sequence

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
    """The shares, grown as evenly as can be, to `most` cores. Each grows where its home is."""
    shares, held = list(shares), CpuSet().union(*shares)
    firsts = CpuSet(core.first for core in cores)
    node_of, l3_of = positions(n.cpus for n in machine.numa_nodes), positions(machine.hardware.l3)
    for package in machine.packages:
        idle: dict[tuple[int, int], list[CpuSet]] = {}
        for core in (core for core in cores if core <= package and core.isdisjoint(held)):
            place = node_of.get(core.first, -1), l3_of.get(core.first, -1)
            idle.setdefault(place, []).append(core)
        ranks = [rank for rank, home in enumerate(homes) if home & package]
        due, smallest = dict.fromkeys(ranks, 0), sorted((len(shares[r] & firsts), r) for r in ranks)
        for _ in range(sum(map(len, idle.values())) if ranks else 0):
            size, rank = smallest[0]
            if size == most:
                break
            due[rank] += 1
            heapq.heapreplace(smallest, (size + 1, rank))
        # Among cores that are equally near, each worker starts at its own part of the package.
        ranks.sort(key=lambda rank: shares[rank].first)
        offers = sorted(
            (
                distance(shares[rank], idle[place][0], machine.numa_nodes, machine.hardware.l3),
                (number - turn * len(idle) // len(ranks)) % len(idle),
                rank,
                place,
            )
            for turn, rank in enumerate(ranks)
            for number, place in enumerate(idle)
            if due[rank]
        )
        for *_, rank, place in offers:
            taken, idle[place] = idle[place][: due[rank]], idle[place][due[rank] :]
            shares[rank] = shares[rank].union(*taken)
            due[rank] -= len(taken)
    return shares
