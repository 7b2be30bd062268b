"""The decision for a process that places itself: `run` and `pin()`."""

from functools import partial

from topomap.decision.bindings import conclude
from topomap.decision.entries.steps import (
    bind_one,
    finish,
    lay_out_as_process,
    situation_of_process,
    sparing_launchers,
)
from topomap.decision.peers import Layout
from topomap.decision.request import Binding, Decision, Observation, Request
from topomap.decision.situation import Situation
from topomap.decision.threads import mask_overstates_threads
from topomap.decision.variables import ending_following, with_variables
from topomap.discovery.machine import Machine
from topomap.environ.ownership import Environment
from topomap.environ.site_defaults import VARIABLE
from topomap.environ.state import State
from topomap.model.errors import Notices
from topomap.placement.options import policy_of


def decide_for_process(machine: Machine, process: Observation, request: Request) -> Decision:
    """Return the binding of a process: its part of the scope, by its rank or by what it names."""
    env = Environment(process.env)
    if kept := _kept_binding(machine, env.state, process, request):
        # A data loader need not repeat its rank's warnings, but a new command gets them.
        checks = process.before_start
        return conclude(process, request, env, [kept], Notices(), checks_variables=checks)

    situation, layout = sparing_launchers(request, partial(lay_out_process, machine, process))
    allotment, binding, warnings = bind_one(situation, layout, policy_of(situation.options))
    binding = with_variables(
        situation, allotment, binding, warnings, adds_switches=process.before_start
    )
    # An explicit target, or any option of `run`, outranks a followed job.
    if situation.named.devices or (process.before_start and not request.is_plain):
        binding = ending_following(situation, binding)
    return finish(situation, allotment, [binding], warnings)


def lay_out_process(
    machine: Machine, process: Observation, request: Request
) -> tuple[Situation, Layout]:
    return lay_out_as_process(situation_of_process(machine, process, request))


def _kept_binding(
    machine: Machine, before: State, process: Observation, request: Request
) -> Binding | None:
    """Return the binding that the process has, if it is the same worker and asks for nothing new.

    That is so for a data loader, and for a pin() under `run`. It may still add a memory policy.
    """
    placement = before.placement
    if not placement or not placement.applied or placement.cpus != process.mask:
        return None
    own = request.without_defaults()
    policy = own.options["memory"]
    if policy and not set(placement.memory_nodes) <= set(machine.allowed_nodes):
        return None
    is_same_worker = before.same_rank(process.env) and before.same_gpus(process.env)
    has_same_defaults = before.defaults == process.env.get(VARIABLE, "")
    if not (is_same_worker and has_same_defaults and own.with_values({"memory": None}).is_plain):
        return None
    quota = before.enclosures[0].quota if before.enclosures else None
    in_share = any(enclosure.is_share for enclosure in before.enclosures)
    return Binding(
        placement=placement,
        found=process.found,
        variables={},
        binds=not process.openmp_shrank,
        memory=policy,
        enclosing=before.enclosures,
        exported=before.exported,
        quota=quota,
        mask_overstates_threads=mask_overstates_threads(placement, in_share, quota),
    )
