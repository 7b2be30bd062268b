"""The planner: a pure function from a machine and options to placements."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from topomap.discovery.machine import Machine
from topomap.model.cpuset import CpuSet
from topomap.model.device import Device, nearest_cpus
from topomap.model.errors import listing
from topomap.model.parts import positions
from topomap.placement.cores import Preference, divide, ordered_cores
from topomap.placement.mapping import Gpus
from topomap.placement.memory import memory_nodes
from topomap.placement.options import DEFAULTS, Options, check_count
from topomap.placement.usable import usable_cores
from topomap.placement.values import Fit, Placement, Plan
from topomap.placement.widen import widen


def slices_of(machine: Machine, gpus: Gpus, options: Options) -> CpuSet:
    """The same in every job, whatever cores its options leave out, so that no two jobs meet."""
    return place(machine, [gpus], DEFAULTS | {"slice": True, "widen": options["widen"]})[0].cpus


def place(
    machine: Machine,
    assigned: Sequence[Gpus],
    options: Options,
    allowed: CpuSet | None = None,
    *,
    among: Gpus = (),
    workers: int = 0,
) -> Plan:
    """One placement for each worker's GPUs. `allowed` replaces the machine's allowed CPUs.

    `among` are the GPUs that get slices, and `workers` all that run here, where those are known.
    """
    check_count("cores per worker", each := options["cores_per_worker"])
    allowed = machine.allowed_cpus if allowed is None else allowed
    cores = usable_cores(machine, allowed, options)
    if options["slice"] and any(assigned):
        preferences = _slices(machine, assigned, cores, allowed, among, options)
        own = CpuSet().union(*(preference.cpus for preference in preferences))
        shares = divide(machine, _within(cores, own), preferences, each)
    elif each:
        shares = divide(machine, cores, _preferences(machine, assigned, cores), each)
    else:
        shares = _divide_with_floor(machine, assigned, cores, workers or len(assigned))
    if options["widen"] and not (options["slice"] and any(assigned)):
        shares = _widened(machine, assigned, cores, shares, each)
    # A target that is a set of CPUs is never left, even if its workers have to share them.
    for gpus in dict.fromkeys(gpus for gpus in assigned if _is_cpu_set(gpus)):
        target = allowed & CpuSet().union(*(device.cpus for device in gpus))
        ranks = [rank for rank, theirs in enumerate(assigned) if theirs == gpus]
        if target and not all(shares[rank] <= target for rank in ranks):
            inside = _within(cores, target) or usable_cores(machine, target, options)
            redone = divide(machine, inside, [Preference(target, True)] * len(ranks), each)
            for rank, cpus in zip(ranks, redone, strict=True):
                shares[rank] = cpus
    return describe(machine, assigned, shares, widened=bool(options["widen"]))


def _widened(
    machine: Machine,
    assigned: Sequence[Gpus],
    cores: list[CpuSet],
    shares: list[CpuSet],
    each: int | None = None,
) -> list[CpuSet]:
    near = [preference.cpus for preference in _preferences(machine, assigned, cores)]
    homes = [
        CpuSet() if _is_cpu_set(gpus) else own for gpus, own in zip(assigned, near, strict=True)
    ]
    if not each:
        return widen(machine, cores, shares, homes)
    if all(cpus <= own for cpus, own in zip(shares, near, strict=True)):
        return shares
    # Too few are near, so each starts again from its even part of those.
    even = _divide_with_floor(machine, assigned, cores, len(assigned))
    grown = widen(
        machine, cores, [CpuSet().union(*_within(cores, c)[:each]) for c in even], homes, each
    )
    return grown if all(len(_within(cores, cpus)) == each for cpus in grown) else shares


def _within(cores: Sequence[CpuSet], cpus: CpuSet) -> list[CpuSet]:
    return [threads for core in cores if (threads := core & cpus)]


def _is_cpu_set(gpus: Gpus) -> bool:
    return bool(gpus) and all(device.kind == "region" for device in gpus)


def _divide_with_floor(
    machine: Machine, assigned: Sequence[Gpus], cores: list[CpuSet], workers: int
) -> list[CpuSet]:
    """Even shares of each pool, but none below its floor.

    That is half of the lesser of an even share of `cores` and its share of the whole machine.
    """

    def sizes(cores: Sequence[CpuSet], shares: Sequence[CpuSet]) -> list[int]:
        firsts = CpuSet(core.first for core in cores)
        return [len(cpus & firsts) for cpus in shares]

    preferences, even = _preferences(machine, assigned, cores), len(cores) // workers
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


def _slices(
    machine: Machine,
    assigned: Sequence[Gpus],
    cores: list[CpuSet],
    allowed: CpuSet,
    among: Gpus,
    options: Options,
) -> list[Preference]:
    candidates = machine.catalog.candidates
    ours = {device for gpus in assigned for device in gpus}
    whole = machine.cpus - machine.isolated_cpus
    # Other jobs' GPUs get nothing from a cpuset that is this job's own. Where devices are
    # withheld, those are the other jobs'. Elsewhere a cpuset of half the machine or less
    # counts as this job's, and so the GPUs that it cannot see count as the others'.
    if among:
        peers = list(among)
    elif whole <= allowed:
        peers = list(candidates)
    elif any(device.withheld for device in candidates) or 2 * len(allowed) > len(whole):
        peers = [device for device in candidates if not device.withheld or device in ours]
    else:
        peers = [device for device in candidates if device.visible or device in ours]
    singly = [(device,) for device in peers]
    shares = _divide_with_floor(machine, singly, cores, len(peers)) if peers else []
    if options["widen"]:
        shares = _widened(machine, singly, cores, shares)

    own: dict[str | None, CpuSet] = {}  # a split GPU has the shares of its partitions
    for peer, cpus in zip(peers, shares, strict=True):
        for name in (peer.name, peer.parent):
            own[name] = own.get(name, cpus) | cpus

    def share(device: Device) -> CpuSet:
        return own.get(device.name) or device.cpus & allowed or allowed

    return [Preference(CpuSet().union(*map(share, gpus)), _known(gpus)) for gpus in assigned]


def describe(
    machine: Machine, assigned: Sequence[Gpus], shares: Sequence[CpuSet], *, widened: bool = False
) -> Plan:
    """Complete the placements, now that each worker has its CPUs."""
    core_of = positions(machine.cores)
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
                threads_within_quota(machine, len(cores), len(assigned)),
                fit,
                shared,
                None,
                _reason(gpus, fit, len(cores), shared),
                _indices(machine, gpus),
            )
        )
    result = Plan(placements)
    result.machine = machine
    return result


def threads_within_quota(machine: Machine, threads: int, workers: int) -> int:
    quota = machine.cpu_quota
    return max(1, min(threads, int(quota / workers))) if quota else threads


def _indices(machine: Machine, gpus: Gpus) -> tuple[int, ...]:
    def numbers(device: Device) -> list[int]:
        if device.kind != "gpu" or not device.slot:
            return []
        vendor, visible = machine.inventory.vendor_of(device), machine.catalog.visible
        own = vendor.numbers_of(device.slot) if vendor and machine.catalog.vendor else []
        return own or ([visible.index(device)] if device in visible else [])

    return tuple(number for device in gpus for number in numbers(device))


def _reason(gpus: Gpus, fit: str, cores: int, shared: bool) -> str:
    names = listing([device.name for device in gpus], 3)
    what = f"{cores}{' shared' * shared} core{'s' * (cores > 1)}"
    if not gpus:
        return f"{what}; no GPU"
    if fit == "unknown":
        return f"{what}; locality unknown"
    if fit == "package":
        return f"{what} in the package of {names}"
    return f"{what} near {names}" if fit == "local" else f"{what}; too few free near {names}"
