"""The planner: a pure function from a machine and options to placements."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from functools import cache, partial

from topomap.discovery.machine import Machine
from topomap.model.cpuset import CpuSet
from topomap.model.device import Device, nearest_cpus
from topomap.model.errors import listing
from topomap.placement.cores import Preference, divide, ordered_cores
from topomap.placement.mapping import Gpus
from topomap.placement.memory import memory_nodes
from topomap.placement.options import DEFAULTS, Options, check_count
from topomap.placement.sharing import SharedCores, Slice
from topomap.placement.usable import usable_cores
from topomap.placement.values import Fit, Placement, Plan


class Planner:
    """Divides the usable cores among `allowed`. It reads only the options that filter cores."""

    def __init__(
        self, machine: Machine, allowed: CpuSet, options: Options = DEFAULTS, isolated: bool = False
    ) -> None:
        """`isolated` lets isolated CPUs be used, whatever the options say."""
        self._machine, self._allowed = machine, allowed
        self._usable = partial(usable_cores, machine, options=options, isolated=isolated)
        self.cores = self._usable(allowed)
        # A dry run asks about each GPU in turn, and the slices are the same for all.
        self._slice_cpus = cache(self._find_slice_cpus)
        self._shared: tuple[Gpus, SharedCores] | None = None

    def place(
        self,
        assigned: Sequence[Gpus],
        *,
        count: int | None = None,
        widen: bool = False,
        slices: Gpus | None = None,
    ) -> Plan:
        """One placement for each worker's GPUs, of `count` cores or else an even share.

        With `slices`, each of those GPUs has a slice, and a worker keeps to its own GPUs'.
        """
        check_count("cores per worker", count)
        machine, cores = self._machine, self.cores
        if slices is not None and any(assigned):
            preferences = self._slices(assigned, slices, widen)
            own = CpuSet().union(*(preference.cpus for preference in preferences))
            shares = divide(machine, _within(cores, own), preferences, count)
        else:
            if count:
                shares = divide(machine, cores, _preferences(machine, assigned, cores), count)
            else:
                shares = _divide_with_floor(machine, assigned, cores)
            shares = _widened(machine, assigned, cores, shares, count) if widen else shares
        return describe(machine, assigned, self._on_target(assigned, shares, count), widened=widen)

    def _on_target(
        self, assigned: Sequence[Gpus], shares: list[CpuSet], count: int | None
    ) -> list[CpuSet]:
        """A target that is a set of CPUs is never left, even if its workers have to share them."""
        for gpus in dict.fromkeys(gpus for gpus in assigned if _is_cpu_set(gpus)):
            target = self._allowed & CpuSet().union(*(device.cpus for device in gpus))
            ranks = [rank for rank, theirs in enumerate(assigned) if theirs == gpus]
            if target and not all(shares[rank] <= target for rank in ranks):
                inside = _within(self.cores, target) or self._usable(target)
                wanted = [Preference(target, True)] * len(ranks)
                redone = divide(self._machine, inside, wanted, count)
                for rank, cpus in zip(ranks, redone, strict=True):
                    shares[rank] = cpus
        return shares

    def _find_slice_cpus(self, owners: Gpus, widen: bool) -> list[CpuSet]:
        singly = [(device,) for device in owners]
        if widen:
            return _widened(self._machine, singly, self.cores, self._slice_cpus(owners, False))
        return _divide_with_floor(self._machine, singly, self.cores) if owners else []

    def shared_cores(self, owners: Gpus) -> SharedCores:
        """Return the shared cores of a machine on which these GPUs have slices."""
        if not self._shared or self._shared[0] != owners:
            self._shared = owners, self._find_shared_cores(owners)
        return self._shared[1]

    def _find_shared_cores(self, owners: Gpus) -> SharedCores:
        def near(gpus: Gpus) -> list[CpuSet]:
            wanted = _preferences(self._machine, [(gpu,) for gpu in gpus], self.cores)
            return [preference.cpus for preference in wanted]

        plain, widened = self._slice_cpus(owners, False), self._slice_cpus(owners, True)
        slices = list(map(Slice, plain, widened, near(owners)))
        near_others = CpuSet().union(*near(_rivals(self._machine, owners)))
        return SharedCores(self._machine, self.cores, owners, slices, near_others)

    def _slices(self, assigned: Sequence[Gpus], owners: Gpus, widen: bool) -> list[Preference]:
        names = {device.name for gpus in assigned for device in gpus}
        own: dict[str | None, CpuSet] = {}  # a split GPU has the slices of its partitions
        for owner, cpus in zip(owners, self._slice_cpus(owners, widen), strict=True):
            for name in names.intersection((owner.name, owner.parent)):
                own[name] = own.get(name, cpus) | cpus

        def share(device: Device) -> CpuSet:
            return own.get(device.name) or device.cpus & self._allowed or self._allowed

        return [Preference(CpuSet().union(*map(share, gpus)), _known(gpus)) for gpus in assigned]


def slice_owners(machine: Machine, allowed: CpuSet, assigned: Iterable[Gpus]) -> Gpus:
    """The GPUs that get a slice of `allowed`. A job's own cpuset is not kept for other jobs."""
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
    """Whether a cpuset was given to one job, and is not just what a machine leaves to all of them.

    It is if it has at most half of the machine, or if the job may open over half of the GPUs.
    """
    if machine.cpus - machine.isolated_cpus <= allowed:
        return False
    candidates = _rivals(machine, devices)
    may_open = sum(not device.withheld for device in candidates)
    return _is_small(machine, allowed) or 2 * may_open > len(candidates)


