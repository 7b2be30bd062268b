"""The calls that change this process."""

import os
import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING

from topomap.binding import affinity, record
from topomap.binding.memory import policy_restorer, set_memory_policy
from topomap.decision.state import PLACEMENT
from topomap.discovery.machine import Machine
from topomap.discovery.source import current_cpus
from topomap.model.errors import BindError, Notices
from topomap.placement.values import Placement

if TYPE_CHECKING:
    from topomap.binding.pools import Pools


class Applier:
    """Changes the process. `topomap.testing` has one that only records."""

    def check(self, machine: Machine) -> None:
        if not machine.is_live:
            raise BindError("cannot bind to a machine that is not this one")
        if sys.platform != "linux":
            raise BindError(f"binding needs Linux, and this is {sys.platform}")

    def bind(self, placement: Placement, notices: Notices) -> Placement:
        """Returns the placement as the kernel has it."""
        cpus = placement.cpus
        try:
            actual = affinity.bind_process(os.getpid(), cpus)
        except OSError as error:
            notices.add("bind-failed", f"could not bind to CPUs {cpus}: {error.strerror}")
            return placement._replace(applied=False)
        if actual != cpus:
            notices.add("bind-narrowed", f"asked for CPUs {cpus}, but the kernel gave {actual}")
        return placement._replace(cpus=actual, applied=True)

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
            record.update()

    def pools(self) -> "Pools | None":
        from topomap.binding.pools import Pools  # `run` has none, since it becomes its command.

        return Pools()

    def save_masks(self) -> Callable[[], None]:
        """A function that puts every thread's present mask back."""
        return partial(affinity.restore_masks, affinity.thread_masks(os.getpid()), current_cpus())

    def save_policy(self) -> Callable[[], None]:
        return policy_restorer()


APPLIER = Applier()


def change_environment(changes: Mapping[str, str | None]) -> None:
    for name, value in changes.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
