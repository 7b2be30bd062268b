"""Reads one running process, and judges whether it is near its GPUs."""

import contextlib
import re
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import psutil

from topomap.binding.masks import thread_masks
from topomap.discovery.machine import Machine
from topomap.environ.launchers import read_rank
from topomap.environ.openmp import openmp_binds
from topomap.environ.state import read_state
from topomap.model.cpuset import CpuSet
from topomap.model.device import Device
from topomap.model.errors import ParseError, TopomapError, printable
from topomap.placement.memory import memory_beside, memory_nodes
from topomap.processes.usage import Use, environment_of
from topomap.sysfs.process import has_own_proc

UNREADABLE = (OSError, psutil.Error)  # The process has ended, or belongs to another user.


def require_proc() -> None:
    """Raise unless /proc is this process's own, since psutil fails in several ways without that."""
    if not has_own_proc():
        raise TopomapError("processes cannot be read: /proc is empty, or is another namespace's")


class Process(NamedTuple):
    """Where a running process is, and what is wrong with that."""

    pid: int
    name: str
    user: str
    devices: tuple[Device, ...]
    cpus: CpuSet  # The CPUs of all its threads together.
    threads: Mapping[CpuSet, int]  # How many threads have each mask, the main thread's first.
    memory: Mapping[int, float]  # The fraction of its pages that is on each node.
    verdict: str  # local | remote | unpinned | unknown
    notes: tuple[str, ...]
    problem: bool
    ppid: int | None = None
    rank: int | None = None  # The launcher's rank, or the one that topomap gave the process.
    worker: int | None = None  # For a data loader or another helper, the process that it helps.
    is_far: bool = False  # Its threads or its memory are far from its GPUs.
    thread_masks: Mapping[int, CpuSet] = {}
    shares_cores: bool = False  # topomap gave the process shared cores, and it is still on them.
    room: CpuSet = CpuSet()  # The CPUs that the process and its loaders are meant to have.
    is_placed: bool = False  # topomap gave a placement to this very process.


def inspect(machine: Machine, pid: int, use: Use, worker: int | None = None) -> Process:
    """Return where a process runs and keeps its memory, judged against the GPUs in `use`.

    If the process is a loader or another helper, `worker` is the process that it helps.
    Raises one of `UNREADABLE` if the process has ended or may not be read.
    """
    process = psutil.Process(pid)
    name = printable(process.name())
    user = printable(process.username())
    parent = process.ppid()
    masks = thread_masks(pid)
    if not masks:
        raise ProcessLookupError(pid)
    main_thread_first = sorted(masks, key=lambda thread: thread != pid)
    threads = Counter(masks[thread] for thread in main_thread_first)
    cpus = CpuSet().union(*threads) & machine.cpus

    env = environment_of(pid)
    state = read_state(env)
    is_placed = state.pid == pid and bool(state.placement and state.placement.applied)
    if worker and not is_placed:  # A forked loader shows no trace of its worker's pin.
        state = read_state(environment_of(worker))
    # What topomap gave the process counts for as long as the process stays within it.
    placement = state.placement if state.placement and cpus <= state.placement.cpus else None
    enclosure = state.enclosures[0] if placement and state.enclosures else None

    near = CpuSet().union(*(device.cpus for device in use.devices))
    if placement and placement.fit == "package":  # The process was given its package's spare cores.
        near = near.union(*(package for package in machine.packages if package & near))
    verdict = _verdict(use, cpus, near)
    is_far = verdict in ("remote", "unpinned")
    notes = _thread_notes(threads, cpus, near)
    if not use.certain:
        notes.append(
            "it has several GPUs open, and which it uses is not known; say which with --device"
        )
    memory = memory_shares(pid)
    far = _far_share(machine, memory, near) if verdict == "local" and memory else 0.0
    if far > 0.5:
        notes.append(f"{far:.0%} of its memory is on a far node; `topomap pin --migrate` moves it")
        is_far = True
    if verdict == "unpinned" and enclosure and enclosure.keeps_cpuset:
        notes.append("as its job's only worker, it keeps all of the job's cpuset")
        is_far = False

    if placement:
        room = placement.cpus
    elif openmp_binds(env):
        room = cpus | near
    else:
        room = cpus
    return Process(
        pid=pid,
        name=name,
        user=user,
        devices=use.devices,
        cpus=cpus,
        threads=threads,
        memory=memory,
        verdict=verdict,
        notes=tuple(notes),
        problem=is_far,
        ppid=parent,
        rank=_rank(env),
        is_far=is_far,
        thread_masks=masks,
        shares_cores=bool(enclosure and enclosure.sharing),
        room=room,
        is_placed=is_placed,
    )


def _verdict(use: Use, cpus: CpuSet, near: CpuSet) -> str:
    """Return the word for how a process's `cpus` stand to the CPUs that are `near` its GPUs."""
    if not use.devices or any(device.locality == "unknown" for device in use.devices):
        return "unknown"
    if use.is_unclear:
        return "unknown"
    if cpus <= near:
        return "local"
    return "remote" if cpus.isdisjoint(near) else "unpinned"


def _thread_notes(threads: Counter[CpuSet], cpus: CpuSet, near: CpuSet) -> list[str]:
    """Return notes on threads that have left the main thread's mask, or that all have one CPU."""
    rebound = list(threads.items())[1:]
    if len(rebound) > 3:
        notes = [f"its threads were rebound, to {len(threads)} different sets of CPUs"]
    else:
        notes = [f"{count} thread(s) rebound to CPUs {mask}" for mask, count in rebound]
    total = threads.total()
    if len(cpus) == 1 and total > 1 and len(near) > 1:
        notes.append(f"its {total} threads have one CPU; --sample shows if they wait for it")
    return notes


def _far_share(machine: Machine, memory: Mapping[int, float], near: CpuSet) -> float:
    """Return the fraction of a process's memory that is on nodes away from the `near` CPUs."""
    near_nodes = set(memory_nodes(machine, near))
    near_nodes.update(node.id for node in memory_beside(machine, near))
    return sum(share for node, share in memory.items() if node not in near_nodes)


def _rank(env: Mapping[str, str]) -> int | None:
    """Return the local rank that a process's launcher gave it, or else the one that topomap did."""
    with contextlib.suppress(ParseError):
        if launched := read_rank(env):
            return launched.rank
    for enclosure in read_state(env).enclosures:
        if enclosure.rank:
            rank, size = enclosure.rank
            if enclosure.gave_rank or size:  # A follower's rank has no size, and is always 0.
                return rank
    return None


def memory_shares(pid: int) -> dict[int, float]:
    """Return the fraction of a process's own pages that is on each node.

    Libraries and cached files are left out.
    """
    sizes: Counter[int] = Counter()
    try:
        with open(f"/proc/{pid}/numa_maps", errors="replace") as maps:
            for line in maps:
                if " file=" in line and not re.search(r" (anon|dirty)=", line):
                    continue
                page_size = re.search(r" kernelpagesize_kB=(\d+)", line)
                page_kb = int(page_size[1]) if page_size else 4
                for node, pages in re.findall(r" N(\d+)=(\d+)", line):
                    sizes[int(node)] += int(pages) * page_kb
    except OSError:  # The kernel has no NUMA, or the process is another user's.
        return {}
    return {node: size / sizes.total() for node, size in sorted(sizes.items())}
