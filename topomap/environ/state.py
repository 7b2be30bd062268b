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
PLACEMENT = "TOPOMAP_PLACEMENT"  # holds a State
FOLLOW = "TOPOMAP_FOLLOW"  # holds a Job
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
    """A placement that was applied to this process or an ancestor, and may confine later ones."""

    cpus: CpuSet
    devices: tuple[str, ...]
    quota: int | None  # the threads that its part of a CPU quota allows
    is_share: bool  # one of several workers' placements, or a slice: descendants stay within it
    pinned_by: int | None = None  # the process whose next pin() replaces it
    rank: tuple[int, int | None] | None = None  # with the size, if that is known
    gave_rank: bool = False  # whether the rank was an argument, and not a launcher's
    launcher: Mapping[str, str] = {}  # the launchers' variables in the process that was bound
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
    launcher: Mapping[str, str]  # the variables of launchers of which the whole job is one rank
    warned: tuple[str, ...]  # the codes of the warnings that the job has given
    pid: int | None
    defaults: Mapping[str, str]  # the options that came from TOPOMAP_OPTIONS, each as a flag
    sharing: Sharing | None = None  # if the whole job is one rank, on shared cores

    def encode(self) -> str:
        return json.dumps(_as_json(self), separators=(",", ":"), default=str)


class State(NamedTuple):
    """What the last binding has left in TOPOMAP_PLACEMENT."""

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
        """Whether a process with these variables is the rank that left this state."""
        return launcher_variables(self.worker) == launcher_variables(env)

    def same_gpus(self, env: Mapping[str, str]) -> bool:
        """Whether a process with these variables sees the same GPUs as the one that left it."""
        return visibility(self.worker) == visibility(env)


def state_variables(state: State, found: CpuSet) -> dict[str, str]:
    """Return the variables that hold a state. `found` is the mask that descendants plan from."""
    placement = state.placement
    assert placement is not None
    enclosures = [_as_json(enclosure) for enclosure in state.enclosures[:_DEEPEST]]
    document = {**state._asdict(), "placement": placement.as_json(), "enclosures": enclosures}
    variables = {PLACEMENT: json.dumps(document, separators=(",", ":"), default=str)}
    if placement.applied:
        variables |= {FOUND_CPUS: str(found), APPLIED_CPUS: str(placement.cpus)}
    return variables


def _as_json(value: Enclosure | Job) -> dict[str, object]:
    return value._asdict() | {"sharing": value.sharing and value.sharing._asdict()}


def read_state(env: Mapping[str, str]) -> State:
    """Return the state in some variables, or an empty one if it is absent or damaged."""
    return _read(State, env.get(PLACEMENT)) or State()


def read_job(env: Mapping[str, str]) -> Job | None:
    """Return the followed job in some variables, or None if it is absent or damaged."""
    return _read(Job, env.get(FOLLOW))


def _read(kind: type[T], text: str | None) -> T | None:
    try:
        return cast(T, _typed(kind, json.loads(text))) if text else None
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        return None


def _typed(kind: Any, value: Any) -> Any:
    """Convert a value from JSON to the type that an annotation gives. Raises if it does not fit."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):  # The only unions here are `X | None`.
        return None if value is None else _typed(arguments[0], value)
    if origin is tuple and isinstance(value, list):
        kinds = [arguments[0]] * len(value) if arguments[-1] is ... else arguments
        return tuple(_typed(*pair) for pair in zip(kinds, value, strict=True))
    if origin is Mapping:
        return {name: _typed(arguments[1], item) for name, item in value.items()}
    if origin is Literal and value in arguments:
        return value
    if kind is Options:
        return with_defaults(value, "follow")
    if kind in (CpuSet, PciAddress):
        return kind(_typed(str, value))
    if hasattr(kind, "_fields"):  # a named tuple
        hints = kind.__annotations__
        return kind(**{name: _typed(hints[name], item) for name, item in value.items()})
    if type(value) is kind:
        return value
    raise TypeError(kind)
