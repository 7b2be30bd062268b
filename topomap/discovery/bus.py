"""The PCI bus, with what override files correct in it: devices, the way up from each, and NICs."""

from collections.abc import Callable
from functools import cached_property

from topomap.discovery.hints import Hints
from topomap.discovery.models import model_name
from topomap.discovery.source import Source
from topomap.model.address import PciAddress
from topomap.model.cpuset import CpuSet
from topomap.model.links import Hop, hops
from topomap.model.network import Nic, unnamed
from topomap.model.parts import PciDevice, is_network, nodes_of
from topomap.model.paths import under_switches, upstream
from topomap.vendors.classes import may_compute


class Bus:
    def __init__(
        self, source: Source, hints: Hints, vendor_id: Callable[[PciAddress], int | None]
    ) -> None:
        """`vendor_id` gives the vendor whose driver lists a GPU."""
        self._source, self._hardware = source, source.hardware
        self._hints, self._vendor_id = hints, vendor_id
        self.uses_nccl_file = False  # whether a device's locality has been looked up there

    def device(self, address: PciAddress) -> PciDevice:
        """A PCI device, where a file puts it or the nearest bridge above it, if one does."""
        hardware = self._hardware
        device, overrides = hardware.pci_device(address), self._hints.given.cpus
        if device.vendor_id is None and may_compute(device.class_id):  # as in a partial copy
            device = device._replace(vendor_id=self._vendor_id(address))
        if not overrides and device.locality == "unknown":
            overrides, self.uses_nccl_file = self._hints.nccl.cpus, True
        chain = upstream(hardware.pci_device, address) if overrides else []
        stated = next((overrides[d.address] for d in chain if d.address in overrides), CpuSet())
        if not (cpus := stated & hardware.online):
            return device
        nodes = nodes_of(cpus, hardware.nodes)
        return device._replace(cpus=cpus, numa_nodes=nodes, locality="override")

    def model(self, device: PciDevice) -> str | None:
        recorded = self._hardware.model(device.address)
        return model_name(device, live=self._source.live, recorded=recorded)

    def upstream(self, address: PciAddress) -> list[PciDevice]:
        """A device, and then each bridge above it."""
        chain = upstream(self.device, address)
        if self._source.whole_switches:  # the device stands in for the ports that are not listed
            return [entry for device in chain for entry in (device, chain[0])]
        return chain

    def route(self, address: PciAddress) -> list[PciDevice]:
        """`upstream`, with the switches that a VM hides and its cloud's file shows."""
        chain = self.upstream(address)
        hidden = self._hints.switches.get(address) if len(chain) <= 2 else None
        return under_switches(chain[0], hidden) if hidden else chain

    def hops(self, address: PciAddress | None) -> list[Hop]:
        if not address or address not in self._hardware.pci_classes:
            return []
        return hops(self.upstream(address), self._hardware.link)

    @cached_property
    def nics(self) -> tuple[Nic, ...]:
        """RDMA ports, interfaces, and adapters that have neither, in PCI order."""
        hardware, classes = self._hardware, self._hardware.pci_classes
        named = {address for nic in hardware.nics for address in nic.addresses}
        named |= {name.address for name in hardware.kernel_names if name.kind in ("rdma", "net")}
        others = (a for a, code in classes.items() if is_network(code) and a not in named)
        nics = (*hardware.nics, *(unnamed(self.device(address)) for address in others))
        on_bus = (nic for nic in nics if all(a in classes for a in nic.addresses))
        return tuple(sorted(on_bus, key=lambda nic: (min(nic.addresses), nic.port is None)))
