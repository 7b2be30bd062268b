"""Decides what to do to a process, or to the workers that it starts. Nothing here does I/O.

`run`, `pin()`, followers, claims, the pool and `--dry-run` all come through `decide`.
"""

from collections.abc import Collection, Iterator, Sequence

from topomap.decision import threads, variables
from topomap.decision.allot import allot, left_alone, not_pinned, sharing_of
from topomap.decision.checks import check
from topomap.decision.defaults import VARIABLE
from topomap.decision.isolation import isolated
from topomap.decision.layout import is_share, lay_out
from topomap.decision.plan import network_for, with_priority_reasons
from topomap.decision.request import PER_WORKER, POLICIES, Binding, Decision, Observation, Request
from topomap.decision.sharing import keeps_cpuset
from topomap.decision.situation import Layout, Situation, find_situation
from topomap.discovery.machine import Machine
from topomap.environ.launchers import read_rank
from topomap.environ.openmp import OPENMP_PLACES, conflicts
from topomap.environ.ownership import Environment, is_disabled
from topomap.environ.state import Enclosure, State
from topomap.model.cpuset import CpuSet
from topomap.model.errors import Notice, Notices, PlanError
from topomap.model.thread_libraries import thread_counts
from topomap.placement.memory import with_memory_nodes
from topomap.placement.values import Placement


def decide(machine: Machine, seen: Observation, request: Request) -> Decision:
    """A wrong request raises. A problem in the environment is a warning."""
    given, env, warnings = request, Environment(seen.env), Notices()
    request = _checked(given)
    if kept := _kept(machine, env.state, seen, _checked(given.without_defaults())):
        bindings, left_on = [kept], list[str]()
    else:
        case = find_situation(machine, seen, request, env)
        layout = lay_out(case)
        for_launcher = given.without_defaults((*PER_WORKER, "memory"))
        if for_launcher != given and _may_start_workers(case, layout):
            return decide(machine, seen, for_launcher)  # Its workers apply the rest themselves.
        placements = allot(case, layout)
        warnings.extend(check(case, layout, placements))
        bindings = _bindings(case, layout, placements, warnings)
        left_on = variables.switches_left_on(case, layout, placements[0])
    bindings = _with_history(bindings, seen, request, env)
    if is_disabled(seen.env):
        return Decision(bindings, Notices())
    if seen.before_start or not kept:  # A data loader need not repeat its rank's warnings.
        warnings.extend(_conflicts(env, bindings, left_on))
    warnings.extend(_shortfalls(seen, bindings))
    bindings = [b if b.placement.memory_nodes else b._replace(memory=None) for b in bindings]
    defaults = tuple(request.defaults.values())
    return Decision(bindings, warnings, defaults=defaults, options=request.options)


def _may_start_workers(case: Situation, layout: Layout) -> bool:
    """A launcher's only rank may too, as under `mpirun -n 1 torchrun`, if it has GPUs to spare."""
    is_lone = case.rank and case.rank.size == 1 and not case.near
    is_launcher = layout.is_launcher or bool(is_lone and len(case.devices) > len(layout.gpus))
    return is_launcher and case.request.role != "job"


def check_pick(machine: Machine, request: Request) -> None:
    """What is wrong with `--pick` whichever GPUs are free."""
    if request.near:
        raise PlanError("--pick chooses the GPUs, so it cannot take --near; --devices narrows it")
    if (me := read_rank(machine.env)) and me.launcher and me.size != 1:
        raise PlanError(
            f"--pick goes outside a launcher, and this is one of {me.launcher.name}'s ranks: "
            "write topomap run --pick N -- LAUNCHER ..."
        )


def _checked(request: Request) -> Request:
    """With its memory policy as one of the plain words."""
    memory = request.memory.strip().lower() if isinstance(request.memory, str) else request.memory
    if memory not in (None, *POLICIES):
        raise PlanError(
            f"the memory policy is one of {', '.join(POLICIES)}, not {request.memory!r}"
        )
    if request.options["pick"] is not None and not request.picked:
        raise PlanError("picked GPUs must be claimed: use `with topomap.claim(N):` around this")
    if memory is None and request.options["memory_nodes"] is not None:
        memory = "preferred"
    return request._replace(memory=memory)


