"""`ps`: finds the processes that use GPUs, and judges them alone and against each other."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from itertools import islice
from typing import TypeVar

import psutil

from topomap.discovery.machine import Machine
from topomap.model.cpuset import CpuSet
from topomap.model.device import Device
from topomap.model.errors import Notices, listing
from topomap.processes.families import Families
from topomap.processes.inspection import UNREADABLE, Process, inspect, require_proc
from topomap.processes.usage import Usage, Use
from topomap.sysfs.cgroup import read_throttling
from topomap.sysfs.files import Files
from topomap.sysfs.process import cgroups_of, descendants
from topomap.sysfs.tree import LiveRoot

T = TypeVar("T")
_MOST_RIVALS = 4  # A note names no more of the workers that share a process's cores.


class _Reader:
    """Reads many processes, and remembers those that could not be read."""

    def __init__(self) -> None:
        self.denied: set[int] = set()
        self.missing: set[int] = set()

    def read(self, pids: Iterable[int], read_one: Callable[[int], T]) -> dict[int, T]:
        """Return the result of `read_one` for each process that can be read."""
        results = {}
        for pid in pids:
            try:
                results[pid] = read_one(pid)
            except (PermissionError, psutil.AccessDenied):
                self.denied.add(pid)
            except UNREADABLE:
                self.missing.add(pid)
        return results


def survey(
    machine: Machine, pids: Sequence[int], device: Device | None, notices: Notices, *, tree: bool
) -> tuple[list[Process], int]:
    """Return the given processes, or else all that use a GPU, and how many could not be judged.

    With `pids`, `device` is taken to be their GPU. Without them, only the users of `device` are
    returned. `tree` takes in the processes' descendants.
    """
    require_proc()
    usage = Usage(machine, notices)
    reader = _Reader()
    families = Families(_find_uses(usage, reader, pids, device, tree), usage.has_more_open)
    processes = _inspect_all(machine, reader, families)
    processes = _note_sharing(machine, processes, families)
    processes = _note_piled_up(machine, processes)

    for pid in pids:
        if pid in reader.missing:
            notices.add("no-process", f"there is no process {pid}")
    if reader.denied and (pids or machine.gpus):
        count = len(reader.denied)
        message = f"{count} process(es) may not be read, and are left out; root can read them"
        notices.add("process-unreadable", message)

    unknown = [process for process in processes if process.verdict == "unknown"]
    if tree and any(process.devices for process in processes):
        # The ranks were found, so it is no loss that their launcher, without a GPU, has no verdict.
        unknown = [process for process in unknown if process.devices]
    unread = (reader.denied | reader.missing).intersection(pids)
    return processes, len(unknown) + len(unread)


def _find_uses(
    usage: Usage, reader: _Reader, pids: Sequence[int], device: Device | None, tree: bool
) -> dict[int, Use]:
    """Return the processes that `survey` is asked about, each with the GPUs that it uses."""

    def use_of(pid: int) -> Use:
        return Use((device,)) if device and pids else usage.of(pid)

    def is_wanted(use: Use) -> bool:
        return any(not device or gpu.pci == device.pci for gpu in use.devices)

    if pids:
        uses = reader.read(pids, use_of)
    else:
        others = (pid for pid in psutil.pids() if pid != os.getpid())
        uses = {pid: use for pid, use in reader.read(others, use_of).items() if is_wanted(use)}
    if tree:
        children = (pid for pid in descendants(uses) if pid != os.getpid())
        uses |= reader.read((pid for pid in children if not _only_tracks_resources(pid)), use_of)
    return uses


def _only_tracks_resources(pid: int) -> bool:
    """Return whether a process is the resource tracker of multiprocessing or of joblib.

    Such a helper sleeps until the job ends.
    """
    try:
        return any("resource_tracker import main" in word for word in psutil.Process(pid).cmdline())
    except UNREADABLE:
        return False


def _inspect_all(machine: Machine, reader: _Reader, families: Families) -> list[Process]:
    """Judge each process by its worker's GPUs, and point out the workers that a quota throttles."""
    quota_notes: dict[str | None, str | None] = {}  # Processes in the same cgroups share a note.

    def judge(pid: int) -> Process:
        worker = families.worker_of(pid)
        process = inspect(machine, pid, families.uses[worker], worker)
        cgroups = cgroups_of(pid)
        if cgroups not in quota_notes:
            quota_notes[cgroups] = _quota_note(pid)
        if worker != pid:
            return process._replace(worker=worker)
        note = quota_notes[cgroups]
        return _with_problem(process, note) if note else process

    return list(reader.read(families.uses, judge).values())


