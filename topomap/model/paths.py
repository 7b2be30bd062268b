"""How far apart two PCI devices are, in the terms of `nvidia-smi topo -m`."""

from collections.abc import Callable, Sequence

from topomap.model.address import PciAddress
from topomap.model.parts import PciDevice

# Nearest first. "?" is NODE or SYS: firmware does not say which.
PATH_KINDS = ("PIX", "PXB", "PHB", "NODE", "?", "SYS")


def upstream(lookup: Callable[[PciAddress], PciDevice], address: PciAddress) -> list[PciDevice]:
    """Return a device and then each bridge above it, up to its root complex."""
    chain = [lookup(address)]
    while parent := chain[-1].parent:
        if any(parent == device.address for device in chain):  # A damaged copy can have a circle.
            break
        chain.append(lookup(parent))
    return chain


def switches(chain: list[PciDevice]) -> list[PciDevice]:
    """Return the upstream port of each switch in an `upstream` chain, outermost first."""
    return chain[2:-1:2][::-1]


def under_switches(device: PciDevice, numbers: Sequence[int]) -> list[PciDevice]:
    """Return a made-up `upstream` chain that puts a device below the switches with these numbers.

    The device itself stands in for each switch's downstream port.
    """
    chain = [device]
    for number in numbers:
        address = PciAddress.of(0xFFFFFFFF - number, 0, 0, 0)
        chain += device, device._replace(address=address, class_id=0x0604)
    return chain


def path_kind(one: list[PciDevice], other: list[PciDevice]) -> str:
    """Return which of `PATH_KINDS` joins two devices, given their `upstream` chains."""
    depths = {device.address: depth for depth, device in enumerate(other)}
    for depth, device in enumerate(one):
        if device.address in depths and device.is_bridge:
            # One switch is two levels of bridges: its upstream port and its downstream ports.
            return "PIX" if max(depth, depths[device.address]) <= 2 else "PXB"
    first, second = one[0], other[0]
    known = "unknown" not in (first.locality, second.locality)
    # A VM can put the devices of several nodes on one bus, so nodes come before roots.
    share_no_cpu = first.cpus.isdisjoint(second.cpus)
    if known and share_no_cpu and set(first.numa_nodes).isdisjoint(second.numa_nodes):
        return "SYS"
    if first.root == second.root:
        return "PHB"
    return "NODE" if known else "?"
