"""Works out one process's share of the machine, alone or as one of a launcher's ranks."""

from typing import Final, NamedTuple

from topomap.decision.launchers import Rank
from topomap.decision.situation import Situation
from topomap.discovery.machine import Machine
from topomap.model.cpuset import CpuSet
from topomap.model.errors import PlanError
from topomap.placement.closest import closest
from topomap.placement.mapping import Gpus, assign_gpus, chosen_devices, gpu_groups
from topomap.placement.options import DEFAULTS, Options
from topomap.placement.planner import describe, place, threads_within_quota
from topomap.placement.usable import usable_cores
from topomap.placement.values import Placement

# The options that ask for a binding even where there is no GPU.
_ABOUT_CORES: Final = (
    "cores_per_worker", "smt", "threads_per_core", "reserve", "p_cores", "isolated", "omp"
)  # fmt: skip


class Share(NamedTuple):
    placement: Placement
    binds: bool = True  # False: the process is best left as it is
    single: bool = True  # False: it has several GPUs, and probably starts workers of its own
    announced: Placement | None = None  # what the device variables say, if not the same
    certain: bool = True  # False: its devices are known only by their runtime's numbers


def own_share(
    machine: Machine, near: Gpus, options: Options, where: Situation, isolate: bool
) -> Share:
    if not (me := where.rank):
        return _of_job(machine, near, options, where)
    share = Share(_of_rank(machine, near, options, where, me))
    if near or me.size != 1 or not me.launcher or not me.launcher.starts_launchers:
        return share
    if options["omp"] or options["gpus_per_worker"] == "auto":  # it is said to be one worker
        return share
    # Its workers will need the cores of all its GPUs, and thread counts of their own.
    if not isolate and len(chosen_devices(machine, options)) > len(share.placement.devices):
        share = Share(_of_job(machine, (), options, where).placement, announced=share.placement)
    return share._replace(single=False)


def _of_job(machine: Machine, near: Gpus, options: Options, where: Situation) -> Share:
    if near:
        gpus = near
    elif options["gpus_per_worker"] != 1:
        gpus = assign_gpus(machine, 1, options)[0]
    else:
        gpus = tuple(chosen_devices(machine, options))
    placement = place(machine, [gpus], options, where.allowed, among=where.within)[0]
    if len(gpus) == 1 and not (near or options["devices"] or options["slice"]):
        # As under Ray: the GPUs that it cannot see may have workers on the same cores.
        placement = placement._replace(shared=_hides_gpus(machine, where))
    if gpus or any(options[k] != DEFAULTS[k] for k in _ABOUT_CORES):
        return Share(placement, single=is_one_worker(placement, options))
    return left_alone(machine, where.allowed, None, "no GPU is visible")


def is_one_worker(placement: Placement, options: Options) -> bool:
    """With more GPUs than a worker was to have, it is a whole job, which starts its own."""
    each = options["gpus_per_worker"]
    gpus = [name for name in placement.devices if name.startswith("gpu:")] or placement.devices
    return each == "auto" or len(gpus) <= each or options["omp"]


def left_alone(machine: Machine, mask: CpuSet, me: Rank | None, cause: str) -> Share:
    placement = describe(machine, [()], [mask])[0]
    placement = placement._replace(rank=me.rank if me else 0, reason=f"not pinned: {cause}")
    return Share(placement, binds=False, single=False)


def in_doubt(machine: Machine, planned: Placement, allowed: CpuSet, doubt: str) -> Share:
    """The worker keeps its runtime's number, though which GPU that is cannot be said."""
    names = tuple(machine.device(name).runtime_name or name for name in planned.devices)
    share = left_alone(machine, allowed, Rank(planned.rank, None), doubt)
    placement = share.placement._replace(devices=names, device_indices=planned.device_indices)
    return share._replace(placement=placement, certain=False)