def _quota_note(pid: int) -> str | None:
    """Return a note if a CPU quota has held the process's cgroup back nearly all the time."""
    for periods, throttled in read_throttling(Files(LiveRoot()), str(pid)).values():
        if periods >= 20 and throttled > 0.9 * periods:
            return f"a CPU quota has throttled it in {throttled} of {periods} periods"
    return None


def _with_problem(process: Process, note: str) -> Process:
    return process._replace(notes=(*process.notes, note), problem=True)


def _cores_of(machine: Machine, cpus: CpuSet) -> CpuSet:
    """Return the machine's numbers for the cores that these CPUs are on, if they are online."""
    return CpuSet(machine.core_numbers[cpu] for cpu in cpus & machine.cpus)


def _note_sharing(machine: Machine, processes: list[Process], families: Families) -> list[Process]:
    """Point out workers that have cores in common, unless they are meant to.

    A loader is meant to share its worker's cores, a server those of its workers, and workers on
    shared cores each other's.
    """
    on_shared_cores = {process.pid for process in processes if process.shares_cores}
    pinned = [process for process in processes if process.devices and process.cpus != machine.cpus]
    masks = {process.cpus for process in pinned}
    cores_by_mask = {mask: _cores_of(machine, mask) for mask in masks}
    workers_by_cores: dict[CpuSet, dict[int, None]] = {}  # The inner dict is an ordered set.
    for process in pinned:
        workers = workers_by_cores.setdefault(cores_by_mask[process.cpus], {})
        workers[process.worker or process.pid] = None
    servers_of = cache(families.servers_of)

    @cache
    def groups_touching(cores: CpuSet) -> list[dict[int, None]]:
        return [workers for other, workers in workers_by_cores.items() if other & cores]

    def may_share(worker: int, other: int) -> bool:
        if other == worker or other in servers_of(worker) or worker in servers_of(other):
            return True
        return worker in on_shared_cores and other in on_shared_cores

    def rivals_of(process: Process) -> Iterator[int]:
        worker = process.worker or process.pid
        for workers in groups_touching(cores_by_mask[process.cpus]):
            yield from (other for other in workers if not may_share(worker, other))

    noted = {}
    for process in pinned:
        rivals = dict.fromkeys(islice(rivals_of(process), _MOST_RIVALS + 1))
        names = [str(rival) for rival in rivals]
        if len(names) > _MOST_RIVALS:
            names[-1] = "others"
        if names:
            noted[process.pid] = _with_problem(process, f"shares cores with {listing(names)}")
    return [noted.get(process.pid, process) for process in processes]


def _note_piled_up(machine: Machine, processes: list[Process]) -> list[Process]:
    """Point out a worker whose loaders are all on one of its cores.

    OpenMP does that: it binds the main thread to one core, and forked children inherit that mask.
    """
    on_one_core: dict[int | None, dict[CpuSet, list[Process]]] = {}  # By worker, and then by core.
    for process in processes:
        cores = _cores_of(machine, process.cpus)
        if len(cores) == 1 and not process.is_placed:
            on_one_core.setdefault(process.worker, {}).setdefault(cores, []).append(process)

    def noted(worker: Process) -> Process:
        pile = max(on_one_core.get(worker.pid, {}).values(), key=len, default=[])
        if len(pile) < 2 or len(_cores_of(machine, worker.room)) < 2:
            return worker
        note = (
            f"{len(pile)} of its children may run only on one core (CPUs {pile[0].cpus}); "
            "if OpenMP bound them, unset OMP_PROC_BIND and OMP_PLACES, or leave out --omp"
        )
        return _with_problem(worker, note)

    return [noted(process) for process in processes]
