"""From a selector to a running kernel, in ordinary pyopencl objects."""

import contextlib
import hashlib
import math
import os
import weakref
from collections.abc import Iterator, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any, Self, cast

import numpy
import numpy.typing
import pyopencl as cl

from topomap.binding.commit import warn
from topomap.binding.pages import (
    Shape,
    allocating_on,
    array_form,
    fresh_array,
    gather,
    nodes_for,
)
from topomap.binding.pin import pinned
from topomap.binding.prepare import load_for_binding
from topomap.binding.targets import selectors_for
from topomap.compute.choice import Choice, choose
from topomap.compute.errors import opencl_errors
from topomap.compute.subdevices import SubDevice
from topomap.discovery.locate import locate
from topomap.discovery.selectors.forms import split
from topomap.environ.state import PLACEMENT
from topomap.formats.files import read_file
from topomap.model.arguments import Selector, is_selector
from topomap.model.device import Device
from topomap.model.errors import FormatError, OpenCLError, SelectorError, listing
from topomap.placement.values import Placement

_SOURCE_LIMIT = 64 << 20


class _Buffer(cl.Buffer):
    """A buffer that can be referred to weakly."""


class Workspace:
    """A context, and one profiling queue for each device. Use it in a `with` block.

    `devices` are selectors, numbers, devices or sub-devices of one platform. By default they are
    this worker's, as for `cl_device`, but a process with no rank must choose among several.
    `pin=True` pins the process before the driver loads, until the block ends. `save_sources` is a
    folder that gets a copy of each source that is built.
    """

    devices: tuple[Device, ...]
    cl_devices: tuple[cl.Device, ...]
    queues: tuple[cl.CommandQueue, ...]
    placement: Placement | None = None

    def __init__(
        self,
        devices: Choice | SubDevice | Sequence[Choice | SubDevice] | None = None,
        *,
        pin: bool = False,
        save_sources: str | os.PathLike[str] | None = None,
    ) -> None:
        is_one = is_selector(devices) or isinstance(devices, cl.Device | SubDevice | Integral)
        given: Any = [devices] if is_one else devices
        given = split(devices) if isinstance(devices, str) else given
        choices = [d.cl_device if isinstance(d, SubDevice) else d for d in given or ()]
        self._sources = save_sources
        self._programs: list[cl.Program] = []
        self._buffers: weakref.WeakSet[cl.Buffer] = weakref.WeakSet()
        with contextlib.ExitStack() as stack, opencl_errors("open the devices"):
            if pin:
                self.placement = stack.enter_context(_pinned_near(choices))
            self.devices, self.cl_devices = zip(*choose(choices), strict=True)
            # In a test, one real device may stand in for several recorded ones.
            self._context: cl.Context | None = cl.Context(list(dict.fromkeys(self.cl_devices)))
            profiling = cl.command_queue_properties.PROFILING_ENABLE
            self.queues = tuple(
                cl.CommandQueue(self._context, d, profiling) for d in self.cl_devices
            )
            self._cleanup = stack.pop_all()

    @property
    def context(self) -> cl.Context:
        if self._context is None:
            raise OpenCLError("the workspace is closed")
        return self._context

    @property
    def queue(self) -> cl.CommandQueue:
        """The first device's queue."""
        _ = self.context
        return self.queues[0]

    def build(self, source: str, options: str | Sequence[str] = ()) -> cl.Program:
        """Build a program. A failure raises BuildError, with the whole log."""
        source = source.removeprefix("\ufeff")
        if self._sources is not None:  # saved first, so that a failed source can be read too
            folder = Path(self._sources)
            folder.mkdir(parents=True, exist_ok=True)
            data = source.encode()
            (folder / f"{hashlib.sha256(data).hexdigest()[:16]}.cl").write_bytes(data)
        with opencl_errors("build the program"):
            flags = options if isinstance(options, str) else list(options)
            self._programs.append(cl.Program(self.context, source).build(flags))
        return self._programs[-1]

    def build_file(
        self, path: str | os.PathLike[str], options: str | Sequence[str] = ()
    ) -> cl.Program:
        """Build the program in a UTF-8 file. Its includes are looked for beside it."""
        try:
            source = read_file(os.fspath(path), _SOURCE_LIMIT).decode()
        except UnicodeDecodeError:
            raise FormatError(f"{os.fspath(path)} is not UTF-8 text; save it as UTF-8") from None
        flags = [options] if isinstance(options, str) else list(options)
        if "include" in source:
            folder = str(Path(path).resolve().parent)
            flags += ["-I", f'"{folder}"' if " " in folder else folder]
        return self.build(source, flags)

    def kernel(self, name: str) -> cl.Kernel:
        """A new object for the kernel of that name, from the latest program that has one."""
        _ = self.context
        known: list[str] = []
        with opencl_errors(f"get the kernel '{name}'"):
            for program in reversed(self._programs):
                known += filter(
                    None, str(program.get_info(cl.program_info.KERNEL_NAMES)).split(";")
                )
                if name in known:
                    return cl.Kernel(program, name)
        message = (
            f"no kernel '{name}' (CL_INVALID_KERNEL_NAME): the programs have {listing(known, 32)}"
        )
        raise OpenCLError(message, cl.status_code.INVALID_KERNEL_NAME, "CL_INVALID_KERNEL_NAME")

    def buffer(self, content: int | numpy.typing.NDArray[Any]) -> cl.Buffer:
        """A device buffer of that many bytes, or with a copy of that array in C order."""
        flags = cl.mem_flags
        with opencl_errors("allocate a buffer"):
            if isinstance(content, numpy.ndarray):
                data = numpy.ascontiguousarray(content)
                buffer = _Buffer(self.context, flags.READ_WRITE | flags.COPY_HOST_PTR, hostbuf=data)
            else:
                buffer = _Buffer(self.context, flags.READ_WRITE, content)
        self._buffers.add(buffer)
        return buffer

    def fill(self, buffer: cl.Buffer, byte: int = 0, *, device: int = 0) -> None:
        """Set every byte of a buffer, through the queue of the `device`th device, and wait."""
        if not 0 <= byte <= 255 or byte != int(byte):
            raise ValueError(f"a byte is a whole number from 0 to 255, not {byte}")
        _ = self.context
        with opencl_errors("fill a buffer"):
            pattern = numpy.array([byte], numpy.uint8)
            cl.enqueue_fill_buffer(self.queues[device], buffer, pattern, 0, buffer.size).wait()

    def host_array(
        self,
        shape: Shape,
        dtype: numpy.typing.DTypeLike = numpy.uint8,
        *,
        device: int = 0,
        near: Selector | None = None,
    ) -> numpy.typing.NDArray[Any]:
        """A zeroed array on the NUMA node of the `device`th device, or of `near`.

        A GPU's driver allocates it, so that it can lock its pages for fast copies. Its memory is
        released with its last reference, so it is safe to read after the block.
        """
        _ = self.context
        machine, notices = load_for_binding()
        nodes = nodes_for(machine, self.devices[device] if near in (None, "") else near, notices)
        dimensions, kind = array_form(shape, dtype)
        hosts = {node.id for node in machine.numa_nodes if node.cpus}
        is_anywhere = hosts == set(nodes) and (len(hosts) > 1 or len(machine.numa_nodes) == 1)
        if is_anywhere or not machine.is_live:
            nodes = ()
        # A CPU's driver would only call malloc, and OpenCL has no empty buffers.
        if (self.devices[device].kind == "cpu" and nodes) or 0 in dimensions:
            array = fresh_array(machine, dimensions, kind, nodes, notices)
        else:
            with allocating_on(machine, nodes) if nodes else contextlib.nullcontext():
                array = self._mapped(dimensions, kind, device)
            gather(array, nodes, notices)  # The driver may have reused pages.
        warn(notices, 3)
        return array

    def _mapped(
        self, shape: tuple[int, ...], dtype: numpy.dtype[Any], device: int
    ) -> numpy.typing.NDArray[Any]:
        access: Any = cl.map_flags.READ | cl.map_flags.WRITE
        with opencl_errors("allocate page-locked memory"):
            size = math.prod(shape) * dtype.itemsize
            buffer = cl.Buffer(self.context, cl.mem_flags.ALLOC_HOST_PTR, size)
            array, _ = cl.enqueue_map_buffer(self.queues[device], buffer, access, 0, shape, dtype)
            array[...] = 0  # A page goes to the node of the thread that first touches it.
        return cast("numpy.typing.NDArray[Any]", array)

    def close(self) -> None:
        """Finish the queues, release the buffers and programs, and undo the pin."""
        with self._cleanup, opencl_errors("finish the queues"):
            try:
                for queue in self.queues:
                    queue.finish()
            finally:
                for buffer in list(self._buffers):
                    with contextlib.suppress(cl.Error):  # the caller has released it already
                        buffer.release()
                self._buffers.clear()
                self._programs, self.queues, self._context = [], (), None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # A queue that fails to finish must not hide the exception that ended the block.
        with contextlib.suppress(*([OpenCLError] if kind else [])):
            self.close()


@contextlib.contextmanager
def _pinned_near(choices: Sequence[Choice]) -> Iterator[Placement]:
    targets: list[Any] = [
        locate(choice) if isinstance(choice, cl.Device) else choice for choice in choices
    ]
    inherited = os.environ.get("TOPOMAP_DEVICE", "")
    if not targets and PLACEMENT not in os.environ:
        targets = list(split(inherited))
    if len(targets) > 1:
        selectors = selectors_for(load_for_binding()[0], targets)
        block = pinned(devices=selectors, gpus_per_worker=len(selectors))
    else:
        block = pinned(*targets)
    with block as placement:
        if not choices and not inherited and len(split(os.environ.get("TOPOMAP_DEVICE", ""))) > 1:
            raise SelectorError(f"name a device: {listing(placement.devices, 64)} are visible")
        if inherited and not choices:
            os.environ["TOPOMAP_DEVICE"] = inherited
        yield placement
