"""What each runtime makes of its *_VISIBLE_DEVICES variable.

Each function returns the devices that stay, in order, and the entry that ended the list early.
"""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from topomap.model.reader import Unit

_INDEX = r"\s*([+-]?[0-9]{1,18})"
_NVIDIA_ID = r"(GPU|MIG)-(?:GPU-)?([0-9a-fA-F-]+)(?:/(\d+/\d+))?"


class Filtered(NamedTuple):
    units: list[Unit]
    bad_entry: str | None = None


def filter_cuda(value: str, gpus: Sequence[Unit], instances: Sequence[Unit]) -> Filtered:
    """CUDA_VISIBLE_DEVICES, as measured on driver 580.

    An index is read as by strtol. Indices and UUIDs do not mix. A repeat fails all of CUDA.
    """
    by_index = not names_uuids(value)

    def find(entry: str) -> Unit | None:
        if not by_index:
            return _by_nvidia_id(entry, gpus, instances)
        match = re.match(_INDEX, entry)
        return _at(gpus, int(match[1])) if match else None

    return _filter(value, find, repeats="fail")


def names_uuids(value: str) -> bool:
    return value.startswith(("GPU-", "MIG-"))


def _by_nvidia_id(entry: str, gpus: Sequence[Unit], instances: Sequence[Unit]) -> Unit | None:
    if not (match := re.match(_NVIDIA_ID, entry)):
        return None
    kind, prefix, instance = match[1], _digits(match[2])[:32], match[3]
    among = [*instances, *gpus] if kind == "MIG" and not instance else gpus
    found = [unit for unit in among if prefix and _digits((unit.uuid or "")[4:]).startswith(prefix)]
    if instance and len(found) == 1:  # the older form, MIG-GPU-<uuid>/<gi>/<ci>
        inside = [unit for unit in instances if unit.slot.address == found[0].slot.address]
        if inside:  # else the instances are not known, but the GPU is
            found = [unit for unit in inside if unit.instance == instance]
    return found[0] if len(found) == 1 else None


def _digits(uuid: str) -> str:
    return uuid.replace("-", "").lower()


def filter_rocr(value: str, units: Sequence[Unit]) -> Filtered:
    """ROCR_VISIBLE_DEVICES (amd_filter_device.cpp): entries are trimmed, and in any case."""

    def find(entry: str) -> Unit | None:
        entry = entry.strip().upper()
        if re.fullmatch(r"\+?\d{1,18}", entry, re.ASCII):
            return _at(units, int(entry))
        found = [unit for unit in units if (unit.uuid or "").upper().startswith(entry)]
        return found[0] if len(found) == 1 and len(entry) > len("GPU-") else None

    return _filter(value, find, repeats="stop")


def filter_hip(value: str, units: Sequence[Unit]) -> Filtered:
    """HIP_VISIBLE_DEVICES and GPU_DEVICE_ORDINAL (rocdevice.cpp): entries are taken as typed."""

    def find(entry: str) -> Unit | None:
        if re.fullmatch(r"0|[1-9]\d{0,17}", entry, re.ASCII):
            return _at(units, int(entry))
        fits = (unit for unit in units if (unit.uuid or "").startswith(entry))
        return next(fits, None) if entry.startswith("GPU-") else None

    return _filter(value, find, repeats="skip") if value else Filtered(list(units))


def filter_level_zero(value: str, units: Sequence[Unit]) -> Filtered:
    """ZE_AFFINITY_MASK: `device` or `device.subdevice`. It filters but does not reorder."""
    wanted = {entry.strip().partition(".")[0] for entry in value.split(",")}
    kept = [unit for index, unit in enumerate(units) if str(index) in wanted or not value]
    return Filtered(kept, None if kept or not value else value)


def _at(units: Sequence[Unit], index: int) -> Unit | None:
    return units[index] if 0 <= index < len(units) else None


def _filter(value: str, find: Callable[[str], Unit | None], repeats: str) -> Filtered:
    kept: list[Unit] = []
    for entry in value.removesuffix(",").split(",") if value else ():
        unit = find(entry)
        if unit is None or (unit in kept and repeats != "skip"):
            return Filtered([] if unit and repeats == "fail" else kept, entry)
        if unit not in kept:
            kept.append(unit)
    return Filtered(kept)
