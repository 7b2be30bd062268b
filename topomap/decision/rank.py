"""Which of a launcher's ranks a process is, and what the launcher has already done to it."""

import itertools
from collections.abc import Mapping

from topomap.decision.request import Observation, Request
from topomap.decision.scope import Scope
from topomap.discovery.machine import Machine
from topomap.environ.launchers import Launcher, Rank, read_rank
from topomap.environ.state import Enclosure, Job, State
from topomap.model.cpuset import CpuSet
from topomap.model.errors import PlanError
from topomap.placement.mapping import needs_size
from topomap.vendors import visibility


def rank_of_process(
    machine: Machine, process: Observation, request: Request, state: State, scope: Scope
) -> Rank | None:
    """Return its rank among those that divide the scope. Raises ParseError for bad variables."""
    if request.picked:  # A pick goes outside any launcher.
        return None
    local = _stated_rank(process.env, request, scope.share)
    if not local or (scope.share and _restates(local, scope.share, process, state)):
        return None
    if not local.launcher:
        return local
    if request.near or request.options["slice"] or needs_size(request.options):
        local = _with_likely_size(local, process.env)
    if request.options["map"] == "closest":
        local = local._replace(masks=_masks_of_ranks(machine, process, request, local))
    return _with_launchers_doing(machine, process, local, rebinds=request.options["rebind"])


def rank_of_follower(process: Observation, job: Job) -> Rank:
    """Return its rank within its job. With no launcher there, it is one of an unknown number."""
    local = read_rank(process.env, used=job.launcher) or Rank(0, None)
    return _with_likely_size(local, process.env)


def given_rank(request: Request) -> Rank | None:
    """Return the rank in the caller's own arguments, if it gave one."""
    return None if request.rank is None else Rank(request.rank, request.size)


def _stated_rank(env: Mapping[str, str], request: Request, share: Enclosure | None) -> Rank | None:
    """Return the rank in the arguments, or else from a launcher that is inside the share."""
    outer_launchers = share.launcher if share else {}
    local = given_rank(request) or read_rank(env, used=outer_launchers)
    if not request.size:
        return local
    if local and local.rank < request.size:
        return local._replace(size=request.size)
    if local or (request.size > 1 and not outer_launchers):
        raise PlanError(
            f"a size of {request.size} needs a rank from 0 to {request.size - 1}; give rank="
        )
    return None


def _restates(local: Rank, share: Enclosure, process: Observation, state: State) -> bool:
    """Whether this is the share's own rank said again, and not one of several within the share."""
    if not share.rank:
        return False
    number, size = share.rank
    if local.rank != number or local.size not in (None, size):
        return False
    if launcher := local.launcher:  # A script may have copied SLURM_LOCALID to LOCAL_RANK.
        return launcher.copies_rank and process.env.keys().isdisjoint(launcher.job_variables)
    return state.pid == process.pid  # In another process, it is a data loader's own number.


def _with_likely_size(local: Rank, env: Mapping[str, str]) -> Rank:
    """Guess a size that the launcher does not give, since slices and mappings depend on one."""
    if local.launcher and not local.size:
        return local._replace(size=local.launcher.likely_size(env))
    return local


def _masks_of_ranks(
    machine: Machine, process: Observation, request: Request, local: Rank
) -> Mapping[int, CpuSet]:
    """Return the ranks' masks: as the launcher lists them if that fits, or else as /proc shows."""
    assert local.launcher
    # Slurm starts its list again if there are more ranks than masks.
    listed = dict(zip(range(local.size or 0), itertools.cycle(local.launcher.masks(process.env))))
    own = machine.source.cgroup_cpus if request.options["rebind"] else process.found
    return listed if listed.get(local.rank) == own else process.sibling_masks


def _with_launchers_doing(
    machine: Machine, process: Observation, local: Rank, *, rebinds: bool
) -> Rank:
    """Note whether the launcher has bound this rank, and whether all ranks see the same GPUs."""
    launcher = local.launcher
    assert launcher
    if launcher.says_bound(process.env):
        return local._replace(bound=not rebinds)
    theirs = None if launcher.assigns_gpus else process.launcher_env
    return local._replace(
        bound=_has_own_mask(machine, process, launcher) and not rebinds,
        same_gpus=theirs is not None and visibility(theirs) == visibility(process.env),
    )


def _has_own_mask(machine: Machine, process: Observation, launcher: Launcher) -> bool:
    """Whether the mask differs from those that all the launcher's ranks could have in common."""
    if process.launcher_mask is None:
        return False
    limit = machine.source.cgroup_cpus
    common = {limit, process.launcher_mask & limit, *launcher.masks(process.env)}
    return not {process.mask, process.found} & common
