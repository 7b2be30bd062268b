"""What may be used: the cgroup's CPUs, an enclosing share, a pick, or a followed job."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from topomap.decision.request import Observation, Request
from topomap.discovery.machine import Machine
from topomap.environ.launchers import Rank, read_rank
from topomap.environ.openmp import listed_cpus, openmp_binds
from topomap.environ.ownership import Environment
from topomap.environ.state import Enclosure, Job, Sharing
from topomap.model.cpuset import CpuSet
from topomap.model.device import Device
from topomap.model.errors import ParseError
from topomap.placement.mapping import Gpus, assign_gpus
from topomap.placement.planner import slices_of


class Scope(NamedTuple):
    cpus: CpuSet
    found: CpuSet  # what descendants plan from, where no share confines them
    gpus: Gpus = ()  # a share's or a pick's. With none, the CPUs are there for any GPU.
    listed: Gpus = ()  # the devices to deal to workers, if not those of the options
    sliced: bool = False  # each GPU keeps to its slice
    has_isolated: bool = False  # any isolated CPUs among its own were asked for
    quota: int | None = None  # the threads that its part of a CPU quota allows
    narrowed: CpuSet | None = None  # a mask within it that something else gave a follower
    share: Enclosure | None = None  # the share that it is
    sharing: Sharing | None = None  # if its cores are a worker's shared ones
    dealt: Enclosure | None = None  # a follower's own placement, if topomap started it as a worker
    enclosing: tuple[Enclosure, ...] = ()  # the placements that descendants may fall back on


def find_scope(
    machine: Machine, seen: Observation, request: Request, env: Environment, named: Gpus
) -> Scope:
    """`named` are the devices that the request names."""
    if request.role == "follower" and request.job:
        return _of_job(machine, seen, request.job, env.state.enclosures, named)
    if request.role == "thread":
        return _of_process(machine, seen, request, env.state.enclosures)
    options, picked = request.options, request.picked.devices if request.picked else ()
    found = slices_of(machine, picked, bool(options["widen"])) if picked else seen.found
    allowed = machine.source.cgroup_cpus if request.rebind and not picked else found
    listed = named if picked or request.role == "workers" else ()
    scope = Scope(allowed, found, picked, listed, sliced=bool(picked) or options["slice"])

    enclosures = _enclosures(seen, env.state.enclosures)
    given = _given_rank(machine, request, enclosures, named)
    if not (inner := enclosing(machine, enclosures, seen.env, named or None, given)):
        return scope._replace(enclosing=tuple(each for each in enclosures if not each.is_share))
    scope = scope._replace(cpus=inner[0].cpus & allowed or allowed, enclosing=tuple(inner))
    return _in_share(machine, scope, inner[0], request) if inner[0].is_share else scope


def _of_job(
    machine: Machine, seen: Observation, job: Job, enclosures: Sequence[Enclosure], selected: Gpus
) -> Scope:
    """A follower divides its job's cores, even if its parent has taken a share of them.

    Only a worker that topomap started keeps its cores, as long as it selects its own GPUs.
    """
    names = {gpu.name for gpu in selected}
    worker = next((h for h in enclosures if h.is_started and h.cpus <= job.cpus), None)
    dealt = worker if worker and names <= set(worker.devices) else None
    outer = dealt or job
    cpus = outer.cpus & machine.source.cgroup_cpus or seen.found
    # `found` looks past the masks that topomap made, and that OpenMP made in this process.
    is_narrowed = not cpus <= seen.found | seen.mask and not _is_place(
        machine, seen, cpus, enclosures
    )
    return Scope(
        cpus,
        seen.found,
        narrowed=(seen.found & cpus or seen.found) if is_narrowed else None,
        listed=tuple(map(machine.device, job.gpus)),
        has_isolated=True,
        quota=job.quota,
        sharing=job.sharing,
        dealt=dealt,
        enclosing=tuple(enclosure for enclosure in enclosures if outer.cpus <= enclosure.cpus),
    )


def _of_process(
    machine: Machine, seen: Observation, request: Request, enclosures: Sequence[Enclosure]
) -> Scope:
    """A thread divides its process's placement, whether or not that is a share."""
    scope = Scope(seen.mask & machine.cpus, seen.found, sliced=request.options["slice"])
    if enclosures and seen.mask <= enclosures[0].cpus:
        return _in_share(machine, scope, enclosures[0], request)
    return scope._replace(cpus=machine.source.cgroup_cpus) if request.rebind else scope


