"""Asks OpenCL, in this process, what each device is and where it sits."""

import ctypes
import functools
import struct
import uuid
from typing import Any

import pyopencl as cl

from topomap.probe.properties import as_property, queries

_PCI_BUS_INFO_KHR = 0x410F
_UUID_KHR = 0x106A
_TOPOLOGY_TYPE_PCIE_AMD = 1
_PLATFORM_NOT_FOUND_KHR = -1001


def list_devices() -> list[tuple[cl.Platform, list[cl.Device]]]:
    """Return every platform with its devices, in pyopencl's order."""
    try:
        platforms = cl.get_platforms()
    except cl.Error as error:
        if error.code != _PLATFORM_NOT_FOUND_KHR:
            raise
        platforms = []
    return [(platform, _devices_of(platform)) for platform in platforms]


def named_devices() -> dict[str, cl.Device]:
    """Return every device by its name, such as opencl0d1."""
    return {
        f"opencl{platform_number}d{device_number}": device
        for platform_number, (_, devices) in enumerate(list_devices())
        for device_number, device in enumerate(devices)
    }


def _devices_of(platform: cl.Platform) -> list[cl.Device]:
    try:
        return list(platform.get_devices())
    except cl.Error:
        return []


def describe_platforms() -> list[dict[str, object]]:
    """Return every platform and device as JSON, in the form that `decode_platforms` reads."""
    return [
        {
            "name": _ask(platform, cl.platform_info.NAME) or "",
            "vendor": _ask(platform, cl.platform_info.VENDOR) or "",
            "version": _ask(platform, cl.platform_info.VERSION) or "",
            "devices": [_describe(device) for device in devices],
        }
        for platform, devices in list_devices()
    ]


def _describe(device: cl.Device) -> dict[str, object]:
    answers = ((name, _ask(device, query)) for name, query in queries().items())
    properties = dict(as_property(name, value) for name, value in answers if value is not None)
    types = str(properties.get("CL_DEVICE_TYPE"))
    if "GPU" in types:
        kind = "gpu"
    elif "CPU" in types:
        kind = "cpu"
    else:
        kind = "accelerator"
    identity = _ask_khronos(device, _UUID_KHR, 16)
    return {
        "name": properties.get("CL_DEVICE_NAME", ""),
        "kind": kind,
        "bus": _bus(device),
        "uuid": str(uuid.UUID(bytes=identity)) if identity and any(identity) else None,
        "properties": properties,
    }


def _bus(device: cl.Device) -> dict[str, list[int]]:
    """Return what each query for a PCI address says of a device, as in `ClDevice.bus`."""
    info = cl.device_info
    bus = {}
    if khr := _ask_khronos(device, _PCI_BUS_INFO_KHR, 16):
        bus["khr"] = list(struct.unpack("4I", khr))
    amd = _ask(device, info.TOPOLOGY_AMD)
    if amd is not None and amd.type == _TOPOLOGY_TYPE_PCIE_AMD:
        # AMD's fields are signed bytes.
        bus["amd"] = [field & 0xFF for field in (amd.bus, amd.device, amd.function)]
    queries = (info.PCI_BUS_ID_NV, info.PCI_SLOT_ID_NV, info.PCI_DOMAIN_ID_NV)
    nv = [_ask(device, query) for query in queries]
    if None not in nv[:2]:
        bus["nv"] = [field for field in nv if field is not None]  # old drivers lack the domain
    return bus


def _ask(subject: Any, query: int) -> Any:
    """Return a platform's or a device's answer to a query, or None if it gives none."""
    try:
        return subject.get_info(query)
    except (cl.Error, UnicodeDecodeError):
        return None


def _ask_khronos(device: cl.Device, query: int, size: int) -> bytes | None:
    """Return a device's answer to a Khronos query, or None unless it has exactly `size` bytes.

    This goes through ctypes, because pyopencl refuses these queries without asking the driver.
    """
    answer = ctypes.create_string_buffer(size)
    written = ctypes.c_size_t(size)
    status = _get_device_info()(device.int_ptr, query, size, answer, ctypes.byref(written))
    return answer.raw if status == 0 and written.value == size else None


@functools.cache
def _get_device_info() -> Any:
    """Return clGetDeviceInfo from the loader that pyopencl uses."""
    # The wheel bundles a loader of its own, which only its extension module leads to.
    function = ctypes.CDLL(cl._cl.__file__).clGetDeviceInfo
    pointer = ctypes.c_void_p
    function.argtypes = [pointer, ctypes.c_uint32, ctypes.c_size_t, pointer, pointer]
    return function
