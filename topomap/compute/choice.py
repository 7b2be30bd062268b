"""Finds the pyopencl devices that selectors name, or that this worker has been given."""

import os
from collections.abc import Sequence
from typing import Any, SupportsIndex

import pyopencl as cl

from topomap.binding.observe import current_placement
from topomap.binding.targets import selectors_for
from topomap.discovery.load import load
from topomap.discovery.locate import load_in_process, locate, note_stand_in
from topomap.discovery.machine import Machine
from topomap.discovery.platforms import main_platform, opencl_all
from topomap.discovery.selectors.forms import split
from topomap.environ.launchers import read_rank
from topomap.environ.state import PYOPENCL_CTX, read_state
from topomap.model.arguments import Selector, as_text
from topomap.model.device import Device
from topomap.model.errors import SelectorError, listing
from topomap.placement.values import Placement
from topomap.probe.opencl import named_devices

Choice = Selector | SupportsIndex | cl.Device


def cl_device(target: Selector | SupportsIndex | Placement | None = None) -> cl.Device:
    """Return the `pyopencl.Device` for a selector, a number, a `Device` or a `Placement`.

    A number means what it does to `pin`. With no target, this is the worker's first device. A
    process that has been given none gets its local rank's turn of `opencl:all`.

        topomap.pin()
        context = pyopencl.Context([topomap.cl_device()])
    """
    machine = _machine()
    if target is not None and not isinstance(target, Placement):
        return _handles(machine, _named(machine, target)[0])[0]
    if target:
        given = _devices_of(machine, target.devices)
        rank = target.rank
    else:
        given = _assigned(machine)
        rank = _local_rank() or 0
    first = given[0] if given else _in_turn(_every_device(machine), rank)
    return _handles(machine, first)[0]


def choose(choices: Sequence[Choice]) -> list[tuple[Device, cl.Device]]:
    """Return the chosen devices, each with its pyopencl device, all on one platform.

    With no choices, the devices are this worker's.
    """
    machine = _machine()
    devices: list[Device] = []
    offers: list[list[cl.Device]] = []  # For each device, its handle on each platform that has it.
    for choice in choices or _assigned(machine) or [_without_guessing(machine)]:
        if isinstance(choice, cl.Device):
            devices.append(locate(choice))
            offers.append([choice])
            continue
        for selector in _named(machine, choice):
            handles = _handles(machine, selector)
            offers.append(handles)
            if machine.is_live:
                devices.append(locate(handles[0]))
            else:
                devices.append(machine.device(as_text(selector)))
    return list(dict.fromkeys(zip(devices, _on_one_platform(offers), strict=True)))


def _on_one_platform(offers: Sequence[Sequence[cl.Device]]) -> list[cl.Device]:
    """Return one handle from each list, all of the same platform.

    One GPU can be on several platforms, so this looks for a platform that has all the GPUs.
    """
    for first in offers[0]:
        chosen = []
        for handles in offers:
            on_platform = [handle for handle in handles if handle.platform == first.platform]
            chosen += on_platform[:1]
        if len(chosen) == len(offers):
            return chosen
    homes = [f"{handles[0].name} is on {handles[0].platform.name}" for handles in offers]
    raise SelectorError(
        f"one context cannot hold devices of different platforms ({'; '.join(homes)}); "
        "open a workspace for each"
    )


def _machine() -> Machine:
    """Return this machine with the devices that pyopencl lists here, or else its stand-in."""
    machine = load()
    return load_in_process() if machine.is_live else machine


def _named(machine: Machine, choice: Any) -> list[Selector]:
    """Return a selector for each device that a choice names. An OpenCL name stays as it is."""
    selectors = selectors_for(machine, choice)
    found = [device for selector in selectors for device in machine.select(as_text(selector))]
    return list(selectors if len(found) == 1 else found)


