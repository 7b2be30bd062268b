"""Fits the thread pools of loaded libraries to the mask, whenever topomap changes that.

OpenMP, BLAS and PyTorch size their pools as they load, and their threads spin while they wait for
each other. With more of those than CPUs, a program runs tens of times slower.

There is one rule, for a pin and for the end of a `pinned()` block alike. A pool has the size that
it would have without topomap if the present mask has room for that, and otherwise the placement's
`threads`. Teams that cannot be resized are kept from spinning, by `parking.py`.
"""

import _thread
import os
import sys
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from topomap.binding import children
from topomap.binding.affinity import new_threads_on
from topomap.binding.pool_controls import (
    Pool,
    find_pools,
    for_one_thread,
    for_other_threads,
    has_threadpoolctl,
    pool_files,
)
from topomap.decision.request import Binding
from topomap.discovery.source import THREAD_MASKS, current_cpus
from topomap.model.cpuset import CpuSet
from topomap.model.errors import Notices, listing
from topomap.model.thread_libraries import GNU_OPENMP, LLVM_OPENMP, OMP_THREADS, thread_counts
from topomap.placement.values import Placement
from topomap.sysfs.process import loaded_libraries

if TYPE_CHECKING:
    from topomap.binding.parking import Runtime

_UNLIMITED = sys.maxsize  # the size of a pool that would have taken whatever mask it found


class Room(NamedTuple):
    """What a mask leaves for the pools."""

    cpus: CpuSet
    threads: int  # the size that a pool is lowered to
    misleads: bool  # Peers or a quota make a thread for each CPU too many.
    counts: Mapping[str, int]  # the variables whose counts stay as they are
    is_ours: bool = True  # topomap gave this mask to the running program

    @property
    def most(self) -> int:
        """The largest pool that may stay as it is."""
        return self.threads if self.misleads else len(self.cpus)

    def stated_size(self, pool: Pool) -> int:
        """The size that a variable gives the pool, or else 0."""
        variable = pool.library.sized_by(self.counts)
        return self.counts[variable] if variable else 0

    def natural_size(self, pool: Pool) -> int:
        """The size that the pool should have if its library were loaded now."""
        return self.stated_size(pool) or (self.threads if pool.library.counts_cores else self.most)


class _Change(NamedTuple):
    """What topomap did to a pool. It stops counting once the program sets another size."""

    size: int
    original: int  # the size that the pool would have without topomap
    original_cpus: int  # how many CPUs it had at that size
    pid: int  # In a forked child, a pool that grows again can deadlock.


class _Process:
    """All that this module remembers."""

    room: Room | None = None  # None until topomap first binds the whole process
    known_files: frozenset[str] = frozenset()  # the pools that were loaded when `room` was set


_thread_rooms: dict[CpuSet, Room] = {}  # for threads that are bound by themselves, by their mask
_changes: dict[str, _Change] = {}  # by the pool's file
_thread_changes = _thread._local()  # the same, for the counts that each thread keeps
_gnu_runtimes: "dict[str, Runtime]" = {}


def _after_fork() -> None:
    for runtime in _gnu_runtimes.values():
        runtime.after_fork()


os.register_at_fork(after_in_child=_after_fork)


class Pools:
    """The pools, for one binding. Make this before the mask changes, and call `fit` after.

    `is_block` says that the binding is going to be undone.
    """

    def __init__(self, binding: Binding, is_block: bool) -> None:
        self._binding = binding
        now = binding.unbound or binding.placement
        self._before = Room(now.cpus, now.threads, False, thread_counts(os.environ), is_ours=False)
        if _Process.room and _Process.room.is_ours and _Process.room.cpus == now.cpus:
            self._before = _Process.room
        self._files = pool_files(loaded_libraries())
        # Some libraries count their CPUs at their first call, so they are asked before the move.
        # LLVM's OpenMP also keeps that mask for all its threads, so it should see a lasting one.
        is_lasting = not is_block and not binding.is_thread
        self._asks_late = is_lasting and any(map(LLVM_OPENMP.is_file, self._files))
        if not self._asks_late:
            with new_threads_on(now.cpus):
                for pool in find_pools(self._files):
                    pool.get()

    def fit(self, placement: Placement, notices: Notices) -> None:
        """Fit the pools to the placement that the process, or the calling thread, now has."""
        binding = self._binding
        room = Room(placement.cpus, placement.threads, binding.misleads, binding.counts)
        if binding.is_thread:
            _thread_rooms[room.cpus] = room
            _fit_calling_thread(self._before, self._files)
            return
        _fit_process(self._before, room, self._files, notices)
        if self._asks_late:  # Pools that took their size from this mask may grow with a wider one.
            _Process.known_files = frozenset()

    def restore(self) -> None:
        """Fit the pools to the earlier mask, which has just been put back."""
        files = pool_files(loaded_libraries())
        if self._binding.is_thread:
            _fit_calling_thread(self._before, files)
        else:
            _fit_process(_Process.room or self._before, self._before, files, Notices())


