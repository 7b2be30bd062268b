"""Keeps this process's state in an open memfd, the state file, for `ps` and `pin PID` to read.

/proc/PID/environ will not do: it has only the variables with which the process started, and
setproctitle wipes even those. The job does not need the file, so every failure here is silent.
"""

import contextlib
import json
import os

from topomap.environ.state import PLACEMENT
from topomap.sysfs.process import STATE_FILE, state_file_descriptors

_LOWEST_DESCRIPTOR = 10  # Shell scripts take 0 to 9 without asking.
_MODE = 0o444  # This mode tells a state file from a program's own memfd of the same name.
_made: dict[int, os.stat_result] = {}  # the state file that this process made, by its descriptor


def update() -> None:
    """Close the old state file, and make a new one if TOPOMAP_PLACEMENT names a device."""
    if not _made:
        _close_inherited()
    _close_own()
    state = os.environ.get(PLACEMENT, "")
    if _names_a_device(state):
        # This Python may lack `os.memfd_create` or `fcntl`.
        with contextlib.suppress(OSError, AttributeError, ImportError):
            _make(os.fsencode(state))


def pass_on() -> None:
    """Let the state file outlive an exec."""
    for descriptor in _own_descriptors():
        with contextlib.suppress(OSError):
            os.set_inheritable(descriptor, True)


def _names_a_device(state: str) -> bool:
    """Return whether the placement in this value of TOPOMAP_PLACEMENT has a PCI device."""
    try:  # `read_state` would check every field, which would slow the start of `run`.
        return bool(json.loads(state)["placement"]["pci"])
    except (ValueError, LookupError, TypeError, RecursionError):
        return False


def _make(content: bytes) -> None:
    """Make a state file, and leave it open under a descriptor that shell scripts do not take."""
    import fcntl  # Windows lacks it.

    temporary = os.memfd_create(STATE_FILE, os.MFD_CLOEXEC)
    try:
        os.write(temporary, content)
        os.fchmod(temporary, _MODE)
        identity = os.fstat(temporary)
        descriptor = fcntl.fcntl(temporary, fcntl.F_DUPFD_CLOEXEC, _LOWEST_DESCRIPTOR)
        _made[descriptor] = identity
    finally:
        os.close(temporary)


def _own_descriptors() -> list[int]:
    """Return the descriptor of the state file that this process made, if it is still open.

    The program may have closed the descriptor, and have a file of its own under that number.
    """
    descriptors = []
    for descriptor, identity in _made.items():
        with contextlib.suppress(OSError):
            if os.path.samestat(os.fstat(descriptor), identity):
                descriptors.append(descriptor)
    return descriptors


def _close_own() -> None:
    """Close the state file that this process made, if there is one."""
    for descriptor in _own_descriptors():
        with contextlib.suppress(OSError):
            os.close(descriptor)
    _made.clear()


def _close_inherited() -> None:
    """Close the state files that came to this process through an exec, as from `run`."""
    with contextlib.suppress(OSError):
        for descriptor in state_file_descriptors("self"):
            if descriptor >= _LOWEST_DESCRIPTOR and os.fstat(descriptor).st_mode & 0o777 == _MODE:
                os.close(descriptor)


if hasattr(os, "register_at_fork"):  # A forked child may go on to use another GPU.
    os.register_at_fork(after_in_child=_close_own)
