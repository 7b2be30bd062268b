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


def hide_other_gpus(
    situation: Situation, placement: Placement, notices: Notices
) -> tuple[Placement, dict[str, str]]:
    """Return the placement with its devices' new numbers, and the variables that hide the rest."""
    machine = situation.machine
    request = situation.request
    if not request.picked and not request.hides_gpus:
        return placement, {}
    own = tuple(map(machine.device, placement.devices))
    isolation = None
    if request.picked:
        isolation = _showing_only(machine, request.picked.devices)
        if not isolation:
            failure = _failure(machine, request.picked.devices)
            if machine.catalog.vendor:  # The job would use GPUs that others have claimed.
                raise BindError(failure)
            notices.add("not-isolated", failure)
    if request.hides_gpus and own:
        if situation.named.doubt:
            return _hide_by_numbers(machine, placement, own, notices)
        if narrower := _showing_only(machine, own):
            isolation = narrower
        else:
            notices.add("not-isolated", _failure(machine, own))
    if not isolation:
        return placement, {}
    numbers = {slot: number for number, slot in enumerate(isolation.order)}
    # A runtime that offers only whole GPUs gives a partition the number of its GPU.
    slots = (slot if slot in numbers else Slot(slot.address) for slot in _slots(machine, own))
    indices = tuple(dict.fromkeys(numbers[slot] for slot in slots))
    return placement._replace(device_indices=indices), dict(isolation.variables)


def _hide_by_numbers(
    machine: Machine, placement: Placement, own: Gpus, notices: Notices
) -> tuple[Placement, dict[str, str]]:
    """Do the same for devices that are known only by their runtime's numbers."""
    vendor = machine.inventory.vendor_of(own[0])
    numbers = list(dict.fromkeys(placement.device_indices))
    if vendor and (variables := vendor.isolate_numbers(numbers)):
        return placement._replace(device_indices=tuple(range(len(numbers)))), variables
    notices.add("not-isolated", _failure(machine, own, placement.devices))
    return placement, {}


def _showing_only(machine: Machine, devices: Gpus) -> Isolation | None:
    """Return the variables that leave only these devices visible, if there are such."""
    vendor = machine.inventory.vendor_of(devices[0])
    slots = _slots(machine, devices)
    return vendor.isolate(slots) if vendor and slots else None


def _failure(machine: Machine, devices: Gpus, names: Sequence[str] = ()) -> str:
    """Return the message for devices from which the others cannot be hidden."""
    listed = listing(names or [device.name for device in devices], 3)
    if _slots(machine, devices):
        cause = "topomap cannot tell how the GPU runtime numbers them"
        way_out = "set CUDA_VISIBLE_DEVICES or your runtime's equivalent yourself"
    else:
        cause = f"no single GPU runtime (CUDA, HIP or Level Zero) offers {listed} here"
        way_out = "choose GPUs that have cuda:N, hip:N or ze:N names in `topomap devices`"
    return f"cannot hide the GPUs other than {listed}: {cause}; {way_out}"


def _slots(machine: Machine, devices: Gpus) -> list[Slot]:
    """Return the devices as their runtime lists them, or nothing if it does not offer them all."""
    vendor = machine.inventory.vendor_of(devices[0]) if devices else None
    if not vendor:
        return []
    by_device = [_runtime_slots(vendor, device) for device in devices]
    if not all(by_device):
        return []
    return list(dict.fromkeys(slot for slots in by_device for slot in slots))


def _runtime_slots(vendor: Vendor, device: Device) -> list[Slot]:
    """Return a device, or a split GPU's visible partitions. The list is empty if it is hidden."""
    visible = [slot for slot in vendor.numbering.visible if slot.address == device.pci]
    partition = device.slot if device.parent else None
    if not partition:
        return visible
    if all(unit.slot != partition for unit in vendor.numbering.units):
        return []
    # CUDA lists only some MIG instances until they are named. So if nothing hides any, all will do.
    is_filtered = device.withheld or any(name in vendor.env for name in vendor.device_lists)
    is_visible = partition in visible or Slot(partition.address) in visible
    return [partition] if is_visible or not is_filtered else []
