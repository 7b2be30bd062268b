"""Finds the pyopencl devices that selectors name."""

import os
from collections.abc import Sequence

import pyopencl as cl

from topomap.binding.observe import current_placement
from topomap.discovery.load import load_in_process
from topomap.discovery.machine import Machine
from topomap.discovery.selectors import split
from topomap.model.arguments import Selector, as_text
from topomap.model.device import Device
from topomap.model.errors import SelectorError, listing
from topomap.probe.opencl import named_devices

Choice = Selector | cl.Device


def choose(choices: Sequence[Choice]) -> list[cl.Device]:
    """The devices, all on one platform. No choice means TOPOMAP_DEVICE, or the only device."""
    machine = load_in_process()
    handles = named_devices()
    choices = choices or _assigned() or [_only_device(machine)]
    options = [
        [c] if isinstance(c, cl.Device) else [handles[name] for name in _names(machine, c)]
        for c in choices
    ]
    # One GPU can be on several platforms, so look for a platform that has them all.
    for platform in (device.platform for device in options[0]):
        found = [next((d for d in devices if d.platform == platform), None) for devices in options]
        if all(found):
            return list(dict.fromkeys(filter(None, found)))
    homes = [f"{devices[0].name} is on {devices[0].platform.name}" for devices in options]
    raise SelectorError(
        f"one context cannot hold devices of different platforms ({'; '.join(homes)}); "
        "open a workspace for each"
    )


def _assigned() -> list[str]:
    named, placement = split(os.environ.get("TOPOMAP_DEVICE", "")), current_placement()
    # An address names a whole GPU. The placement that it came from knows the partition.
    is_ours = placement and named and named == [str(address) for address in placement.pci]
    return list(placement.devices) if placement and is_ours else named


def _names(machine: Machine, choice: Selector) -> list[str]:
    device = machine.device(as_text(choice))
    if device.parent and not device.opencl:  # OpenCL may offer only the whole GPU
        device = machine.device(device.parent)
    names = [entry.name for entry in device.opencl]
    if not names:
        raise SelectorError(
            f"no OpenCL driver offers {device.name}; OpenCL has {_offer(machine)}. "
            "`topomap doctor` may say why"
        )
    exact = str(choice).strip().lower()
    return [exact] if exact in names else names


def _only_device(machine: Machine) -> Device:
    devices = [device for device in machine.devices if device.opencl]
    if len(devices) != 1:
        raise SelectorError(f"name a device, or set TOPOMAP_DEVICE; OpenCL has {_offer(machine)}")
    return devices[0]


def _offer(machine: Machine) -> str:
    return listing([f"{d.name} ({d.model})" for d in machine.devices if d.opencl], most=64)
