"""The calls that change this process."""

import _thread
import os
import sys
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

_own = _thread._local()  # Its `placement` is the last that the thread was given for itself.


class Applier:
    """Changes the process. `topomap.testing` has one that only records."""

    def check(self, machine: Machine) -> None:
        if not machine.is_live:
            raise BindError("cannot bind to a machine that is not this one")
        if sys.platform != "linux":
            raise BindError(f"binding needs Linux, and this is {sys.platform}")

    def bind(self, placement: Placement, notices: Notices, thread: bool = False) -> Placement:
        """The process, or the calling thread. Returns the placement as the kernel has it."""
        cpus = placement.cpus
        try:
            actual = (masks.bind_thread if thread else masks.bind_own_process)(cpus)
        except OSError as error:
            notices.add("bind-failed", f"could not bind to CPUs {cpus}: {error.strerror}")
            return placement._replace(applied=False)
        if actual != cpus:
            notices.add("bind-narrowed", f"asked for CPUs {cpus}, but the kernel gave {actual}")
        placement = placement._replace(cpus=actual, applied=True)
        if thread:
            _own.placement = placement
        return placement

    def of_thread(self) -> Placement | None:
        """The calling thread's own placement, unless it has been moved since."""
        own: Placement | None = getattr(_own, "placement", None)
        return own if own and own.cpus == current_cpus() and own.cpus in thread_bindings() else None

    def noted_binding(self) -> tuple[CpuSet, int, str | None, tuple[int, ...]] | None:
        """What `current_binding` is to give in place of the kernel's answer, if anything."""
        return None

    def set_policy(self, policy: str, placement: Placement, notices: Notices) -> bool:
        try:
            set_memory_policy(policy, placement.memory_nodes)
        except BindError as error:
            notices.add("memory-policy", str(error))
            return False
        return True

    def export(self, changes: Mapping[str, str | None]) -> None:
        change_environment(changes)
        if PLACEMENT in changes:
            state_file.update()

    def pools(self, binding: Binding, is_block: bool) -> "Pools | None":
        # `run` needs no such import, since it becomes its command.
        from topomap.binding.thread_pools import Pools

        return Pools(binding, is_block)

    def save_masks(self) -> Callable[[], None]:
        """A function that puts every thread's present mask back."""
        return masks.masks_restorer()

    def save_thread(self) -> Callable[[], bool]:
        """A function that puts this thread back, unless the whole process has been moved since."""
        restore_mask, placement = masks.thread_restorer(), getattr(_own, "placement", None)
        own = vars(_own)

        def restore() -> bool:
            own["placement"] = placement
            return restore_mask()

        return restore

    def save_policy(self) -> Callable[[], None]:
        return policy_restorer()


APPLIER = Applier()


def change_environment(changes: Mapping[str, str | None]) -> None:
    for name, value in changes.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
