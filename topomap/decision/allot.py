"""Which cores: asks the planner for the placement that a layout describes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from topomap.decision.peers import KnownPeers, Layout, NewWorkers, only
from topomap.decision.situation import Situation
from topomap.environ.state import Sharing
from topomap.model.cpuset import CpuSet
from topomap.model.errors import PlanError
from topomap.placement.mapping import Gpus
from topomap.placement.planner import Planner, describe, reason_for, slice_owners
from topomap.placement.quota import quota_part, slices_fraction, thread_clause, within_quota
from topomap.placement.shared_cores import SharedCores
from topomap.placement.values import Placement


class Allotment(NamedTuple):
    """A worker's placement, with what the later stages need to know of how it came about."""

    placement: Placement
    quota: int | None  # the threads that its part of a CPU quota allows
    rank: tuple[int, int | None] | None  # with the number of ranks, if that is known
    has_peers: bool  # It may be one of several workers.
    is_share: bool  # The cores beside its own are others', so its descendants must keep off them.
    is_part_of_plan: bool  # The planner has divided the scope among it and others.
    why_not_pinned: str | None = None
    may_start_workers: bool = False  # It probably starts workers of its own.
    is_started: bool = False  # topomap starts it, as one of its workers.
    announced: Gpus = ()  # what the device variables name, if that is not its placement's devices
    keeps_cpuset: bool = False
    sharing: Sharing | None = None  # for its descendants, if it shares cores on purpose


def planner_for(situation: Situation) -> Planner:
    scope = situation.scope
    return Planner(situation.machine, scope.cpus, situation.options, scope.has_isolated)


def allot(situation: Situation, layout: Layout) -> Allotment:
    """Return what one process gets."""
    local = situation.rank
    workers = layout.peers.workers
    planner = None if situation.named.unmatched_count else planner_for(situation)
    placement = place(situation, layout, planner)
    has_peers = local.size != 1 if local else len(workers) > 1
    sharing = situation.scope.sharing
    shares_on_purpose = placement.shared and (layout.cores == "shared" or layout.may_share)
    if planner and shares_on_purpose:
        own = _cores_with_slice(situation, layout, planner) & placement.cpus
        sharing = Sharing(own_cpus=own or placement.cpus, threads=placement.threads)
    return Allotment(
        placement=placement,
        quota=_part_of_quota(situation, workers, layout.gpus),
        rank=(local.rank, local.size) if local else None,
        has_peers=has_peers,
        is_share=has_peers or situation.scope.sliced,
        is_part_of_plan=len(workers) > 1,
        why_not_pinned=layout.why_not_pinned,
        may_start_workers=layout.may_start_workers,
        announced=layout.announced,
        keeps_cpuset=layout.keeps_cpuset,
        sharing=sharing,
    )


def allot_to_new_workers(situation: Situation, new: NewWorkers) -> list[Allotment]:
    """Return what each of the workers gets that a process is about to start."""
    count = len(new.workers)
    if situation.named.unmatched_count:
        placements = [_unplanned(situation)._replace(rank=rank) for rank in range(count)]
    else:
        placements = _plan(situation, new, planner_for(situation), _core_count(situation))
    quota = _part_of_quota(situation, new.workers, ())
    return [
        Allotment(
            placement=within_quota(situation.machine, placement, quota),
            quota=quota,
            rank=(placement.rank, count),
            has_peers=count > 1,
            is_share=count > 1 or situation.scope.sliced,
            is_part_of_plan=count > 1,
            why_not_pinned=situation.doubt,
            is_started=True,
        )
        for placement in placements
    ]


def place(situation: Situation, layout: Layout, planner: Planner | None) -> Placement:
    """Return one process's placement. With no planner, that only describes its present mask.

    Situations with one scope and the same options can have one planner, and so share its work.
    """
    scope = situation.scope
    placement = _planned(situation, layout, planner) if planner else _unplanned(situation)
    if scope.follower_mask and not placement.cpus <= scope.follower_mask:
        placement = _within_mask(situation, layout, placement, scope.follower_mask)
    if scope.sharing:
        placement = _still_shared(layout, placement, scope.sharing)
    if situation.rank:
        placement = placement._replace(rank=situation.rank.rank)
    quota = _part_of_quota(situation, layout.peers.workers, layout.gpus)
    return within_quota(situation.machine, placement, quota)


def _unplanned(situation: Situation) -> Placement:
    return describe(situation.machine, [()], [situation.process.mask])[0]


