"""Keeps GNU OpenMP from spinning on fewer CPUs than it counted when it loaded.

libgomp's threads spin for milliseconds while they wait for each other, unless it knows that it has
more threads than CPUs. It counts its CPUs only once, so after a late pin an oversized team runs up
to a hundred times slower. topomap therefore parks one sleeping OpenMP thread for each CPU that it
took away. libgomp counts those too, and so behaves as if it had loaded under the new mask.
"""

import contextlib
import ctypes
import os
import resource
import signal

from topomap.model.cpuset import CpuSet
from topomap.sysfs.cgroup import free_tasks
from topomap.sysfs.files import Files
from topomap.sysfs.tree import LiveRoot

_libc = ctypes.CDLL(None)
_ThreadMain = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
# One process parks at most a sixteenth of the threads that may still be started, so that eight
# ranks that park at once leave half to the job.
_SHARE_OF_LIMIT = 16


class Runtime:
    """One loaded copy of libgomp. A process can have several, since wheels bring their own."""

    def __init__(self, file: str, loaded_under: CpuSet) -> None:
        self._file, self._loaded_under = file, loaded_under
        self._team: _ParkedTeam | None = None
        self._inherited = 0  # A forked child's libgomp still counts its parent's parked threads.

    def narrow_to(self, cpus: CpuSet) -> bool:
        """Park as many threads as this mask needs. Returns False if there is no room for them."""
        wanted = max(len(self._loaded_under) - len(cpus) - self._inherited, 0)
        if wanted == (self._team.size if self._team else 0):
            return True
        if self._team:
            self._team.release()
            self._team = None
        if not wanted:
            return True
        if not _has_room(wanted):
            return False
        with contextlib.suppress(OSError):
            self._team = _ParkedTeam(ctypes.CDLL(self._file), wanted, self._loaded_under)
        return self._team is not None

    def after_fork(self) -> None:
        self._inherited += self._team.size if self._team else 0
        self._team = None


def _has_room(threads: int) -> bool:
    """libgomp ends the process if it cannot start a thread, so no limit may be anywhere near."""
    files = Files(LiveRoot())
    memory_limits = (resource.RLIMIT_AS, resource.RLIMIT_DATA)  # Each thread reserves a stack.
    if any(resource.getrlimit(each)[0] != resource.RLIM_INFINITY for each in memory_limits):
        return False
    if files.get("proc/sys/vm/overcommit_memory", int) == 2:  # The kernel does not overcommit.
        return False
    limits = {free_tasks(files), resource.getrlimit(resource.RLIMIT_NPROC)[0]}
    return all(
        limit in (None, resource.RLIM_INFINITY) or threads * _SHARE_OF_LIMIT <= (limit or 0)
        for limit in limits
    )


class _Semaphore:
    """The C library's semaphore, on which threads can wait without running any Python."""

    def __init__(self) -> None:
        self.memory = (ctypes.c_long * 16)()  # room for any system's sem_t
        _libc.sem_init(self.memory, 0, 0)

    def wait(self) -> None:
        while _libc.sem_wait(self.memory):  # A signal has interrupted it.
            pass

    def post(self) -> None:
        _libc.sem_post(self.memory)


# A team's threads use its memory, so it must outlive a pin that an exception has cut short.
_running: "set[_ParkedTeam]" = set()


class _ParkedTeam:
    """An OpenMP team whose threads all sleep. A thread of its own leads it.

    The leader is not a thread of Python's, because gevent would turn that into a coroutine.
    """

    def __init__(self, openmp: ctypes.CDLL, size: int, start_on: CpuSet) -> None:
        self.size, self._openmp, self._start_on = size, openmp, start_on
        self._started, self._ending, self._members = _Semaphore(), _Semaphore(), _Semaphore()
        self._leader, self._main = ctypes.c_void_p(), _ThreadMain(self._lead)
        _running.add(self)
        if error := _libc.pthread_create(ctypes.byref(self._leader), None, self._main, None):
            _running.remove(self)
            raise OSError(error, os.strerror(error))
        self._started.wait()

    def _lead(self, argument: object) -> None:
        try:
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            # The members spin until the last has started, which on a few CPUs would take seconds.
            with contextlib.suppress(OSError):
                os.sched_setaffinity(0, self._start_on)
            self._openmp.omp_set_dynamic(0)
            self._openmp.GOMP_parallel_start(_libc.sem_wait, self._members.memory, self.size + 1)
        finally:
            self._started.post()
        self._ending.wait()
        for _ in range(self.size):
            self._members.post()
        self._openmp.GOMP_parallel_end()

    def release(self) -> None:
        self._ending.post()
        _libc.pthread_join(self._leader, None)  # libgomp ends the members as their leader exits.
        _running.remove(self)
