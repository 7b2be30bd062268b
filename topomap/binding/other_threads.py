"""Has the other Python threads run a function, for settings that each thread keeps for itself.

The main thread is reached through Python's queue of pending calls. The others are reached from
Python 3.12 on, through `sys.monitoring`, which can watch just the instruction at which a thread is
going to resume. Other threads that run the same function lose next to nothing by that.
"""

import contextlib
import ctypes
import dis
import os
import sys
import threading
from collections import deque
from collections.abc import Callable
from functools import cache
from types import CodeType, FrameType
from typing import Any, NamedTuple

Action = Callable[[], object]
_monitoring: Any = getattr(sys, "monitoring", None)
_UNRESERVED_TOOLS = (4, 3)  # Python keeps the other numbers for debuggers, profilers and the like.


def on_main_thread(action: Action) -> None:
    """Have the main thread call `action` as it next runs Python code.

    If the caller is the main thread, nothing is called.
    """
    if threading.get_ident() != threading.main_thread().ident:
        _for_main_thread.append(action)
        queue = ctypes.py_object(_for_main_thread)
        ctypes.pythonapi.Py_AddPendingCall(ctypes.pythonapi.PyObject_IsTrue, queue)


def on_remaining_threads(action: Action) -> None:
    """Have every thread but the caller and the main one call `action` as it next runs Python code.

    A thread that sleeps through several requests carries out only the last. Nothing is called if
    `sys.monitoring` cannot be used.
    """
    frames = sys._current_frames()
    others = frames.keys() - {threading.get_ident(), threading.main_thread().ident}
    if not others:
        return
    tool = _tool()
    if tool is None:
        return
    for thread in others:
        frame = frames[thread]
        _errands[thread] = _Errand(code=frame.f_code, offset=_resumes_at(frame), action=action)
    for code in {frames[thread].f_code for thread in others}:
        _monitoring.set_local_events(tool, code, 0)  # This undoes any earlier DISABLE.
        _monitoring.set_local_events(tool, code, _monitoring.events.INSTRUCTION)


def _resumes_at(frame: FrameType) -> int | None:
    """Return the offset of the instruction after the one in which a thread is waiting."""
    offsets = (instruction.offset for instruction in dis.get_instructions(frame.f_code))
    waits_at = frame.f_lasti
    return next((offset for offset in offsets if offset > waits_at), None)


def _call_quietly(action: Action) -> None:
    """Call `action`, and drop any exception, which would surface in the program's own code."""
    with contextlib.suppress(Exception):
        action()


class _PendingCalls(deque[Action]):
    """A queue of actions that runs them all when its truth is tested.

    Python's queue of pending calls takes a C function that returns 0, or -1 for an exception.
    PyObject_IsTrue is such a function, and calls `__bool__`. A ctypes callback would be plainer,
    but would swallow a Ctrl-C.
    """

    def __bool__(self) -> bool:
        while len(self):
            _call_quietly(self.popleft())
        return False


class _Errand(NamedTuple):
    """An action that waits for its thread to run again."""

    code: CodeType  # the function that the thread was in
    offset: int | None  # the instruction of that function at which the thread will resume
    action: Action


_for_main_thread = _PendingCalls()
_errands: dict[int, _Errand] = {}  # by thread


@cache
def _tool() -> int | None:
    """Register with `sys.monitoring`, and return topomap's number as a tool there.

    Return None if this Python lacks `sys.monitoring`, or other tools have taken the free numbers.
    """
    if not _monitoring:
        return None
    for tool in _UNRESERVED_TOOLS:
        if _monitoring.get_tool(tool) is None:
            _monitoring.use_tool_id(tool, "topomap")
            _monitoring.register_callback(tool, _monitoring.events.INSTRUCTION, _run_errand)
            return tool
    return None


def _run_errand(code: CodeType, offset: int) -> object:
    """Run the calling thread's errand, and stop watching instructions that no errand waits at.

    Python calls this on any thread that runs an instruction of a watched function.
    """
    if own_errand := _errands.pop(threading.get_ident(), None):
        _call_quietly(own_errand.action)
    awaited = [errand.offset for errand in list(_errands.values()) if errand.code is code]
    if not awaited:
        _monitoring.set_local_events(_tool(), code, 0)
        return None
    return None if offset in awaited else _monitoring.DISABLE


os.register_at_fork(after_in_child=_for_main_thread.clear)
os.register_at_fork(after_in_child=_errands.clear)
