"""Judges whether running processes are near their GPUs."""

import contextlib
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from itertools import islice
from typing import NamedTuple, TypeVar

import psutil

from topomap.binding.masks import thread_masks
from topomap.discovery.machine import Machine
from topomap.environ.launchers import read_rank
from topomap.environ.openmp import openmp_binds
from topomap.environ.state import read_state
from topomap.model.cpuset import CpuSet
from topomap.model.device import Device
from topomap.model.errors import Notices, ParseError, TopomapError, listing, printable
from topomap.placement.memory import memory_beside, memory_nodes
from topomap.processes.families import Families
from topomap.processes.usage import Usage, Use, environment_of
from topomap.sysfs.cgroup import read_throttling
from topomap.sysfs.files import Files
from topomap.sysfs.process import arguments_of, cgroups_of, descendants, has_own_proc, parent_of
from topomap.sysfs.tree import LiveRoot

T = TypeVar("T")
UNREADABLE = (OSError, psutil.Error)


def require_proc() -> None:
    """psutil fails in several ways without this process's own /proc."""
    if not has_own_proc():
        raise TopomapError("processes cannot be read: /proc is empty, or is another namespace's")


class Process(NamedTuple):
    pid: int
    name: str
    user: str
    devices: tuple[Device, ...]
    cpus: CpuSet  # of all its threads
    threads: Mapping[CpuSet, int]  # how many threads have each mask, the main thread's first
    memory: Mapping[int, float]  # the share on each node
    verdict: str  # local | remote | unpinned | unknown
    notes: tuple[str, ...]
    problem: bool
    ppid: int | None = None
    rank: int | None = None  # its launcher's, or the one that topomap gave it
    worker: int | None = None  # the process whose data loader or helper it is
    is_far: bool = False  # its threads or its memory are
    thread_masks: Mapping[int, CpuSet] = {}
    shares_cores: bool = False  # topomap gave it shared cores, and it is still on those
    room: CpuSet = CpuSet()  # the CPUs that it and its loaders are meant to have
    is_placed: bool = False  # topomap gave this very process a placement


def survey(
    machine: Machine, pids: Sequence[int], device: Device | None, notices: Notices, *, tree: bool
) -> tuple[list[Process], int]:
    """The given processes, or else all that use a GPU, and how many could not be judged.

    `device` names, or else picks, the GPU. `tree` takes in their descendants.
    """
    require_proc()
    usage, denied, missing = Usage(machine, notices), set(), set()

    def read(pids: Iterable[int], reader: Callable[[int], T]) -> dict[int, T]:
        results = {}
        for pid in pids:
            try:
                results[pid] = reader(pid)
            except (PermissionError, psutil.AccessDenied):
                denied.add(pid)
            except UNREADABLE:
                missing.add(pid)
        return results

    use_of = (lambda _: Use((device,))) if device and pids else usage.of
    uses = read(pids or (pid for pid in psutil.pids() if pid != os.getpid()), use_of)
    if not pids:
        uses = {
            p: u
            for p, u in uses.items()
            if any(not device or d.pci == device.pci for d in u.devices)
        }
    if tree:
        children = (pid for pid in descendants(uses) if pid != os.getpid())
        uses |= read((pid for pid in children if not _only_tracks_resources(pid)), use_of)
    families, quotas = Families(uses, usage.has_more_open), dict[str | None, str | None]()

    def judge(pid: int) -> Process:
        worker = families.worker_of(pid)
        process = inspect(machine, pid, families.uses[worker], worker)._replace(
            worker=None if worker == pid else worker
        )
        if (groups := cgroups_of(pid)) not in quotas:
            quotas[groups] = _throttled(pid)
        note = quotas[groups] if worker == pid else None
        return process._replace(notes=(*process.notes, note), problem=True) if note else process

    found = _note_sharing(machine, list(read(uses, judge).values()), families)
    found = _note_piled_up(machine, found)
    for pid in (pid for pid in pids if pid in missing):
        notices.add("no-process", f"there is no process {pid}")
    if denied and (pids or machine.gpus):
        message = f"{len(denied)} process(es) may not be read, and are left out; root can read them"
        notices.add("process-unreadable", message)
    has_ranks = tree and any(process.devices for process in found)  # then a launcher is no loss
    unknown = [p for p in found if p.verdict == "unknown" and (p.devices or not has_ranks)]
    return found, len(unknown) + len((denied | missing).intersection(pids))


