"""Looks up one device, or one region of CPUs, by one of its names."""

from collections.abc import Iterable

from topomap.discovery.topology import Topology
from topomap.model.address import PciAddress
from topomap.model.cpuset import CpuSet
from topomap.model.device import Device, Labels
from topomap.model.errors import AmbiguousSelectorError, listing
from topomap.model.parts import Nearby, cpus_near, nodes_of
from topomap.vendors import VENDORS

REGIONS = ("package", "die", "numa", "l3", "cluster", "l2", "core", "cpu")  # outermost first


class NoMatch(Exception):
    """A selector names nothing. The message says why, and the caller adds the selector."""


def runtimes() -> list[str]:
    """Return the prefixes of the selectors that go by a runtime's numbers, such as "cuda"."""
    return [vendor.runtime for vendor in VENDORS]


def numbered(machine: Topology, kind: str, number: int, part: str | None = None) -> Device:
    """Return the device or the region `kind:number`, or a GPU's partition `kind:number.part`."""
    name = f"{kind}:{number}"
    if part:
        name += f".{int(part)}"
    if kind in REGIONS:
        if part:
            raise NoMatch(f"only GPUs have partitions; write as in {kind}:{number}.cpu:{part}")
        return region(machine, name, _region_cpus(machine, kind, number))
    if kind in runtimes():
        return _by_runtime_name(machine, kind, name)
    return _by_name(machine, kind, name)


def _devices(machine: Topology) -> Iterable[Device]:
    """Yield every device. Those that need no OpenCL driver come first, so few searches load one."""
    yield from machine.catalog.devices
    yield from machine.inventory.with_accelerators.devices
    yield from machine.devices


def _by_name(machine: Topology, prefix: str, name: str) -> Device:
    for device in _devices(machine):
        if device.name == name:
            return device
    names = [d.name for d in machine.devices if d.name.startswith(prefix)]
    raise NoMatch(f"this machine has {listing(names) if names else 'no such device'}")


def _by_runtime_name(machine: Topology, runtime: str, name: str) -> Device:
    for device in machine.catalog.devices:
        if device.runtime_name == name:
            return device
    vendor = next(vendor for vendor in machine.inventory.vendors if vendor.runtime == runtime)
    numbering = vendor.numbering
    names = [f"{runtime}:{n}" for n in range(len(numbering.visible))]
    raise NoMatch(numbering.doubt or f"{numbering.limit} {listing(names)}")


def by_opencl_name(machine: Topology, key: str) -> Device:
    """Return the device for a name such as `opencl0d1`, or the first of a kind: `opencl:gpu`."""
    devices = [device for platform in machine.drivers.platforms for device in platform.devices]
    name = next((d.selector for d in devices if key in (d.selector, f"opencl:{d.kind}")), None)
    for device in machine.devices:
        if any(entry.name == name for entry in device.opencl):
            return device
    if devices:
        raise NoMatch(f"OpenCL lists {listing([f'{d.selector} ({d.kind})' for d in devices])}")
    raise NoMatch(machine.drivers.why_no_opencl or "OpenCL was not asked, or lists no device")


def by_uuid(machine: Topology, key: str) -> Device:
    """Return the only device whose UUID starts with `key`, which is in lower case."""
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
    raise NoMatch("no known UUID starts with that; `topomap devices --json` lists them")


def by_address(machine: Topology, address: PciAddress, *, has_domain: bool) -> Device:
    """Return the device at a PCI address. Without `has_domain`, it may be in any domain."""

    def fitting(addresses: Iterable[PciAddress | None]) -> list[PciAddress]:
        def fits(other: PciAddress) -> bool:
            if has_domain and other.domain != address.domain:
                return False
            place = (other.bus, other.device, other.function)
            return place == (address.bus, address.device, address.function)

        return sorted({other for other in addresses if other and fits(other)})

    found = fitting(machine.hardware.pci_classes) or fitting(d.pci for d in _devices(machine))
    if not found:
        raise NoMatch("nothing is at that PCI address")
    if len(found) > 1:
        raise AmbiguousSelectorError(f"it fits {listing([str(a) for a in found])}; add the domain")
    return _at(machine, found[0])


def _at(machine: Topology, address: PciAddress) -> Device:
    """Return the GPU or accelerator at an address, or else a plain PCI device."""
    on_bus = address in machine.hardware.pci_classes
    listed = machine.catalog.devices if on_bus else _devices(machine)
    for device in listed:
        if device.pci == address:
            return device
    pci = machine.bus.device(address)
    names = tuple(entry.name for entry in machine.hardware.kernel_names if entry.address == address)
    labels = Labels(kernel_names=names)
    return Device(name=str(address), kind="pci", pci=address, nearby=pci.nearby, labels=labels)


def by_kernel_name(machine: Topology, text: str) -> Device:
    """Return the PCI device behind a name such as `eth0`. An exact match of the case wins."""
    entries = machine.hardware.kernel_names
    found = [entry for entry in entries if entry.name == text]
    if not found:
        found = [entry for entry in entries if entry.name.lower() == text.lower()]
    if found:
        return _at(machine, found[0].address)
    for nic in machine.bus.nics:  # A bond stands for its first adapter.
        if nic.name == text:
            return _at(machine, nic.addresses[0])
    raise NoMatch(
        "no PCI device has that name; selectors look like gpu:0, cuda:0, opencl0d0, "
        "0000:41:00.0, eth0 or numa:1"
    )


def by_root(machine: Topology, key: str) -> Device:
    """Return the region of CPUs near a root complex, such as `pci0000:40`."""
    below = [d for d in map(machine.bus.device, machine.hardware.pci_classes) if d.root == key]
    if not below:
        raise NoMatch("no root complex has that name")
    known = [device.cpus for device in below if device.locality != "unknown" and device.cpus]
    if not known:
        return Device(name=key, kind="region", pci=None, nearby=below[0].nearby)
    return region(machine, key, CpuSet().union(*known))


def _region_cpus(machine: Topology, kind: str, number: int) -> CpuSet:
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


def counted_groups(machine: Topology, kind: str) -> tuple[CpuSet, ...]:
    """Return the CPUs of each part of a kind, in the order of their lowest CPUs.

    `kind` is any of `REGIONS` but "numa" and "cpu", which the kernel numbers. No other is read.
    """
    attribute = kind if kind in ("l2", "l3") else f"{kind}s"
    groups: tuple[CpuSet, ...] = getattr(machine.hardware, attribute)
    return groups


def region(machine: Topology, name: str, cpus: CpuSet) -> Device:
    """Return a `Device` that stands for a set of CPUs."""
    place = Nearby(cpus, nodes_of(cpus, machine.numa_nodes), "firmware")
    return Device(name=name, kind="region", pci=None, nearby=place)
