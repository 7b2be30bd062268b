"""What goes into a decision, and what comes out."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, get_args

from topomap.decision.job import Job
from topomap.decision.state import Holder
from topomap.model.cpuset import CpuSet
from topomap.model.device import Device
from topomap.model.errors import Notices
from topomap.placement.options import DEFAULTS, Options, Policy
from topomap.placement.values import Placement

POLICIES = get_args(Policy)


class Observation(NamedTuple):
    """The state of a process, as far as the decision depends on it."""

    env: Mapping[str, str]
    mask: CpuSet  # its affinity, leaving aside what OpenMP did to it
    found: CpuSet  # the same, before topomap bound it or an ancestor
    pid: int | None = None
    sees_threads: bool = True  # /proc lists them
    openmp_shrank: bool = False
    # The process that started this rank, where that can be seen.
    launcher_mask: CpuSet | None = None
    launcher_env: Mapping[str, str] | None = None
    sibling_masks: Mapping[int, CpuSet] = {}  # by rank; read only for `--map closest`


class Request(NamedTuple):
    """What the caller asks for."""

    near: str | Device | Sequence[str | Device] | None = None
    options: Options = DEFAULTS
    rank: int | None = None  # in place of the launcher's
    size: int | None = None  # the number of ranks, or of workers to start
    starts_workers: bool = False  # the bindings are for new workers, and not for this process
    memory: str | None = None
    rebind: bool = False
    isolate: bool = False
    before_start: bool = False  # the program has yet to start, as under `run` and unlike `pin()`
    picked: tuple[Device, ...] = ()  # GPUs that were claimed for it, whose slices it starts from
    follows: bool = False  # it is a job whose processes will take shares as they select GPUs
    job: Job | None = None  # it is such a process, and `near` is what it has selected


class Binding(NamedTuple):
    """All that is to be done to one process. It is picklable."""

    placement: Placement
    found: CpuSet
    variables: dict[str, str | None]  # None unsets one
    binds: bool
    memory: str | None = None
    # For descendants: what it will hold once it is bound, and what encloses that.
    holder: Holder | None = None
    enclosing: tuple[Holder, ...] = ()
    exported: Mapping[str, str] = {}


class Decision(NamedTuple):
    bindings: list[Binding]
    warnings: Notices