def _fit_process(before: Room, room: Room, files: Sequence[str], notices: Notices) -> None:
    _Process.room = room
    children.follow_move(before.cpus, room.cpus)
    must_lower = room.misleads or not before.cpus <= room.cpus
    with new_threads_on(room.cpus):
        pools = find_pools(files)
        if before.is_ours:
            _note_loaded_under(before, pools)
        _Process.known_files = frozenset(pool.file for pool in pools)
        _resize(pools, before, must_lower)
        for file in filter(LLVM_OPENMP.is_file, files):
            _start_team(file)
        gnu_files = filter(GNU_OPENMP.is_file, files)
        spinning = [file for file in gnu_files if not _park(file, before.cpus, room.cpus)]
    if others := for_other_threads(pools, files):
        from topomap.binding.other_threads import on_other_threads

        on_other_threads(partial(_fit_other_thread, others, before, must_lower))
    if spinning:
        _warn(notices, spinning, room, "a limit on threads or memory keeps topomap from calming it")
    elif must_lower and files and not has_threadpoolctl() and OMP_THREADS not in room.counts:
        _warn(notices, files, room, "threadpoolctl 3.7 or later is not installed")


def _fit_calling_thread(before: Room, files: Sequence[str]) -> None:
    room = _room_here() or before
    must_lower = room.misleads or not before.cpus <= room.cpus
    _resize(for_one_thread(find_pools(files), files), before, must_lower)


def _fit_other_thread(pools: Sequence[Pool], before: Room, must_lower: bool) -> None:
    with new_threads_on(current_cpus()):
        _resize(pools, before, must_lower)


def _room_here() -> Room | None:
    """The calling thread's own room if it is bound by itself, or else the process's."""
    mask = current_cpus()
    return _thread_rooms.get(mask) if mask in THREAD_MASKS else _Process.room


def _changes_of(pool: Pool) -> dict[str, _Change]:
    return vars(_thread_changes) if pool.per_thread else _changes


def _our_change(pool: Pool, size: int) -> _Change | None:
    change = _changes_of(pool).get(pool.file)
    return change if change and (change.size, change.pid) == (size, os.getpid()) else None


def _note_loaded_under(room: Room, pools: Sequence[Pool]) -> None:
    """Note the pools that are only as small as they are because they loaded during a pin."""
    for pool in pools:
        size = pool.get()
        is_new = pool.file not in _Process.known_files and not _our_change(pool, size)
        if is_new and not room.stated_size(pool) and size in (room.threads, len(room.cpus)):
            _changes_of(pool)[pool.file] = _Change(size, _UNLIMITED, 0, os.getpid())


def _resize(pools: Sequence[Pool], before: Room, must_lower: bool) -> None:
    """Apply the module's rule. Unless `must_lower`, only earlier changes are kept up to date."""
    process_room = _Process.room or before
    thread_room = _room_here() or before
    # All sizes are read first, since setting PyTorch's count sets OpenMP's too.
    for pool, size in [(pool, pool.get()) for pool in pools]:
        room = thread_room if pool.per_thread else process_room
        change = _our_change(pool, size)
        if not change and must_lower and size > max(room.most, room.stated_size(pool)):
            change = _Change(size, size, len(before.cpus), os.getpid())
        if change:
            wanted = _wanted_size(pool, change, room)
            if wanted != size:
                pool.set(wanted)
            _changes_of(pool)[pool.file] = change._replace(size=pool.get())


def _wanted_size(pool: Pool, change: _Change, room: Room) -> int:
    if change.original == _UNLIMITED:
        return room.natural_size(pool)
    has_its_cpus_back = len(room.cpus) >= change.original_cpus and not room.misleads
    return change.original if change.original <= room.most or has_its_cpus_back else room.threads


def _start_team(file: str) -> None:
    """Start the calling thread's team in LLVM's OpenMP, so that its threads can be moved now.

    A thread that started later would take the mask that the library saw at its first call.
    """
    import ctypes

    ctypes.CDLL(file).GOMP_parallel(ctypes.CDLL(None).getpid, None, 0, 0)


def _park(file: str, before: CpuSet, after: CpuSet) -> bool:
    from topomap.binding.parking import Runtime

    if file not in _gnu_runtimes:
        _gnu_runtimes[file] = Runtime(file, loaded_under=before)
    return _gnu_runtimes[file].narrow_to(after)


def _warn(notices: Notices, files: Sequence[str], room: Room, cause: str) -> None:
    names = listing([os.path.basename(file) for file in files], 2)
    notices.add(
        "pool-oversized",
        f"{names} may run more threads than the {len(room.cpus)} CPU(s) that are left, which can "
        f"be very slow: {cause}; pin before the library loads, as `topomap run` does",
    )
