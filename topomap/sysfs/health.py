"""ACS, the IOMMU, PCIe's error counters and other settings that only the health checks read.

What a machine or a recording does not show is None.
"""

import errno
import re

from topomap.model.address import PciAddress
from topomap.model.errors import printable
from topomap.sysfs.files import Files, hexadecimal, natural
from topomap.sysfs.pci import PCI, is_asleep

ACS_FILE = "acs_control"  # a recording's, in place of `config`, which can hold a serial number
ACS_REDIRECTS = 0x2C  # request redirect, completion redirect, egress control
IOMMU_GROUPS = "sys/kernel/iommu_groups"
ERROR_KINDS = ("fatal", "nonfatal", "correctable")
_ACS_CAPABILITY = 0x0D


class Health:
    """Reads the settings that the health checks look at."""

    def __init__(self, files: Files) -> None:
        self._files = files

    def acs_control(self, address: PciAddress) -> int | None:
        """Return a device's ACS control register, or 0 if the device has no ACS.

        Only root can read the register. A sleeping device is left asleep, and gives None.
        """
        files = self._files
        recorded = files.get(f"{PCI}/{address}/{ACS_FILE}", hexadecimal)
        if recorded is not None:
            return recorded
        if is_asleep(files, address):
            return None
        try:
            config = files.tree.read(f"{PCI}/{address}/config")
        except OSError:
            return None
        return _acs_control(config) if len(config) >= 256 else None

    def iommu(self, address: PciAddress) -> str | None:
        """Return the type of a device's IOMMU domain, such as "DMA" or "identity", or "off"."""
        group = f"{PCI}/{address}/iommu_group"
        if self._files.exists(group):
            return self._files.get(f"{group}/type", printable, (errno.EACCES,))
        return "off" if self._files.exists(IOMMU_GROUPS) else None

    def errors(self, address: PciAddress) -> dict[str, int] | None:
        """Return how many PCIe errors of each kind a device has had since the machine started."""
        paths = {kind: f"{PCI}/{address}/aer_dev_{kind}" for kind in ERROR_KINDS}
        counts = {kind: self._files.get(path, _total) for kind, path in paths.items()}
        return {kind: count for kind, count in counts.items() if count is not None} or None

    def driver_version(self, driver: str) -> str | None:
        return self._files.get(f"sys/module/{driver}/version", printable)

    def is_removable(self, address: PciAddress) -> bool:
        """Return whether a device hangs from a port that faces outwards."""
        return (self._files.get(f"{PCI}/{address}/removable", str) or "").strip() == "removable"

    def firmware(self, rdma_device: str) -> str | None:
        """Return the firmware version of an RDMA device such as mlx5_0."""
        return self._files.get(f"sys/class/infiniband/{rdma_device}/fw_ver", printable) or None

    @property
    def numa_balancing(self) -> bool | None:
        """Whether the kernel's automatic NUMA balancing is on.

        That is the setting's lowest bit. The next bit moves pages only between tiers of memory.
        """
        mode = self._files.get("proc/sys/kernel/numa_balancing", natural)
        return None if mode is None else bool(mode & 1)

    @property
    def has_hypervisor(self) -> bool:
        """Whether the CPU's flags say that this is a virtual machine. Only x86 has such a flag."""
        flag = re.compile(r"^flags\s*:.*\bhypervisor\b", re.MULTILINE)
        return bool(self._files.get("proc/cpuinfo", flag.search, (errno.EFBIG, errno.EACCES)))


def _acs_control(config: bytes) -> int:
    """Return the ACS control register from a device's configuration space, or 0 if it has none.

    Extended capabilities form a list that starts at 0x100. Each has a header with a 16-bit id, a
    version, and the offset of the next.
    """
    offset = 0x100
    for _ in range(960):  # as many as there is room for
        header = int.from_bytes(config[offset : offset + 4], "little")
        if header & 0xFFFF == _ACS_CAPABILITY:
            return int.from_bytes(config[offset + 6 : offset + 8], "little")
        offset = (header >> 20) & 0xFFC
        if offset < 0x100:
            break
    return 0


def _total(text: str) -> int:
    """Parse the total out of one of a device's aer_dev_* files."""
    return natural(re.findall(r"TOTAL_ERR_\w+ +([0-9]+)", text)[0])
