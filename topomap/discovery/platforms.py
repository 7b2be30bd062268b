"""OpenCL's platforms as a process sees them: `opencl:all`, and each device's place in one."""

import re
from typing import NamedTuple

from topomap.discovery.topology import Topology
from topomap.model.device import Device
from topomap.model.drivers import Slot
from topomap.model.opencl import ClDevice
from topomap.vendors import visibility
from topomap.vendors.base import Vendor


class Platform(NamedTuple):
    """One OpenCL platform, with the devices that this process's variables leave visible."""

    name: str
    answers: tuple[ClDevice, ...]  # what its driver said of each device
    devices: tuple[Device, ...]  # topomap's device for each of those, in the same order
    vendor: Vendor | None  # the maker whose own driver it is, and whose variables filter it


def list_platforms(machine: Topology) -> list[Platform]:
    """Return the platforms in the loader's order, with the devices that the variables leave."""
    by_name = {entry.name: device for device in machine.devices for entry in device.opencl}
    asked = machine.drivers.opencl
    # A recording may be replayed under other variables than those that its drivers saw.
    is_replayed = asked is not None and asked.env != visibility(machine.env)
    platforms = []
    for platform in machine.drivers.platforms:
        makers = (v for v in machine.inventory.vendors if v.opencl_platform)
        vendor = next((v for v in makers if re.match(str(v.opencl_platform), platform.name)), None)
        answers = [answer for answer in platform.devices if answer.selector in by_name]
        if vendor and is_replayed:
            answers = _left_visible(vendor, answers, by_name)
        devices = tuple(by_name[answer.selector] for answer in answers)
        platforms.append(Platform(platform.name, tuple(answers), devices, vendor))
    return platforms


def _left_visible(
    vendor: Vendor, answers: list[ClDevice], by_name: dict[str, Device]
) -> list[ClDevice]:
    """Return the devices that the vendor's variables leave visible, in their new order."""
    position: dict[Slot | None, int] = {}
    for number, slot in enumerate(vendor.opencl_visible):
        position[slot] = number
        position.setdefault(Slot(slot.address), number)

    def place(answer: ClDevice) -> int | None:
        slot = by_name[answer.selector].slot
        whole_gpu = slot and Slot(slot.address)
        return position.get(slot, position.get(whole_gpu))

    left = [answer for answer in answers if place(answer) is not None]
    return sorted(left, key=lambda answer: place(answer) or 0)


def main_platform(machine: Topology) -> Platform | None:
    """Return the platform with the most discrete GPUs, or else the first with a GPU or a device."""

    def merit(platform: Platform) -> tuple[int, bool]:
        on_pci = {gpu.pci for gpu in _discrete_gpus(platform) if gpu.pci}
        return len(on_pci), any(answer.kind == "gpu" for answer in platform.answers)

    with_devices = [platform for platform in list_platforms(machine) if platform.devices]
    return max(with_devices, key=merit, default=None)


def opencl_all(machine: Topology) -> list[Device]:
    """Return the main platform's discrete GPUs; failing that its GPUs, or else all its devices."""
    platform = main_platform(machine)
    if not platform:
        return []
    pairs = zip(platform.answers, platform.devices, strict=True)
    gpus = [device for answer, device in pairs if answer.kind == "gpu"]
    return list(dict.fromkeys(_discrete_gpus(platform) or gpus or platform.devices))


def _discrete_gpus(platform: Platform) -> list[Device]:
    def is_integrated(answer: ClDevice, device: Device) -> bool:
        if platform.vendor and device.pci and platform.vendor.is_integrated(device.pci):
            return True
        return bool(answer.properties.get("CL_DEVICE_HOST_UNIFIED_MEMORY"))

    pairs = zip(platform.answers, platform.devices, strict=True)
    return [
        device
        for answer, device in pairs
        if answer.kind == "gpu" and not is_integrated(answer, device)
    ]
