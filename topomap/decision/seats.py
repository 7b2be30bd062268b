"""Keeps ranks apart that choose their own GPUs, or are shown only their own.

Ranks do not talk, so none knows the others' GPUs. Each therefore lays out the same seats, enough
for any choice that the others may make, and takes one that its rank and its GPU make its alone.
"""

from collections.abc import Sequence

from topomap.decision.launchers import Rank
from topomap.decision.situation import Layout, Situation
from topomap.model.cpuset import CpuSet
from topomap.placement.closest import dealt
from topomap.placement.mapping import Gpus


def among_chosen(case: Situation, me: Rank, chosen: Gpus, groups: Sequence[Gpus]) -> Layout:
    """For a rank that names or selects GPUs. `groups` are the job's, as one worker has them."""
    own = [group for group in groups if not set(group).isdisjoint(chosen)]
    # How many groups every rank is taken to have. A follower selects its GPUs one by one, and
    # its first seat must stay its own, so it counts as having one.
    taken = 1 if case.request.role == "follower" else len(own)
    places = -(-len(groups) // taken)
    layout = _seats(case, me, own, groups, places, case.slices(*own), taken > 1)
    # An uneven deal can take forms that `dealt` does not tell apart.
    is_odd = (me.size or 0) % places and not _in_order(me, groups.index(own[0]) // taken, places)
    # Ranks that take less than a full group may be more than its seats.
    full = len(groups[0]) * len(own) if (me.size or 0) > places else len(layout.gpus)
    is_part = len(chosen) < full and not _by_rank(case, me, own[0], groups)
    keeps_chosen = case.request.role == "follower" or len(chosen) == len(layout.gpus)
    gpus = chosen if keeps_chosen else layout.gpus
    return layout._replace(gpus=gpus, shared=bool(is_odd or is_part))


def among_hidden(case: Situation, me: Rank, gpus: Gpus) -> Layout:
    """Under `--slice`, for a rank that sees only its own GPUs."""
    assert me.launcher
    owners, count = case.slice_owners(gpus), me.launcher.gpus_here(case.seen.env)
    each = me.launcher.gpus_per_rank(case.seen.env) or len({gpu.pci for gpu in gpus})
    # If no other GPU has a slice, the cpuset is the job's own, and the other ranks' GPUs need room
    # in it too. That is not so if this rank's GPUs are all that the job has.
    is_jobs = set(owners) <= set(gpus) and count != each
    if is_jobs and not me.size:
        return Layout(gpus, [gpus], [0], owners, shared=True)
    groups = [(gpu,) for gpu in (case.machine.catalog.candidates if is_jobs else owners)]
    own = [group for group in groups if group[0] in gpus or group[0].parent == gpus[0].name]
    if not own:  # It has been shown a GPU from outside its share.
        return Layout(gpus, [gpus], [0], owners, shared=True)
    places = min(-(-len(groups) // len(own)), -(-count // each) if count else len(groups))
    is_small = 2 * len(case.scope.cpus) <= len(case.machine.cpus)
    if is_jobs and is_small and me.size and min(me.size, places) * len(own) < len(groups):
        # This cpuset was sized for the job's few GPUs, so seats for the others would leave much of
        # it idle. Schedulers give out GPUs and cores in the same order, so ranks take even runs.
        return Layout(gpus, [(case.machine.device("machine"),)] * me.size, [me.rank])
    layout = _seats(case, me, own, groups, places, None if is_jobs else owners, len(own) > 1)
    # The other ranks' GPUs are hidden. The only sign that they were dealt in blocks or in turn is
    # that this rank has the GPU which such a deal would give it.
    is_sure = _in_order(me, groups.index(own[0]) // len(own) % places, places)
    is_sure |= is_jobs and _by_rank(case, me, own[0], groups)
    return layout._replace(gpus=gpus, shared=not is_sure)


def _seats(
    case: Situation,
    me: Rank,
    own: Sequence[Gpus],
    groups: Sequence[Gpus],
    places: int,
    slices: Gpus | None,
    is_several: bool,
) -> Layout:
    """`places` is how many ranks the job's GPUs have room for before two must share one."""
    size, gpus = me.size or 0, sum(own, ())
    turns = max(-(-size // places), 1)
    turn = dealt(size, turns, places)[me.rank] if size else 0
    if slices is None and size and (pool := _one_pool(case, groups)) is not None:
        return Layout(gpus, [pool] * size, [me.rank])
    if slices is not None or is_several:
        return Layout(gpus, [gpus] * turns, [turn], slices or sum(groups, ()))
    # Where there are no more ranks than neighbouring GPUs, each rank has a seat there whichever
    # of them it chooses. Elsewhere each GPU has a seat for each turn.
    seats = [(group, n) for n in range(turns) for group in groups]
    mine = {group: (group, turn) for group in own}
    for neighbours in _neighbourhoods(groups) if size else ():
        if _by_rank(case, me, neighbours[0], groups):
            seats = [seat for seat in seats if seat[0] not in neighbours[size:]]
            mine |= {group: (neighbours[me.rank], 0) for group in own if group in neighbours}
    return Layout(gpus, [group for group, _ in seats], list(map(seats.index, mine.values())))


def _near(group: Gpus) -> frozenset[CpuSet] | None:
    """The CPUs near each of a group's GPUs, if those are known."""
    is_known = all(gpu.locality != "unknown" for gpu in group)
    return frozenset(gpu.cpus for gpu in group) if is_known else None


def _neighbourhoods(groups: Sequence[Gpus]) -> list[list[Gpus]]:
    found: dict[object, list[Gpus]] = {}
    for group in groups:
        found.setdefault(_near(group), []).append(group)
    return list(found.values())


def _one_pool(case: Situation, groups: Sequence[Gpus]) -> Gpus | None:
    """If a rank's GPU has no bearing on which cores suit it: GPUs near them all, or else none."""
    cpus, pool = case.scope.cpus, tuple[Gpus, ...]()
    for group in groups:
        near = CpuSet().union(*(gpu.cpus for gpu in group))
        if not _near(group) or not (cpus <= near or cpus.isdisjoint(near)):
            return None
        pool += (group,) * (cpus <= near)
    return pool[0] if pool else ()


def _by_rank(case: Situation, me: Rank, group: Gpus, groups: Sequence[Gpus]) -> bool:
    """Whether a rank with this group has a seat by its rank alone. A slice goes by its GPU."""
    if not me.size or (case.scope.sliced and not case.own_gpus) or not (near := _near(group)):
        return False
    is_few = me.size <= sum(_near(other) == near for other in groups)
    return is_few or _one_pool(case, groups) is not None


def _in_order(me: Rank, place: int, places: int) -> bool:
    """Whether each rank can have its own place, or this one has it by blocks or by turns."""
    if not me.size:
        return me.rank < places
    return me.size <= places or place in (me.rank * places // me.size, me.rank % places)
