"""The bus-ID resolver: which PCI device an OpenCL device's answers mean."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from topomap.model.address import PciAddress, as_address
from topomap.model.opencl import ClDevice, ClPlatform
from topomap.model.parts import AMD, NVIDIA
from topomap.model.reader import Match, Slot

_QUERY_VENDORS = {"amd": AMD, "nv": NVIDIA}


class Evidence(NamedTuple):
    """What exists, for answers to be checked against."""

    classes: Mapping[PciAddress, int]
    compute: Mapping[PciAddress, int | None]  # GPUs and accelerators, with their vendors
    withheld: Collection[Slot]
    uuids: Mapping[str, Slot]  # lower case, without "GPU-" or "MIG-"
    rocm_order: Sequence[Slot]  # what ROCm's OpenCL should list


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


def resolve(platforms: Iterable[ClPlatform], evidence: Evidence) -> dict[str, Match]:
    """A match for every device, by its selector."""
    matches = {}
    for platform in platforms:
        by_order = _by_kfd_order(platform, evidence.rocm_order)
        for device in platform.devices:
            match = Match() if device.kind == "cpu" else _resolve(device, evidence)
            if match.candidates and device.selector in by_order:
                match = Match(by_order[device.selector], "kfd")
            matches[device.selector] = match
    return matches


def _resolve(device: ClDevice, evidence: Evidence) -> Match:
    by_uuid = evidence.uuids.get((device.uuid or "").lower())
    match = _search(device, evidence.compute, evidence)
    if by_uuid and not match.slot:
        return Match(by_uuid, "uuid")
    if by_uuid and match.slot and by_uuid.address == match.slot.address:
        return match._replace(slot=by_uuid)  # only the UUID tells MIG instances apart
    if match.slot or match.candidates:
        return match
    # A compute driver may claim a device of any class, but never a bridge.
    others = [address for address, code in evidence.classes.items() if code >> 8 != 0x06]
    match = _search(device, others, evidence)
    if match.slot or evidence.classes:
        return match
    # With no PCI bus to check against (gVisor, WSL), the driver's word stands.
    claims = (Match(Slot(p.address), p.query) for p in patterns(device) if p.address)
    return next(claims, match)


def _search(device: ClDevice, addresses: Collection[PciAddress], evidence: Evidence) -> Match:
    ambiguous = Match()
    for pattern in patterns(device):
        slots = [Slot(address) for address in addresses if pattern.fits(address)]
        if not slots and pattern.query != "nv":
            # AMD numbers partitions in the function bits, though only function 0 exists.
            whole = pattern._replace(function=0)
            amd = (a for a in addresses if whole.fits(a) and evidence.compute.get(a) == AMD)
            slots = [Slot(address, pattern.function) for address in amd if pattern.function < 8]
        vendor = _QUERY_VENDORS.get(pattern.query)
        slots = [s for s in slots if evidence.compute.get(s.address) == vendor] or slots
        slots = [s for s in slots if Slot(s.address) not in evidence.withheld] or slots
        if len(slots) == 1 and (not ambiguous.candidates or slots[0][0] in ambiguous.candidates):
            return Match(slots[0], pattern.query)
        if len(slots) > 1 and not ambiguous.candidates:
            ambiguous = Match(candidates=tuple(sorted(slot.address for slot in slots)))
    return ambiguous


def _by_kfd_order(platform: ClPlatform, order: Sequence[Slot]) -> dict[str, Slot]:
    """Pair a ROCm platform's devices with KFD's, if the counts and every bus agree."""
    devices = [device for device in platform.devices if "amd" in device.bus]
    if len(devices) != len(order):
        return {}
    pairs = list(zip(devices, order, strict=True))
    agree = all(d.bus["amd"][:2] == [s.address.bus, s.address.device] for d, s in pairs)
    return {device.selector: slot for device, slot in pairs} if agree else {}
