"""Hides the other GPUs from a worker, for `--isolate`, or from a whole job, for `--pick`."""

from collections.abc import Sequence

from topomap.decision.situation import Situation
from topomap.discovery.machine import Machine
from topomap.model.device import Device
from topomap.model.drivers import Slot
from topomap.model.errors import BindError, Notices, listing
from topomap.placement.mapping import Gpus
from topomap.placement.values import Placement
from topomap.vendors.base import Isolation, Vendor


def isolated(
    case: Situation, placement: Placement, notices: Notices
) -> tuple[Placement, dict[str, str]]:
    """The variables that hide GPUs, and the placement with its devices' numbers under those."""
    machine, request = case.machine, case.request
    if not request.picked and not request.isolate:
        return placement, {}
    own, isolation = tuple(map(machine.device, placement.devices)), None
    if request.picked:
        isolation = _isolation(machine, request.picked.devices)
        if not isolation and machine.catalog.vendor:  # It would use GPUs that others have claimed.
            raise BindError(_failure(machine, request.picked.devices))
        if not isolation:
            notices.add("not-isolated", _failure(machine, request.picked.devices))
    if request.isolate and own:
        if case.named.doubt:
            return _by_numbers(machine, placement, own, notices)
        if not (narrower := _isolation(machine, own)):
            notices.add("not-isolated", _failure(machine, own))
        isolation = narrower or isolation
    if not isolation:
        return placement, {}
    new = {slot: number for number, slot in enumerate(isolation.order)}
    indices = dict.fromkeys(new[s if s in new else Slot(s.address)] for s in _slots(machine, own))
    return placement._replace(device_indices=tuple(indices)), dict(isolation.variables)


def _by_numbers(
    machine: Machine, placement: Placement, own: Gpus, notices: Notices
) -> tuple[Placement, dict[str, str]]:
    """For devices that are known only by their runtime's numbers."""
    vendor = machine.inventory.vendor_of(own[0])
    numbers = list(dict.fromkeys(placement.device_indices))
    if vendor and (variables := vendor.isolate_numbers(numbers)):
        return placement._replace(device_indices=tuple(range(len(numbers)))), variables
    notices.add("not-isolated", _failure(machine, own, placement.devices))
    return placement, {}


def _isolation(machine: Machine, devices: Gpus) -> Isolation | None:
    vendor, slots = machine.inventory.vendor_of(devices[0]), _slots(machine, devices)
    return vendor.isolate(slots) if vendor and slots else None


def _failure(machine: Machine, devices: Gpus, names: Sequence[str] = ()) -> str:
    has_runtime = _slots(machine, devices)
    cause = "an index would be a guess" if has_runtime else "no one runtime offers that here"
    return f"cannot isolate {listing(names or [device.name for device in devices], 3)}: {cause}"


def _slots(machine: Machine, devices: Gpus) -> list[Slot]:
    vendor = machine.inventory.vendor_of(devices[0]) if devices else None
    return _runtime_slots(vendor, devices) if vendor else []


def _runtime_slots(vendor: Vendor, devices: Sequence[Device]) -> list[Slot]:
    """The devices, with a split GPU's visible partitions in its place. Empty if one is hidden."""
    slots: list[Slot] = []
    for device in devices:
        own = [slot for slot in vendor.numbering.visible if slot.address == device.pci]
        if device.parent and (slot := device.slot):
            # CUDA lists only some MIG instances until they are named.
            free = not device.withheld and not any(
                name in vendor.env for name in vendor.device_lists
            )
            is_its = any(unit.slot == slot for unit in vendor.numbering.units)
            own = [slot] if is_its and (free or slot in own or Slot(slot.address) in own) else []
        if not own:
            return []
        slots += own
    return list(dict.fromkeys(slots))
