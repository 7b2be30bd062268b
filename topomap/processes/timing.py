"""Runs a command once for a trial: its time, its metric, and the end of its output."""

import codecs
import contextlib
import os
import re
import signal
from collections.abc import Mapping, Sequence
from typing import NamedTuple, NoReturn

from topomap.binding.apply import change_environment
from topomap.binding.launch import CannotRun, become
from topomap.binding.supervisor import AFTER_FAILURE, supervise

_CHUNK = 1 << 16  # bytes read at once, and characters of one line that are kept
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_REST = re.compile(r"[0-9]*(,[0-9]{3}(?![0-9]))*(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_TAIL, _TAIL_LINES = 4000, 20


class Run(NamedTuple):
    status: int
    seconds: float
    metric: str | None  # the last match
    tail: list[str]  # the last lines of its output


def run_once(
    path: str, command: Sequence[str], env: Mapping[str, str | None], metric: re.Pattern[str] | None
) -> Run:
    """Nothing that the command starts is left running, even after Ctrl-C."""
    (output, to_output), (clock, to_clock) = os.pipe(), os.pipe()
    if not (pid := os.fork()):  # A supervisor changes its process's signals, so it gets its own.
        _supervise(path, command, env, to_output, to_clock)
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
        # A supervisor whose command died of Ctrl-C dies of it too, and gives no status.
        took, _, status = report.read().partition(b" ")
    reader.feed(b"\n")
    lines = [line for line in reader.tail.split("\n") if line.strip()][-_TAIL_LINES:]
    return Run(int(status or 128 + signal.SIGINT), float(took or 0), reader.last, lines)


def _supervise(
    path: str, command: Sequence[str], env: Mapping[str, str | None], output: int, clock: int
) -> NoReturn:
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
        status = supervise([start], AFTER_FAILURE, lambda took: os.write(clock, b"%f" % took))
        os.write(clock, b" %d" % status)
    finally:
        os._exit(0)


class _Reader:
    """Keeps the last match and the end of the output, however much there is."""

    def __init__(self, metric: re.Pattern[str] | None) -> None:
        self._metric, self._line, self.tail = metric, "", ""
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        self.last: str | None = None

    def feed(self, chunk: bytes) -> None:
        text = self._decode(chunk).replace("\r", "\n")  # A progress bar ends its lines with \r.
        self.tail = (self.tail + text)[-_TAIL:]
        if not self._metric:
            return
        *lines, rest = (self._line + text).split("\n")
        self._line = rest[-_CHUNK:]
        for line in reversed(lines):
            if matches := list(self._metric.finditer(_COLOUR.sub("", line))):
                self.last = _number_at(matches[-1])
                return


def _number_at(match: re.Match[str]) -> str:
    """The first group that took part, with the rest of the number if the pattern ends within it."""
    group = next((n for n, text in enumerate(match.groups(), 1) if text is not None), 0)
    rest = _REST.match(match.string, match.end()) if match.end(group) == match.end() else None
    return match[group] + (rest[0] if rest and match[group][-1:].isdigit() else "")
