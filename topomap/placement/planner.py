"""The planner: a pure function from a machine and options to placements."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from typing import Unpack

from topomap.model.cpuset import CpuSet
from topomap.model.device import Device
from topomap.model.errors import PlanError
from topomap.model.machine import Machine
from topomap.model.parts import NumaNode, nearest, nodes_of
from topomap.model.selectors import listing, split
from topomap.placement.cores import Wish, divide, ordered_cores, positions
from topomap.placement.values import Options, Placement, Plan, PlanOptions, check_count

Team = tuple[Device, ...]  # one worker's devices


def plan(machine: Machine, workers: int | None = None, **options: Unpack[PlanOptions]) -> Plan:
    """Share a machine among workers: by default, one for each visible GPU. Changes nothing.

    devices           selectors; rank R gets device R mod G
    gpus_per_worker   how many consecutive devices each worker gets
    cores_per_worker  exactly this many, in place of an even share
    smt               False keeps one thread of each core
    reserve           CPUs to leave free: a list, or "N/l3" for N cores of each L3
    p_cores           leave out a hybrid processor's E cores
    slice             give each GPU only the share that it would have if all were in use
    isolated          use isolated CPUs too
    nic               choose each worker's network device
    """
    settings = Options(**options)
    return place(machine, form_teams(machine, workers, settings), settings)


def chosen_devices(machine: Machine, options: Options) -> list[Device]:
    devices = options.devices
    if devices is None:
        return list(machine.reader.quick_catalog.lineup)
    if isinstance(devices, str):
        devices = split(devices)
    elif isinstance(devices, Device):
        devices = [devices]
    if not devices:
        raise PlanError("the list of devices is empty")
    return [d if isinstance(d, Device) else machine.device(d) for d in devices]


def form_teams(machine: Machine, workers: int | None, options: Options) -> list[Team]:
    each = options.gpus_per_worker
    check_count("the number of workers", workers)
    check_count("GPUs per worker", each)
    devices = chosen_devices(machine, options)
    if each > max(len(devices), 1):
        raise PlanError(f"a worker cannot have {each} GPUs: {len(devices)} may be used")
    if not devices:
        return [()] * (workers or 1)
    return [
        tuple(devices[(rank * each + n) % len(devices)] for n in range(each))
        for rank in range(workers or len(devices) // each)
    ]


def place(
    machine: Machine, teams: Sequence[Team], options: Options, allowed: CpuSet | None = None
) -> Plan:
    """One placement for each team. `allowed` replaces the machine's allowed CPUs."""
    check_count("cores per worker", options.cores_per_worker)
    allowed = machine.allowed_cpus if allowed is None else allowed
    cores = usable_cores(machine, allowed, options)
    if options.slice and any(teams):
        wishes = _slices(machine, teams, cores, allowed)
        own = CpuSet().union(*(wish.cpus for wish in wishes))
        cores = [threads for core in cores if (threads := core & own)]
    else:
        wishes = _wishes(machine, teams, cores)
    shares = divide(machine, cores, wishes, options.cores_per_worker)
    return describe(machine, teams, shares, options)


def usable_cores(machine: Machine, allowed: CpuSet, options: Options) -> list[CpuSet]:
    if not allowed:
        raise PlanError(f"none of the online CPUs ({machine.cpus}) is allowed")
    usable = allowed if options.isolated else allowed - machine.isolated_cpus or allowed
    if options.p_cores and not (usable := usable - machine.efficiency_cpus):
        raise PlanError(f"none of the allowed CPUs ({allowed}) belongs to a P core")
    if options.reserve is not None and not (usable := usable - _reserved(machine, usable, options)):
        raise PlanError(f"reserving {options.reserve} leaves none of the allowed CPUs ({allowed})")
    cores = ordered_cores(machine, usable)
    return cores if options.smt else [CpuSet([core.first]) for core in cores]


def _reserved(machine: Machine, usable: CpuSet, options: Options) -> CpuSet:
    if isinstance(options.reserve, int):
        number = options.reserve
        raise PlanError(f"reserve={number} is ambiguous: write '{number}' or '{number}/l3'")
    match = re.fullmatch(r"\s*(\d{1,6})\s*/\s*l3\s*", str(options.reserve).lower())
    if not match:
        return CpuSet(options.reserve or ())
    cores = ordered_cores(machine, usable)
    groups = machine.reader.hardware.l3 or [node.cpus for node in machine.numa_nodes]
    inside = ([core for core in cores if not core.isdisjoint(group)] for group in groups)
    return CpuSet().union(*(core for members in inside for core in members[: int(match[1])]))


