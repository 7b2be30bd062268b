"""The machine. Live and recorded ones both come this way."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import topomap
from topomap.discovery.bus import Bus
from topomap.discovery.drivers import Drivers
from topomap.discovery.hints import Hints
from topomap.discovery.inventory import Catalog, Inventory
from topomap.discovery.selectors.expressions import evaluate
from topomap.discovery.selectors.forms import select, targets
from topomap.discovery.source import Source
from topomap.discovery.warnings import warnings_so_far
from topomap.model.address import PciAddress
from topomap.model.arguments import Selector, as_text
from topomap.model.cpuset import CpuSet
from topomap.model.device import Device
from topomap.model.errors import Notice, SelectorError, listing, printable, quoted
from topomap.model.lazy import cached_property
from topomap.model.parts import Cache, Link, NumaNode, PciDevice, positions

if TYPE_CHECKING:
    import networkx

    from topomap.discovery.interconnect import Paths
    from topomap.sysfs.health import Health


class Machine:
    """A live or recorded machine, from `topomap.load()`. Each part is read once, on first use."""

    def __init__(self, source: Source) -> None:
        self.source, self.drivers, self.env = source, Drivers(source), source.env
        self.hardware, self.hints = source.hardware, Hints(source, partial(_plain_selector, source))
        self.bus = Bus(source, self.hints, partial(_vendor_id, self))

    @property
    def is_live(self) -> bool:
        return self.source.live

    @property
    def cpus(self) -> CpuSet:
        """The online CPUs."""
        return self.hardware.online

    @property
    def allowed_cpus(self) -> CpuSet:
        """The online CPUs that plans may use."""
        limit = self.source.cpus
        return self.cpus if limit is None else self.cpus & limit

    @property
    def allowed_nodes(self) -> tuple[int, ...]:
        """The NUMA nodes whose memory plans may use."""
        limit = self.source.nodes
        return tuple(node.id for node in self.numa_nodes if limit is None or node.id in limit)

    @property
    def offline_cpus(self) -> CpuSet:
        return self.hardware.offline

    @property
    def isolated_cpus(self) -> CpuSet:
        return self.hardware.isolated

    @property
    def efficiency_cpus(self) -> CpuSet:
        """The CPUs of a hybrid processor's E cores. The others belong to P cores."""
        return self.hardware.efficiency

    @property
    def cpu_quota(self) -> float | None:
        """How many CPUs' worth of time the cgroup allows, if it sets a limit."""
        return self.hardware.cgroup.quota

    @cached_property
    def cpu_model(self) -> str | None:
        """The processor's name, or None where the kernel gives none, as on most Arm machines."""
        return printable(" ".join((self.hardware.cpu_model or "").split())) or None

    @property
    def packages(self) -> tuple[CpuSet, ...]:
        return self.hardware.packages

    @property
    def cores(self) -> tuple[CpuSet, ...]:
        return self.hardware.cores

    @property
    def caches(self) -> tuple[Cache, ...]:
        return self.hardware.caches

    @property
    def numa_nodes(self) -> tuple[NumaNode, ...]:
        return self.hardware.nodes

    @cached_property
    def pci(self) -> tuple[PciDevice, ...]:
        """Every PCI function, bridges included, in address order."""
        return tuple(map(self.bus.device, sorted(self.hardware.pci_classes)))

    @property
    def gpus(self) -> tuple[Device, ...]:
        """The whole GPUs, visible or not: `gpus[n]` is `gpu:n`."""
        return tuple(d for d in self.catalog.devices if d.name.startswith("gpu:") and not d.parent)

    @property
    def devices(self) -> tuple[Device, ...]:
        """GPUs, each before its partitions; accelerators; then other OpenCL devices."""
        return self.inventory.full.devices

    def device(self, selector: Selector) -> Device:
        """What a selector names: `gpu:0`, `cuda:1`, `opencl0d0`, `41:00.0`, `eth0`, `numa:1`."""
        if len(found := targets(self, selector)) > 1:
            names = listing([device.name for device in found], 3)
            raise SelectorError(f"{quoted(as_text(selector))} names {names}, where one is wanted")
        return found[0]

    def select(self, selectors: Selector) -> tuple[Device, ...]:
        """Each thing in a range or a list: `gpu:4-7`, `numa:all`, `l3:all.core:0`, `eth0,ib0`."""
        return tuple(select(self, selectors))

    def cpus_near(self, *selectors: Selector, smt: bool = True) -> CpuSet:
        """The CPUs near the selectors, allowed or not. `~core:0` removes and `xnuma:1` intersects.

        `smt=False` keeps the first of each core.
        """
        cpus = evaluate(self, selectors)[0]
        return cpus if smt else CpuSet(own.first for core in self.cores if (own := core & cpus))

    def devices_near(self, *selectors: Selector) -> tuple[Device, ...]:
        """The devices that are known to be near any of those CPUs."""
        cpus = self.cpus_near(*selectors)
        return tuple(d for d in self.devices if d.locality != "unknown" and d.cpus & cpus)

    def link(self, selector: Selector) -> Link:
        """A device's PCIe link, read now: for a card, its slot's. A suspended one stays asleep."""
        address = selector if isinstance(selector, PciAddress) else self.device(selector).pci
        if address is None:
            raise SelectorError(f"'{as_text(selector)}' is not a PCI device, so it has no link")
        return self.bus.link(address)

    @cached_property
    def graph(self) -> networkx.Graph[str]:
        """The topology. Node ids are selectors; nodes and edges carry `kind`."""
        from topomap.discovery.graph import build_graph  # it imports networkx

        return build_graph(self)

    @cached_property
    def tree(self) -> networkx.DiGraph[str]:
        """What holds what, from `machine` down. Node ids are selectors; nodes carry `kind`."""
        from topomap.discovery.containment import build_tree

        return build_tree(self)

    @cached_property
    def interconnect(self) -> networkx.Graph[str]:
        """Each GPU's paths to the others and to NICs: `kind`, `links`, `bandwidth` and `pcie`."""
        from topomap.discovery.interconnect import build_interconnect

        return build_interconnect(self)

    @property
    def warnings(self) -> tuple[Notice, ...]:
        """What is wrong or uncertain. This reads the CPUs, nodes and PCI tree, to check them."""
        _ = self.cores, self.numa_nodes, self.pci, self.gpus
        return tuple(warnings_so_far(self))

    def _repr_svg_(self) -> str:
        """For notebooks."""
        return str(topomap.svg(self))

    def __repr__(self) -> str:
        return f"<Machine, {'live' if self.is_live else 'recorded'}, CPUs {self.cpus}>"

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        pickling = importlib.import_module("topomap.discovery.pickling")  # It builds on this class.
        return pickling.unpack, (pickling.pack(self),)

    # From here on come the parts that topomap's own modules work with. They are not public.

    @cached_property
    def inventory(self) -> Inventory:
        return Inventory(self.source, self.drivers, self.bus.device)

    @property
    def catalog(self) -> Catalog:
        """The devices that can be listed without loading an OpenCL driver."""
        return self.inventory.quick

    @cached_property
    def core_numbers(self) -> dict[int, int]:
        """For each CPU, its core's position in `cores`."""
        return positions(self.cores)

    @cached_property
    def paths(self) -> Paths:
        from topomap.discovery.interconnect import Paths

        return Paths(self)

    @cached_property
    def health(self) -> Health:
        from topomap.sysfs.health import Health

        return Health(self.source.files.about("health"))


def _plain_selector(source: Source) -> Callable[[str], Device]:
    """A file's names are looked up on the machine as it is without any file or driver."""
    plain = source._replace(env={"NCCL_TOPO_FILE": ""}, overrides={}, locality=None, live=False)
    return Machine(plain).device


def _vendor_id(machine: Machine, address: PciAddress) -> int | None:
    vendor = machine.inventory.owners.get(address)
    return vendor.pci_id if vendor else None
