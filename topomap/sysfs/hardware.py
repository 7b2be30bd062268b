"""A machine read from a tree of sys/ and proc/: each part once, and only when asked for."""

import errno
import re
from collections.abc import Callable, Collection, Mapping
from functools import cache

from topomap.model.address import PciAddress
from topomap.model.cpuset import CpuSet
from topomap.model.hardware import Cgroup
from topomap.model.lazy import cached_property
from topomap.model.network import Nic
from topomap.model.parts import Cache, KernelName, Link, NumaNode, PciDevice, l2_groups
from topomap.sysfs import cgroup, cpus, names, network, numa, pci
from topomap.sysfs.files import Files


class SysfsHardware:
    """The `Hardware` of a live machine, a folder or a recording."""

    def __init__(
        self,
        files: Files,
        gpu_nodes: Callable[[Files], Collection[int]],
        running_on: CpuSet | None = None,
    ) -> None:
        """`gpu_nodes` finds the nodes that are GPU memory. `running_on` is a live affinity."""
        self._files = files
        self._cpu_files = files.about("cpus")
        self._gpu_nodes = gpu_nodes
        self.online = cpus.read_online(self._cpu_files, running_on or CpuSet())
        self._pci: dict[PciAddress, PciDevice] = {}

    @cached_property
    def offline(self) -> CpuSet:
        return cpus.read_present(self._files) - self.online

    @cached_property
    def isolated(self) -> CpuSet:
        return cpus.read_isolated(self._cpu_files) & self.online

    @cached_property
    def efficiency(self) -> CpuSet:
        return cpus.read_efficiency(self._files, self.online, self.cores)

    @cached_property
    def cpu_model(self) -> str | None:
        name = re.compile(r"^model name\s*:(.*)", re.MULTILINE)
        match = self._files.get("proc/cpuinfo", name.search, (errno.EFBIG, errno.EACCES))
        return match[1] if match else None

    @cached_property
    def cores(self) -> tuple[CpuSet, ...]:
        return cpus.read_cores(self._cpu_files, self.online)

    @cached_property
    def packages(self) -> tuple[CpuSet, ...]:
        return cpus.read_packages(self._cpu_files, self.online)

    @cached_property
    def dies(self) -> tuple[CpuSet, ...]:
        """The CPUs of each die. As in hwloc, there are no dies unless some package has several."""
        dies = cpus.read_level(self._files, self.online, "die")
        return () if set(dies) <= set(self.packages) else dies

    @cached_property
    def clusters(self) -> tuple[CpuSet, ...]:
        """The CPUs of each cluster that is not just a core, a die or a package."""
        others = {*self.cores, *self.dies, *self.packages}
        clusters = cpus.read_level(self._files, self.online, "cluster")
        return tuple(cluster for cluster in clusters if cluster not in others)

    @cached_property
    def l2(self) -> tuple[CpuSet, ...]:
        return l2_groups(self.caches)

    @cached_property
    def l3(self) -> tuple[CpuSet, ...]:
        return cpus.read_l3(self._cpu_files, self.online)

    @cached_property
    def caches(self) -> tuple[Cache, ...]:
        return cpus.read_caches(self._files, self.online)

    @cached_property
    def nodes(self) -> tuple[NumaNode, ...]:
        gpu_nodes = cache(lambda: self._gpu_nodes(self._cpu_files))
        nodes = numa.read_nodes(self._cpu_files, self.online, gpu_nodes)
        if len(nodes) > 1:
            numa.check_nesting(self._cpu_files, nodes, self.packages)
        return nodes

    @cached_property
    def _offline_nodes(self) -> list[int]:
        """The nodes whose CPUs are all offline, or hidden by LXCFS, as far as that can be told."""
        hosts = {node.id for node in self.nodes if node.cpus}
        bare = [
            node.id for node in self.nodes if not node.cpus and hosts.isdisjoint(node.initiators)
        ]
        return bare if bare and self.offline else []

    @cached_property
    def pci_classes(self) -> dict[PciAddress, int]:
        return pci.read_classes(self._files.about("gpus"))

    @cached_property
    def kernel_names(self) -> tuple[KernelName, ...]:
        return names.read_names(self._files)

    @cached_property
    def nics(self) -> tuple[Nic, ...]:
        return network.read_nics(self._files.about("network"), self.pci_device)

    @cached_property
    def cgroup(self) -> Cgroup:
        return cgroup.read_cgroup(self._cpu_files)

    def pci_device(self, address: PciAddress, _depth: int = 0) -> PciDevice:
        if address in self._pci:
            return self._pci[address]
        files = self._files.about(str(address))
        parent, root = pci.read_position(files, address, self.pci_classes)

        def above() -> PciDevice | None:
            # Links in a damaged copy can make devices each other's parents.
            return self.pci_device(parent, _depth + 1) if parent and _depth < 64 else None

        vendor_id, device_id = pci.read_ids(files, address)
        place = pci.read_nearby(files, address, self.online, self.nodes, above, self._offline_nodes)
        self._pci[address] = PciDevice(
            address=address,
            parent=parent,
            root=root,
            class_id=self.pci_classes.get(address, 0),
            vendor_id=vendor_id,
            device_id=device_id,
            cpus=place.cpus,
            numa_nodes=place.numa_nodes,
            locality=place.locality,
        )
        return self._pci[address]

    def ids(self, address: PciAddress) -> tuple[int | None, int | None]:
        return pci.read_ids(self._files.about(str(address)), address)

    def link(self, address: PciAddress) -> Link:
        return pci.read_link(self._files, address)

    def model(self, address: PciAddress) -> str | None:
        return None  # sysfs has ids, not names

    def driver(self, address: PciAddress) -> str | None:
        return pci.read_driver(self._files, address)

    def physical_function(self, address: PciAddress) -> PciAddress | None:
        return pci.read_physical_function(self._files, address)

    def interrupt_cpus(self, address: PciAddress) -> Mapping[int, CpuSet]:
        return pci.read_interrupt_cpus(self._files, address)
