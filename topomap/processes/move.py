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
from topomap.processes.survey import UNREADABLE, Process, inspect, require_proc
from topomap.processes.thread_pools import busy_threads, largest_pool
from topomap.processes.usage import Usage, Use, environment_of
from topomap.sysfs.cgroup import read_cgroup
from topomap.sysfs.files import Files
from topomap.sysfs.process import descendants
from topomap.sysfs.tree import LiveRoot


class Move(NamedTuple):
    before: Process
    cpus: CpuSet
    memory_nodes: tuple[int, ...]
    after: Process | None = None  # None in a dry run
    stays: bool = False  # Neither its threads nor its pages are touched.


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
    require_proc()
    try:
        usage, family = Usage(machine, notices), descendants([pid]) if children else []
        own = {pid: Use(tuple(near))} if near else {pid: usage.of(pid)} | _uses(usage, family)
        families = Families(own, usage.has_more_open)
        workers = {member: families.worker_of(member) for member in own}
        uses = _with_helpers(families, pid, family)
        processes = {pid: inspect(machine, pid, uses[pid])}
        for child in family:
            with _skipping(child, notices):
                processes[child] = inspect(machine, child, uses[child], workers.get(child))
        _warn_of_unclear([p for p in own if own[p].is_unclear and uses[p].is_unclear], notices)
        sure = [p for p, use in families.uses.items() if use.devices and use.certain]
        servers = set().union(*map(families.servers_of, sure))
        heads = [
            processes[p] for p in sure if workers[p] == p and p in processes and p not in servers
        ]
        shares = divide(
            machine, processes[pid], heads, _cgroup_cpus(machine, pid), environment_of(pid)
        )

        def plan(process: Process) -> Move:
            if uses[process.pid].is_unclear:
                return _staying(machine, process)
            return _plan_move(machine, process, shares.get(workers.get(process.pid, 0)), notices)

        plans = [plan(processes.pop(pid))]
        for process in processes.values():
            with _skipping(process.pid, notices):
                plans.append(plan(process))
        busy = busy_threads([each.before.pid for each in plans if _may_crowd(each)])
        risks = {
            each.before.pid: risk
            for each in filter(_may_crowd, plans)
            if (risk := _crowding(each, busy[each.before.pid]))
        }
        if near and all(device.kind == "region" for device in near):  # The user chose the CPUs.
            for crowded, risk in risks.items():
                message = f"process {crowded} is moved as asked, but {risk.cause}; {risk.way_out}"
                notices.add("pool-oversized", message)
        else:
            with_own_gpu = {p for p in own if own[p].devices and workers[p] == p}
            plans = _hold_back(machine, plans, risks, with_own_gpu, notices)
        if dry_run:
            return plans
        moves = [_carry_out(machine, plans[0], migrate, notices)]
    except (PermissionError, psutil.AccessDenied):
        raise BindError(
            f"process {pid} may not be changed: that takes its owner, or root"
        ) from None
    except (FileNotFoundError, ProcessLookupError, psutil.Error):
        raise BindError(f"there is no process {pid}") from None
    except OSError as error:
        raise BindError(f"cannot move process {pid}: {error.strerror}") from None
    for each in plans[1:]:
        with _skipping(each.before.pid, notices):
            moves.append(_carry_out(machine, each, migrate, notices))
    return moves


@contextlib.contextmanager
def _skipping(child: int, notices: Notices) -> Iterator[None]:
    try:
        yield
    except UNREADABLE:
        if psutil.pid_exists(child):
            notices.add("process-unreadable", f"child {child} may not be moved")


def _uses(usage: Usage, pids: Sequence[int]) -> dict[int, Use]:
    uses = {}
    for pid in pids:
        with contextlib.suppress(*UNREADABLE):
            uses[pid] = usage.of(pid)
    return uses


def _with_helpers(families: Families, pid: int, family: list[int]) -> dict[int, Use]:
    """The GPUs that each process should be near. A helper has none, and goes with its elder."""
    uses = {p: families.uses[families.worker_of(p)] for p in families.uses}
    below = [use for p, use in uses.items() if p != pid and use.devices]
    if below and (not uses[pid].devices or uses[pid].is_unclear):  # a launcher, or a server
        gpus = tuple(dict.fromkeys(device for use in below for device in use.devices))
        uses[pid] = Use(gpus, certain=not any(use.is_unclear for use in below))
    if not uses[pid].devices:
        raise BindError(f"process {pid} has no GPU open; say where it should go with --near")
    if uses[pid].is_unclear and not family:
        names = listing([device.name for device in uses[pid].devices])
        raise BindError(f"process {pid} has {names} open; say which it uses with --near")
    for child in family:  # Each comes after its elders.
        if child not in uses or not uses[child].devices:
            uses[child] = uses[next(families.elders(child), pid)]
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
    return machine.cpus & (read_cgroup(Files(LiveRoot()), str(pid)).cpus or machine.cpus)


