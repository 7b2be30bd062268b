"""/sys/class/kfd: AMD's GPUs and partitions in ROCm's order, and their xGMI links."""

import errno
from collections import Counter
from collections.abc import Mapping

from topomap.model.address import PciAddress
from topomap.model.drivers import Driver, Slot, Unit
from topomap.model.lazy import cached_property
from topomap.model.parts import PeerLink
from topomap.sysfs.files import Files, natural

NODES = "sys/class/kfd/kfd/topology/nodes"
_XGMI = 11  # a type of link
_GPU_CLASSES = (0x03, 0x12)  # the PCI classes of displays and accelerators
_VRAM = (1, 2)  # kinds of heap: the frame buffer that CPUs can reach, and that which they cannot


class Kfd:
    """The GPUs that ROCm's kernel driver lists. A KFD node is a CPU, a GPU or a partition."""

    def __init__(self, files: Files, classes: Mapping[PciAddress, int]) -> None:
        self._files = files
        # The GPUs' PCI functions, by domain (or None for any domain), bus and device.
        self._in_slot: dict[tuple[int | None, int, int], list[PciAddress]] = {}
        for address, class_id in classes.items():
            if class_id >> 8 not in _GPU_CLASSES:
                continue
            for domain in (address.domain, None):
                self._in_slot.setdefault((domain, address.bus, address.device), []).append(address)
        # The address and the properties of each node that is a GPU or a partition.
        self._gpus: dict[int, tuple[PciAddress, dict[str, int]]] = {}
        self._doubt: str | None = None
        self.present = False  # whether KFD lists any node
        self.refuses = False  # whether a device cgroup closes some node to this process
        for node in files.numbered(NODES):
            self.present = True
            self._read_node(node)

    def _read_node(self, node: int) -> None:
        """Add a node to `_gpus` if it is a GPU, or note why it cannot be read."""
        path = f"{NODES}/{node}/properties"
        try:
            self._files.tree.read(path)
        except OSError as error:
            if error.errno == errno.EPERM:  # the device cgroup refuses it, so ROCm skips it too
                self.refuses = True
                return
        properties = self._files.get(path, _node_properties)
        if properties is None:
            self._doubt = f"KFD node {node} cannot be read"
        elif properties["simd_count"]:
            self._gpus[node] = self._address(properties), properties

    def _address(self, properties: dict[str, int]) -> PciAddress:
        """Return the address of the PCI function that a node belongs to."""
        location = properties["location_id"]
        bus = (location >> 8) & 0xFF
        device = (location >> 3) & 0x1F
        function = location & 7
        domain = properties.get("domain")  # older kernels leave it out
        addresses = self._in_slot.get((domain, bus, device), ())
        same_slot = {address.function: address for address in addresses}
        # Partitions are numbered in the function bits of a function that does not exist.
        return (
            same_slot.get(function)
            or same_slot.get(0)
            or PciAddress.of((domain or 0) & 0xFFFFFFFF, bus, device, 0)
        )

    @cached_property
    def driver(self) -> Driver:
        """The GPUs and partitions, in the order of their nodes."""
        counts = Counter(address for address, _ in self._gpus.values())
        units: dict[Slot, Unit] = {}
        for node, (address, properties) in self._gpus.items():
            index = (properties["location_id"] & 7) - address.function
            while Slot(address, index) in units:  # some kernels give all partitions one location
                index += 1
            slot = Slot(address, index if index or counts[address] > 1 else None)
            unique = properties.get("unique_id")
            minor = properties.get("drm_render_minor")
            units[slot] = Unit(
                slot=slot,
                uuid=f"GPU-{unique:016x}" if unique else None,
                node=f"dri/renderD{minor}" if minor else None,
                instance=self._files.get(f"{NODES}/{node}/gpu_id", str),
            )
        return Driver(tuple(units.values()), ordered=self.present, doubt=self._doubt)

    def memory_bytes(self, slot: Slot) -> int | None:
        """Return the size of a partition's memory, or the sum over all of a GPU's partitions."""
        total = 0
        for node, unit in zip(self._gpus, self.driver.units, strict=True):
            if slot not in (unit.slot, Slot(unit.slot.address)):
                continue
            for number in self._files.numbered(f"{NODES}/{node}/mem_banks"):
                path = f"{NODES}/{node}/mem_banks/{number}/properties"
                bank = self._files.get(path, _properties, quiet=(errno.EPERM,)) or {}
                if bank.get("heap_type") in _VRAM:
                    total += bank.get("size_in_bytes", 0)
        return total or None

    @property
    def peer_links(self) -> tuple[PeerLink, ...]:
        """The xGMI link between each pair of GPUs that has one."""
        pairs: dict[frozenset[PciAddress], PeerLink] = {}
        for node, (address, _) in self._gpus.items():
            for index in self._files.numbered(f"{NODES}/{node}/io_links"):
                path = f"{NODES}/{node}/io_links/{index}/properties"
                link = self._files.get(path, _properties, quiet=(errno.EPERM,)) or {}
                peer, _ = self._gpus.get(link.get("node_to", -1), (None, None))
                if link.get("type") != _XGMI or peer is None or peer == address:
                    continue
                # Both figures are in MB/s, and both are 0 for a path through other GPUs.
                per_link = link.get("min_bandwidth")
                total = link.get("max_bandwidth") or None
                ends = frozenset((address, peer))
                if total or ends not in pairs:
                    count = total // per_link if total and per_link else None
                    pairs[ends] = PeerLink(ends=ends, kind="xgmi", width=count, bandwidth=total)
        return tuple(pairs.values())


def _properties(text: str) -> dict[str, int]:
    """Parse a file of KFD's, in which each line is a name and a number."""
    return {key: int(value) for key, value in (line.split() for line in text.splitlines() if line)}


def _node_properties(text: str) -> dict[str, int]:
    """Parse a node's properties. Raises if they lack `simd_count`, or a GPU's valid location."""
    properties = _properties(text)
    if properties["simd_count"]:
        natural(str(properties["location_id"]))
    return properties
