"""The decision for one thread of a process: `pin(thread=True)`."""

from functools import partial

from topomap.decision import layout as rules
from topomap.decision.bindings import conclude
from topomap.decision.entries.steps import bind_one, sparing_launchers
from topomap.decision.named import find_named
from topomap.decision.nics import with_nics
from topomap.decision.peers import Layout
from topomap.decision.rank import given_rank, rank_of_process
from topomap.decision.request import Decision, Observation, Request
from topomap.decision.scope import scope_of_thread
from topomap.decision.sharing import with_cores
from topomap.decision.situation import Situation
from topomap.decision.variables import switches_left_on
from topomap.discovery.machine import Machine
from topomap.environ.ownership import Environment
from topomap.placement.options import policy_of


def decide_for_thread(machine: Machine, process: Observation, request: Request) -> Decision:
    """Return the binding of a thread: its own part of its process's cores, and no variables."""
    situation, layout = sparing_launchers(request, partial(_lay_out, machine, process))
    allotment, binding, warnings = bind_one(situation, layout, policy_of(situation.options))
    (binding,) = with_nics(situation, [binding], warnings)
    binding = binding._replace(variables={}, exported={}, is_thread=True)
    left_on = switches_left_on(situation, allotment)
    return conclude(process, situation.request, situation.env, [binding], warnings, left_on=left_on)


def _lay_out(machine: Machine, process: Observation, request: Request) -> tuple[Situation, Layout]:
    env = Environment(process.env)
    named = find_named(machine, request)
    scope = scope_of_thread(machine, process, request, env.state.enclosures)
    situation = Situation(
        machine=machine, process=process, request=request, env=env, named=named, scope=scope
    )
    # A rank in the arguments numbers the threads, even if it happens to be the process's rank too.
    situation = situation.with_rank(
        lambda: given_rank(request) or rank_of_process(machine, process, request, env.state, scope)
    )
    situation = situation.on_own_cores_if_dividing()
    layout = rules.unless_uncertain(situation, _first_fit)
    return situation, with_cores(situation, layout, has_peers=False, is_only_worker=False)


def _first_fit(situation: Situation) -> Layout:
    if not situation.rank:
        layout = rules.without_rank(situation)
        is_stray = rules.names_gpu_outside(situation, situation.scope.gpus)
        return layout._replace(shared=layout.shared or is_stray)
    # Threads divide all that their process has, among the GPUs that they use.
    dividing_all = situation
    if situation.near and not situation.scope.sliced:
        dividing_all = situation._replace(sliced_among=situation.devices)
    return (
        rules.only_task(situation)
        or rules.left_to_launcher(situation)
        or rules.chose_gpus(dividing_all)
        or rules.other_target(situation)
        or rules.one_of_ranks(situation)
    )
