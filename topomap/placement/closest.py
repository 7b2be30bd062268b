"""`--map closest`: GPUs for ranks that their launcher bound."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache

from topomap.discovery.machine import Machine
from topomap.model.cpuset import CpuSet
from topomap.model.device import nearest_cpus
from topomap.model.parts import distance
from topomap.placement.mapping import Gpus


def closest(
    machine: Machine, groups: Sequence[Gpus], masks: Mapping[int, CpuSet], size: int
) -> dict[int, Gpus]:
    """The GPUs of each rank whose mask is known.

    A rank's first choice follows from its own mask alone, since its siblings may not have started,
    or may have ended. Only if all masks are known, and the choices are uneven, are they changed.
    """
    near = [CpuSet().union(*(nearest_cpus(d, machine.numa_nodes) for d in gpus)) for gpus in groups]
    nearest, turns = cache(lambda mask: _nearest(machine, near, mask)), cache(dealt)
    options = {rank: nearest(mask) for rank, mask in masks.items()}
    chosen = {
        rank: own[turns(size, len(own), len(groups) // len(own), len(machine.packages))[rank]]
        for rank, own in options.items()
    }
    load, moved = Counter(chosen.values()), len(masks) == size
    while moved:
        moved = False
        for rank in sorted(options, reverse=True):
            emptiest = min(options[rank], key=load.__getitem__)
            if load[emptiest] + 1 < load[chosen[rank]]:
                load.update({emptiest: 1, chosen[rank]: -1})
                chosen[rank], moved = emptiest, True
    return {rank: groups[group] for rank, group in chosen.items()}


def _nearest(machine: Machine, near: Sequence[CpuSet], mask: CpuSet) -> list[int]:
    overlaps = [len(cpus & mask) for cpus in near]
    if most := max(overlaps):  # a mask that just reaches into the next socket is not near it
        return [n for n, overlap in enumerate(overlaps) if 2 * overlap > most]
    steps = [distance(mask, cpus, machine.numa_nodes, machine.packages) for cpus in near]
    return [n for n, step in enumerate(steps) if step == min(steps)]


def dealt(size: int, choices: int, places: int, packages: int = 1) -> list[int]:
    """Each rank's choice, so that those of a place differ, dealt in blocks or in turn.

    >>> dealt(8, 4, 2)
    [0, 1, 2, 3, 1, 0, 3, 2]
    >>> dealt(4, 2, 1), dealt(2, 4, 1)
    ([0, 1, 0, 1], [0, 1])
    """
    # Each run of `choices` ranks of a place must choose differently: an edge colouring.
    seen, groups = Counter[object](), list[list[dict[int, int]]]()
    takers: dict[object, dict[int, int]] = {}  # in each run, the rank that has each choice
    result: list[int] = []
    for rank in range(size):
        deals: list[object] = [("block", rank * places // size), ("turn", rank % places)]
        if 1 < packages < places:  # to packages in turn, and in blocks within each
            deals.append((rank % packages, rank * (places // packages) // size))
        runs = [takers.setdefault((d, seen[d] // choices), {}) for d in (*deals, "all")]
        seen.update((*deals, "all"))
        choice = min(([c in run for run in runs], c) for c in range(choices))[1]
        groups.append(runs[:2])
        if choice in runs[1]:
            spare = next(c for c in range(choices) if c not in runs[1])
            _swap(groups, result, runs[1][choice], choice, spare)
        result.append(choice)
        for run in runs:
            run[choice] = rank
    return result


def _swap(groups: list[list[dict[int, int]]], result: list[int], rank: int, a: int, b: int) -> None:
    """Exchange two choices along the chain of ranks that would otherwise clash (König's way)."""
    chain, side = [rank], 0
    while (following := groups[chain[-1]][side].get(a + b - result[chain[-1]])) is not None:
        chain.append(following)
        side = 1 - side
    for member in chain:
        for run in groups[member]:
            del run[result[member]]
    for member in chain:
        result[member] = a + b - result[member]
        for run in groups[member]:
            run[result[member]] = member
