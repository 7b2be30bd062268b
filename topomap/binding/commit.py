"""Commits a binding to this process, and takes it back, in whatever order bindings end.

A commit saves the steps that would undo it, and is *open* until it is kept or undone. `pin()` keeps
its commit at once. The commit of `pinned()` is a *block*, which stays open until its `with` ends.

Blocks in different threads or generators need not end in the reverse order of their start. So
there is one rule: **while another open block has charge of the same thing, a commit that closes
hands its undo steps over to that block, its heir.** Of two steps that put back the same thing, the
heir keeps the older. The last block to end thus restores what the first one found.

    The commit is    Its heir is                               Without an heir, its steps are
    undone           the next block that bound the same        run
                     process or the same single thread
    kept             the latest block of the whole process     dropped

A memory policy belongs to one thread, so that step passes only between commits of the same thread.
A commit for a single thread has no heir if it is kept.
"""

import _thread
import os
import threading
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from topomap.binding import apply as applying
from topomap.binding.apply import Applier
from topomap.binding.log import log, signed
from topomap.decision.request import Binding
from topomap.environ import state
from topomap.model.errors import BindError, Notices, TopomapWarning
from topomap.sysfs.process import openmp_libraries

if TYPE_CHECKING:
    from topomap.binding.thread_pools import Pools

# Masks and variables belong to the whole process, so one thread changes them at a time. The lock is
# for the kernel's threads, and gevent would turn a `threading.RLock` into a lock for coroutines.
lock: Any = _thread.RLock()
if hasattr(os, "register_at_fork"):  # A forked child lacks the thread that would release the lock.
    os.register_at_fork(after_in_child=lock._at_fork_reinit)

_open: list["Commit"] = []  # oldest first
_after_last_block: list[Callable[[], object]] = []  # the actions given to `after_blocks`


class _Undo(NamedTuple):
    """The steps that undo a commit, apart from its memory policy. Any of them may be missing."""

    variables: dict[str, str | None]  # the earlier values, with None for a variable that was unset
    restore_masks: Callable[[], object] | None  # It is for one thread if the binding was.
    pools: "Pools | None"

    def filled_from(self, newer: Self) -> "_Undo":
        """Return these steps, and those of `newer` that put back something else."""
        return _Undo(
            variables=newer.variables | self.variables,
            restore_masks=self.restore_masks or newer.restore_masks,
            pools=self.pools or newer.pools,
        )


