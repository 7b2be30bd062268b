"""CUDA's numbers: CUDA_VISIBLE_DEVICES as measured on driver 580, and what the libraries add."""

import re
from collections import Counter
from collections.abc import Sequence

from topomap.model.address import as_address
from topomap.model.drivers import Answer, Slot, Unit
from topomap.vendors.lists import Filtered, read_list, unit_at

_INDEX = r"\s*([+-]?[0-9]{1,18})"
_ID = r"(GPU|MIG)-(?:GPU-)?([0-9a-fA-F-]+)(?:/(\d+/\d+))?"


def names_uuids(value: str | None) -> bool:
    return (value or "").startswith(("GPU-", "MIG-"))


def read_visible(value: str | None, gpus: Sequence[Unit], instances: Sequence[Unit]) -> Filtered:
    """An index is read as by strtol. Indices and UUIDs do not mix. A repeat fails all of CUDA."""

    def find(entry: str) -> Unit | None:
        if names_uuids(value):
            return _by_id(entry, gpus, instances)
        match = re.match(_INDEX, entry)
        return unit_at(gpus, int(match[1])) if match else None

    return Filtered(list(gpus)) if value is None else read_list(value, find, repeats="fail")


def _by_id(entry: str, gpus: Sequence[Unit], instances: Sequence[Unit]) -> Unit | None:
    if not (match := re.match(_ID, entry)):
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


def with_mig_uuids(units: Sequence[Unit], nvml: Answer | None) -> list[Unit]:
    """procfs lists MIG instances without their UUIDs, which only NVML has."""
    units, instances = list(units), dict[object, dict[str, int]]()  # each GPU's, by position
    for position, unit in enumerate(units):
        if unit.instance:
            instances.setdefault(unit.slot.address, {})[unit.instance] = position
    for gpu in nvml.data if nvml and not nvml.error else ():
        own = instances.setdefault(address := as_address(gpu["pci"]), {})
        for mig in gpu["mig"]:
            if (known := own.get(mig["instance"])) is not None:
                units[known] = units[known]._replace(uuid=mig["uuid"])
            elif address:
                units.append(Unit(Slot(address, len(own)), mig["uuid"], instance=mig["instance"]))
                own[mig["instance"]] = len(units) - 1
    return units


def as_cuda_lists(units: Sequence[Unit], cuda: Answer) -> tuple[list[Unit], list[Slot]]:
    """The units, with any that only CUDA knows of, and the visible ones in CUDA's order."""
    units, visible = list(units), []
    by_uuid = {(unit.slot.address, (unit.uuid or "")[4:].lower()): unit for unit in reversed(units)}
    listed = Counter(as_address(device["pci"]) for device in cuda.data)
    with_mig = {unit.slot.address for unit in units if unit.slot.partition is not None}
    for device in cuda.data:
        if not (address := as_address(device["pci"])):
            continue
        known = by_uuid.get((address, device["uuid"])) if device["uuid"] else None
        # An MPS daemon can show one GPU as several devices, which may have its UUID.
        if known and (listed[address] == 1 or address in with_mig):
            visible.append(known.slot)
            continue
        here = [unit for unit in units if unit.slot.address == address]
        if known:
            units.append(Unit(Slot(address, len(here) - 1), known.uuid))
            visible.append(units[-1].slot)
            continue
        unit = next((u for u in here if (u.uuid or "")[4:].lower() == device["uuid"]), None)
        if not here:
            units.append(unit := Unit(Slot(address), f"GPU-{device['uuid']}"))
        elif not unit and (here[0].uuid or len(here) > 1):
            # Another UUID at a GPU's address is a MIG instance: the first not yet named.
            blank = next((u for u in here[1:] if not u.uuid), None)
            units = [other for other in units if other != blank]
            slot = blank.slot if blank else Slot(address, len(here) - 1)
            units.append(unit := Unit(slot, f"MIG-{device['uuid']}"))
        visible.append((unit or here[0]).slot)
    return units, visible
