"""Fits the thread pools of loaded libraries to the mask, whenever topomap changes that.

OpenMP, BLAS and PyTorch size their pools as they load, and their threads spin while they wait for
each other. With more of those than CPUs, a program runs tens of times slower.

There is one rule, for a pin and for the end of a `pinned()` block alike. A pool has the size that
it would have without topomap, unless topomap has left it too little room for that. Then it has the
placement's `threads`. Teams that cannot be resized are kept from spinning, by `parking.py`.
"""

import os
import sys
import threading
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from topomap.binding import children
from topomap.binding.masks import new_threads_on
from topomap.binding.pool_controls import (
    Pool,
    find_pools,
    for_one_thread,
    for_other_threads,
    has_threadpoolctl,
    pool_files,
)
from topomap.decision.request import Binding
from topomap.model.cpuset import CpuSet
from topomap.model.errors import Notices, listing
from topomap.model.thread_libraries import GNU_OPENMP, LLVM_OPENMP, OMP_THREADS, thread_counts
from topomap.placement.values import Placement
from topomap.sysfs.own_mask import current_cpus, thread_bindings
from topomap.sysfs.process import loaded_libraries

if TYPE_CHECKING:
    from topomap.binding.parking import Runtime

_UNLIMITED = sys.maxsize  # the size of a pool that would have taken whatever mask it found


class Room(NamedTuple):
    """What a mask leaves for the pools: its CPUs, and the limits that follow from them."""

    cpus: CpuSet
    threads: int  # the size that a pool is lowered to
    mask_overstates_threads: bool  # Peers or a quota make a thread for each CPU too many.
    counts: Mapping[str, int]  # the thread counts that the user has set, by variable
    widest: int  # the most CPUs that the program has had
    is_ours: bool = True  # topomap gave this mask to the running program, rather than finding it.

    @property
    def is_tight(self) -> bool:
        """Whether pools may be too large for this room, through no choice of the program's."""
        return self.mask_overstates_threads or len(self.cpus) < self.widest

    @property
    def most(self) -> int:
        """The largest pool that may stay as it is."""
        return self.threads if self.mask_overstates_threads else len(self.cpus)

    def stated_size(self, pool: Pool) -> int:
        """Return the size that one of the user's variables gives the pool, or 0 if none does."""
        variable = pool.library.sized_by(self.counts)
        return self.counts[variable] if variable else 0

    def natural_size(self, pool: Pool) -> int:
        """Return the size that the pool should have if its library were loaded now."""
        if stated := self.stated_size(pool):
            return stated
        return self.threads if pool.library.counts_cores else self.most

    def size_for(self, pool: Pool, original: int) -> int:
        """Return a pool's size here, given the size that it would have without topomap."""
        if original == _UNLIMITED:
            return self.natural_size(pool)
        if self.is_tight and original > max(self.most, self.stated_size(pool)):
            return self.threads
        return original


class _Change(NamedTuple):
    """How topomap last left a pool. This stops counting once the program sets another size."""

    size: int
    original: int  # the size that the pool would have without topomap
    pid: int  # A change does not count in a forked child, where a pool that regrows can deadlock.


_process_room: Room | None = None  # None until topomap first binds the whole process
_thread_rooms: dict[CpuSet, Room] = {}  # for threads that are bound by themselves, by their mask
_changes: dict[str, _Change] = {}  # by the pool's file
_thread_changes = threading.local()  # as `_changes`, for the counts that each thread keeps
_sized_under: dict[str, Room] = {}  # by the pool's file: the room in which it took its first size
_gnu_runtimes: "dict[str, Runtime]" = {}  # by file


def _after_fork() -> None:
    """In a forked child, forget the parked threads, and keep inherited pools from growing."""
    for runtime in _gnu_runtimes.values():
        runtime.after_fork()
    for file, room in _sized_under.items():
        _sized_under[file] = room._replace(is_ours=False)


os.register_at_fork(after_in_child=_after_fork)


class Pools:
    """Resizes the pools for one binding. Make it before the mask changes, and call `fit` after.

    `is_block` says that the binding is going to be undone.
    """

    def __init__(self, binding: Binding, is_block: bool) -> None:
        self._binding = binding
        self._before = _present_room(binding.unbound or binding.placement)
        children.keep_mask_across_forks()
        self._files = pool_files(loaded_libraries())
        # Some libraries count their CPUs at their first call, so they are asked before the move.
        # But LLVM's OpenMP also keeps the mask of that call for all its threads. If it is loaded,
        # and the new mask is going to last, they are asked only after the move.
        is_lasting = not is_block and not binding.is_thread
        self._asks_late = is_lasting and any(map(LLVM_OPENMP.is_file, self._files))
        if not self._asks_late:
            with new_threads_on(self._before.cpus):
                for pool in find_pools(self._files):
                    pool.get()

    def fit(self, placement: Placement, notices: Notices) -> None:
        """Fit the pools to the placement that the process, or the calling thread, now has."""
        binding = self._binding
        before = self._before
        room = Room(
            cpus=placement.cpus,
            threads=placement.threads,
            mask_overstates_threads=binding.mask_overstates_threads,
            counts=binding.counts,
            widest=max(before.widest, len(placement.cpus)),
        )
        if binding.is_thread:
            _thread_rooms[room.cpus] = room
            _fit_calling_thread(before, self._files)
        else:
            sized_under = room if self._asks_late else before
            _fit_process(before, room, self._files, notices, sized_under)

    def restore(self) -> None:
        """Fit the pools to the earlier mask, which has just been put back."""
        files = pool_files(loaded_libraries())
        if self._binding.is_thread:
            _fit_calling_thread(self._before, files)
        else:
            ending = _process_room or self._before
            _fit_process(ending, self._before, files, Notices(), sized_under=ending)