def _only_tracks_resources(pid: int) -> bool:
    """multiprocessing and joblib each start such a helper. It sleeps until the job ends."""
    return any("resource_tracker import main" in word for word in arguments_of(pid))


def _throttled(pid: int) -> str | None:
    """A quota that has held its cgroup back nearly all the time."""
    for periods, throttled in read_throttling(Files(LiveRoot()), str(pid)).values():
        if periods >= 20 and throttled > 0.9 * periods:
            return f"a CPU quota has throttled it in {throttled} of {periods} periods"
    return None


def inspect(machine: Machine, pid: int, use: Use, worker: int | None = None) -> Process:
    """`worker` is the process whose loader or helper this one is."""
    process = psutil.Process(pid)
    name, user = printable(process.name()), printable(process.username())
    masks = thread_masks(pid)
    if not masks:
        raise ProcessLookupError(pid)
    threads = Counter(masks[thread] for thread in sorted(masks, key=pid.__ne__))
    cpus = CpuSet().union(*threads) & machine.cpus
    near = CpuSet().union(*(device.cpus for device in use.devices))
    state = read_state(env := environment_of(pid))
    is_placed = state.pid == pid and bool(state.placement and state.placement.applied)
    if worker and not is_placed:  # A forked loader shows no trace of its worker's pin.
        state = read_state(environment_of(worker))
    # What topomap gave the process counts for as long as the process stays within it.
    placement = state.placement if state.placement and cpus <= state.placement.cpus else None
    enclosure = state.enclosures[0] if placement and state.enclosures else None
    if placement and placement.fit == "package":  # It was given its package's spare cores.
        near = near.union(*(package for package in machine.packages if package & near))
    verdict = _verdict(use, cpus, near)
    notes = [
        f"{count} thread(s) rebound to CPUs {mask}" for mask, count in list(threads.items())[1:]
    ]
    if len(notes) > 3:
        notes = [f"its threads were rebound, to {len(threads)} different sets of CPUs"]
    if len(cpus) == 1 < min(len(masks), len(near)):
        notes.append(f"its {len(masks)} threads have one CPU; --sample shows if they wait for it")
    if not use.certain:
        notes.append("it has several GPUs open, and which it uses is not known; see --device")
    memory = memory_shares(pid)
    far = 0.0
    if verdict == "local" and memory:
        near_nodes = {*memory_nodes(machine, near), *(n.id for n in memory_beside(machine, near))}
        far = sum(share for node, share in memory.items() if node not in near_nodes)
    if far > 0.5:
        notes.append(f"{far:.0%} of its memory is on a far node; `topomap pin --migrate` moves it")
    is_far = verdict in ("remote", "unpinned") or far > 0.5
    if verdict == "unpinned" and enclosure and enclosure.keeps_cpuset:
        notes.append("as its job's only worker, it keeps all of the job's cpuset")
        is_far = False
    room = placement.cpus if placement else (cpus | near) if openmp_binds(env) else cpus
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
        ppid=parent_of(pid),
        rank=_rank(env),
        is_far=is_far,
        thread_masks=masks,
        shares_cores=bool(enclosure and enclosure.sharing),
        room=room,
        is_placed=is_placed,
    )


def _rank(env: Mapping[str, str]) -> int | None:
    with contextlib.suppress(ParseError):
        if me := read_rank(env):
            return me.rank
    # A follower's rank has no size, and is always 0.
    enclosures = (h for h in read_state(env).enclosures if h.gave_rank or (h.rank and h.rank[1]))
    return next((enclosure.rank[0] for enclosure in enclosures if enclosure.rank), None)


