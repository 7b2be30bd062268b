"""Moves a running process near a GPU."""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import psutil

from topomap.binding.masks import bind_process
from topomap.decision.moves import divide, new_cpus
from topomap.discovery.machine import Machine
from topomap.model.cpuset import CpuSet
from topomap.model.device import Device
from topomap.model.errors import BindError, Notices, listing
from topomap.placement.memory import memory_nodes
from topomap.probe.mempolicy import migrate_pages
from topomap.processes.families import Families
from topomap.processes.inspection import UNREADABLE, Process, inspect, require_proc
from topomap.processes.thread_pools import Crowding, busy_threads, crowding
from topomap.processes.usage import Usage, Use, environment_of
from topomap.sysfs.cgroup import read_cgroup
from topomap.sysfs.files import Files
from topomap.sysfs.process import descendants
from topomap.sysfs.tree import LiveRoot


class Move(NamedTuple):
    """Where one process was, where it is to go, and where it ended up."""

    before: Process
    cpus: CpuSet
    memory_nodes: tuple[int, ...]
    after: Process | None = None  # This is None in a dry run.
    stays: bool = False  # Neither the process's threads nor its pages are touched.


def move(
    machine: Machine,
    pid: int,
    near: Sequence[Device],
    notices: Notices,
    *,
    children: bool,
    migrate: bool,
    dry_run: bool,
) -> list[Move]:
    """Move a process near the devices in `near`, or else near the GPUs that it uses.

    Returns the move of that process, and with `children` those of its descendants. A failure
    raises BindError if it concerns the process itself, and is a warning for a descendant.
    """
    require_proc()
    with _as_bind_errors(pid):
        plans = _plan_moves(machine, pid, near, children, notices)
        if dry_run:
            return plans
        moves = [_carry_out(machine, plans[0], migrate, notices)]
    for planned in plans[1:]:
        with _skipping(planned.before.pid, notices):
            moves.append(_carry_out(machine, planned, migrate, notices))
    return moves


@contextlib.contextmanager
def _as_bind_errors(pid: int) -> Iterator[None]:
    """Turn a failure to read or to change a process into a BindError that says why."""
    try:
        yield
    except (PermissionError, psutil.AccessDenied):
        raise BindError(
            f"process {pid} may not be changed: that takes its owner, or root"
        ) from None
    except (FileNotFoundError, ProcessLookupError, psutil.Error):
        raise BindError(f"there is no process {pid}") from None
    except OSError as error:
        raise BindError(f"cannot move process {pid}: {error.strerror}") from None


@contextlib.contextmanager
def _skipping(child: int, notices: Notices) -> Iterator[None]:
    """Leave the block if a child cannot be read or changed, and warn unless the child has ended."""
    try:
        yield
    except UNREADABLE:
        if psutil.pid_exists(child):
            notices.add(
                "process-unreadable",
                f"child {child} may not be moved: that takes its owner, or root",
            )


def _plan_moves(
    machine: Machine, pid: int, near: Sequence[Device], children: bool, notices: Notices
) -> list[Move]:
    """Return the moves to make: first that of `pid`, and each descendant's after its parent's."""
    usage = Usage(machine, notices)
    family = descendants([pid]) if children else []
    own_uses = {pid: Use(tuple(near))} if near else _read_uses(usage, pid, family)
    families = Families(own_uses, usage.has_more_open)
    worker_of = {member: families.worker_of(member) for member in own_uses}
    targets = _targets(families, pid, family)

    processes = {pid: inspect(machine, pid, targets[pid])}
    for child in family:
        with _skipping(child, notices):
            processes[child] = inspect(machine, child, targets[child], worker_of.get(child))
    unclear = [p for p, use in own_uses.items() if use.is_unclear and targets[p].is_unclear]
    _warn_of_unclear(unclear, notices)

    workers = [processes[worker] for worker in _sure_workers(families) if worker in processes]
    allowed = _cgroup_cpus(machine, pid)
    shares = divide(machine, processes[pid], workers, allowed, environment_of(pid))

    def plan(process: Process) -> Move:
        if targets[process.pid].is_unclear:
            return _staying(machine, process)
        share = shares.get(worker_of[process.pid]) if process.pid in worker_of else None
        return _plan_move(machine, process, share, notices)

    plans = [plan(processes.pop(pid))]
    for process in processes.values():
        with _skipping(process.pid, notices):
            plans.append(plan(process))

    risks = _risks(plans)
    user_chose_cpus = bool(near) and all(device.kind == "region" for device in near)
    if user_chose_cpus:
        for crowded, risk in risks.items():
            message = f"process {crowded} is moved as asked, but {risk.cause}; {risk.way_out}"
            notices.add("pool-oversized", message)
        return plans
    with_own_gpu = {p for p, use in own_uses.items() if use.devices and worker_of[p] == p}
    return _hold_back(machine, plans, risks, with_own_gpu, notices)


def _read_uses(usage: Usage, pid: int, family: Sequence[int]) -> dict[int, Use]:
    """Return the GPUs of a process, and of those of its descendants that can be read."""
    uses = {pid: usage.of(pid)}
    for child in family:
        with contextlib.suppress(*UNREADABLE):
            uses[child] = usage.of(child)
    return uses


def _sure_workers(families: Families) -> list[int]:
    """Return the processes whose GPUs are known, and that are neither helpers nor servers."""
    sure = [pid for pid, use in families.uses.items() if use.devices and use.certain]
    servers = {server for pid in sure for server in families.servers_of(pid)}
    return [pid for pid in sure if families.worker_of(pid) == pid and pid not in servers]


