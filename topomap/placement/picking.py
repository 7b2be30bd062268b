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
    check_count("the number of GPUs to pick", options["pick"])
    count = options["pick"] or 1
    named = {device.name for device in chosen_devices(machine, options)}
    offered = [d for d in machine.catalog.visible if d.name in named or d.parent in named]
    gpus = {g.pci: g for g in machine.gpus if g.pci and any(d.pci == g.pci for d in offered)}
    if len(gpus) < count:
        among = " of those that --devices names" * (options["devices"] is not None)
        raise PlanError(f"cannot pick {count} GPU(s): {len(gpus)} may be used{among}")
    free = [address for address in gpus if address not in holders]
    free.sort(key=lambda address: gpus[address].cpus.isdisjoint(machine.allowed_cpus))
    held: dict[GpuHolder, list[str]] = {}
    for address in (address for address in gpus if address in holders):
        held.setdefault(holders[address], []).append(gpus[address].name)
    others = [f"{','.join(names)} {holder}" for holder, names in held.items()]
    if len(free) < count:
        message = f"{count} GPU(s) are wanted, and {len(free)} free"
        raise TooFewFree("; ".join([message, *others]))

    models: dict[tuple[int | None, ...], list[int]] = {}
    for number, address in enumerate(free):
        pci = machine.bus.device(address)
        parts = sum(device.pci == address and bool(device.parent) for device in offered)
        models.setdefault((parts, pci.vendor_id, pci.device_id), []).append(number)
    enough = {model: group for model, group in models.items() if len(group) >= count}
    # Where some GPUs are split, as by MIG, and others are not, a job expects whole ones.
    groups = [group for model, group in enough.items() if not model[0]] or list(enough.values())
    subsets = Subsets(_weights(machine, free), [_nodes(gpus[address]) for address in free])
    best = (subsets.best(group, count) for group in groups or [list(range(len(free)))])
    chosen = [free[number] for number in max(best, key=subsets.score)]
    why = _why(machine, [gpu for address, gpu in gpus.items() if address in chosen], len(free))
    reason = "; ".join([why + ("" if groups else ", though their models differ"), *others])
    return Picked(tuple(device for device in offered if device.pci in chosen), reason)


def choices(machine: Machine, options: Options) -> Iterator[Picked]:
    """Picks that may come about as GPUs come free: the best, and then each run of neighbours."""
    yield (best := pick(machine, options, {}))
    gpus = sorted({gpu.pci for gpu in chosen_devices(machine, options) if gpu.pci and gpu.visible})
    for start in range(len(gpus)):
        others = (gpus[start:] + gpus[:start])[len(best.addresses) :]
        yield pick(machine, options, dict.fromkeys(others, GpuHolder("claimed")))


def pick_warnings(machine: Machine) -> Notices:
    """After `pick`, which has read the links."""
    unread = (each for each in warnings_so_far(machine) if each.code == "nvlink-unknown")
    return Notices(unread, link_warnings(machine))


def _weight(machine: Machine, one: PciAddress, other: PciAddress) -> int:
    """By directness, bandwidth and kind, in such a way that sums compare likewise."""
    path = machine.paths.between(one, other)
    bandwidth = path.bandwidth or machine.paths.pcie_bandwidth(one, other) or 0
    kind = len(PATH_KINDS) - (PATH_KINDS.index(path.kind) if path.kind in PATH_KINDS else -1)
    # A VM can report PCIe links that the GPU does not have. KFD gives no figures for a path that
    # passes through other GPUs.
    directness = 0 if path.kind in PATH_KINDS else 2 if path.links or path.bandwidth else 1
    return directness << 96 | round(bandwidth * 10) << 32 | kind


def _weights(machine: Machine, gpus: Sequence[PciAddress]) -> list[list[int]]:
    weights = [[0] * len(gpus) for _ in gpus]
    for a, b in combinations(range(len(gpus)), 2):
        weights[a][b] = weights[b][a] = _weight(machine, gpus[a], gpus[b])
    return weights


def _nodes(gpu: Device) -> int:
    return sum(1 << node for node in gpu.numa_nodes)


def _why(machine: Machine, chosen: Sequence[Device], free: int) -> str:
    start = f"picked {listing([gpu.name for gpu in chosen], 4)} of {free} free"
    if len(chosen) == 1:
        return start + (", leaving the best-linked ones together" if free > 2 else "")
    pairs = combinations([gpu.pci for gpu in chosen if gpu.pci], 2)
    path = machine.paths.between(*min(pairs, key=lambda pair: _weight(machine, *pair)))
    speed = f" at {path.bandwidth:.3g} GB/s" if path.bandwidth else ""
    nodes = CpuSet(node for gpu in chosen for node in gpu.numa_nodes)
    where = f", near NUMA node {nodes}" if nodes else ""
    return f"{start}, whose weakest link is {path_code(path)}{speed}{where}"