def _present_room(present: Placement) -> Room:
    """Return the room that the process has now, given a placement that describes its mask."""
    if _process_room and _process_room.is_ours and _process_room.cpus == present.cpus:
        return _process_room
    return Room(
        cpus=present.cpus,
        threads=present.threads,
        mask_overstates_threads=False,
        counts=thread_counts(os.environ),
        widest=len(present.cpus),
        is_ours=False,
    )


def _fit_process(
    before: Room, room: Room, files: Sequence[str], notices: Notices, sized_under: Room
) -> None:
    """Fit every pool to `room`, to which the whole process has just moved from `before`.

    `sized_under` is the room in which the pools that are new to topomap took their size.
    """
    global _process_room
    _process_room = room
    children.follow_move(before.cpus, room.cpus)
    llvm_files = list(filter(LLVM_OPENMP.is_file, files))
    with new_threads_on(room.cpus):
        pools = find_pools(files)
        for pool in pools:
            _sized_under.setdefault(pool.file, sized_under)
        _resize(pools, room)
        for file in llvm_files:
            _start_team(file)
        gnu_files = filter(GNU_OPENMP.is_file, files)
        spinning = [file for file in gnu_files if not _park(file, before.cpus, room.cpus)]
    _fit_other_threads(for_other_threads(pools, files), room, has_llvm=bool(llvm_files))
    if spinning:
        _warn(
            notices,
            spinning,
            room,
            "a limit on threads or memory kept topomap from making its idle threads sleep",
        )
    elif room.is_tight and files and not has_threadpoolctl() and OMP_THREADS not in room.counts:
        _warn(notices, files, room, "threadpoolctl 3.7 or later is not installed")


def _fit_other_threads(pools: Sequence[Pool], room: Room, has_llvm: bool) -> None:
    """Have each of the other threads fit its own counts in these pools, as it next runs."""
    if not pools:
        return
    from topomap.binding import other_threads  # It imports ctypes.

    other_threads.on_main_thread(partial(_resize, pools, room))
    if not has_llvm:  # LLVM's OpenMP would give its own mask to each thread that calls it.
        other_threads.on_remaining_threads(partial(_resize, pools, room))


def _fit_calling_thread(process_room: Room, files: Sequence[str]) -> None:
    """Fit the counts that the calling thread can change without changing another thread's."""
    _resize(for_one_thread(find_pools(files), files), process_room)


def _resize(pools: Sequence[Pool], process_room: Room) -> None:
    """Give these pools the sizes that the module's rule asks for, and note each change.

    A count that is kept for each thread goes by the calling thread's own room, if it has one.
    """
    mask = current_cpus()
    thread_room = process_room
    if mask in thread_bindings():
        thread_room = _thread_rooms.get(mask, process_room)
    # All sizes are read first, since setting PyTorch's count sets OpenMP's too.
    sizes = [pool.get() for pool in pools]
    for pool, size in zip(pools, sizes, strict=True):
        room = thread_room if pool.per_thread else process_room
        changes: dict[str, _Change] = vars(_thread_changes) if pool.per_thread else _changes
        original = _original_size(pool, size, changes.get(pool.file))
        wanted = room.size_for(pool, original)
        if wanted != size:
            pool.set(wanted)
        changes[pool.file] = _Change(size=pool.get(), original=original, pid=os.getpid())


def _original_size(pool: Pool, size: int, last: _Change | None) -> int:
    """Return the size that a pool would have without topomap, given its present size."""
    if last:
        is_as_left = last.size == size and last.pid == os.getpid()
        return last.original if is_as_left else size
    # A library that loaded during a pin may have taken its size from topomap's mask.
    room = _sized_under.get(pool.file)
    if room and room.is_ours and not room.stated_size(pool):
        return _UNLIMITED if size in (room.threads, len(room.cpus)) else size
    return size


def _start_team(file: str) -> None:
    """Start the calling thread's team in LLVM's OpenMP, so that its threads can be moved now.

    A thread that started later would take the mask that the library saw at its first call.
    """
    import ctypes  # It is slow to import, and only a program with LLVM's OpenMP needs it here.

    harmless_task = ctypes.CDLL(None).getpid
    ctypes.CDLL(file).GOMP_parallel(harmless_task, None, 0, 0)


def _park(file: str, before: CpuSet, after: CpuSet) -> bool:
    """Keep a copy of GNU OpenMP from spinning on the CPUs `after`. Return whether that worked."""
    from topomap.binding.parking import Runtime  # It imports ctypes.

    if file not in _gnu_runtimes:
        _gnu_runtimes[file] = Runtime(file, loaded_under=before)
    return _gnu_runtimes[file].narrow_to(after)


def _warn(notices: Notices, files: Sequence[str], room: Room, cause: str) -> None:
    """Add the warning that the pools of these libraries could not be fitted to the room."""
    names = listing([os.path.basename(file) for file in files], 2)
    notices.add(
        "pool-oversized",
        f"{names} may run more threads than the {len(room.cpus)} CPU(s) that are left, which can "
        f"be very slow: {cause}; pin before the library loads, as `topomap run` does",
    )
