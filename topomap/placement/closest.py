"""`--map closest`: GPUs for ranks that their launcher bound."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache, partial
from itertools import cycle

from topomap.discovery.machine import Machine
from topomap.model.cpuset import CpuSet
from topomap.model.device import nearest_cpus
from topomap.model.parts import distance
from topomap.placement.mapping import Gpus

Run = dict[int, int]  # among some ranks that should choose differently: the rank with each choice


def closest(
    machine: Machine, groups: Sequence[Gpus], masks: Mapping[int, CpuSet], size: int
) -> dict[int, Gpus]:
    """Return the GPUs of each rank whose mask is known: one of the `groups` nearest to that mask.

    A rank's first choice follows from its own mask alone, since its siblings may not have started,
    or may have ended. Only if all masks are known, and the choices are uneven, are they changed.
    """
    near = [CpuSet().union(*(nearest_cpus(d, machine.numa_nodes) for d in gpus)) for gpus in groups]
    nearest_to = cache(partial(_nearest, machine, near))
    deal = cache(dealt)
    candidates = {rank: nearest_to(mask) for rank, mask in masks.items()}
    chosen = {}
    for rank, own in candidates.items():
        places = len(groups) // len(own)
        choice = deal(size, len(own), places, len(machine.packages))[rank]
        chosen[rank] = own[choice]
    if len(masks) == size:
        _even_out(chosen, candidates)
    return {rank: groups[group] for rank, group in chosen.items()}


def _even_out(chosen: dict[int, int], candidates: Mapping[int, Sequence[int]]) -> None:
    """Move ranks to emptier groups among their candidates, until no move evens the load."""
    load = Counter(chosen.values())
    moved = True
    while moved:
        moved = False
        for rank in sorted(candidates, reverse=True):
            emptiest = min(candidates[rank], key=lambda group: load[group])
            if load[emptiest] + 1 < load[chosen[rank]]:
                load[chosen[rank]] -= 1
                load[emptiest] += 1
                chosen[rank] = emptiest
                moved = True


def _nearest(machine: Machine, near: Sequence[CpuSet], mask: CpuSet) -> list[int]:
    """Return the positions of the sets in `near` that a mask overlaps most, or is nearest to."""
    overlaps = [len(cpus & mask) for cpus in near]
    if most := max(overlaps):  # A mask that just reaches into the next socket is not near it.
        return [group for group, overlap in enumerate(overlaps) if 2 * overlap > most]
    steps = [distance(mask, cpus, machine.numa_nodes, machine.packages) for cpus in near]
    return [group for group, step in enumerate(steps) if step == min(steps)]


def dealt(size: int, choices: int, places: int, packages: int = 1) -> list[int]:
    """Return, for each of `size` ranks, which of the `choices` GPUs of its place it takes.

    A place is a part of the machine, such as a NUMA node, and there are `places` of them. A rank
    cannot tell whether its launcher dealt the ranks to places in blocks or in turn. So the choices
    are such that, under either deal, the ranks of a place take different GPUs.

    >>> dealt(8, 4, 2)
    [0, 1, 2, 3, 1, 0, 3, 2]
    >>> dealt(4, 2, 1), dealt(2, 4, 1)
    ([0, 1, 0, 1], [0, 1])
    """
    # Under each deal, every run of `choices` ranks of a place must choose differently. Each rank
    # joins a run of the deal in blocks to a run of the deal in turn, so this is an edge colouring.
    arrivals = Counter[object]()  # how many ranks have come to each place of each deal
    all_runs: dict[object, Run] = {}
    main_runs: list[tuple[Run, Run]] = []  # by rank: its run in blocks, and its run in turn
    result: list[int] = []
    for rank in range(size):
        own_places: list[object] = [("block", rank * places // size), ("turn", rank % places)]
        # Ranks differ in these further places too, where the first two leave a choice.
        if 1 < packages < places:  # Ranks may go to packages in turn, and in blocks within each.
            own_places.append((rank % packages, rank * (places // packages) // size))
        own_places.append("whole machine")
        runs = [all_runs.setdefault((p, arrivals[p] // choices), {}) for p in own_places]
        arrivals.update(own_places)
        in_blocks, in_turn = runs[:2]
        main_runs.append((in_blocks, in_turn))
        choice = _least_taken(runs, choices)
        if choice in in_turn:
            spare = next(other for other in range(choices) if other not in in_turn)
            _swap(main_runs, result, in_turn[choice], {choice: spare, spare: choice})
        result.append(choice)
        for run in runs:
            run[choice] = rank
    return result


def _least_taken(runs: Sequence[Run], choices: int) -> int:
    """Return a choice that is free in the first run and, as far as can be, in each later run."""
    return min(range(choices), key=lambda choice: [choice in run for run in runs])


def _swap(
    main_runs: Sequence[tuple[Run, Run]], result: list[int], rank: int, other: Mapping[int, int]
) -> None:
    """Give `rank` the other of two choices, and likewise each rank that would then clash.

    `other` maps each of the two choices to the other. This is the step in König's proof.
    """
    chain = [rank]
    for side in cycle((0, 1)):
        last = chain[-1]
        clashing = main_runs[last][side].get(other[result[last]])
        if clashing is None:
            break
        chain.append(clashing)
    for member in chain:
        for run in main_runs[member]:
            del run[result[member]]
    for member in chain:
        result[member] = other[result[member]]
        for run in main_runs[member]:
            run[result[member]] = member
