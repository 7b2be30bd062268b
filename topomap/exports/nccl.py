"""Writes the topology XML that NCCL_TOPO_FILE takes."""

from collections.abc import Iterator
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from topomap.decision.nics import network_of
from topomap.discovery.machine import Machine
from topomap.model.address import PciAddress
from topomap.model.errors import Notices, listing
from topomap.model.parts import PciDevice
from topomap.model.paths import switches

# NCCL has room for 256 elements, the file's and its own together. It adds some for its GPU and
# that GPU's links, and a <nic> and a <net> for each adapter.
_ROOM = 256 - 24
_FOR_A_NIC = 2
_LONGEST_VALUE = 254


def nccl_xml(machine: Machine, notices: Notices) -> str:
    """Return the text of a topology file for NCCL, with the machine's GPUs and NICs."""
    wanted = list(_devices(machine))
    if unplaced := [str(device.address) for device in wanted if not device.numa_nodes]:
        message = f"{listing(unplaced, 3)} are left out, since their locality is unknown"
        notices.add("left-out", message)
    wanted = [device for device in wanted if device.numa_nodes]
    system = _draw(machine, wanted, every_node=True)
    if _size(system, wanted) > _ROOM:
        system = _draw_what_fits(machine, wanted, notices)
    indent(system)  # NCCL's own parser takes only spaces, and no XML declaration.
    return tostring(system, encoding="unicode").replace(" />", "/>")


def _draw_what_fits(machine: Machine, wanted: list[PciDevice], notices: Notices) -> Element:
    """Return the XML for as many of the first devices as NCCL has room for. Warn of the rest."""
    kept = wanted[:_ROOM]
    while True:
        system = _draw(machine, kept, every_node=False)
        excess = _size(system, kept) - _ROOM
        if excess <= 0:
            break
        dropped = 1 + excess // 16  # Drop several devices at once while there are far too many.
        kept = kept[: len(kept) - dropped]
    if left_out := [str(device.address) for device in wanted[len(kept) :]]:
        notices.add(
            "left-out",
            f"{listing(left_out, 3)} are left out, since NCCL cannot read a larger topology file",
        )
    return system


def _devices(machine: Machine) -> Iterator[PciDevice]:
    """Yield the GPUs, then the NICs that they use, then other NICs, but no virtual functions."""
    gpus = {gpu.pci for gpu in machine.gpus}
    used = {address for nic in network_of(machine).in_use for address in nic.addresses}
    devices = (d for d in machine.pci if d.address in gpus or d.is_network)
    for device in sorted(devices, key=lambda d: (d.address not in gpus, d.address not in used)):
        if machine.hardware.physical_function(device.address) not in machine.hardware.pci_classes:
            yield device


def _size(system: Element, devices: list[PciDevice]) -> int:
    """Return how many elements NCCL will have once it has added its own for each NIC."""
    return len(list(system.iter())) + _FOR_A_NIC * sum(device.is_network for device in devices)


def _draw(machine: Machine, devices: list[PciDevice], *, every_node: bool) -> Element:
    """Return the XML for these devices. With `every_node`, it has nodes without devices too."""
    system = Element("system", version="1")
    homes = {}
    used = {device.numa_nodes[0] for device in devices}  # NCCL gives a device one node.
    for node in machine.numa_nodes:
        if node.id in used or (node.cpus and every_node):
            homes[node.id] = SubElement(system, "cpu", numaid=str(node.id))
            mask = node.cpus.to_mask()
            if len(mask) <= _LONGEST_VALUE:
                homes[node.id].set("affinity", mask)
    drawn: dict[tuple[int, PciAddress], Element] = {}
    for device in sorted(devices, key=lambda device: device.address):
        home = device.numa_nodes[0]
        parent = homes[home]
        # NCCL draws a switch as its upstream port alone, and leaves out root ports.
        for port in switches(machine.bus.upstream(device.address)):
            if (home, port.address) not in drawn:
                drawn[home, port.address] = _pci(machine, parent, port)
            parent = drawn[home, port.address]
        _pci(machine, parent, device)
    return system


def _pci(machine: Machine, parent: Element, device: PciDevice) -> Element:
    """Add the element of a PCI device or a switch below `parent`, and return it."""
    element = SubElement(parent, "pci", busid=str(device.address))
    element.set("class", f"0x{device.class_id:04x}00")
    for name, value in (("vendor", device.vendor_id), ("device", device.device_id)):
        if value is not None:
            element.set(name, f"0x{value:04x}")
    link = machine.bus.hops(device.address)[0]
    if link.below.max_speed and link.below.max_width:  # Otherwise NCCL reads them from sysfs.
        element.set("link_speed", f"{link.possible_speed:.1f} GT/s PCIe")
        element.set("link_width", str(link.possible_width))
    return element