def _of_rank(
    machine: Machine, near: Gpus, options: Options, where: Situation, me: Rank
) -> Placement:
    if own := own_gpus(machine, options, where, me):
        is_apart = where.bound and len(where.allowed) * (me.size or 0) <= len(machine.cpus)
        return _undivided(machine, near or own, options, where, me, shared=not is_apart)
    each = me.launcher.gpus_per_rank(machine.env) if me.launcher else None
    unasked = options["gpus_per_worker"] == 1 and options["devices"] is None
    if each and unasked and each * (me.size or 0) == len(machine.catalog.visible):
        options = options | {"gpus_per_worker": each}  # every rank sees the GPUs of all
    elif 1 < len(near) <= len(machine.catalog.visible) and unasked and all(d.pci for d in near):
        options = options | {"gpus_per_worker": len(near)}  # its siblings probably name as many
    assigned = assign_gpus(machine, me.size, options)
    if me.rank >= len(assigned) or (me.size is None and not any(assigned)):
        if not me.launcher and not where.share:
            raise PlanError(f"rank {me.rank} needs a size: there are not that many GPUs")
        # The number of ranks is not known, so there is no telling what is left for this one.
        gpus = assigned[me.rank % len(assigned)]
        if options["gpus_per_worker"] != "auto":
            gpus = assign_gpus(machine, me.rank + 1, options | {"map": "cyclic"})[-1]
        return _undivided(machine, near or gpus, options, where, me, shared=True)
    if where.bound:
        fair = len(machine.cpus) / len(assigned)
        gpus = near or by_masks(machine, options, where).get(me.rank) or assigned[me.rank]
        return _undivided(machine, gpus, options, where, me, shared=len(where.allowed) > fair)
    index = me.rank  # of the share that this rank takes
    if near and assigned[index] != near:
        owners = [rank for rank, gpus in enumerate(assigned) if set(near) <= set(gpus)]
        places = {(gpu.cpus, gpu.locality == "unknown") for gpu in (*near, *assigned[index])}
        if not owners or index in owners:
            assigned = assigned if owners else [near] * len(assigned)
        elif places == {(near[0].cpus, False)}:
            assigned[index] = near
        else:  # the job maps ranks to GPUs in its own way: take the share that goes with the GPU
            index = owners[me.rank * len(owners) // len(assigned)]
    return place(machine, assigned, options, where.allowed, among=where.within)[index]._replace(
        rank=me.rank
    )


def by_masks(machine: Machine, options: Options, where: Situation) -> dict[int, Gpus]:
    """Under `--map closest`, the GPUs of this rank, and of the others if their masks are known."""
    if options["map"] != "closest" or not where.bound or not (me := where.rank):
        return {}
    groups = gpu_groups(machine, chosen_devices(machine, options), me.size, options)
    size = max(me.size or len(groups), me.rank + 1)
    masks = {rank: mask for rank, mask in where.masks.items() if rank < size}
    return closest(machine, groups, {me.rank: where.allowed} | masks, size)


def own_gpus(machine: Machine, options: Options, where: Situation, me: Rank) -> Gpus:
    """The visible GPUs, if they are this rank's alone."""
    if not me.launcher or me.size == 1 or where.same_gpus or options["devices"] is not None:
        return ()
    visible = machine.catalog.visible
    is_own = len(visible) in (1, options["gpus_per_worker"], me.launcher.gpus_per_rank(machine.env))
    # One GPU's few partitions cannot be all that is meant for a rank a GPU.
    a_gpu_each = len({d.pci for d in visible}) == 1 and len(visible) < (me.size or 0) <= len(
        machine.gpus
    )
    return visible if (is_own or a_gpu_each) and _hides_gpus(machine, where) else ()


def _hides_gpus(machine: Machine, where: Situation) -> bool:
    return not all(gpu.visible for gpu in where.within or machine.catalog.candidates)


def _undivided(
    machine: Machine, gpus: Gpus, options: Options, where: Situation, me: Rank, *, shared: bool
) -> Placement:
    """The part of the mask that is near `gpus`, or else all of it."""
    if where.bound:  # the launcher has done the slicing
        options = options | {"slice": False}
    placement = place(machine, [gpus], options, where.allowed, among=where.within)[0]
    if not options["slice"] or not gpus:
        # A count of cores is checked above but not applied: ranks would all take the same ones.
        cpus = CpuSet().union(*usable_cores(machine, where.allowed, options))
        if placement.fit != "unknown" and any(gpu.cpus & where.allowed for gpu in gpus):
            uncounted = options | {"cores_per_worker": None}
            uncounted["widen"] = options["widen"] if where.bound else None
            # The ranks of neighbouring GPUs take the same CPUs, and need their floors too.
            neighbours = sum(gpu.cpus == gpus[0].cpus for gpu in machine.catalog.candidates)
            ranks = 1 if where.bound else me.size or 1
            pools = -(-ranks // max(neighbours // len(gpus), 1))
            cpus = place(machine, [gpus], uncounted, where.allowed, workers=pools)[0].cpus
            if options["widen"] and not where.bound:  # only its part of the idle cores
                sliced = options | {"cores_per_worker": None, "slice": True}
                cpus |= place(machine, [gpus], sliced, where.allowed, among=where.within)[0].cpus
        if shared or not options["cores_per_worker"]:
            placement = describe(machine, [gpus], [cpus], widened=bool(options["widen"]))[0]
            placement = placement._replace(shared=shared)
    if where.bound:
        placement = placement._replace(reason=f"{placement.reason}, within the launcher's mask")
    threads = threads_within_quota(machine, placement.threads, me.size or 1)
    return placement._replace(rank=me.rank, threads=threads)