def _verdict(use: Use, cpus: CpuSet, near: CpuSet) -> str:
    if not use.devices or any(device.locality == "unknown" for device in use.devices):
        return "unknown"
    if use.is_unclear:
        return "unknown"
    return "local" if cpus <= near else "remote" if cpus.isdisjoint(near) else "unpinned"


def memory_shares(pid: int) -> dict[int, float]:
    """The share of a process's own pages on each node. Libraries and cached files are left out."""
    sizes: Counter[int] = Counter()
    try:
        with open(f"/proc/{pid}/numa_maps", errors="replace") as maps:
            for line in maps:
                if " file=" in line and not re.search(r" (anon|dirty)=", line):
                    continue
                page = re.search(r" kernelpagesize_kB=(\d+)", line)
                for node, pages in re.findall(r" N(\d+)=(\d+)", line):
                    sizes[int(node)] += int(pages) * int(page[1] if page else 4)
    except OSError:  # a kernel without NUMA, or another user's process
        return {}
    return {node: size / sizes.total() for node, size in sorted(sizes.items())}


def _note_sharing(machine: Machine, processes: list[Process], families: Families) -> list[Process]:
    """Point out workers that have cores in common, unless they are meant to.

    A loader is meant to share its worker's cores, a server those of its workers, and workers on
    shared cores each other's.
    """
    sharers = {p.pid for p in processes if p.shares_cores}
    core_of = machine.core_numbers
    pinned = [p for p in processes if p.devices and p.cpus != machine.cpus]
    enclosures: dict[CpuSet, dict[int, None]] = {}  # the workers that have each set of cores
    cores = {cpus: CpuSet(core_of[cpu] for cpu in cpus) for cpus in {p.cpus for p in pinned}}
    for process in pinned:
        enclosures.setdefault(cores[process.cpus], {})[process.worker or process.pid] = None
    overlapping = cache(lambda own: [pids for other, pids in enclosures.items() if other & own])
    servers = cache(families.servers_of)

    def noted(process: Process) -> Process:
        me = process.worker or process.pid
        others = (pid for pids in overlapping(cores[process.cpus]) for pid in pids if pid != me)
        rivals = (pid for pid in others if pid not in servers(me) and me not in servers(pid))
        if me in sharers:
            rivals = (pid for pid in rivals if pid not in sharers)
        if not (names := list(dict.fromkeys(map(str, islice(rivals, 5))))):
            return process
        note = f"shares cores with {listing(names[:4] + ['others'] * (len(names) > 4))}"
        return process._replace(notes=(*process.notes, note), problem=True)

    changed = {process.pid: noted(process) for process in pinned}
    return [changed.get(process.pid, process) for process in processes]


def _note_piled_up(machine: Machine, processes: list[Process]) -> list[Process]:
    """Point out a worker whose loaders are all on one of its cores.

    OpenMP does that: it binds the main thread to one core, and forked children inherit that mask.
    """

    def cores(cpus: CpuSet) -> CpuSet:
        return CpuSet(machine.core_numbers[cpu] for cpu in cpus & machine.cpus)

    on_one_core: dict[int | None, dict[CpuSet, list[Process]]] = {}  # by worker, and then by core
    for process in processes:
        if len(own := cores(process.cpus)) == 1 and not process.is_placed:
            on_one_core.setdefault(process.worker, {}).setdefault(own, []).append(process)

    def noted(worker: Process) -> Process:
        pile = max(on_one_core.get(worker.pid, {}).values(), key=len, default=[])
        if len(pile) < 2 or len(cores(worker.room)) < 2:
            return worker
        note = (
            f"{len(pile)} of its children may run only on one core (CPUs {pile[0].cpus}); "
            "if OpenMP bound them, unset OMP_PROC_BIND and OMP_PLACES, or leave out --omp"
        )
        return worker._replace(notes=(*worker.notes, note), problem=True)

    return [noted(process) for process in processes]
