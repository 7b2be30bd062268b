"""Devices: one identity for each GPU, whatever it is called."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from topomap.model.address import PciAddress
from topomap.model.cpuset import CpuSet
from topomap.model.parts import Nearby


class OpenCLName(NamedTuple):
    """One OpenCL device, and how it was placed."""

    name: str  # opencl0d1
    resolved_by: str | None  # khr | amd | nv | uuid | kfd | hwloc
    candidates: tuple[PciAddress, ...] = ()  # when the answer fits several devices


class Identity(NamedTuple):
    """What is known of a device without loading an OpenCL driver."""

    name: str
    kind: str
    pci: PciAddress | None
    nearby: Nearby
    visible: bool = True
    withheld: bool = False
    runtime_name: str | None = None
    uuid: str | None = None
    parent: str | None = None


class Labels(NamedTuple):
    """A device's other names."""

    opencl: tuple[OpenCLName, ...] = ()
    kernel_names: tuple[str, ...] = ()
    model: str | None = None


class Device:
    """A GPU, a partition of one, or anything else that a selector names.

    Devices are immutable and picklable, and are equal whichever selector found them.
    `aliases`, `opencl` and `model` may need the OpenCL drivers, so they are read on first use.
    """

    __slots__ = ("_identity", "_labels")

    def __init__(
        self, identity: Identity, labels: Labels | Callable[[], Labels] | None = None
    ) -> None:
        self._identity = identity
        self._labels = labels or Labels()

    @property
    def name(self) -> str:
        """A selector for it, such as `gpu:0`."""
        return self._identity.name

    @property
    def kind(self) -> str:
        """gpu, accelerator, cpu (an OpenCL CPU device), pci, or region (as in `numa:1`)."""
        return self._identity.kind

    @property
    def pci(self) -> PciAddress | None:
        return self._identity.pci

    @property
    def cpus(self) -> CpuSet:
        """The online CPUs near it, allowed or not: all of them if its locality is unknown."""
        return self._identity.nearby.cpus

    @property
    def numa_nodes(self) -> tuple[int, ...]:
        return self._identity.nearby.numa_nodes

    @property
    def locality(self) -> str:
        """Where `cpus` comes from: firmware, single-node, override or unknown."""
        return self._identity.nearby.locality

    @property
    def visible(self) -> bool:
        """Whether this process's GPU runtime would offer it."""
        return self._identity.visible

    @property
    def withheld(self) -> bool:
        """Whether a container, a device cgroup or a missing driver keeps it from this process."""
        return self._identity.withheld

    @property
    def runtime_name(self) -> str | None:
        """`cuda:N` or `hip:N`, if it is visible to one of those."""
        return self._identity.runtime_name

    @property
    def uuid(self) -> str | None:
        return self._identity.uuid

    @property
    def parent(self) -> str | None:
        """For a partition, the name of its GPU."""
        return self._identity.parent

    @property
    def opencl(self) -> tuple[OpenCLName, ...]:
        return self._read_labels().opencl

    @property
    def model(self) -> str | None:
        return self._read_labels().model

    @property
    def aliases(self) -> tuple[str, ...]:
        """Its names in CUDA or HIP, in OpenCL and in the kernel."""
        runtime = [self.runtime_name] if self.runtime_name else []
        opencl = [entry.name for entry in self.opencl if entry.name != self.name]
        return (*runtime, *opencl, *self._read_labels().kernel_names)

    def _read_labels(self) -> Labels:
        if not isinstance(self._labels, Labels):
            self._labels = self._labels()
        return self._labels

    def __eq__(self, other: object) -> bool:
        return self._identity == other._identity if isinstance(other, Device) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._identity)

    def __repr__(self) -> str:
        address = f" at {self.pci}" if self.pci else ""
        return f"<Device {self.name}{address}, CPUs {self.cpus} ({self.locality})>"

    def __reduce__(self) -> tuple[type["Device"], tuple[Identity, Labels]]:
        return Device, (self._identity, self._read_labels())


class Catalog(NamedTuple):
    """A machine's devices as one process sees them."""

    devices: tuple[Device, ...]
    # The GPUs and partitions of the runtime that jobs here use, visible or not, in PCI order.
    fleet: tuple[Device, ...]
    # The visible ones, in that runtime's order.
    lineup: tuple[Device, ...]
    runtime: str  # cuda | hip | other
    # For each runtime: what limits its list, and, if the list is a guess, why.
    limits: Mapping[str, str]
    doubts: Mapping[str, str]
