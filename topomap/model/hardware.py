"""What sysfs and XML files both say of a machine, before anything is known of its GPUs."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple, Protocol

from topomap.model.address import PciAddress
from topomap.model.cpuset import CpuSet
from topomap.model.parts import Cache, KernelName, Link, NumaNode, PciDevice

if TYPE_CHECKING:
    from topomap.model.network import Nic

# hwloc's types for a management library's name of a GPU, and for a runtime's.
HWLOC_GPU, HWLOC_COPROCESSOR = 1, 5


class Cgroup(NamedTuple):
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
    # From a dump of NCCL's, in place of those: the links from a GPU to another, or to switches.
    link_counts: Mapping[tuple[PciAddress, PciAddress | None], int] | None = None


class Hardware(Protocol):
    @property
    def online(self) -> CpuSet: ...
    @property
    def offline(self) -> CpuSet: ...
    @property
    def isolated(self) -> CpuSet: ...
    @property
    def efficiency(self) -> CpuSet: ...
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
    def pci_classes(self) -> Mapping[PciAddress, int]: ...
    @property
    def kernel_names(self) -> tuple[KernelName, ...]: ...
    @property
    def nics(self) -> "tuple[Nic, ...]": ...
    @property
    def cgroup(self) -> Cgroup: ...

    def pci_device(self, address: PciAddress) -> PciDevice: ...
    def link(self, address: PciAddress) -> Link: ...
    def model(self, address: PciAddress) -> str | None: ...

    def ids(self, address: PciAddress) -> tuple[int | None, int | None]:
        """The vendor's and the device's, without reading the rest of `pci_device`."""

    def driver(self, address: PciAddress) -> str | None:
        """The kernel driver's name: "" for none, None where that was not recorded."""

    def physical_function(self, address: PciAddress) -> PciAddress | None:
        """For a virtual function, the one that it is part of, where that is shown."""

    def interrupt_cpus(self, address: PciAddress) -> Mapping[int, CpuSet]:
        """The CPUs that serve each of a device's interrupts."""
