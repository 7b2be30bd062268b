"""NVLinks between GPUs, from NVML's list, NCCL's counts or hwloc's matrix."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from topomap.model.address import PciAddress, as_address
from topomap.model.drivers import Answer
from topomap.model.parts import PciDevice, PeerLink


def _link_speed(gpu: PciDevice) -> int:
    """Return one link's MB/s in one direction, as hwloc counts it."""
    family = (gpu.device_id or 0) >> 8
    if family == 0x15:  # Pascal
        return 20_000
    if family < 0x29:  # before Blackwell
        return 25_000
    return 50_000


def may_have_links(gpu: PciDevice) -> bool:
    """Return whether a GPU's model may have NVLinks. An unknown model may."""
    model = gpu.device_id
    if not model:
        return True
    is_before_pascal = model < 0x1500
    is_ada = 0x2600 <= model < 0x2900
    is_geforce_blackwell = 0x2B00 <= model < 0x3000
    is_t4_or_a10 = model in (0x1EB8, 0x2236, 0x2237)
    return not (is_before_pascal or is_ada or is_geforce_blackwell or is_t4_or_a10)


def from_nvml(gpus: Sequence[PciDevice], nvml: Answer) -> Iterator[PeerLink]:
    """Return the links between `gpus`, given NVML's list of each link's far end."""
    counts: Counter[tuple[PciAddress, PciAddress | None]] = Counter()
    for gpu in nvml.data:
        address = as_address(gpu["pci"])
        for end in gpu["nvlinks"]:
            peer = as_address(end)
            if address and (peer or end == "switch"):
                counts[address, peer] += 1
    return from_counts(gpus, counts)


def from_counts(
    gpus: Sequence[PciDevice], counts: Mapping[tuple[PciAddress, PciAddress | None], int]
) -> Iterator[PeerLink]:
    """Yield the links between `gpus`, given how many lead from each GPU to each far end.

    A far end of None is a switch. Two GPUs with no direct links are joined through the switches.
    """
    for gpu, peer in itertools.combinations(gpus, 2):
        pair = gpu.address, peer.address
        switched = min(counts.get((end, None), 0) for end in pair)
        count = counts.get(pair) or counts.get(pair[::-1]) or switched
        if count:
            total = _link_speed(gpu) * count
            yield PeerLink(ends=frozenset(pair), kind="nvlink", width=count, bandwidth=total)


def from_hwloc(
    gpus: Sequence[PciDevice], bandwidths: Mapping[tuple[PciAddress, PciAddress], int]
) -> Iterator[PeerLink]:
    """Yield the links between `gpus`, given hwloc's matrix of MB/s among GPUs and NVSwitches."""
    fabric = {gpu.address: 0 for gpu in gpus}  # each GPU's bandwidth to the NVSwitches
    for (origin, target), value in bandwidths.items():
        if origin in fabric and target not in fabric:
            fabric[origin] += value
    for gpu, peer in itertools.combinations(gpus, 2):
        pair = gpu.address, peer.address
        total = bandwidths.get(pair) or min(fabric[end] for end in pair)
        if total:
            speed = _link_speed(gpu)
            # From Blackwell on, hwloc's figure for a link depends on its version.
            count = total // speed if speed < 50_000 and total % speed == 0 else None
            yield PeerLink(ends=frozenset(pair), kind="nvlink", width=count, bandwidth=total)
