"""The tables of `devices` and `plan`."""

from collections.abc import Iterable, Mapping, Sequence

from topomap.model.device import Device
from topomap.placement.values import Placement
from topomap.views.text import numbers, table

# The ways in which an OpenCL device's PCI address can have been found.
_SOURCES = {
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
    """Return the table of `devices`, with a heading above each run of devices that are alike.

    `nics` has the names of each device's NICs, and `platforms` each OpenCL device's platform.
    """
    partitions: dict[str | None, list[Device]] = {}
    for device in devices:
        partitions.setdefault(device.parent, []).append(device)
    rows: list[Sequence[object] | str] = []
    last_heading = None
    for device, its_nics in zip(devices, nics, strict=True):
        if not device.parent:
            parts = [device, *partitions.get(device.name, ())]
            heading = [_model_line(device), *_opencl_lines(parts, platforms)]
            if heading != last_heading:
                rows += heading
                last_heading = heading
        rows.append(_device_row(device, its_nics))
    return table(("DEVICE", "ALSO", "PCI", "NODE", "NEARBY CPUS", "NIC"), rows)


def _device_row(device: Device, nics: Sequence[str]) -> Sequence[object]:
    names = [name for name in device.aliases if not name.startswith("renderD")]
    if not device.visible:
        names.insert(0, "(withheld)" if device.withheld else "(hidden)")
    if device.locality == "unknown":
        nodes = "?"
        cpus = "unknown"
    else:
        nodes = numbers(device.numa_nodes)
        cpus = str(device.cpus or "offline")
    return (device.name, " ".join(names) or "-", device.pci or "-", nodes, cpus, _nics(nics))


def _nics(names: Sequence[str]) -> str:
    """Return up to two NICs in full, and of more only the first and a count."""
    if len(names) > 2:
        return f"{names[0]} +{len(names) - 1}"
    return ",".join(names) or "-"


def _opencl_lines(parts: Sequence[Device], platforms: Mapping[str, str]) -> list[str]:
    """Return a line on the platforms that offer a device or its partitions, if there are any."""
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
    line = f"# {device.model or 'Unknown model'}"
    if notes:
        line += f" ({'; '.join(notes)})"
    return line


def plan_table(placements: Iterable[Placement]) -> str:
    """Return the table of `plan`, with a row for each worker."""
    rows = [
        (
            worker.rank,
            ",".join(worker.devices) or "-",
            worker.cpus,
            worker.threads,
            numbers(worker.memory_nodes),
            _nics(worker.nics),
            worker.fit,
            worker.reason,
        )
        for worker in placements
    ]
    return table(("RANK", "GPU", "CPUS", "THREADS", "MEM", "NIC", "FIT", "REASON"), rows)
