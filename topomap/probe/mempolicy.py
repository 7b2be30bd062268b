"""The kernel's memory-policy calls, which neither Python nor the C library wraps."""

import ctypes
import errno
import os
import sys
from collections.abc import Iterable

from topomap.sysfs.tree import os_error

# The kernel's modes, and topomap's name for each. Mode 0 is the default policy.
PREFERRED = 1
BIND = 2
INTERLEAVE = 3
LOCAL = 4
PREFERRED_MANY = 5
NAMES = {
    0: None,
    BIND: "bind",
    INTERLEAVE: "interleave",
    LOCAL: "local",
    PREFERRED: "preferred",
    PREFERRED_MANY: "preferred",
}

# The system calls, and their numbers in the same order on each architecture.
_CALLS = ("mbind", "set_mempolicy", "get_mempolicy", "migrate_pages", "move_pages")
_GENERIC = (235, 237, 236, 238, 239)
_POWER = (259, 261, 260, 258, 301)
_NUMBERS = {
    "x86_64": (237, 238, 239, 256, 279),
    "aarch64": _GENERIC,
    "riscv64": _GENERIC,
    "ppc64le": _POWER,
    "ppc64": _POWER,
}
SYSCALLS = {name: dict(zip(_CALLS, numbers, strict=True)) for name, numbers in _NUMBERS.items()}

_NODES = 1024  # the most that Linux can be built for
_Mask = ctypes.c_uint64 * (_NODES // 64)
_MAXNODE = _NODES + 1  # the kernel reads one bit fewer than it is told


def get_policy() -> tuple[int, tuple[int, ...]]:
    """Return the mode of the calling thread's policy, including its flags, and its nodes."""
    mode = ctypes.c_int()
    mask = _Mask()
    _call("get_mempolicy", ctypes.byref(mode), mask, _MAXNODE, 0, 0)
    nodes = tuple(node for node in range(_NODES) if mask[node // 64] & (1 << node % 64))
    return mode.value, nodes


def set_policy(mode: int, nodes: Iterable[int]) -> None:
    """Set the policy for the pages that the calling thread touches from now on."""
    _call("set_mempolicy", mode, _mask(nodes), _MAXNODE)


def migrate_pages(pid: int, sources: Iterable[int], targets: Iterable[int]) -> int:
    """Move a process's pages. Returns how many could not be moved."""
    return _call("migrate_pages", pid, _MAXNODE, _mask(sources), _mask(targets))


def mbind(addresses: range, mode: int, nodes: Iterable[int]) -> None:
    """Set the policy of a mapping's future pages."""
    _call("mbind", addresses.start, len(addresses), mode, _mask(nodes), _MAXNODE, 0)


def move_pages(count: int, pages: int, nodes: int, status: int) -> None:
    """Move `count` of this process's pages to other nodes or, if `nodes` is 0, only locate them.

    `pages`, `nodes` and `status` are the addresses of arrays. The kernel writes each page's node,
    or a negative errno, into `status`.
    """
    _call("move_pages", 0, count, pages, nodes, status, 0)


def _mask(nodes: Iterable[int]) -> ctypes.Array[ctypes.c_uint64]:
    mask = _Mask()
    for node in nodes:
        mask[node // 64] |= 1 << node % 64
    return mask


def _call(name: str, *arguments: object) -> int:
    """Make a system call and return its result. Raises OSError, with ENOSYS if it is unknown."""
    # A 32-bit Python on a 64-bit kernel would need other numbers.
    supported = sys.platform == "linux" and sys.maxsize > 1 << 32
    numbers = SYSCALLS.get(os.uname().machine) if supported else None
    if not numbers:
        raise os_error(errno.ENOSYS)
    values = [
        ctypes.c_long(argument) if isinstance(argument, int) else argument
        for argument in (numbers[name], *arguments)
    ]
    result: int = ctypes.CDLL(None, use_errno=True).syscall(*values)
    if result < 0:
        raise os_error(ctypes.get_errno())
    return result
