"""A machine read from a tree of sys/ and proc/: each part once, and only when asked for."""

from collections.abc import Collection, Mapping
from functools import cache, cached_property

from topomap.model.address import PciAddress
from topomap.model.cpuset import CpuSet
from topomap.model.parts import NVIDIA, Cache, KernelName, Link, NumaNode, PciDevice, PeerLink
from topomap.model.reader import Cgroup, Driver, Slot
from topomap.sysfs import access, cgroup, cpus, names, numa, nvidia, pci
from topomap.sysfs.files import Files
from topomap.sysfs.kfd import Kfd


class SysfsHardware:
    def __init__(
        self,
        files: Files,
        running_on: CpuSet | None = None,
        withheld: frozenset[Slot] | None = None,
    ) -> None:
        """`running_on` is a live process's affinity; `withheld` is what a recording noted."""
        self.files = files
        self.online = cpus.read_online(files, running_on or CpuSet())
        self._withheld = withheld
        self._pci: dict[PciAddress, PciDevice] = {}
        self._reading: set[PciAddress] = set()

    @cached_property
    def offline(self) -> CpuSet:
        return cpus.read_present(self.files) - self.online

    @cached_property
    def isolated(self) -> CpuSet:
        return cpus.read_isolated(self.files) & self.online

    @cached_property
    def efficiency(self) -> CpuSet:
        return cpus.read_efficiency(self.files, self.online, self.cores)

    @cached_property
    def cores(self) -> tuple[CpuSet, ...]:
        return cpus.read_cores(self.files, self.online)

    @cached_property
    def packages(self) -> tuple[CpuSet, ...]:
        return cpus.read_packages(self.files, self.online)

    @cached_property
    def l3(self) -> tuple[CpuSet, ...]:
        return cpus.read_l3(self.files, self.online)

    @cached_property
    def caches(self) -> tuple[Cache, ...]:
        return cpus.read_caches(self.files, self.online)

    @cached_property
    def nodes(self) -> tuple[NumaNode, ...]:
        gpu_nodes = cache(lambda: nvidia.read_memory_nodes(self.files))
        nodes = numa.read_nodes(self.files, self.online, gpu_nodes)
        if len(nodes) > 1:
            numa.check_nesting(self.files, nodes, self.packages)
        return nodes

    @cached_property
    def pci_classes(self) -> Mapping[PciAddress, int]:
        return pci.read_classes(self.files)

    @cached_property
    def kernel_names(self) -> tuple[KernelName, ...]:
        return names.read_names(self.files)

    @cached_property
    def _nvidia_information(self) -> dict[PciAddress, dict[str, str]]:
        return nvidia.read_information(self.files)

    @cached_property
    def nvidia(self) -> Driver:
        driver = nvidia.read_driver(self.files, self._nvidia_information)
        gpus = [unit for unit in driver.units if unit.slot.partition is None]
        if not (gpus and all(unit.node for unit in gpus)):
            # Without their minors, there is no telling which GPUs a few device files stand for.
            displays = (a for a, code in self.pci_classes.items() if code >> 8 == 0x03)
            fitted = (a for a in displays if self.pci_device(a).vendor_id == NVIDIA)
            if 0 < len(self.files.numbered("dev", "nvidia")) < len(list(fitted)):
                return driver._replace(
                    doubt="only some GPUs have device files, and procfs lacks which"
                )
        return driver

    @cached_property
    def _kfd(self) -> Kfd:
        return Kfd(self.files, self.pci_classes)

    @cached_property
    def amd(self) -> Driver:
        return self._kfd.driver

    @cached_property
    def peer_links(self) -> tuple[PeerLink, ...]:
        return self._kfd.peer_links

    @cached_property
    def cgroup(self) -> Cgroup:
        return cgroup.read_cgroup(self.files)

    def pci_device(self, address: PciAddress) -> PciDevice:
        if address not in self._pci:
            self._reading.add(address)
            self._pci[address] = self._read_pci_device(address)
            self._reading.discard(address)
        return self._pci[address]

    def _read_pci_device(self, address: PciAddress) -> PciDevice:
        parent, root = pci.read_position(self.files, address, self.pci_classes)

        def above() -> PciDevice | None:
            # Links in a damaged copy can make devices each other's parents.
            looping = parent in self._reading or len(self._reading) > 64
            return self.pci_device(parent) if parent and not looping else None

        vendor, device = pci.read_ids(self.files, address)
        if address in self._nvidia_information:
            vendor = NVIDIA
        place = pci.read_nearby(self.files, address, self.online, self.nodes, above)
        code = self.pci_classes.get(address, 0)
        return PciDevice(address, parent, root, code, vendor, device, *place)

    def link(self, address: PciAddress) -> Link:
        return pci.read_link(self.files, address)

    def model(self, address: PciAddress) -> str | None:
        return None  # sysfs has ids, not names

    def driver(self, address: PciAddress) -> str | None:
        return pci.read_driver(self.files, address)

    def interrupt_cpus(self, address: PciAddress) -> Mapping[int, CpuSet]:
        return pci.read_interrupt_cpus(self.files, address)

    def withheld(self, gpus: Collection[PciDevice]) -> frozenset[Slot]:
        if self._withheld is not None:
            return self._withheld
        information = self._nvidia_information.items()
        excluded = [address for address, info in information if info.get("GPU Excluded") == "Yes"]
        return access.read_withheld(self.files, self, gpus, excluded)
