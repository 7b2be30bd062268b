"""Lets the kernel keep a path inside a folder, which halves the cost of reading one."""

import contextlib
import ctypes
import os
import sys
from collections.abc import Callable

_OPENAT2 = 437  # on every architecture, since Linux 5.6
_RESOLVE_IN_ROOT = 0x10
_FEW_DESCRIPTORS = 256

if sys.platform == "linux":
    _syscall = ctypes.CDLL(None, use_errno=True).syscall
    _FLAGS = os.O_RDONLY | os.O_NONBLOCK | os.O_CLOEXEC
    _HOW = bytes((ctypes.c_uint64 * 3)(_FLAGS, 0, _RESOLVE_IN_ROOT))  # struct open_how


def opener(folder: str) -> Callable[[str], int] | None:
    """Return a function that opens paths as if `folder` were "/", or None if the kernel cannot."""
    with contextlib.suppress(OSError):
        if sys.platform == "linux":
            root = _Root(folder)
            os.close(root.open("."))  # This fails if the kernel lacks or refuses the call.
            # A program that keeps many machines must not run out of descriptors for it.
            return root.open if root.descriptor < _FEW_DESCRIPTORS else None
    return None


class _Root:
    """An open folder, inside which `openat2` resolves paths."""

    descriptor = -1

    def __init__(self, folder: str) -> None:
        self.descriptor = os.open(folder, os.O_PATH)

    def open(self, path: str) -> int:
        name = path.encode("utf-8", "surrogateescape")
        opened: int = _syscall(_OPENAT2, self.descriptor, name, _HOW, len(_HOW))
        if opened < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return opened

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        # `close` is bound early because the module `os` may be gone when Python shuts down.
        if self.descriptor >= 0:
            close(self.descriptor)
