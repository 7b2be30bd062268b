"""What a binding leaves in the environment, for the process itself and its descendants."""

import json
import os
from collections.abc import Mapping

from topomap.discovery.source import APPLIED_CPUS, FOUND_CPUS
from topomap.model.address import PciAddress
from topomap.model.cpuset import CpuSet
from topomap.model.reader import visibility
from topomap.placement.launchers import LAUNCHERS
from topomap.placement.values import Placement
from topomap.placement.variables import Changes

PLACEMENT = "TOPOMAP_PLACEMENT"
VARIABLES = (PLACEMENT, FOUND_CPUS, APPLIED_CPUS, "TOPOMAP_DEVICE", "TOPOMAP_DEVICE_INDEX")


def change_environment(changes: Mapping[str, str | None]) -> None:
    for name, value in changes.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def state_variables(placement: Placement, found: CpuSet) -> Changes:
    state = json.dumps(
        {"placement": placement.as_json(), "worker": _worker()}, separators=(",", ":")
    )
    masks = {FOUND_CPUS: str(found), APPLIED_CPUS: str(placement.cpus)} if placement.applied else {}
    return {PLACEMENT: state, **masks}


def _worker() -> dict[str, str]:
    """The variables that tell one worker from the next."""
    ranks = (launcher.rank_variable for launcher in LAUNCHERS)
    return visibility(os.environ) | {name: os.environ[name] for name in ranks if name in os.environ}


def current_placement() -> Placement | None:
    """The placement that topomap gave this process, or the worker that it is a child of."""
    try:
        state = json.loads(os.environ[PLACEMENT])
        fields = {k: tuple(v) if isinstance(v, list) else v for k, v in state["placement"].items()}
        fields.update(cpus=CpuSet(fields["cpus"]), pci=tuple(map(PciAddress, fields["pci"])))
        placement = Placement(**{name: fields[name] for name in Placement._fields})  # type: ignore[arg-type]
        return placement if state["worker"] == _worker() else None
    except (LookupError, ValueError, TypeError, AttributeError):
        return None
