"""The tables of `devices` and `plan`."""

from collections.abc import Iterable, Sequence

from topomap.model.device import Device
from topomap.placement.values import Placement
from topomap.views.text import numbers, table


def devices_table(devices: Sequence[Device], nics: Sequence[Sequence[str]]) -> str:
    rows: list[Sequence[object] | str] = []
    heading = None
    for device, own in zip(devices, nics, strict=True):
        if not device.parent and heading != _heading(device):
            rows.append(heading := _heading(device))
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


def _heading(device: Device) -> str:
    notes = []
    if queries := dict.fromkeys(entry.resolved_by for entry in device.opencl if entry.resolved_by):
        notes.append(f"OpenCL placed by {', '.join(queries)}")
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
