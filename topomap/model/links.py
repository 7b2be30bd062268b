"""The PCIe links between a device and its root complex."""

from typing import NamedTuple

from topomap.model.address import PciAddress
from topomap.model.parts import Link, pcie_bandwidth
from topomap.model.paths import upstream
from topomap.model.reader import Reader


class Hop(NamedTuple):
    """One link, as its two ends report it. A VM may hide the upper end."""

    lower: PciAddress
    upper: PciAddress | None
    below: Link
    above: Link

    @property
    def possible_width(self) -> int | None:
        return min(filter(None, (self.below.max_width, self.above.max_width)), default=None)

    @property
    def possible_speed(self) -> float | None:
        return min(filter(None, (self.below.max_speed, self.above.max_speed)), default=None)

    @property
    def capacity(self) -> float | None:
        """GB/s at the best that both ends allow."""
        return pcie_bandwidth(self.possible_speed, self.possible_width)


def hops(reader: Reader, address: PciAddress) -> list[Hop]:
    """The device's own link first. A switch's two levels of ports have no link between them."""
    chain = [device.address for device in upstream(reader, address)]
    link = reader.hardware.link
    pairs = zip(chain[::2], [*chain[1::2], None], strict=False)
    return [Hop(low, up, link(low), link(up) if up else Link()) for low, up in pairs]


def path_limit(reader: Reader, address: PciAddress | None) -> float | None:
    """GB/s through the narrowest link, at its present width. Its speed rises under load."""
    on_bus = address and address in reader.hardware.pci_classes
    limits = (
        pcie_bandwidth(hop.possible_speed, hop.below.width or hop.possible_width)
        for hop in (hops(reader, address) if address and on_bus else ())
    )
    return min(filter(None, limits), default=None)
