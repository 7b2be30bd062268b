"""Gathers a machine's warnings: all so far, or only those that bear on one placement."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from topomap.discovery.selectors.forms import selector_warnings
from topomap.model.device import Device
from topomap.model.errors import Notices

if TYPE_CHECKING:
    from topomap.discovery.machine import Machine


def warnings_so_far(machine: Machine) -> Notices:
    """What is wrong with the parts that have been read."""
    found = Notices(*list(machine.source.files.topics.values()))
    found.extend(machine.hints.warnings)
    if machine.bus.uses_nccl_file:
        found.extend(machine.hints.nccl_warnings)
    if "inventory" in vars(machine):
        found.extend(machine.inventory.numbering_warnings)
        found.extend((*machine.catalog.warnings, *machine.inventory.opencl_warnings))
    return found


def warnings_for(machine: Machine, devices: Sequence[Device] | None) -> Notices:
    """What bears on a placement near some devices, by default the visible GPUs.

    This does not depend on what else has been read.
    """
    hardware = machine.hardware
    _ = hardware.cores, hardware.l3, hardware.nodes, hardware.isolated, hardware.cgroup
    found, topics = Notices(machine.hints.warnings), ["cpus"]
    checked = list(devices or ())
    if devices is None or any(device.kind not in ("region", "pci") for device in devices):
        vendors = map(machine.inventory.vendor_of, devices) if devices else machine.catalog.vendors
        found.extend(notice for vendor in vendors if vendor for notice in vendor.warnings())
        found.extend(machine.catalog.warnings)
        topics.append("gpus")
        checked += machine.catalog.devices
    addresses = [device.pci for device in checked if device.pci]
    if any(hardware.pci_device(address).locality == "unknown" for address in addresses):
        found.extend(machine.hints.nccl_warnings)
    by_topic = machine.source.files.topics
    read = (by_topic.get(topic, ()) for topic in (*topics, *map(str, addresses)))
    return Notices(*read, found, selector_warnings(machine, devices or ()))
