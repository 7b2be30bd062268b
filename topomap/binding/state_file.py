"""Keeps this process's state in an open file, where `ps` and `pin PID` can read it.

/proc/PID/environ will not do: it has only the first variables, and setproctitle wipes even those.
The job does not need the file, so every failure here is silent.
"""

import contextlib
import json
import os

from topomap.environ.state import PLACEMENT
from topomap.sysfs.process import STATE_FILE, state_file_descriptors

_LOWEST = 10  # Shell scripts take 0 to 9 without asking.
_MODE = 0o444  # This tells a record from a program's own memfd of that name.
_made: dict[int, os.stat_result] = {}  # the file that this process made, by its descriptor


def update() -> None:
    """Replace the record with the state in the environment, if that names a device."""
    if not _made:
        _close_inherited()
    _close()
    if _names_a_device(state := os.environ.get(PLACEMENT, "")):
        with contextlib.suppress(OSError, AttributeError):  # Python may lack memfd_create.
            _make(os.fsencode(state))


def pass_on() -> None:
    """Let the record outlive an exec."""
    for descriptor in _still_ours():
        with contextlib.suppress(OSError):
            os.set_inheritable(descriptor, True)


def _names_a_device(state: str) -> bool:
    """`read_state` checks every field, which would slow the start of `run`."""
    try:
        return bool(json.loads(state)["placement"]["pci"])
    except (ValueError, LookupError, TypeError, RecursionError):
        return False


def _make(content: bytes) -> None:
    copies = [os.memfd_create(STATE_FILE, os.MFD_CLOEXEC)]
    try:
        os.write(copies[0], content)
        os.fchmod(copies[0], _MODE)
        while copies[-1] < _LOWEST:  # Importing fcntl for F_DUPFD takes far longer.
            copies.append(os.dup(copies[0]))
        _made[copies.pop()] = os.fstat(copies[0])
    finally:
        for copy in copies:
            os.close(copy)


def _still_ours() -> list[int]:
    """The program may have closed the descriptor, and have a file of its own under that number."""
    ours = []
    for descriptor, made in _made.items():
        with contextlib.suppress(OSError):
            if os.path.samestat(os.fstat(descriptor), made):
                ours.append(descriptor)
    return ours


def _close() -> None:
    for descriptor in _still_ours():
        with contextlib.suppress(OSError):
            os.close(descriptor)
    _made.clear()


def _close_inherited() -> None:
    with contextlib.suppress(OSError):
        for descriptor in state_file_descriptors("self"):
            if descriptor >= _LOWEST and os.fstat(descriptor).st_mode & 0o777 == _MODE:
                os.close(descriptor)


if hasattr(os, "register_at_fork"):  # A forked child may go on to use another GPU.
    os.register_at_fork(after_in_child=_close)
