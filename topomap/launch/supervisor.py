"""Supervises the workers of `run --per-gpu`, `--workers` and `--pick`.

The supervisor forwards signals, and ends a job in only three cases: a worker has failed, the user
has interrupted it twice, or the supervisor itself has been killed. It never cuts short a job that
is answering a signal, since that job may be saving its work.
"""

import math
import signal
import time
from collections.abc import Callable, Sequence

from topomap.launch.witness import sent_by_terminal
from topomap.launch.workers import Workers

GRACE = 5.0  # the seconds that a job gets between TERM and KILL, once a worker has failed

# Jobs save their work on these signals, and then end. That may take any time.
_SAVE_AND_END = {signal.SIGINT, signal.SIGTERM, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2}
# One interrupt can arrive twice. `timeout` sends it twice at once, and a wrapper script may pass on
# a Ctrl-C that the terminal has sent to us too. Within these seconds, that counts as once.
_ECHO_FROM_SAME_SENDER = 0.1
_ECHO_FROM_ANOTHER = 2.0


def supervise(
    starters: Sequence[Callable[[], int]], say: Callable[[str], None], *, is_one_command: bool
) -> int:
    """Run each function in a forked process. Returns the first failure's status, or 0.

    `is_one_command` says that the only worker is the user's own command, as under `--pick`. That
    may be an interactive program, so a terminal's Ctrl-C is left to it however often it comes.
    """
    job = _Job(say, is_one_command)
    try:
        for starter in starters:
            job.workers.start(starter)
        job.wait()
    except BaseException:
        job.workers.kill_all()
        raise
    if job.must_kill:
        job.workers.kill_all()
    else:
        job.workers.release()
    status = job.workers.status
    if signal.SIGINT in job.forwarded and status == 128 + signal.SIGINT:
        _die_of(signal.SIGINT)  # A shell ends its loop only if the command died of the signal.
    return status


class _Job:
    """The workers, and what has happened to them so far."""

    def __init__(self, say: Callable[[str], None], is_one_command: bool) -> None:
        self.workers = Workers()
        self.forwarded: set[int] = set()
        self.must_kill = False
        self._say = say
        self._is_one_command = is_one_command
        self._first_interrupt: tuple[int, float] | None = None  # its sender, and when it came
        self._deadline = math.inf  # when a failed job is killed

    def wait(self) -> None:
        """Return once the job has ended, or once it is to be killed."""
        while not self.must_kill and not self._has_ended():
            # A signal that has arrived twice in one go is one signal.
            by_number = {received.si_signo: received for received in self.workers.wait()}
            for received in by_number.values():
                self._forward(received)
            if self.forwarded & _SAVE_AND_END:
                self._deadline = math.inf
            elif self.workers.status and self._deadline == math.inf:
                self.workers.terminate_running()
                self._deadline = time.monotonic() + GRACE
            if time.monotonic() > self._deadline:
                self.must_kill = True

    def _has_ended(self) -> bool:
        if self.workers.running:
            return False
        # What a failed job has left behind gets until the deadline, as it may be writing the log.
        return self._deadline == math.inf or not self.workers.leftovers()

    def _forward(self, received: signal.struct_siginfo) -> None:
        self.forwarded.add(received.si_signo)
        is_the_commands_own = self._is_one_command and sent_by_terminal(received)
        if received.si_signo != signal.SIGINT or is_the_commands_own:
            self.workers.forward(received)
        elif not self._first_interrupt:
            self._first_interrupt = received.si_pid, time.monotonic()
            self.workers.forward(received)
            self.workers.discard(signal.SIGINT, seconds=_ECHO_FROM_SAME_SENDER)
            self._say("interrupted: waiting for the job to end; a second interrupt kills it")
        elif not self._is_echo(received):
            self._say("interrupted again: killing the job")
            self.workers.status = self.workers.status or 128 + signal.SIGINT
            self.must_kill = True

    def _is_echo(self, received: signal.struct_siginfo) -> bool:
        assert self._first_interrupt
        sender, moment = self._first_interrupt
        return received.si_pid != sender and time.monotonic() < moment + _ECHO_FROM_ANOTHER


def _die_of(number: int) -> None:
    signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {number})
    signal.raise_signal(number)
