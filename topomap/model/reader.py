"""What a `Machine` is read from. The model knows its sources only as these protocols."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, Protocol

from topomap.model.address import PciAddress
from topomap.model.cpuset import CpuSet
from topomap.model.device import Catalog
from topomap.model.errors import Notices
from topomap.model.opencl import ClPlatform
from topomap.model.parts import Cache, KernelName, Link, NumaNode, PciDevice, PeerLink

VISIBILITY_VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    "CUDA_DEVICE_ORDER",
    "ROCR_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "GPU_DEVICE_ORDINAL",
    "ZE_AFFINITY_MASK",
)


def visibility(env: Mapping[str, str]) -> dict[str, str]:
    """The variables of `env` that choose and order GPUs."""
    return {name: env[name] for name in VISIBILITY_VARIABLES if name in env}


class Slot(NamedTuple):
    """A whole GPU, or one partition of it."""

    address: PciAddress
    partition: int | None = None


class Match(NamedTuple):
    """Where an OpenCL device is, and which query said so; or the places that it may be."""

    slot: Slot | None = None
    resolved_by: str | None = None
    candidates: tuple[PciAddress, ...] = ()


class Unit(NamedTuple):
    """Something that a GPU driver offers as a device."""

    slot: Slot
    uuid: str | None = None
    model: str | None = None
    node: str | None = None  # its device file, under /dev
    instance: str | None = None  # MIG's "GPU instance/compute instance", or KFD's gpu_id


class Driver(NamedTuple):
    """What one vendor's driver lists."""

    units: tuple[Unit, ...] = ()
    ordered: bool = False  # whether `units` is in the runtime's order
    doubt: str | None = None  # why the list may be incomplete


class Cgroup(NamedTuple):
    cpus: CpuSet | None = None
    nodes: frozenset[int] | None = None
    quota: float | None = None  # CPUs' worth of time


class HostSetup(NamedTuple):
    """How the machine's software is set up, where that bears on placement."""

    opencl_installed: tuple[str, ...] = ()  # vendors' OpenCL libraries, by file name
    opencl_registered: tuple[str, ...] = ()  # those in the loader's folder of .icd files
    opencl_named: tuple[str, ...] = ()  # those that only its variables name
    memory_policy_error: str | None = None


class Answer(NamedTuple):
    """What a driver said, as JSON."""

    question: str  # opencl | cuda | nvml | nvml-processes
    env: Mapping[str, str]  # the visibility variables that it was asked under
    data: Any = None
    error: str | None = None


class Hardware(Protocol):
    """A machine as sysfs or an hwloc file describes it."""

    @property
    def online(self) -> CpuSet: ...
    @property
    def offline(self) -> CpuSet: ...
    @property
    def isolated(self) -> CpuSet: ...
    @property
    def efficiency(self) -> CpuSet: ...
    @property
    def cores(self) -> tuple[CpuSet, ...]: ...
    @property
    def packages(self) -> tuple[CpuSet, ...]: ...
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
    def nvidia(self) -> Driver: ...
    @property
    def amd(self) -> Driver: ...
    @property
    def peer_links(self) -> tuple[PeerLink, ...]: ...
    @property
    def cgroup(self) -> Cgroup: ...

    def pci_device(self, address: PciAddress) -> PciDevice: ...
    def link(self, address: PciAddress) -> Link: ...
    def model(self, address: PciAddress) -> str | None: ...

    def driver(self, address: PciAddress) -> str | None:
        """The kernel driver's name: "" for none, None where that was not recorded."""

    def interrupt_cpus(self, address: PciAddress) -> Mapping[int, CpuSet]:
        """The CPUs that serve each of a device's interrupts."""

    def withheld(self, gpus: Collection[PciDevice]) -> frozenset[Slot]:
        """Those of `gpus`, and of their partitions, that there is evidence we may not use."""


class Context(NamedTuple):
    """The process that looks at the machine."""

    env: Mapping[str, str]
    cpus: CpuSet | None = None  # None: no limit is known
    nodes: frozenset[int] | None = None
    live: bool = False


class Reader(Protocol):
    """Hardware, drivers and overrides, put together."""

    @property
    def hardware(self) -> Hardware: ...
    @property
    def context(self) -> Context: ...
    @property
    def notices(self) -> Notices: ...
    @property
    def platforms(self) -> tuple[ClPlatform, ...]: ...
    @property
    def peer_links(self) -> tuple[PeerLink, ...]: ...
    @property
    def host_setup(self) -> HostSetup: ...

    @property
    def opencl_env(self) -> Mapping[str, str]:
        """The visibility variables that `platforms` was listed under."""

    @property
    def quick_catalog(self) -> Catalog:
        """The devices that can be listed without loading an OpenCL driver."""

    @property
    def catalog(self) -> Catalog: ...

    def pci_device(self, address: PciAddress) -> PciDevice:
        """A PCI device, with any override applied."""

    def ask(self, question: str, env: Mapping[str, str]) -> Answer | None:
        """A driver's answer, or None if the question cannot be put."""

    def with_opencl(self, answer: object) -> "Reader":
        """The same machine, with an OpenCL answer that the caller already has."""
