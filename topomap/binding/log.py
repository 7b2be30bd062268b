"""`TOPOMAP_LOG`: a line for each process that topomap binds, or decides to leave alone."""

import contextlib
import json
import os
import threading
import time

from topomap.binding.memory import policy_in_force
from topomap.environ.launchers import LAUNCHERS, world_rank
from topomap.environ.ownership import Environment
from topomap.model.cpuset import CpuSet
from topomap.model.errors import Notices, printable
from topomap.placement.values import Placement

LOG = "TOPOMAP_LOG"
STDERR = "-"
# These paths count as STDERR. Opening them anew fails if stderr is a socket, and writes over what
# the job prints if it is a file.
_STDERR_PATHS = ("/dev/stderr", "/dev/fd/2", "/proc/self/fd/2")


def log_target() -> str:
    """Return the log's file, or STDERR, or an empty string if there is no log."""
    target = os.environ.get(LOG, "").strip()
    return STDERR if target in _STDERR_PATHS else target


def log(
    placement: Placement,
    notices: Notices,
    *,
    policy: str | None = None,
    is_job: bool = False,
    is_thread: bool = False,
) -> None:
    """Log a placement, if there is a log: in words to stderr, or as a line of JSON to a file.

    notices    gets a warning if the file cannot be written
    policy     the memory policy that topomap has just set; without one, the kernel is asked
    is_job     the placement is a followed job's, whose workers will add lines of their own
    is_thread  the placement is only the calling thread's
    """
    target = log_target()
    if not target:
        return
    policy = policy or policy_in_force()
    thread = threading.get_native_id() if is_thread else None
    if target == STDERR:
        line = _line_in_words(placement, policy, is_job, thread)
        with contextlib.suppress(OSError):  # If stderr fails, there is nowhere left to say so.
            os.write(2, f"{line}\n".encode(errors="replace"))
    else:
        append(_line_of_json(placement, policy, is_job, thread) + "\n", notices)


def _line_in_words(
    placement: Placement, policy: str | None, is_job: bool, thread: int | None
) -> str:
    what = f"{label(placement, is_job)}: {account(placement, policy, placement.applied)}"
    if is_job:
        what += "; each worker is pinned when it selects a GPU"
    who = f"host {_host()}, process {os.getpid()}"
    if thread is not None:
        who += f", thread {thread}"
    rank = _world_rank()
    if rank is not None:
        who += f", world rank {rank}"
    return printable(f"topomap: {what} ({who})")


def _line_of_json(
    placement: Placement, policy: str | None, is_job: bool, thread: int | None
) -> str:
    entry = {
        "time": round(time.time(), 3),
        "host": _host(),
        "pid": os.getpid(),
        "world_rank": _world_rank(),
        **placement.as_json(),
        "memory": policy,
        "omp_num_threads": os.environ.get("OMP_NUM_THREADS"),
        "job": is_job,
        "thread": thread,
    }
    return json.dumps(entry)


def append(text: str, notices: Notices) -> None:
    """Add text to the log's file, if the log is a file. A failure adds a warning to `notices`.

    The text goes out in one write, so that the lines of several ranks do not mix.
    """
    path = log_target()
    if path in ("", STDERR):
        return
    try:
        path = os.path.abspath(os.path.expanduser(path))
        os.environ[LOG] = path  # Workers that change their folder must find the same file.
        # Without O_NONBLOCK, a pipe that nobody reads would hold the job up.
        file = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK, 0o666)
        try:
            os.write(file, text.encode())
        finally:
            os.close(file)
    except OSError as error:
        notices.add("log-unwritable", f"cannot write to {LOG}={path}: {error.strerror}")


def label(placement: Placement, is_job: bool) -> str:
    """Return the words that start a placement's lines. A followed job is not one of its ranks."""
    return "job" if is_job else f"rank {placement.rank}"


def account(placement: Placement, policy: str | None, binds: bool) -> str:
    """Return a placement in words, such as "CPUs 0-7, memory from node 0; REASON".

    The CPUs are left out unless the process is bound to them, which `binds` says.
    """
    memory = f"memory {policy or 'from'} node {CpuSet(placement.memory_nodes)}"
    if binds:
        where = f"CPUs {placement.cpus}, {memory}; "
    elif policy:
        where = f"{memory}; "
    else:
        where = ""
    return f"{where}{placement.reason}"


def signed(message: str) -> str:
    """Return a warning's text, with the host and rank added if a launcher started this process.

    A launcher mixes the warnings of many hosts in one stream.
    """
    launcher = next((launcher for launcher in LAUNCHERS if launcher.started(os.environ)), None)
    if not launcher:
        return message
    rank = _world_rank()
    if rank is None:
        local_rank = os.environ[launcher.rank_variable].strip()[:9]  # It may hold any long text.
        who = f"local rank {local_rank}"
    else:
        who = f"world rank {rank}"
    return printable(f"{message} (host {_host()}, {who})")


def _world_rank() -> int | None:
    """Return this process's rank in the whole job, or None if it has none.

    A worker that `run` started has none, although it inherits the variables of a launcher's rank.
    """
    started_by_run = Environment(os.environ).ours.keys() >= {"LOCAL_RANK", "LOCAL_WORLD_SIZE"}
    return None if started_by_run else world_rank(os.environ)


def _host() -> str:
    """Return this machine's name. Windows has no `os.uname`."""
    return os.uname().nodename if hasattr(os, "uname") else os.environ.get("COMPUTERNAME", "")
