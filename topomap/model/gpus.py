"""Which PCI devices are GPUs."""

from topomap.model.errors import FormatError
from topomap.model.parts import AMD, GPU_LIMIT, INTEL, NVIDIA, PciDevice

_VGA, _COPROCESSOR = 0x0300, 0x0B40
_DISPLAY, _ACCELERATOR = 0x03, 0x12

# Makers of management and virtual displays: ASPEED, Matrox, Cirrus, Silicon Motion, XGI, Huawei,
# QEMU, virtio, Red Hat, VMware, VirtualBox, Microsoft, Amazon and Xen.
_CONSOLE_VENDORS = (
    *(0x1A03, 0x102B, 0x1013, 0x126F, 0x18CA, 0x19E5),
    *(0x1234, 0x1AF4, 0x1B36, 0x15AD, 0x80EE, 0x1414, 0x1D0F, 0x5853),
)
_ES1000 = (0x515E, 0x5969)
_RAGE_FAMILIES = (0x47, 0x4C, 0x4D, 0x50, 0x52, 0x53, 0x54)  # a device id's high byte


def check_gpu_count(count: int) -> None:
    if count > GPU_LIMIT:
        raise FormatError(f"{count} GPUs and partitions are past the limit of {GPU_LIMIT}")


def may_compute(class_id: int) -> bool:
    """Whether a device of this class needs a closer look."""
    return class_id >> 8 in (_DISPLAY, _ACCELERATOR) or class_id == _COPROCESSOR


def classify(device: PciDevice) -> str | None:
    """ "gpu", "accelerator", "vga" (a GPU only if a compute driver claims it) or None."""
    vendor, model = device.vendor_id, device.device_id or 0
    if device.class_id == _VGA:
        if vendor == AMD and (model in _ES1000 or model >> 8 in _RAGE_FAMILIES):
            return None
        if vendor in (NVIDIA, AMD, INTEL):
            return "gpu"
        return None if vendor in _CONSOLE_VENDORS else "vga"
    if device.class_id >> 8 == _DISPLAY:
        return "gpu"
    if device.class_id >> 8 == _ACCELERATOR:
        return "gpu" if vendor == AMD else "accelerator"
    # Intel's co-processors are the crypto and queue engines inside every recent Xeon.
    return "accelerator" if device.class_id == _COPROCESSOR and vendor != INTEL else None
