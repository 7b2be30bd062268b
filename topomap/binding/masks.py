"""Reads, sets and restores CPU affinity masks. The kernel keeps one for each thread.

Threads go by the kernel's ids here, as in /proc/PID/task.
"""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator

from topomap.model.cpuset import CpuSet
from topomap.sysfs.own_mask import current_cpus, process_cpus, set_thread_bindings, thread_bindings
from topomap.sysfs.process import has_own_proc

# A thread that has not moved yet can start another, which inherits the old mask. So a process's
# threads are listed again until none is astray, up to this many times.
_MOST_PASSES = 100

_own_masks: dict[int, CpuSet] = {}  # by thread, for the threads that `bind_thread` has bound


def _forget_threads() -> None:
    """Note that no thread of this process has a mask of its own any more."""
    _own_masks.clear()
    set_thread_bindings({})


if hasattr(os, "register_at_fork"):  # The mask of the thread that forks is the child's whole mask.
    os.register_at_fork(after_in_child=_forget_threads)


def thread_masks(pid: int) -> dict[int, CpuSet]:
    """Return the mask of each thread of a process. The result is empty if the process is gone."""
    threads = [pid]
    if has_own_proc():
        with contextlib.suppress(OSError):  # The process is gone.
            threads = sorted(map(int, os.listdir(f"/proc/{pid}/task")))
    elif pid == os.getpid():  # Without /proc, only the threads that Python knows can be listed.
        threads += [thread.native_id for thread in threading.enumerate() if thread.native_id]
    masks = {}
    for thread in threads:
        with contextlib.suppress(ProcessLookupError):
            masks[thread] = CpuSet(os.sched_getaffinity(thread))
    return masks


def bind_process(pid: int, cpus: CpuSet) -> CpuSet:
    """Move every thread of a process to `cpus`.

    Return the mask as read back, since the kernel silently leaves out CPUs that are not allowed.
    """
    moved: set[int] = set()
    actual = CpuSet()
    for _ in range(_MOST_PASSES):
        masks = thread_masks(pid)
        astray = [thread for thread in masks if thread not in moved and masks[thread] != actual]
        if not astray:
            break
        for thread in astray:
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(thread, cpus)
                actual |= CpuSet(os.sched_getaffinity(thread))
        moved.update(astray)
    return actual


def bind_own_process(cpus: CpuSet) -> CpuSet:
    """Move every thread of this process, even one with a mask of its own. Return the new mask."""
    actual = bind_process(os.getpid(), cpus)
    _forget_threads()
    return actual


def bind_thread(cpus: CpuSet) -> CpuSet:
    """Move only the calling thread to `cpus`. Return its mask as read back."""
    process_mask = process_cpus()
    os.sched_setaffinity(0, cpus)
    actual = current_cpus()
    _own_masks[threading.get_native_id()] = actual
    set_thread_bindings(thread_bindings() | {actual: process_mask})
    return actual


@contextlib.contextmanager
def new_threads_on(cpus: CpuSet) -> Iterator[None]:
    """Move the threads that start within the block to `cpus`, and keep the caller where it is.

    This is for calls into OpenMP, which gives masks of its own to the threads that it meets.
    """
    old_threads = thread_masks(os.getpid()).keys()
    callers_mask = current_cpus()
    try:
        yield
    finally:
        new_threads = thread_masks(os.getpid()).keys() - old_threads
        wanted = dict.fromkeys(new_threads, cpus)
        wanted[threading.get_native_id()] = callers_mask
        for thread, mask in wanted.items():
            with contextlib.suppress(OSError):  # The thread may be gone.
                os.sched_setaffinity(thread, mask)


def thread_restorer() -> Callable[[], bool]:
    """Return a function that undoes a later `bind_thread` of the calling thread.

    If the whole process has been bound since, the thread has no mask of its own to undo. The
    function then does nothing, and returns False.
    """
    thread = threading.get_native_id()
    old_mask = current_cpus()
    old_process_mask = process_cpus()
    had_own_mask = thread in _own_masks

    def restore() -> bool:
        ending_mask = _own_masks.pop(thread, None)
        if ending_mask is None:
            return False
        bindings = thread_bindings()
        # If a block of the whole process has ended meanwhile, the thread rejoins the process there.
        process_mask = bindings.get(ending_mask, old_process_mask)
        goes_back = had_own_mask or process_mask == old_process_mask
        with contextlib.suppress(OSError):  # The thread may be gone, or its old CPUs offline.
            os.sched_setaffinity(thread, old_mask if goes_back else process_mask)
        if had_own_mask:
            _own_masks[thread] = old_mask
            bindings[old_mask] = process_mask
        if ending_mask not in _own_masks.values():
            bindings.pop(ending_mask, None)
        set_thread_bindings(bindings)
        return True

    return restore


def masks_restorer() -> Callable[[], None]:
    """Return a function that puts every thread's present mask back.

    A thread that binds itself meanwhile keeps its new mask, unless it is the one that restores.
    """
    old_masks = thread_masks(os.getpid())
    old_process_mask = process_cpus()
    old_own_masks = dict(_own_masks)
    old_bindings = thread_bindings()

    def restore() -> None:
        caller = threading.get_native_id()
        staying = {thread: mask for thread, mask in _own_masks.items() if thread != caller}
        _restore_masks(old_masks | staying, old_process_mask)
        _forget_threads()
        _own_masks.update(old_own_masks | staying)
        set_thread_bindings(old_bindings | dict.fromkeys(staying.values(), old_process_mask))

    return restore


def _restore_masks(wanted: dict[int, CpuSet], default: CpuSet) -> None:
    """Give each thread of this process its mask from `wanted`, and newer threads `default`."""
    moved: set[int] = set()
    for _ in range(_MOST_PASSES):
        astray = [
            thread
            for thread, mask in thread_masks(os.getpid()).items()
            if thread not in moved and mask != wanted.get(thread, default)
        ]
        if not astray:
            break
        for thread in astray:
            with contextlib.suppress(OSError):  # The thread may be gone, or its old CPUs offline.
                os.sched_setaffinity(thread, wanted.get(thread, default))
        moved.update(astray)
