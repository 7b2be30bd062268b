"""Which PCI devices are GPUs."""

from topomap.model.errors import FormatError
from topomap.model.parts import GPU_LIMIT, PciDevice
from topomap.vendors import vendor_with_id

# PCI classes with their subclasses
_VGA = 0x0300
_COPROCESSOR = 0x0B40
# PCI classes alone
_DISPLAY = 0x03
_ACCELERATOR = 0x12

# Makers of management and virtual displays: ASPEED, Matrox, Cirrus, Silicon Motion, XGI, Huawei,
# QEMU, virtio, Red Hat, VMware, VirtualBox, Microsoft, Amazon, Xen, Parallels and Google.
_CONSOLE_VENDORS = (
    *(0x1A03, 0x102B, 0x1013, 0x126F, 0x18CA, 0x19E5),
    *(0x1234, 0x1AF4, 0x1B36, 0x15AD, 0x80EE, 0x1414, 0x1D0F, 0x5853, 0x1AB8, 0x1AE0),
)
# QEMU's second display is how a virtual machine gets a GPU to try placement on.
_STAND_IN = (0x1234, 0x1111, 0x0380)


def check_gpu_count(count: int) -> None:
    """Raise FormatError if a machine claims more GPUs than topomap will handle."""
    if count > GPU_LIMIT:
        raise FormatError(f"{count} GPUs and partitions are past the limit of {GPU_LIMIT}")


def may_compute(class_id: int) -> bool:
    """Return whether a device of this PCI class could be a GPU or an accelerator."""
    return class_id >> 8 in (_DISPLAY, _ACCELERATOR) or class_id == _COPROCESSOR


def classify(device: PciDevice) -> str | None:
    """Return "gpu", "accelerator", "vga", or None for any other kind of device.

    A "vga" device counts as a GPU only if a compute driver claims it.
    """
    if not may_compute(device.class_id):
        return None
    usual = "gpu" if device.class_id >> 8 == _DISPLAY else "accelerator"
    if vendor := vendor_with_id(device.vendor_id):
        return vendor.classify(device, usual)
    if usual == "gpu" and device.vendor_id in _CONSOLE_VENDORS:
        is_stand_in = (device.vendor_id, device.device_id, device.class_id) == _STAND_IN
        return usual if is_stand_in else None
    return "vga" if device.class_id == _VGA else usual