def _planned(situation: Situation, layout: Layout, planner: Planner) -> Placement:
    if layout.cores == "shared":
        return _shared_cores(situation, layout, planner)
    if layout.cores == "all":
        return _all_cores(situation, layout, planner)
    count = _core_count(situation)
    try:
        own = _own_cores(situation, layout, planner, count)
    except PlanError:
        # A site's count that cannot be met is dropped, with a warning.
        if not layout.may_share or "cores_per_worker" in situation.request.defaults:
            raise
        planner.place([layout.gpus], count=count)  # A count beyond all the cores is an error.
        return _shared_cores(situation, layout._replace(shared=True), planner, count)
    if count and layout.may_share and _neighbour_must_share(situation, layout, planner, count):
        return own._replace(shared=True)
    if layout.cores == "spare":
        more = _neighbourhood(situation, layout.gpus, planner).slices_and_spare(layout.gpus)
        if not more <= own.cpus:
            return _described(situation, layout.gpus, own.cpus | more, has_spare=True)
    return own


def _neighbour_must_share(
    situation: Situation, layout: Layout, planner: Planner, count: int
) -> bool:
    """Whether a GPU's slice is too small for the count, so that its rank takes these cores too."""
    if situation.is_alone or layout.peers.slices is None:
        return False
    smallest = _neighbourhood(situation, layout.gpus, planner).smallest_slice * len(layout.gpus)
    return smallest < count * len(layout.peers.workers)


def _plan(
    situation: Situation, division: KnownPeers | NewWorkers, planner: Planner, count: int | None
) -> list[Placement]:
    widen = bool(situation.options["widen"])
    return list(planner.place(division.workers, count=count, widen=widen, slices=division.slices))


def _own_cores(
    situation: Situation, layout: Layout, planner: Planner, count: int | None
) -> Placement:
    """Return the process's part of the plan, of `count` cores or else an even share."""
    peers = layout.peers
    if not isinstance(peers, KnownPeers):
        return _undivided(situation, layout, planner, count)
    plan = _plan(situation, peers, planner, count)
    placement = plan[peers.position]
    # With more GPUs than cores, the slices of ranks that are not in the plan overlap this one.
    has_unlisted_peers = situation.rank is not None and situation.rank.size != len(plan)
    is_crowded = has_unlisted_peers and len(peers.slices or ()) > len(planner.cores)
    shared = layout.shared or is_crowded or placement.shared
    if peers.workers[peers.position] != layout.gpus:
        placement = _described(
            situation, layout.gpus, placement.cpus, has_spare=layout.may_start_workers
        )
    return placement._replace(shared=shared)


def _cores_with_slice(situation: Situation, layout: Layout, planner: Planner) -> CpuSet:
    """Return the cores that a worker on shared cores would have had with --slice."""
    peers = layout.peers
    gpus = layout.gpus
    if not isinstance(peers, KnownPeers):
        peers = only(gpus, situation.slice_owners(gpus))
    elif peers.slices is None and gpus in peers.workers:
        peers = peers._replace(slices=situation.slice_owners(gpus))
    return _plan(situation, peers, planner, count=None)[peers.position].cpus


