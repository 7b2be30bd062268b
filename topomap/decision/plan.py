"""`plan`: the cores, memory and NICs of all the workers of a machine."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Unpack

from topomap.decision.defaults import with_site_defaults
from topomap.decision.named import doubt_of_accelerators
from topomap.decision.request import Request
from topomap.discovery.machine import Machine
from topomap.discovery.warnings import warnings_for
from topomap.environ.openmp import openmp_variables
from topomap.environ.ownership import Environment
from topomap.model.arguments import plain
from topomap.model.errors import Notices, listing
from topomap.placement.mapping import Gpus, assign_gpus, chosen_devices, selectors_in
from topomap.placement.memory import with_memory_nodes
from topomap.placement.options import Options, Policy, with_defaults
from topomap.placement.planner import Planner, slice_owners, slices_of
from topomap.placement.quota import quota_part, slices_fraction, within_quota
from topomap.placement.values import Placement, Plan

if TYPE_CHECKING:
    from topomap.network.nics import Network


def plan(
    machine: Machine,
    workers: int | None = None,
    *,
    memory: Policy | None = None,
    **options: Unpack[Options],
) -> Plan:
    """Share a machine among workers: by default, one for each visible GPU. Changes nothing.

    devices           selectors for the G devices to use
    pick              use this many of them: the best-linked free ones, with their slices
    map               "cyclic" gives rank R device R mod G, and "block" gives neighbours the same;
                      "closest" goes by a launcher's binding, and so here is "block"
    gpus_per_worker   how many consecutive devices each worker gets; "auto" divides them all
    cores_per_worker  exactly this many, in place of an even share
    smt               False keeps one thread of each core
    threads_per_core  keeps at most this many
    widen             "package" also divides the idle cores of each worker's package
    reserve           CPUs to leave free, or "N/l3", "N/numa" or "N/package" for N cores of each
    p_cores           leave out a hybrid processor's E cores
    priority_cores    use only the few cores that run faster, on a processor that has such
    slice             give each GPU only the share that it would have if all were in use
    isolated          use isolated CPUs too
    memory_nodes      nodes such as "numa:8", or "fast" for the best near each worker
    memory            the policy that will be set; with one, a target like numa:8 gives its memory
    omp               put OpenMP's variables for each worker in the plan's `env`
    nic               choose each worker's network devices
    nics              choose them among these: patterns such as "mlx5_0,ib*" or "^eth0"

    TOPOMAP_OPTIONS, among the machine's variables, has defaults for those that are left out.
    """
    request = Request(options=with_defaults(options, "plan"), memory=memory)
    return plan_for(machine, plain(workers), request._replace(stated=frozenset(options)))[0]


def plan_for(machine: Machine, workers: int | None, request: Request) -> tuple[Plan, Request]:
    """The plan, and the request with the site's defaults that went into it."""
    found, ignored = Environment(machine.env).first_found(machine.allowed_cpus), Notices()
    result, filled = with_site_defaults(
        machine, machine.env, found, request, lambda r: (_plan(machine, workers, r), r), ignored
    )
    result.warnings = (*ignored, *result.warnings)
    return result, filled.without_defaults(["rebind"])


def _plan(machine: Machine, workers: int | None, request: Request) -> Plan:
    options, memory = request.options, request.memory
    named = None if options["devices"] is None else chosen_devices(machine, options)
    warnings = plan_warnings(machine, named)
    if doubt := doubt_of_accelerators(machine, selectors_in(options["devices"] or ())):
        warnings.add("numbering-uncertain", doubt)
    result = _place(machine, workers, options, warnings)
    result = Plan(with_priority_reasons(machine, options, result, warnings))
    if memory or options["memory_nodes"] is not None:
        result = Plan(with_memory_nodes(machine, result, options["memory_nodes"], warnings))
    if network := network_for(machine, options):
        result = Plan(map(network.give, result))
        warnings.extend(network.warnings(result))
    result.machine, result.warnings = machine, tuple(warnings)
    result.env = tuple(openmp_variables(machine, w) if options["omp"] else {} for w in result)
    return result


def _place(machine: Machine, workers: int | None, options: Options, warnings: Notices) -> Plan:
    allowed, widen = machine.allowed_cpus, bool(options["widen"])
    devices, owners, reason = chosen_devices(machine, options), None, None
    if options["pick"] is not None:
        from topomap.discovery.holders import claims, computing
        from topomap.placement.picking import pick, pick_warnings

        devices, reason = pick(machine, options, computing(machine, warnings) | claims(machine))
        warnings.extend(pick_warnings(machine))
        allowed, owners = slices_of(machine, devices, widen), devices
    assigned = assign_gpus(machine, devices, workers, options["gpus_per_worker"], options["map"])
    if options["slice"] and not owners:
        owners = slice_owners(machine, allowed, assigned)
    placements = Planner(machine, allowed, options).place(
        assigned, count=options["cores_per_worker"], widen=widen, slices=owners
    )
    fraction = 1.0
    if owners:
        fraction = slices_fraction(slice_owners(machine, machine.cpus, assigned), assigned)
    part = quota_part(machine.cpu_quota, fraction / len(assigned))
    first, *rest = (within_quota(machine, placement, part) for placement in placements)
    return Plan([first._replace(reason=f"{first.reason}; {reason}") if reason else first, *rest])


def with_priority_reasons(
    machine: Machine, options: Options, placements: Sequence[Placement], warnings: Notices
) -> list[Placement]:
    if not options["priority_cores"]:
        return list(placements)
    from topomap.placement.priority import explained

    return explained(machine, placements, warnings)


def network_for(machine: Machine, options: Options) -> Network | None:
    if not options["nic"] and options["nics"] is None:
        return None
    return network_of(machine, options["nics"])


def network_of(machine: Machine, patterns: str | Sequence[str] | None = None) -> Network:
    from topomap.network.nics import Network

    return Network(machine, Environment(machine.env).users, patterns)


def plan_warnings(machine: Machine, named: Gpus | None) -> Notices:
    """What bears on a plan for some devices, by default the visible GPUs."""
    warnings = warnings_for(machine, named)
    if named is None and not machine.catalog.visible:
        names = [d.name for d in machine.catalog.devices if d.kind == "accelerator"]
        if names:
            warnings.add(
                "accelerators-unplanned",
                f"only GPUs are planned for, and not {listing(names, 3)}; to place workers near "
                f"those, list them, as in --devices {','.join(names[:2])}",
            )
    return warnings
