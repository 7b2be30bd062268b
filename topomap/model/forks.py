"""Lets a forked child use topomap even if another thread of its parent was importing a part of it.

topomap imports most of its modules on first use. Python locks each module while it is imported, and
a child inherits those locks, but not the thread that would release them.
"""

import _thread
import os
import sys
from typing import Any


def restart_imports_after_fork() -> None:
    """Arrange that every forked child forgets the imports that other threads had under way."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_forget_unfinished_imports)


def _forget_unfinished_imports() -> None:
    """Drop the modules that another thread was importing, so that the child imports them anew.

    Only topomap's modules and the standard library's are dropped. Others are not ours to touch.
    """
    locks: dict[str, Any] = getattr(sys.modules.get("_frozen_importlib"), "_module_locks", {})
    for name, reference in list(locks.items()):
        package = name.partition(".")[0]
        is_ours = package == "topomap" or package in sys.stdlib_module_names
        if is_ours and getattr(reference(), "owner", None) != _thread.get_ident():
            locks.pop(name, None)
            spec = getattr(sys.modules.get(name), "__spec__", None)
            if getattr(spec, "_initializing", False):
                del sys.modules[name]
