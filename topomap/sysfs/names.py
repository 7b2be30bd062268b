"""/sys/class: the kernel's names for PCI devices."""

import re

from topomap.model.errors import printable
from topomap.model.parts import KernelName
from topomap.sysfs.files import Files
from topomap.sysfs.pci import owner

# Each class: our word for it, and which of its entries name a device (not a connector, say).
CLASSES = {
    "drm": ("drm", r"(card|renderD)\d+"),
    "accel": ("accel", r"accel\d+"),
    "infiniband": ("rdma", r".+"),
    "net": ("net", r".+"),
    "nvme": ("storage", r"nvme\d+"),
    "block": ("storage", r"nvme\d+n\d+"),
}


def read_names(files: Files) -> tuple[KernelName, ...]:
    """Return every name in these classes that belongs to a PCI device."""
    names = []
    for folder, (kind, pattern) in CLASSES.items():
        for name in files.list(f"sys/class/{folder}"):
            path = f"sys/class/{folder}/{name}"
            if re.fullmatch(pattern, name) and (address := owner(files, path)):
                names.append(KernelName(printable(name), kind, address))
    return tuple(names)