def _assigned(machine: Machine) -> list[Selector]:
    """Return the devices that this worker has been given, by topomap or by TOPOMAP_DEVICE."""
    in_variable = split(os.environ.get("TOPOMAP_DEVICE", ""))
    state = read_state(os.environ)
    placement = current_placement()
    placed = _devices_of(machine, placement.devices) if placement else []
    if placement and placed and (placement != state.placement or not placement.pci):
        return placed  # The variable cannot name a thread's device, nor one without an address.
    exported = [str(address) for address in state.placement.pci] if state.placement else []
    if in_variable != exported:
        return list(in_variable)  # The user has set the variable.
    if placed:
        return placed
    # An enclosure may have devices. If it is a whole job's, the job's ranks take them in turn.
    enclosing = (_devices_of(machine, enclosure.devices) for enclosure in state.enclosures)
    devices = next(filter(None, enclosing), []) or list(in_variable)
    rank = _local_rank()
    if devices and rank is not None:
        return [_in_turn(devices, rank)]
    return devices


def _devices_of(machine: Machine, names: Sequence[str]) -> list[Selector]:
    """Return a placement's devices, less targets that are only places, such as numa:0 or a NIC."""
    return [name for name in names if machine.device(name).kind not in ("region", "pci")]


def _local_rank() -> int | None:
    """Return the rank that topomap has placed this worker by, or else its launcher's."""
    if current_placement():
        for enclosure in read_state(os.environ).enclosures:
            if enclosure.rank:
                rank, _ = enclosure.rank
                return rank
    launched = read_rank(os.environ)
    return launched.rank if launched else None


def _every_device(machine: Machine) -> Sequence[Device]:
    """Return the devices of `opencl:all`.

    A recording may have no answer from OpenCL, and still needs a device to stand in for. Then
    these are its visible devices, or else the machine as a whole.
    """
    if machine.is_live:
        return machine.select("opencl:all")
    return opencl_all(machine) or machine.catalog.visible or machine.select("machine")


def _in_turn(devices: Sequence[Selector], rank: int) -> Selector:
    """Return the device that a rank gets when the ranks take the devices in turn."""
    return devices[rank % len(devices)]


def _without_guessing(machine: Machine) -> Selector:
    """Return the device of this process's rank, or else OpenCL's only device."""
    rank = _local_rank()
    devices = _every_device(machine)
    if rank is None and len(devices) != 1:
        raise SelectorError(f"name a device, or set TOPOMAP_DEVICE; OpenCL has {_offer(machine)}")
    return _in_turn(devices, rank or 0)


def _handles(machine: Machine, choice: Selector) -> list[cl.Device]:
    """Return pyopencl's devices for one of topomap's, the one on the likeliest platform first."""
    device = machine.device(as_text(choice))
    handles = named_devices()
    if not machine.is_live:
        return [_stand_in_for(machine, device, list(handles.values()))]
    if device.parent and not device.opencl:  # OpenCL may offer only the whole GPU.
        device = machine.device(device.parent)
    names = [entry.name for entry in device.opencl]
    if not names:
        raise SelectorError(
            f"no OpenCL driver offers {device.name}; OpenCL has {_offer(machine)}. "
            "To use only those, pin with devices='opencl:all'; `topomap doctor` may say why"
        )
    exact = str(choice).strip().lower()
    if exact in names:
        return [handles[exact]]
    preferred = _preferred_platform(machine)
    offered = [handles[name] for name in names]
    return sorted(offered, key=lambda handle: preferred not in handle.platform.name)


def _preferred_platform(machine: Machine) -> str:
    """Return the platform's name that topomap put in PYOPENCL_CTX, or else the main platform's."""
    main = main_platform(machine)
    exported = read_state(os.environ).exported.get(PYOPENCL_CTX, "").rpartition(":")[0]
    return exported or (main.name if main else "")


def _stand_in_for(machine: Machine, device: Device, real: Sequence[cl.Device]) -> cl.Device:
    """Return one of this host's `real` devices, to use in place of a recorded device.

    The devices of the host's first platform take turns, GPU by GPU.
    """
    if not real:
        raise SelectorError(f"this host has no OpenCL device to stand in for {device.name}")
    candidates = [handle for handle in real if handle.platform == real[0].platform]
    visible = machine.catalog.visible
    position = visible.index(device) if device in visible else 0
    handle = candidates[position % len(candidates)]
    note_stand_in(handle, device)
    return handle


def _offer(machine: Machine) -> str:
    """Return a phrase that lists the devices that OpenCL offers, for an error message."""
    names = [f"{device.name} ({device.model})" for device in machine.devices if device.opencl]
    return listing(names, most=64)
