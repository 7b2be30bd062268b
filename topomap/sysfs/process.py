"""/proc/PID: what a running process started with, and who started it."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from topomap.model.thread_libraries import OPENMP_RUNTIMES, library_of

STATE_FILE = "topomap"  # the name of the memfd in which a pinned process keeps its state
_LONGEST_STATE = 1 << 20
_PF_FORKNOEXEC = 0x40
# A supervisor's guard process takes this name, followed by the id of the first worker. Any user can
# read that, and so learn which command a claim is for.
GUARD_NAME = "guard:"


def initial_environment(pid: int | str) -> dict[str, str] | None:
    """Return the variables that a process started with, or None if they cannot be read."""
    try:
        with open(f"/proc/{pid}/environ", "rb") as file:
            entries = [os.fsdecode(entry).partition("=") for entry in file.read().split(b"\0")]
    except OSError:
        return None
    return {name: value for name, _, value in entries}


def open_files(pid: int | str) -> set[str]:
    """Return the paths that a process has open, including the devices that psutil leaves out.

    Raises OSError if the process cannot be read.
    """
    return set(_descriptors(pid).values())


def _descriptors(pid: int | str) -> dict[int, str]:
    """Return the path behind each of a process's file descriptors."""
    paths = {}
    for descriptor in os.listdir(f"/proc/{pid}/fd"):
        with contextlib.suppress(FileNotFoundError):
            paths[int(descriptor)] = os.readlink(f"/proc/{pid}/fd/{descriptor}")
    return paths


def state_file_descriptors(pid: int | str) -> list[int]:
    """Return the descriptors of a process's state files. Raises OSError if it cannot be read."""
    wanted = f"/memfd:{STATE_FILE} (deleted)"
    return [descriptor for descriptor, path in _descriptors(pid).items() if path == wanted]


def state_files_of(pid: int) -> list[str]:
    """Return the texts of a process's state files, newest first.

    A program may have put anything in them.
    """
    found = []
    with contextlib.suppress(OSError):
        for number in state_file_descriptors(pid)[:8]:
            # The number may have become a pipe's or a terminal's since it was listed.
            file = os.open(f"/proc/{pid}/fd/{number}", os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
            try:
                found.append((os.fstat(file).st_mtime_ns, os.pread(file, _LONGEST_STATE, 0)))
            finally:
                os.close(file)
    return [os.fsdecode(content) for _, content in sorted(found, reverse=True)]


class Stat(NamedTuple):
    """The fields of /proc/PID/stat that topomap uses."""

    name: str  # as `ps -e` shows it; the process may have chosen any text
    state: str  # "R" while it runs or waits for a CPU
    parent: int
    flags: int


def read_stat(folder: str) -> Stat | None:
    """Read the stat file of a process's or a thread's folder. Returns None if that has ended."""
    try:
        with open(f"{folder}/stat", errors="replace") as file:
            head, _, tail = file.read().rpartition(")")  # The name may hold parentheses too.
        fields = tail.split()
        return Stat(
            name=head.partition("(")[2],
            state=fields[0],
            parent=int(fields[1]),
            flags=int(fields[6]),
        )
    except (OSError, IndexError):
        return None


def parent_of(pid: int) -> int | None:
    stat = read_stat(f"/proc/{pid}")
    return stat.parent if stat else None


def name_of(pid: int) -> str | None:
    stat = read_stat(f"/proc/{pid}")
    return stat.name if stat else None


def ancestors(pid: int) -> Iterator[int]:
    """Yield a process's parent, then that one's parent, and so on as far as /proc shows."""
    visited = {pid}  # A number that is used again during the walk could make a circle.
    while (parent := parent_of(pid)) and parent not in visited:
        visited.add(parent)
        yield parent
        pid = parent


def runnable_threads(pid: int) -> int:
    """Return how many of a process's threads run, or wait for a CPU, at this moment."""
    try:
        threads = os.listdir(f"/proc/{pid}/task")
    except OSError:  # The process has ended.
        return 0
    stats = (read_stat(f"/proc/{pid}/task/{thread}") for thread in threads)
    return sum(stat.state == "R" for stat in stats if stat)


def mapped_names(pid: int) -> set[str]:
    """Return the names, without folders, of the libraries and other files that a process maps."""
    try:
        with open(f"/proc/{pid}/maps", errors="replace") as file:
            return {line.rpartition("/")[2].strip() for line in file if "/" in line}
    except OSError:
        return set()


def is_forked() -> bool:
    """Return whether this process was forked, with no exec since. True if /proc does not say."""
    stat = read_stat("/proc/self")
    return stat is None or bool(stat.flags & _PF_FORKNOEXEC)


def cgroups_of(pid: int) -> str | None:
    """Return a text that is the same for all processes in the same cgroups, if it can be read."""
    try:
        with open(f"/proc/{pid}/cgroup", errors="replace") as file:
            return file.read()
    except OSError:
        return None


def has_own_proc() -> bool:
    """Return whether /proc is mounted, and numbers processes as this process's namespace does."""
    try:
        return os.readlink("/proc/self") == str(os.getpid())
    except OSError:
        return False


def children_by_parent() -> dict[int | None, list[int]]:
    """Return the children of every process. The dict is empty unless `has_own_proc`."""
    if not has_own_proc():
        return {}
    children: dict[int | None, list[int]] = {}
    for name in os.listdir("/proc"):
        if name.isdecimal():
            children.setdefault(parent_of(int(name)), []).append(int(name))
    return children


def descendants(pids: Iterable[int]) -> list[int]:
    """Return all the descendants of `pids`, with parents before children, and without `pids`."""
    children = children_by_parent()
    family = list(dict.fromkeys(pids))
    given_count = len(family)
    visited = set(family)
    for pid in family:  # The list grows as children are found.
        new = [child for child in children.get(pid, ()) if child not in visited]
        family += new
        visited.update(new)
    return family[given_count:]


def has_hosts_pids() -> bool:
    """Return whether this process is in the kernel's first PID namespace, whose number is fixed."""
    try:
        return os.readlink("/proc/self/ns/pid") == "pid:[4026531836]"
    except OSError:  # a kernel without namespaces
        return True


def loaded_libraries() -> list[str]:
    """Return the paths of the shared libraries that this process has loaded."""
    try:
        with open("/proc/self/maps", errors="replace") as maps:
            return sorted(set(re.findall(r" (/.*\.so[^/\n]*)$", maps.read(), re.MULTILINE)))
    except OSError:
        return []


def openmp_libraries() -> list[str]:
    """Return the paths of the OpenMP runtimes that this process has loaded."""
    return [file for file in loaded_libraries() if library_of(file) in OPENMP_RUNTIMES]
