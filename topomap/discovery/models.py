"""Model names, from the system's databases."""

import contextlib
import functools
import re

from topomap.model.errors import printable
from topomap.model.parts import PciDevice
from topomap.vendors import vendor_with_id

_DATABASES = ("/usr/share/hwdata/pci.ids", "/usr/share/misc/pci.ids", "/usr/share/pci.ids")


def model_name(
    device: PciDevice, *, live: bool, recorded: str | None = None, opencl: str | None = None
) -> str | None:
    """Return the name of a device's model.

    The name in a file (`recorded`) comes first, then that in the system's databases, then OpenCL's
    (`opencl`). Failing all those, the result is the PCI ids, as in 10de:2330.
    """
    vendor, model = device.vendor_id, device.device_id
    name = recorded
    if not name and vendor is not None and model is not None:
        name = _from_pci_ids(vendor, model)
        if not name and live:
            name = _from_udev(device)
    if not name:
        ids = f"{vendor:04x}:{model:04x}" if vendor and model else None
        return opencl or ids
    known = vendor_with_id(vendor)
    maker = known.name if known else ""
    product = re.search(r"\[(.+)\]", name)  # as in "GH100 [H100 SXM5 80GB]"
    if maker and product:
        name = product[1]
    return printable(name if name.startswith(maker) else f"{maker} {name}")


@functools.cache
def _pci_ids() -> bytes:
    """Return the content of the system's pci.ids file, or nothing if it has none."""
    for path in _DATABASES:
        with contextlib.suppress(OSError), open(path, "rb") as file:
            return file.read()
    return b""


@functools.cache
def _from_pci_ids(vendor: int, model: int) -> str | None:
    database = _pci_ids()
    start = database.find(b"\n%04x  " % vendor)
    # A vendor's devices follow it, indented, up to the next vendor.
    entry = re.compile(rb"\n.*(?:\n[\t#].*)*?\n\t%04x  (.*)" % model).match(database, start)
    return entry[1].decode(errors="replace") if start >= 0 and entry else None


def _from_udev(device: PciDevice) -> str | None:
    try:
        import pyudev  # It is slow to import, and works only on Linux.

        with contextlib.suppress(pyudev.DeviceNotFoundError):  # unplugged, or a sandbox's /sys
            found = pyudev.Devices.from_name(pyudev.Context(), "pci", str(device.address))
            name: str | None = found.properties.get("ID_MODEL_FROM_DATABASE")
            return name
    except (ImportError, OSError, ValueError):  # no libudev; pyudev raises EINVAL as a ValueError
        pass
    return None
