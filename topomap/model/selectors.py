"""Turns a name into the device, or the region of CPUs, that it means."""

import re
from collections.abc import Iterable, Sequence

from topomap.model.address import PciAddress, as_address
from topomap.model.cpuset import CpuSet
from topomap.model.device import Device, Identity, Labels
from topomap.model.errors import AmbiguousSelectorError, SelectorError, quoted
from topomap.model.parts import Nearby, cpus_near, nodes_of
from topomap.model.reader import Reader

_NUMBERED = r"([a-z][a-z0-9]*)\s*:\s*([0-9]{1,9})(?:\.([0-9]{1,9}))?"
_REGIONS = ("cpu", "numa", "package", "l3", "core")


class _NoMatch(Exception):
    """Why a selector names nothing."""


def select(reader: Reader, selector: str) -> Device:
    if not isinstance(selector, str):
        raise SelectorError(f"a selector is a string such as 'cuda:0', not {selector!r}")
    try:
        return _select(reader, selector.strip())
    except AmbiguousSelectorError as cause:
        raise AmbiguousSelectorError(f"{quoted(selector)} is ambiguous: {cause}") from None
    except _NoMatch as cause:
        raise SelectorError(f"no device {quoted(selector)}: {cause}") from None


def split(selectors: str) -> list[str]:
    """The selectors in a comma-separated list."""
    return [selector for selector in selectors.split(",") if selector.strip()]


