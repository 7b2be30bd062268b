"""The planner: a pure function from a machine and options to placements."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from functools import cache, lru_cache, partial

from topomap.discovery.machine import Machine
from topomap.model.cpuset import CpuSet
from topomap.model.device import Device
from topomap.model.errors import listing
from topomap.placement.cores import Preference, divide
from topomap.placement.mapping import Gpus
from topomap.placement.memory import memory_nodes
from topomap.placement.options import DEFAULTS, Options, check_count
from topomap.placement.shared_cores import SharedCores, Slice
from topomap.placement.shares import (
    are_cpu_regions,
    cores_within,
    even_shares,
    has_known_locality,
    preferences_of,
    widened_shares,
)
from topomap.placement.usable import usable_cores
from topomap.placement.values import Fit, Placement, Plan


class Planner:
    """Divides the usable cores of `allowed` among workers. `options` only filter the cores."""

    def __init__(
        self, machine: Machine, allowed: CpuSet, options: Options = DEFAULTS, isolated: bool = False
    ) -> None:
        """With `isolated`, the CPUs of `isolcpus` are usable whatever the options say."""
        self._machine = machine
        self._allowed = allowed
        self._usable = partial(usable_cores, machine, options=options, isolated=isolated)
        self.cores = self._usable(allowed)
        # A dry run asks about each GPU in turn, and the slices are the same for all.
        self._slice_cpus = cache(self._find_slice_cpus)
        self._shared_cores = lru_cache(maxsize=1)(self._find_shared_cores)

    def place(
        self,
        assigned: Sequence[Gpus],
        *,
        count: int | None = None,
        widen: bool = False,
        slices: Gpus | None = None,
    ) -> Plan:
        """Return a placement for each worker's GPUs, of `count` cores or else an even share.

        With `slices`, each of those GPUs has a slice, and a worker keeps to its own GPUs' slices.
        """
        check_count("cores per worker", count)
        if slices is not None and any(assigned):
            preferences = self._slice_preferences(assigned, slices, widen)
            own = CpuSet().union(*(preference.cpus for preference in preferences))
            shares = divide(self._machine, cores_within(self.cores, own), preferences, count)
        else:
            shares = self._shares(assigned, count, widen)
        shares = self._kept_on_target(assigned, shares, count)
        return describe(self._machine, assigned, shares, widened=widen)

    def shared_cores(self, owners: Gpus) -> SharedCores:
        """Return the shared cores of a machine on which these GPUs have slices."""
        return self._shared_cores(owners)

    def _shares(self, assigned: Sequence[Gpus], count: int | None, widen: bool) -> list[CpuSet]:
        """Return each worker's CPUs, where the workers may divide all the usable cores."""
        machine = self._machine
        cores = self.cores
        if count:
            shares = divide(machine, cores, preferences_of(machine, assigned, cores), count)
        else:
            shares = even_shares(machine, assigned, cores)
        return widened_shares(machine, assigned, cores, shares, count) if widen else shares

    def _kept_on_target(
        self, assigned: Sequence[Gpus], shares: list[CpuSet], count: int | None
    ) -> list[CpuSet]:
        """Return the shares, with each worker whose target is a set of CPUs moved inside that set.

        Such a target is never left, even if its workers have to share its CPUs.
        """
        for targets in dict.fromkeys(filter(are_cpu_regions, assigned)):
            target = self._allowed & CpuSet().union(*(region.cpus for region in targets))
            ranks = [rank for rank, theirs in enumerate(assigned) if theirs == targets]
            if target and not all(shares[rank] <= target for rank in ranks):
                inside = cores_within(self.cores, target) or self._usable(target)
                wanted = [Preference(target, known=True)] * len(ranks)
                redone = divide(self._machine, inside, wanted, count)
                for rank, cpus in zip(ranks, redone, strict=True):
                    shares[rank] = cpus
        return shares

    def _find_slice_cpus(self, owners: Gpus, widen: bool) -> list[CpuSet]:
        """Return the slice of each GPU: the share that it has if each GPU has one worker."""
        singly = [(device,) for device in owners]
        if widen:
            plain = self._slice_cpus(owners, False)
            return widened_shares(self._machine, singly, self.cores, plain)
        return even_shares(self._machine, singly, self.cores) if owners else []

    def _find_shared_cores(self, owners: Gpus) -> SharedCores:
        def near(gpus: Gpus) -> list[CpuSet]:
            wanted = preferences_of(self._machine, [(gpu,) for gpu in gpus], self.cores)
            return [preference.cpus for preference in wanted]

        plain = self._slice_cpus(owners, False)
        widened = self._slice_cpus(owners, True)
        return SharedCores(
            machine=self._machine,
            cores=self.cores,
            owners=owners,
            slices=list(map(Slice, plain, widened, near(owners))),
            near_others=CpuSet().union(*near(_rivals(self._machine, owners))),
        )

    def _slice_preferences(
        self, assigned: Sequence[Gpus], owners: Gpus, widen: bool
    ) -> list[Preference]:
        """Return, for each worker, the slices of its GPUs as the CPUs that it should have."""
        names = {device.name for gpus in assigned for device in gpus}
        slices: dict[str | None, CpuSet] = {}  # A split GPU has the slices of its partitions.
        for owner, cpus in zip(owners, self._slice_cpus(owners, widen), strict=True):
            for name in names.intersection((owner.name, owner.parent)):
                slices[name] = slices.get(name, cpus) | cpus

        def share(device: Device) -> CpuSet:
            """Return a device's slice, or else its allowed near CPUs, or else all allowed CPUs."""
            return slices.get(device.name) or (device.cpus & self._allowed) or self._allowed

        return [
            Preference(CpuSet().union(*map(share, gpus)), has_known_locality(gpus))
            for gpus in assigned
        ]


