"""The PCIe links between a device and its root complex."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from topomap.model.address import PciAddress
from topomap.model.parts import Link, PciDevice, pcie_bandwidth


class Hop(NamedTuple):
    """One link, as its two ends report it. A VM may hide the upper end."""

    lower: PciAddress
    upper: PciAddress | None
    below: Link
    above: Link
    is_resting: bool = False  # its GPU may have narrowed it, to save power

    @property
    def width(self) -> int | None:
        """The lanes that it has under load."""
        return self.possible_width if self.is_resting else self.below.width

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


def hops(upstream: Iterable[PciDevice], link: Callable[[PciAddress], Link]) -> list[Hop]:
    """The device's own link first. A switch's two levels of ports have no link between them."""
    chain = [device.address for device in upstream]
    pairs = zip(chain[::2], [*chain[1::2], None], strict=False)
    return [Hop(low, up, link(low), link(up) if up else Link()) for low, up in pairs]


def path_limit(hops: Iterable[Hop]) -> float | None:
    """GB/s through the narrowest link, under load."""
    limits = (pcie_bandwidth(h.possible_speed, h.width or h.possible_width) for h in hops)
    return min(filter(None, limits), default=None)
