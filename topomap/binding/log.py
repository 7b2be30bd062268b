"""`TOPOMAP_LOG`: a line for each process that topomap binds, or decides to leave alone."""

import _thread
import contextlib
import json
import os
import time

from topomap.binding.memory import policy_in_force
from topomap.environ.launchers import LAUNCHERS, world_rank
from topomap.environ.ownership import Environment
from topomap.model.cpuset import CpuSet
from topomap.model.errors import Notices, printable
from topomap.placement.values import Placement

LOG, STDERR = "TOPOMAP_LOG", "-"
# Opening these anew fails for a socket, and for a file it writes over what the job prints.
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
    """`is_job`: it is a followed job as a whole, whose workers will add lines of their own."""
    if not (target := log_target()):
        return
    rank, policy = _world_rank(), policy or policy_in_force()
    thread = _thread.get_native_id() if is_thread else None
    if target == STDERR:
        who = f"{_host()}, process {os.getpid()}" + f", thread {thread}" * is_thread
        who += f", world rank {rank}" * (rank is not None)
        what = account(placement, policy, placement.applied)
        what += "; a followed job, whose workers have yet to select GPUs" * is_job
        line = printable(f"topomap: {what} ({who})")
        with contextlib.suppress(OSError):  # There is nowhere left to say so.
            os.write(2, f"{line}\n".encode(errors="replace"))
        return
    entry = {"time": round(time.time(), 3), "host": _host(), "pid": os.getpid(), "world_rank": rank}
    extra = {"memory": policy, "omp_num_threads": os.environ.get("OMP_NUM_THREADS"), "job": is_job}
    append(json.dumps({**entry, **placement.as_json(), **extra, "thread": thread}) + "\n", notices)


def append(text: str, notices: Notices) -> None:
    """To the log's file, if there is one. It takes one write, so that ranks' lines do not mix."""
    if (path := log_target()) in ("", STDERR):
        return
    try:
        # Workers that change their folder must find the same file.
        path = os.environ[LOG] = os.path.abspath(os.path.expanduser(path))
        # A pipe that nobody reads must not hold the job up.
        file = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK, 0o666)
        try:
            os.write(file, text.encode())
        finally:
            os.close(file)
    except OSError as error:
        notices.add("log-unwritable", f"cannot write to {LOG}={path}: {error.strerror}")


def account(placement: Placement, policy: str | None, binds: bool) -> str:
    """A placement, as a line for people."""
    memory = f"memory {policy or 'from'} node {CpuSet(placement.memory_nodes)}"
    where = f"CPUs {placement.cpus}, {memory}; " if binds else f"{memory}; " * bool(policy)
    return f"rank {placement.rank}: {where}{placement.reason}"


def signed(message: str) -> str:
    """A warning. Under a launcher, where those of many hosts mix, it names the host and rank."""
    if not (launcher := next((each for each in LAUNCHERS if each.started(os.environ)), None)):
        return message
    rank, local = _world_rank(), os.environ[launcher.rank_variable].strip()[:9]
    who = f"local rank {local}" if rank is None else f"world rank {rank}"
    return printable(f"{message} ({_host()}, {who})")


def _world_rank() -> int | None:
    """Workers that `run` started are not the launcher's ranks, whose variables they inherit."""
    is_ours = Environment(os.environ).ours.keys() >= {"LOCAL_RANK", "LOCAL_WORLD_SIZE"}
    return None if is_ours else world_rank(os.environ)


def _host() -> str:
    return os.uname().nodename if hasattr(os, "uname") else os.environ.get("COMPUTERNAME", "")
