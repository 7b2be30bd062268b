"""CPU affinity, which the kernel keeps for each thread."""

import _thread
import contextlib
import os
from collections.abc import Callable, Iterator

from topomap.model.cpuset import CpuSet
from topomap.sysfs.own_mask import current_cpus, process_cpus, set_thread_bindings, thread_bindings
from topomap.sysfs.process import has_own_proc

_bound: dict[int, CpuSet] = {}  # the threads that were given masks of their own


def _forget_threads() -> None:
    _bound.clear()
    set_thread_bindings({})


if hasattr(os, "register_at_fork"):  # The mask of the thread that forks is the child's whole mask.
    os.register_at_fork(after_in_child=_forget_threads)


def thread_masks(pid: int) -> dict[int, CpuSet]:
    """The affinity of each thread of a process."""
    threads = [pid]
    if has_own_proc():
        with contextlib.suppress(OSError):  # it is gone
            threads = sorted(map(int, os.listdir(f"/proc/{pid}/task")))
    elif pid == os.getpid():  # only Python's own can be named
        import threading

        threads += (thread.native_id for thread in threading.enumerate() if thread.native_id)
    masks = {}
    for thread in threads:
        with contextlib.suppress(ProcessLookupError):
            masks[thread] = CpuSet(os.sched_getaffinity(thread))
    return masks


def bind_process(pid: int, cpus: CpuSet) -> CpuSet:
    """Move every thread. Returns the mask as read back, since the kernel narrows it silently."""
    done: set[int] = set()
    actual = CpuSet()
    # A thread that has not moved yet can start another, so look again until none is astray.
    for _ in range(100):
        masks = thread_masks(pid)
        astray = [t for t, mask in masks.items() if t not in done and mask != actual]
        if not astray:
            break
        for thread in astray:
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(thread, cpus)
                actual |= CpuSet(os.sched_getaffinity(thread))
        done.update(astray)
    return actual


def bind_own_process(cpus: CpuSet) -> CpuSet:
    actual = bind_process(os.getpid(), cpus)
    _forget_threads()
    return actual


def bind_thread(cpus: CpuSet) -> CpuSet:
    """Move the calling thread. Returns the mask as read back."""
    around = process_cpus()
    os.sched_setaffinity(0, cpus)
    _bound[_thread.get_native_id()] = actual = current_cpus()
    set_thread_bindings(thread_bindings() | {actual: around})
    return actual


@contextlib.contextmanager
def new_threads_on(cpus: CpuSet) -> Iterator[None]:
    """Move the threads that start within the block to `cpus`, and keep the caller where it is.

    This is for calls into OpenMP, which gives masks of its own to the threads that it meets.
    """
    known, own = thread_masks(os.getpid()), current_cpus()
    try:
        yield
    finally:
        wanted = dict.fromkeys(thread_masks(os.getpid()).keys() - known, cpus)
        for thread, mask in (wanted | {_thread.get_native_id(): own}).items():
            with contextlib.suppress(OSError):  # The thread may be gone.
                os.sched_setaffinity(thread, mask)


def thread_restorer() -> Callable[[], bool]:
    """A function that puts the calling thread's mask back, if it still has one of its own."""
    thread, before, around = _thread.get_native_id(), current_cpus(), process_cpus()
    was_bound = thread in _bound

    def restore() -> bool:
        if (own := _bound.pop(thread, None)) is None:
            return False
        bindings = thread_bindings()
        now = bindings.get(own, around)  # The process's block may have ended meanwhile.
        with contextlib.suppress(OSError):  # The thread may be gone, or its old CPUs offline.
            os.sched_setaffinity(thread, before if was_bound or now == around else now)
        if was_bound:
            _bound[thread], bindings[before] = before, now
        if own not in _bound.values():
            bindings.pop(own, None)
        set_thread_bindings(bindings)
        return True

    return restore


def masks_restorer() -> Callable[[], None]:
    """A function that puts every thread's present mask back, unless it binds itself meanwhile."""
    before, default = thread_masks(os.getpid()), process_cpus()
    bound, given = dict(_bound), thread_bindings()

    def restore() -> None:
        me = _thread.get_native_id()
        since = {thread: mask for thread, mask in _bound.items() if thread != me}
        _restore_masks(before | since, default)
        _forget_threads()
        _bound.update(bound | since)
        set_thread_bindings(given | dict.fromkeys(since.values(), default))

    return restore


def _restore_masks(before: dict[int, CpuSet], default: CpuSet) -> None:
    """Give each thread of this process its mask from `before`, and newer threads `default`."""
    done: set[int] = set()
    for _ in range(100):  # as above
        masks = thread_masks(os.getpid()).items()
        astray = [t for t, mask in masks if t not in done and mask != before.get(t, default)]
        if not astray:
            break
        for thread in astray:
            with contextlib.suppress(OSError):  # it may be gone, or its old CPUs offline
                os.sched_setaffinity(thread, before.get(thread, default))
        done.update(astray)
