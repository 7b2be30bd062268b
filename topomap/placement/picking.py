"""`--pick`: the best-connected free GPUs, and their slices of the machine."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations

from topomap.discovery.holders import GpuHolder
from topomap.discovery.interconnect import link_warnings, path_code
from topomap.discovery.machine import Machine
from topomap.discovery.warnings import warnings_so_far
from topomap.model.address import PciAddress
from topomap.model.cpuset import CpuSet
from topomap.model.device import Device
from topomap.model.errors import Notices, PlanError, listing
from topomap.model.paths import PATH_KINDS
from topomap.placement.mapping import chosen_devices
from topomap.placement.options import Options, check_count
from topomap.placement.subsets import Subsets
from topomap.placement.values import Picked

Holders = Mapping[PciAddress, GpuHolder]


class TooFewFree(PlanError):
    """There are enough GPUs, but others hold some."""


def pick(machine: Machine, options: Options, holders: Holders) -> Picked:
    """Return the best-linked GPUs that have no holder, and the reason for the choice."""
    check_count("the number of GPUs to pick", options["pick"])
    count = options["pick"] or 1
    named = {device.name for device in chosen_devices(machine, options)}
    offered = [d for d in machine.catalog.visible if d.name in named or d.parent in named]
    addresses = {device.pci for device in offered}
    gpus = {gpu.pci: gpu for gpu in machine.gpus if gpu.pci and gpu.pci in addresses}
    if len(gpus) < count:
        message = f"cannot pick {count} GPU(s): only {len(gpus)} may be used"
        if options["devices"] is not None:
            message += " of those that --devices names"
        raise PlanError(message)

    free = [address for address in gpus if address not in holders]
    # Among equally good sets the earliest wins, so GPUs near the allowed CPUs go first.
    free.sort(key=lambda address: gpus[address].cpus.isdisjoint(machine.allowed_cpus))
    busy = _describe_holders(gpus, holders)
    if len(free) < count:
        message = f"{count} GPU(s) are wanted, and {len(free)} free"
        raise TooFewFree("; ".join([message, *busy]))

    alike = _groups_of_one_model(machine, free, offered, count)
    groups = alike or [list(range(len(free)))]
    subsets = Subsets(_weights(machine, free), [_node_bits(gpus[address]) for address in free])
    best = max((subsets.best(group, count) for group in groups), key=subsets.score)
    chosen = [free[number] for number in best]
    why = _why(machine, [gpu for address, gpu in gpus.items() if address in chosen], len(free))
    if not alike:
        why += ", though their models differ"
    devices = tuple(device for device in offered if device.pci in chosen)
    return Picked(devices, "; ".join([why, *busy]))


def _describe_holders(gpus: Mapping[PciAddress, Device], holders: Holders) -> list[str]:
    """Return a phrase for each holder of these GPUs: "gpu:0,gpu:1 claimed by process 7"."""
    held: dict[GpuHolder, list[str]] = {}
    for address, gpu in gpus.items():
        if address in holders:
            held.setdefault(holders[address], []).append(gpu.name)
    return [f"{','.join(names)} {holder}" for holder, names in held.items()]


def _groups_of_one_model(
    machine: Machine, free: Sequence[PciAddress], offered: Sequence[Device], count: int
) -> list[list[int]]:
    """Return the groups of at least `count` alike GPUs, each as positions in `free`."""
    by_model: dict[tuple[int, int | None, int | None], list[int]] = {}
    for number, address in enumerate(free):
        pci = machine.bus.device(address)
        partitions = sum(device.pci == address and bool(device.parent) for device in offered)
        by_model.setdefault((partitions, pci.vendor_id, pci.device_id), []).append(number)
    enough = {model: group for model, group in by_model.items() if len(group) >= count}
    # Where some GPUs are split, as by MIG, and others are not, a job expects whole GPUs.
    whole = [group for (partitions, _, _), group in enough.items() if not partitions]
    return whole or list(enough.values())


def choices(machine: Machine, options: Options) -> Iterator[Picked]:
    """Yield the picks that may arise as GPUs come free: the best, then each run of neighbours."""
    best = pick(machine, options, {})
    yield best
    gpus = sorted({gpu.pci for gpu in chosen_devices(machine, options) if gpu.pci and gpu.visible})
    for start in range(len(gpus)):
        others = (gpus[start:] + gpus[:start])[len(best.addresses) :]
        yield pick(machine, options, dict.fromkeys(others, GpuHolder("claimed")))


def pick_warnings(machine: Machine) -> Notices:
    """Return the warnings about links that could not be read. Call this after `pick`."""
    unread = (notice for notice in warnings_so_far(machine) if notice.code == "nvlink-unknown")
    return Notices(unread, link_warnings(machine))


def _weight(machine: Machine, one: PciAddress, other: PciAddress) -> int:
    """Return a number that is higher for a better path between two GPUs.

    Directness counts first, then bandwidth, then the kind of path. Each has bits of its own, with
    room to spare, so that sums of weights compare in the same way.
    """
    path = machine.paths.between(one, other)
    bandwidth = path.bandwidth or machine.paths.pcie_bandwidth(one, other) or 0
    # Directness beats bandwidth, since a VM can report PCIe links that the GPU does not have.
    if path.kind in PATH_KINDS:
        directness = 0
        nearness = len(PATH_KINDS) - PATH_KINDS.index(path.kind)
    else:
        # KFD gives no figures for a path that passes through other GPUs.
        directness = 2 if path.links or path.bandwidth else 1
        nearness = len(PATH_KINDS) + 1
    return (directness << 96) | (round(bandwidth * 10) << 32) | nearness


def _weights(machine: Machine, gpus: Sequence[PciAddress]) -> list[list[int]]:
    weights = [[0] * len(gpus) for _ in gpus]
    for a, b in combinations(range(len(gpus)), 2):
        weights[a][b] = weights[b][a] = _weight(machine, gpus[a], gpus[b])
    return weights


def _node_bits(gpu: Device) -> int:
    return sum(1 << node for node in gpu.numa_nodes)


def _why(machine: Machine, chosen: Sequence[Device], free: int) -> str:
    """Return the sentence that says which GPUs were picked, and how well they are linked."""
    reason = f"picked {listing([gpu.name for gpu in chosen], 4)} of {free} free"
    if len(chosen) == 1:
        return f"{reason}, leaving the best-linked ones together" if free > 2 else reason
    pairs = combinations([gpu.pci for gpu in chosen if gpu.pci], 2)
    weakest = min(pairs, key=lambda pair: _weight(machine, *pair))
    path = machine.paths.between(*weakest)
    reason += f", whose weakest link is {path_code(path)}"
    if path.bandwidth:
        reason += f" at {path.bandwidth:.3g} GB/s"
    if nodes := CpuSet(node for gpu in chosen for node in gpu.numa_nodes):
        reason += f", near NUMA node {nodes}"
    return reason