def _is_small(machine: Machine, allowed: CpuSet) -> bool:
    return 2 * len(allowed) <= len(machine.cpus - machine.isolated_cpus)


def _rivals(machine: Machine, devices: Collection[Device]) -> Gpus:
    """All the devices whose workers may want the same cores as those of these devices."""
    if devices and all(device.kind == "accelerator" for device in devices):
        return _same_makers(machine, devices)
    return machine.catalog.candidates


def _same_makers(machine: Machine, accelerators: Iterable[Device]) -> Gpus:
    def maker(device: Device) -> int | None:
        return machine.bus.device(device.pci).vendor_id if device.pci else None

    makers, every = set(map(maker, accelerators)), machine.inventory.with_accelerators.devices
    return tuple(d for d in every if d.kind == "accelerator" and maker(d) in makers)


def slices_of(machine: Machine, gpus: Gpus, widen: bool) -> CpuSet:
    """The same in every job, whatever cores its options leave out, so that no two jobs meet."""
    owners = slice_owners(machine, machine.allowed_cpus, [gpus])
    return Planner(machine, machine.allowed_cpus).place([gpus], widen=widen, slices=owners)[0].cpus


def _widened(
    machine: Machine,
    assigned: Sequence[Gpus],
    cores: list[CpuSet],
    shares: list[CpuSet],
    each: int | None = None,
) -> list[CpuSet]:
    from topomap.placement.widen import widen

    near = [preference.cpus for preference in _preferences(machine, assigned, cores)]
    homes = [
        CpuSet() if _is_cpu_set(gpus) else own for gpus, own in zip(assigned, near, strict=True)
    ]
    if not each:
        return widen(machine, cores, shares, homes)
    if all(cpus <= own for cpus, own in zip(shares, near, strict=True)):
        return shares
    # Too few are near, so each starts again from its even part of those.
    even = _divide_with_floor(machine, assigned, cores)
    grown = widen(
        machine, cores, [CpuSet().union(*_within(cores, c)[:each]) for c in even], homes, each
    )
    return grown if all(len(_within(cores, cpus)) == each for cpus in grown) else shares


def _within(cores: Sequence[CpuSet], cpus: CpuSet) -> list[CpuSet]:
    return [threads for core in cores if (threads := core & cpus)]


def _is_cpu_set(gpus: Gpus) -> bool:
    return bool(gpus) and all(device.kind == "region" for device in gpus)


