"""Which of a launcher's ranks a process is, and what the launcher has already done to it."""

import itertools
from collections.abc import Mapping

from topomap.decision.request import Observation, Request
from topomap.decision.scope import Scope
from topomap.discovery.machine import Machine
from topomap.environ.launchers import Launcher, Rank, read_rank
from topomap.environ.ownership import Environment
from topomap.environ.state import Enclosure
from topomap.model.errors import PlanError
from topomap.placement.mapping import needs_size
from topomap.vendors import visibility


def find_rank(
    machine: Machine, seen: Observation, request: Request, env: Environment, scope: Scope
) -> Rank | None:
    """Its rank among those that divide the scope. Raises ParseError for unreadable variables."""
    if request.role == "workers" or request.picked:
        return None
    if request.job:
        return _with_likely_size(read_rank(seen.env, request.job.launcher) or Rank(0, None), seen)
    me = _stated(seen.env, request, scope.share.launcher if scope.share else {})
    is_threads_own = request.role == "thread" and request.rank is not None
    if not me or (scope.share and not is_threads_own and _restates(me, scope.share, seen, env)):
        return None
    if not (launcher := me.launcher):
        return me
    if request.near or request.options["slice"] or needs_size(request.options):
        me = _with_likely_size(me, seen)
    if request.options["map"] == "closest":
        # Slurm starts its list again if there are more ranks than masks.
        masks = dict(zip(range(me.size or 0), itertools.cycle(launcher.masks(seen.env))))
        own = masks.get(me.rank) == (machine.source.cgroup_cpus if request.rebind else seen.found)
        me = me._replace(masks=masks if own else seen.sibling_masks)
    if launcher.says_bound(seen.env):
        return me._replace(bound=not request.rebind)
    theirs = None if launcher.assigns_gpus else seen.launcher_env
    return me._replace(
        bound=_has_own_mask(machine, seen, launcher) and not request.rebind,
        same_gpus=theirs is not None and visibility(theirs) == visibility(seen.env),
    )


def _with_likely_size(me: Rank, seen: Observation) -> Rank:
    """For slices and mappings, which depend on the number of ranks."""
    return (
        me._replace(size=me.launcher.likely_size(seen.env)) if me.launcher and not me.size else me
    )


def _stated(env: Mapping[str, str], request: Request, used: Mapping[str, str]) -> Rank | None:
    """`used` are the variables of launchers whose ranks an enclosing share has accounted for."""
    me = read_rank(env, used) if request.rank is None else Rank(request.rank, request.size)
    if request.size and (me or (request.size > 1 and not used)):
        if not me or me.rank >= request.size:
            raise PlanError(f"a size of {request.size} needs a rank below it; give rank=")
        me = me._replace(size=request.size)
    return me


def _restates(me: Rank, share: Enclosure, seen: Observation, env: Environment) -> bool:
    """Whether this is the share's own rank said again, and not one of several within the share."""
    if not share.rank or me.rank != share.rank[0] or me.size not in (None, share.rank[1]):
        return False
    if me.launcher:  # A script has copied the rank, as from SLURM_LOCALID to LOCAL_RANK.
        return me.launcher.copies_rank and seen.env.keys().isdisjoint(me.launcher.job_variables)
    return env.state.pid == seen.pid  # In another process, it is a data loader's own number.


def _has_own_mask(machine: Machine, seen: Observation, launcher: Launcher) -> bool:
    """Whether the mask differs from those that all the launcher's ranks could have in common."""
    if seen.launcher_mask is None:
        return False
    limit = machine.source.cgroup_cpus
    common = {limit, seen.launcher_mask & limit, *launcher.masks(seen.env)}
    return not {seen.mask, seen.found} & common
