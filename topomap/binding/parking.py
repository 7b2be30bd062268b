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
_NEVER_OVERCOMMIT = 2  # a value of vm.overcommit_memory


class Runtime:
    """One loaded copy of libgomp. A process can have several, since wheels bring their own."""

    def __init__(self, file: str, loaded_under: CpuSet) -> None:
        self._file = file
        self._loaded_under = loaded_under  # the CPUs that libgomp counted
        self._team: _ParkedTeam | None = None
        self._inherited = 0  # A forked child's libgomp still counts its parent's parked threads.

    @property
    def _parked(self) -> int:
        """The number of threads that this process has parked."""
        return self._team.size if self._team else 0

    def narrow_to(self, cpus: CpuSet) -> bool:
        """Park a thread for each CPU that this mask has lost. Return False if there is no room."""
        wanted = max(len(self._loaded_under) - len(cpus) - self._inherited, 0)
        if wanted == self._parked:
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
        """In a forked child, forget the team, whose threads exist only in the parent."""
        self._inherited += self._parked
        self._team = None


def _has_room(threads: int) -> bool:
    """Return whether this many threads can be started without coming near any limit.

    The margin is wide, since libgomp ends the process if it cannot start a thread.
    """
    # Each thread reserves a stack, which counts wherever reserved memory is limited.
    if any(_soft_limit(kind) is not None for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)):
        return False
    files = Files(LiveRoot())
    if files.get("proc/sys/vm/overcommit_memory", int) == _NEVER_OVERCOMMIT:
        return False
    limits = (free_tasks(files), _soft_limit(resource.RLIMIT_NPROC))
    return all(threads * _SHARE_OF_LIMIT <= limit for limit in limits if limit is not None)


def _soft_limit(kind: int) -> int | None:
    """Return this process's limit on a resource, or None if it has none."""
    soft, _ = resource.getrlimit(kind)
    return None if soft == resource.RLIM_INFINITY else soft


class _Semaphore:
    """The C library's semaphore, on which threads can wait without running any Python."""

    def __init__(self) -> None:
        self.memory = (ctypes.c_long * 16)()  # room for any system's sem_t
        _libc.sem_init(self.memory, 0, 0)

    def wait(self) -> None:
        while _libc.sem_wait(self.memory):  # The wait fails if a signal interrupts it.
            pass

    def post(self) -> None:
        _libc.sem_post(self.memory)


# A team's threads use the team's memory. This set keeps each running team from being freed, even
# if an exception cuts its pin short.
_running: "set[_ParkedTeam]" = set()


class _ParkedTeam:
    """An OpenMP team whose threads all sleep. A thread of its own leads it.

    The leader is not a thread of Python's, because gevent would turn that into a coroutine.
    """

    def __init__(self, openmp: ctypes.CDLL, size: int, start_on: CpuSet) -> None:
        self.size = size  # the sleeping members, without the leader
        self._openmp = openmp
        self._start_on = start_on
        self._started = _Semaphore()  # The leader posts this once it has started the team.
        self._ending = _Semaphore()  # The leader sleeps on this until `release`.
        self._members = _Semaphore()  # The members sleep on this until the leader wakes them.
        self._leader = ctypes.c_void_p()  # a pthread_t
        self._main = _ThreadMain(self._lead)
        _running.add(self)
        if error := _libc.pthread_create(ctypes.byref(self._leader), None, self._main, None):
            _running.remove(self)
            raise OSError(error, os.strerror(error))
        self._started.wait()

    def _lead(self, argument: object) -> None:
        """Start the team, sleep until `release`, and end the team. This is the leader's life."""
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
        """Wake the team, and wait until its leader has exited."""
        self._ending.post()
        _libc.pthread_join(self._leader, None)  # libgomp ends the members as their leader exits.
        _running.remove(self)
