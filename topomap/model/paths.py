"""How far apart two PCI devices are, in the terms of `nvidia-smi topo -m`."""

from topomap.model.address import PciAddress
from topomap.model.parts import PciDevice
from topomap.model.reader import Reader

# Nearest first. "?" is NODE or SYS: firmware does not say which.
PATH_KINDS = ("PIX", "PXB", "PHB", "NODE", "?", "SYS")


def upstream(reader: Reader, address: PciAddress) -> list[PciDevice]:
    """A device and everything above it, up to its root complex."""
    chain = [reader.pci_device(address)]
    while (parent := chain[-1].parent) and all(parent != d.address for d in chain):
        chain.append(reader.pci_device(parent))
    return chain


def path_kind(one: list[PciDevice], other: list[PciDevice]) -> str:
    """The kind of path between two devices, given their `upstream` chains."""
    a, b = one[0], other[0]
    depths = {device.address: depth for depth, device in enumerate(other)}
    for depth, device in enumerate(one):
        if device.address in depths and device.is_bridge:
            # One switch is two levels of bridges: its upstream port and its downstream ports.
            return "PIX" if max(depth, depths[device.address]) <= 2 else "PXB"
    known = "unknown" not in (a.locality, b.locality)
    # A VM can put the devices of several nodes on one bus, so nodes come before roots.
    if known and a.cpus.isdisjoint(b.cpus) and set(a.numa_nodes).isdisjoint(b.numa_nodes):
        return "SYS"
    if a.root == b.root:
        return "PHB"
    return "NODE" if known else "?"
