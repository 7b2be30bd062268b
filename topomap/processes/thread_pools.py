"""Whether a running process has more threads than some CPUs can hold, as far as /proc shows."""

import time
from collections.abc import Collection
from typing import NamedTuple

from topomap.model.thread_libraries import LIBRARIES, thread_counts
from topomap.processes.inspection import Process
from topomap.processes.usage import environment_of
from topomap.sysfs.process import mapped_names, runnable_threads

_SECONDS = 0.3  # How long all the processes together are watched.
_PAUSE = 0.01  # The seconds between looks.


class Pool(NamedTuple):
    library: str
    threads: int  # An upper limit: /proc does not say which of a process's threads are the pool's.
    variable: str | None  # The variable that sized the pool.


class Crowding(NamedTuple):
    """Why a process should not be moved to fewer CPUs, and what the user can do instead."""

    cause: str
    way_out: str


def crowding(process: Process, cpu_count: int, busy: int) -> Crowding | None:
    """Return why `cpu_count` CPUs are too few for a process's threads, or None if they are enough.

    `busy` is the process's count from `busy_threads`. A pool counts even while it rests, since it
    cannot be resized from outside.
    """
    pool = largest_pool(process)
    way_out = "restart it under `topomap run`"
    if pool and pool.threads > cpu_count:
        threads = f"pool of up to {pool.threads} threads ({pool.library})"
        if pool.variable:  # `run` would keep the user's value.
            way_out += f" without {pool.variable}, or with {pool.variable}={cpu_count}"
    elif busy > cpu_count:  # The program may have a pool of its own, or a library linked into it.
        threads = f"{busy} busy threads"
    else:
        return None
    cause = f"its {threads} would share {cpu_count} CPU(s), which can make it many times slower"
    return Crowding(cause, way_out)


def largest_pool(process: Process) -> Pool | None:
    """Return the largest pool of the process's libraries whose threads spin while they wait."""
    file_names = mapped_names(process.pid)
    counts = thread_counts(environment_of(process.pid))
    threads = len(process.thread_masks)
    pools = []
    for library in LIBRARIES:
        if library.spins and any(map(library.is_file, file_names)):
            variable = library.sized_by(counts)
            count = min(counts[variable], threads) if variable else threads
            pools.append(Pool(library.name, count, variable))
    return max(pools, key=lambda pool: pool.threads, default=None)


def busy_threads(pids: Collection[int]) -> dict[int, int]:
    """Return how many threads of each process run, or wait for a CPU, at once.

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