def slice_owners(machine: Machine, allowed: CpuSet, assigned: Iterable[Gpus]) -> Gpus:
    """Return the GPUs that get a slice of `allowed`.

    Those are all the machine's GPUs, unless the cpuset is the job's own: then no slices are kept
    for the GPUs of other jobs.
    """
    ours = {device for gpus in assigned for device in gpus}
    candidates = _rivals(machine, ours)
    if not is_jobs_own(machine, allowed, ours):
        return candidates
    # Withheld devices are other jobs'. Where none is withheld, a small cpuset is the only sign of
    # other jobs, and then the GPUs that this job cannot see count as theirs.
    if any(device.withheld for device in candidates) or not _is_small(machine, allowed):
        return tuple(device for device in candidates if not device.withheld or device in ours)
    return tuple(device for device in candidates if device.visible or device in ours)


def is_jobs_own(machine: Machine, allowed: CpuSet, devices: Collection[Device]) -> bool:
    """Say whether a cpuset was given to one job, and is not what a machine leaves to all jobs.

    It was if it has at most half of the machine, or if the job may open over half of the GPUs.
    """
    if machine.cpus - machine.isolated_cpus <= allowed:
        return False
    candidates = _rivals(machine, devices)
    may_open = sum(not device.withheld for device in candidates)
    return _is_small(machine, allowed) or 2 * may_open > len(candidates)


def _is_small(machine: Machine, allowed: CpuSet) -> bool:
    """Say whether `allowed` has at most half as many CPUs as there are outside `isolcpus`."""
    return 2 * len(allowed) <= len(machine.cpus - machine.isolated_cpus)


def _rivals(machine: Machine, devices: Collection[Device]) -> Gpus:
    """Return all the devices whose workers may want the same cores as these devices' workers."""
    if devices and all(device.kind == "accelerator" for device in devices):
        return _same_makers(machine, devices)
    return machine.catalog.candidates