def _kept(machine: Machine, before: State, seen: Observation, request: Request) -> Binding | None:
    """The binding that it has, for the same worker or its helper, if that asks for nothing new."""
    held = before.placement
    if not held or not held.applied or held.cpus != seen.mask:
        return None
    if request.memory and not set(held.memory_nodes) <= set(machine.allowed_nodes):
        return None
    is_same = before.same_rank(seen.env) and before.same_gpus(seen.env)
    is_same = is_same and before.defaults == seen.env.get(VARIABLE, "")
    if not is_same or request._replace(memory=None) != Request():
        return None
    quota = before.enclosures[0].quota if before.enclosures else None
    in_share = any(enclosure.is_share for enclosure in before.enclosures)
    return Binding(
        placement=held,
        found=seen.found,
        variables={},
        binds=not seen.openmp_shrank,
        memory=request.memory,
        enclosing=before.enclosures,
        exported=before.exported,
        quota=quota,
        misleads=threads.mask_misleads(held, in_share, quota),
    )


def _bindings(
    case: Situation, layout: Layout, placements: list[Placement], warnings: Notices
) -> list[Binding]:
    machine, request = case.machine, case.request
    if layout.cause:
        placements = [left_alone(case, layout, each) for each in placements]
    else:
        placements = with_priority_reasons(machine, case.options, placements, warnings)
    if case.policy:
        placements = with_memory_nodes(machine, placements, case.options["memory_nodes"], warnings)
    bindings = [_binding(case, layout, placement, warnings) for placement in placements]
    unbound, is_job = not_pinned(machine, case.seen.mask, ""), request.role == "job"
    bindings = [each._replace(unbound=unbound, is_job=is_job) for each in bindings]
    bindings = _with_nics(case, bindings, warnings)
    if request.picked:
        first = bindings[0].placement
        first = first._replace(reason=f"{first.reason}; {request.picked.reason}")
        bindings[0] = bindings[0]._replace(placement=first)
    if request.role == "thread":
        return [bindings[0]._replace(variables={}, exported={}, is_thread=True)]
    for rank, binding in enumerate(bindings if request.exports_ranks else ()):
        own = {"LOCAL_RANK": str(rank), "LOCAL_WORLD_SIZE": str(len(bindings))}
        changes, exported = binding.variables | own, {**binding.exported, **own}
        bindings[rank] = binding._replace(variables=changes, exported=exported)
    return bindings


def _binding(case: Situation, layout: Layout, placement: Placement, warnings: Notices) -> Binding:
    env = case.env
    placement, hiding = isolated(case, placement, warnings)
    announced = () if layout.cause else layout.announced
    changes = hiding | variables.device_variables(case, placement, announced)
    context = variables.opencl_context(case, layout, placement, bool(hiding), warnings)
    if is_disabled(env.variables):
        return _disabled(case, layout, placement, changes, context)
    quota, binds = threads.part_of_quota(case, layout), not layout.cause
    misleads = threads.mask_misleads(placement, threads.is_one_of_several(case, layout), quota)
    new = variables.library_variables(case, layout, placement, warnings) if binds else {}
    sets_places = "OMP_PLACES" in new
    new |= threads.count_variables(
        case, layout, placement, misleads=misleads, sets_places=sets_places
    )
    new |= threads.command_line_count(case, layout, placement) | context
    stale = variables.stale_names(case, placement) if binds else ()
    settings, ours = variables.replaced(env.ours, stale, new)
    changes |= settings
    if binds:
        changes |= variables.end_following(case)
        changes |= threads.lowered_counts(case, placement, misleads)
    return Binding(
        placement=placement,
        found=case.scope.found,
        variables=changes,
        binds=binds,
        memory=case.policy,
        enclosure=_enclosure(case, layout, placement, quota) if binds else None,
        enclosing=case.scope.enclosing if binds else env.state.enclosures,
        exported=ours,
        quota=quota,
        misleads=misleads,
    )


