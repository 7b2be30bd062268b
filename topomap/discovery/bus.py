"""The PCI bus, with what override files correct in it: devices, the way up from each, and NICs."""

from collections.abc import Callable

from topomap.discovery.hints import Hints
from topomap.discovery.models import model_name
from topomap.discovery.source import Source
from topomap.model.address import PciAddress
from topomap.model.cpuset import CpuSet
from topomap.model.lazy import cached_property
from topomap.model.links import Hop, hops
from topomap.model.network import Nic, unnamed
from topomap.model.parts import Link, PciDevice, is_network, nodes_of
from topomap.model.paths import under_switches, upstream
from topomap.vendors import vendor_with_id
from topomap.vendors.base import Vendor
from topomap.vendors.classes import may_compute


class Bus:
    """The PCI devices of a machine, with the corrections of override files applied."""

    def __init__(
        self, source: Source, hints: Hints, vendor_id: Callable[[PciAddress], int | None]
    ) -> None:
        """`vendor_id` returns the PCI id of the vendor whose driver lists a GPU."""
        self._source = source
        self._hardware = source.hardware
        self._hints = hints
        self._vendor_id = vendor_id
        self.uses_nccl_file = False  # whether a device's locality has been looked up in that file

    def device(self, address: PciAddress) -> PciDevice:
        """Return a PCI device. A file that places it, or a bridge above it, wins over firmware."""
        hardware = self._hardware
        device = hardware.pci_device(address)
        if device.vendor_id is None and may_compute(device.class_id):  # as in a partial copy
            device = device._replace(vendor_id=self._vendor_id(address))
        overrides = self._hints.given.cpus
        if not overrides and device.locality == "unknown":
            overrides = self._hints.nccl.cpus
            self.uses_nccl_file = True
        if not overrides:
            return device
        chain = upstream(hardware.pci_device, address)
        stated = next((overrides[d.address] for d in chain if d.address in overrides), CpuSet())
        cpus = stated & hardware.online
        if not cpus:
            return device
        nodes = nodes_of(cpus, hardware.nodes)
        return device._replace(cpus=cpus, numa_nodes=nodes, locality="override")

    def model(self, device: PciDevice) -> str | None:
        """Return the name of a device's model, if it is known."""
        recorded = self._hardware.model(device.address)
        return model_name(device, live=self._source.live, recorded=recorded)

    def upstream(self, address: PciAddress) -> list[PciDevice]:
        """Return a device, and then each bridge above it."""
        chain = upstream(self.device, address)
        if self._source.whole_switches:  # The device stands in for the ports that are not listed.
            return [entry for device in chain for entry in (device, chain[0])]
        return chain

    def route(self, address: PciAddress) -> list[PciDevice]:
        """Return `upstream`, with the switches that a VM hides and its cloud's file shows."""
        chain = self.upstream(address)
        hidden = self._hints.switches.get(address) if len(chain) <= 2 else None
        return under_switches(chain[0], hidden) if hidden else chain

    def hops(self, address: PciAddress | None) -> list[Hop]:
        """Return the links from a device up to the root. A card's first is its slot's link."""
        if not address or address not in self._hardware.pci_classes:
            return []
        chain = self.upstream(address)
        first, *rest = hops(chain[len(self.card_ports(address)) :], self._hardware.link)
        if first.below.width and first.below.width < (first.possible_width or 0):
            vendor = _maker_of_gpu(chain[0])
            is_resting = vendor and vendor.rests_link(self._source.files, address, first)
            first = first._replace(is_resting=bool(is_resting))
        return [first, *rest]

    def link(self, address: PciAddress) -> Link:
        """Return a device's link or, for a card with a switch of its own, the link of its slot.

        The link between the GPU and that switch says nothing.
        """
        own = self._hardware.link(address)
        ports = self.card_ports(address) if address in self._hardware.pci_classes else ()
        return self._hardware.link(ports[-1]) if ports and not own.silent else own

    def card_ports(self, address: PciAddress) -> tuple[PciAddress, ...]:
        """Return the downstream and the upstream port of a switch on a GPU's card, or nothing."""
        vendor = _maker_of_gpu(self.device(address))
        if not vendor or not vendor.bridge_ids:
            return ()
        ports = self.upstream(address)[1:3]
        if len(ports) < 2 or any(port.vendor_id not in vendor.bridge_ids for port in ports):
            return ()
        # The same makers have chipsets, which are switches too, but serve other devices as well.
        ends = self._below_switches.get(ports[1].address, [])
        is_own = all(end.vendor_id == vendor.pci_id for end in ends)
        is_alone = sum(may_compute(end.class_id) for end in ends) == 1
        return tuple(port.address for port in ports) if is_own and is_alone else ()

    @cached_property
    def _below_switches(self) -> dict[PciAddress, list[PciDevice]]:
        """The devices directly below each switch, by its upstream port, less virtual functions."""
        below: dict[PciAddress, list[PciDevice]] = {}
        for address in self._hardware.pci_classes:
            chain = self.upstream(address)
            if len(chain) > 2 and not self._hardware.physical_function(address):
                below.setdefault(chain[2].address, []).append(chain[0])
        return below

    @cached_property
    def nics(self) -> tuple[Nic, ...]:
        """RDMA ports, interfaces, and adapters that have neither, in PCI order."""
        hardware = self._hardware
        classes = hardware.pci_classes
        named = {address for nic in hardware.nics for address in nic.addresses}
        named |= {name.address for name in hardware.kernel_names if name.kind in ("rdma", "net")}
        others = (a for a, code in classes.items() if is_network(code) and a not in named)
        nics = (*hardware.nics, *(unnamed(self.device(address)) for address in others))
        on_bus = (nic for nic in nics if all(a in classes for a in nic.addresses))
        return tuple(sorted(on_bus, key=lambda nic: (min(nic.addresses), nic.port is None)))


def _maker_of_gpu(device: PciDevice) -> type[Vendor] | None:
    """Return the vendor of a GPU or an accelerator, and None for any other device."""
    return vendor_with_id(device.vendor_id) if may_compute(device.class_id) else None
