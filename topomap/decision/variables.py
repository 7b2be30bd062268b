"""The environment variables that tell a worker, and its libraries, about its placement."""

from collections.abc import Mapping, Sequence

from topomap.decision.request import Binding
from topomap.decision.share import Share
from topomap.decision.state import PLACEMENT
from topomap.discovery.machine import Machine
from topomap.model.device import Device
from topomap.model.drivers import Slot
from topomap.model.errors import Notices, listing
from topomap.model.network import NIC_VARIABLES
from topomap.network.nics import Network
from topomap.network.variables import NicVariables
from topomap.placement.values import Placement
from topomap.vendors.base import Vendor

Changes = dict[str, str | None]  # None unsets a variable


def device_variables(env: Mapping[str, str], placement: Placement) -> Changes:
    changes: Changes = {
        "TOPOMAP_DEVICE": ",".join(map(str, placement.pci)) or None,
        "TOPOMAP_DEVICE_INDEX": ",".join(map(str, placement.device_indices)) or None,
    }
    # An earlier placement's values go. One that the user set stays, if we have none.
    is_ours = PLACEMENT in env
    return {name: value for name, value in changes.items() if value or is_ours}


def isolate(machine: Machine, share: Share, notices: Notices) -> tuple[Placement, Changes]:
    """Narrow the visible devices to the worker's own, which are then numbered from 0."""
    placement = share.placement
    if not (devices := [machine.device(name) for name in placement.devices]):
        return placement, {}
    vendor, numbers = (
        machine.inventory.vendor_of(devices[0]),
        list(dict.fromkeys(placement.device_indices)),
    )
    slots = _runtime_slots(vendor, devices) if vendor else []
    if vendor and slots and share.certain and (result := vendor.isolate(slots)):
        new = {slot: number for number, slot in enumerate(result.order)}
        indices = dict.fromkeys(new[s if s in new else Slot(s.address)] for s in slots)
        return placement._replace(device_indices=tuple(indices)), dict(result.variables)
    if vendor and not share.certain and (variables := vendor.isolate_numbers(numbers)):
        return placement._replace(device_indices=tuple(range(len(numbers)))), dict(variables)
    cause = "an index would be a guess" if slots else "no one runtime offers that here"
    notices.add("not-isolated", f"cannot isolate {listing(placement.devices, 3)}: {cause}")
    return placement, {}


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


_NAMES = ("TOPOMAP_NIC", *NIC_VARIABLES)


def with_nics(
    machine: Machine, network: Network, bindings: list[Binding], is_rank: bool, notices: Notices
) -> list[Binding]:
    """`is_rank`: it is one of a launcher's several."""
    ours = {address for binding in bindings for address in binding.placement.pci}
    has_peers = is_rank or any(gpu.pci not in ours and not gpu.withheld for gpu in machine.gpus)
    variables, result = NicVariables(machine, network, has_peers, notices), []
    notices.extend(network.warnings())
    for binding in bindings:
        placement = network.give(binding.placement)
        new = variables.of(placement.nics)
        kept = {name: value for name, value in binding.exported.items() if name not in _NAMES}
        gone = dict.fromkeys(binding.exported.keys() - kept)  # an earlier placement's
        changes = binding.variables | gone | new
        result.append(binding._replace(placement=placement, variables=changes, exported=kept | new))
    return result
