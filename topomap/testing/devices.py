"""The PCI tree and the manifest of a built machine."""

import itertools
import math
import posixpath

from topomap.formats.manifest import MANIFEST, Manifest, encode_manifest
from topomap.model.address import PciAddress
from topomap.model.cpuset import CpuSet
from topomap.sysfs.pci import PCI
from topomap.sysfs.tree import MemoryTree
from topomap.testing.drivers import MAKES, DeviceOptions, PciIds
from topomap.testing.processors import link, put

_ROOT_PORT = PciIds(class_code=0x060400, vendor=0x8086, device=0x352A, driver="pcieport")
_SWITCH_PORT = PciIds(class_code=0x060400, vendor=0x1000, device=0xC030, driver="pcieport")
_NIC = PciIds(class_code=0x020700, vendor=0x15B3, device=0x1021, driver="mlx5_core")
_DULL = PciIds(class_code=0x088000, vendor=0x8086, device=0x324D, driver=None)
_FIRST_BUS = 0x10
_ROOT = ""  # As a parent's folder, this means that a device is at the top of a root complex.


def add_devices(
    tree: MemoryTree, nodes: list[CpuSet], gpu_nodes: list[int], options: DeviceOptions
) -> None:
    """Write the PCI devices, their drivers' files and the manifest.

    `nodes` has the CPUs of each NUMA node, and `gpu_nodes` the node of each GPU.
    """
    bus = _Bus(tree, nodes, options)
    for node, run in itertools.groupby(gpu_nodes):
        left = len(list(run))
        while left:
            count = 1 if options.domain_per_gpu else min(left, options.gpus_per_switch)
            bus.add_gpus(node, count)
            left -= count
    bus.add_dull_devices()
    tree.add_file("dev/null", b"")
    answers = MAKES[options.vendor].add_driver(tree, bus.gpus, options) if gpu_nodes else []
    tree.add_file(MANIFEST, encode_manifest(Manifest("built", answers=tuple(answers))))


class _Bus:
    """Writes PCI devices into a tree, and hands out their addresses and kernel names."""

    def __init__(self, tree: MemoryTree, nodes: list[CpuSet], options: DeviceOptions) -> None:
        self._tree = tree
        self._nodes = nodes
        self._options = options
        self._domain = 0
        self._next_bus = _FIRST_BUS
        self._nic_count = 0
        self.gpus: list[PciAddress] = []

    def _add(
        self, parent: str, ids: PciIds, node: int, *, bus: int, slot: int = 0, function: int = 0
    ) -> str:
        """Write a device inside its parent's folder, and return its own folder."""
        address = PciAddress.of(self._domain, bus, slot, function)
        if parent == _ROOT:
            parent = f"sys/devices/pci{self._domain:04x}:{bus:02x}"
        folder = f"{parent}/{address}"
        has_node = not self._options.hide_locality
        cpus = self._nodes[node] if has_node else CpuSet().union(*self._nodes)
        files = {
            "class": f"0x{ids.class_code:06x}",
            "vendor": f"0x{ids.vendor:04x}",
            "device": f"0x{ids.device:04x}",
            "numa_node": node if has_node else -1,
            "driver_override": "(null)",
            "local_cpus": cpus.to_mask(),
            "local_cpulist": cpus,
        }
        put(self._tree, folder, **files)
        link(self._tree, f"{PCI}/{address}", folder)
        if ids.driver:
            link(self._tree, f"{folder}/driver", f"sys/bus/pci/drivers/{ids.driver}")
            put(self._tree, folder, current_link_speed="32.0 GT/s PCIe", current_link_width=16)
            put(self._tree, folder, max_link_speed="32.0 GT/s PCIe", max_link_width=16)
        return folder

    def _add_kernel_name(self, folder: str, kind: str, name: str) -> None:
        link(self._tree, f"sys/class/{kind}/{name}", f"{folder}/{kind}/{name}")

    def _take_buses(self, count: int) -> int:
        """Reserve bus numbers in blocks of 16, in a new domain if need be, and return the first."""
        if self._next_bus + count > 256:
            self._domain += 1
            self._next_bus = _FIRST_BUS
        first = self._next_bus
        self._next_bus += math.ceil(count / 16) * 16
        return first

    def add_gpus(self, node: int, count: int) -> None:
        """Add a root complex with `count` GPUs and their NICs.

        The cards share a switch, unless each GPU has a domain of its own.
        """
        cards = [MAKES[self._options.vendor].ids] * count + [_NIC] * self._options.nics_per_switch
        if self._options.domain_per_gpu:
            ports = self._add_domain(node, len(cards))
        else:
            ports = self._add_switch(node, len(cards))
        for (port, bus), ids in zip(ports, cards, strict=True):
            folder = self._add(port, ids, node, bus=bus)
            if ids == _NIC:
                self._add_kernel_name(folder, "infiniband", f"mlx5_{self._nic_count}")
                self._add_kernel_name(folder, "net", f"ib{self._nic_count}")
                self._nic_count += 1
            else:
                self._add_kernel_name(folder, "drm", f"card{len(self.gpus)}")
                self.gpus.append(PciAddress(posixpath.basename(folder)))

    def _add_domain(self, node: int, port_count: int) -> list[tuple[str, int]]:
        """Start a domain with root ports, and return each port's folder and the bus below it."""
        self._domain = len(self.gpus)
        return [
            (self._add(_ROOT, _ROOT_PORT, node, bus=0, slot=1 + port), 2 + port)
            for port in range(port_count)
        ]

    def _add_switch(self, node: int, port_count: int) -> list[tuple[str, int]]:
        """Add a switch under a root port, and return each port's folder and the bus below it."""
        bus = self._take_buses(3 + port_count)
        root_port = self._add(_ROOT, _ROOT_PORT, node, bus=bus, slot=1)
        switch = self._add(root_port, _SWITCH_PORT, node, bus=bus + 1)
        return [
            (self._add(switch, _SWITCH_PORT, node, bus=bus + 2, slot=port), bus + 3 + port)
            for port in range(port_count)
        ]

    def add_dull_devices(self) -> None:
        """Deal `other_devices` out to the nodes. A bus holds 32 slots of 8 functions."""
        node_count = len(self._nodes)
        for node in range(node_count):
            count = len(range(node, self._options.other_devices, node_count))
            for number in range(count):
                if number % 256 == 0:
                    bus = self._take_buses(1)
                slot, function = divmod(number % 256, 8)
                self._add(_ROOT, _DULL, node, bus=bus, slot=slot, function=function)
