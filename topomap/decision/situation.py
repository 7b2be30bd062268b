"""All that is known of a request before its cores are chosen."""

from collections.abc import Callable
from typing import NamedTuple

from topomap.decision.named import Named, is_all_of_a_runtime, one_target
from topomap.decision.request import Observation, Request
from topomap.decision.scope import Scope
from topomap.discovery.machine import Machine
from topomap.environ.launchers import Rank
from topomap.environ.ownership import Environment
from topomap.model.errors import ParseError
from topomap.placement.mapping import Gpus, GpusPerWorker, chosen_devices
from topomap.placement.options import Options, Trait, asks, having, reset
from topomap.placement.planner import slice_owners


class Situation(NamedTuple):
    """An entry fills this in. The later stages only read it."""

    machine: Machine
    process: Observation
    request: Request
    env: Environment
    named: Named
    scope: Scope
    rank: Rank | None = None
    launcher_error: str | None = None  # why the launcher's variables make no sense
    is_alone: bool = True  # No other worker divides the scope with it.
    is_followed: bool = False  # What is decided here is a followed job, or a part of one.
    takes_every_gpu: bool = False  # It may use any of the devices, whatever --gpus-per-worker says.
    selects_one_by_one: bool = False  # It may go on to add GPUs to those that it has now.
    sliced_among: Gpus | None = None  # the GPUs that have a slice, if a job has settled that

    def with_rank(self, find_rank: Callable[[], Rank | None]) -> "Situation":
        """Return the situation with a rank, or with the reason why none can be read."""
        try:
            rank = find_rank()
        except ParseError as error:
            return self._replace(launcher_error=str(error))
        return self._replace(rank=rank, is_alone=rank is None or rank.size == 1)

    def on_own_cores(self) -> "Situation":
        """Return the situation for dividing the scope, which may be a worker's shared cores.

        Other workers' children divide those too, and would pile up on the same ones. So only the
        cores that the worker would have with --slice are divided.
        """
        scope = self.scope
        if not scope.sharing:
            return self
        own = scope.sharing.own_cpus & scope.cpus or scope.cpus
        return self._replace(scope=scope._replace(cpus=own, sharing=None))

    def on_own_cores_if_dividing(self) -> "Situation":
        """As `on_own_cores`, if the process is to get only a part of the scope."""
        divides = self.has_known_peers or self.asks_for_own_cores
        return self.on_own_cores() if divides and not self.launcher_error else self

    def without_far_options(self) -> "Situation":
        """Return the situation without the caller's options that can put a worker on far cores."""
        request = self.request
        asked = [name for name in having(Trait.MAY_GIVE_FAR_CORES) if name not in request.defaults]
        return self._replace(request=request._replace(options=reset(request.options, asked)))

    @property
    def options(self) -> Options:
        return self.request.options

    @property
    def doubt(self) -> str | None:
        """Why no placement can be trusted here, if that is so."""
        return self.launcher_error or self.named.doubt

    @property
    def near(self) -> Gpus:
        """The devices that the process names, or has selected."""
        return one_target(self.machine, self.named.devices) if self.request.near else ()

    @property
    def devices(self) -> Gpus:
        """The devices that are dealt to the workers, in order."""
        devices = self.scope.listed or chosen_devices(self.machine, self.options)
        vendor = self.machine.catalog.vendor if self.request.hides_gpus else None
        if not vendor or self.is_listed:
            return devices
        # Such a worker will have nothing but its own GPU, so it is dealt none that the user hid.
        hidden = vendor.hidden_from_opencl
        return tuple(gpu for gpu in devices if gpu.slot not in hidden) or devices

    @property
    def is_listed(self) -> bool:
        """Whether `devices` were listed, and are not simply the visible GPUs."""
        given = self.options["devices"]
        if self.scope.listed or given is None:
            return bool(self.scope.listed)
        if not is_all_of_a_runtime(given):
            return True
        chosen = {gpu.name for gpu in chosen_devices(self.machine, self.options)}
        return chosen != {gpu.name for gpu in self.machine.catalog.visible}

    @property
    def gpus_per_worker(self) -> GpusPerWorker:
        return "auto" if self.takes_every_gpu else self.options["gpus_per_worker"]

    @property
    def asks_for_own_cores(self) -> bool:
        """Whether the process asks for own cores, itself or through the job that it runs in."""
        if asks(self.options, Trait.ASKS_FOR_OWN_CORES):
            return True
        job = None if self.is_followed else self.env.job  # A follower has its job's options.
        return job is not None and asks(job.options, Trait.ASKS_FOR_OWN_CORES)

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
        stated = self.rank.launcher.gpus_here(self.process.env)
        return stated or len(self.slice_owners(self.own_gpus))

    def slice_owners(self, *workers: Gpus) -> Gpus:
        """Return the GPUs among which the scope is sliced, given the GPUs of some workers."""
        if self.sliced_among is not None:
            return self.sliced_among
        return self.scope.gpus or slice_owners(self.machine, self.scope.cpus, workers)

    def slices(self, *workers: Gpus) -> Gpus | None:
        """Return the same, but only if these workers are to keep to their slices."""
        return self.slice_owners(*workers) if self.scope.sliced else None

    @property
    def has_unseen_gpus(self) -> bool:
        """Whether the scope has GPUs that this process cannot see."""
        return not all(gpu.visible for gpu in self.scope.gpus or self.machine.catalog.candidates)

    @property
    def own_gpus(self) -> Gpus:
        """The visible GPUs, if a launcher has shown them to this rank and not to all the others."""
        local = self.rank
        if not local or not local.launcher or local.size == 1 or local.same_gpus or self.is_listed:
            return ()
        visible = self.machine.catalog.visible
        stated = local.launcher.gpus_per_rank(self.machine.env)
        is_one_ranks_worth = len(visible) in (1, self.gpus_per_worker, stated)
        # With more ranks than one GPU has partitions, each rank must have been shown a GPU.
        is_one_gpu = len({gpu.pci for gpu in visible}) == 1
        is_one_of_many = is_one_gpu and len(visible) < (local.size or 0) <= len(self.machine.gpus)
        if (is_one_ranks_worth or is_one_of_many) and self.has_unseen_gpus:
            return visible
        return ()
