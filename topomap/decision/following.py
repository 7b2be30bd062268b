"""`--follow`: the share of a process that has selected some of its job's GPUs."""

from topomap.decision.job import Job
from topomap.decision.launchers import Rank, read_rank
from topomap.decision.request import Observation
from topomap.decision.situation import Situation
from topomap.decision.state import read_state
from topomap.discovery.machine import Machine
from topomap.model.cpuset import CpuSet
from topomap.placement.closest import dealt
from topomap.placement.mapping import Gpus, gpu_groups
from topomap.placement.options import Options
from topomap.placement.planner import describe, place, threads_within_quota
from topomap.placement.values import Placement


def situation_in(machine: Machine, state: Observation, job: Job) -> Situation:
    """The share that its parent took, if it did, confines nothing."""
    holders = read_state(state.env).holders
    return Situation(
        job.cpus & machine.source.cgroup_cpus or state.found,
        read_rank(state.env, job.launcher) or Rank(0, None),
        enclosing=tuple(holder for holder in holders if job.cpus <= holder.cpus),
    )


def shares_of(machine: Machine, state: Observation, job: Job) -> list[Placement]:
    """What this process would get for each of the job's GPUs."""
    where = situation_in(machine, state, job)
    return [share_in(machine, job, (machine.device(name),), where) for name in job.gpus]


def share_in(machine: Machine, job: Job, selected: Gpus, where: Situation) -> Placement:
    me = where.rank or Rank(0, None)
    groups, options = _groups(machine, job, me.size), job.options
    own = dict.fromkeys(next((g for g in groups if gpu in g), (gpu,)) for gpu in selected)
    shares = [_share(machine, groups, group, me, where.allowed, options) for group in own]
    cpus = CpuSet().union(*(share.cpus for share in shares))
    placement = describe(machine, [selected], [cpus], widened=bool(options["widen"]))[0]
    return placement._replace(
        rank=me.rank if me.size else shares[0].rank,
        threads=threads_within_quota(machine, placement.threads, me.size or len(groups)),
        shared=any(share.shared for share in shares),
    )


def _groups(machine: Machine, job: Job, size: int | None) -> list[Gpus]:
    return gpu_groups(machine, [machine.device(name) for name in job.gpus], size, job.options)


def _share(
    machine: Machine, groups: list[Gpus], own: Gpus, me: Rank, cpus: CpuSet, options: Options
) -> Placement:
    """No two ranks get the same cores, in whatever order they choose among the GPUs."""
    if own not in groups:  # it has made another GPU visible to itself
        return place(machine, [own], options | {"slice": True}, cpus)[0]
    near = {gpu.cpus for gpu in own}
    neighbours = [group for group in groups if {gpu.cpus for gpu in group} == near]
    if me.size and me.size <= len(neighbours) and own[0].locality != "unknown":
        # There are no more ranks than these GPUs, so each can have a part, whichever it chooses.
        others = [group for group in groups if group not in neighbours]
        assigned = [own] * me.size + ([] if options["cores_per_worker"] else others)
        return place(machine, assigned, options, cpus)[me.rank]
    each = -(-(me.size or 1) // len(groups))
    turn = dealt(me.size, each, len(groups))[me.rank] if me.size else 0
    return place(machine, groups * each, options, cpus)[turn * len(groups) + groups.index(own)]
