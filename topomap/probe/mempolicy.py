"""The kernel's memory-policy calls, which neither Python nor the C library wraps."""

import ctypes
import errno
import os
import sys
from collections.abc import Iterable

from topomap.sysfs.tree import os_error

PREFERRED, BIND, INTERLEAVE, LOCAL, PREFERRED_MANY = 1, 2, 3, 4, 5
NAMES = {0: None, BIND: "bind", INTERLEAVE: "interleave", LOCAL: "local"}
NAMES |= dict.fromkeys((PREFERRED, PREFERRED_MANY), "preferred")

_CALLS = ("mbind", "set_mempolicy", "get_mempolicy", "migrate_pages", "move_pages")
_GENERIC, _POWER = (235, 237, 236, 238, 239), (259, 261, 260, 258, 301)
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
    """The calling thread's mode, flags included, and its nodes."""
    mode, mask = ctypes.c_int(), _Mask()
    _call("get_mempolicy", ctypes.byref(mode), mask, _MAXNODE, 0, 0)
    return mode.value, tuple(n for n in range(_NODES) if mask[n // 64] >> n % 64 & 1)


def set_policy(mode: int, nodes: Iterable[int]) -> None:
    _call("set_mempolicy", mode, _mask(nodes), _MAXNODE)


def migrate_pages(pid: int, sources: Iterable[int], targets: Iterable[int]) -> int:
    """Move a process's pages. Returns how many could not be moved."""
    return _call("migrate_pages", pid, _MAXNODE, _mask(sources), _mask(targets))


def mbind(addresses: range, mode: int, nodes: Iterable[int]) -> None:
    """Set the policy of a mapping's future pages."""
    _call("mbind", addresses.start, len(addresses), mode, _mask(nodes), _MAXNODE, 0)


def move_pages(count: int, pages: int, nodes: int, status: int) -> None:
    """For this process. The last three are the addresses of arrays; with no `nodes`, it looks."""
    _call("move_pages", 0, count, pages, nodes, status, 0)


def _mask(nodes: Iterable[int]) -> ctypes.Array[ctypes.c_uint64]:
    mask = _Mask()
    for node in nodes:
        mask[node // 64] |= 1 << node % 64
    return mask


def _call(name: str, *arguments: object) -> int:
    # A 32-bit Python on a 64-bit kernel would need other numbers.
    supported = sys.platform == "linux" and sys.maxsize > 1 << 32
    if not supported or not (numbers := SYSCALLS.get(os.uname().machine)):
        raise os_error(errno.ENOSYS)
    values = [ctypes.c_long(a) if isinstance(a, int) else a for a in (numbers[name], *arguments)]
    result: int = ctypes.CDLL(None, use_errno=True).syscall(*values)
    if result < 0:
        raise os_error(ctypes.get_errno())
    return result
