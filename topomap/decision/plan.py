"""`plan`: the cores, memory and NICs of all the workers of a machine."""

from typing import Unpack

from topomap.decision.bindings import with_priority_reasons
from topomap.decision.checks import device_warnings
from topomap.decision.defaults import with_site_defaults
from topomap.decision.named import doubt_of_accelerators
from topomap.decision.nics import network_for
from topomap.decision.request import Request, request_for
from topomap.discovery.holders import claims, computing
from topomap.discovery.machine import Machine
from topomap.environ.openmp import openmp_variables
from topomap.environ.ownership import Environment
from topomap.model.arguments import plain
from topomap.model.errors import Notices
from topomap.placement.mapping import assign_gpus, chosen_devices, selectors_in
from topomap.placement.memory import with_memory_nodes
from topomap.placement.options import Options, Trait, having, policy_of
from topomap.placement.picking import pick, pick_warnings
from topomap.placement.planner import Planner, slice_owners, slices_of
from topomap.placement.quota import quota_part, slices_fraction, within_quota
from topomap.placement.values import Placement, Plan


def plan(machine: Machine, workers: int | None = None, **options: Unpack[Options]) -> Plan:
    """Return a placement for each worker: by default, one for each visible GPU. Changes nothing.

    >>> import topomap
    >>> workers = topomap.plan(topomap.load("example"), smt=False)
    >>> workers[1].devices, workers[1].cpus
    (('gpu:1',), CpuSet('16-31'))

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
    return plan_for(machine, plain(workers), request_for(options, "plan"))[0]


def plan_for(machine: Machine, workers: int | None, request: Request) -> tuple[Plan, Request]:
    """Return the plan, and the request with the site's defaults that went into it."""
    ignored = Notices()
    result, filled = with_site_defaults(
        machine,
        Environment(machine.env),
        request,
        attempt=lambda filled: (_plan(machine, workers, filled.options), filled),
        found=machine.allowed_cpus,
        notices=ignored,
    )
    result.warnings = (*ignored, *result.warnings)
    return result, filled.without_defaults(having(Trait.NEEDS_A_PROCESS))


def _plan(machine: Machine, workers: int | None, options: Options) -> Plan:
    named = None if options["devices"] is None else chosen_devices(machine, options)
    warnings = device_warnings(machine, named)
    if doubt := doubt_of_accelerators(machine, selectors_in(options["devices"] or ())):
        warnings.add("numbering-uncertain", doubt)
    placements = _place(machine, workers, options, warnings)
    placements = with_priority_reasons(machine, options, placements, warnings)
    if policy_of(options):
        placements = with_memory_nodes(machine, placements, options["memory_nodes"], warnings)
    if network := network_for(machine, options):
        placements = list(map(network.give, placements))
        warnings.extend(network.warnings(placements))

    result = Plan(placements)
    result.machine = machine
    result.warnings = tuple(warnings)
    result.env = tuple(
        openmp_variables(machine, placement) if options["omp"] else {} for placement in placements
    )
    return result


def _place(
    machine: Machine, workers: int | None, options: Options, warnings: Notices
) -> list[Placement]:
    """Return each worker's GPUs, cores and threads."""
    widen = bool(options["widen"])
    devices = chosen_devices(machine, options)
    allowed = machine.allowed_cpus
    owners = None  # the GPUs that have a slice, if the workers keep to slices
    picked = None
    if options["pick"] is not None:
        picked = pick(machine, options, computing(machine, warnings) | claims(machine))
        warnings.extend(pick_warnings(machine))
        devices = owners = picked.devices
        allowed = slices_of(machine, devices, widen)
    assigned = assign_gpus(machine, devices, workers, options["gpus_per_worker"], options["map"])
    if options["slice"] and not owners:
        owners = slice_owners(machine, allowed, assigned)
    planned = Planner(machine, allowed, options).place(
        assigned, count=options["cores_per_worker"], widen=widen, slices=owners
    )

    fraction = 1.0  # of the quota, for all these workers together
    if owners:
        fraction = slices_fraction(slice_owners(machine, machine.cpus, assigned), assigned)
    quota = quota_part(machine.cpu_quota, fraction / len(assigned))
    placements = [within_quota(machine, placement, quota) for placement in planned]
    if picked and picked.reason:
        placements[0] = placements[0]._replace(reason=f"{placements[0].reason}; {picked.reason}")
    return placements
