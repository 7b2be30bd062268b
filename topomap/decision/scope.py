"""What may be used: the cgroup's CPUs, an enclosing share, a pick, or a followed job."""

from collections.abc import Sequence
from typing import NamedTuple

from topomap.decision.enclosures import enclosing, gpus_of
from topomap.decision.request import Observation, Request
from topomap.discovery.machine import Machine
from topomap.environ.launchers import Rank
from topomap.environ.openmp import cpus_by_variable, openmp_binds
from topomap.environ.state import Enclosure, Job, Sharing
from topomap.model.cpuset import CpuSet
from topomap.placement.mapping import Gpus
from topomap.placement.planner import slices_of


class Scope(NamedTuple):
    """The CPUs and GPUs that a process may divide with others."""

    cpus: CpuSet
    found: CpuSet  # the mask that descendants plan from, where no share confines them
    gpus: Gpus = ()  # a share's or a pick's. With none, the CPUs are there for any GPU.
    listed: Gpus = ()  # the devices to deal to workers, in place of those of the options
    sliced: bool = False  # Each GPU keeps to its slice.
    has_isolated: bool = False  # Any isolated CPUs among `cpus` were asked for.
    quota: int | None = None  # the threads that its part of a CPU quota allows
    follower_mask: CpuSet | None = None  # a smaller mask that something else has given a follower
    share: Enclosure | None = None  # the enclosing worker's placement, if it runs inside one
    sharing: Sharing | None = None  # set if `cpus` are a worker's shared cores
    started_worker: Enclosure | None = None  # set if topomap started a follower as a worker
    enclosing: tuple[Enclosure, ...] = ()  # the placements that descendants may fall back on


def scope_of_process(
    machine: Machine,
    process: Observation,
    request: Request,
    enclosures: Sequence[Enclosure],
    *,
    named: Gpus,
    given_rank: Rank | None,
    listed: Gpus = (),
) -> Scope:
    """Return what a process may use, for itself or for the workers that it starts.

    `named` are the devices that it asks for, `given_rank` is the rank in its arguments, and
    `listed` are the devices that it deals to workers.
    """
    options = request.options
    if request.picked:
        picked = request.picked.devices
        cpus = slices_of(machine, picked, bool(options["widen"]))
        scope = Scope(cpus=cpus, found=cpus, gpus=picked, listed=picked, sliced=True)
    else:
        cpus = machine.source.cgroup_cpus if options["rebind"] else process.found
        scope = Scope(cpus=cpus, found=process.found, listed=listed, sliced=options["slice"])

    enclosures = valid_enclosures(process, enclosures)
    around = enclosing(machine, enclosures, process.env, named or None, given_rank)
    if not around:
        return scope._replace(enclosing=tuple(outer for outer in enclosures if not outer.is_share))
    scope = scope._replace(cpus=(around[0].cpus & cpus) or cpus, enclosing=tuple(around))
    return _in_share(machine, scope, around[0], request) if around[0].is_share else scope


def scope_of_thread(
    machine: Machine, process: Observation, request: Request, enclosures: Sequence[Enclosure]
) -> Scope:
    """Return what a thread may use: its process's placement, whether or not that is a share."""
    scope = Scope(
        cpus=process.mask & machine.cpus, found=process.found, sliced=request.options["slice"]
    )
    if enclosures and process.mask <= enclosures[0].cpus:
        return _in_share(machine, scope, enclosures[0], request)
    if request.options["rebind"]:
        return scope._replace(cpus=machine.source.cgroup_cpus)
    return scope


def scope_of_follower(
    machine: Machine,
    process: Observation,
    job: Job,
    enclosures: Sequence[Enclosure],
    selected: Gpus,
) -> Scope:
    """Return what a process under `--follow` may use. That is usually all of the job's cores.

    Inside a worker that topomap started, it is only that worker's cores, unless the process
    selects a GPU that the worker was not given.
    """
    started = (outer for outer in enclosures if outer.is_started and outer.cpus <= job.cpus)
    started_worker = next(started, None)
    if started_worker and not {gpu.name for gpu in selected} <= set(started_worker.devices):
        started_worker = None
    limit = (started_worker or job).cpus
    cpus = (limit & machine.source.cgroup_cpus) or process.found

    # `found` ignores what topomap and this process's OpenMP have done to the mask. So if CPUs
    # are missing from it, something else has taken them.
    has_lost_cpus = not cpus <= process.found | process.mask
    narrowed = None
    if has_lost_cpus and not _inherited_openmp_place(machine, process, cpus, enclosures):
        narrowed = (process.found & cpus) or process.found
    return Scope(
        cpus=cpus,
        found=process.found,
        listed=tuple(map(machine.device, job.gpus)),
        has_isolated=True,
        quota=job.quota,
        follower_mask=narrowed,
        sharing=job.sharing,
        started_worker=started_worker,
        enclosing=tuple(outer for outer in enclosures if limit <= outer.cpus),
    )


def valid_enclosures(process: Observation, enclosures: Sequence[Enclosure]) -> Sequence[Enclosure]:
    """Return the earlier placements that still count for a process, innermost first."""
    if not enclosures:
        return ()
    innermost = enclosures[0]
    # The variables may have come from another machine, or the process may have been moved since.
    if not (process.mask <= innermost.cpus or innermost.cpus == process.launcher_mask):
        return ()
    # A second pin() replaces the first, so the first does not confine it.
    is_second_pin = innermost.pinned_by == process.pid and not process.before_start
    return enclosures[1:] if is_second_pin else enclosures


def _in_share(machine: Machine, scope: Scope, share: Enclosure, request: Request) -> Scope:
    """Return the scope with the GPUs and the limits of the worker that encloses it."""
    gpus = scope.gpus or gpus_of(machine, share)
    listed = scope.listed
    # A share's GPUs are dealt to its ranks, unless each rank has been shown only its own.
    if gpus and not listed and request.options["devices"] is None:
        sees_only_some = set(machine.catalog.visible) < set(gpus)
        listed = () if sees_only_some else tuple(gpu for gpu in gpus if gpu.visible)
    return scope._replace(
        gpus=gpus,
        listed=listed,
        has_isolated=True,  # A share has isolated CPUs only if its worker asked for them.
        quota=share.quota,
        share=share,
        sharing=share.sharing,
    )


def _inherited_openmp_place(
    machine: Machine, process: Observation, cpus: CpuSet, enclosures: Sequence[Enclosure]
) -> bool:
    """Whether the mask looks inherited from a parent that OpenMP had bound to its first place."""
    if not openmp_binds(process.env):
        return False
    if listed := CpuSet().union(*cpus_by_variable(process.env).values()):
        return process.found <= listed
    first_cpus = {cpus.first, *(outer.cpus.first for outer in enclosures if outer.cpus)}
    if process.found.first not in first_cpus:
        return False
    places = process.env.get("OMP_PLACES", "").strip().lower()
    places_exceed_a_core = bool(places) and not places.startswith(("threads", "cores"))
    return places_exceed_a_core or any(process.found <= core for core in machine.cores)
