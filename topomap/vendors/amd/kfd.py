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
_XGMI = 11
_VRAM = (1, 2)  # kinds of heap: the frame buffer that CPUs can reach, and that which they cannot


class Kfd:
    def __init__(self, files: Files, classes: Mapping[PciAddress, int]) -> None:
        self._files = files
        self._in_slot: dict[tuple[int | None, int, int], list[PciAddress]] = {}
        for address in (address for address, code in classes.items() if code >> 8 in (0x03, 0x12)):
            for domain in (address.domain, None):
                self._in_slot.setdefault((domain, address.bus, address.device), []).append(address)
        self._gpus: dict[int, tuple[PciAddress, dict[str, int]]] = {}
        self._doubt: str | None = None
        self.present = self.refuses = False
        for node in files.numbered(NODES):
            self.present = True
            self._read_node(node)

    def _read_node(self, node: int) -> None:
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
        location = properties["location_id"]
        bus, device, function = location >> 8 & 0xFF, location >> 3 & 0x1F, location & 7
        domain = properties.get("domain")  # older kernels leave it out
        same_slot = {each.function: each for each in self._in_slot.get((domain, bus, device), ())}
        # Partitions are numbered in the function bits of a function that does not exist.
        return (
            same_slot.get(function)
            or same_slot.get(0)
            or PciAddress.of((domain or 0) & 0xFFFFFFFF, bus, device, 0)
        )

    @cached_property
    def driver(self) -> Driver:
        counts = Counter(address for address, _ in self._gpus.values())
        units: dict[Slot, Unit] = {}
        for node, (address, properties) in self._gpus.items():
            index = (properties["location_id"] & 7) - address.function
            while Slot(address, index) in units:  # some kernels give all partitions one location
                index += 1
            slot = Slot(address, index if index or counts[address] > 1 else None)
            unique, minor = properties.get("unique_id"), properties.get("drm_render_minor")
            units[slot] = Unit(
                slot,
                uuid=f"GPU-{unique:016x}" if unique else None,
                node=f"dri/renderD{minor}" if minor else None,
                instance=self._files.get(f"{NODES}/{node}/gpu_id", str),
            )
        return Driver(tuple(units.values()), ordered=self.present, doubt=self._doubt)

    def memory_bytes(self, slot: Slot) -> int | None:
        """That of a partition, or of all a GPU's."""
        total = 0
        for node, unit in zip(self._gpus, self.driver.units, strict=True):
            is_own = slot in (unit.slot, Slot(unit.slot.address))
            for bank in self._files.numbered(f"{NODES}/{node}/mem_banks") if is_own else ():
                path = f"{NODES}/{node}/mem_banks/{bank}/properties"
                facts = self._files.get(path, _properties, quiet=(errno.EPERM,)) or {}
                total += facts.get("size_in_bytes", 0) * (facts.get("heap_type") in _VRAM)
        return total or None

    @property
    def peer_links(self) -> tuple[PeerLink, ...]:
        pairs: dict[frozenset[PciAddress], PeerLink] = {}
        for node, (address, _) in self._gpus.items():
            for index in self._files.numbered(f"{NODES}/{node}/io_links"):
                path = f"{NODES}/{node}/io_links/{index}/properties"
                link = self._files.get(path, _properties, quiet=(errno.EPERM,)) or {}
                peer = self._gpus.get(link.get("node_to", -1))
                if link.get("type") == _XGMI and peer and peer[0] != address:
                    # One link's MB/s, and that of all. Both are 0 for a path through other GPUs.
                    one, total = link.get("min_bandwidth"), link.get("max_bandwidth") or None
                    ends = frozenset((address, peer[0]))
                    if total or ends not in pairs:
                        count = total // one if total and one else None
                        pairs[ends] = PeerLink(ends, "xgmi", count, total)
        return tuple(pairs.values())


def _properties(text: str) -> dict[str, int]:
    return {key: int(value) for key, value in (line.split() for line in text.splitlines() if line)}


def _node_properties(text: str) -> dict[str, int]:
    properties = _properties(text)
    if properties["simd_count"]:
        natural(str(properties["location_id"]))
    return properties
