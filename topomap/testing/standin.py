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
from topomap.launch.pool import WorkerPool
from topomap.model.cpuset import CpuSet
from topomap.model.errors import Notices
from topomap.model.network import NIC_VARIABLES
from topomap.placement.values import Placement
from topomap.testing.builder import BuiltMachine
from topomap.vendors import visibility_variables

_OWN = ("TOPOMAP_LOCALITY", "TOPOMAP_DISABLE", "TOPOMAP_LOG", "TOPOMAP_OPTIONS")
_SETTINGS = (*_OWN, "NCCL_TOPO_FILE", state.PYOPENCL_CTX, *NIC_VARIABLES)


class Noted(Placement):
    """A placement that would have been applied. It equals the plain one."""

    thread: bool = False  # It was for one thread, and not the whole process.
    policy: str | None = None  # the memory policy, for its `memory_nodes`


class _Recorder(Applier):
    def __init__(self, placements: list[Placement]) -> None:
        self.placements = placements
        self.threads: dict[threading.Thread, Placement | None] = {}
        self.process: Placement | None = None
        self.policies: dict[threading.Thread, tuple[str, tuple[int, ...]]] = {}
        self.found: dict[str, str | None] = {}  # the variables that it has changed, as they were

    def check(self, machine: Machine) -> None:
        pass

    def bind(self, placement: Placement, notices: Notices, thread: bool = False) -> Placement:
        self.placements.append(noted := Noted(*placement._replace(applied=True)))
        noted.thread = thread
        self.process = self.process if thread else noted
        # A binding of the process moves every thread.
        self.threads = {**self.threads, threading.current_thread(): noted} if thread else {}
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
        self.found |= {name: os.environ.get(name) for name in changes.keys() - self.found}
        change_environment(changes)

    def pools(self, binding: Binding, is_block: bool) -> None:
        return None

    def save_masks(self) -> Callable[[], None]:
        return functools.partial(vars(self).update, threads=self.threads, process=self.process)

    def save_thread(self) -> Callable[[], bool]:
        own = {threading.current_thread(): self.of_thread()}

        def restore() -> bool:
            self.threads = self.threads | own
            return True

        return restore

    def save_policy(self) -> Callable[[], None]:
        return functools.partial(setattr, self, "policies", self.policies)

    def __reduce__(self) -> tuple[type, tuple[list[Placement]]]:
        return _Recorder, ([],)  # A pool's workers start with nothing noted.


@contextlib.contextmanager
def stand_in(
    machine: Machine | BuiltMachine | str | os.PathLike[str],
    bindings: list[Placement] | None = None,
) -> Iterator[list[Placement]]:
    """Within the block, `topomap.load()` gives `machine` and bindings are noted, not applied.

    Yields the noted placements, in `bindings` if given. Each also has `thread` and `policy`.
    The variables that choose GPUs and ranks start as the machine's own; those set within the
    block count.
    """
    if isinstance(machine, BuiltMachine):
        machine = machine.load()
    elif not isinstance(machine, Machine):
        machine = load(machine)
    source, noted = machine.source, [] if bindings is None else bindings
    start_pool = WorkerPool.__init__

    @functools.wraps(start_pool)
    def start_and_note(pool: WorkerPool, *args: Any, **kwargs: Any) -> None:
        start_pool(pool, *args, **kwargs)  # its workers note theirs in other processes
        noted.extend(p for p in pool.placements if p.applied and applying.APPLIER is recorder)

    cleared = (*visibility_variables(), *rank_variables(), *state.VARIABLES, *_SETTINGS)
    own, recorder = {**dict.fromkeys(cleared), **machine.env}, _Recorder(noted)
    with contextlib.ExitStack() as undo:
        undo.callback(change_environment, recorder.found)
        undo.callback(forget_stand_ins)
        recorder.export(own)
        for target, substitute in {
            "discovery.load.open_live": lambda: source._replace(env=dict(os.environ)),
            "binding.apply.APPLIER": recorder,
            "launch.pool.WorkerPool.__init__": start_and_note,
        }.items():
            undo.enter_context(mock.patch(f"topomap.{target}", substitute))
        yield noted
