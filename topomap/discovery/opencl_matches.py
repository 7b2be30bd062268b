"""Matches OpenCL devices to GPUs and partitions, and reports those that match none."""

from collections.abc import Iterable, Mapping

from topomap.discovery.drivers import Drivers
from topomap.model.drivers import Match, Slot
from topomap.model.errors import Notices, listing
from topomap.model.opencl import ClDevice, ClPlatform
from topomap.probe.resolver import Existing, patterns, resolve_all
from topomap.vendors import visibility
from topomap.vendors.base import Vendor


def match_devices(
    drivers: Drivers, existing: Existing, vendors: Iterable[Vendor], notices: Notices
) -> dict[str, Match]:
    """Return the match of each OpenCL device, by its selector, and warn of doubtful ones."""
    if drivers.why_no_opencl:
        notices.add("opencl-unavailable", drivers.why_no_opencl)
    devices = [device for platform in drivers.platforms for device in platform.devices]
    matches = resolve_all(devices, existing)
    env = drivers.opencl.env if drivers.opencl else {}
    for vendor in vendors:
        for platform in drivers.platforms:
            matches |= _only_card(vendor, platform, matches)
            matches |= vendor.refine_opencl(platform, matches, env)
    for device in devices:
        _warn_if_unmatched(device, matches[device.selector], notices)
    return matches


def _warn_if_unmatched(device: ClDevice, match: Match, notices: Notices) -> None:
    name = device.selector
    if match.candidates:
        places = listing([str(address) for address in match.candidates])
        notices.add("opencl-ambiguous", f"{name} is ambiguous: its driver's answer fits {places}")
    elif not match.slot and device.kind != "cpu":
        reported = next(patterns(device), None)
        if reported:
            message = f"{name} says it is at {reported.address}, where there is no such device"
            notices.add("opencl-unmatched", message)


def _only_card(
    vendor: Vendor, platform: ClPlatform, matches: Mapping[str, Match]
) -> dict[str, Match]:
    """Match a platform's only GPU of a vendor to the machine's only card of that vendor.

    This places a device whose driver answers no PCI query.
    """

    def is_vendors(device: ClDevice) -> bool:
        maker = f"{device.properties.get('CL_DEVICE_VENDOR', '')} {device.name}".split()
        has_id = device.properties.get("CL_DEVICE_VENDOR_ID") == vendor.pci_id
        return device.kind == "gpu" and (has_id or vendor.name in maker)

    if len(vendor.gpus) != 1:
        return {}
    own = [device for device in platform.devices if is_vendors(device)]
    if len(own) != 1 or own[0].bus or matches[own[0].selector].slot:
        return {}
    return {own[0].selector: Match(Slot(vendor.gpus[0].address), "vendor")}


def check_variables(
    matches: Mapping[str, Match], drivers: Drivers, env: Mapping[str, str], notices: Notices
) -> None:
    """Warn if the OpenCL names were recorded under other visibility variables than `env`."""
    placed = any(match.slot for match in matches.values())
    if placed and drivers.opencl and drivers.opencl.env != visibility(env):
        message = "OpenCL names are as recorded; other visibility variables may renumber them"
        notices.add("opencl-as-recorded", message)
