"""Makes another machine stand in for this one."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

from topomap.binding import apply as applying
from topomap.binding.apply import Applier, change_environment
from topomap.binding.pool import WorkerPool
from topomap.decision import state
from topomap.decision.launchers import rank_variables
from topomap.discovery.load import load
from topomap.discovery.machine import Machine
from topomap.model.errors import Notices
from topomap.model.network import NIC_VARIABLES
from topomap.placement.values import Placement
from topomap.testing.builder import BuiltMachine
from topomap.vendors import visibility_variables

_OWN = ("TOPOMAP_LOCALITY", "TOPOMAP_DISABLE", "TOPOMAP_LOG", "TOPOMAP_OPTIONS")
_SETTINGS = (*_OWN, "NCCL_TOPO_FILE", *NIC_VARIABLES)


class _Recorder(Applier):
    def __init__(self, placements: list[Placement]) -> None:
        self.placements = placements
        self.found: dict[str, str | None] = {}  # the variables that it has changed, as they were

    def check(self, machine: Machine) -> None:
        pass

    def bind(self, placement: Placement, notices: Notices) -> Placement:
        self.placements.append(placement._replace(applied=True))
        return self.placements[-1]

    def set_policy(self, policy: str, placement: Placement, notices: Notices) -> bool:
        return True

    def export(self, changes: Mapping[str, str | None]) -> None:
        self.found |= {name: os.environ.get(name) for name in changes.keys() - self.found}
        change_environment(changes)

    def pools(self) -> None:
        return None

    def save_masks(self) -> Callable[[], None]:
        return lambda: None

    save_policy = save_masks


@contextlib.contextmanager
def stand_in(
    machine: Machine | BuiltMachine | str | os.PathLike[str],
    bindings: list[Placement] | None = None,
) -> Iterator[list[Placement]]:
    """Within the block, `topomap.load()` gives `machine` and bindings are noted, not applied.

    Yields the noted placements, in `bindings` if given. The variables that choose GPUs and ranks
    start as the machine's own; those set within the block count.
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
        recorder.export(own)
        for target, substitute in {
            "discovery.load.open_live": lambda: source._replace(env=dict(os.environ)),
            "binding.apply.APPLIER": recorder,
            "binding.pool.WorkerPool.__init__": start_and_note,
        }.items():
            undo.enter_context(mock.patch(f"topomap.{target}", substitute))
        yield noted
