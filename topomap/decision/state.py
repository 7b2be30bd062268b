"""What a binding leaves in the environment, for the process itself and its descendants."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from topomap.decision.launchers import launcher_variables
from topomap.discovery.source import APPLIED_CPUS, FOUND_CPUS
from topomap.model.address import PciAddress
from topomap.model.cpuset import CpuSet
from topomap.placement.values import Placement
from topomap.vendors import visibility

PLACEMENT, FOLLOW = "TOPOMAP_PLACEMENT", "TOPOMAP_FOLLOW"
VARIABLES = (PLACEMENT, FOLLOW, FOUND_CPUS, APPLIED_CPUS, "TOPOMAP_DEVICE", "TOPOMAP_DEVICE_INDEX")
_DEEPEST = 16  # the holders that are kept, so that the variable stays small


class Holder(NamedTuple):
    """A placement that was applied to this process or an ancestor."""

    cpus: CpuSet
    devices: tuple[str, ...]
    threads: int
    is_share: bool  # it is one of several workers', or a slice, so descendants stay within it
    pinned_by: int | None = None  # the process whose next pin() replaces it
    rank: tuple[int, int | None] | None = None  # with the size, if that is known
    gave_rank: bool = False  # as an argument, and not through a launcher
    launcher: Mapping[str, str] = {}  # the launchers' variables that it had


class State(NamedTuple):
    placement: Placement | None = None
    worker: Mapping[str, str] = {}  # the variables that tell one worker from the next
    pid: int | None = None
    holders: tuple[Holder, ...] = ()  # innermost first
    exported: Mapping[str, str] = {}  # other programs' variables that topomap set

    def same_rank(self, env: Mapping[str, str]) -> bool:
        return launcher_variables(self.worker) == launcher_variables(env)

    def same_gpus(self, env: Mapping[str, str]) -> bool:
        return visibility(self.worker) == visibility(env)

    def is_ours(self, name: str, env: Mapping[str, str]) -> bool:
        return name in self.exported and env.get(name) == self.exported[name]


def state_variables(state: State, found: CpuSet) -> dict[str, str]:
    assert state.placement is not None
    holders = [{**each._asdict(), "cpus": str(each.cpus)} for each in state.holders[:_DEEPEST]]
    document = {**state._asdict(), "placement": state.placement.as_json(), "holders": holders}
    masks = {FOUND_CPUS: str(found), APPLIED_CPUS: str(state.placement.cpus)}
    text = json.dumps(document, separators=(",", ":"))
    return {PLACEMENT: text, **(masks if state.placement.applied else {})}


def read_state(env: Mapping[str, str]) -> State:
    """An empty state, if there is none or it is damaged."""

    def fields(entry: Any, kind: Any) -> Any:
        plain = {k: tuple(v) if isinstance(v, list) else v for k, v in entry.items()}
        return {k: plain[k] for k in kind._fields if k in plain} | {"cpus": CpuSet(entry["cpus"])}

    try:
        document = json.loads(env[PLACEMENT])
        placement = fields(document["placement"], Placement)
        return State(
            Placement(**placement | {"pci": tuple(map(PciAddress, placement["pci"]))}),
            dict(document["worker"]),
            document.get("pid"),
            tuple(Holder(**fields(entry, Holder)) for entry in document.get("holders", ())),
            dict(document.get("exported", {})),
        )
    except (LookupError, ValueError, TypeError, AttributeError):
        return State()
