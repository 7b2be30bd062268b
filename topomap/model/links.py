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
        """The number of lanes that the link has under load."""
        return self.possible_width if self.is_resting else self.below.width

    @property
    def possible_width(self) -> int | None:
        """The most lanes that both ends allow."""
        return min(filter(None, (self.below.max_width, self.above.max_width)), default=None)

    @property
    def possible_speed(self) -> float | None:
        """The most GT/s a lane that both ends allow."""
        return min(filter(None, (self.below.max_speed, self.above.max_speed)), default=None)

    @property
    def capacity(self) -> float | None:
        """The link's GB/s at the best speed and width that both ends allow."""
        return pcie_bandwidth(self.possible_speed, self.possible_width)


def hops(upstream: Iterable[PciDevice], link: Callable[[PciAddress], Link]) -> list[Hop]:
    """Return the links along a device's `upstream` chain, starting with the device's own.

    A switch's two levels of ports have no link between them, so the chain is taken in pairs.
    """
    chain = [device.address for device in upstream]
    pairs = zip(chain[::2], [*chain[1::2], None], strict=False)
    return [
        Hop(lower=lower, upper=upper, below=link(lower), above=link(upper) if upper else Link())
        for lower, upper in pairs
    ]


def path_limit(hops: Iterable[Hop]) -> float | None:
    """Return the GB/s through the narrowest link under load, or None if no link is known."""
    limits = (pcie_bandwidth(hop.possible_speed, hop.width or hop.possible_width) for hop in hops)
    return min(filter(None, limits), default=None)
