"""Replaces this process with a command."""

import errno
import os
import signal
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

from topomap.binding import state_file
from topomap.binding.apply import change_environment
from topomap.model.errors import BindError, TopomapError, quoted
from topomap.sysfs.process import initial_environment
from topomap.sysfs.tree import os_error


class CannotRun(TopomapError):
    """The command could not be started. `status` is what `env` would exit with."""

    def __init__(self, program: str, error: OSError) -> None:
        super().__init__(f"cannot run {quoted(program)}: {error.strerror}")
        self.status = 127 if isinstance(error, FileNotFoundError) else 126


def find_program(program: str) -> str:
    """Return the path of a program, searching PATH as a shell does, or raise CannotRun.

    Called before any worker starts, this gives one error where every worker would give its own.
    """
    if not program:
        candidates = []
    elif "/" in program:
        candidates = [program]
    else:
        candidates = [os.path.join(folder, program) for folder in os.get_exec_path()]
    existing = [path for path in candidates if os.path.exists(path)]
    for path in existing:
        if os.path.isfile(path) and os.access(path, os.X_OK):
            return path
    raise CannotRun(program, os_error(errno.EACCES if existing else errno.ENOENT))


def restore_locale() -> None:
    """Put back the caller's LC_CTYPE, which Python replaces if it starts in the C locale."""
    if os.environ.get("LC_CTYPE") in ("C.UTF-8", "C.utf8", "UTF-8"):
        callers = initial_environment("self") or os.environ
        change_environment({"LC_CTYPE": callers.get("LC_CTYPE")})


def become(path: str, command: Sequence[str]) -> NoReturn:
    """Replace this process with `command`, whose program is at `path`, or raise CannotRun."""
    # Python ignores these two signals from its start, and does not note whether its caller did.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    state_file.pass_on()
    try:
        _exec(path, command)
    except OSError as error:
        signal.signal(signal.SIGPIPE, signal.SIG_IGN)  # The error may be written to a closed pipe.
        raise CannotRun(command[0], error) from None


def _exec(path: str, command: Sequence[str]) -> NoReturn:
    """Execute a program. A script without "#!" goes to the shell, as in execvp(3)."""
    try:
        os.execv(path, list(command))
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
    os.execv("/bin/sh", ["/bin/sh", path, *command[1:]])


def run_unsupervised(workers: Sequence[Callable[[], int]]) -> int:
    """Run each function in a forked process. Return the status of the first that failed, or 0.

    This is for other systems than Linux, since the supervisor needs Linux's calls.
    """
    if not hasattr(os, "fork"):
        raise BindError(f"starting workers needs fork, which {sys.platform} lacks; use WorkerPool")
    pids = [_fork_worker(worker) for worker in workers]
    statuses = [shell_status(os.waitpid(pid, 0)[1]) for pid in pids]
    return next((status for status in statuses if status), 0)


def _fork_worker(worker: Callable[[], int]) -> int:
    """Start a child that calls `worker` and exits with the result. Return the child's pid."""
    pid = os.fork()
    if pid == 0:
        try:
            os._exit(worker())
        finally:  # An exception must not carry the child on into its parent's code.
            os._exit(125)
    return pid


def shell_status(wait_status: int) -> int:
    """Return a child's status as a shell gives it: 128 + N after signal N."""
    code = os.waitstatus_to_exitcode(wait_status)
    return code if code >= 0 else 128 - code
