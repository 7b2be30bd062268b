"""What sysfs and XML files both say of a machine, before anything is known of its GPUs."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

from topomap.model.address import PciAddress
from topomap.model.cpuset import CpuSet
from topomap.model.network import Nic
from topomap.model.parts import Cache, KernelName, Link, NumaNode, PciDevice

HWLOC_GPU = 1  # hwloc's type for a GPU's name in a management library, such as nvml0
HWLOC_COPROCESSOR = 5  # hwloc's type for a GPU's name in a runtime, such as cuda0


class Cgroup(NamedTuple):
    """The limits that a process's cgroups set. None means that there is no such limit."""

    cpus: CpuSet | None = None
    nodes: frozenset[int] | None = None
    quota: float | None = None  # CPUs' worth of time


class OsDevice(NamedTuple):
    """hwloc's name for a GPU in one runtime, such as cuda0, with the notes that go with it."""

    prefix: str
    number: int
    address: PciAddress | None
    info: Mapping[str, str]
    part: int | None = None  # the 1 of ze0.1


class HwlocGpus(NamedTuple):
    """What an hwloc file or an NCCL dump says of GPUs, for their vendors to read."""

    names: tuple[OsDevice, ...] = ()  # in order of their numbers
    # MB/s between devices, by the name of the matrix
    bandwidths: Mapping[str, Mapping[tuple[PciAddress, PciAddress], int]] = {}
    # An NCCL dump has no bandwidths. It counts the links from a GPU to another, or to switches.
    link_counts: Mapping[tuple[PciAddress, PciAddress | None], int] | None = None


class Hardware(Protocol):
    """The parts of a machine. sysfs, hwloc's XML and NCCL's dumps each have a class like this."""

    @property
    def online(self) -> CpuSet: ...
    @property
    def offline(self) -> CpuSet: ...
    @property
    def isolated(self) -> CpuSet:
        """The CPUs that `isolcpus` keeps from the scheduler."""

    @property
    def efficiency(self) -> CpuSet:
        """The CPUs of efficiency cores."""

    @property
    def cpu_model(self) -> str | None: ...
    @property
    def cores(self) -> tuple[CpuSet, ...]: ...
    @property
    def packages(self) -> tuple[CpuSet, ...]: ...
    @property
    def dies(self) -> tuple[CpuSet, ...]: ...
    @property
    def clusters(self) -> tuple[CpuSet, ...]: ...
    @property
    def l2(self) -> tuple[CpuSet, ...]: ...
    @property
    def l3(self) -> tuple[CpuSet, ...]: ...
    @property
    def caches(self) -> tuple[Cache, ...]: ...
    @property
    def nodes(self) -> tuple[NumaNode, ...]: ...
    @property
    def pci_classes(self) -> Mapping[PciAddress, int]:
        """Every PCI device, with its class and subclass."""

    @property
    def kernel_names(self) -> tuple[KernelName, ...]: ...
    @property
    def nics(self) -> tuple[Nic, ...]: ...
    @property
    def cgroup(self) -> Cgroup: ...

    def pci_device(self, address: PciAddress) -> PciDevice: ...
    def link(self, address: PciAddress) -> Link: ...
    def model(self, address: PciAddress) -> str | None: ...

    def ids(self, address: PciAddress) -> tuple[int | None, int | None]:
        """Return a device's vendor id and device id, without reading the rest of `pci_device`."""

    def driver(self, address: PciAddress) -> str | None:
        """Return the kernel driver's name: "" if there is none, None if it was not recorded."""

    def physical_function(self, address: PciAddress) -> PciAddress | None:
        """Return the physical function that a virtual function is part of, if that is shown."""

    def interrupt_cpus(self, address: PciAddress) -> Mapping[int, CpuSet]:
        """Return the CPUs that serve each of a device's interrupts."""
