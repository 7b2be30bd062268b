"""Writes the topology XML that NCCL_TOPO_FILE takes."""

from collections.abc import Iterator
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from topomap.decision.plan import network_of
from topomap.discovery.machine import Machine
from topomap.model.address import PciAddress
from topomap.model.errors import Notices, listing
from topomap.model.parts import PciDevice
from topomap.model.paths import switches

# NCCL has room for 256 elements, the file's and its own together. It adds some for its GPU and
# that one's links, and a <nic> and a <net> for each adapter.
_ROOM, _FOR_A_NIC = 256 - 24, 2
_LONGEST_VALUE = 254


def nccl_xml(machine: Machine, notices: Notices) -> str:
    wanted = list(_devices(machine))
    if lost := [str(device.address) for device in wanted if not device.numa_nodes]:
        message = f"{listing(lost, 3)} are left out, since their locality is unknown"
        notices.add("left-out", message)
    wanted = [device for device in wanted if device.numa_nodes]
    system = _draw(machine, wanted, every_node=True)
    if _size(system, wanted) > _ROOM:
        fewer = wanted[:_ROOM]
        while _size(system := _draw(machine, fewer, every_node=False), fewer) > _ROOM:
            fewer = fewer[: len(fewer) - 1 - (_size(system, fewer) - _ROOM) // 16]
        if lost := [str(device.address) for device in wanted[len(fewer) :]]:
            notices.add("left-out", f"{listing(lost, 3)} are left out, since NCCL has no room")
    indent(system)  # with spaces and no declaration: NCCL's own parser takes nothing else
    return tostring(system, encoding="unicode").replace(" />", "/>")


def _devices(machine: Machine) -> Iterator[PciDevice]:
    """GPUs first, then the NICs that they use, then the others."""
    gpus = {gpu.pci for gpu in machine.gpus}
    used = {address for nic in network_of(machine).in_use for address in nic.addresses}
    devices = (d for d in machine.pci if d.address in gpus or d.is_network)
    for device in sorted(devices, key=lambda d: (d.address not in gpus, d.address not in used)):
        if machine.hardware.physical_function(device.address) not in machine.hardware.pci_classes:
            yield device


def _size(system: Element, devices: list[PciDevice]) -> int:
    return len(list(system.iter())) + _FOR_A_NIC * sum(device.is_network for device in devices)


def _draw(machine: Machine, devices: list[PciDevice], *, every_node: bool) -> Element:
    system, homes = Element("system", version="1"), {}
    used = {device.numa_nodes[0] for device in devices}  # NCCL gives a device one node
    for node in machine.numa_nodes:
        if node.id in used or (node.cpus and every_node):
            homes[node.id] = SubElement(system, "cpu", numaid=str(node.id))
            if len(mask := node.cpus.to_mask()) <= _LONGEST_VALUE:
                homes[node.id].set("affinity", mask)
    drawn: dict[tuple[int, PciAddress], Element] = {}
    for device in sorted(devices, key=lambda device: device.address):
        parent = homes[home := device.numa_nodes[0]]
        # NCCL draws a switch as its upstream port alone, and leaves out root ports.
        for port in switches(machine.bus.upstream(device.address)):
            if (home, port.address) not in drawn:
                drawn[home, port.address] = _pci(machine, parent, port)
            parent = drawn[home, port.address]
        _pci(machine, parent, device)
    return system


def _pci(machine: Machine, parent: Element, device: PciDevice) -> Element:
    element = SubElement(parent, "pci", busid=str(device.address))
    element.set("class", f"0x{device.class_id:04x}00")
    for name, value in (("vendor", device.vendor_id), ("device", device.device_id)):
        if value is not None:
            element.set(name, f"0x{value:04x}")
    link = machine.bus.hops(device.address)[0]
    if link.below.max_speed and link.below.max_width:  # NCCL reads what is left out from sysfs
        element.set("link_speed", f"{link.possible_speed:.1f} GT/s PCIe")
        element.set("link_width", str(link.possible_width))
    return element
