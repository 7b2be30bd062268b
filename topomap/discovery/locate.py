"""`locate`: finds the `Device` that one of pyopencl's objects stands for."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

from topomap.discovery.load import load, with_opencl
from topomap.discovery.machine import Machine
from topomap.model.device import Device
from topomap.model.errors import SelectorError

if TYPE_CHECKING:
    import pyopencl

    class SubDevice(Protocol):
        @property
        def cl_device(self) -> pyopencl.Device: ...


# In a test: the recorded device for which each real one last stood in, by pyopencl's handle.
_stand_ins: dict[int, Device] = {}


def note_stand_in(real: pyopencl.Device, recorded: Device) -> None:
    """Have `locate` answer with a recorded device for a real one that stands in for it."""
    _stand_ins[real.int_ptr] = recorded


def forget_stand_ins() -> None:
    _stand_ins.clear()


def locate(
    cl_device: pyopencl.Device | pyopencl.CommandQueue | pyopencl.Context | SubDevice,
) -> Device:
    """Return the `Device` of a pyopencl device, a queue, or a context that has one device.

    A sub-device gives the device that it is part of. For example:

        queue = pyopencl.CommandQueue(pyopencl.create_some_context())
        print(topomap.locate(queue).cpus)
    """
    from topomap.probe.opencl import named_devices  # It imports pyopencl.

    device = _pyopencl_device(cl_device)
    if recorded := _stand_ins.get(device.int_ptr):
        return recorded
    # A driver that is registered twice lists a device twice. The device keeps its first name.
    names = {listed: name for name, listed in reversed(named_devices().items())}
    while device not in names:
        parent = device.parent_device
        if parent is None:
            raise SelectorError(f"no OpenCL platform lists {device.name}")
        device = parent
    return load_in_process().device(names[device])


def _pyopencl_device(given: object) -> pyopencl.Device:
    """Return the pyopencl device of any object that `locate` takes."""
    import pyopencl  # It is slow to import.

    if isinstance(given, pyopencl.Context):
        devices = given.devices
        if len(devices) != 1:
            raise SelectorError(f"the context has {len(devices)} devices; give one, or a queue")
        given = devices[0]
    elif isinstance(given, pyopencl.CommandQueue):
        given = given.device
    device = getattr(given, "cl_device", given)
    if not isinstance(device, pyopencl.Device):
        kind = type(device).__name__
        raise SelectorError(f"locate takes a pyopencl.Device, a queue or a context, not {kind}")
    return device


def load_in_process() -> Machine:
    """Return this machine, with the OpenCL devices that pyopencl lists in this very process."""
    from topomap.probe.opencl import describe_platforms  # It imports pyopencl.

    return with_opencl(load(), describe_platforms())
