"""What a binding leaves in the environment, for the process itself and its descendants."""

import json
from collections.abc import Mapping
from types import UnionType
from typing import Any, Literal, NamedTuple, TypeVar, Union, cast, get_args, get_origin

from topomap.discovery.source import APPLIED_CPUS, FOUND_CPUS
from topomap.environ.launchers import launcher_variables
from topomap.model.address import PciAddress
from topomap.model.cpuset import CpuSet
from topomap.placement.options import Options, with_defaults
from topomap.placement.values import Placement
from topomap.vendors import visibility

T = TypeVar("T")
PLACEMENT, FOLLOW = "TOPOMAP_PLACEMENT", "TOPOMAP_FOLLOW"
PYOPENCL_CTX = "PYOPENCL_CTX"
THREADPOOLCTL = "TOPOMAP_THREADPOOLCTL"  # its file, for followers in another environment
VARIABLES = (
    PLACEMENT,
    FOLLOW,
    THREADPOOLCTL,
    FOUND_CPUS,
    APPLIED_CPUS,
    "TOPOMAP_DEVICE",
    "TOPOMAP_DEVICE_INDEX",
)
_DEEPEST = 16  # the enclosures that are kept, so that the variable stays small


class Sharing(NamedTuple):
    """What the descendants of a worker on shared cores need to know."""

    own_cpus: CpuSet  # what it would have with --slice, which is all that they may divide
    threads: int


class Enclosure(NamedTuple):
    """A placement that was applied to this process or an ancestor."""

    cpus: CpuSet
    devices: tuple[str, ...]
    quota: int | None  # the threads that its part of a CPU quota allows
    is_share: bool  # one of several workers' placements, or a slice: descendants stay within it
    pinned_by: int | None = None  # the process whose next pin() replaces it
    rank: tuple[int, int | None] | None = None  # with the size, if that is known
    gave_rank: bool = False  # whether the rank was an argument, and not a launcher's
    launcher: Mapping[str, str] = {}  # the launchers' variables in the holding process
    is_started: bool = False  # topomap started the process, as one of its workers
    shared: bool = False  # as in its placement
    keeps_cpuset: bool = False  # It has all its job's cpuset, near its GPU or not.
    sharing: Sharing | None = None


class Job(NamedTuple):
    """What `--follow` tells the processes below it."""

    cpus: CpuSet
    gpus: tuple[str, ...]
    quota: int | None  # the threads that its part of a CPU quota allows
    options: Options  # for its workers
    memory: str | None
    launcher: Mapping[str, str]  # the variables of launchers of which the whole job is one rank
    warned: tuple[str, ...]  # the codes of the warnings that the job has given
    pid: int | None
    defaults: Mapping[str, str]  # the options that came from TOPOMAP_OPTIONS, each as a flag
    sharing: Sharing | None = None  # if the whole job is one rank, on shared cores

    def encode(self) -> str:
        return json.dumps(_fields(self), separators=(",", ":"), default=str)


class State(NamedTuple):
    placement: Placement | None = None
    worker: Mapping[str, str] = {}  # the variables that tell one worker from the next
    pid: int | None = None
    enclosures: tuple[Enclosure, ...] = ()  # innermost first
    exported: Mapping[str, str] = {}  # other programs' variables that topomap set
    first_found: CpuSet | None = None  # the mask before any binding, here or in an ancestor
    defaults: str = ""  # TOPOMAP_OPTIONS
    has_policy: bool = False  # topomap has set a memory policy, here or in an ancestor
    job_counts: Mapping[str, int] | None = None  # the user's thread counts as a followed job began

    def same_rank(self, env: Mapping[str, str]) -> bool:
        return launcher_variables(self.worker) == launcher_variables(env)

    def same_gpus(self, env: Mapping[str, str]) -> bool:
        return visibility(self.worker) == visibility(env)


def state_variables(state: State, found: CpuSet) -> dict[str, str]:
    assert state.placement is not None
    enclosures = [_fields(each) for each in state.enclosures[:_DEEPEST]]
    document = {**state._asdict(), "placement": state.placement.as_json(), "enclosures": enclosures}
    masks = {FOUND_CPUS: str(found), APPLIED_CPUS: str(state.placement.cpus)}
    text = json.dumps(document, separators=(",", ":"), default=str)
    return {PLACEMENT: text, **(masks if state.placement.applied else {})}


def _fields(record: Enclosure | Job) -> dict[str, object]:
    return record._asdict() | {"sharing": record.sharing and record.sharing._asdict()}


def read_state(env: Mapping[str, str]) -> State:
    """An empty state, if there is none or it is damaged."""
    return _read(State, env.get(PLACEMENT)) or State()


def read_job(env: Mapping[str, str]) -> Job | None:
    """None, if there is none or it is damaged."""
    return _read(Job, env.get(FOLLOW))


def _read(kind: type[T], text: str | None) -> T | None:
    try:
        return cast(T, _typed(kind, json.loads(text))) if text else None
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        return None


def _typed(kind: Any, value: Any) -> Any:
    """JSON as the type that an annotation gives. It raises if the two differ."""
    origin, parts = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):  # It is always `X | None`.
        return None if value is None else _typed(parts[0], value)
    if origin is tuple and isinstance(value, list):
        kinds = parts[:1] * len(value) if parts[-1] is ... else parts
        return tuple(_typed(*pair) for pair in zip(kinds, value, strict=True))
    if origin is Mapping:
        return {name: _typed(parts[1], each) for name, each in value.items()}
    if kind is Options:
        return with_defaults(value, "follow")
    if kind in (CpuSet, PciAddress):
        return kind(_typed(str, value))
    if hasattr(kind, "_fields"):
        hints = kind.__annotations__
        return kind(**{k: _typed(hints[k], each) for k, each in value.items()})
    if value in parts if origin is Literal else type(value) is kind:
        return value
    raise TypeError(kind)
