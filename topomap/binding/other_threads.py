"""Has the other Python threads run a function, for settings that each thread keeps for itself.

The main thread is reached through Python's queue of pending calls. The others are reached from
Python 3.12 on, through `sys.monitoring`, which can watch just the function that a thread is in.
"""

import _thread
import contextlib
import ctypes
import os
import sys
import threading
from collections import deque
from collections.abc import Callable
from functools import cache
from types import CodeType
from typing import Any, NamedTuple

Action = Callable[[], object]
_monitoring: Any = getattr(sys, "monitoring", None)
_UNRESERVED_TOOLS = (4, 3)  # Python keeps the other numbers for debuggers, profilers and the like.


def on_other_threads(action: Action) -> None:
    """Have each other thread call `action` as it next runs Python code. This does not wait.

    A thread that sleeps through several requests may carry out only the last.
    """
    main = threading.main_thread().ident
    for thread, frame in sys._current_frames().items():
        if thread == _thread.get_ident():
            continue
        if thread == main:
            _for_main_thread.append(action)
            queue = ctypes.py_object(_for_main_thread)
            ctypes.pythonapi.Py_AddPendingCall(ctypes.pythonapi.PyObject_IsTrue, queue)
        elif (tool := _tool()) is not None:
            _errands[thread] = _Errand(frame.f_code, action)
            events = _monitoring.events.LINE | _monitoring.events.PY_RETURN
            _monitoring.set_local_events(tool, frame.f_code, events)


def _call(action: Action) -> None:
    with contextlib.suppress(Exception):  # It would surface in the program's own code.
        action()


class _PendingCalls(deque[Action]):
    """Python's queue of pending calls takes a C function that returns 0, or -1 for an exception.

    PyObject_IsTrue is one, and calls `__bool__`. A ctypes callback would swallow a Ctrl-C.
    """

    def __bool__(self) -> bool:
        while len(self):
            _call(self.popleft())
        return False


class _Errand(NamedTuple):
    code: CodeType  # the function that the thread was in
    action: Action


_for_main_thread = _PendingCalls()
_errands: dict[int, _Errand] = {}  # by thread


@cache
def _tool() -> int | None:
    """Register with `sys.monitoring`. Returns None if this Python lacks it, or has no room."""
    if not _monitoring:
        return None
    for tool in _UNRESERVED_TOOLS:
        if _monitoring.get_tool(tool) is None:
            _monitoring.use_tool_id(tool, "topomap")
            for event in (_monitoring.events.LINE, _monitoring.events.PY_RETURN):
                _monitoring.register_callback(tool, event, _run_errand)
            return tool
    return None


def _run_errand(code: CodeType, *details: object) -> None:
    """Called on any thread that runs a watched function. The watch ends once none waits there."""
    errand = _errands.pop(_thread.get_ident(), None)
    if all(other.code is not code for other in list(_errands.values())):
        _monitoring.set_local_events(_tool(), code, 0)
    if errand:
        _call(errand.action)


os.register_at_fork(after_in_child=_for_main_thread.clear)
os.register_at_fork(after_in_child=_errands.clear)
