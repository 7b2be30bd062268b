"""Replaces this process with a command."""

import errno
import os
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NoReturn

from topomap.binding import state_file
from topomap.binding.apply import change_environment
from topomap.model.errors import BindError, TopomapError, quoted
from topomap.sysfs.process import initial_environment
from topomap.sysfs.tree import os_error

if TYPE_CHECKING:
    import signal
else:  # The same calls, without the enumerations that cost every rank a millisecond.
    import _signal as signal


class CannotRun(TopomapError):
    """The command could not be started. `status` is what `env` would exit with."""

    def __init__(self, program: str, error: OSError) -> None:
        super().__init__(f"cannot run {quoted(program)}: {error.strerror}")
        self.status = 127 if isinstance(error, FileNotFoundError) else 126


def find_program(program: str) -> str:
    """Fail now, once, where every worker would fail later."""
    folders = [""] if "/" in program else os.get_exec_path()
    found = [path for f in folders if program and os.path.exists(path := os.path.join(f, program))]
    for path in found:
        if os.path.isfile(path) and os.access(path, os.X_OK):
            return path
    raise CannotRun(program, os_error(errno.EACCES if found else errno.ENOENT))


def restore_locale() -> None:
    """In the C locale, Python sets LC_CTYPE as it starts. The command gets the caller's."""
    if os.environ.get("LC_CTYPE") in ("C.UTF-8", "C.utf8", "UTF-8"):
        before = initial_environment("self") or os.environ
        change_environment({"LC_CTYPE": before.get("LC_CTYPE")})


def become(path: str, command: Sequence[str]) -> NoReturn:
    # Python ignores these two from its start, and keeps no record of whether its caller did.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    state_file.pass_on()
    try:
        try:
            os.execv(path, list(command))
        except OSError as error:
            if error.errno != errno.ENOEXEC:
                raise
        # A script without "#!" goes to the shell, as in execvp(3).
        os.execv("/bin/sh", ["/bin/sh", path, *command[1:]])
    except OSError as error:
        signal.signal(signal.SIGPIPE, signal.SIG_IGN)  # the message may go to a closed pipe
        raise CannotRun(command[0], error) from None


def run_unsupervised(workers: Sequence[Callable[[], int]]) -> int:
    """Run each function in a forked process, and return the first failure's status, or 0.

    This is for systems other than Linux, whose calls the supervisor needs.
    """
    if not hasattr(os, "fork"):
        raise BindError(f"starting workers needs fork, which {sys.platform} lacks; use WorkerPool")
    pids = []
    for worker in workers:
        if not (pid := os.fork()):
            try:
                os._exit(worker())
            finally:
                os._exit(125)
        pids.append(pid)
    codes = [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in pids]
    return next((code if code > 0 else 128 - code for code in codes if code), 0)
