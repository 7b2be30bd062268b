"""Looks up one device, or one region of CPUs, by one of its names."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from topomap.model.address import PciAddress
from topomap.model.cpuset import CpuSet
from topomap.model.device import Device, Labels
from topomap.model.errors import AmbiguousSelectorError, listing
from topomap.model.parts import Nearby, cpus_near, nodes_of
from topomap.vendors import VENDORS

if TYPE_CHECKING:
    from topomap.discovery.machine import Machine

REGIONS = ("package", "die", "numa", "l3", "cluster", "l2", "core", "cpu")  # outermost first


class NoMatch(Exception):
    """Why a selector names nothing."""


def runtimes() -> list[str]:
    return [vendor.runtime for vendor in VENDORS]


def numbered(machine: Machine, kind: str, number: int, part: str | None = None) -> Device:
    name = f"{kind}:{number}" + (f".{int(part)}" if part else "")
    if kind not in REGIONS:
        return (_by_runtime_name if kind in runtimes() else _by_name)(machine, kind, name)
    if part:
        raise NoMatch(f"only GPUs have partitions; write as in {kind}:{number}.cpu:{part}")
    return region(machine, name, _region_cpus(machine, kind, number))


def _devices(machine: Machine) -> Iterable[Device]:
    """Every device, those that need no OpenCL driver first, so that most searches load none."""
    yield from machine.catalog.devices
    yield from machine.inventory.with_accelerators.devices
    yield from machine.devices


def _by_name(machine: Machine, prefix: str, name: str) -> Device:
    for device in _devices(machine):
        if device.name == name:
            return device
    names = [d.name for d in machine.devices if d.name.startswith(prefix)]
    raise NoMatch(f"this machine has {listing(names) if names else 'no such device'}")


def _by_runtime_name(machine: Machine, runtime: str, name: str) -> Device:
    for device in machine.catalog.devices:
        if device.runtime_name == name:
            return device
    numbering = next(
        vendor for vendor in machine.inventory.vendors if vendor.runtime == runtime
    ).numbering
    names = [f"{runtime}:{n}" for n in range(len(numbering.visible))]
    raise NoMatch(numbering.doubt or f"{numbering.limit} {listing(names)}")


def by_opencl_name(machine: Machine, key: str) -> Device:
    devices = [device for platform in machine.drivers.platforms for device in platform.devices]
    name = next((d.selector for d in devices if key in (d.selector, f"opencl:{d.kind}")), None)
    for device in machine.devices:
        if any(entry.name == name for entry in device.opencl):
            return device
    if devices:
        raise NoMatch(f"OpenCL lists {listing([f'{d.selector} ({d.kind})' for d in devices])}")
    raise NoMatch(machine.drivers.why_no_opencl or "OpenCL was not asked, or lists no device")


def by_uuid(machine: Machine, key: str) -> Device:
    devices = machine.catalog.devices
    found = [d for d in devices if d.uuid and d.uuid.lower().startswith(key)]
    # Some vendors' partitions repeat their GPU's UUID.
    names = {device.name for device in found}
    found = [device for device in found if device.parent not in names]
    if len(found) == 1:
        return found[0]
    if found:
        raise AmbiguousSelectorError(
            f"it fits {listing([d.name for d in found])}; give more of the UUID"
        )
    raise NoMatch("no known UUID starts so; `topomap devices --json` lists them")


def by_address(machine: Machine, address: PciAddress, *, has_domain: bool) -> Device:
    def fitting(addresses: Iterable[PciAddress | None]) -> list[PciAddress]:
        def fits(other: PciAddress) -> bool:
            same = (other.bus, other.device, other.function)
            domain = address.domain if has_domain else other.domain
            return (other.domain, same) == (domain, (address.bus, address.device, address.function))

        return sorted({other for other in addresses if other and fits(other)})

    found = fitting(machine.hardware.pci_classes) or fitting(d.pci for d in _devices(machine))
    if not found:
        raise NoMatch("nothing is at that PCI address")
    if len(found) > 1:
        raise AmbiguousSelectorError(f"it fits {listing([str(a) for a in found])}; add the domain")
    return _at(machine, found[0])


def _at(machine: Machine, address: PciAddress) -> Device:
    on_bus = address in machine.hardware.pci_classes
    for device in machine.catalog.devices if on_bus else _devices(machine):
        if device.pci == address:
            return device
    pci = machine.bus.device(address)
    names = tuple(n.name for n in machine.hardware.kernel_names if n.address == address)
    return Device(str(address), "pci", address, pci.nearby, Labels(kernel_names=names))


def by_kernel_name(machine: Machine, text: str) -> Device:
    names = machine.hardware.kernel_names
    found = [n for n in names if n.name == text] or [
        n for n in names if n.name.lower() == text.lower()
    ]
    if not found and (bond := next((n for n in machine.bus.nics if n.name == text), None)):
        return _at(machine, bond.addresses[0])
    if not found:
        raise NoMatch(
            "no PCI device has that name; selectors look like gpu:0, cuda:0, opencl0d0, "
            "0000:41:00.0, eth0 or numa:1"
        )
    return _at(machine, found[0].address)


def by_root(machine: Machine, key: str) -> Device:
    below = [d for d in map(machine.bus.device, machine.hardware.pci_classes) if d.root == key]
    if not below:
        raise NoMatch("no root complex has that name")
    known = [device.cpus for device in below if device.locality != "unknown" and device.cpus]
    if not known:
        return Device(key, "region", None, below[0].nearby)
    return region(machine, key, CpuSet().union(*known))


def _region_cpus(machine: Machine, kind: str, number: int) -> CpuSet:
    if kind == "cpu":
        if number not in machine.cpus:
            raise NoMatch(f"the online CPUs are {machine.cpus}")
        return CpuSet([number])
    if kind == "numa":
        for node in machine.numa_nodes:
            if node.id == number:
                return cpus_near(node, machine.numa_nodes)
        raise NoMatch(f"the NUMA nodes are {listing([str(n.id) for n in machine.numa_nodes])}")
    groups = counted_groups(machine, kind)
    if number >= len(groups):
        raise NoMatch(f"the last is {kind}:{len(groups) - 1}" if groups else "none is known")
    return groups[number]


def counted_groups(machine: Machine, kind: str) -> tuple[CpuSet, ...]:
    """The CPUs of each part of a kind that is counted by its lowest CPU. Only that kind is read."""
    groups: tuple[CpuSet, ...] = getattr(machine.hardware, kind if kind[0] == "l" else f"{kind}s")
    return groups


def region(machine: Machine, name: str, cpus: CpuSet) -> Device:
    place = Nearby(cpus, nodes_of(cpus, machine.numa_nodes), "firmware")
    return Device(name, "region", None, place)
