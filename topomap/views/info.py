"""OpenCL's properties, for `info`."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from topomap.discovery.machine import Machine
from topomap.model.device import Device
from topomap.model.opencl import ClDevice, ClPlatform
from topomap.views.documents import Document, locality_document
from topomap.views.text import bold, numbers, size, wrap

# Each platform with its devices, both as OpenCL lists them and as topomap knows them.
Listing = list[tuple[ClPlatform, list[tuple[ClDevice, Device]]]]

_LABEL_WIDTH = 28


def list_platforms(machine: Machine, only: Device | None) -> Listing:
    """Return all the platforms and their devices, or just where `only` and its partitions show."""
    by_selector = {entry.name: device for device in machine.devices for entry in device.opencl}
    listing = []
    for platform in machine.drivers.platforms:
        pairs = []
        for cl_device in platform.devices:
            device = by_selector[cl_device.selector]
            if not only or only.name in (device.name, device.parent):
                pairs.append((cl_device, device))
        if pairs or not only:
            listing.append((platform, pairs))
    return listing


def info_document(listing: Listing) -> Document:
    """Return the platforms, and all their devices' properties, as JSON data."""

    def entry(cl_device: ClDevice, device: Device) -> Document:
        return {
            "name": cl_device.name,
            "selector": cl_device.selector,
            "device": device.name,
            **locality_document(device),
            "properties": cl_device.properties,
        }

    return {
        "platforms": [
            platform._asdict() | {"devices": [entry(*pair) for pair in pairs]}
            for platform, pairs in listing
        ]
    }


def info_text(listing: Listing, verbose: bool) -> str:
    """Return the platforms and their devices' main properties, or with `verbose` all of them."""
    lines = []
    for platform, pairs in listing:
        lines.append(bold(f"Platform: {platform.name or 'unnamed'}"))
        about = {"Vendor": platform.vendor or None, "Version": platform.version or None}
        lines += _labelled_lines(about, "  ")
        for cl_device, device in pairs:
            lines += _device_lines(cl_device, device, verbose)
        lines.append("")
    return "\n".join(lines).rstrip() or "No OpenCL platform."


def _device_lines(cl_device: ClDevice, device: Device, verbose: bool) -> list[str]:
    properties = cl_device.properties
    known = {name.removeprefix("CL_DEVICE_"): value for name, value in properties.items()}
    lines = ["", bold(f"  {cl_device.selector}: {cl_device.name}")]
    lines += _labelled_lines(_main_rows(known) | {"Locality": _locality(device)}, "    ")
    if verbose:
        lines += _labelled_lines(_more_rows(known), "    ")
        lines += ["", "    By OpenCL's names:", *_property_lines(properties)]
    return lines


def _labelled_lines(rows: Mapping[str, object], indent: str) -> Iterator[str]:
    """Yield each label with its value in a column beside it."""
    for label, value in rows.items():
        text = "absent" if value is None else str(value)
        yield wrap(text, first=f"{indent}{label}".ljust(_LABEL_WIDTH), rest=" " * _LABEL_WIDTH)


def _property_lines(properties: Mapping[str, object]) -> Iterator[str]:
    """Yield every property as "NAME = value", in the order of the names."""
    for name, value in sorted(properties.items()):
        text = " ".join(map(str, value)) if isinstance(value, list) else str(value)
        if isinstance(value, int) and name.endswith(("NUMERIC_VERSION", "VENDOR_ID")):
            text = hex(value)
        yield wrap(f"{name} = {' '.join(text.split()) or 'none'}", first=" " * 6, rest=" " * 10)


def _size(value: object) -> str | None:
    """Return a count of bytes with its unit, or None if the driver's answer is no such count."""
    return size(value) if isinstance(value, int) and 0 <= value < 1 << 64 else None


def _flag(value: object, yes: str = "yes", no: str = "no") -> str | None:
    """Return the word for a true or a false property, or None if it is absent."""
    if value is None:
        return None
    return yes if value else no


def _words(value: object) -> str | None:
    """Return OpenCL's constants as plain words.

    >>> _words(["CL_QUEUE_PROFILING_ENABLE", "CL_DEVICE_AFFINITY_DOMAIN_L3_CACHE"])
    'profiling, l3 cache'
    """
    if value is None:
        return None
    text = ", ".join(map(str, value)) if isinstance(value, list) else str(value)
    affixes = (
        r"CL_(DEVICE_TYPE_|DEVICE_PARTITION_|DEVICE_AFFINITY_DOMAIN_|QUEUE_)?|(_EXEC_MODE)?_ENABLE"
    )
    return re.sub(affixes, "", text).replace("_", " ").lower() or "none"


def _main_rows(known: Mapping[str, Any]) -> dict[str, object]:
    """Return the rows that are always shown. `known` has the properties, without CL_DEVICE_."""
    return {
        "Vendor": known.get("VENDOR"),
        "Type": known.get("TYPE") and str(known["TYPE"]).replace("CL_DEVICE_TYPE_", ""),
        "OpenCL C version": known.get("OPENCL_C_VERSION"),
        "Compute units": known.get("MAX_COMPUTE_UNITS"),
        "Global memory": _size(known.get("GLOBAL_MEM_SIZE")),
        "  largest allocation": _size(known.get("MAX_MEM_ALLOC_SIZE")),
        "  shared with host": _flag(known.get("HOST_UNIFIED_MEMORY")),
        "Local memory": _size(known.get("LOCAL_MEM_SIZE")),
        "  type": _words(known.get("LOCAL_MEM_TYPE")),
        "Largest work group": known.get("MAX_WORK_GROUP_SIZE"),
    }


def _more_rows(known: Mapping[str, Any]) -> dict[str, object]:
    """Return the rows that only --verbose shows."""
    prefix = "PREFERRED_VECTOR_WIDTH_"
    widths = [
        f"{name.removeprefix(prefix).lower()} {width}"
        for name, width in known.items()
        if prefix in name
    ]
    return {
        "Constant buffer": _size(known.get("MAX_CONSTANT_BUFFER_SIZE")),
        "Endianness": _flag(known.get("ENDIAN_LITTLE"), "little", "big"),
        "Work-item sizes": _words(known.get("MAX_WORK_ITEM_SIZES")),
        "Preferred vector widths": ", ".join(widths) or None,
        "Queue properties": _words(known.get("QUEUE_PROPERTIES")),
        "Partitioning": _words(known.get("PARTITION_PROPERTIES")),
        "  most sub-devices": known.get("PARTITION_MAX_SUB_DEVICES"),
        "  affinity domains": _words(known.get("PARTITION_AFFINITY_DOMAIN")),
        "Extensions": known.get("EXTENSIONS") and " ".join(str(known["EXTENSIONS"]).split()),
    }


def _locality(device: Device) -> str:
    where = [f"{device.name} at {device.pci}"] if device.pci else []
    if device.locality == "unknown":
        return ", ".join([*where, "unknown"])
    cpus = f"CPUs {device.cpus or 'offline'}"
    return ", ".join([*where, f"node {numbers(device.numa_nodes)}", cpus])
