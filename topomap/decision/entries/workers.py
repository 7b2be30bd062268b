"""The decision for the workers that a process is about to start: `--workers` and the pool."""

from collections.abc import Iterator

from topomap.decision.allot import allot_to_new_workers
from topomap.decision.bindings import make_bindings
from topomap.decision.checks import check_machine, check_remote
from topomap.decision.deals import assigned
from topomap.decision.entries.process import lay_out_process
from topomap.decision.entries.steps import finish, situation_of_process
from topomap.decision.named import find_named
from topomap.decision.peers import NewWorkers
from topomap.decision.request import Binding, Decision, Observation, Request
from topomap.decision.scope import scope_of_process, valid_enclosures
from topomap.decision.situation import Situation
from topomap.decision.variables import ending_following, with_variables
from topomap.discovery.machine import Machine
from topomap.environ.launchers import Rank
from topomap.environ.ownership import Environment
from topomap.model.errors import Notice, Notices
from topomap.placement.mapping import assign_gpus
from topomap.placement.options import policy_of


def decide_for_workers(
    machine: Machine, process: Observation, request: Request, *, are_followed: bool = False
) -> Decision:
    """Return a binding for each new worker. They divide the scope, whatever launcher is around."""
    situation = _situation(machine, process, request)._replace(is_followed=are_followed)
    new = _new_workers(situation)
    allotments = allot_to_new_workers(situation, new)
    placements = [allotment.placement for allotment in allotments]

    policy = policy_of(request.options)
    warnings = Notices(check_machine(situation, sets_policy=bool(policy)))
    if len(placements) > 1 and not situation.named.unmatched_count:
        warnings.extend(_started_in_every_rank(situation, len(placements)))
    if not situation.doubt and any(placement.fit == "remote" for placement in placements):
        by_default = allot_to_new_workers(situation.without_far_options(), new)
        warnings.extend(check_remote(situation, placements, [a.placement for a in by_default]))

    bindings = []
    bare = make_bindings(situation, allotments, policy, warnings)
    for allotment, binding in zip(allotments, bare, strict=True):
        binding = with_variables(
            situation, allotment, binding, warnings, adds_switches=process.before_start
        )
        # These workers have their cores, so no outer job's hook may move them.
        if not are_followed:
            binding = ending_following(situation, binding)
        bindings.append(binding)
    decision = finish(situation, allotments[0], bindings, warnings)._replace(starts_workers=True)
    if request.exports_ranks:
        return decision._replace(bindings=_with_rank_variables(decision.bindings))
    return decision


def _situation(machine: Machine, process: Observation, request: Request) -> Situation:
    env = Environment(process.env)
    named = find_named(machine, request)
    enclosures = env.state.enclosures
    # If this process has pinned itself as rank 0 of as many ranks, the workers are its peers.
    as_rank = None
    if any(enclosure.gave_rank for enclosure in valid_enclosures(process, enclosures)):
        devices = named.devices or machine.catalog.visible
        per_worker = request.options["gpus_per_worker"]
        as_rank = Rank(0, len(assign_gpus(machine, devices, request.size, per_worker)))
    scope = scope_of_process(
        machine,
        process,
        request,
        enclosures,
        named=named.devices,
        given_rank=as_rank,
        listed=named.devices,
    )
    situation = Situation(
        machine=machine, process=process, request=request, env=env, named=named, scope=scope
    )
    return situation.on_own_cores()


def _new_workers(situation: Situation) -> NewWorkers:
    request = situation.request
    named = situation.named
    if named.unmatched_count:  # There is nothing to plan for, but every worker must still start.
        return NewWorkers(
            workers=[()] * (request.size or len(named.devices) + named.unmatched_count)
        )
    workers = assigned(situation, request.size, situation.gpus_per_worker)
    return NewWorkers(workers=workers, slices=situation.slices(*workers))


def _started_in_every_rank(situation: Situation, count: int) -> Iterator[Notice]:
    """Warn if this is one of several ranks, whose workers would all take the same cores or GPUs."""
    machine = situation.machine
    process = situation.process
    for_itself = situation.request._replace(size=None)
    local = situation_of_process(machine, process, for_itself).rank
    if not local or not local.launcher or (local.size or local.rank + 1) == 1:
        return
    itself, layout = lay_out_process(machine, process, for_itself)
    has_own_gpus = itself.own_gpus or situation.named.devices or not situation.devices
    is_only_one_on_slice = layout.peers.slices is not None and len(layout.peers.workers) == 1
    has_own_slice = layout.cores == "own" and is_only_one_on_slice and not layout.shared
    if has_own_gpus and (local.bound or has_own_slice):
        return
    total = f"{local.size * count} processes" if local.size else "all of them"
    yield Notice(
        "workers-in-rank",
        f"this is one of {local.launcher.name}'s ranks, and each starts {count} workers, "
        f"so {total} compete for the same cores or GPUs; start one rank on each machine, or "
        "let the ranks be the workers",
    )


def _with_rank_variables(bindings: list[Binding]) -> list[Binding]:
    """Tell each worker its rank, as torchrun would."""
    result = []
    for rank, binding in enumerate(bindings):
        own = {"LOCAL_RANK": str(rank), "LOCAL_WORLD_SIZE": str(len(bindings))}
        exported = {**binding.exported, **own}
        result.append(binding._replace(variables=binding.variables | own, exported=exported))
    return result
