"""Puts a process back as it was before a binding, in whatever order the bindings end."""

import _thread
import os
from collections.abc import Callable
from typing import Any

from topomap.binding.apply import Applier
from topomap.decision import state
from topomap.decision.request import Binding

# Masks and variables belong to the whole process, so one thread changes them at a time.
lock: Any = _thread.RLock()  # not from threading, which `pin()` need not import
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lock._at_fork_reinit)
_open: list["Undo"] = []  # oldest first


class Undo:
    """What a binding is about to change. Make one while holding `lock`."""

    def __init__(self, binding: Binding, applier: Applier) -> None:
        self._applier = applier
        self._env = {name: os.environ.get(name) for name in (*binding.variables, *state.VARIABLES)}
        self._masks: Callable[[], None] | None = applier.save_masks() if binding.binds else None
        self._policy = applier.save_policy() if binding.memory else None
        _open.append(self)

    def forget(self) -> None:
        """The binding is for good."""
        with lock:
            _open.remove(self)

    def __call__(self) -> None:
        with lock:
            later = _open[_open.index(self) + 1 :]
            _open.remove(self)
            if self._policy:  # this thread's alone
                self._policy()
            if later:  # another thread's block is still open, and will put back what we found
                later[0]._env |= self._env
                later[0]._masks = self._masks or later[0]._masks
                return
            if self._masks:
                self._masks()
            self._applier.export(self._env)
