"""Commits a binding to this process, and takes it back, in whatever order bindings end."""

import _thread
import os
import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Self

from topomap.binding import apply as applying
from topomap.binding.apply import Applier
from topomap.binding.log import log, signed
from topomap.decision.request import Binding
from topomap.environ import state
from topomap.model.errors import BindError, Notice, Notices, TopomapWarning
from topomap.sysfs.process import openmp_libraries

if TYPE_CHECKING:
    from topomap.binding.thread_pools import Pools

# Masks and variables belong to the whole process, so one thread changes them at a time.
lock: Any = _thread.RLock()  # not from threading, which `pin()` need not import
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lock._at_fork_reinit)
_open: list["Commit"] = []  # the bindings that are yet to be undone or kept, oldest first
_waiting: list[Callable[[], object]] = []


class Commit:
    """Binds this process and exports its variables. Leaving the block undoes that, unless kept.

    `placement` is as the kernel has it, and `warnings` say what failed. With `strict`, a failure
    is raised instead, and the process is as it was. A process that is about to exec has no pools.
    `is_block` says that the caller is not going to keep the binding.
    """

    def __init__(
        self,
        binding: Binding,
        strict: bool = False,
        applier: Applier | None = None,
        has_pools: bool = True,
        is_block: bool = False,
    ) -> None:
        self._applier = applier = applier or applying.APPLIER
        self.placement, self.warnings = binding.placement, Notices()
        self._by, self._is_thread = _thread.get_ident(), binding.is_thread
        self._policy_set: str | None = None
        with lock:
            # These five put back what the binding changes. Each is empty if it changes nothing.
            names = () if binding.is_thread else (*binding.variables, *state.VARIABLES)
            self._env = {name: os.environ.get(name) for name in names}
            self._masks = applier.save_masks() if binding.binds and not binding.is_thread else None
            self._thread = applier.save_thread() if binding.binds and binding.is_thread else None
            self._policy = applier.save_policy() if binding.memory else None
            self._pools: Pools | None = None
            if has_pools and (binding.binds or binding.misleads):
                self._pools = applier.pools(binding, is_block)
            self.warnings.extend(self._overlaps())
            _open.append(self)
            try:
                self._apply(binding)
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

    def _apply(self, binding: Binding) -> None:
        applier, notices = self._applier, self.warnings
        if binding.binds:
            self.placement = applier.bind(self.placement, notices, binding.is_thread)
        if self._pools:
            self._pools.fit(binding.actual(self.placement), notices)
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
        """Make the binding last, or within a block of the process, last until that ends."""
        with lock:
            if self not in _open:
                return self
            _open.remove(self)
            if not self._is_thread and (blocks := _process_blocks(_open)):
                block = blocks[-1]
                block._env = self._env | block._env
                block._masks = block._masks or self._masks
                block._pools = block._pools or self._pools
                if block._by == self._by:
                    block._policy = block._policy or self._policy
        return self

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        """Put back what this block found. Where a later block is still open, that will do so."""
        with lock:
            if self not in _open:
                return
            later = _open[_open.index(self) + 1 :]
            _open.remove(self)
            on_this_thread = [block for block in later if block._by == self._by]
            self._end_policy(on_this_thread)
            if self._is_thread:
                self._end_thread_binding(on_this_thread)
            else:
                self._end_process_binding(_process_blocks(later))

    def _end_policy(self, later: "list[Commit]") -> None:
        if not self._policy:
            return
        if heir := next((block for block in later if block._policy), None):
            heir._policy = self._policy
        else:
            self._policy()

    def _end_thread_binding(self, later: "list[Commit]") -> None:
        if heir := next((block for block in later if block._is_thread), None):
            heir._thread, heir._pools = self._thread or heir._thread, self._pools or heir._pools
            return
        # A block that has since moved the whole process will put this thread back where it was.
        if self._thread and not self._thread():
            after_blocks(self._thread)
        if self._pools:
            self._pools.restore()

    def _end_process_binding(self, later: "list[Commit]") -> None:
        if later:
            heir = later[0]
            heir._env |= self._env
            heir._masks, heir._pools = self._masks or heir._masks, self._pools or heir._pools
            return
        if self._masks:
            self._masks()
        self._applier.export(self._env)
        if self._pools:
            self._pools.restore()
        while _waiting and not _process_blocks(_open):
            _waiting.pop()()


def _process_blocks(blocks: list[Commit]) -> list[Commit]:
    return [block for block in blocks if not block._is_thread]


def after_blocks(action: Callable[[], object]) -> None:
    """If a block is open, have this done once the last has ended and put back what it found."""
    with lock:
        if _process_blocks(_open) and action not in _waiting:
            _waiting.append(action)


def raise_faults(notices: Notices) -> None:
    """What `strict` means: a warning is an error, unless it is only advice."""
    if notices.faults:
        raise BindError("; ".join(notice.message for notice in notices.faults))


def warn(notices: Notices, depth: int) -> None:
    """For the library. `depth` is how many calls lie between the user's code and this one."""
    for notice in notices:
        warnings.warn(signed(notice.message), TopomapWarning, stacklevel=depth)
