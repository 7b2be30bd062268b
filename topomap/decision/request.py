"""What goes into a decision, and what comes out."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, cast

from topomap.environ.launchers import launcher_variables
from topomap.environ.site_defaults import VARIABLE
from topomap.environ.state import Enclosure, State, state_variables
from topomap.model.arguments import Selector
from topomap.model.cpuset import CpuSet
from topomap.model.errors import Notices
from topomap.placement.options import DEFAULTS, Options, Trait, having, reset, with_defaults
from topomap.placement.values import Picked, Placement
from topomap.vendors import visibility


class Observation(NamedTuple):
    """The state of a process, as far as the decision depends on it."""

    env: Mapping[str, str]
    mask: CpuSet  # its affinity, leaving aside what OpenMP did to it
    found: CpuSet  # the same, before topomap bound it or an ancestor
    pid: int | None = None
    before_start: bool = False  # the program has yet to start, as under `run` and unlike `pin()`
    command: Sequence[str] = ()  # what `run` is going to start
    open_mpi_settings: str = ""  # the text of Open MPI's settings files
    sees_threads: bool = True  # /proc lists them
    openmp_shrank: bool = False  # OpenMP has bound the calling thread to one of its places
    is_x86_64: bool = True
    has_policy: bool = False  # it has a memory policy; read only for a site's --memory
    by_multiprocessing: bool = False  # that module started it
    # The process that started this rank, where that can be seen.
    launcher_mask: CpuSet | None = None
    launcher_env: Mapping[str, str] | None = None
    sibling_masks: Mapping[int, CpuSet] = {}  # by rank; read only for `--map closest`


class Request(NamedTuple):
    """What the caller asks for."""

    near: Selector | Sequence[Selector] | None = None  # what it names, or has selected
    options: Options = DEFAULTS
    rank: int | None = None  # in place of the launcher's
    size: int | None = None  # the number of ranks, or of workers to start
    hides_gpus: bool = False  # --isolate
    exports_ranks: bool = False  # New workers get LOCAL_RANK, as from a launcher.
    picked: Picked | None = None  # the GPUs that were claimed for `--pick`
    stated: frozenset[str] = frozenset()  # options that the caller gave, even at their usual value
    defaults: Mapping[str, str] = {}  # the options that are the site's, each as a flag
    # The same, if a followed job has read them, so that TOPOMAP_OPTIONS is not read again.
    job_defaults: Mapping[str, str] | None = None

    @property
    def is_plain(self) -> bool:
        """Whether the caller has asked for nothing in particular."""
        return self.without_defaults() == Request()

    def with_values(self, values: Mapping[str, Any]) -> "Request":
        """Return the request with other values for some options."""
        return self._replace(options=cast(Options, {**self.options, **values}))

    def without_defaults(self, keywords: Collection[str] | None = None) -> "Request":
        """Return the request without the site's defaults: all of them, or those that are named."""
        gone = [name for name in self.defaults if keywords is None or name in keywords]
        kept = {name: text for name, text in self.defaults.items() if name not in gone}
        return self._replace(options=reset(self.options, gone), defaults=kept)


def request_for(keywords: Mapping[str, Any], caller: str, *, takes_rebind: bool = False) -> Request:
    """Return the request that the keywords of the function `caller` make."""
    without = () if takes_rebind else having(Trait.NEEDS_A_PROCESS)
    return Request(options=with_defaults(keywords, caller, without), stated=frozenset(keywords))


class Binding(NamedTuple):
    """All that is to be done to one process. It is picklable."""

    placement: Placement
    found: CpuSet  # the mask that descendants plan from, where no share confines them
    variables: dict[str, str | None]  # None unsets one
    binds: bool  # False leaves the mask as it is
    memory: str | None = None
    # For descendants: this placement as an enclosure, and the earlier ones that are around it.
    enclosure: Enclosure | None = None
    enclosing: tuple[Enclosure, ...] = ()
    exported: Mapping[str, str] = {}  # other programs' variables that topomap will have set
    first_found: CpuSet | None = None  # the mask before any binding, here or in an ancestor
    counts: Mapping[str, int] = {}  # the thread counts that the user set, by variable
    job_counts: Mapping[str, int] | None = None  # the same, as the followed job began
    quota: int | None = None  # the threads that its part of a CPU quota allows
    mask_overstates_threads: bool = False  # A thread for each CPU of its mask would be too many.
    had_policy: bool = False  # topomap has set a memory policy before
    is_job: bool = False  # it is a followed job as a whole
    is_thread: bool = False  # it is for the calling thread alone, and leaves no variables
    unbound: Placement | None = None  # the process's present mask, described

    def actual(self, placement: Placement) -> Placement:
        """Return the placement, or if it was not applied, one with the process's real CPUs."""
        now = self.unbound
        if placement.applied or not now:
            return placement
        return placement._replace(
            cpus=now.cpus, memory_nodes=now.memory_nodes, threads=now.threads, fit=now.fit
        )

    def state(self, placement: Placement, env: Mapping[str, str], pid: int) -> dict[str, str]:
        """Return the variables that hold the state, given what the kernel made of the placement."""
        launcher = launcher_variables(env)
        enclosures = self.enclosing
        if self.enclosure and placement.applied:
            own = self.enclosure._replace(cpus=placement.cpus, launcher=launcher)
            enclosures = (own, *enclosures)
        state = State(
            placement=placement,
            worker=launcher | visibility(env),
            pid=pid,
            enclosures=enclosures,
            exported=self.exported,
            first_found=self.first_found,
            defaults=env.get(VARIABLE, ""),
            has_policy=self.had_policy or bool(self.memory),
            job_counts=self.job_counts,
        )
        return state_variables(state, self.found)


class Hook(NamedTuple):
    """Where the files are that a follower loads, whatever environment it runs in."""

    folder: str
    threadpoolctl: str | None = None


class Decision(NamedTuple):
    """A binding for the process, or one for each worker that it is to start."""

    bindings: list[Binding]
    warnings: Notices
    shares: Callable[[], list[Placement]] = list  # what selecting each GPU gives a follower
    defaults: tuple[str, ...] = ()  # the site's options that were applied, as flags
    options: Options = DEFAULTS  # the caller's and the site's together
    starts_workers: bool = False

    def without_policy(self) -> "Decision":
        """Return the decision for where the kernel refuses the memory policy."""
        return self._replace(bindings=[binding._replace(memory=None) for binding in self.bindings])

    def only_variables(self) -> "Decision":
        """Return the decision for a system on which nothing can be bound."""
        bindings = [
            binding._replace(binds=False, memory=None, mask_overstates_threads=False)
            for binding in self.bindings
        ]
        return self._replace(bindings=bindings)
