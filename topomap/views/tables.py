"""The tables of `devices` and `plan`."""

from collections.abc import Iterable, Mapping, Sequence

from topomap.model.device import Device
from topomap.placement.values import Placement
from topomap.views.text import numbers, table

_SOURCES = {  # of an OpenCL device's PCI address
    "khr": "cl_khr_pci_bus_info",
    "amd": "cl_amd_device_attribute_query",
    "nv": "cl_nv_device_attribute_query",
    "uuid": "cl_khr_device_uuid",
    "kfd": "the order of AMD's driver",
    "hwloc": "hwloc's file",
    "vendor": "its maker's only card",
}


def devices_table(
    devices: Sequence[Device], nics: Sequence[Sequence[str]], platforms: Mapping[str, str]
) -> str:
    """`platforms` has the name of each OpenCL device's platform."""
    rows: list[Sequence[object] | str] = []
    heading = None
    partitions: dict[str | None, list[Device]] = {}
    for device in devices:
        partitions.setdefault(device.parent, []).append(device)
    for device, own in zip(devices, nics, strict=True):
        parts = [device, *partitions.get(device.name, ())]
        own_heading = [_model_line(device), *_opencl_lines(parts, platforms)]
        if not device.parent and heading != own_heading:
            rows += (heading := own_heading)
        names = [name for name in device.aliases if not name.startswith("renderD")]
        if not device.visible:
            names.insert(0, "(withheld)" if device.withheld else "(hidden)")
        known = device.locality != "unknown"
        place = (
            (numbers(device.numa_nodes), device.cpus or "offline") if known else ("?", "unknown")
        )
        rows.append((device.name, " ".join(names) or "-", device.pci or "-", *place, _nics(own)))
    return table(("DEVICE", "ALSO", "PCI", "NODE", "NEARBY CPUS", "NIC"), rows)


def _nics(names: Sequence[str]) -> str:
    return ",".join(names) or "-" if len(names) <= 2 else f"{names[0]} +{len(names) - 1}"


def _opencl_lines(parts: Sequence[Device], platforms: Mapping[str, str]) -> list[str]:
    """Say which platforms offer a device or its partitions, and how they placed it."""
    entries = [entry for part in parts for entry in part.opencl]
    if not entries:
        return []
    names = dict.fromkeys(platforms.get(entry.name) or "unnamed" for entry in entries)
    line = f"# OpenCL: {', '.join(names)}"
    if queries := dict.fromkeys(entry.resolved_by for entry in entries if entry.resolved_by):
        line += f"; PCI address from {', '.join(_SOURCES.get(query, query) for query in queries)}"
    return [line]


def _model_line(device: Device) -> str:
    notes = []
    if any(entry.candidates for entry in device.opencl):
        notes.append("address ambiguous")
    if device.locality == "override":
        notes.append("locality from an override")
    return f"# {device.model or 'Unknown model'}" + (f" ({'; '.join(notes)})" if notes else "")


def plan_table(placements: Iterable[Placement]) -> str:
    rows = [
        (
            p.rank,
            ",".join(p.devices) or "-",
            p.cpus,
            p.threads,
            numbers(p.memory_nodes),
            _nics(p.nics),
            p.fit,
            p.reason,
        )
        for p in placements
    ]
    return table(("RANK", "GPU", "CPUS", "THREADS", "MEM", "NIC", "FIT", "REASON"), rows)
