"""Makes another machine stand in for this one."""

import contextlib
import os
from collections.abc import Iterator

from topomap.binding import job, state
from topomap.discovery.load import load, stand_ins
from topomap.discovery.reader import Discovery
from topomap.model.machine import Machine
from topomap.model.reader import VISIBILITY_VARIABLES
from topomap.placement.launchers import LAUNCHERS
from topomap.placement.values import Placement
from topomap.testing.builder import BuiltMachine

_CLEARED = (
    *VISIBILITY_VARIABLES,
    *state.VARIABLES,
    *(launcher.rank_variable for launcher in LAUNCHERS),
    *("TOPOMAP_LOCALITY", "TOPOMAP_DISABLE", "NCCL_TOPO_FILE"),
)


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
    assert isinstance(machine.reader, Discovery)
    own = dict.fromkeys(_CLEARED) | dict(machine.reader.context.env)
    before, noted = {name: os.environ.get(name) for name in own}, job.noted
    state.change_environment(own)
    stand_ins.append(machine.reader)
    job.noted = [] if bindings is None else bindings
    try:
        yield job.noted
    finally:
        job.noted = noted
        stand_ins.pop()
        state.change_environment(before)
