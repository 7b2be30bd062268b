"""What goes into a decision, and what comes out."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Literal, NamedTuple, cast, get_args

from topomap.environ.launchers import launcher_variables
from topomap.environ.state import Enclosure, Job, State, state_variables
from topomap.model.arguments import Selector
from topomap.model.cpuset import CpuSet
from topomap.model.errors import Notices
from topomap.placement.options import DEFAULTS, OPTIONS, Options, Policy
from topomap.placement.values import Picked, Placement
from topomap.vendors import visibility

POLICIES = get_args(Policy)
# The options that shape one worker, and not the job around several.
PER_WORKER = ("gpus_per_worker", "cores_per_worker", "smt", "threads_per_core", "memory_nodes")

# Who asks:
#   process   a process, for itself: `run` and `pin()`
#   thread    one thread of a process, for itself: `pin(thread=True)`
#   workers   a process, for the workers that it is about to start: `--workers` and the pool
#   job       a followed job, whose processes will take shares as they select GPUs
#   follower  such a process; `near` is what it has selected
Role = Literal["process", "thread", "workers", "job", "follower"]


class Observation(NamedTuple):
    """The state of a process, as far as the decision depends on it."""

    env: Mapping[str, str]
    mask: CpuSet  # its affinity, leaving aside what OpenMP did to it
    found: CpuSet  # the same, before topomap bound it or an ancestor
    pid: int | None = None
    before_start: bool = False  # the program has yet to start, as under `run` and unlike `pin()`
    command: Sequence[str] = ()  # what `run` is going to start
    sees_threads: bool = True  # /proc lists them
    openmp_shrank: bool = False
    is_x86_64: bool = True
    has_policy: bool = False  # it has a memory policy; read only for a site's --memory
    by_multiprocessing: bool = False  # that module started it
    # The process that started this rank, where that can be seen.
    launcher_mask: CpuSet | None = None
    launcher_env: Mapping[str, str] | None = None
    sibling_masks: Mapping[int, CpuSet] = {}  # by rank; read only for `--map closest`


class Request(NamedTuple):
    """What the caller asks for."""

    role: Role = "process"
    near: Selector | Sequence[Selector] | None = None
    options: Options = DEFAULTS
    rank: int | None = None  # in place of the launcher's
    size: int | None = None  # the number of ranks, or of workers to start
    memory: str | None = None
    rebind: bool = False
    isolate: bool = False
    exports_ranks: bool = False  # new workers get LOCAL_RANK, as from a launcher
    picked: Picked | None = None  # the GPUs that were claimed for `--pick`
    job: Job | None = None  # the followed job of a follower, or of new workers
    stated: frozenset[str] = frozenset()  # options that the caller gave, even at their usual value
    defaults: Mapping[str, str] = {}  # the options that are the site's, each as a flag

    def with_values(self, values: Mapping[str, Any]) -> "Request":
        """With other values for some options, which may include `memory` and `rebind`."""
        options = {name: value for name, value in values.items() if name in OPTIONS}
        others = {name: value for name, value in values.items() if name not in OPTIONS}
        return self._replace(options=cast(Options, {**self.options, **options}), **others)

    def without_defaults(self, names: Collection[str] | None = None) -> "Request":
        """Without the site's options, or those of them that are named."""
        usual = {**DEFAULTS, **Request._field_defaults}
        gone = {name: usual[name] for name in self.defaults if names is None or name in names}
        kept = {name: text for name, text in self.defaults.items() if name not in gone}
        return self.with_values(gone)._replace(defaults=kept)


class Binding(NamedTuple):
    """All that is to be done to one process. It is picklable."""

    placement: Placement
    found: CpuSet
    variables: dict[str, str | None]  # None unsets one
    binds: bool
    memory: str | None = None
    # For descendants: what the process will hold once it is bound, and what encloses that.
    enclosure: Enclosure | None = None
    enclosing: tuple[Enclosure, ...] = ()
    exported: Mapping[str, str] = {}
    first_found: CpuSet | None = None  # the mask before any binding, here or in an ancestor
    counts: Mapping[str, int] = {}  # the thread counts that the user set, by variable
    job_counts: Mapping[str, int] | None = None  # the same, as the followed job began
    quota: int | None = None  # the threads that its part of a CPU quota allows
    misleads: bool = False  # A thread for each CPU of its mask would be too many.
    had_policy: bool = False  # topomap has set a memory policy before
    is_job: bool = False  # it is a followed job as a whole
    is_thread: bool = False  # it is for the calling thread alone, and leaves no variables
    unbound: Placement | None = None  # the process's present mask, described

    def actual(self, placement: Placement) -> Placement:
        """With the CPUs that the process really has, if the placement was not applied."""
        if placement.applied or not (now := self.unbound):
            return placement
        return placement._replace(
            cpus=now.cpus, memory_nodes=now.memory_nodes, threads=now.threads, fit=now.fit
        )

    def state(self, placement: Placement, env: Mapping[str, str], pid: int) -> dict[str, str]:
        """The variables that record it, given what the kernel made of its placement."""
        launcher, enclosures = launcher_variables(env), self.enclosing
        if self.enclosure and placement.applied:
            enclosures = (
                self.enclosure._replace(cpus=placement.cpus, launcher=launcher),
                *enclosures,
            )
        state = State(placement, launcher | visibility(env), pid, enclosures, self.exported)
        state = state._replace(
            has_policy=self.had_policy or bool(self.memory),
            first_found=self.first_found,
            job_counts=self.job_counts,
            defaults=env.get("TOPOMAP_OPTIONS", ""),
        )
        return state_variables(state, self.found)


class Hook(NamedTuple):
    """Where the files are that a follower loads, whatever environment it runs in."""

    folder: str
    threadpoolctl: str | None = None


class Decision(NamedTuple):
    bindings: list[Binding]
    warnings: Notices
    shares: Callable[[], list[Placement]] = list  # what selecting each GPU gives a follower
    defaults: tuple[str, ...] = ()  # the site's options that were applied, as flags
    options: Options = DEFAULTS  # the caller's and the site's together

    def without_policy(self) -> "Decision":
        """For where the kernel refuses the memory policy."""
        return self._replace(bindings=[each._replace(memory=None) for each in self.bindings])

    def only_variables(self) -> "Decision":
        """For a system on which nothing can be bound."""
        bindings = [
            each._replace(binds=False, memory=None, misleads=False) for each in self.bindings
        ]
        return self._replace(bindings=bindings)
