"""Turns allotments into bindings, and those into the finished decision.

A placement is what the user is told. An allotment is a placement with the facts of how it was
chosen. A binding is all that is then to be done: the mask, the memory policy and the variables.
"""

from collections.abc import Collection, Iterator, Sequence

from topomap.decision import threads
from topomap.decision.allot import Allotment
from topomap.decision.conflicts import check_variables
from topomap.decision.request import Binding, Decision, Observation, Request
from topomap.decision.situation import Situation
from topomap.discovery.machine import Machine
from topomap.environ.ownership import Environment, is_disabled
from topomap.environ.state import Enclosure
from topomap.model.cpuset import CpuSet
from topomap.model.errors import Notice, Notices
from topomap.model.thread_libraries import thread_counts
from topomap.placement.memory import with_memory_nodes
from topomap.placement.options import Options
from topomap.placement.planner import describe
from topomap.placement.priority import explained
from topomap.placement.quota import quota_part, within_quota
from topomap.placement.values import Placement


def make_bindings(
    situation: Situation, allotments: Sequence[Allotment], policy: str | None, warnings: Notices
) -> list[Binding]:
    """Return a binding for each allotment, as yet without variables or NICs."""
    machine = situation.machine
    options = situation.options
    if allotments[0].why_not_pinned:  # Workers that start together are all pinned, or none is.
        placements = [_left_alone(situation, allotment) for allotment in allotments]
    else:
        planned = [allotment.placement for allotment in allotments]
        placements = with_priority_reasons(machine, options, planned, warnings)
    if policy:
        placements = with_memory_nodes(machine, placements, options["memory_nodes"], warnings)
    unbound = not_pinned(machine, situation.process.mask, "")
    return [
        _binding(situation, allotment._replace(placement=placement), policy, unbound)
        for allotment, placement in zip(allotments, placements, strict=True)
    ]


def with_priority_reasons(
    machine: Machine, options: Options, placements: Sequence[Placement], warnings: Notices
) -> list[Placement]:
    """Return the placements with reasons that mention --priority-cores, if that is given.

    If any worker has other cores, this adds a warning to `warnings`.
    """
    if not options["priority_cores"]:
        return list(placements)
    return explained(machine, placements, warnings)


def not_pinned(machine: Machine, mask: CpuSet, cause: str, quota: int | None = None) -> Placement:
    """Return the placement of a process whose mask is left unchanged.

    `quota` is the process's part of the CPU quota, by default all of it.
    """
    placement = describe(machine, [()], [mask & machine.cpus])[0]
    placement = placement._replace(reason=f"not pinned: {cause}")
    return within_quota(machine, placement, quota or quota_part(machine.cpu_quota, 1))


def _left_alone(situation: Situation, allotment: Allotment) -> Placement:
    """Return the placement to report for a process that is not bound."""
    machine = situation.machine
    planned = allotment.placement
    cpus = situation.process.mask if situation.doubt else situation.scope.cpus
    placement = not_pinned(machine, cpus, str(allotment.why_not_pinned), allotment.quota)
    placement = placement._replace(rank=planned.rank)
    if allotment.is_part_of_plan:  # Its fair number of threads is still its part of the plan.
        placement = placement._replace(threads=min(placement.threads, planned.threads))
    only_gpu_numbers_uncertain = situation.named.doubt and not situation.launcher_error
    if not only_gpu_numbers_uncertain:
        return placement
    # The worker keeps its runtime's number, though which GPU that is cannot be said.
    names = tuple(machine.device(name).runtime_name or name for name in planned.devices)
    return placement._replace(devices=names, device_indices=planned.device_indices)


def _binding(
    situation: Situation, allotment: Allotment, policy: str | None, unbound: Placement
) -> Binding:
    placement = allotment.placement
    left_alone = Binding(
        placement=placement,
        found=situation.scope.found,
        variables={},
        binds=False,
        enclosing=situation.env.state.enclosures,
        unbound=unbound,
    )
    if is_disabled(situation.process.env):
        placement = placement._replace(reason="not pinned: TOPOMAP_DISABLE is set")
        return left_alone._replace(placement=placement)
    among_others = threads.is_one_of_several(situation, allotment)
    binding = left_alone._replace(
        memory=policy,
        quota=allotment.quota,
        mask_overstates_threads=threads.mask_overstates_threads(
            placement, among_others, allotment.quota
        ),
    )
    if allotment.why_not_pinned:
        return binding
    return binding._replace(
        binds=True, enclosure=_enclosure(situation, allotment), enclosing=situation.scope.enclosing
    )


def _enclosure(situation: Situation, allotment: Allotment) -> Enclosure:
    """Return what the worker's descendants will be told of its placement."""
    process = situation.process
    request = situation.request
    placement = allotment.placement
    # A pin() within `run` or a claim divides this placement, and does not replace it.
    is_replaceable = not process.before_start and not request.picked
    return Enclosure(
        cpus=placement.cpus,
        devices=placement.devices,
        quota=allotment.quota,
        is_share=allotment.is_share,
        pinned_by=process.pid if is_replaceable else None,
        rank=allotment.rank,
        gave_rank=request.rank is not None,
        is_started=allotment.is_started,
        shared=placement.shared,
        keeps_cpuset=allotment.keeps_cpuset,
        sharing=allotment.sharing,
    )


def conclude(
    process: Observation,
    request: Request,
    env: Environment,
    bindings: Sequence[Binding],
    warnings: Notices,
    *,
    left_on: Collection[str] = (),
    checks_variables: bool = True,
) -> Decision:
    """Return the finished decision, with the last warnings.

    `left_on` names the frameworks' own binding settings that topomap has not turned off.
    """
    # Thread pools and child processes are sized by the original mask and the user's own counts.
    counts = thread_counts(env.users)
    bindings = [
        binding._replace(
            counts=counts,
            job_counts=env.state.job_counts,
            first_found=env.first_found(process.found),
            had_policy=env.state.has_policy,
        )
        for binding in bindings
    ]
    if request.picked:
        first = bindings[0].placement
        first = first._replace(reason=f"{first.reason}; {request.picked.reason}")
        bindings[0] = bindings[0]._replace(placement=first)
    if is_disabled(process.env):
        return Decision(bindings=bindings, warnings=Notices())
    if checks_variables:
        warnings.extend(check_variables(env.users, bindings, left_on))
    warnings.extend(_shortfalls(process, bindings))
    return Decision(
        bindings=[_drop_policy_if_node_unknown(binding) for binding in bindings],
        warnings=warnings,
        defaults=tuple(request.defaults.values()),
        options=request.options,
    )


def _drop_policy_if_node_unknown(binding: Binding) -> Binding:
    return binding if binding.placement.memory_nodes else binding._replace(memory=None)


def _shortfalls(process: Observation, bindings: Sequence[Binding]) -> Iterator[Notice]:
    """Warn of what cannot be done as it was asked for."""
    with_policy = [binding.placement for binding in bindings if binding.memory]
    if masks := [placement.cpus for placement in with_policy if not placement.memory_nodes]:
        cpus = CpuSet().union(*masks)
        message = f"no memory policy is set: the node of CPUs {cpus} is not known"
        yield Notice("memory-node-unknown", message)
    moves_threads = bindings[0].binds and not bindings[0].is_thread and not process.before_start
    if moves_threads and not process.sees_threads:
        message = "/proc does not list this process, so only Python's own threads are moved"
        yield Notice("threads-unknown", f"{message}; use `topomap run`")
