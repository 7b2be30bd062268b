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
from topomap.discovery.machine import Machine
from topomap.discovery.selectors.forms import split
from topomap.environ.state import PLACEMENT
from topomap.formats.whole_files import read_file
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

        with topomap.Workspace("gpu:0", pin=True) as space:
            space.build("kernel void twice(global int *x) { x[get_global_id(0)] *= 2; }")
            data = numpy.arange(8, dtype=numpy.int32)
            buffer = space.buffer(data)
            space.kernel("twice")(space.queue, data.shape, None, buffer)
            pyopencl.enqueue_copy(space.queue, data, buffer)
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
        choices = _as_choices(devices)
        self._source_folder = save_sources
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
                cl.CommandQueue(self._context, device, profiling) for device in self.cl_devices
            )
            self._cleanup = stack.pop_all()

    @property
    def context(self) -> cl.Context:
        """The `pyopencl.Context` of the devices. Raises OpenCLError once the workspace is closed.

        For example:

            queue = pyopencl.CommandQueue(space.context)
        """
        return self._require_open()

    def _require_open(self) -> cl.Context:
        """Return the context, or raise if the workspace is closed."""
        if self._context is None:
            raise OpenCLError("the workspace is closed")
        return self._context

    @property
    def queue(self) -> cl.CommandQueue:
        """The first device's `pyopencl.CommandQueue`.

        For example:

            pyopencl.enqueue_copy(space.queue, array, buffer)
        """
        self._require_open()
        return self.queues[0]

    def build(self, source: str, options: str | Sequence[str] = ()) -> cl.Program:
        """Build a program and return it. A failure raises BuildError, with the whole log.

        For example:

            space.build("kernel void store(global int *x) { x[0] = N; }", "-DN=3")
        """
        source = source.removeprefix("\ufeff")
        # The source is saved first, so that one that fails to build can be read too.
        if self._source_folder is not None:
            folder = Path(self._source_folder)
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
        """Build the program in a UTF-8 file and return it. Includes are looked for beside the file.

        For example:

            space.build_file("kernels/blur.cl", ["-DRADIUS=2"])
        """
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
        """Return a new `pyopencl.Kernel` of that name, from the latest program that has one.

        For example:

            space.kernel("twice")(space.queue, (8,), None, buffer)
        """
        self._require_open()
        known: list[str] = []
        with opencl_errors(f"get the kernel '{name}'"):
            for program in reversed(self._programs):
                names = str(program.get_info(cl.program_info.KERNEL_NAMES))
                known += filter(None, names.split(";"))
                if name in known:
                    return cl.Kernel(program, name)
        message = (
            f"no kernel '{name}' (CL_INVALID_KERNEL_NAME): the programs have {listing(known, 32)}"
        )
        raise OpenCLError(message, cl.status_code.INVALID_KERNEL_NAME, "CL_INVALID_KERNEL_NAME")

    def buffer(self, content: int | numpy.typing.NDArray[Any]) -> cl.Buffer:
        """Return a device buffer of that many bytes, or with a copy of that array in C order.

        For example:

            inputs = space.buffer(numpy.arange(8, dtype=numpy.int32))
            outputs = space.buffer(32)
        """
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
        """Set every byte of a buffer, through the queue of the `device`th device, and wait.

        For example:

            space.fill(buffer, 0xFF)
        """
        if not 0 <= byte <= 255 or byte != int(byte):
            raise ValueError(f"a byte is a whole number from 0 to 255, not {byte}")
        self._require_open()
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
        """Return a zeroed numpy array on the NUMA node of the `device`th device, or of `near`.

        A GPU's driver allocates the array, so that it can lock the pages for fast copies. The
        memory is released with the array's last reference, so it is safe to read after the block.

            batch = space.host_array((64, 1024), numpy.float32)
        """
        self._require_open()
        machine, notices = load_for_binding()
        nodes = nodes_for(machine, self.devices[device] if near in (None, "") else near, notices)
        dimensions, kind = array_form(shape, dtype)
        if _is_anywhere(machine, nodes) or not machine.is_live:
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
        """Return a zeroed array in host memory that the driver has allocated and mapped."""
        access: Any = cl.map_flags.READ | cl.map_flags.WRITE
        with opencl_errors("allocate page-locked memory"):
            size = math.prod(shape) * dtype.itemsize
            buffer = cl.Buffer(self.context, cl.mem_flags.ALLOC_HOST_PTR, size)
            array, _ = cl.enqueue_map_buffer(self.queues[device], buffer, access, 0, shape, dtype)
            array[...] = 0  # A page goes to the node of the thread that first touches it.
        return cast("numpy.typing.NDArray[Any]", array)

    def close(self) -> None:
        """Finish the queues, release the buffers and programs, and undo the pin.

        The end of a `with` block does this. Without one:

            space = topomap.Workspace("gpu:0")
            space.close()
        """
        with self._cleanup, opencl_errors("finish the queues"):
            try:
                for queue in self.queues:
                    queue.finish()
            finally:
                for buffer in list(self._buffers):
                    with contextlib.suppress(cl.Error):  # The caller has released it already.
                        buffer.release()
                self._buffers.clear()
                self._programs = []
                self.queues = ()
                self._context = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            self.close()
        except OpenCLError:
            # A queue that fails to finish must not hide the exception that ended the block.
            if kind is None:
                raise


def _as_choices(devices: Any) -> list[Choice]:
    """Return the `devices` argument of `Workspace` as a list, with sub-devices as pyopencl's."""
    if isinstance(devices, str):
        return list(split(devices))
    if is_selector(devices) or isinstance(devices, cl.Device | SubDevice | Integral):
        devices = [devices]
    return [
        device.cl_device if isinstance(device, SubDevice) else device for device in devices or ()
    ]


def _is_anywhere(machine: Machine, nodes: Sequence[int]) -> bool:
    """Return whether `nodes` leave nothing to choose, so that memory need not be placed.

    They are then all the nodes with CPUs. But where a single such node has nodes without CPUs
    beside it, naming that node is still a choice.
    """
    with_cpus = {node.id for node in machine.numa_nodes if node.cpus}
    return with_cpus == set(nodes) and (len(with_cpus) > 1 or len(machine.numa_nodes) == 1)


@contextlib.contextmanager
def _pinned_near(choices: Sequence[Choice]) -> Iterator[Placement]:
    """Pin the process near the chosen devices, or else near this worker's, until the block ends."""
    targets: list[Any] = [
        locate(choice) if isinstance(choice, cl.Device) else choice for choice in choices
    ]
    inherited = os.environ.get("TOPOMAP_DEVICE", "")
    if not targets and PLACEMENT not in os.environ:
        targets = list(split(inherited))
    if len(targets) > 1:
        machine, _ = load_for_binding()
        selectors = selectors_for(machine, targets)
        block = pinned(devices=selectors, gpus_per_worker=len(selectors))
    else:
        block = pinned(*targets)
    with block as placement:
        if not choices:
            if inherited:  # The pin has rewritten the variable, from which the devices are chosen.
                os.environ["TOPOMAP_DEVICE"] = inherited
            elif len(split(os.environ.get("TOPOMAP_DEVICE", ""))) > 1:
                raise SelectorError(f"name a device: {listing(placement.devices, 64)} are visible")
        yield placement
