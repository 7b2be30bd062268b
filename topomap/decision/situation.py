"""All that is known of a request before its cores are chosen, and the layout that follows."""

from collections.abc import Sequence
from typing import NamedTuple

from topomap.decision.named import Named, find_named, one_target
from topomap.decision.rank import find_rank
from topomap.decision.request import Observation, Request
from topomap.decision.scope import Scope, find_scope
from topomap.discovery.machine import Machine
from topomap.environ.launchers import Rank
from topomap.environ.ownership import Environment
from topomap.model.errors import ParseError
from topomap.placement.mapping import Each, Gpus, chosen_devices
from topomap.placement.options import Options
from topomap.placement.planner import slice_owners
from topomap.placement.values import Cores


class Layout(NamedTuple):
    """Who divides the scope."""

    gpus: Gpus  # this process's
    workers: Sequence[Gpus] = ()  # all that divide the scope; empty if the others are unknown
    position: int | None = None  # this process's among the workers, unless it starts them all
    slices: Gpus | None = None  # the GPUs that have a slice, if each worker keeps to its GPUs'
    shared: bool = False  # workers that are not listed may get the same cores
    is_launcher: bool = False  # the process probably starts workers of its own
    announced: Gpus = ()  # what the device variables name, if not `gpus`
    cause: str | None = None  # why the process is left alone
    cores: Cores = "own"  # For any other way, the fields above say what its own cores would be.
    may_share: bool = False  # If its own cores are too few for its count, it takes shared ones.


class Situation(NamedTuple):
    machine: Machine
    seen: Observation
    request: Request
    env: Environment
    named: Named
    scope: Scope
    rank: Rank | None = None
    unreadable: str | None = None  # why the launcher's variables make no sense

    @property
    def options(self) -> Options:
        return self.request.options

    @property
    def near(self) -> Gpus:
        """What the process names, or has selected."""
        return one_target(self.machine, self.named.devices) if self.request.near else ()

    @property
    def devices(self) -> Gpus:
        """Those that are dealt to the workers, in order."""
        devices = self.scope.listed or chosen_devices(self.machine, self.options)
        vendor = self.machine.catalog.vendor if self.request.isolate else None
        if not vendor or self.is_listed or not (hidden := vendor.hidden_from_opencl):
            return devices
        # An isolated worker has nothing but its own GPU, so it is dealt none that the user hid.
        return tuple(gpu for gpu in devices if gpu.slot not in hidden) or devices

    @property
    def is_listed(self) -> bool:
        """Whether `devices` were listed, and are not simply the visible GPUs."""
        return bool(self.scope.listed) or self.options["devices"] is not None

    @property
    def each(self) -> Each:
        """How many devices a worker is to have. A followed job may select any of them."""
        takes_all = self.request.role == "job" and not self.request.near
        return "auto" if takes_all else self.options["gpus_per_worker"]

    @property
    def policy(self) -> str | None:
        """The memory policy to set. A followed job's is only for its workers."""
        return None if self.request.role == "job" else self.request.memory

    @property
    def is_followed(self) -> bool:
        """Whether what is decided here is, or is part of, a followed job."""
        return self.request.role == "job" or self.request.job is not None

    @property
    def asks_for_own_cores(self) -> bool:
        """Whether it asks, itself or through the followed job that it runs in."""
        asking = [self.options]
        if self.env.job and not self.is_followed:  # A follower's options are its job's already.
            asking.append(self.env.job.options)
        return any(each["slice"] or each["cores_per_worker"] or each["omp"] for each in asking)

    @property
    def is_alone(self) -> bool:
        """Whether it has no peers. A follower may have them without a launcher."""
        if not self.rank or self.rank.size == 1:
            return True
        is_follower = self.request.role == "follower"
        return is_follower and not self.rank.launcher and not self.seen.by_multiprocessing

    @property
    def chose_job_gpus(self) -> bool:
        """Whether all that it names or has selected is among the devices that are dealt."""
        return {gpu.name for gpu in self.near} <= {gpu.name for gpu in self.devices}

    @property
    def has_known_peers(self) -> bool:
        return bool(self.rank and self.rank.size and self.rank.size > 1)

    @property
    def job_gpus(self) -> int:
        """How many GPUs the ranks on this machine are dealt over."""
        if not self.own_gpus:
            return len(self.devices)
        assert self.rank and self.rank.launcher
        return self.rank.launcher.gpus_here(self.seen.env) or len(self.slice_owners(self.own_gpus))

    def slice_owners(self, *workers: Gpus) -> Gpus:
        """The GPUs among which the scope is sliced. For a follower, those are its job's."""
        if self.request.role == "follower" and self.chose_job_gpus:
            return self.devices
        return self.scope.gpus or slice_owners(self.machine, self.scope.cpus, workers)

    def slices(self, *workers: Gpus) -> Gpus | None:
        """The GPUs that have a slice, if these workers are to keep to theirs."""
        return self.slice_owners(*workers) if self.scope.sliced else None

    @property
    def hides_gpus(self) -> bool:
        """Whether the scope has GPUs that this process cannot see."""
        return not all(gpu.visible for gpu in self.scope.gpus or self.machine.catalog.candidates)

    @property
    def own_gpus(self) -> Gpus:
        """The visible GPUs, if a launcher has shown them to this rank and not to all the others."""
        me = self.rank
        if not me or not me.launcher or me.size == 1 or me.same_gpus or self.is_listed:
            return ()
        visible = self.machine.catalog.visible
        is_own = len(visible) in (1, self.each, me.launcher.gpus_per_rank(self.machine.env))
        # With more ranks than one GPU has partitions, each rank must have been shown a GPU.
        is_one_gpu = len({gpu.pci for gpu in visible}) == 1
        is_own |= is_one_gpu and len(visible) < (me.size or 0) <= len(self.machine.gpus)
        return visible if is_own and self.hides_gpus else ()


def find_situation(
    machine: Machine, seen: Observation, request: Request, env: Environment
) -> Situation:
    named = find_named(machine, request)
    scope = find_scope(machine, seen, request, env, named.devices)
    case = Situation(machine, seen, request, env, named, scope)
    try:
        me = find_rank(machine, seen, request, env, scope)
    except ParseError as error:
        return case._replace(unreadable=str(error))
    ranked = case._replace(rank=me)
    # Followed ranks with the same mask and GPUs are the workers of one job, and each has all of it.
    is_one_job = request.role == "job" and me and me.size != 1 and not me.bound
    case = case if is_one_job and not ranked.own_gpus else ranked
    if scope.sharing and _divides(case):
        # Other workers' children divide the same shared cores, and would pile up on the same ones.
        own = scope.sharing.own_cpus & scope.cpus or scope.cpus
        return case._replace(scope=scope._replace(cpus=own, sharing=None))
    return case


def _divides(case: Situation) -> bool:
    """Whether the request gives each of several workers, or GPUs, a part of the scope."""
    return case.request.role == "workers" or case.has_known_peers or case.asks_for_own_cores
