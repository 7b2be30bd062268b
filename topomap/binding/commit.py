"""Commits a binding to this process, and takes it back, in whatever order bindings end."""

import _thread
import os
import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Self

from topomap.binding import apply as applying
from topomap.binding.apply import Applier
from topomap.binding.log import log, signed
from topomap.decision import state
from topomap.decision.request import Binding
from topomap.model.errors import BindError, Notice, Notices, TopomapWarning
from topomap.sysfs.process import openmp_libraries

if TYPE_CHECKING:
    from topomap.binding.thread_pools import Change

# Masks and variables belong to the whole process, so one thread changes them at a time.
lock: Any = _thread.RLock()  # not from threading, which `pin()` need not import
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lock._at_fork_reinit)
_open: list["Commit"] = []  # the blocks that bind the whole process, oldest first
_waiting: list[Callable[[], object]] = []


class Commit:
    """Binds this process and exports its variables. Leaving the block undoes that, unless kept.

    `placement` is as the kernel has it, and `warnings` say what failed. With `strict`, a failure
    is raised instead, and the process is as it was. A process that is about to exec has no pools.
    """

    def __init__(
        self,
        binding: Binding,
        strict: bool = False,
        applier: Applier | None = None,
        has_pools: bool = True,
    ) -> None:
        self._applier = applier = applier or applying.APPLIER
        self.placement, self.warnings = binding.placement, Notices()
        self._by = _thread.get_ident()
        self._policy_set: str | None = None
        self._resized: list[list[Change]] = []  # also those of older blocks that have ended
        with lock:
            names = () if binding.is_thread else (*binding.variables, *state.VARIABLES)
            self._env = {name: os.environ.get(name) for name in names}
            self._masks = applier.save_masks() if binding.binds and not binding.is_thread else None
            self._thread = applier.save_thread() if binding.binds and binding.is_thread else None
            self._policy = applier.save_policy() if binding.memory else None
            self._is_open = True
            if not binding.is_thread:
                self.warnings.extend(self._overlaps())
                _open.append(self)
            try:
                self._apply(binding, has_pools)
                if strict:
                    raise_faults(self.warnings)
                actual = binding.actual(self.placement)
                log(
                    actual,
                    self.warnings,
                    policy=self._policy_set,
                    is_job=binding.is_job,
                    is_thread=binding.is_thread,
                )
            except BaseException:
                self.__exit__()
                raise

    def _overlaps(self) -> Iterator[Notice]:
        for other in _open:
            cpus = other.placement.cpus
            both_bind = self._masks and other._masks
            if both_bind and other._by != self._by and cpus != self.placement.cpus:
                yield Notice(
                    "blocks-overlap",
                    f"another thread is in a block that pinned the process to CPUs {cpus}, and is "
                    "moved too; to pin each thread for itself, give thread=True",
                )
                return

    def _apply(self, binding: Binding, has_pools: bool) -> None:
        applier, notices = self._applier, self.warnings
        if binding.binds:
            pools = applier.pools(binding.is_thread) if has_pools else None
            self.placement = applier.bind(self.placement, notices, binding.is_thread)
            if pools and self.placement.applied:
                narrows = bool(binding.unbound and binding.unbound.cpus - self.placement.cpus)
                self._resized = [pools.fit(self.placement, narrows, binding.counts, notices)]
        if binding.memory and applier.set_policy(binding.memory, self.placement, notices):
            self._policy_set = binding.memory
        if binding.is_thread:
            return
        places = binding.variables.get("OMP_PLACES")
        if places and places != os.environ.get("OMP_PLACES") and openmp_libraries():
            notices.add(
                "omp-unset",
                "OpenMP has loaded, and read its variables, so its threads get no cores of their "
                "own; pin before that, or use `topomap run --omp`",
            )
        applier.export(binding.variables)
        applier.export(binding.state(self.placement, os.environ, os.getpid()))

    def keep(self) -> Self:
        """The binding is for good."""
        with lock:
            self._is_open = False
            if self in _open:
                _open.remove(self)
        return self

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        with lock:
            if not self._is_open:
                return
            self._is_open = False
            if self._policy:  # A policy belongs to this thread alone.
                self._policy()
            if self not in _open:  # It is a thread's binding.
                # A block that has since moved the whole process will put this thread back here.
                if self._thread and not self._thread():
                    after_blocks(self._thread)
                self._give_back(self._resized)
                return
            later = _open[_open.index(self) + 1 :]
            _open.remove(self)
            if later:  # Another thread's block is still open, and will put back what this found.
                later[0]._env |= self._env
                later[0]._masks = self._masks or later[0]._masks
                later[0]._resized += (
                    [c for c in each if not c.pool.per_thread] for each in self._resized
                )
                self._give_back([[c for c in each if c.pool.per_thread] for each in self._resized])
                return
            if self._masks:
                self._masks()
            self._give_back(self._resized)
            self._applier.export(self._env)
            while _waiting and not _open:
                _waiting.pop()()

    @staticmethod
    def _give_back(resized: "list[list[Change]]") -> None:
        for changes in filter(None, resized):
            from topomap.binding.thread_pools import give_back

            give_back(changes)


def after_blocks(action: Callable[[], object]) -> None:
    """If a block is open, have this done once the last has ended and put back what it found."""
    with lock:
        if _open and action not in _waiting:
            _waiting.append(action)


def raise_faults(notices: Notices) -> None:
    """What `strict` means: a warning is an error, unless it is only advice."""
    if notices.faults:
        raise BindError("; ".join(notice.message for notice in notices.faults))


def warn(notices: Notices, depth: int) -> None:
    """For the library. `depth` is how many calls lie between the user's code and this one."""
    for notice in notices:
        warnings.warn(signed(notice.message), TopomapWarning, stacklevel=depth)
