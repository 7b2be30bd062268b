"""Which cores: the placements that a layout gets from the planner."""

from topomap.decision.situation import Layout, Situation
from topomap.decision.threads import part_of_quota
from topomap.discovery.machine import Machine
from topomap.model.cpuset import CpuSet
from topomap.model.errors import PlanError
from topomap.placement.mapping import Gpus
from topomap.placement.planner import Planner, describe
from topomap.placement.quota import quota_part, within_quota
from topomap.placement.values import Placement


def planner_for(case: Situation) -> Planner:
    return Planner(case.machine, case.scope.cpus, case.options, case.scope.has_isolated)


def allot(case: Situation, layout: Layout, planner: Planner | None = None) -> list[Placement]:
    """This process's placement, or those of the workers that it starts.

    Situations with one scope and the same options can have one `planner`, and so share its work.
    """
    placements = _planned(case, layout, planner)
    if (mask := case.scope.narrowed) and not placements[0].cpus <= mask:
        placements = [_within_mask(case, layout, placements[0], mask)]
    quota = part_of_quota(case, layout)
    return [within_quota(case.machine, _with_rank(case, each), quota) for each in placements]


def _within_mask(case: Situation, layout: Layout, planned: Placement, mask: CpuSet) -> Placement:
    """Whatever narrowed a follower may know better, as vLLM does of a Xeon's fastest cores."""
    cpus = mask & CpuSet().union(*(gpu.cpus for gpu in layout.gpus)) or mask
    kept = _described(case, layout.gpus, cpus)
    reason = f"{kept.reason}, within the mask that it was given"
    return kept._replace(rank=planned.rank, shared=True, reason=reason)


def _planned(case: Situation, layout: Layout, planner: Planner | None) -> list[Placement]:
    options = case.options
    if case.named.lost:
        unplanned = describe(case.machine, [()], [case.seen.mask])[0]
        ranks = range(len(layout.workers)) or [case.rank.rank if case.rank else 0]
        return [unplanned._replace(rank=rank) for rank in ranks]
    planner = planner or planner_for(case)
    if not layout.workers:
        return [_undivided(case, layout, planner)]
    count, widen = options["cores_per_worker"], bool(options["widen"])
    try:
        plan = planner.place(layout.workers, count=count, widen=widen, slices=layout.slices)
    except PlanError:
        if not layout.guess or not case.rank:
            raise
        guessed = Layout(layout.gpus, layout.guess, [case.rank.rank], shared=True)
        return _planned(case, guessed, planner)
    if not layout.seats:
        return list(plan)
    own, size = [plan[seat] for seat in layout.seats], case.rank and case.rank.size
    placement = own[0]
    if [layout.workers[seat] for seat in layout.seats] != [layout.gpus]:
        cpus = CpuSet().union(*(each.cpus for each in own))
        placement = _described(case, layout.gpus, cpus)._replace(rank=placement.rank)
    # With more GPUs than cores, the slices of ranks that are not in the plan overlap this one.
    is_crowded = len(layout.slices or ()) > len(planner.cores) and case.rank and size != len(plan)
    shared = layout.shared or bool(is_crowded) or any(each.shared for each in own)
    return [placement._replace(shared=shared)]


def _described(case: Situation, gpus: Gpus, cpus: CpuSet) -> Placement:
    return describe(case.machine, [gpus], [cpus], widened=bool(case.options["widen"]))[0]


def _undivided(case: Situation, layout: Layout, planner: Planner) -> Placement:
    """For a rank that does not know the others: its mask's part near its GPUs, or all of it."""
    count, widen = case.options["cores_per_worker"], bool(case.options["widen"])
    placement = planner.place([layout.gpus], count=count, widen=widen)[0]
    # Ranks with the same mask would all take the same few cores, so a count is only checked.
    if layout.shared or not count:
        cpus = CpuSet().union(*planner.cores)
        if placement.fit != "unknown" and any(gpu.cpus & case.scope.cpus for gpu in layout.gpus):
            cpus = _near_part(case, layout.gpus, planner)
        placement = _described(case, layout.gpus, cpus)._replace(shared=layout.shared)
    if case.rank and case.rank.bound:
        return placement._replace(reason=f"{placement.reason}, within the launcher's mask")
    return placement


def _near_part(case: Situation, gpus: Gpus, planner: Planner) -> CpuSet:
    me, widen = case.rank, bool(case.options["widen"])
    if not me or me.bound:
        return planner.place([gpus], widen=widen)[0].cpus
    # The ranks of neighbouring GPUs take the same CPUs, and need their floors too.
    neighbours = sum(gpu.cpus == gpus[0].cpus for gpu in case.machine.catalog.candidates)
    pools = -(-(me.size or 1) // max(neighbours // len(gpus), 1))
    cpus = planner.place([gpus], workers=pools)[0].cpus
    if widen:  # It adds only its own part of the idle cores.
        cpus |= planner.place([gpus], widen=True, slices=case.slice_owners(gpus))[0].cpus
    return cpus


def _with_rank(case: Situation, placement: Placement) -> Placement:
    me = case.rank
    # A follower that no launcher has numbered goes by its GPU.
    if me and (me.size or case.request.role != "follower"):
        return placement._replace(rank=me.rank)
    return placement


def not_pinned(machine: Machine, mask: CpuSet, cause: str, quota: int | None = None) -> Placement:
    """Describe a mask that stays. `quota` is the process's part of the quota, by default all."""
    placement = describe(machine, [()], [mask & machine.cpus])[0]
    placement = placement._replace(reason=f"not pinned: {cause}")
    return within_quota(machine, placement, quota or quota_part(machine.cpu_quota, 1))


def left_alone(case: Situation, layout: Layout, planned: Placement) -> Placement:
    """What is reported of a process that is not bound."""
    is_uncertain = case.named.doubt and not case.unreadable
    cpus = case.seen.mask if is_uncertain or case.unreadable else case.scope.cpus
    placement = not_pinned(case.machine, cpus, str(layout.cause), part_of_quota(case, layout))
    placement = placement._replace(rank=planned.rank)
    if len(layout.workers) > 1:  # Its fair number of threads is still its part of the plan.
        placement = placement._replace(threads=min(placement.threads, planned.threads))
    if not is_uncertain:
        return placement
    # The worker keeps its runtime's number, though which GPU that is cannot be said.
    names = tuple(case.machine.device(name).runtime_name or name for name in planned.devices)
    return placement._replace(devices=names, device_indices=planned.device_indices)
