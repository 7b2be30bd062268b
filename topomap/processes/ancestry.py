"""Finds the ancestors of a running process."""

from collections.abc import Iterator

import psutil


def ancestors(pid: int) -> Iterator[int]:
    """Yield a process's parent, then its grandparent, and so on until one of them has ended.

    Unlike `psutil.Process.parents`, this reads no further than the caller needs, and does not
    read the boot time at every step. That keeps the load of `ps --sample` low.
    """
    visited = {pid}  # A process id that is used again during the walk could make a circle.
    try:
        while (pid := psutil.Process(pid).ppid()) and pid not in visited:
            visited.add(pid)
            yield pid
    except (OSError, psutil.Error):
        return
