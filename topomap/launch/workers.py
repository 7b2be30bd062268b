"""Starts worker processes, signals them, and notices when they end.

At a terminal the workers stay in our process group, so that the shell's job control and /dev/tty
work for them as for any command. Elsewhere each gets a session of its own.
"""

import contextlib
import ctypes
import os
import signal
import time
from collections.abc import Callable, Iterable, Iterator

from topomap.launch.execute import shell_status
from topomap.launch.witness import Witness
from topomap.sysfs.process import GUARD_NAME, children_by_parent, descendants

ENDING = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT}
_STOPPING = {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}
_OTHERS = {
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGWINCH,
    signal.SIGCONT,
    signal.SIGALRM,
    signal.SIGXCPU,
}
_PR_SET_PDEATHSIG = 1
_PR_SET_NAME = 15
_PR_SET_CHILD_SUBREAPER = 36
_LONGEST_KILL = 5.0  # seconds; a process that is stuck in a driver cannot be killed


class Workers:
    """The workers of this process. Making this takes over the process's signals for good."""

    def __init__(self) -> None:
        self.running: set[int] = set()
        self.status = 0  # the first failure's, as a shell would give it
        self._started: list[int] = []
        # A signal that we were told to ignore, as under nohup, stays ignored.
        every = ENDING | _STOPPING | _OTHERS
        self._forwarded = {s for s in every if signal.getsignal(s) != signal.SIG_IGN}
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*self._forwarded, signal.SIGCHLD})
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # Descendants become our children as their parent ends.
        # Earlier children, such as the tee of a shell that exec'd us, are not ours to end.
        self._inherited = set(children_by_parent().get(os.getpid(), ()))
        self._at_terminal = _has_terminal()
        self._start_guard()
        self._witness = Witness() if self._at_terminal else None

    def _start_guard(self) -> None:
        """Start a process that kills the workers if we die, as by SIGKILL."""
        from_us, self._to_guard = os.pipe()
        self._guard = os.fork()
        if self._guard:
            os.close(from_us)
            return
        try:
            os.setsid()
            os.close(self._to_guard)
            # The pipe brings each worker's id, and its negative once it ends.
            with os.fdopen(from_us, "rb") as pipe:
                first = pipe.readline()
                _set_own_name(GUARD_NAME.encode() + first.strip())
                news = set(map(int, (first + pipe.read()).split()))
            self._started = [pid for pid in news if pid > 0]
            self.running = {pid for pid in self._started if -pid not in news}
            self._kill_workers()
        finally:
            os._exit(0)

    def _tell_guard(self, number: int) -> None:
        with contextlib.suppress(OSError):  # Somebody has killed the guard.
            os.write(self._to_guard, b"%d\n" % number)

    def start(self, starter: Callable[[], int]) -> None:
        """Call a function in a forked process. What it returns is that process's status."""
        ready, announce = os.pipe()
        if pid := os.fork():
            self._started.append(pid)
            self.running.add(pid)
            os.close(announce)
            os.read(ready, 1)  # This returns once the worker's group exists, for signals to reach.
            os.close(ready)
            return
        status = 125
        try:
            if not self._at_terminal:
                os.setsid()
            self._tell_guard(os.getpid())
            os.close(announce)
            if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
                signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)
            status = starter()
        finally:
            os._exit(status)

    def wait(self) -> list[signal.struct_siginfo]:
        """Wait until something happens, for at most a second. Returns the signals to forward.

        It brings `running` and `status` up to date. The signals are collected last, so that a
        signal is never noticed later than the death that it has caused.
        """
        # Another thread of ours may take the SIGCHLD, so the wait needs a limit.
        first = signal.sigtimedwait({*self._forwarded, signal.SIGCHLD}, 1)
        for pid, code in _reap():
            if pid in self.running:
                self.status = self.status or code
                self.running.remove(pid)
                self._tell_guard(-pid)
        received = [first] if first and first.si_signo in self._forwarded else []
        while pending := signal.sigtimedwait(self._forwarded, 0):
            received.append(pending)
        return received

    def discard(self, number: int, seconds: float) -> None:
        """Drop a signal if it arrives again within some seconds."""
        time.sleep(seconds)
        signal.sigtimedwait({number}, 0)

    def forward(self, received: signal.struct_siginfo) -> None:
        """Pass a signal on, unless the workers have had it already as members of our group."""
        number = received.si_signo
        our_group_has_it = self._witness is not None and self._witness.saw(received)
        sent = signal.SIGSTOP if number in _STOPPING else number
        self._send(sent, self._started, to_our_group=not our_group_has_it)
        if number in ENDING:  # A stopped worker could not act on it.
            self._send(signal.SIGCONT, self._started)
        elif number in _STOPPING:
            os.kill(os.getpid(), signal.SIGSTOP)

    def terminate_running(self) -> None:
        """Send TERM to the workers that still run, and to what they have started."""
        self._send(signal.SIGTERM, self.running)

    def _send(self, number: int, workers: Iterable[int], to_our_group: bool = True) -> None:
        targets = [-pid for pid in workers]  # At a terminal, only some workers lead a group.
        if self._at_terminal and to_our_group:
            targets += filter(_in_our_group, self._families())
        _signal_all(targets, number)

    def _families(self) -> list[int]:
        return [*self.running, *descendants(self.running)]

    def _kill_workers(self) -> None:
        _signal_all([*(-pid for pid in self._started), *self._families()], signal.SIGKILL)

    def leftovers(self) -> set[int]:
        """Return the workers that still run, and the processes that have outlived their parent."""
        helpers = {self._guard, self._witness.pid if self._witness else None}
        return set(children_by_parent().get(os.getpid(), ())) - self._inherited - helpers

    def kill_all(self) -> None:
        """Kill the workers, and whatever they have left running."""
        self._kill_workers()
        deadline = time.monotonic() + _LONGEST_KILL
        while (left := self.leftovers()) and time.monotonic() < deadline:
            _signal_all(left, signal.SIGKILL)
            signal.sigtimedwait({signal.SIGCHLD}, 0.05)
            list(_reap())
        self.release()

    def release(self) -> None:
        """End the guard, so that whatever the workers have left may outlive this process."""
        _signal_all([self._guard], signal.SIGKILL)
        with contextlib.suppress(ChildProcessError):
            os.waitpid(self._guard, 0)

    def wake_when_parent_ends(self) -> None:
        """Have `wait` return as soon as the process that started this one ends."""
        _prctl(_PR_SET_PDEATHSIG, signal.SIGCHLD)


def _prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def _set_own_name(name: bytes) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_NAME, name)


def _signal_all(targets: Iterable[int], number: int) -> None:
    """A negative target is a process group."""
    for target in targets:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(target, number)


def _in_our_group(pid: int) -> bool:
    try:
        return os.getpgid(pid) == os.getpgrp()
    except OSError:  # The process has ended.
        return False


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True


def _reap() -> Iterator[tuple[int, int]]:
    """Yield each child that has ended, with its status as a shell would give it."""
    with contextlib.suppress(ChildProcessError):
        while (result := os.waitpid(-1, os.WNOHANG))[0]:
            yield result[0], shell_status(result[1])
