"""Tells a signal that was sent to our whole process group from one sent to us alone.

The kernel does not say which it was. So an idle `cat` stays in the group, with the signals
blocked: those that are pending there went to the group. Unlike a fork, `pkill topomap` misses it.
"""

import contextlib
import os
import signal

from topomap.sysfs.files import Files, fields
from topomap.sysfs.process import has_own_proc
from topomap.sysfs.tree import LiveRoot

_SI_KERNEL = 0x80


def sent_by_terminal(received: signal.struct_siginfo) -> bool:
    """Whether the kernel sent a signal, as it does for Ctrl-C, and not a process."""
    return received.si_code == _SI_KERNEL


class Witness:
    """The idle `cat`. Make this while the signals are blocked. It ends with this process."""

    def __init__(self) -> None:
        self._input, _ = os.pipe()
        self._unclaimed = 0  # a bit for each signal that the group has had, until `saw` reports it
        self.pid = self._start()

    def _start(self) -> int | None:
        actions = [(os.POSIX_SPAWN_DUP2, self._input, 0)]
        with contextlib.suppress(OSError):
            if has_own_proc():
                return os.posix_spawnp("cat", ["cat"], {}, file_actions=actions)
        return None

    def saw(self, received: signal.struct_siginfo) -> bool:
        """Whether a signal that we have received went to our whole process group."""
        status = self.pid and Files(LiveRoot()).get(f"proc/{self.pid}/status", fields)
        if not self.pid or not status or "ShdPnd" not in status:
            # Then only the terminal's signals are known to go to the group. A hang-up may not.
            return sent_by_terminal(received) and received.si_signo != signal.SIGHUP
        if pending := int(status["ShdPnd"], 16):  # Signals stay pending, so `cat` is replaced.
            os.kill(self.pid, signal.SIGKILL)
            self.pid = self._start()
            self._unclaimed |= pending
        bit = 1 << (received.si_signo - 1)
        went_to_group = bool(self._unclaimed & bit)
        self._unclaimed &= ~bit
        return went_to_group
