"""Lets another thread have something done on the main one."""

import ctypes
import os
from collections import deque
from collections.abc import Callable


class _Errands(deque[Callable[[], object]]):
    """Python's queue of pending calls takes a C function that returns 0, or -1 for an exception.

    PyObject_IsTrue is one, and calls `__bool__`. A ctypes callback would swallow a Ctrl-C.
    """

    def __bool__(self) -> bool:
        while len(self):
            self.popleft()()
        return False


_errands = _Errands()
os.register_at_fork(after_in_child=_errands.clear)


def soon(action: Callable[[], object]) -> None:
    """The main thread calls `action` before it next runs Python code, as it would a handler."""
    _errands.append(action)
    ctypes.pythonapi.Py_AddPendingCall(ctypes.pythonapi.PyObject_IsTrue, ctypes.py_object(_errands))
