"""CUDA's numbers: CUDA_VISIBLE_DEVICES as measured on driver 580, and what the libraries add."""

import re
from collections import Counter
from collections.abc import Sequence

from topomap.model.address import PciAddress, as_address
from topomap.model.drivers import Answer, Slot, Unit
from topomap.vendors.lists import Filtered, read_list, unit_at

_INDEX = r"\s*([+-]?[0-9]{1,18})"
_ID = r"(GPU|MIG)-(?:GPU-)?([0-9a-fA-F-]+)(?:/(\d+/\d+))?"


def names_uuids(value: str | None) -> bool:
    """Return whether CUDA takes a value of CUDA_VISIBLE_DEVICES as UUIDs, and not as indices."""
    return (value or "").startswith(("GPU-", "MIG-"))


def read_visible(value: str | None, gpus: Sequence[Unit], instances: Sequence[Unit]) -> Filtered:
    """Return the devices that CUDA_VISIBLE_DEVICES leaves, given its value or None if it is unset.

    An index is read as by strtol. Indices and UUIDs do not mix. A repeat fails all of CUDA.
    """

    def find(entry: str) -> Unit | None:
        if names_uuids(value):
            return _by_id(entry, gpus, instances)
        match = re.match(_INDEX, entry)
        return unit_at(gpus, int(match[1])) if match else None

    return Filtered(list(gpus)) if value is None else read_list(value, find, repeats="fail")


def _by_id(entry: str, gpus: Sequence[Unit], instances: Sequence[Unit]) -> Unit | None:
    """Return the one GPU or MIG instance whose UUID starts as `entry` does, or else None."""
    match = re.match(_ID, entry)
    if not match:
        return None
    kind, uuid, instance = match.groups()
    prefix = _digits(uuid)[:32]
    among = [*instances, *gpus] if kind == "MIG" and not instance else gpus
    found = [unit for unit in among if prefix and _digits(_bare_uuid(unit)).startswith(prefix)]
    if instance and len(found) == 1:  # This is the older form, MIG-GPU-<uuid>/<gi>/<ci>.
        inside = [unit for unit in instances if unit.slot.address == found[0].slot.address]
        if inside:  # Otherwise the instances are not known, and their GPU stands for them.
            found = [unit for unit in inside if unit.instance == instance]
    return found[0] if len(found) == 1 else None


def _bare_uuid(unit: Unit) -> str:
    """Return a unit's UUID in lower case and without "GPU-" or "MIG-", or "" if it has none."""
    return (unit.uuid or "")[len("GPU-") :].lower()


def _digits(uuid: str) -> str:
    return uuid.replace("-", "").lower()


def with_mig_uuids(units: Sequence[Unit], nvml: Answer | None) -> list[Unit]:
    """Return `units` with the UUIDs of MIG instances filled in, which NVML has and procfs lacks.

    Instances that only NVML lists are added at the end.
    """
    units = list(units)
    if not nvml or nvml.error:
        return units
    # For each GPU, the position in `units` of each of its instances.
    positions: dict[PciAddress | None, dict[str, int]] = {}
    for position, unit in enumerate(units):
        if unit.instance:
            positions.setdefault(unit.slot.address, {})[unit.instance] = position
    for gpu in nvml.data:
        address = as_address(gpu["pci"])
        own = positions.setdefault(address, {})
        for mig in gpu["mig"]:
            if mig["instance"] in own:
                position = own[mig["instance"]]
                units[position] = units[position]._replace(uuid=mig["uuid"])
            elif address:
                units.append(Unit(Slot(address, len(own)), mig["uuid"], instance=mig["instance"]))
                own[mig["instance"]] = len(units) - 1
    return units


def as_cuda_lists(units: Sequence[Unit], cuda: Answer) -> tuple[list[Unit], list[Slot]]:
    """Return the units, with any that only CUDA knows of, and the visible ones in CUDA's order."""
    units = list(units)
    by_uuid = {(unit.slot.address, _bare_uuid(unit)): unit for unit in reversed(units)}
    listed = Counter(as_address(device["pci"]) for device in cuda.data)
    with_mig = {unit.slot.address for unit in units if unit.slot.partition is not None}
    visible = []
    for device in cuda.data:
        address = as_address(device["pci"])
        if not address:
            continue
        unit = by_uuid.get((address, device["uuid"])) if device["uuid"] else None
        if unit is None:
            unit = _find_or_add(units, address, device["uuid"])
        elif listed[address] > 1 and address not in with_mig:
            # An MPS daemon can show one GPU as several devices, which may have its UUID.
            here = [other for other in units if other.slot.address == address]
            unit = Unit(Slot(address, len(here) - 1), unit.uuid)
            units.append(unit)
        visible.append(unit.slot)
    return units, visible


def _find_or_add(units: list[Unit], address: PciAddress, uuid: str) -> Unit:
    """Return the unit for a CUDA device whose UUID the driver lacks. This may add to `units`."""
    here = [unit for unit in units if unit.slot.address == address]
    if not here:
        units.append(Unit(Slot(address), f"GPU-{uuid}"))
        return units[-1]
    for unit in here:
        if _bare_uuid(unit) == uuid:
            return unit
    gpu, *instances = here
    if not gpu.uuid and not instances:
        return gpu
    # Another UUID at a GPU's address is a MIG instance: the first that has no UUID yet, if any.
    blank = next((unit for unit in instances if not unit.uuid), None)
    units[:] = [unit for unit in units if unit != blank]
    slot = blank.slot if blank else Slot(address, len(instances))
    units.append(Unit(slot, f"MIG-{uuid}"))
    return units[-1]