def _undivided(
    situation: Situation, layout: Layout, planner: Planner, count: int | None
) -> Placement:
    """Return the part of the scope that is near a rank's GPUs, or else all of it."""
    local = situation.rank
    gpus = layout.gpus
    widen = bool(situation.options["widen"])
    placement = planner.place([gpus], count=count, widen=widen)[0]
    # Ranks with the same mask would all take the same few cores, so a count is only checked.
    if layout.shared or not count:
        has_near_cpus = any(gpu.cpus & situation.scope.cpus for gpu in gpus)
        if placement.fit != "unknown" and has_near_cpus:
            cpus = planner.place([gpus], widen=widen)[0].cpus
        else:
            cpus = CpuSet().union(*planner.cores)
        placement = _described(situation, gpus, cpus)._replace(shared=layout.shared)
    if not local or not local.bound:
        return placement
    if layout.shared:  # The launcher gave several ranks this mask, as it does with sockets.
        all_masks = (local.size or 1) * len(situation.scope.cpus)
        on_this_mask = math.ceil(all_masks / len(situation.machine.cpus))
        placement = placement._replace(threads=count or max(placement.threads // on_this_mask, 1))
    return placement._replace(reason=f"{placement.reason}, within the launcher's mask")


def _shared_cores(
    situation: Situation, layout: Layout, planner: Planner, count: int | None = None
) -> Placement:
    """Return the shared cores near the process's GPUs, with `count` threads or its fair number."""
    assert situation.rank
    peers = layout.peers
    gpus = layout.gpus
    if isinstance(peers, KnownPeers) and set(gpus) <= set(peers.workers[peers.position]):
        gpus = peers.workers[peers.position]  # It may have chosen only part of its group.
    cores = _neighbourhood(situation, gpus, planner)
    placement = _described(situation, layout.gpus, cores.cpus(gpus), has_spare=True)
    core_count = placement.threads
    ranks = situation.rank.size
    job_gpus = situation.job_gpus or 1
    if count:
        threads = min(count, len(placement.cpus))
    elif situation.is_alone:
        threads = core_count
    else:
        threads = min(cores.threads(gpus, ranks, job_gpus), core_count)
    # A rank that sees only its own GPUs cannot tell whether another has been shown the same.
    shared = layout.shared or bool(situation.own_gpus) or cores.meets_others(gpus, ranks, job_gpus)
    reason = reason_for(layout.gpus, placement.fit, core_count, shared)
    if shared:
        reason += thread_clause(threads)
    return placement._replace(threads=threads, shared=shared, reason=reason)


def _neighbourhood(situation: Situation, gpus: Gpus, planner: Planner) -> SharedCores:
    """Return the shared cores of the scope, with a slice for each of these GPUs."""
    owners = situation.slice_owners(gpus)
    cores = planner.shared_cores(owners)
    without_slice = tuple(gpu for gpu in gpus if not cores.has_slice(gpu))
    return planner.shared_cores(owners + without_slice) if without_slice else cores


def _all_cores(situation: Situation, layout: Layout, planner: Planner) -> Placement:
    """Return all of the scope's cores, for a process that has nobody to divide them with."""
    placement = _described(situation, layout.gpus, CpuSet().union(*planner.cores), has_spare=True)
    if dealt := situation.scope.started_worker:
        return placement._replace(shared=dealt.shared)
    if placement.fit == "remote":
        return placement._replace(reason=f"all {placement.threads} core(s) that the job may use")
    return placement


def _still_shared(layout: Layout, placement: Placement, sharing: Sharing) -> Placement:
    """Mark any part of a worker's shared cores as shared, with no more threads than the whole."""
    reason = reason_for(layout.gpus, placement.fit, placement.threads, shared=True)
    threads = min(placement.threads, sharing.threads)
    return placement._replace(threads=threads, shared=True, reason=reason)


def _within_mask(
    situation: Situation, layout: Layout, planned: Placement, mask: CpuSet
) -> Placement:
    """Return the part of a mask that is near the GPUs, in place of the planned cores.

    Whatever narrowed a follower may know better, as vLLM does of a Xeon's fastest cores.
    """
    near = CpuSet().union(*(gpu.cpus for gpu in layout.gpus))
    kept = _described(situation, layout.gpus, mask & near or mask)
    reason = f"{kept.reason}, within the mask that it was given"
    return kept._replace(threads=min(kept.threads, planned.threads), shared=True, reason=reason)


def _part_of_quota(situation: Situation, workers: Sequence[Gpus], gpus: Gpus) -> int | None:
    """Return the threads that a worker's part of the CPU quota allows, if there is a quota.

    `workers` are those that are known to divide the scope, and `gpus` are this worker's.
    """
    machine = situation.machine
    scope = situation.scope
    if not machine.cpu_quota:
        return None
    listed = len(workers) or 1
    ranks = situation.rank.size if situation.rank else None
    if not ranks and not situation.is_alone and gpus:  # There may be a worker for each GPU.
        ranks = max(situation.job_gpus // len(gpus), listed)
    fraction = 1 / (ranks or listed)
    if scope.sliced:  # Other jobs use the other GPUs' slices, and draw on the same quota.
        workers = workers or [gpus]
        owners = scope.gpus if scope.share else ()
        owners = owners or slice_owners(machine, machine.cpus, workers)
        fraction = min(fraction, slices_fraction(owners, workers) / listed)
    return quota_part(scope.quota or machine.cpu_quota, fraction)


def _core_count(situation: Situation) -> int | None:
    return situation.options["cores_per_worker"]


def _described(
    situation: Situation, gpus: Gpus, cpus: CpuSet, has_spare: bool = False
) -> Placement:
    """Return a placement on given CPUs. `has_spare` lets them include a package's spare cores."""
    widened = has_spare or bool(situation.options["widen"])
    return describe(situation.machine, [gpus], [cpus], widened=widened)[0]
