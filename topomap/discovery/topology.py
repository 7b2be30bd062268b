"""The parts of a machine that are read from its source: CPUs, memory, the PCI bus and devices.

Selectors, graphs, warnings and recordings are worked out from a `Topology`. The public `Machine`
is a `Topology` that offers those as methods. So they need not import `Machine`, which imports them.
"""

from topomap.discovery.bus import Bus
from topomap.discovery.drivers import Drivers
from topomap.discovery.hints import Hints, MakeFinder
from topomap.discovery.inventory import Catalog, Inventory
from topomap.discovery.source import Source
from topomap.model.address import PciAddress
from topomap.model.cpuset import CpuSet
from topomap.model.device import Device
from topomap.model.errors import printable
from topomap.model.lazy import cached_property
from topomap.model.parts import Cache, NumaNode, PciDevice, positions
from topomap.sysfs.health import Health


class Topology:
    """The parts of a live or recorded machine. Each part is read once, on first use."""

    def __init__(self, source: Source, make_finder: MakeFinder) -> None:
        """`make_finder` returns the function that looks up the names in an override file."""
        self.source = source
        self.env = source.env
        self.hardware = source.hardware
        self.drivers = Drivers(source)
        self.hints = Hints(source, make_finder)
        self.bus = Bus(source, self.hints, self._vendor_id_from_driver)

    @property
    def is_live(self) -> bool:
        """Whether this is the machine that the process runs on, and not one from a file."""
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
        """The CPUs that are switched off."""
        return self.hardware.offline

    @property
    def isolated_cpus(self) -> CpuSet:
        """The CPUs that `isolcpus` keeps from the kernel's scheduler."""
        return self.hardware.isolated

    @property
    def efficiency_cpus(self) -> CpuSet:
        """The CPUs of a hybrid processor's E cores. The others belong to P cores."""
        return self.hardware.efficiency

    @property
    def cpu_quota(self) -> float | None:
        """How many CPUs' worth of time the cgroup allows, or None if it sets no limit."""
        return self.hardware.cgroup.quota

    @cached_property
    def cpu_model(self) -> str | None:
        """The processor's name, or None where the kernel gives none, as on most Arm machines."""
        words = (self.hardware.cpu_model or "").split()
        return printable(" ".join(words)) or None

    @property
    def packages(self) -> tuple[CpuSet, ...]:
        """The CPUs of each package, or socket: `packages[n]` is `package:n`."""
        return self.hardware.packages

    @property
    def cores(self) -> tuple[CpuSet, ...]:
        """The CPUs of each physical core: `cores[n]` is `core:n`."""
        return self.hardware.cores

    @property
    def caches(self) -> tuple[Cache, ...]:
        """The processors' caches of every level."""
        return self.hardware.caches

    @property
    def numa_nodes(self) -> tuple[NumaNode, ...]:
        """The NUMA nodes, including those that have no CPUs or no memory."""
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
        """The GPUs, each before its partitions, then accelerators, then other OpenCL devices."""
        return self.inventory.full.devices

    # From here on come the parts that topomap's own modules work with. They are not public.

    @cached_property
    def inventory(self) -> Inventory:
        """The vendors, and the lists of devices that are made from what they report."""
        return Inventory(self.source, self.drivers, self.bus.device)

    @property
    def has_read_inventory(self) -> bool:
        """Whether `inventory` has been read. Asking does not read it."""
        return "inventory" in vars(self)

    @property
    def catalog(self) -> Catalog:
        """The devices that can be listed without loading an OpenCL driver."""
        return self.inventory.quick

    @cached_property
    def core_numbers(self) -> dict[int, int]:
        """For each CPU, its core's position in `cores`."""
        return positions(self.cores)

    @cached_property
    def health(self) -> Health:
        """The reader of the kernel's files that bear on the machine's health."""
        return Health(self.source.files.about("health"))

    def _vendor_id_from_driver(self, address: PciAddress) -> int | None:
        """Return the PCI id of the vendor whose driver lists the GPU at an address."""
        vendor = self.inventory.owners.get(address)
        return vendor.pci_id if vendor else None
