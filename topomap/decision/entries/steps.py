"""Sequences of stages that several entries go through alike."""

from collections.abc import Callable

from topomap.decision import layout as rules
from topomap.decision.allot import Allotment, allot, place, planner_for
from topomap.decision.bindings import conclude, make_bindings
from topomap.decision.checks import check_machine, check_process, check_remote
from topomap.decision.named import find_named
from topomap.decision.nics import with_nics
from topomap.decision.peers import Layout
from topomap.decision.rank import given_rank, rank_of_process
from topomap.decision.request import Binding, Decision, Observation, Request
from topomap.decision.scope import scope_of_process
from topomap.decision.sharing import has_cpuset_to_itself, with_cores
from topomap.decision.situation import Situation
from topomap.decision.variables import switches_left_on
from topomap.discovery.machine import Machine
from topomap.environ.ownership import Environment
from topomap.model.errors import Notices
from topomap.placement.options import Trait, having


def situation_of_process(machine: Machine, process: Observation, request: Request) -> Situation:
    """Return a plain process's situation: what it names, its scope, and its rank."""
    env = Environment(process.env)
    named = find_named(machine, request)
    scope = scope_of_process(
        machine,
        process,
        request,
        env.state.enclosures,
        named=named.devices,
        given_rank=given_rank(request),
    )
    situation = Situation(
        machine=machine, process=process, request=request, env=env, named=named, scope=scope
    )
    return situation.with_rank(lambda: rank_of_process(machine, process, request, env.state, scope))


def lay_out_as_process(situation: Situation) -> tuple[Situation, Layout]:
    """Lay a situation out by the rules for a plain process, and settle how it gets its cores."""
    situation = situation.on_own_cores_if_dividing()
    layout = rules.unless_uncertain(situation, rules.as_process)
    return situation, with_cores(
        situation,
        layout,
        has_peers=not situation.is_alone,
        is_only_worker=has_cpuset_to_itself(situation, layout),
    )


def sparing_launchers(
    request: Request, lay_out: Callable[[Request], tuple[Situation, Layout]]
) -> tuple[Situation, Layout]:
    """Lay a request out. If it is a launcher's, leave out the site's defaults for one worker.

    A default such as --cores-per-worker applies to each worker, and not to the process that starts
    them. The workers apply it themselves.
    """
    situation, layout = lay_out(request)
    for_launcher = request.without_defaults(having(Trait.PER_WORKER))
    if for_launcher.defaults == request.defaults:
        return situation, layout
    # A launcher's only rank may start workers too, as under `mpirun -n 1 torchrun`.
    is_lone_rank = situation.rank is not None and situation.rank.size == 1 and not situation.near
    has_gpus_to_spare = is_lone_rank and len(situation.devices) > len(layout.gpus)
    if layout.may_start_workers or has_gpus_to_spare:
        return lay_out(for_launcher)
    return situation, layout


def bind_one(
    situation: Situation, layout: Layout, policy: str | None
) -> tuple[Allotment, Binding, Notices]:
    """Choose one process's cores, and check them. The binding has no variables yet."""
    allotment = allot(situation, layout)
    placement = allotment.placement
    warnings = Notices(
        check_machine(situation, sets_policy=bool(policy)), check_process(situation, placement)
    )
    if placement.fit == "remote" and not layout.why_not_pinned:
        # A worker is not misplaced just because it keeps the far cores of its job's cpuset too.
        near_only = layout._replace(cores="own") if layout.cores == "all" else layout
        plain = situation.without_far_options()
        by_default = place(plain, near_only, planner_for(plain))
        warnings.extend(check_remote(situation, [placement], [by_default]))
    (binding,) = make_bindings(situation, [allotment], policy, warnings)
    return allotment, binding, warnings


def finish(
    situation: Situation, allotment: Allotment, bindings: list[Binding], warnings: Notices
) -> Decision:
    """Add the NICs, and return the decision. `allotment` is that of the first binding."""
    return conclude(
        situation.process,
        situation.request,
        situation.env,
        with_nics(situation, bindings, warnings),
        warnings,
        left_on=switches_left_on(situation, allotment),
    )
