"""Keeps the processes that this one starts after a pin, such as data loaders, on its CPUs.

A child normally inherits its parent's mask. This module mends the two cases where it does not.
"""

import _thread
import contextlib
import os
import sys
from functools import cache
from typing import Any

from topomap.environ.openmp import openmp_binds
from topomap.model.cpuset import CpuSet
from topomap.sysfs.own_mask import process_cpus
from topomap.sysfs.process import children_by_parent

_forking = _thread._local()  # Its `mask` is that of the thread as it forks.
_process_mask: CpuSet | None = None  # the mask that topomap last gave the process


@cache
def keep_mask_across_forks() -> None:
    """From now on, give each forked child the mask of the thread that forked it."""
    os.register_at_fork(before=_note_mask, after_in_child=_restore_mask)


def follow_move(before: CpuSet, after: CpuSet) -> None:
    """Have later children start on the CPUs to which the whole process has just been moved."""
    global _process_mask
    _process_mask = after
    server = getattr(sys.modules.get("multiprocessing.forkserver"), "_forkserver", None)
    if server and "ensure_running" not in vars(server):
        server.ensure_running = _ServerKeeper(server, before).ensure_running


def _note_mask() -> None:
    _forking.mask = os.sched_getaffinity(0)


def _restore_mask() -> None:
    """LLVM's OpenMP gives each forked child the mask that it saw at its first call."""
    inherited = getattr(_forking, "mask", None)
    if inherited and os.sched_getaffinity(0) != inherited:
        # If OpenMP had bound the forking thread to one core, the child need not stay on that.
        cpus = _process_mask if _process_mask and openmp_binds(os.environ) else inherited
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, cpus)


class _ServerKeeper:
    """Replaces multiprocessing's fork server if it started under another mask.

    Moving the server would not do. Its children would still inherit its old variables, and thread
    pools that were sized for the old mask.
    """

    def __init__(self, server: Any, started_under: CpuSet) -> None:
        self._server, self._started_under = server, started_under
        self._retired: dict[int, int] = {}  # by process: the pipe that keeps an old server alive

    def ensure_running(self) -> None:
        """multiprocessing calls this before it asks the server for each process."""
        server, cpus = self._server, process_cpus()
        with server._lock:
            self._end_idle_servers()
            if server._forkserver_pid and cpus != self._started_under:
                self._retired[server._forkserver_pid] = server._forkserver_alive_fd
                server._forkserver_pid = server._forkserver_alive_fd = None
            self._started_under = cpus
        type(server).ensure_running(server)

    def _end_idle_servers(self) -> None:
        """An old server must outlive its children, since it reports how each of them ended."""
        if not self._retired or not (children := children_by_parent()):
            return
        for pid in self._retired.keys() - children.keys():
            os.close(self._retired.pop(pid))
            _thread.start_new_thread(_reap, (pid,))


def _reap(pid: int) -> None:
    with contextlib.suppress(ChildProcessError):
        os.waitpid(pid, 0)
