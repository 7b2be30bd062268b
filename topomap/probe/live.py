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
    """Calls a module's `main` in a new Python that imports what this one does, from anywhere."""
    package_home = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    paths = [*map(str, sys.path), package_home]
    end = 1 + len(arguments)  # The paths follow, one by one, since an argument has a size limit.
    code = f"import sys; sys.path[:0] = sys.argv[{end}:]; from {module} import main; "
    code += f"main(*sys.argv[1:{end}])"
    flags = "-P" + "E" * sys.flags.ignore_environment + "s" * sys.flags.no_user_site
    return [sys.executable, flags, "-c", code, *map(str, arguments), *paths]


def ask_child(question: str, env: Mapping[str, str], timeout: float) -> Answer:
    def failed(cause: str, *, crashed: bool = True) -> Answer:
        return Answer(question, visibility(env), error=cause, crashed=crashed)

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
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, signal.SIGKILL)
        try:
            child.wait(0.02)
        except subprocess.TimeoutExpired:  # a GPU driver can take long, or for ever, to let go
            threading.Thread(target=child.wait, daemon=True).start()


def _read_line(child: subprocess.Popen[bytes], pipe: int, deadline: float) -> bytes | None:
    """One line, what there was of it when the child ended, or None at the deadline."""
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
            if not (chunk := os.read(pipe, 1 << 16)):
                break
            data += chunk
        elif ended:
            break
    return data


def _ending(child: subprocess.Popen[bytes]) -> str:
    try:
        status = child.wait(1)
    except subprocess.TimeoutExpired:
        return "no answer"
    return str(signal.strsignal(-status)) if status < 0 else f"exit status {status}"
