"""Makes another machine stand in for this one."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

from topomap.binding import apply as applying
from topomap.binding.apply import Applier, change_environment
from topomap.decision.request import Binding
from topomap.discovery.load import load
from topomap.discovery.locate import forget_stand_ins
from topomap.discovery.machine import Machine
from topomap.environ import state
from topomap.environ.launchers import rank_variables
from topomap.environ.openmp import OPENMP_BINDING
from topomap.launch.pool import WorkerPool
from topomap.model.cpuset import CpuSet
from topomap.model.errors import Notices
from topomap.model.network import NIC_VARIABLES
from topomap.model.thread_libraries import COUNT_VARIABLES
from topomap.placement.values import Placement
from topomap.testing.builder import BuiltMachine
from topomap.vendors import visibility_variables

_OWN = ("TOPOMAP_LOCALITY", "TOPOMAP_DISABLE", "TOPOMAP_LOG", "TOPOMAP_OPTIONS")
_OF_THREADS = (*COUNT_VARIABLES, *OPENMP_BINDING)
_SETTINGS = (*_OWN, *_OF_THREADS, "NCCL_TOPO_FILE", state.PYOPENCL_CTX, *NIC_VARIABLES)


class Noted(Placement):
    """A placement that would have been applied. It equals the plain one."""

    thread: bool = False  # The placement was for one thread, and not for the whole process.
    policy: str | None = None  # The memory policy, which applies to its `memory_nodes`.


class _NotingApplier(Applier):
    """Notes what would have been done to the process, and changes only its variables.

    `threads` and `policies` are replaced, and never changed in place. So to save one of them, it
    is enough to keep a reference.
    """

    def __init__(self, placements: list[Placement]) -> None:
        self.placements = placements
        self.threads: dict[threading.Thread, Placement | None] = {}
        self.process: Placement | None = None
        self.policies: dict[threading.Thread, tuple[str, tuple[int, ...]]] = {}
        self.original_env: dict[str, str | None] = {}  # The changed variables, as they were.

    def check(self, machine: Machine) -> None:
        pass

    def bind(self, placement: Placement, notices: Notices, thread: bool = False) -> Placement:
        noted = Noted(**placement._replace(applied=True)._asdict())
        noted.thread = thread
        self.placements.append(noted)
        if thread:
            self.threads = self.threads | {threading.current_thread(): noted}
        else:
            self.process = noted
            self.threads = {}  # A binding of the process moves every thread.
        return noted

    def of_thread(self) -> Placement | None:
        return self.threads.get(threading.current_thread())

    def noted_binding(self) -> tuple[CpuSet, int, str | None, tuple[int, ...]]:
        placement = self.of_thread() or self.process
        cpus = placement.cpus if placement else load().allowed_cpus
        policy, nodes = self.policies.get(threading.current_thread(), (None, ()))
        return cpus, cpus.first, policy, nodes

    def set_policy(self, policy: str, placement: Placement, notices: Notices) -> bool:
        own = {threading.current_thread(): (policy, placement.memory_nodes)}
        self.policies = self.policies | own
        if isinstance(placement, Noted):
            placement.policy = policy
        return True

    def export(self, changes: Mapping[str, str | None]) -> None:
        for name in changes:
            self.original_env.setdefault(name, os.environ.get(name))
        change_environment(changes)

    def pools(self, binding: Binding, is_block: bool) -> None:
        return None

    def save_masks(self) -> Callable[[], None]:
        threads = self.threads
        process = self.process

        def restore() -> None:
            self.threads = threads
            self.process = process

        return restore

    def save_thread(self) -> Callable[[], bool]:
        own = {threading.current_thread(): self.of_thread()}

        def restore() -> bool:
            self.threads = self.threads | own
            return True

        return restore

    def save_policy(self) -> Callable[[], None]:
        policies = self.policies

        def restore() -> None:
            self.policies = policies

        return restore

    def __reduce__(self) -> tuple[type, tuple[list[Placement]]]:
        return _NotingApplier, ([],)  # A pool's workers start with nothing noted.


@contextlib.contextmanager
def stand_in(
    machine: Machine | BuiltMachine | str | os.PathLike[str],
    bindings: list[Placement] | None = None,
) -> Iterator[list[Placement]]:
    """Within the block, `topomap.load()` gives `machine` and bindings are noted, not applied.

    Yields the list of the noted placements, which is `bindings` if that is given. Each placement
    also has `thread` and `policy`. The variables that choose GPUs, ranks and threads start as the
    machine's own. Those set within the block count.

    >>> import topomap
    >>> with stand_in("example") as bindings:
    ...     _ = topomap.pin("gpu:4")
    >>> bindings[0].devices
    ('gpu:4',)
    """
    if isinstance(machine, BuiltMachine):
        machine = machine.load()
    elif not isinstance(machine, Machine):
        machine = load(machine)
    source = machine.source
    noted = [] if bindings is None else bindings
    applier = _NotingApplier(noted)
    start_pool = WorkerPool.__init__

    @functools.wraps(start_pool)
    def start_and_note(pool: WorkerPool, *args: Any, **kwargs: Any) -> None:
        # The pool's workers note their placements in other processes, so they are noted here too.
        start_pool(pool, *args, **kwargs)
        if applying.APPLIER is applier:  # Of nested stand-ins, only the innermost notes them.
            noted.extend(placement for placement in pool.placements if placement.applied)

    substitutes = {
        "topomap.discovery.load.open_live": lambda: source._replace(env=dict(os.environ)),
        "topomap.binding.apply.APPLIER": applier,
        "topomap.launch.pool.WorkerPool.__init__": start_and_note,
    }
    cleared = (*visibility_variables(), *rank_variables(), *state.VARIABLES, *_SETTINGS)
    with contextlib.ExitStack() as undo:
        undo.callback(change_environment, applier.original_env)
        undo.callback(forget_stand_ins)
        applier.export({**dict.fromkeys(cleared), **machine.env})
        for target, substitute in substitutes.items():
            undo.enter_context(mock.patch(target, substitute))
        yield noted
