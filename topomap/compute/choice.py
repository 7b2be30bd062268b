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
    if target is None or isinstance(target, Placement):
        own = _devices_of(machine, target.devices) if target else _assigned(machine)
        rank = target.rank if target else _local_rank() or 0
        first = own[0] if own else _turn_of(machine, rank)
    else:
        first = _named(machine, target)[0]
    return _handles(machine, first)[0]


def choose(choices: Sequence[Choice]) -> list[tuple[Device, cl.Device]]:
    """Return the devices, all on one platform, with pyopencl's. No choice means this worker's."""
    machine = _machine()
    devices: list[Device] = []
    options: list[list[cl.Device]] = []
    for choice in choices or _assigned(machine) or [_without_guessing(machine)]:
        if isinstance(choice, cl.Device):
            devices.append(locate(choice))
            options.append([choice])
            continue
        for selector in _named(machine, choice):
            options.append(_handles(machine, selector))
            is_real = machine.is_live
            devices.append(locate(options[-1][0]) if is_real else machine.device(as_text(selector)))
    # One GPU can be on several platforms, so look for a platform that has them all.
    for platform in (device.platform for device in options[0]):
        found = [next((d for d in offered if d.platform == platform), None) for offered in options]
        if all(found):
            return list(dict.fromkeys(zip(devices, filter(None, found), strict=True)))
    homes = [f"{offered[0].name} is on {offered[0].platform.name}" for offered in options]
    raise SelectorError(
        f"one context cannot hold devices of different platforms ({'; '.join(homes)}); "
        "open a workspace for each"
    )


def _machine() -> Machine:
    """This machine with the devices that pyopencl lists here, or the one that stands in for it."""
    machine = load()
    return load_in_process() if machine.is_live else machine


def _named(machine: Machine, choice: Any) -> list[Selector]:
    """Return a selector for each device that a choice names. An OpenCL name stays as it is."""
    selectors = selectors_for(machine, choice)
    found = [device for selector in selectors for device in machine.select(as_text(selector))]
    return list(selectors if len(found) == 1 else found)


def _assigned(machine: Machine) -> list[Selector]:
    """Return the devices that this worker has been given, by topomap or by TOPOMAP_DEVICE."""
    named, state = split(os.environ.get("TOPOMAP_DEVICE", "")), read_state(os.environ)
    placement = current_placement()
    own = _devices_of(machine, placement.devices) if placement else []
    if placement and own and (placement != state.placement or not placement.pci):
        return own  # The variable cannot name a thread's device, nor one without an address.
    if named != [str(address) for address in (state.placement.pci if state.placement else ())]:
        return list(named)  # The user has set it.
    if own:
        return own
    # An enclosing placement may have devices. If it is a whole job's, its ranks take them in turn.
    outer = (_devices_of(machine, enclosure.devices) for enclosure in state.enclosures)
    devices, rank = next(filter(None, outer), []) or list(named), _local_rank()
    return [devices[rank % len(devices)]] if devices and rank is not None else devices


def _devices_of(machine: Machine, names: Sequence[str]) -> list[Selector]:
    """A placement's devices, less any target that is only a place, such as numa:0 or a NIC."""
    return [name for name in names if machine.device(name).kind not in ("region", "pci")]


def _local_rank() -> int | None:
    """Return the rank that topomap has placed this worker by, or else its launcher's."""
    enclosures = read_state(os.environ).enclosures if current_placement() else ()
    if rank := next((enclosure.rank for enclosure in enclosures if enclosure.rank), None):
        return rank[0]
    me = read_rank(os.environ)
    return me.rank if me else None


def _every_device(machine: Machine) -> Sequence[Device]:
    """`opencl:all`. A recording may have no answer from OpenCL, and still needs a stand-in."""
    if machine.is_live:
        return machine.select("opencl:all")
    return opencl_all(machine) or machine.catalog.visible or machine.select("machine")


def _turn_of(machine: Machine, rank: int) -> Device:
    devices = _every_device(machine)
    return devices[rank % len(devices)]


def _without_guessing(machine: Machine) -> Device:
    rank = _local_rank()
    if rank is None and len(_every_device(machine)) != 1:
        raise SelectorError(f"name a device, or set TOPOMAP_DEVICE; OpenCL has {_offer(machine)}")
    return _turn_of(machine, rank or 0)


def _handles(machine: Machine, choice: Selector) -> list[cl.Device]:
    """Return pyopencl's devices for one of topomap's, the one on the likeliest platform first."""
    device, handles = machine.device(as_text(choice)), named_devices()
    if not machine.is_live:
        return [_stand_in_for(machine, device, list(handles.values()))]
    if device.parent and not device.opencl:  # OpenCL may offer only the whole GPU
        device = machine.device(device.parent)
    names = [entry.name for entry in device.opencl]
    if not names:
        raise SelectorError(
            f"no OpenCL driver offers {device.name}; OpenCL has {_offer(machine)}. "
            "To use only those, pin with devices='opencl:all'; `topomap doctor` may say why"
        )
    if (exact := str(choice).strip().lower()) in names:
        return [handles[exact]]
    main = main_platform(machine)
    exported = read_state(os.environ).exported.get(PYOPENCL_CTX, "").rpartition(":")[0]
    preferred = exported or (main.name if main else "")
    return sorted((handles[name] for name in names), key=lambda d: preferred not in d.platform.name)


def _stand_in_for(machine: Machine, device: Device, hosts: Sequence[cl.Device]) -> cl.Device:
    """Return a real device to use in place of a recorded one. They take turns, GPU by GPU."""
    if not hosts:
        raise SelectorError(f"this host has no OpenCL device to stand in for {device.name}")
    real = [each for each in hosts if each.platform == hosts[0].platform]
    visible = machine.catalog.visible
    handle = real[visible.index(device) % len(real) if device in visible else 0]
    note_stand_in(handle, device)
    return handle


def _offer(machine: Machine) -> str:
    return listing([f"{d.name} ({d.model})" for d in machine.devices if d.opencl], most=64)