def _plan_move(machine: Machine, process: Process, share: CpuSet | None, notices: Notices) -> Move:
    allowed, env = _cgroup_cpus(machine, process.pid), environment_of(process.pid)
    cpus = (share and share & allowed) or new_cpus(machine, process, allowed, env)
    if not any(cpus & device.cpus for device in process.devices):
        message = f"the cpuset of process {process.pid} ({allowed}) has no CPU near its GPU"
        notices.add("cpuset-far", message)
    return Move(process, cpus, memory_nodes(machine, cpus))


def _staying(machine: Machine, process: Process) -> Move:
    return Move(process, process.cpus, memory_nodes(machine, process.cpus), stays=True)


def _may_crowd(planned: Move) -> bool:
    """Whether a move leaves a process fewer CPUs than it had, and fewer than it has threads."""
    return len(planned.cpus) < min(len(planned.before.cpus), len(planned.before.thread_masks))


class _Crowding(NamedTuple):
    cause: str
    way_out: str


def _crowding(planned: Move, busy: int) -> _Crowding | None:
    """Say why a move would leave a process more threads than CPUs, if it would.

    A pool counts even while it rests, since it cannot be resized from outside.
    """
    pool, room = largest_pool(planned.before), len(planned.cpus)
    way_out = "restart it under `topomap run`"
    if pool and pool.threads > room:
        threads = f"pool of up to {pool.threads} threads ({pool.library})"
        if pool.variable:  # `run` would keep the user's value.
            way_out += f" without {pool.variable}, or with {pool.variable}={room}"
    elif busy > room:  # The program may have a pool of its own, or a library linked into it.
        threads = f"{busy} busy threads"
    else:
        return None
    cause = f"its {threads} would share {room} CPU(s), which can make it many times slower"
    return _Crowding(cause, way_out)


def _hold_back(
    machine: Machine,
    plans: Sequence[Move],
    risks: Mapping[int, _Crowding],
    workers: Collection[int],
    notices: Notices,
) -> list[Move]:
    """Threads that spin for each other on too few CPUs lose far more than nearness gains."""
    held: dict[int, Move] = {}
    parents = {each.before.ppid for each in plans if each.before.pid not in workers}
    for each in plans:  # Each comes after its elders.
        process, cpus = each.before, each.cpus
        if process.ppid in held and process.pid not in workers:  # a loader, or another helper
            held[process.pid] = _staying(machine, process)
        elif risk := risks.get(process.pid):
            held[process.pid] = _staying(machine, process)
            flags = f"--near cpu:{cpus}" + (" --children" if process.pid in parents else "")
            notices.add(
                "threads-busy",
                f"process {process.pid} is not moved: {risk.cause}; {risk.way_out}, "
                f"or move it anyway with `topomap pin {process.pid} {flags}`",
            )
    return [held.get(each.before.pid, each) for each in plans]


def _carry_out(machine: Machine, planned: Move, migrate: bool, notices: Notices) -> Move:
    if planned.stays:
        return planned._replace(after=planned.before)
    pid = planned.before.pid
    is_there = planned.before.verdict == "local" and planned.cpus == planned.before.cpus
    if not is_there and (got := bind_process(pid, planned.cpus)) != planned.cpus:
        notices.add("bind-narrowed", f"asked for CPUs {planned.cpus}, but process {pid} got {got}")
    if migrate:
        # GPU memory can be a node too, and what is there belongs there.
        hosts = (node.id for node in machine.numa_nodes if node.memory_kind != "gpu")
        sources = [node for node in hosts if node not in planned.memory_nodes]
        try:
            if left := migrate_pages(pid, sources, planned.memory_nodes):
                notices.add("pages-left", f"{left} page(s) of process {pid} could not be moved")
        except OSError as error:
            notices.add("migrate-refused", f"the pages of process {pid} stay: {error.strerror}")
    return planned._replace(after=inspect(machine, pid, Use(planned.before.devices)))