def _is_place(
    machine: Machine, seen: Observation, cpus: CpuSet, enclosures: Sequence[Enclosure]
) -> bool:
    """Whether the mask looks inherited from a parent that OpenMP had bound to its first place."""
    if not openmp_binds(seen.env):
        return False
    places = seen.env.get("OMP_PLACES", "").strip().lower()
    if listed := listed_cpus(seen.env):
        return seen.found <= listed
    is_wide = places and not places.startswith(("threads", "cores"))
    is_first = seen.found.first in (
        cpus.first,
        *(enclosure.cpus.first for enclosure in enclosures if enclosure.cpus),
    )
    return is_first and bool(is_wide or any(seen.found <= core for core in machine.cores))


def _in_share(machine: Machine, scope: Scope, share: Enclosure, request: Request) -> Scope:
    gpus = scope.gpus or gpus_of(machine, share)
    # A share's GPUs are dealt to its ranks, unless each rank has been shown only its own.
    is_dealt = gpus and request.options["devices"] is None
    is_dealt = is_dealt and not set(machine.catalog.visible) < set(gpus)
    return scope._replace(
        gpus=gpus,
        listed=scope.listed or tuple(gpu for gpu in gpus if is_dealt and gpu.visible),
        has_isolated=True,  # The share has isolated CPUs only if its enclosure asked for them.
        quota=share.quota,
        share=share,
        sharing=share.sharing,
    )


def _enclosures(seen: Observation, enclosures: Sequence[Enclosure]) -> Sequence[Enclosure]:
    """The earlier placements that still count, innermost first."""
    # The variables may have come from another machine, or the process may have been moved since.
    if not enclosures or not (
        seen.mask <= enclosures[0].cpus or enclosures[0].cpus == seen.launcher_mask
    ):
        return ()
    is_replaced = enclosures[0].pinned_by == seen.pid and not seen.before_start  # by a second pin()
    return enclosures[1:] if is_replaced else enclosures


def _given_rank(
    machine: Machine, request: Request, enclosures: Sequence[Enclosure], named: Gpus
) -> Rank | None:
    """The rank in the arguments. New workers count as ranks from 0, and may be an enclosure's peers."""
    if request.role == "workers" and any(enclosure.gave_rank for enclosure in enclosures):
        devices, each = named or machine.catalog.visible, request.options["gpus_per_worker"]
        return Rank(0, len(assign_gpus(machine, devices, request.size, each)))
    return None if request.rank is None else Rank(request.rank, request.size)


def gpus_of(machine: Machine, enclosure: Enclosure) -> Gpus:
    """An enclosure's GPUs, accelerators and OpenCL devices, in its order."""
    if not any(name.startswith(("gpu:", "accel:", "opencl")) for name in enclosure.devices):
        return ()
    needs_drivers = any(name.startswith("opencl") for name in enclosure.devices)
    devices = machine.devices if needs_drivers else machine.catalog.devices
    known = {device.name: device for device in devices}
    return tuple(known[name] for name in enclosure.devices if name in known)


def enclosing(
    machine: Machine,
    enclosures: Sequence[Enclosure],
    env: Mapping[str, str],
    named: Sequence[Device] | None,
    given: Rank | None,
) -> Sequence[Enclosure]:
    """The enclosures that enclose a new placement, the one to plan from first.

    `named` are the devices that it asks for, and `given` the rank in its arguments.
    Only a share confines: with none among them, plans start from the mask first found.
    """
    enclosures = [enclosure for enclosure in enclosures if not _is_peer(enclosure, env, given)]
    shares = (index for index, enclosure in enumerate(enclosures) if enclosure.is_share)
    for index in range(next(shares, len(enclosures)), len(enclosures)):
        if _has(machine, enclosures[index], named):
            return enclosures[index:]
    return ()


def _is_peer(enclosure: Enclosure, env: Mapping[str, str], given: Rank | None) -> bool:
    """Whether the enclosure is a rank 0, and has started this process as one of the other ranks."""
    if not enclosure.rank or enclosure.rank[0]:
        return False
    if given:
        return enclosure.gave_rank and given.size == enclosure.rank[1]
    try:
        me = read_rank(env, used=enclosure.launcher)
    except ParseError:
        return False
    # Lightning gives its ranks no size. A launcher that gives one has started ranks of its own.
    return me is not None and (
        me.size is None or (enclosure.gave_rank and me.size == enclosure.rank[1])
    )


def _has(machine: Machine, enclosure: Enclosure, named: Sequence[Device] | None) -> bool:
    own = gpus_of(machine, enclosure)
    if named is None:  # Variables that show only other GPUs than the enclosure's name those.
        return not own or any(gpu.visible for gpu in own) or not machine.catalog.visible

    def has(device: Device) -> bool:
        if device.kind not in ("gpu", "accelerator"):
            return not enclosure.cpus.isdisjoint(device.cpus)
        return any(
            gpu.name in (device.name, device.parent) or gpu.parent == device.name for gpu in own
        )

    return all(map(has, named))
