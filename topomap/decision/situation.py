"""Where a process stands: the CPUs to plan from, its rank, and what encloses it."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from topomap.decision.launchers import Rank, read_rank
from topomap.decision.nesting import enclosing, gpus_of
from topomap.decision.request import Observation, Request
from topomap.decision.state import Holder, read_state
from topomap.discovery.machine import Machine
from topomap.model.cpuset import CpuSet
from topomap.model.device import Device
from topomap.model.errors import PlanError
from topomap.placement.mapping import Gpus, assign_gpus, needs_size
from topomap.vendors import visibility


class Situation(NamedTuple):
    allowed: CpuSet
    rank: Rank | None = None
    bound: bool = False  # the launcher gave this rank a mask of its own
    same_gpus: bool = False  # the launcher is known to see the GPUs that this rank sees
    share: Holder | None = None  # the share that it divides
    within: Gpus = ()  # that share's GPUs
    enclosing: tuple[Holder, ...] = ()  # the placements that its descendants may fall back on
    masks: Mapping[int, CpuSet] = {}  # those that the launcher gave its ranks, as far as known


def situation(
    machine: Machine,
    state: Observation,
    request: Request,
    holders: Sequence[Holder],
    named: Sequence[Device] | None,
) -> Situation:
    """Raises ParseError if the launcher's variables make no sense."""
    # The variables may have come from another machine, or somebody may have moved us since.
    if holders and not (state.mask <= holders[0].cpus or holders[0].cpus == state.launcher_mask):
        holders = ()
    if holders and holders[0].pinned_by == state.pid and not request.before_start:
        holders = holders[1:]
    given = None if request.rank is None else Rank(request.rank, request.size)
    if request.starts_workers and any(holder.gave_rank for holder in holders):
        workers = assign_gpus(machine, request.size, request.options | {"devices": named})
        given = Rank(0, len(workers))
    inner = enclosing(machine, holders, state.env, named, given)

    allowed = machine.source.cgroup_cpus if request.rebind else state.found
    share = inner[0] if inner and inner[0].is_share else None
    where = Situation(
        inner[0].cpus & allowed or allowed if inner else allowed,
        share=share,
        within=gpus_of(machine, share) if share else (),
        enclosing=tuple(inner or (holder for holder in holders if not holder.is_share)),
    )
    if request.starts_workers:
        return where
    me = _rank(state.env, request, share.launcher if share else {})
    if me and share and _restates(me, share, state):
        return where
    if me and me.launcher and me.size is None and needs_size(request.options):
        me = me._replace(size=me.launcher.likely_size(state.env))
    bound, same_gpus = _by_launcher(machine, state, me)
    if me and me.launcher and request.options["map"] == "closest":
        listed = me.launcher.masks(state.env)  # it starts again if there are more ranks
        masks = dict(zip(range(me.size or 0), itertools.cycle(listed)))
        where = where._replace(
            masks=masks if masks.get(me.rank) == allowed else state.sibling_masks
        )
    return where._replace(rank=me, bound=bound and not request.rebind, same_gpus=same_gpus)


def _rank(env: Mapping[str, str], request: Request, used: Mapping[str, str]) -> Rank | None:
    """`used` are the variables of launchers whose ranks an enclosing share has accounted for."""
    me = read_rank(env, used) if request.rank is None else Rank(request.rank, request.size)
    if request.size and (me or (request.size > 1 and not used)):
        if not me or me.rank >= request.size:
            raise PlanError(f"a size of {request.size} needs a rank below it; give rank=")
        me = me._replace(size=request.size)
    return me


def _restates(me: Rank, share: Holder, state: Observation) -> bool:
    """Whether this is the share's own rank said again, and not one of several within it."""
    if not share.rank or me.rank != share.rank[0] or me.size not in (None, share.rank[1]):
        return False
    if me.launcher:  # a script has copied it, as from SLURM_LOCALID to LOCAL_RANK
        return me.launcher.copies_rank and state.env.keys().isdisjoint(me.launcher.job_variables)
    return read_state(state.env).pid == state.pid  # a data loader's number is its own


def _by_launcher(machine: Machine, state: Observation, me: Rank | None) -> tuple[bool, bool]:
    """Whether the launcher gave this rank its own mask, and whether it sees the same GPUs."""
    if not me or not me.launcher:
        return False, False
    if me.launcher.says_bound(state.env):
        return True, False
    bound = False
    if state.launcher_mask is not None:
        limit = machine.source.cgroup_cpus
        common = {limit, state.launcher_mask & limit, *me.launcher.masks(state.env)}
        bound = not {state.mask, state.found} & common
    theirs = None if me.launcher.assigns_gpus else state.launcher_env
    return bound, theirs is not None and visibility(theirs) == visibility(state.env)
