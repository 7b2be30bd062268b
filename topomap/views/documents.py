"""The JSON form of machines and devices."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from topomap.discovery.holders import GpuHolder
from topomap.discovery.interconnect import DIRECT
from topomap.discovery.machine import Machine
from topomap.model.address import PciAddress
from topomap.model.device import Device
from topomap.model.parts import Link, memory_home

Document = dict[str, object]


def text(value: object) -> str | None:
    """Return a value as text, but leave None as it is."""
    return None if value is None else str(value)


def locality_document(device: Device) -> Document:
    """Return the keys that say where a device is, which several commands share."""
    return {
        "pci": text(device.pci),
        "numa_nodes": device.numa_nodes,
        "cpus": str(device.cpus),
        "locality": device.locality,
    }


def devices_document(
    devices: Sequence[Device],
    nics: Sequence[Sequence[str]],
    holders: Mapping[PciAddress, GpuHolder],
) -> Document:
    """Return what `devices --json` prints. `nics` has the names of each device's NICs."""
    entries = []
    for device, its_nics in zip(devices, nics, strict=True):
        holder = holders.get(device.pci) if device.pci else None
        entries.append(_device(device, its_nics, holder))
    return {"devices": entries}


def _device(device: Device, nics: Sequence[str], holder: GpuHolder | None) -> Document:
    return {
        "name": device.name,
        "kind": device.kind,
        "model": device.model,
        "uuid": device.uuid,
        "parent": device.parent,
        "aliases": device.aliases,
        "visible": device.visible,
        "withheld": device.withheld,
        "opencl": [
            entry._asdict() | {"candidates": [str(address) for address in entry.candidates]}
            for entry in device.opencl
        ],
        **locality_document(device),
        "nic": nics[0] if nics else None,
        "nics": nics,
        "held_by": holder._asdict() if holder else None,
    }


def _link(link: Link) -> Document:
    names = ("speed", "width", "max_speed", "max_width", "bandwidth", "silent")
    return {name: getattr(link, name) for name in names}


def machine_document(machine: Machine) -> Document:
    """Return what `show --json` prints."""
    names: dict[object, list[str]] = {}
    for entry in machine.hardware.kernel_names:
        names.setdefault(entry.address, []).append(entry.name)
    efficiency = machine.efficiency_cpus
    return {
        "cpus": str(machine.cpus),
        "allowed_cpus": str(machine.allowed_cpus),
        "allowed_nodes": machine.allowed_nodes,
        "isolated_cpus": str(machine.isolated_cpus),
        "offline_cpus": str(machine.offline_cpus),
        "cpu_quota": machine.cpu_quota,
        "packages": [{"cpus": str(cpus)} for cpus in machine.packages],
        "dies": [{"cpus": str(cpus)} for cpus in machine.hardware.dies],
        "clusters": [{"cpus": str(cpus)} for cpus in machine.hardware.clusters],
        "cores": [
            {"cpus": str(cpus), "kind": "efficiency" if cpus & efficiency else "performance"}
            for cpus in machine.cores
        ],
        "caches": [cache._asdict() | {"cpus": str(cache.cpus)} for cache in machine.caches],
        "numa_nodes": [
            {
                "id": node.id,
                "cpus": str(node.cpus),
                "memory_bytes": node.memory_bytes,
                "memory_kind": node.memory_kind,
                "distances": node.distances,
                "near_cpus": str(node.cpus or memory_home(node, machine.numa_nodes)),
                "bandwidth": node.bandwidth,
                "latency": node.latency,
                "technology": node.technology,
            }
            for node in machine.numa_nodes
        ],
        "pci": [
            {
                "address": str(device.address),
                "parent": text(device.parent),
                "root": device.root,
                "class": f"{device.class_id:04x}",
                "vendor": None if device.vendor_id is None else f"{device.vendor_id:04x}",
                "device": None if device.device_id is None else f"{device.device_id:04x}",
                "names": names.get(device.address, []),
                "cpus": str(device.cpus),
                "numa_nodes": device.numa_nodes,
                "locality": device.locality,
                "link": _link(machine.link(device.address)),
            }
            for device in machine.pci
        ],
        "peer_links": [
            {
                "pci": sorted(map(str, link.ends)),
                "kind": DIRECT[link.kind],
                "links": link.width,
                "bandwidth": link.bandwidth and link.bandwidth / 1000,
            }
            for link in machine.inventory.peer_links
        ],
    }
