"""This process's CPU affinity, as its threads see it.

The kernel keeps a mask only for each thread. Once topomap has bound one thread by itself, that
thread's mask no longer says what the process may use. So this module remembers the process's mask.
"""

import os
import sys
from collections.abc import Mapping

from topomap.model.cpuset import CpuSet

# For each mask that a single thread was given, the process's mask at the time. The key is a mask
# and not a thread, since the threads that a bound thread starts inherit its mask.
_process_masks: dict[CpuSet, CpuSet] = {}


def current_cpus() -> CpuSet:
    """Return the calling thread's affinity."""
    if sys.platform == "linux":
        return CpuSet(os.sched_getaffinity(0))
    return CpuSet(range(os.cpu_count() or 1))


def process_cpus() -> CpuSet:
    """Return the process's affinity, even on a thread that topomap has bound by itself."""
    mask = current_cpus()
    return _process_masks.get(mask, mask)


def thread_bindings() -> dict[CpuSet, CpuSet]:
    """Return each mask that was given to a single thread, with the process's mask at the time."""
    return dict(_process_masks)


def set_thread_bindings(bindings: Mapping[CpuSet, CpuSet]) -> None:
    """Replace what `thread_bindings` returns."""
    global _process_masks
    _process_masks = dict(bindings)