def _block(groups: Sequence[CpuSet], index: int, count: int) -> CpuSet:
    """The `index`th of `count` even, consecutive blocks of nodes."""
    start = index * len(groups) // count
    return CpuSet().union(*groups[start : max(start + 1, (index + 1) * len(groups) // count)])


def _wishes(machine: Machine, teams: Sequence[Team], cores: list[CpuSet]) -> list[Wish]:
    nodes = [node.cpus for node in machine.numa_nodes if node.cpus]
    if nodeless := machine.cpus - CpuSet().union(*nodes):
        nodes.append(nodeless)
    if not any(teams):
        usable = CpuSet().union(*cores)
        nodes = [cpus for cpus in nodes if cpus & usable]
        return [Wish(_block(nodes, rank, len(teams)), False) for rank in range(len(teams))]

    def wanted(device: Device) -> CpuSet:
        if device.locality == "unknown":
            lost = [gpu.pci for gpu in machine.gpus if gpu.locality == "unknown"]
            if device.pci in lost:
                return _block(nodes, lost.index(device.pci), len(lost))
        return device.cpus

    near = {device: wanted(device) for team in set(teams) for device in team}
    return [Wish(CpuSet().union(*map(near.__getitem__, team)), _known(team)) for team in teams]


def _known(team: Team) -> bool:
    return bool(team) and all(device.locality != "unknown" for device in team)


def _slices(
    machine: Machine, teams: Sequence[Team], cores: list[CpuSet], allowed: CpuSet
) -> list[Wish]:
    fleet = machine.reader.quick_catalog.fleet
    ours = {device for team in teams for device in team}
    whole = machine.cpus - machine.isolated_cpus
    # Other jobs' GPUs get nothing from a cpuset that is this job's own. Where devices are
    # withheld, those are the other jobs'. Elsewhere a cpuset of half the machine or less
    # counts as this job's, and so the GPUs that it cannot see count as the others'.
    if whole <= allowed:
        peers = list(fleet)
    elif any(device.withheld for device in fleet) or 2 * len(allowed) > len(whole):
        peers = [device for device in fleet if not device.withheld or device in ours]
    else:
        peers = [device for device in fleet if device.visible or device in ours]
    solo = [(device,) for device in peers]
    shares = divide(machine, cores, _wishes(machine, solo, cores), None) if peers else []

    def share(device: Device) -> CpuSet:
        parts = zip(peers, shares, strict=True)
        own = [cpus for peer, cpus in parts if device.name in (peer.name, peer.parent)]
        return CpuSet().union(*own) or device.cpus & allowed or allowed

    return [Wish(CpuSet().union(*map(share, team)), _known(team)) for team in teams]


def describe(
    machine: Machine, teams: Sequence[Team], shares: Sequence[CpuSet], options: Options
) -> Plan:
    """Complete the placements, now that each worker has its CPUs."""
    core_of = positions(machine.cores)
    held = [{core_of[cpu] for cpu in cpus} for cpus in shares]
    holders = Counter(core for cores in held for core in cores)
    nics: Sequence[str | None] = [None] * len(teams)
    if options.nic:
        from topomap.placement.nics import match_nics

        nics = match_nics(machine, teams, shares)
    placements = []
    for rank, (team, cpus, cores) in enumerate(zip(teams, shares, held, strict=True)):
        near = CpuSet().union(*(device.cpus for device in team))
        is_near = cpus <= near or all(machine.cores[core] & near for core in cores)
        fit = "unknown" if not _known(team) else "local" if is_near else "remote"
        shared = any(holders[core] > 1 for core in cores)
        placements.append(
            Placement(
                rank,
                tuple(device.name for device in team),
                tuple(device.pci for device in team if device.pci),
                cpus,
                memory_nodes(machine, cpus),
                threads_within_quota(machine, len(cores), len(teams)),
                fit,
                shared,
                nics[rank],
                _reason(team, fit, len(cores), shared),
                _indices(machine, team),
            )
        )
    result = Plan(placements)
    result.machine = machine
    return result


def threads_within_quota(machine: Machine, threads: int, workers: int) -> int:
    quota = machine.cpu_quota
    return max(1, min(threads, int(quota / workers))) if quota else threads


def _indices(machine: Machine, team: Team) -> tuple[int, ...]:
    def index(device: Device) -> int | None:
        if device.runtime_name:
            return int(device.runtime_name.partition(":")[2])
        lineup = machine.reader.quick_catalog.lineup if device.kind == "gpu" else ()
        return lineup.index(device) if device in lineup else None

    return tuple(number for number in map(index, team) if number is not None)


def _reason(team: Team, fit: str, cores: int, shared: bool) -> str:
    names = listing([device.name for device in team], 3)
    what = f"{cores}{' shared' * shared} core{'s' * (cores > 1)}"
    if not team:
        return f"{what}; no GPU"
    if fit == "unknown":
        return f"{what}; locality unknown"
    return f"{what} near {names}" if fit == "local" else f"{what}; too few free near {names}"


def memory_nodes(machine: Machine, cpus: CpuSet) -> tuple[int, ...]:
    """The nodes of `cpus`, with the nearest usable ones in place of any that is not."""
    allowed = set(machine.allowed_nodes)

    def of_kind(kind: str) -> list[NumaNode]:
        return [n for n in machine.numa_nodes if n.id in allowed and n.memory_kind == kind]

    usable = of_kind("ordinary") or of_kind("special")
    homes = nodes_of(cpus, machine.numa_nodes)
    chosen = [] if homes else usable
    for node in machine.numa_nodes:
        if node.id in homes:
            chosen += [node] if node in usable else nearest(node, usable)
    return tuple(sorted({node.id for node in chosen}))
