"""Whether a running process has more threads than some CPUs can hold, as far as /proc shows."""

import time
from collections.abc import Collection
from typing import NamedTuple

from topomap.model.thread_libraries import LIBRARIES, thread_counts
from topomap.processes.survey import Process
from topomap.processes.usage import environment_of
from topomap.sysfs.process import mapped_names, runnable_threads

_SECONDS = 0.3  # for all processes together
_PAUSE = 0.01  # seconds between looks


class Pool(NamedTuple):
    library: str
    threads: int  # at most: /proc does not say which of a process's threads are the pool's
    variable: str | None  # the one that sized the pool


def largest_pool(process: Process) -> Pool | None:
    names, counts = mapped_names(process.pid), thread_counts(environment_of(process.pid))
    threads, pools = len(process.thread_masks), []
    for library in LIBRARIES:
        if library.spins and any(map(library.is_file, names)):
            variable = library.sized_by(counts)
            count = min(counts[variable], threads) if variable else threads
            pools.append(Pool(library.name, count, variable))
    return max(pools, key=lambda pool: pool.threads, default=None)


def busy_threads(pids: Collection[int]) -> dict[int, int]:
    """How many threads of each process run, or wait for a CPU, at once.

    The count is the one reached in a quarter of the looks. An average would hide a pool that rests
    during each step on the GPU, and the peak would count idle threads that woke together.
    """
    looks: dict[int, list[int]] = {pid: [] for pid in pids}
    end = time.monotonic() + _SECONDS
    while looks:
        for pid, counts in looks.items():
            counts.append(runnable_threads(pid))
        if time.monotonic() >= end:
            break
        time.sleep(_PAUSE)
    return {pid: sorted(counts)[len(counts) * 3 // 4] for pid, counts in looks.items()}
