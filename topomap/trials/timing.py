"""Runs a command once for a trial: its time, its metric, and the end of its output."""

import codecs
import contextlib
import math
import os
import re
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, NoReturn

from topomap.binding.apply import change_environment
from topomap.launch.execute import CannotRun, become
from topomap.launch.supervisor import GRACE
from topomap.launch.workers import ENDING, Workers
from topomap.trials.metric import Match, last_match

_CHUNK = 1 << 16  # bytes read at once, and characters of one line that are kept
_TAIL = 4000  # the characters at the end of the output that are kept for an error message
_TAIL_LINES = 20


class Run(NamedTuple):
    status: int
    seconds: float
    metric: Match | None  # the last match
    tail: list[str]  # the last lines of its output


def run_once(
    path: str, command: Sequence[str], env: Mapping[str, str | None], metric: re.Pattern[str] | None
) -> Run:
    """Run a command to its end. Nothing that it starts is left running, even after Ctrl-C."""
    output, to_output = os.pipe()
    clock, to_clock = os.pipe()  # brings the supervisor's report of the seconds and the status
    trial_pid = os.getpid()
    if not (pid := os.fork()):  # A supervisor changes its process's signals, so it gets its own.
        _supervise(path, command, env, to_output, to_clock, trial_pid)
    os.close(to_output)
    os.close(to_clock)
    reader = _Reader(metric)
    with open(output, "rb", buffering=0) as pipe, open(clock, "rb") as report:
        try:
            while chunk := pipe.read(_CHUNK):
                reader.feed(chunk)
        except BaseException:
            os.kill(pid, signal.SIGTERM)
            with contextlib.suppress(KeyboardInterrupt):
                while pipe.read(_CHUNK):  # A full pipe would keep the command from ending.
                    pass
            raise
        finally:
            with contextlib.suppress(ChildProcessError):  # The caller ignores SIGCHLD.
                os.waitpid(pid, 0)
        # A supervisor that was killed gives no status.
        took, _, status = report.read().partition(b" ")
    reader.feed(b"\n")
    lines = [line for line in reader.tail.split("\n") if line.strip()][-_TAIL_LINES:]
    return Run(
        status=int(status or 128 + signal.SIGKILL),
        seconds=float(took or 0),
        metric=reader.last,
        tail=lines,
    )


def _supervise(
    path: str,
    command: Sequence[str],
    env: Mapping[str, str | None],
    output: int,
    clock: int,
    trial_pid: int,
) -> NoReturn:
    """In a forked child, run the command with its output on `output`, and report on `clock`."""

    def start() -> int:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # Every run must get the same input.
        os.dup2(output, 1)
        os.dup2(output, 2)
        try:
            become(path, command)
        except CannotRun as error:
            os.write(2, f"{error}\n".encode())
            return error.status

    try:
        change_environment(env)
        seconds, status = _run_and_clean_up(start, trial_pid)
        os.write(clock, b"%f %d" % (seconds, status))
    finally:
        os._exit(0)


def _run_and_clean_up(start: Callable[[], int], trial_pid: int) -> tuple[float, int]:
    """Return the command's seconds and status. It is killed if the trial ends first."""
    workers = Workers()
    workers.wake_when_parent_ends()
    deadline = math.inf
    try:
        started = time.perf_counter()
        workers.start(start)
        while workers.running and os.getppid() == trial_pid and time.monotonic() < deadline:
            for received in workers.wait():
                workers.forward(received)
                if received.si_signo in ENDING:
                    deadline = min(deadline, time.monotonic() + GRACE)
        status = 128 + signal.SIGKILL if workers.running else workers.status
        return time.perf_counter() - started, status
    finally:
        workers.kill_all()


class _Reader:
    """Keeps the last match and the end of the output, however much there is."""

    def __init__(self, metric: re.Pattern[str] | None) -> None:
        self._metric = metric
        self._line = ""  # the start of a line that has yet to end
        self.tail = ""
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        self.last: Match | None = None

    def feed(self, chunk: bytes) -> None:
        text = self._decode(chunk).replace("\r", "\n")  # A progress bar ends its lines with \r.
        self.tail = (self.tail + text)[-_TAIL:]
        if not self._metric:
            return
        *lines, rest = (self._line + text).split("\n")
        self._line = rest[-_CHUNK:]
        for line in reversed(lines):
            if match := last_match(self._metric, line):
                self.last = match
                return
