"""Network devices, as the libraries that send through them see them."""

from typing import NamedTuple

from topomap.model.address import PciAddress
from topomap.model.parts import INFINIBAND, PciDevice

VERBS = ("InfiniBand", "RoCE", "Omni-Path")
HPC = (*VERBS, "EFA", "Slingshot")
SOCKETS = ("IPoIB", "Ethernet", "wireless")
# Each variable that chooses NICs, with the system-wide file of its library.
NIC_VARIABLES = {
    "NCCL_IB_HCA": "/etc/nccl.conf",
    "UCX_NET_DEVICES": "/etc/ucx/ucx.conf",
    "FI_EFA_IFACE": "/etc/libfabric.conf",
    "FI_CXI_DEVICE_NAME": "/etc/libfabric.conf",
}

# PCI vendor ids
_AMAZON = 0x1D0F
_CRAY = 0x17DB
_MELLANOX = 0x15B3
_SLINGSHOT_400 = (0x1590, 0x0371)  # its vendor and device ids, for files that have no cxi entries
# PCI classes of network controllers
_FABRIC_CLASS = 0x0208
_OTHER_CLASS = 0x0280


class Nic(NamedTuple):
    """One port of an RDMA device, or one interface. What is not known is None."""

    name: str  # mlx5_0, eth0, bond0; its PCI address, if it has no name
    kind: str  # one of HPC or SOCKETS
    addresses: tuple[PciAddress, ...]  # a bond has several
    port: int | None = None  # of an RDMA device
    up: bool | None = None
    rate: float | None = None  # Gb/s
    withheld: bool = False  # this process may not open its device file
    has_address: bool | None = None  # an IP address, which only SOCKETS need
    members: tuple[str, ...] = ()  # the interfaces below a bond or a VLAN
    device: str | None = None  # libfabric's name for a Slingshot interface: cxi0

    @property
    def label(self) -> str:
        """The name followed by the port, as NCCL and UCX write it: mlx5_0:1."""
        return self.name if self.port is None else f"{self.name}:{self.port}"

    @property
    def is_named(self) -> bool:
        """Whether the NIC has a name of its own, and not just its PCI address."""
        return self.name != str(self.addresses[0])


def rdma_kind(pci: PciDevice, is_infiniband: bool | None) -> str:
    """Return the kind of an RDMA port, such as "RoCE".

    `is_infiniband` is what the port says of its link layer. If that is None, the PCI class decides.
    """
    if pci.vendor_id == _AMAZON:
        return "EFA"
    if pci.class_id == _FABRIC_CLASS:
        return "Omni-Path"
    if is_infiniband is None:
        is_infiniband = pci.class_id in (*INFINIBAND, _OTHER_CLASS)
    return "InfiniBand" if is_infiniband else "RoCE"


def interface_kind(pci: PciDevice, name: str) -> str:
    """Return the kind of the network interface that has this name, such as "Ethernet"."""
    # Slingshot does RDMA, but has no RDMA device to show for it.
    if pci.vendor_id == _CRAY or (pci.vendor_id, pci.device_id) == _SLINGSHOT_400:
        return "Slingshot"
    if pci.class_id in (*INFINIBAND, _FABRIC_CLASS) or name.startswith("ib"):
        return "IPoIB"
    # Mellanox's older adapters have the class that wireless ones have.
    is_other = pci.class_id == _OTHER_CLASS and pci.vendor_id != _MELLANOX
    return "wireless" if is_other or name.startswith(("wl", "ww")) else "Ethernet"


def unnamed(pci: PciDevice) -> Nic:
    """Return the NIC for an adapter that has no driver, or is in another network namespace."""
    is_rdma = pci.class_id in (*INFINIBAND, _FABRIC_CLASS)
    kind = rdma_kind(pci, None) if is_rdma else interface_kind(pci, "")
    return Nic(str(pci.address), kind, (pci.address,))
