"""Devices: one identity for each GPU, whatever it is called."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Literal, NamedTuple

from topomap.model.address import PciAddress
from topomap.model.cpuset import CpuSet
from topomap.model.drivers import Slot
from topomap.model.parts import Locality, Nearby, NumaNode, cpus_near


class OpenCLName(NamedTuple):
    """One OpenCL device's name, and how topomap found which PCI device it is."""

    name: str  # opencl0d1
    resolved_by: str | None  # khr | amd | nv | uuid | kfd | hwloc | vendor
    candidates: tuple[PciAddress, ...] = ()  # when the answer fits several devices


class Labels(NamedTuple):
    """A device's other names."""

    opencl: tuple[OpenCLName, ...] = ()
    kernel_names: tuple[str, ...] = ()
    model: str | None = None


class Device:
    """A GPU, a partition of one, or anything else that a selector names.

    Devices are immutable and picklable, and are equal whichever selector found them.
    `aliases`, `opencl`, `model` and `memory_bytes` may need drivers, so they are read on first use.

    >>> import topomap
    >>> machine = topomap.load("example")
    >>> gpu = machine.device("cuda:0")
    >>> gpu.name, gpu.numa_nodes
    ('gpu:0', (0,))
    >>> gpu == machine.device(gpu.pci)
    True
    """

    name: str  # a selector for it, such as gpu:0
    # "cpu" is an OpenCL CPU device, and "region" a set of CPUs such as numa:1.
    kind: Literal["gpu", "accelerator", "cpu", "pci", "region"]
    pci: PciAddress | None
    cpus: CpuSet  # the online CPUs near it, allowed or not: all of them if its locality is unknown
    numa_nodes: tuple[int, ...]
    locality: Locality  # where `cpus` comes from
    visible: bool = True  # whether this process's GPU runtime would offer it
    withheld: bool = False  # by a container, a device cgroup or a missing driver
    runtime_name: str | None = None  # what its runtime calls it, such as cuda:1, if it is visible
    uuid: str | None = None
    parent: str | None = None  # for a partition, the name of its GPU
    _labels: Labels | Callable[[], Labels]
    _memory: int | Callable[[], int | None] | None = None

    def __init__(
        self,
        name: str,
        kind: str,
        pci: PciAddress | None,
        nearby: Nearby,
        labels: Labels | Callable[[], Labels] | None = None,
        memory: int | Callable[[], int | None] | None = None,
        **more: str | bool | None,
    ) -> None:
        # `__setattr__` refuses every change, so attributes go straight into the instance's dict.
        vars(self).update(nearby._asdict(), name=name, kind=kind, pci=pci, **more)
        vars(self).update(_labels=labels or Labels(), _memory=memory)

    def __setattr__(self, name: str, value: object = None) -> None:
        raise AttributeError(f"a device's {name} cannot be changed")

    __delattr__ = __setattr__

    @property
    def slot(self) -> Slot | None:
        """The PCI address together with the partition's number, or None if there is no address."""
        partition = int(self.name.rpartition(".")[2]) if self.parent else None
        return Slot(self.pci, partition) if self.pci else None

    @property
    def opencl(self) -> tuple[OpenCLName, ...]:
        """The OpenCL devices that stand for this device, such as opencl0d1."""
        return self._read_labels().opencl

    @property
    def model(self) -> str | None:
        """The product's name, such as "NVIDIA H100", or None if that is not known."""
        return self._read_labels().model

    @property
    def memory_bytes(self) -> int | None:
        """The size of the device's own memory, or None if that is not known."""
        memory = self._memory
        if callable(memory):
            memory = memory()
            vars(self)["_memory"] = memory
        return memory

    @property
    def aliases(self) -> tuple[str, ...]:
        """The device's names in its runtime, OpenCL and the kernel, such as cuda:0 and card1."""
        runtime = [self.runtime_name] if self.runtime_name else []
        opencl = [entry.name for entry in self.opencl if entry.name != self.name]
        return (*runtime, *opencl, *self._read_labels().kernel_names)

    def _read_labels(self) -> Labels:
        labels = self._labels  # Look only once, since another thread may replace the attribute.
        if not isinstance(labels, Labels):
            labels = labels()
            vars(self)["_labels"] = labels
        return labels

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Device):
            return NotImplemented
        return self.name == other.name and _identity(self) == _identity(other)

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        address = f" at {self.pci}" if self.pci else ""
        return f"<Device {self.name}{address}, CPUs {self.cpus} ({self.locality})>"

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_labels": self._read_labels(), "_memory": self.memory_bytes}


# Returns the public attributes of a device, which are what equality compares.
_identity = attrgetter(*(name for name in Device.__annotations__ if name[0] != "_"))


def nearest_cpus(device: Device, nodes: Sequence[NumaNode]) -> CpuSet:
    """Return the CPUs near a device or, if its node's CPUs are all offline, the nearest others."""
    own = (node for node in nodes if node.id in device.numa_nodes)
    return device.cpus or CpuSet().union(*(cpus_near(node, nodes) for node in own))
