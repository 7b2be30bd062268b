"""The machine."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING

from topomap.model.address import PciAddress
from topomap.model.cpuset import CpuSet
from topomap.model.device import Device
from topomap.model.errors import Notice, SelectorError
from topomap.model.parts import Cache, Link, NumaNode, PciDevice
from topomap.model.reader import Reader
from topomap.model.selectors import select

if TYPE_CHECKING:
    import networkx


class Machine:
    """A live or recorded machine, from `topomap.load()`. Each part is read once, on first use."""

    def __init__(self, reader: Reader) -> None:
        self.reader = reader

    @property
    def is_live(self) -> bool:
        return self.reader.context.live

    @property
    def cpus(self) -> CpuSet:
        """The online CPUs."""
        return self.reader.hardware.online

    @property
    def allowed_cpus(self) -> CpuSet:
        """The online CPUs that plans may use."""
        limit = self.reader.context.cpus
        return self.cpus if limit is None else self.cpus & limit

    @property
    def allowed_nodes(self) -> tuple[int, ...]:
        """The NUMA nodes whose memory plans may use."""
        limit = self.reader.context.nodes
        return tuple(node.id for node in self.numa_nodes if limit is None or node.id in limit)

    @property
    def offline_cpus(self) -> CpuSet:
        return self.reader.hardware.offline

    @property
    def isolated_cpus(self) -> CpuSet:
        return self.reader.hardware.isolated

    @property
    def efficiency_cpus(self) -> CpuSet:
        """The CPUs of a hybrid processor's E cores. The others belong to P cores."""
        return self.reader.hardware.efficiency

    @property
    def cpu_quota(self) -> float | None:
        """How many CPUs' worth of time the cgroup allows, if it sets a limit."""
        return self.reader.hardware.cgroup.quota

    @property
    def packages(self) -> tuple[CpuSet, ...]:
        return self.reader.hardware.packages

    @property
    def cores(self) -> tuple[CpuSet, ...]:
        return self.reader.hardware.cores

    @property
    def caches(self) -> tuple[Cache, ...]:
        return self.reader.hardware.caches

    @property
    def numa_nodes(self) -> tuple[NumaNode, ...]:
        return self.reader.hardware.nodes

    @cached_property
    def pci(self) -> tuple[PciDevice, ...]:
        """Every PCI function, bridges included, in address order."""
        return tuple(map(self.reader.pci_device, sorted(self.reader.hardware.pci_classes)))

    @property
    def gpus(self) -> tuple[Device, ...]:
        """The whole GPUs, visible or not: `gpus[n]` is `gpu:n`."""
        devices = self.reader.quick_catalog.devices
        return tuple(d for d in devices if d.name.startswith("gpu:") and not d.parent)

    @property
    def devices(self) -> tuple[Device, ...]:
        """GPUs, each before its partitions; accelerators; then other OpenCL devices."""
        return self.reader.catalog.devices

    def device(self, selector: str) -> Device:
        """What a selector names: `gpu:0`, `cuda:1`, `opencl0d0`, `41:00.0`, `eth0`, `numa:1`."""
        return select(self.reader, selector)

    def link(self, selector: str | PciAddress) -> Link:
        """A device's PCIe link, read now. A suspended device is left asleep."""
        address = selector if isinstance(selector, PciAddress) else self.device(selector).pci
        if address is None:
            raise SelectorError(f"'{selector}' is not a PCI device, so it has no link")
        return self.reader.hardware.link(address)

    @cached_property
    def graph(self) -> networkx.Graph[str]:
        """The topology. Node ids are selectors; nodes and edges carry `kind`."""
        from topomap.model.graph import build_graph

        return build_graph(self)

    @property
    def warnings(self) -> tuple[Notice, ...]:
        """What is wrong or uncertain. This reads the CPUs, nodes and PCI tree, to check them."""
        _ = self.cores, self.numa_nodes, self.pci, self.gpus
        return tuple(self.reader.notices)

    def __repr__(self) -> str:
        return f"<Machine, {'live' if self.is_live else 'recorded'}, CPUs {self.cpus}>"
