"""What a binding leaves in the environment, for the process itself and its descendants."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from topomap.decision.launchers import launcher_variables
from topomap.discovery.source import APPLIED_CPUS, FOUND_CPUS
from topomap.model.address import PciAddress
from topomap.model.cpuset import CpuSet
from topomap.placement.options import Options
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
    is_share: bool  # one of several workers' placements, or a slice: descendants stay within it
    pinned_by: int | None = None  # the process whose next pin() replaces it
    rank: tuple[int, int | None] | None = None  # with the size, if that is known
    gave_rank: bool = False  # whether the rank was an argument, and not a launcher's
    launcher: Mapping[str, str] = {}  # the launchers' variables in the holding process


class Job(NamedTuple):
    """What `--follow` tells the processes below it. Release 0.2.0 refuses any further field."""

    cpus: CpuSet
    gpus: tuple[str, ...]
    options: Options  # for its workers
    memory: str | None
    launcher: Mapping[str, str]  # the variables of launchers of which the whole job is one rank
    warned: tuple[str, ...]  # the codes of the warnings that the job has given
    pid: int | None

    def encode(self) -> str:
        return json.dumps(self._asdict() | {"cpus": str(self.cpus)}, separators=(",", ":"))

    @classmethod
    def decode(cls, text: str) -> "Job":
        fields: dict[str, Any] = json.loads(text)
        fields.update(cpus=CpuSet(fields["cpus"]), gpus=tuple(fields["gpus"]))
        return cls(**fields)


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