def _disabled(
    case: Situation,
    layout: Layout,
    placement: Placement,
    changes: variables.Changes,
    context: dict[str, str],
) -> Binding:
    """Under TOPOMAP_DISABLE, a worker gets only the variables that it needs in order to run."""
    count = threads.command_line_count(case, layout, not_pinned(case.machine, case.seen.mask, ""))
    return Binding(
        placement=placement._replace(reason="not pinned: TOPOMAP_DISABLE is set"),
        found=case.scope.found,
        variables=changes | count | context,
        binds=False,
        enclosing=case.env.state.enclosures,
        exported=case.env.ours | count | context,
    )


def _enclosure(
    case: Situation, layout: Layout, placement: Placement, quota: int | None
) -> Enclosure:
    request, rank = case.request, case.rank and (case.rank.rank, case.rank.size)
    if request.role == "workers":
        rank = placement.rank, len(layout.workers)
    # A pin() within `run` or a claim divides this placement, and does not replace it.
    pinned_by = None if case.seen.before_start or request.picked else case.seen.pid
    return Enclosure(
        cpus=placement.cpus,
        devices=placement.devices,
        quota=quota,
        is_share=is_share(case, layout),
        pinned_by=pinned_by,
        rank=rank,
        gave_rank=request.rank is not None,
        is_started=request.role == "workers",
        shared=placement.shared,
        keeps_cpuset=layout.cores == "all" and keeps_cpuset(case, layout),
        sharing=sharing_of(case, layout, placement),
    )


def _with_nics(case: Situation, bindings: list[Binding], warnings: Notices) -> list[Binding]:
    if not (network := network_for(case.machine, case.options)):
        return bindings
    from topomap.network.variables import NicVariables

    ours = {address for binding in bindings for address in binding.placement.pci}
    others = any(gpu.pci not in ours and not gpu.withheld for gpu in case.machine.gpus)
    has_peers = others or bool(case.rank and case.rank.size != 1)
    values, result = NicVariables(case.machine, network, has_peers, warnings), []
    warnings.extend(network.warnings(binding.placement for binding in bindings))
    for binding in bindings:
        placement = network.give(binding.placement)
        new = values.of(placement.nics)
        changes, exported = variables.replaced(binding.exported, variables.NIC_NAMES, new)
        changes = binding.variables | changes
        result.append(binding._replace(placement=placement, variables=changes, exported=exported))
    return result


def _with_history(
    bindings: list[Binding], seen: Observation, request: Request, env: Environment
) -> list[Binding]:
    """With what was so before topomap came, which the process's pools and descendants go by."""
    counts, first_found = thread_counts(env.users), env.first_found(seen.found)
    starts_job = request.role == "job" or (request.role == "workers" and request.job)
    job_counts = counts if starts_job else env.state.job_counts
    return [
        each._replace(
            counts=counts,
            job_counts=job_counts,
            first_found=first_found,
            had_policy=env.state.has_policy,
        )
        for each in bindings
    ]


def _conflicts(
    env: Environment, bindings: Sequence[Binding], left_on: Collection[str]
) -> Iterator[Notice]:
    sets_places = "OMP_PLACES" in bindings[0].exported
    users = {k: v for k, v in env.users.items() if not (sets_places and k in OPENMP_PLACES)}
    placed = [each.placement.cpus for each in bindings if each.binds]
    yield from conflicts(users, placed, left_on, sets_places)
    yield from threads.count_conflicts(users, bindings)


def _shortfalls(seen: Observation, bindings: Sequence[Binding]) -> Iterator[Notice]:
    """What cannot be done as it was asked for."""
    if lost := [b.placement.cpus for b in bindings if b.memory and not b.placement.memory_nodes]:
        message = f"no memory policy is set: the node of CPUs {CpuSet().union(*lost)} is not known"
        yield Notice("memory-node-unknown", message)
    moves_threads = bindings[0].binds and not bindings[0].is_thread and not seen.before_start
    if moves_threads and not seen.sees_threads:
        message = "/proc does not list this process, so only Python's own threads are moved"
        yield Notice("threads-unknown", f"{message}; use `topomap run`")
