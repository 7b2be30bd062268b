"""The decision for a process of a followed job, once it has selected a GPU."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial

from topomap.decision import layout as rules
from topomap.decision.allot import place, planner_for
from topomap.decision.entries.steps import bind_one, finish, sparing_launchers
from topomap.decision.hiding import hide_other_gpus
from topomap.decision.named import find_named
from topomap.decision.peers import Layout, only
from topomap.decision.rank import rank_of_follower
from topomap.decision.request import Decision, Observation, Request
from topomap.decision.scope import scope_of_follower
from topomap.decision.sharing import with_cores
from topomap.decision.situation import Situation
from topomap.decision.variables import with_variables
from topomap.discovery.machine import Machine
from topomap.environ.ownership import Environment
from topomap.environ.state import Job
from topomap.model.errors import Notices
from topomap.placement.options import Trait, asks, having, policy_of
from topomap.placement.values import Picked, Placement


def follower_request(job: Job, selected: Iterable[str]) -> Request:
    """Return the request of a process that has selected some GPUs. Its options are its job's.

    The job has applied the site's defaults that concern it as a whole. A follower may have to pass
    over those for one worker, or find that they cannot be met.
    """
    per_worker = having(Trait.PER_WORKER)
    defaults = {name: flag for name, flag in job.defaults.items() if name in per_worker}
    return Request(near=tuple(selected), options=job.options, job_defaults=defaults)


def decide_for_follower(
    machine: Machine, process: Observation, request: Request, *, job: Job
) -> Decision:
    """Return the binding of a follower: its part of its job's cores, near the GPUs it selected."""

    def lay_out(request: Request) -> tuple[Situation, Layout]:
        return _lay_out(_situation(machine, process, request, job))

    situation, layout = sparing_launchers(request, lay_out)
    allotment, binding, warnings = bind_one(situation, layout, policy_of(situation.options))
    binding = binding._replace(placement=_numbered(situation, binding.placement))
    # OpenMP has loaded by now, so new places would reach only the follower's children.
    binding = with_variables(
        situation, allotment, binding, warnings, adds_switches=False, renews_places=False
    )
    return finish(situation, allotment, [binding], warnings)


def preview_followers(
    machine: Machine, process: Observation, job: Job, gpus: Sequence[str], picked: Picked | None
) -> Iterator[Placement]:
    """Yield what a follower would get on selecting each of these GPUs."""
    if not gpus:
        return
    # A follower's scope and rank do not depend on its GPU, so one planner does for all.
    first = _situation(machine, process, follower_request(job, job.gpus[:1]), job)
    planner = planner_for(first)
    for gpu in gpus:
        request = follower_request(job, [gpu])
        situation, layout = _lay_out(
            first._replace(request=request, named=find_named(machine, request))
        )
        placement = _numbered(situation, place(situation, layout, planner))
        # A pick hides the other GPUs from the whole job, which changes their numbers.
        yield hide_other_gpus(
            situation._replace(request=Request(picked=picked)), placement, Notices()
        )[0]


def _situation(machine: Machine, process: Observation, request: Request, job: Job) -> Situation:
    env = Environment(process.env)
    named = find_named(machine, request)
    situation = Situation(
        machine=machine,
        process=process,
        request=request,
        env=env,
        named=named,
        scope=scope_of_follower(machine, process, job, env.state.enclosures, named.devices),
        is_followed=True,
        selects_one_by_one=True,
    )
    situation = situation.with_rank(partial(rank_of_follower, process, job))
    # With no launcher, only multiprocessing's children are likely to have peers.
    if situation.rank and not situation.rank.launcher and not process.by_multiprocessing:
        situation = situation._replace(is_alone=True)
    return situation.on_own_cores_if_dividing()


def _lay_out(situation: Situation) -> tuple[Situation, Layout]:
    if situation.chose_job_gpus:  # The job's cores are sliced among the job's GPUs.
        situation = situation._replace(sliced_among=situation.devices)
    layout = rules.unless_uncertain(situation, _first_fit)
    # The job has already settled how much of its cpuset to keep.
    has_only_gpu = len(layout.gpus) == 1 and situation.devices == layout.gpus
    is_only_worker = has_only_gpu and not situation.has_known_peers
    return situation, with_cores(situation, layout, has_peers=True, is_only_worker=is_only_worker)


def _first_fit(situation: Situation) -> Layout:
    local = situation.rank
    selected = situation.near
    if not local:  # The launcher's variables cannot be read.
        return rules.without_rank(situation)
    if layout := _may_drive_every_gpu(situation) or rules.left_to_launcher(situation):
        return layout
    if situation.chose_job_gpus:
        # It selects its GPUs one by one, and its first cores must stay its own. So every rank
        # counts as having one group of GPUs.
        return rules.on_chosen_groups(situation, groups_per_rank=1)._replace(gpus=selected)
    if rules.names_gpu_outside(situation, situation.devices):
        peers = only(selected, situation.slice_owners(selected))
        return Layout(gpus=selected, peers=peers, shared=local.size != 1)
    return rules.other_target(situation) or rules.one_of_ranks(situation)


def _may_drive_every_gpu(situation: Situation) -> Layout | None:
    """A program that is not distributed selects device 0, and may then use all the job's GPUs."""
    assert situation.rank
    if situation.rank.launcher or not situation.is_alone:
        return None
    visible = situation.machine.catalog.visible
    gpus = tuple(gpu for gpu in visible if gpu in situation.devices)
    is_one_worker = asks(situation.request.without_defaults().options, Trait.PER_WORKER)
    if len(gpus) < 2 or situation.near != visible[:1] or is_one_worker:
        return None
    everything = (situation.machine.device("machine"),)
    return Layout(gpus=gpus, peers=only(everything), may_start_workers=True)


def _numbered(situation: Situation, placement: Placement) -> Placement:
    """Number a follower by its GPU, if no launcher has said how many ranks there are."""
    if not situation.rank or situation.rank.size:
        return placement
    positions = (n for n, gpu in enumerate(situation.devices) if gpu.name in placement.devices)
    return placement._replace(rank=next(positions, 0))
