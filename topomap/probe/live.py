"""Asks the installed drivers, in a child process.

Loading a driver starts threads and breaks `fork`, and a bad one can crash or hang.
"""

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping

from topomap.model.drivers import Answer
from topomap.vendors import visibility


def child_command(module: str, *arguments: object) -> list[str]:
    """Return a command that calls a module's `main` with these arguments, in a new Python.

    That Python finds the same modules as this one, whichever folder it starts in.
    """
    package_home = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    paths = [*map(str, sys.path), package_home]
    end = 1 + len(arguments)  # The paths follow, one by one, since an argument has a size limit.
    code = f"import sys; sys.path[:0] = sys.argv[{end}:]; from {module} import main; "
    code += f"main(*sys.argv[1:{end}])"
    flags = "-P"
    if sys.flags.ignore_environment:
        flags += "E"
    if sys.flags.no_user_site:
        flags += "s"
    return [sys.executable, flags, "-c", code, *map(str, arguments), *paths]


def ask_child(question: str, env: Mapping[str, str], timeout: float) -> Answer:
    """Return a child process's answer to a question, asked under the variables `env`.

    The answer has an error if the child cannot start, crashes, or takes over `timeout` seconds.
    """

    def failed(cause: str, *, crashed: bool = True) -> Answer:
        return Answer(question=question, env=visibility(env), error=cause, crashed=crashed)

    try:
        child = subprocess.Popen(
            child_command("topomap.probe.child", question, int(timeout) + 2),
            # numpy would start a thread for every CPU, to no purpose here.
            env={**env, "OPENBLAS_NUM_THREADS": "1"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
    except OSError as error:
        cause = f"no process could be started to ask the driver ({error.strerror})"
        return failed(cause, crashed=False)
    assert child.stdout is not None
    try:
        with child.stdout:
            line = _read_line(child, child.stdout.fileno(), time.monotonic() + timeout)
        if line is None:
            return failed(f"a driver did not answer within {timeout:g} s (see --driver-timeout)")
        if not line.endswith(b"\n"):
            return failed(f"a driver crashed ({_ending(child)})")
        return Answer(question, visibility(env), **json.loads(line))
    finally:
        _end(child)


def _end(child: subprocess.Popen[bytes]) -> None:
    """Kill the child's process group, and reap the child without waiting long for it."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(child.pid, signal.SIGKILL)
    try:
        child.wait(0.02)
    except subprocess.TimeoutExpired:  # A GPU driver can take long, or for ever, to let go.
        threading.Thread(target=child.wait, daemon=True).start()


def _read_line(child: subprocess.Popen[bytes], pipe: int, deadline: float) -> bytes | None:
    """Return the child's line, or as much as it wrote before it ended, or None at the deadline."""
    poller = select.poll()
    poller.register(pipe, select.POLLIN)
    data = b""
    while not data.endswith(b"\n"):
        left = deadline - time.monotonic()
        if left <= 0:
            return None
        # A process that the driver forked may keep the pipe open after a crash.
        ended = child.poll() is not None
        if poller.poll(min(left, 0.25) * 1000):
            chunk = os.read(pipe, 1 << 16)
            if not chunk:
                break
            data += chunk
        elif ended:
            break
    return data


def _ending(child: subprocess.Popen[bytes]) -> str:
    """Return a few words on how the child ended, such as "Segmentation fault"."""
    try:
        status = child.wait(1)
    except subprocess.TimeoutExpired:
        return "no answer"
    return str(signal.strsignal(-status)) if status < 0 else f"exit status {status}"
