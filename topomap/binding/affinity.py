"""CPU affinity, which the kernel keeps for each thread."""

import _thread
import contextlib
import os
from collections.abc import Callable

from topomap.discovery.source import THREAD_MASKS, current_cpus, process_cpus
from topomap.model.cpuset import CpuSet
from topomap.sysfs.process import has_own_proc

if hasattr(os, "register_at_fork"):  # The mask of the thread that forks is the child's whole mask.
    os.register_at_fork(after_in_child=THREAD_MASKS.clear)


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
    THREAD_MASKS.clear()
    return actual


def bind_thread(cpus: CpuSet) -> CpuSet:
    """Move the calling thread. Returns the mask as read back."""
    around = process_cpus()
    os.sched_setaffinity(0, cpus)
    THREAD_MASKS[actual := current_cpus()] = around
    return actual


def thread_restorer() -> Callable[[], bool]:
    """A function that puts the calling thread's mask back, if it still has one of its own."""
    thread, before = _thread.get_native_id(), current_cpus()

    def restore() -> bool:
        with contextlib.suppress(OSError):  # It may be gone, or its old CPUs offline.
            if CpuSet(os.sched_getaffinity(thread)) not in THREAD_MASKS:
                return False
            os.sched_setaffinity(thread, before)
        return True

    return restore


def masks_restorer() -> Callable[[], None]:
    """A function that puts every thread's present mask back."""
    before, default, given = thread_masks(os.getpid()), process_cpus(), dict(THREAD_MASKS)

    def restore() -> None:
        _restore_masks(before, default)
        THREAD_MASKS.clear()
        THREAD_MASKS.update(given)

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
