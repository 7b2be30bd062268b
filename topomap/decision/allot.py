"""Which cores: the placements that a layout gets from the planner."""

from topomap.decision.situation import Layout, Situation
from topomap.decision.threads import part_of_quota
from topomap.discovery.machine import Machine
from topomap.environ.state import Sharing
from topomap.model.cpuset import CpuSet
from topomap.model.errors import PlanError
from topomap.placement.mapping import Gpus
from topomap.placement.planner import Planner, describe, reason_for
from topomap.placement.quota import quota_part, within_quota
from topomap.placement.sharing import SharedCores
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
    if case.scope.sharing:
        placements = [_still_shared(layout, each, case.scope.sharing) for each in placements]
    quota = part_of_quota(case, layout)
    return [within_quota(case.machine, _with_rank(case, each), quota) for each in placements]


def sharing_of(case: Situation, layout: Layout, placement: Placement) -> Sharing | None:
    """Return what a worker's descendants need to know, if it shares cores on purpose."""
    if not placement.shared or not (layout.cores == "shared" or layout.may_share):
        return case.scope.sharing
    if layout.slices is None and layout.gpus in layout.workers:
        layout = layout._replace(slices=case.slice_owners(layout.gpus))
    elif not layout.workers:
        layout = Layout(layout.gpus, [layout.gpus], 0, case.slice_owners(layout.gpus))
    own = _own_cores(case, layout, planner_for(case), count=None)[0].cpus
    return Sharing(own & placement.cpus or placement.cpus, placement.threads)


def _planned(case: Situation, layout: Layout, planner: Planner | None) -> list[Placement]:
    if case.named.lost:
        unplanned = describe(case.machine, [()], [case.seen.mask])[0]
        ranks = range(len(layout.workers)) or [case.rank.rank if case.rank else 0]
        return [unplanned._replace(rank=rank) for rank in ranks]
    planner, count = planner or planner_for(case), case.options["cores_per_worker"]
    if layout.cores == "shared":
        return [_shared_cores(case, layout, planner)]
    if layout.cores == "all":
        return [_all_cores(case, layout, planner)]
    try:
        own = _own_cores(case, layout, planner, count)
    except PlanError:
        # A site's count that cannot be met is dropped, with a warning.
        if not layout.may_share or "cores_per_worker" in case.request.defaults:
            raise
        planner.place([layout.gpus], count=count)  # A count beyond all the cores is an error.
        return [_shared_cores(case, layout._replace(shared=True), planner, count)]
    if count and layout.may_share and not case.is_alone:
        # A neighbour whose slice is too small for the count takes shared cores, these among them.
        smallest = _neighbourhood(case, layout.gpus, planner).smallest_slice * len(layout.gpus)
        if layout.slices is not None and smallest < count * len(layout.workers):
            return [own[0]._replace(shared=True)]
    if layout.cores == "spare":
        more = _neighbourhood(case, layout.gpus, planner).slices_and_spare(layout.gpus)
        if not more <= own[0].cpus:
            return [_described(case, layout.gpus, own[0].cpus | more, has_spare=True)]
    return own


def _own_cores(
    case: Situation, layout: Layout, planner: Planner, count: int | None
) -> list[Placement]:
    widen = bool(case.options["widen"])
    if not layout.workers:
        return [_undivided(case, layout, planner, count)]
    plan = planner.place(layout.workers, count=count, widen=widen, slices=layout.slices)
    if layout.position is None:
        return list(plan)
    own = placement = plan[layout.position]
    if layout.workers[layout.position] != layout.gpus:
        placement = _described(case, layout.gpus, own.cpus, has_spare=layout.is_launcher)
    # With more GPUs than cores, the slices of ranks that are not in the plan overlap this one.
    has_unlisted_peers = case.rank is not None and case.rank.size != len(plan)
    is_crowded = has_unlisted_peers and len(layout.slices or ()) > len(planner.cores)
    return [placement._replace(shared=layout.shared or is_crowded or own.shared)]


