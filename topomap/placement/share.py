"""Decides one process's placement, alone or as one of a launcher's ranks."""

from typing import NamedTuple

from topomap.model.cpuset import CpuSet
from topomap.model.device import Device
from topomap.model.errors import PlanError
from topomap.model.machine import Machine
from topomap.placement.launchers import Rank
from topomap.placement.planner import (
    Team,
    chosen_devices,
    describe,
    form_teams,
    place,
    threads_within_quota,
    usable_cores,
)
from topomap.placement.values import Options, Placement


class Situation(NamedTuple):
    allowed: CpuSet
    rank: Rank | None = None
    bound: bool = False  # the launcher gave this rank a mask of its own
    same_gpus: bool = False  # the launcher is known to see the GPUs that this rank sees


class Share(NamedTuple):
    placement: Placement
    changes: bool = True  # False: the process is best left as it is
    single: bool = True  # False: it has several GPUs, and probably starts workers of its own


def own_share(machine: Machine, near: Device | None, options: Options, where: Situation) -> Share:
    if where.rank:
        return Share(_of_rank(machine, near, options, where, where.rank))
    if near:
        team: Team = (near,)
    elif options.gpus_per_worker != 1:
        team = form_teams(machine, 1, options)[0]
    else:
        team = tuple(chosen_devices(machine, options))
    placement = place(machine, [team], options, where.allowed)[0]
    if len(team) == 1 and not (near or options.devices or options.slice):
        # As under Ray: the GPUs that it cannot see may have workers on the same cores.
        placement = placement._replace(shared=len(machine.reader.quick_catalog.fleet) > 1)
    if team or options._replace(nic=False, slice=False) != Options():
        return Share(placement, single=len(team) <= options.gpus_per_worker)
    return left_alone(machine, options, where, "no GPU is visible")


def left_alone(machine: Machine, options: Options, where: Situation, cause: str) -> Share:
    placement = describe(machine, [()], [where.allowed], options)[0]
    rank = where.rank.rank if where.rank else 0
    return Share(placement._replace(rank=rank, reason=f"not pinned: {cause}"), False, False)


def in_doubt(machine: Machine, planned: Placement, allowed: CpuSet, doubt: str) -> Share:
    """The worker keeps its runtime's number, though which GPU that is cannot be said."""
    names = tuple(machine.device(name).runtime_name or name for name in planned.devices)
    share = left_alone(machine, Options(), Situation(allowed, Rank(planned.rank, None)), doubt)
    placement = share.placement._replace(devices=names, device_indices=planned.device_indices)
    return share._replace(placement=placement)


def _of_rank(
    machine: Machine, near: Device | None, options: Options, where: Situation, me: Rank
) -> Placement:
    if own := _own_gpus(machine, options, where, me):
        return _undivided(machine, (near,) if near else own, options, where, me, shared=True)
    teams = form_teams(machine, me.size, options)
    if me.rank >= len(teams) or (me.size is None and not any(teams)):
        if not me.launcher:
            raise PlanError(f"rank {me.rank} needs a size: there are not that many GPUs")
        # The number of ranks is not known, so there is no telling what is left for this one.
        team = form_teams(machine, me.rank + 1, options)[-1]
        return _undivided(machine, (near,) if near else team, options, where, me, shared=True)
    if where.bound:
        fair = len(machine.cpus) / len(teams)
        team = (near,) if near else teams[me.rank]
        return _undivided(machine, team, options, where, me, shared=len(where.allowed) > fair)
    seat = me.rank
    if near and teams[seat] != (near,):
        owners = [rank for rank, team in enumerate(teams) if near in team]
        if not owners or seat in owners:
            teams = teams if owners else [(near,)] * len(teams)
        elif all(device.cpus == near.cpus for device in teams[seat]) and near.locality != "unknown":
            teams[seat] = (near,)
        else:  # the job maps ranks to GPUs in its own way: take the share that goes with the GPU
            seat = owners[me.rank * len(owners) // len(teams)]
    return place(machine, teams, options, where.allowed)[seat]._replace(rank=me.rank)


def _own_gpus(machine: Machine, options: Options, where: Situation, me: Rank) -> Team:
    """The visible GPUs, if they are this rank's alone."""
    if not me.launcher or me.size == 1 or where.same_gpus or options.devices is not None:
        return ()
    catalog = machine.reader.quick_catalog
    per_task = machine.reader.context.env.get("SLURM_GPUS_PER_TASK", "").rpartition(":")[2]
    count = len(catalog.lineup)
    is_own = count in (1, options.gpus_per_worker) or str(count) == per_task
    return catalog.lineup if is_own and count < len(catalog.fleet) else ()


def _undivided(
    machine: Machine, team: Team, options: Options, where: Situation, me: Rank, *, shared: bool
) -> Placement:
    """The part of the mask that is near `team`, or else all of it."""
    if where.bound:  # the launcher has done the slicing
        options = options._replace(slice=False)
    placement = place(machine, [team], options, where.allowed)[0]
    if not options.slice or not team:
        # A count of cores is checked above but not applied: ranks would all take the same ones.
        usable = CpuSet().union(*usable_cores(machine, where.allowed, options))
        cpus = usable & CpuSet().union(*(device.cpus for device in team)) or usable
        if shared or not options.cores_per_worker:
            placement = describe(machine, [team], [cpus], options)[0]._replace(shared=shared)
    if where.bound and me.launcher:
        _warn_of_poor_mask(machine, placement, me.launcher.unbind_flag)
        placement = placement._replace(reason=f"{placement.reason}, within the launcher's mask")
    threads = threads_within_quota(machine, placement.threads, me.size or 1)
    return placement._replace(rank=me.rank, threads=threads)


def _warn_of_poor_mask(machine: Machine, placement: Placement, flag: str) -> None:
    if placement.fit == "remote":
        trouble = f"CPUs {placement.cpus}, far from {placement.devices[0]}"
    elif any(placement.cpus <= core for core in machine.cores):
        trouble = f"one core (CPUs {placement.cpus})"
    else:
        return
    way_out = f"start it with `{flag}`, or use --rebind" if flag else "use --rebind"
    machine.reader.notices.add(
        "launcher-bound", f"the launcher bound this rank to {trouble}; {way_out}"
    )
