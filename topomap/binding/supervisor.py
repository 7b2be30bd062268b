"""Starts workers, forwards signals to them, and leaves none of them behind.

At a terminal the workers stay in our process group, so that the shell's job control and /dev/tty
work for them as for any command. Elsewhere each gets a session of its own.
"""

import contextlib
import ctypes
import os
import signal
import time
from collections.abc import Callable, Iterable, Sequence

from topomap.binding.witness import Witness
from topomap.sysfs.process import children_by_parent

# How long workers get to end before they are killed. After a signal, they may be checkpointing.
AFTER_FAILURE, AFTER_SIGNAL = 5.0, 30.0

_PR_SET_CHILD_SUBREAPER = 36
_ENDING = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT}
_STOPPING = {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}
_PASSED_ON = {
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGWINCH,
    signal.SIGCONT,
    signal.SIGALRM,
    signal.SIGXCPU,
}


def supervise(
    workers: Sequence[Callable[[], int]],
    grace: float = AFTER_SIGNAL,
    timed: Callable[[float], object] | None = None,
) -> int:
    """Run each function in a forked process. Returns the first failure's status, or 0.

    `grace` is how long they may go on after a signal that ends jobs. `timed` is told for how
    many seconds they ran.
    """
    supervisor = _Supervisor()
    try:
        start = time.perf_counter()
        for worker in workers:
            supervisor.start(worker)
        status = supervisor.wait(grace)
        if timed:
            timed(time.perf_counter() - start)
    finally:
        supervisor.clean_up()
    if supervisor.interrupted and status == 128 + signal.SIGINT:
        _raise(signal.SIGINT)  # a shell ends its loop only if the command died of the signal
    return status


class _Supervisor:
    def __init__(self) -> None:
        # A signal that we were told to ignore, as under nohup, stays ignored.
        every = _ENDING | _STOPPING | _PASSED_ON
        self._handled = {s for s in every if signal.getsignal(s) != signal.SIG_IGN}
        self._handled.add(signal.SIGCHLD)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, self._handled)
        # Descendants become our children when their parent ends.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
        # Such as the tee of a shell that exec'd us: not ours to end.
        self._inherited = set(children_by_parent().get(os.getpid(), ()))
        self._at_terminal, self.interrupted = _has_terminal(), False
        self._workers: list[int] = []
        self._running: set[int] = set()
        # discovery/holders.py tells the workers from these two by the order in which they start.
        self._start_guard()
        self._witness = Witness() if self._at_terminal else None

    def _start_guard(self) -> None:
        """Start a process that ends the workers if we die, as by SIGKILL."""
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
                news = set(map(int, pipe.read().split()))
            self._workers = [pid for pid in news if pid > 0]
            self._running = {pid for pid in self._workers if -pid not in news}
            self._send(signal.SIGKILL)
        finally:
            os._exit(0)

    def _tell_guard(self, number: int) -> None:
        with contextlib.suppress(OSError):  # somebody has killed it
            os.write(self._to_guard, b"%d " % number)

    def start(self, worker: Callable[[], int]) -> None:
        ready, announce = os.pipe()
        if pid := os.fork():
            self._workers.append(pid)
            self._running.add(pid)
            os.close(announce)
            os.read(ready, 1)  # returns once its group exists, so that signals reach it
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
            status = worker()
        finally:
            os._exit(status)

    def wait(self, grace: float) -> int:
        status, deadline = 0, None
        while self._running:
            if deadline is not None and time.monotonic() > deadline:
                return status or 128 + signal.SIGKILL
            # With a time limit, since another thread of ours may have taken the SIGCHLD.
            received = signal.sigtimedwait(self._handled, 1)
            if received and received.si_signo in self._handled - {signal.SIGCHLD}:
                self._pass_on(received)
                if received.si_signo in _ENDING:
                    deadline = deadline or time.monotonic() + grace
            for pid, code in _ended():
                if pid in self._running:
                    status = status or code
                    self._running.remove(pid)
                    self._tell_guard(-pid)
            if status and deadline is None:
                self._send(signal.SIGTERM)
                deadline = time.monotonic() + AFTER_FAILURE
        return status

    def _pass_on(self, received: signal.struct_siginfo) -> None:
        number = received.si_signo
        self.interrupted |= number == signal.SIGINT
        our_group_has_it = self._witness is not None and self._witness.saw(received)
        self._send(signal.SIGSTOP if number in _STOPPING else number, not our_group_has_it)
        if number in _ENDING:
            self._send(signal.SIGCONT)
        elif number in _STOPPING:
            os.kill(os.getpid(), signal.SIGSTOP)

    def _send(self, number: int, to_our_group: bool = True) -> None:
        """Signal each worker and what it started."""
        targets = [-group for group in self._workers]  # at a terminal, those that have made one
        if number == signal.SIGKILL or (self._at_terminal and to_our_group):
            family, children = list(self._running), children_by_parent()
            for pid in family:
                family += children.pop(pid, ())
            targets += (p for p in family if number == signal.SIGKILL or _in_our_group(p))
        for target in targets:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(target, number)

    def clean_up(self) -> None:
        """Kill the workers, the guard, and whatever else was left running."""
        self._send(signal.SIGKILL)
        deadline = time.monotonic() + AFTER_FAILURE  # a process stuck in a driver cannot be killed
        left = {self._guard}
        while left and time.monotonic() < deadline:
            for pid in left:
                with contextlib.suppress(OSError):
                    os.kill(pid, signal.SIGKILL)
            signal.sigtimedwait({signal.SIGCHLD}, 0.05)
            list(_ended())
            left = set(children_by_parent().get(os.getpid(), ())) - self._inherited


def _in_our_group(pid: int) -> bool:
    try:
        return os.getpgid(pid) == os.getpgrp()
    except OSError:  # it is gone
        return False


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True


def _raise(number: int) -> None:
    signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {number})
    signal.raise_signal(number)


def _ended() -> Iterable[tuple[int, int]]:
    with contextlib.suppress(ChildProcessError):
        while (result := os.waitpid(-1, os.WNOHANG))[0]:
            code = os.waitstatus_to_exitcode(result[1])
            yield result[0], code if code >= 0 else 128 - code
