"""Gathers a machine's warnings: all so far, or only those that bear on one placement."""

from collections.abc import Sequence

from topomap.discovery.selectors.forms import selector_warnings
from topomap.discovery.topology import Topology
from topomap.model.device import Device
from topomap.model.errors import Notices


def warnings_so_far(machine: Topology) -> Notices:
    """Return the warnings about the parts of the machine that have been read until now."""
    found = Notices(*list(machine.source.files.topics.values()))
    found.extend(machine.hints.warnings)
    if machine.bus.uses_nccl_file:
        found.extend(machine.hints.nccl_warnings)
    if machine.has_read_inventory:
        found.extend(machine.inventory.numbering_warnings)
        found.extend(machine.catalog.warnings)
        found.extend(machine.inventory.opencl_warnings)
    return found


def warnings_for(machine: Topology, devices: Sequence[Device] | None) -> Notices:
    """Return the warnings that bear on a placement near some devices, by default the visible GPUs.

    The result does not depend on what else has been read.
    """
    hardware = machine.hardware
    # Reading these parts files their warnings under the topic "cpus".
    _ = hardware.cores, hardware.l3, hardware.nodes, hardware.isolated, hardware.cgroup
    found = Notices(machine.hints.warnings)
    topics = ["cpus"]
    checked = list(devices or ())
    involves_gpus = devices is None or any(d.kind not in ("region", "pci") for d in devices)
    if involves_gpus:
        vendors = map(machine.inventory.vendor_of, devices) if devices else machine.catalog.vendors
        found.extend(notice for vendor in vendors if vendor for notice in vendor.warnings())
        found.extend(machine.catalog.warnings)
        topics.append("gpus")
        checked += machine.catalog.devices
    addresses = [device.pci for device in checked if device.pci]
    if any(hardware.pci_device(address).locality == "unknown" for address in addresses):
        found.extend(machine.hints.nccl_warnings)
    topics += map(str, addresses)
    about_files = [machine.source.files.topics.get(topic, ()) for topic in topics]
    return Notices(*about_files, found, selector_warnings(machine, devices or ()))