def _divide_with_floor(
    machine: Machine, assigned: Sequence[Gpus], cores: list[CpuSet]
) -> list[CpuSet]:
    """Even shares of each pool, but none below its floor.

    That is half of the lesser of an even share of `cores` and its share of the whole machine.
    """

    def sizes(cores: Sequence[CpuSet], shares: Sequence[CpuSet]) -> list[int]:
        firsts = CpuSet(core.first for core in cores)
        return [len(cpus & firsts) for cpus in shares]

    preferences, even = _preferences(machine, assigned, cores), len(cores) // len(assigned)
    shares = divide(machine, cores, preferences)
    if min(got := sizes(cores, shares)) >= even // 2:
        return shares
    every = ordered_cores(machine, machine.cpus)
    unlimited = sizes(every, divide(machine, every, _preferences(machine, assigned, every)))
    floors = [min(even, size) // 2 for size in unlimited]
    for rank, gpus in enumerate(assigned):
        if _is_cpu_set(gpus) and any(not core.isdisjoint(preferences[rank].cpus) for core in cores):
            floors[rank] = 0
    if all(size >= floor for size, floor in zip(got, floors, strict=True)):
        return shares
    return divide(machine, cores, preferences, floors=floors)


def _block(groups: Sequence[CpuSet], index: int, count: int) -> CpuSet:
    """The `index`th of `count` even, consecutive blocks of nodes."""
    start = index * len(groups) // count
    return CpuSet().union(*groups[start : max(start + 1, (index + 1) * len(groups) // count)])


def _preferences(
    machine: Machine, assigned: Sequence[Gpus], cores: list[CpuSet]
) -> list[Preference]:
    nodes = [node.cpus for node in machine.numa_nodes if node.cpus]
    if nodeless := machine.cpus - CpuSet().union(*nodes):
        nodes.append(nodeless)
    if not any(assigned):
        usable = CpuSet().union(*cores)
        nodes = [cpus for cpus in nodes if cpus & usable]
        return [
            Preference(_block(nodes, rank, len(assigned)), False) for rank in range(len(assigned))
        ]

    def wanted(device: Device) -> CpuSet:
        if device.locality == "unknown":
            lost = [gpu.pci for gpu in machine.gpus if gpu.locality == "unknown"]
            if device.pci in lost:
                return _block(nodes, lost.index(device.pci), len(lost))
        return nearest_cpus(device, machine.numa_nodes)

    near = {device: wanted(device) for gpus in set(assigned) for device in gpus}
    return [
        Preference(
            CpuSet().union(*map(near.__getitem__, gpus)), _known(gpus) and all(d.cpus for d in gpus)
        )
        for gpus in assigned
    ]


def _known(gpus: Gpus) -> bool:
    return bool(gpus) and all(device.locality != "unknown" for device in gpus)


def describe(
    machine: Machine, assigned: Sequence[Gpus], shares: Sequence[CpuSet], *, widened: bool = False
) -> Plan:
    """Complete the placements, now that each worker has its CPUs. No quota is applied yet."""
    core_of = machine.core_numbers
    held = [{core_of[cpu] for cpu in cpus} for cpus in shares]
    holders = Counter(core for cores in held for core in cores)
    placements = []
    for rank, (gpus, cpus, cores) in enumerate(zip(assigned, shares, held, strict=True)):
        near = CpuSet().union(*(device.cpus for device in gpus))
        is_near = cpus <= near or all(machine.cores[core] & near for core in cores)
        packages = near.union(*(p for p in machine.packages if p & near)) if widened else near
        fit: Fit = "local" if is_near else "package" if cpus <= packages else "remote"
        # One of several GPUs may have no near CPU to be had.
        if len(gpus) > 1 and not all(d.cpus & (machine.allowed_cpus | cpus) for d in gpus):
            fit = "remote"
        fit = fit if _known(gpus) else "unknown"
        shared = any(holders[core] > 1 for core in cores)
        placements.append(
            Placement(
                rank,
                tuple(device.name for device in gpus),
                tuple(device.pci for device in gpus if device.pci),
                cpus,
                memory_nodes(machine, cpus),
                len(cores),
                fit,
                shared,
                None,
                reason_for(gpus, fit, len(cores), shared),
                _indices(machine, gpus),
            )
        )
    result = Plan(placements)
    result.machine = machine
    return result


def _indices(machine: Machine, gpus: Gpus) -> tuple[int, ...]:
    def numbers(device: Device) -> list[int]:
        if device.kind != "gpu" or not device.slot:
            return []
        vendor, visible = machine.inventory.vendor_of(device), machine.catalog.visible
        own = vendor.numbers_of(device.slot) if vendor and machine.catalog.vendor else []
        return own or ([visible.index(device)] if device in visible else [])

    return tuple(number for device in gpus for number in numbers(device))


def reason_for(gpus: Gpus, fit: str, cores: int, shared: bool) -> str:
    names = listing([device.name for device in gpus], 3)
    what = f"{cores}{' shared' * shared} core{'s' * (cores > 1)}"
    if not gpus:
        return f"{what}; no GPU"
    if fit == "unknown":
        return f"{what}; locality unknown"
    if fit == "package":
        return f"{what} in the package of {names}"
    return f"{what} near {names}" if fit == "local" else f"{what}; too few free near {names}"