def _undivided(case: Situation, layout: Layout, planner: Planner, count: int | None) -> Placement:
    """For a rank that does not know the others: its mask's part near its GPUs, or all of it."""
    me, widen = case.rank, bool(case.options["widen"])
    placement = planner.place([layout.gpus], count=count, widen=widen)[0]
    # Ranks with the same mask would all take the same few cores, so a count is only checked.
    if layout.shared or not count:
        cpus = CpuSet().union(*planner.cores)
        if placement.fit != "unknown" and any(gpu.cpus & case.scope.cpus for gpu in layout.gpus):
            cpus = planner.place([layout.gpus], widen=widen)[0].cpus
        placement = _described(case, layout.gpus, cpus)._replace(shared=layout.shared)
    if not me or not me.bound:
        return placement
    if layout.shared:  # The launcher gave several ranks this mask, as it does with sockets.
        on_this_mask = -(-(me.size or 1) * len(case.scope.cpus) // len(case.machine.cpus))
        placement = placement._replace(threads=count or max(placement.threads // on_this_mask, 1))
    return placement._replace(reason=f"{placement.reason}, within the launcher's mask")


def _shared_cores(
    case: Situation, layout: Layout, planner: Planner, count: int | None = None
) -> Placement:
    """`count` is a number of threads that was asked for."""
    assert case.rank
    gpus, ranks = layout.gpus, case.rank.size
    if layout.position is not None and set(gpus) <= set(layout.workers[layout.position]):
        gpus = layout.workers[layout.position]  # It may have chosen only part of its group.
    cores = _neighbourhood(case, gpus, planner)
    placement = _described(case, layout.gpus, cores.cpus(gpus), has_spare=True)
    core_count = placement.threads
    fair = core_count if case.is_alone else cores.threads(gpus, ranks, case.job_gpus or 1)
    threads = min(count, len(placement.cpus)) if count else min(fair, core_count)
    # A rank that sees only its own GPUs cannot tell whether another has been shown the same.
    shared = layout.shared or bool(case.own_gpus)
    shared = shared or cores.meets_others(gpus, ranks, case.job_gpus or 1)
    reason = reason_for(layout.gpus, placement.fit, core_count, shared)
    if shared:
        reason += f"; {threads} thread" + ("s" if threads > 1 else "")
    return placement._replace(threads=threads, shared=shared, reason=reason)


def _neighbourhood(case: Situation, gpus: Gpus, planner: Planner) -> SharedCores:
    owners = case.slice_owners(gpus)
    cores = planner.shared_cores(owners)
    without_slice = tuple(gpu for gpu in gpus if not cores.has_slice(gpu))
    return planner.shared_cores(owners + without_slice) if without_slice else cores


def _all_cores(case: Situation, layout: Layout, planner: Planner) -> Placement:
    placement = _described(case, layout.gpus, CpuSet().union(*planner.cores), has_spare=True)
    if dealt := case.scope.dealt:
        return placement._replace(shared=dealt.shared)
    if placement.fit == "remote":
        return placement._replace(reason=f"all {placement.threads} core(s) that the job may use")
    return placement


def _still_shared(layout: Layout, placement: Placement, sharing: Sharing) -> Placement:
    """Any part of a worker's shared cores is shared too, and has no more threads than the whole."""
    reason = reason_for(layout.gpus, placement.fit, placement.threads, shared=True)
    threads = min(placement.threads, sharing.threads)
    return placement._replace(threads=threads, shared=True, reason=reason)


def _within_mask(case: Situation, layout: Layout, planned: Placement, mask: CpuSet) -> Placement:
    """Whatever narrowed a follower may know better, as vLLM does of a Xeon's fastest cores."""
    cpus = mask & CpuSet().union(*(gpu.cpus for gpu in layout.gpus)) or mask
    kept = _described(case, layout.gpus, cpus)
    reason = f"{kept.reason}, within the mask that it was given"
    return kept._replace(threads=min(kept.threads, planned.threads), shared=True, reason=reason)


def _described(case: Situation, gpus: Gpus, cpus: CpuSet, has_spare: bool = False) -> Placement:
    widened = has_spare or bool(case.options["widen"])
    return describe(case.machine, [gpus], [cpus], widened=widened)[0]


def _with_rank(case: Situation, placement: Placement) -> Placement:
    me = case.rank
    if not me:
        return placement
    if me.size or case.request.role != "follower":
        return placement._replace(rank=me.rank)
    # A follower that no launcher has numbered goes by its GPU.
    places = (n for n, gpu in enumerate(case.devices) if gpu.name in placement.devices)
    return placement._replace(rank=next(places, 0))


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
