"""Keeps the processes that this one starts after a pin, such as data loaders, on its CPUs.

A child normally inherits its parent's mask. This module mends the two cases where it does not:
LLVM's OpenMP resets the mask after a fork, and multiprocessing's fork server may predate the pin.
"""

import contextlib
import os
import sys
import threading
from functools import cache
from typing import Any

from topomap.environ.openmp import openmp_binds
from topomap.model.cpuset import CpuSet
from topomap.sysfs.own_mask import process_cpus
from topomap.sysfs.process import children_by_parent

_forking_thread = threading.local()  # `_forking_thread.mask` is a thread's mask at its last fork.
_process_mask: CpuSet | None = None  # the mask that topomap last gave the process


@cache  # Only the first call registers the handlers.
def keep_mask_across_forks() -> None:
    """From now on, give each forked child the mask of the thread that forked it."""
    os.register_at_fork(before=_note_mask, after_in_child=_restore_mask)


def follow_move(before: CpuSet, after: CpuSet) -> None:
    """Have later children start on `after`, the CPUs to which the whole process has just moved."""
    global _process_mask
    _process_mask = after
    server = getattr(sys.modules.get("multiprocessing.forkserver"), "_forkserver", None)
    if not server:
        return
    has_keeper = "ensure_running" in vars(server)
    if not has_keeper:
        server.ensure_running = _ServerKeeper(server, started_under=before).ensure_running


def _note_mask() -> None:
    """Remember the mask of the thread that is about to fork."""
    _forking_thread.mask = os.sched_getaffinity(0)


def _restore_mask() -> None:
    """In a forked child, put back the inherited mask if a library has replaced it.

    LLVM's OpenMP gives each forked child the mask that the library saw at its first call.
    """
    inherited = getattr(_forking_thread, "mask", None)
    if not inherited or os.sched_getaffinity(0) == inherited:
        return
    cpus = inherited
    if _process_mask and openmp_binds(os.environ):
        cpus = _process_mask  # OpenMP bound the forking thread to one core. The child may use all.
    with contextlib.suppress(OSError):
        os.sched_setaffinity(0, cpus)


class _ServerKeeper:
    """Replaces multiprocessing's fork server if that started under another mask.

    Moving the server would not do. Its children would still inherit its old variables, and thread
    pools that were sized for the old mask.
    """

    def __init__(self, server: Any, started_under: CpuSet) -> None:
        self._server = server
        self._started_under = started_under
        self._retired: dict[int, int] = {}  # by an old server's pid: the pipe that keeps it alive

    def ensure_running(self) -> None:
        """Make sure that a server runs under the process's present mask.

        multiprocessing calls this before it asks the server for each new process.
        """
        server = self._server
        cpus = process_cpus()
        with server._lock:
            self._end_idle_servers()
            if server._forkserver_pid and cpus != self._started_under:
                self._retired[server._forkserver_pid] = server._forkserver_alive_fd
                server._forkserver_pid = None  # The call below then starts a new server.
                server._forkserver_alive_fd = None
            self._started_under = cpus
        type(server).ensure_running(server)  # This is multiprocessing's own method.

    def _end_idle_servers(self) -> None:
        """End the retired servers that have no children left.

        A server must outlive its children, since it reports how each of them ended.
        """
        if not self._retired:
            return
        children = children_by_parent()
        if not children:  # /proc lists nothing, so any server may still have children.
            return
        for pid in self._retired.keys() - children.keys():
            os.close(self._retired.pop(pid))
            threading.Thread(target=_reap, args=(pid,), daemon=True).start()


def _reap(pid: int) -> None:
    """Wait for a child to exit, so that it leaves no zombie."""
    with contextlib.suppress(ChildProcessError):
        os.waitpid(pid, 0)