def _same_makers(machine: Machine, accelerators: Iterable[Device]) -> Gpus:
    """Return all the machine's accelerators that are of the same makers as these."""

    def maker(device: Device) -> int | None:
        return machine.bus.device(device.pci).vendor_id if device.pci else None

    makers = set(map(maker, accelerators))
    devices = machine.inventory.with_accelerators.devices
    return tuple(d for d in devices if d.kind == "accelerator" and maker(d) in makers)


def slices_of(machine: Machine, gpus: Gpus, widen: bool) -> CpuSet:
    """Return the CPUs of these GPUs' slices.

    Options that leave cores out do not count. So every job finds the same slices, and no two meet.
    """
    owners = slice_owners(machine, machine.allowed_cpus, [gpus])
    return Planner(machine, machine.allowed_cpus).place([gpus], widen=widen, slices=owners)[0].cpus


def describe(
    machine: Machine, assigned: Sequence[Gpus], shares: Sequence[CpuSet], *, widened: bool = False
) -> Plan:
    """Return the placements of workers that have these GPUs and CPUs. No quota is applied yet."""
    core_of = machine.core_numbers
    cores_by_rank = [{core_of[cpu] for cpu in cpus} for cpus in shares]
    workers_on = Counter(core for cores in cores_by_rank for core in cores)
    placements = []
    for rank, (gpus, cpus, cores) in enumerate(zip(assigned, shares, cores_by_rank, strict=True)):
        fit = _fit(machine, gpus, cpus, cores, widened)
        shared = any(workers_on[core] > 1 for core in cores)
        placements.append(
            Placement(
                rank=rank,
                devices=tuple(device.name for device in gpus),
                pci=tuple(device.pci for device in gpus if device.pci),
                cpus=cpus,
                memory_nodes=memory_nodes(machine, cpus),
                threads=len(cores),
                fit=fit,
                shared=shared,
                nic=None,
                reason=reason_for(gpus, fit, len(cores), shared),
                device_indices=tuple(n for gpu in gpus for n in _runtime_numbers(machine, gpu)),
            )
        )
    result = Plan(placements)
    result.machine = machine
    return result


def _fit(machine: Machine, gpus: Gpus, cpus: CpuSet, cores: set[int], widened: bool) -> Fit:
    """Return how near a worker's CPUs are to its GPUs. `cores` are the numbers of their cores."""
    if not has_known_locality(gpus):
        return "unknown"
    # One of several GPUs may have no near CPU to be had.
    if len(gpus) > 1 and not all(gpu.cpus & (machine.allowed_cpus | cpus) for gpu in gpus):
        return "remote"
    near = CpuSet().union(*(gpu.cpus for gpu in gpus))
    if cpus <= near or all(machine.cores[core] & near for core in cores):
        return "local"
    if widened and cpus <= near.union(*(package for package in machine.packages if package & near)):
        return "package"
    return "remote"


def _runtime_numbers(machine: Machine, device: Device) -> list[int]:
    """Return the numbers by which a GPU's runtime knows it: several, if it is split."""
    if device.kind != "gpu" or not device.slot:
        return []
    vendor = machine.inventory.vendor_of(device)
    catalog = machine.catalog
    numbers = vendor.numbers_of(device.slot) if vendor and catalog.vendor else []
    if not numbers and device in catalog.visible:
        return [catalog.visible.index(device)]
    return numbers


def reason_for(gpus: Gpus, fit: str, cores: int, shared: bool) -> str:
    """Return the phrase that explains a placement, such as "8 cores near gpu:0"."""
    names = listing([device.name for device in gpus], 3)
    noun = "cores" if cores > 1 else "core"
    what = f"{cores} shared {noun}" if shared else f"{cores} {noun}"
    if not gpus:
        return f"{what}; no GPU"
    if fit == "unknown":
        return f"{what}; locality unknown"
    if fit == "package":
        return f"{what} in the package of {names}"
    return f"{what} near {names}" if fit == "local" else f"{what}; too few free near {names}"
