"""The bus-ID resolver: which PCI device an OpenCL device's answers mean."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from topomap.model.address import PciAddress, as_address
from topomap.model.drivers import Match, Slot
from topomap.model.opencl import ClDevice


class Existing(NamedTuple):
    """What exists, for answers to be checked against."""

    classes: Mapping[PciAddress, int]
    compute: Mapping[PciAddress, str | None]  # GPUs and accelerators, with their vendors' queries
    withheld: Collection[Slot]
    uuids: Mapping[str, Slot]  # lower case, without "GPU-" or "MIG-"


class Pattern(NamedTuple):
    """One reading of one query's answer."""

    query: str
    domain: int | None
    bus: int
    device: int
    function: int

    def fits(self, address: PciAddress) -> bool:
        fields = (address.bus, address.device, address.function)
        return self.domain in (None, address.domain) and self[2:] == fields

    @property
    def address(self) -> PciAddress | None:
        return as_address(f"{self.domain or 0:x}:{self.bus:x}:{self.device:x}.{self.function}")


def patterns(device: ClDevice) -> Iterator[Pattern]:
    """The addresses that a device's answers can mean, likeliest first."""
    for query in ("hwloc", "khr"):
        if len(full := device.bus.get(query, [])) == 4:
            yield Pattern(query, full[0], full[1], full[2], full[3])
    if len(amd := device.bus.get("amd", [])) == 3:
        yield Pattern("amd", None, amd[0], amd[1], amd[2])
    if len(nv := device.bus.get("nv", [])) >= 2:
        domain = nv[2] if len(nv) > 2 else None
        yield Pattern("nv", domain, nv[0], nv[1], 0)
        # Undocumented: other tools read the slot as a packed device and function.
        yield Pattern("nv", domain, nv[0], nv[1] >> 3, nv[1] & 7)


def resolve_all(devices: Iterable[ClDevice], existing: Existing) -> dict[str, Match]:
    """By name. Each device is checked against only the buses that its answers name."""
    buses: dict[tuple[int | None, int], list[PciAddress]] = {}  # by domain, or None, and bus
    for address in {*existing.classes, *existing.compute}:
        for domain in (address.domain, None):
            buses.setdefault((domain, address.bus), []).append(address)
    # Where each GPU has a PCI domain, all may be on one bus, and all give the same few answers.
    known: dict[object, Match] = {}
    matches = {}
    for device in devices:
        readings = tuple(patterns(device))
        by_uuid = existing.uuids.get((device.uuid or "").lower())
        if (question := (device.kind, readings, by_uuid)) not in known:
            near = {address for p in readings for address in buses.get((p.domain, p.bus), ())}
            known[question] = _resolve(device, existing, near)
        matches[device.selector] = known[question]
    return matches


def _resolve(device: ClDevice, existing: Existing, near: Collection[PciAddress]) -> Match:
    if device.kind == "cpu":
        return Match()
    by_uuid = existing.uuids.get((device.uuid or "").lower())
    match = _search(device, [a for a in near if a in existing.compute], existing)
    if by_uuid and not match.slot:
        return Match(by_uuid, "uuid")
    if by_uuid and match.slot and by_uuid.address == match.slot.address:
        return match._replace(slot=by_uuid)  # only the UUID tells MIG instances apart
    if match.slot or match.candidates:
        return match
    # A compute driver may claim a device of any class, but never a bridge.
    others = [a for a in near if a in existing.classes and existing.classes[a] >> 8 != 0x06]
    match = _search(device, others, existing)
    if match.slot or existing.classes:
        return match
    # With no PCI bus to check against (gVisor, WSL), the driver's word stands.
    claims = (Match(Slot(p.address), p.query) for p in patterns(device) if p.address)
    return next(claims, match)


def _search(device: ClDevice, addresses: Collection[PciAddress], existing: Existing) -> Match:
    ambiguous = Match()
    for pattern in patterns(device):
        slots = [Slot(address) for address in addresses if pattern.fits(address)]
        if not slots and pattern.query != "nv":
            # AMD numbers partitions in the function bits, though only function 0 exists.
            whole = pattern._replace(function=0)
            amd = (a for a in addresses if whole.fits(a) and existing.compute.get(a) == "amd")
            slots = [Slot(address, pattern.function) for address in amd if pattern.function < 8]
        slots = [s for s in slots if existing.compute.get(s.address) == pattern.query] or slots
        slots = [s for s in slots if Slot(s.address) not in existing.withheld] or slots
        if len(slots) == 1 and (not ambiguous.candidates or slots[0][0] in ambiguous.candidates):
            return Match(slots[0], pattern.query)
        if len(slots) > 1 and not ambiguous.candidates:
            ambiguous = Match(candidates=tuple(sorted(slot.address for slot in slots)))
    return ambiguous
