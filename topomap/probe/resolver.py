"""The bus-ID resolver: which PCI device an OpenCL device's answers mean."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from topomap.model.address import PciAddress, as_address
from topomap.model.drivers import Match, Slot
from topomap.model.opencl import ClDevice

_BRIDGE = 0x06  # a PCI class


class Existing(NamedTuple):
    """The devices that the machine has, against which OpenCL's answers are checked."""

    classes: Mapping[PciAddress, int]
    compute: Mapping[PciAddress, str | None]  # GPUs and accelerators, with their vendors' queries
    withheld: Collection[Slot]
    uuids: Mapping[str, Slot]  # lower case, without "GPU-" or "MIG-"


class Pattern(NamedTuple):
    """One PCI address that a query's answer may mean. A domain of None fits any domain."""

    query: str
    domain: int | None
    bus: int
    device: int
    function: int

    def fits(self, address: PciAddress) -> bool:
        return (
            self.domain in (None, address.domain)
            and self.bus == address.bus
            and self.device == address.device
            and self.function == address.function
        )

    @property
    def address(self) -> PciAddress | None:
        """The pattern as an address, in domain 0 if it has none. None if a field is too large."""
        return as_address(f"{self.domain or 0:x}:{self.bus:x}:{self.device:x}.{self.function}")


def patterns(device: ClDevice) -> Iterator[Pattern]:
    """Yield the addresses that a device's answers can mean, likeliest first."""
    for query in ("hwloc", "khr"):
        answer = device.bus.get(query, [])
        if len(answer) == 4:
            domain, bus, slot, function = answer
            yield Pattern(query=query, domain=domain, bus=bus, device=slot, function=function)
    answer = device.bus.get("amd", [])
    if len(answer) == 3:
        bus, slot, function = answer
        yield Pattern(query="amd", domain=None, bus=bus, device=slot, function=function)
    answer = device.bus.get("nv", [])
    if len(answer) >= 2:
        bus, slot = answer[:2]
        nv_domain = answer[2] if len(answer) > 2 else None
        plain = Pattern(query="nv", domain=nv_domain, bus=bus, device=slot, function=0)
        yield plain
        # This is undocumented, but other tools read the slot as a packed device and function.
        yield plain._replace(device=slot >> 3, function=slot & 7)


def resolve_all(devices: Iterable[ClDevice], existing: Existing) -> dict[str, Match]:
    """Return where each OpenCL device is, by its name.

    Each device is checked against only the buses that its answers name.
    """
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
        question = (device.kind, readings, by_uuid)
        if question not in known:
            on_its_buses = {
                address
                for pattern in readings
                for address in buses.get((pattern.domain, pattern.bus), ())
            }
            known[question] = _resolve(device, existing, on_its_buses, by_uuid)
        matches[device.selector] = known[question]
    return matches


def _resolve(
    device: ClDevice, existing: Existing, addresses: Collection[PciAddress], by_uuid: Slot | None
) -> Match:
    """Return where one device is among `addresses`. GPUs and accelerators are tried first."""
    if device.kind == "cpu":
        return Match()
    gpus = [address for address in addresses if address in existing.compute]
    match = _search(device, gpus, existing)
    if by_uuid and not match.slot:
        return Match(by_uuid, "uuid")
    if by_uuid and match.slot and by_uuid.address == match.slot.address:
        return match._replace(slot=by_uuid)  # Only the UUID tells MIG instances apart.
    if match.slot or match.candidates:
        return match
    # A compute driver may claim a device of any class, but never a bridge.
    others = [
        address
        for address in addresses
        if address in existing.classes and existing.classes[address] >> 8 != _BRIDGE
    ]
    match = _search(device, others, existing)
    if match.slot or existing.classes:
        return match
    # With no PCI bus to check against (gVisor, WSL), the driver's word stands.
    for pattern in patterns(device):
        if pattern.address:
            return Match(Slot(pattern.address), pattern.query)
    return match


def _search(device: ClDevice, addresses: Collection[PciAddress], existing: Existing) -> Match:
    """Return the one address that a device's answers fit, or else the candidates, if any.

    Once an answer has fitted several addresses, a later answer can only choose among them.
    """
    candidates: tuple[PciAddress, ...] = ()
    for pattern in patterns(device):
        slots = _fitting_slots(pattern, addresses, existing)
        if len(slots) == 1 and (not candidates or slots[0].address in candidates):
            return Match(slots[0], pattern.query)
        if len(slots) > 1 and not candidates:
            candidates = tuple(sorted(slot.address for slot in slots))
    return Match(candidates=candidates)


def _fitting_slots(
    pattern: Pattern, addresses: Collection[PciAddress], existing: Existing
) -> list[Slot]:
    """Return the places that fit a pattern, preferring its query's vendor and then usable GPUs."""
    slots = [Slot(address) for address in addresses if pattern.fits(address)]
    if not slots and pattern.query != "nv" and pattern.function < 8:
        # AMD numbers partitions in the function bits, though only function 0 exists.
        whole = pattern._replace(function=0)
        slots = [
            Slot(address, pattern.function)
            for address in addresses
            if whole.fits(address) and existing.compute.get(address) == "amd"
        ]
    slots = [slot for slot in slots if existing.compute.get(slot.address) == pattern.query] or slots
    return [slot for slot in slots if Slot(slot.address) not in existing.withheld] or slots
