"""Matches OpenCL devices to GPUs and partitions, and reports those that match none."""

from collections.abc import Iterable

from topomap.model.parts import AMD
from topomap.model.reader import Match, Reader, Slot
from topomap.model.selectors import listing
from topomap.probe.resolver import Evidence, patterns, resolve


def match_devices(reader: Reader, evidence: Evidence, known: Iterable[Slot]) -> dict[str, Match]:
    """`known` are the GPUs and partitions that the kernel's drivers list."""
    matches = resolve(reader.platforms, evidence)
    split = {slot.address for slot in known if slot.partition is not None}
    split.update(m.slot.address for m in matches.values() if m.slot and m.slot.partition)
    for device in (device for platform in reader.platforms for device in platform.devices):
        name, (slot, resolved_by, candidates) = device.selector, matches[device.selector]
        if slot and slot.address in split and evidence.compute.get(slot.address) == AMD:
            # Function 0 of a split GPU is its first partition. hwloc's files do not say which.
            if resolved_by != "hwloc":
                matches[name] = Match(Slot(slot.address, slot.partition or 0), resolved_by)
        elif candidates:
            places = listing([str(address) for address in candidates])
            message = f"{name} is ambiguous: its driver's answer fits {places}"
            reader.notices.add("opencl-ambiguous", message)
        elif not slot and device.kind != "cpu" and (claim := next(patterns(device), None)):
            message = f"{name} says it is at {claim.address}, where there is no such device"
            reader.notices.add("opencl-unmatched", message)
    return matches
