"""`locate`: from one of pyopencl's objects to the `Device` that it is."""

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
    """The `Device` of a pyopencl device, a queue, or a context that has one device.

    A sub-device gives the device that it is part of.
    """
    import pyopencl

    from topomap.probe.opencl import named_devices

    if isinstance(cl_device, pyopencl.Context):
        if len(devices := cl_device.devices) != 1:
            raise SelectorError(f"the context has {len(devices)} devices; give one, or a queue")
        cl_device = devices[0]
    elif isinstance(cl_device, pyopencl.CommandQueue):
        cl_device = cl_device.device
    cl_device = getattr(cl_device, "cl_device", cl_device)
    if not isinstance(cl_device, pyopencl.Device):
        kind = type(cl_device).__name__
        raise SelectorError(f"locate takes a pyopencl.Device, a queue or a context, not {kind}")
    if recorded := _stand_ins.get(cl_device.int_ptr):
        return recorded
    # A driver that is registered twice lists a device twice. Its first name stands.
    positions = {device: name for name, device in reversed(named_devices().items())}
    while cl_device not in positions:
        parent = cl_device.parent_device
        if parent is None:
            raise SelectorError(f"no OpenCL platform lists {cl_device.name}")
        cl_device = parent
    return load_in_process().device(positions[cl_device])


def load_in_process() -> Machine:
    """This machine, with the OpenCL devices that pyopencl lists in this very process."""
    from topomap.probe.opencl import describe_platforms

    return with_opencl(load(), describe_platforms())