class Commit:
    """Binds this process and exports its variables. Leaving a `with` undoes that, unless kept.

    Afterwards, `placement` has the CPUs that the kernel gave, and `warnings` say what failed.

    strict     raise BindError for a failure, and leave the process as it was
    applier    what makes the changes, in place of `apply.APPLIER`
    has_pools  False leaves thread pools alone, for a process that is about to exec
    is_block   the caller is not going to keep the binding
    """

    def __init__(
        self,
        binding: Binding,
        strict: bool = False,
        applier: Applier | None = None,
        has_pools: bool = True,
        is_block: bool = False,
    ) -> None:
        self.placement = binding.placement
        self.warnings = Notices()
        self._applier = applier or applying.APPLIER
        self._made_by = threading.get_ident()
        self._bound_thread = self._made_by if binding.is_thread else None  # None: the whole process
        with lock:
            self._restore_policy = self._applier.save_policy() if binding.memory else None
            self._undo = self._save(binding, has_pools, is_block)
            self._warn_of_overlap()
            _open.append(self)
            try:
                self._apply(binding, strict)
            except BaseException:
                self.__exit__()
                raise

    def _save(self, binding: Binding, has_pools: bool, is_block: bool) -> _Undo:
        """Return the steps that will undo a binding that is about to be applied."""
        variables = {}
        if not binding.is_thread:
            names = (*binding.variables, *state.VARIABLES)
            variables = {name: os.environ.get(name) for name in names}
        restore_masks: Callable[[], object] | None = None
        if binding.binds and binding.is_thread:
            restore_masks = self._applier.save_thread()
        elif binding.binds:
            restore_masks = self._applier.save_masks()
        pools = None
        if has_pools and (binding.binds or binding.mask_overstates_threads):
            pools = self._applier.pools(binding, is_block)
        return _Undo(variables, restore_masks, pools)

    def _warn_of_overlap(self) -> None:
        """Warn if this commit moves the process away from where another thread's block put it."""
        if self._bound_thread is not None or not self._undo.restore_masks:
            return
        for block in _process_blocks():
            cpus = block.placement.cpus
            is_another_threads = block._made_by != self._made_by
            if is_another_threads and block._undo.restore_masks and cpus != self.placement.cpus:
                self.warnings.add(
                    "blocks-overlap",
                    "this also moves another thread, whose pinned() block had put the process on "
                    f"CPUs {cpus}; to give each thread its own cores, pass thread=True",
                )
                return

    def _apply(self, binding: Binding, strict: bool) -> None:
        """Set the mask, the pools' sizes, the memory policy and the variables, and log that."""
        applier = self._applier
        if binding.binds:
            self.placement = applier.bind(self.placement, self.warnings, binding.is_thread)
        actual = binding.actual(self.placement)
        if self._undo.pools:
            self._undo.pools.fit(actual, self.warnings)
        policy = None
        if binding.memory and applier.set_policy(binding.memory, self.placement, self.warnings):
            policy = binding.memory
        if not binding.is_thread:
            self._export(binding)
        if strict:
            raise_faults(self.warnings)
        log(
            actual, self.warnings, policy=policy, is_job=binding.is_job, is_thread=binding.is_thread
        )

    def _export(self, binding: Binding) -> None:
        """Export the binding's variables, and then the state that descendants read."""
        places = binding.variables.get("OMP_PLACES")
        if places and places != os.environ.get("OMP_PLACES") and openmp_libraries():
            self.warnings.add(
                "omp-unset",
                "omp=True comes too late: OpenMP has already loaded, so its threads get no cores "
                "of their own; pin before the import that loads it, or use `topomap run --omp`",
            )
        self._applier.export(binding.variables)
        self._applier.export(binding.state(self.placement, os.environ, os.getpid()))

    def keep(self) -> Self:
        """Make the binding last, and return self. Within a block, it lasts until the block ends."""
        with lock:
            if self not in _open:
                return self
            _open.remove(self)
            blocks = _process_blocks()
            if blocks and self._bound_thread is None:
                heir = blocks[-1]
                heir._undo = heir._undo.filled_from(self._undo)
                if heir._made_by == self._made_by and not heir._restore_policy:
                    heir._restore_policy = self._restore_policy
        return self

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        """Undo the binding, unless it has been kept."""
        with lock:
            if self not in _open:
                return
            later = _open[_open.index(self) + 1 :]
            _open.remove(self)

            if self._restore_policy:
                of_this_thread = [block for block in later if block._made_by == self._made_by]
                heirs = [block for block in of_this_thread if block._restore_policy]
                if heirs:
                    heirs[0]._restore_policy = self._restore_policy
                else:
                    self._restore_policy()

            heirs = [block for block in later if block._bound_thread == self._bound_thread]
            if heirs:
                heirs[0]._undo = self._undo.filled_from(heirs[0]._undo)
            elif self._bound_thread is None:
                _restore_process(self._undo, self._applier)
            else:
                _restore_thread(self._undo)


def _restore_process(undo: _Undo, applier: Applier) -> None:
    """Run a block's undo steps and, if it was the last, the actions that waited for it."""
    if undo.restore_masks:
        undo.restore_masks()
    applier.export(undo.variables)
    if undo.pools:
        undo.pools.restore()
    while _after_last_block and not _process_blocks():
        action = _after_last_block.pop()
        action()


def _restore_thread(undo: _Undo) -> None:
    """Run the undo steps of a block that bound a single thread."""
    if undo.restore_masks:
        is_restored = undo.restore_masks()
        if not is_restored:
            # The whole process has been moved since. If a block did that, its end will bring back
            # the mask that is being undone here, so this step must run again afterwards.
            after_blocks(undo.restore_masks)
    if undo.pools:
        undo.pools.restore()


def _process_blocks() -> list[Commit]:
    """Return the open commits that are for the whole process, oldest first."""
    return [block for block in _open if block._bound_thread is None]


def after_blocks(action: Callable[[], object]) -> None:
    """Have `action` called once the last open block of the whole process has been undone.

    If no such block is open, the action is never called.
    """
    with lock:
        if _process_blocks() and action not in _after_last_block:
            _after_last_block.append(action)


def raise_faults(notices: Notices) -> None:
    """Raise BindError if any warning is more than advice. This is what `strict` means."""
    if notices.faults:
        raise BindError("; ".join(notice.message for notice in notices.faults))


def warn(notices: Notices, depth: int) -> None:
    """Issue each notice as a TopomapWarning that points to the user's line.

    `depth` is the `stacklevel`: 3 if the user's code called the function that calls this one.
    """
    for notice in notices:
        warnings.warn(signed(notice.message), TopomapWarning, stacklevel=depth)