def _targets(families: Families, pid: int, family: list[int]) -> dict[int, Use]:
    """Return the GPUs that `pid` and each of its descendants should be near.

    A helper has no GPU of its own, and goes with its worker or else with its nearest elder.
    """
    uses = {member: families.uses[families.worker_of(member)] for member in families.uses}
    below = [use for member, use in uses.items() if member != pid and use.devices]
    if below and (not uses[pid].devices or uses[pid].is_unclear):  # `pid` is a launcher or server.
        gpus = tuple(dict.fromkeys(device for use in below for device in use.devices))
        uses[pid] = Use(gpus, certain=not any(use.is_unclear for use in below))
    if not uses[pid].devices:
        raise BindError(f"process {pid} has no GPU open; say where it should go with --near")
    if uses[pid].is_unclear and not family:
        names = listing([device.name for device in uses[pid].devices])
        raise BindError(f"process {pid} has {names} open; say which it uses with --near")
    for child in family:  # Each child comes after its elders.
        if child not in uses or not uses[child].devices:
            elders = families.elders(child)
            uses[child] = uses[elders[0] if elders else pid]
    return uses


def _warn_of_unclear(pids: Sequence[int], notices: Notices) -> None:
    if pids:
        notices.add(
            "gpu-unknown",
            f"cannot tell which GPU is used by process(es) {listing(list(map(str, pids)), 4)}, "
            "which stay where they are; give each worker to `topomap pin PID --near GPU`, or "
            "start the job with `topomap run --follow`",
        )


def _cgroup_cpus(machine: Machine, pid: int) -> CpuSet:
    """Return the online CPUs that a process's cgroup allows."""
    return machine.cpus & (read_cgroup(Files(LiveRoot()), str(pid)).cpus or machine.cpus)


def _plan_move(machine: Machine, process: Process, share: CpuSet | None, notices: Notices) -> Move:
    """Return the move of a process to its worker's `share`, or else to the CPUs near its GPUs."""
    allowed = _cgroup_cpus(machine, process.pid)
    env = environment_of(process.pid)
    if share and share & allowed:
        cpus = share & allowed
    else:
        cpus = new_cpus(machine, process, allowed, env)
    if not any(cpus & device.cpus for device in process.devices):
        message = f"the cpuset of process {process.pid} ({allowed}) has no CPU near its GPU"
        notices.add("cpuset-far", message)
    return Move(process, cpus, memory_nodes(machine, cpus))


def _staying(machine: Machine, process: Process) -> Move:
    """Return a move that leaves the process where it is."""
    nodes = memory_nodes(machine, process.cpus)
    return Move(before=process, cpus=process.cpus, memory_nodes=nodes, stays=True)


def _may_crowd(planned: Move) -> bool:
    """Return whether a move leaves a process fewer CPUs than it had, and than it has threads."""
    return len(planned.cpus) < min(len(planned.before.cpus), len(planned.before.thread_masks))


def _risks(plans: Sequence[Move]) -> dict[int, Crowding]:
    """Return the processes that their moves would leave with too few CPUs, each with the reason."""
    doubtful = [planned for planned in plans if _may_crowd(planned)]
    busy = busy_threads([planned.before.pid for planned in doubtful])
    risks = {}
    for planned in doubtful:
        process = planned.before
        if risk := crowding(process, len(planned.cpus), busy[process.pid]):
            risks[process.pid] = risk
    return risks


def _hold_back(
    machine: Machine,
    plans: Sequence[Move],
    risks: Mapping[int, Crowding],
    workers: Collection[int],
    notices: Notices,
) -> list[Move]:
    """Return the plans, changed so that the processes in `risks` and their helpers stay.

    Threads that spin for each other on too few CPUs lose far more than nearness gains.
    """
    held: dict[int, Move] = {}
    with_helpers = {planned.before.ppid for planned in plans if planned.before.pid not in workers}
    for planned in plans:  # Each process comes after its elders.
        process = planned.before
        is_helper = process.pid not in workers
        if is_helper and process.ppid in held:
            held[process.pid] = _staying(machine, process)
        elif risk := risks.get(process.pid):
            held[process.pid] = _staying(machine, process)
            flags = f"--near cpu:{planned.cpus}"
            if process.pid in with_helpers:
                flags += " --children"
            notices.add(
                "threads-busy",
                f"process {process.pid} is not moved: {risk.cause}; {risk.way_out}, "
                f"or move it anyway with `topomap pin {process.pid} {flags}`",
            )
    return [held.get(planned.before.pid, planned) for planned in plans]


def _carry_out(machine: Machine, planned: Move, migrate: bool, notices: Notices) -> Move:
    """Make a planned move, and return it with `after` filled in."""
    if planned.stays:
        return planned._replace(after=planned.before)
    pid = planned.before.pid
    is_there = planned.before.verdict == "local" and planned.cpus == planned.before.cpus
    if not is_there:
        got = bind_process(pid, planned.cpus)
        if got != planned.cpus:
            message = f"asked for CPUs {planned.cpus}, but process {pid} got {got}"
            notices.add("bind-narrowed", message)
    if migrate:
        _migrate(machine, pid, planned.memory_nodes, notices)
    return planned._replace(after=inspect(machine, pid, Use(planned.before.devices)))


def _migrate(machine: Machine, pid: int, nodes: tuple[int, ...], notices: Notices) -> None:
    """Move a process's pages to `nodes`, and warn of any that stay behind."""
    # GPU memory can be a node too, and the pages that are there belong there.
    host_nodes = (node.id for node in machine.numa_nodes if node.memory_kind != "gpu")
    sources = [node for node in host_nodes if node not in nodes]
    try:
        if left := migrate_pages(pid, sources, nodes):
            notices.add("pages-left", f"{left} page(s) of process {pid} could not be moved")
    except OSError as error:
        notices.add(
            "migrate-refused", f"the memory of process {pid} could not be moved: {error.strerror}"
        )
