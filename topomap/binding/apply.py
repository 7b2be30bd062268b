"""The calls that change this process: its masks, its memory policy and its variables."""

import os
import sys
import threading
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from topomap.binding import masks, state_file
from topomap.binding.memory import policy_restorer, set_memory_policy
from topomap.decision.request import Binding
from topomap.discovery.machine import Machine
from topomap.environ.state import PLACEMENT
from topomap.model.cpuset import CpuSet
from topomap.model.errors import BindError, Notices
from topomap.placement.values import Placement
from topomap.sysfs.own_mask import current_cpus, thread_bindings

if TYPE_CHECKING:
    from topomap.binding.thread_pools import Pools

# `_this_thread.placement` is the last placement that a thread was given with `thread=True`.
_this_thread = threading.local()


class Applier:
    """Changes the process. `topomap.testing` has a subclass that only notes what it would do."""

    def check(self, machine: Machine) -> None:
        """Raise BindError unless this process can be bound on `machine`."""
        if not machine.is_live:
            raise BindError(
                "cannot bind to a machine that is not this one; with a recording, use `topomap "
                "plan` or --dry-run"
            )
        if sys.platform != "linux":
            raise BindError(f"binding needs Linux, and this is {sys.platform}")

    def bind(self, placement: Placement, notices: Notices, thread: bool = False) -> Placement:
        """Move the process, or only the calling thread, to the placement's CPUs.

        Return the placement with the CPUs that the kernel gave. If the kernel refuses, add a
        warning, and return the placement with `applied` false.
        """
        cpus = placement.cpus
        try:
            actual = masks.bind_thread(cpus) if thread else masks.bind_own_process(cpus)
        except OSError as error:
            notices.add("bind-failed", f"could not bind to CPUs {cpus}: {error.strerror}")
            return placement._replace(applied=False)
        if actual != cpus:
            notices.add("bind-narrowed", f"asked for CPUs {cpus}, but the kernel gave {actual}")
        placement = placement._replace(cpus=actual, applied=True)
        if thread:
            _this_thread.placement = placement
        return placement

    def of_thread(self) -> Placement | None:
        """Return the calling thread's own placement, or None if it has none or has moved since."""
        placement: Placement | None = getattr(_this_thread, "placement", None)
        if placement and placement.cpus == current_cpus() and placement.cpus in thread_bindings():
            return placement
        return None

    def noted_binding(self) -> tuple[CpuSet, int, str | None, tuple[int, ...]] | None:
        """Return None, so that `current_binding` asks the kernel. A stand-in returns the answer."""
        return None

    def set_policy(self, policy: str, placement: Placement, notices: Notices) -> bool:
        """Give the calling thread a memory policy for the placement's nodes.

        Return whether that worked. A failure adds a warning.
        """
        try:
            set_memory_policy(policy, placement.memory_nodes)
        except BindError as error:
            notices.add("memory-policy", str(error))
            return False
        return True

    def export(self, changes: Mapping[str, str | None]) -> None:
        """Change the environment's variables, and keep the state file in step with them."""
        change_environment(changes)
        if PLACEMENT in changes:
            state_file.update()

    def pools(self, binding: Binding, is_block: bool) -> "Pools | None":
        """Return the object that fits the loaded libraries' thread pools to the binding."""
        # This is a large feature, which `run` does not use, since its command has yet to start.
        from topomap.binding.thread_pools import Pools

        return Pools(binding, is_block)

    def save_masks(self) -> Callable[[], None]:
        """Return a function that puts every thread's present mask back."""
        return masks.masks_restorer()

    def save_thread(self) -> Callable[[], bool]:
        """Return a function that puts the calling thread's present mask and placement back.

        If the whole process has been moved since, that function leaves the mask, and returns False.
        """
        restore_mask = masks.thread_restorer()
        placement = getattr(_this_thread, "placement", None)
        attributes = vars(_this_thread)  # These stay this thread's, whichever thread restores them.

        def restore() -> bool:
            attributes["placement"] = placement
            return restore_mask()

        return restore

    def save_policy(self) -> Callable[[], None]:
        """Return a function that puts the calling thread's present memory policy back."""
        return policy_restorer()


APPLIER = Applier()


def change_environment(changes: Mapping[str, str | None]) -> None:
    """Set these variables in `os.environ`. A value of None unsets its variable."""
    for name, value in changes.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