def listing(names: Sequence[str], most: int = 8) -> str:
    """Names as a phrase.

    >>> listing(["a", "b", "c"]), listing(list("abcde"), most=3), listing([])
    ('a, b and c', 'a, b, c and 2 more', 'none')
    """
    if len(names) > most:
        names = [*names[:most], f"{len(names) - most} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]])) or "none"


def _select(reader: Reader, text: str) -> Device:
    key = text.lower()
    if address := as_address(key):
        return _by_address(reader, address, has_domain=key.count(":") == 2)
    if key.startswith("opencl"):
        return _by_opencl_name(reader, key)
    if key.startswith(("gpu-", "mig-")):
        return _by_uuid(reader, key)
    if key.isdecimal():
        raise AmbiguousSelectorError(f"write cuda:{key}, hip:{key} or gpu:{key}")
    if key == "machine":
        return _region(reader, key, reader.hardware.online)
    if key.startswith("pci") and ":" in key:
        return _by_root(reader, key)
    match = re.fullmatch(_NUMBERED, key)
    if not match:
        return _by_kernel_name(reader, text)
    prefix, number, part = match[1], int(match[2]), match[3]
    name = f"{prefix}:{number}" + (f".{int(part)}" if part else "")
    if prefix in ("cuda", "hip"):
        return _by_runtime_name(reader, prefix, name)
    if prefix in ("gpu", "accel"):
        return _by_name(reader, prefix, name)
    if prefix in _REGIONS and not part:
        return _region(reader, name, _region_cpus(reader, prefix, number))
    raise _NoMatch(f"numbered names start with gpu, cuda, hip, accel, {', '.join(_REGIONS)}")


def _devices(reader: Reader) -> Iterable[Device]:
    """Every device, those that need no OpenCL driver first, so that most searches load none."""
    yield from reader.quick_catalog.devices
    yield from reader.catalog.devices


def _by_name(reader: Reader, prefix: str, name: str) -> Device:
    for device in _devices(reader):
        if device.name == name:
            return device
    names = [d.name for d in reader.catalog.devices if d.name.startswith(prefix)]
    raise _NoMatch(f"this machine has {listing(names) if names else 'no such device'}")


def _by_runtime_name(reader: Reader, runtime: str, name: str) -> Device:
    catalog = reader.quick_catalog
    numbered = {d.runtime_name: d for d in catalog.devices if d.runtime_name}
    if name in numbered:
        return numbered[name]
    names = [f"{runtime}:{n}" for n in range(sum(key.startswith(runtime) for key in numbered))]
    raise _NoMatch(catalog.doubts.get(runtime) or f"{catalog.limits[runtime]} {listing(names)}")


def _by_opencl_name(reader: Reader, key: str) -> Device:
    devices = [device for platform in reader.platforms for device in platform.devices]
    name = next((d.selector for d in devices if key in (d.selector, f"opencl:{d.kind}")), None)
    for device in reader.catalog.devices:
        if any(entry.name == name for entry in device.opencl):
            return device
    if devices:
        raise _NoMatch(f"OpenCL lists {listing([f'{d.selector} ({d.kind})' for d in devices])}")
    causes = [notice.message for notice in reader.notices if notice.code.startswith("opencl")]
    raise _NoMatch(causes[0] if causes else "OpenCL was not asked, or lists no device")


def _by_uuid(reader: Reader, key: str) -> Device:
    devices = reader.quick_catalog.devices
    found = [d for d in devices if d.uuid and d.uuid.lower().startswith(key)]
    # AMD's partitions repeat their GPU's UUID.
    names = {device.name for device in found}
    found = [device for device in found if device.parent not in names]
    if len(found) == 1:
        return found[0]
    if found:
        raise AmbiguousSelectorError(
            f"it fits {listing([d.name for d in found])}; give more of the UUID"
        )
    raise _NoMatch("no known UUID starts so; `topomap devices --json` lists them")


def _by_address(reader: Reader, address: PciAddress, *, has_domain: bool) -> Device:
    def fitting(addresses: Iterable[PciAddress | None]) -> list[PciAddress]:
        def fits(other: PciAddress) -> bool:
            same = (other.bus, other.device, other.function)
            domain = address.domain if has_domain else other.domain
            return (other.domain, same) == (domain, (address.bus, address.device, address.function))

        return sorted({other for other in addresses if other and fits(other)})

    found = fitting(reader.hardware.pci_classes) or fitting(d.pci for d in _devices(reader))
    if not found:
        raise _NoMatch("nothing is at that PCI address")
    if len(found) > 1:
        raise AmbiguousSelectorError(f"it fits {listing([str(a) for a in found])}; add the domain")
    return _at(reader, found[0])


def _at(reader: Reader, address: PciAddress) -> Device:
    on_bus = address in reader.hardware.pci_classes
    for device in reader.quick_catalog.devices if on_bus else _devices(reader):
        if device.pci == address:
            return device
    pci = reader.pci_device(address)
    names = tuple(n.name for n in reader.hardware.kernel_names if n.address == address)
    if pci.locality == "unknown":
        reader.notices.add(
            "locality-unknown", f"firmware does not say where {address} is; see --locality"
        )
    return Device(Identity(str(address), "pci", address, pci.nearby), Labels(kernel_names=names))


def _by_kernel_name(reader: Reader, text: str) -> Device:
    names = reader.hardware.kernel_names
    found = [n for n in names if n.name == text] or [
        n for n in names if n.name.lower() == text.lower()
    ]
    if not found:
        raise _NoMatch(
            "no PCI device has that name; selectors look like gpu:0, cuda:0, opencl0d0, "
            "0000:41:00.0, eth0 or numa:1"
        )
    return _at(reader, found[0].address)


def _by_root(reader: Reader, key: str) -> Device:
    below = [d for d in map(reader.pci_device, reader.hardware.pci_classes) if d.root == key]
    if not below:
        raise _NoMatch("no root complex has that name")
    known = [device.cpus for device in below if device.locality != "unknown"]
    if not known:
        return Device(Identity(key, "region", None, below[0].nearby))
    return _region(reader, key, CpuSet().union(*known))


def _region_cpus(reader: Reader, kind: str, number: int) -> CpuSet:
    hardware = reader.hardware
    if kind == "cpu":
        if number not in hardware.online:
            raise _NoMatch(f"the online CPUs are {hardware.online}")
        return CpuSet([number])
    if kind == "numa":
        for node in hardware.nodes:
            if node.id == number:
                if not node.cpus:
                    message = f"numa:{number} has no CPUs, so it stands for the nearest ones"
                    reader.notices.add("node-without-cpus", message)
                return cpus_near(node, hardware.nodes)
        raise _NoMatch(f"the NUMA nodes are {listing([str(n.id) for n in hardware.nodes])}")
    groups = (
        hardware.cores if kind == "core" else hardware.l3 if kind == "l3" else hardware.packages
    )
    if number >= len(groups):
        raise _NoMatch(f"the last is {kind}:{len(groups) - 1}" if groups else "none is known")
    return groups[number]


def _region(reader: Reader, name: str, cpus: CpuSet) -> Device:
    place = Nearby(cpus, nodes_of(cpus, reader.hardware.nodes), "firmware")
    return Device(Identity(name, "region", None, place))
