"""Reads lstopo's XML, in formats 1, 2 and 3."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from xml.etree.ElementTree import Element

from topomap.formats.hwloc_io import IoTree, infos, matrix, opencl_answers
from topomap.model.address import PciAddress
from topomap.model.cpuset import CpuSet
from topomap.model.errors import FormatError, Notices, printable, quoted
from topomap.model.hardware import Cgroup
from topomap.model.parts import (
    MACHINE_CPU_LIMIT,
    NODE_LIMIT,
    Cache,
    Link,
    MemoryKind,
    NumaNode,
    PciDevice,
    disjoint,
    l2_groups,
)
from topomap.sysfs.cpus import slower

_CACHE_KINDS = {"0": "unified", "1": "data", "2": "instruction"}


def read_hwloc(root: Element, notices: Notices) -> HwlocHardware:
    machine = root.find("object")
    if root.tag != "topology" or machine is None:
        raise FormatError("it is XML, but not hwloc's: there is no <topology> with objects")
    if root.get("version", "1").partition(".")[0] not in ("1", "2", "3"):
        raise FormatError(f"hwloc format {quoted(root.attrib['version'])} is not one of 1, 2 and 3")
    try:
        return HwlocHardware(root, machine, notices)
    except FormatError:  # past a limit
        raise
    except KeyError as error:
        raise FormatError(f"an object lacks the attribute {error}") from None
    except (ValueError, OverflowError) as error:
        raise FormatError(f"an object has a bad value: {error}") from None


class HwlocHardware:
    isolated = offline = CpuSet()
    cgroup = Cgroup()

    def __init__(self, root: Element, machine: Element, notices: Notices) -> None:
        self._objects: dict[str, list[Element]] = {}
        for element in machine.iter("object"):
            self._objects.setdefault(element.attrib["type"], []).append(element)
        self.online = CpuSet.from_mask(machine.attrib["cpuset"])
        if "online_cpuset" in machine.attrib:  # format 1 lists offline CPUs too
            self.online &= CpuSet.from_mask(machine.attrib["online_cpuset"])
        if not self.online or max(self.online) >= MACHINE_CPU_LIMIT:
            raise FormatError(f"a machine needs CPUs, numbered below {MACHINE_CPU_LIMIT}")
        self.allowed_cpus = _limit(machine.get("allowed_cpuset"))
        allowed_nodes = _limit(machine.get("allowed_nodeset"))
        self.allowed_nodes = frozenset(allowed_nodes) if allowed_nodes else None

        self.packages = disjoint(map(self._cpus, self._of("Package", "Socket")))
        models = (infos(each).get("CPUModel") for each in (*self._of("Package", "Socket"), machine))
        self.cpu_model = next(filter(None, models), None)
        singles = (CpuSet([cpu]) for cpu in self.online)
        self.cores = disjoint([*map(self._cpus, self._of("Core")), *singles])
        self.caches = tuple(sorted(self._caches(), key=lambda c: (c.level, c.cpus.first, c.kind)))
        self.l3 = disjoint(cache.cpus for cache in self.caches if cache.level == 3)
        self.l2 = l2_groups(self.caches)
        # Format 2.0 has no type for a die.
        groups = [(e.get("subtype") or infos(e).get("Type"), e) for e in self._of("Group")]
        dies = [*self._of("Die"), *(element for kind, element in groups if kind == "Die")]
        self.dies = disjoint(map(self._cpus, dies))
        self.clusters = disjoint(self._cpus(e) for kind, e in groups if kind == "Cluster")
        self.efficiency = self._efficiency(root)
        self.nodes = self._nodes(root, machine)

        self._io = IoTree(root, machine, self.online, self.nodes, notices)
        self.pci_classes = {address: pci.class_id for address, pci in self._io.devices.items()}
        self.kernel_names = tuple(self._io.kernel_names)
        self.nics = tuple(self._io.nics)
        self.gpus = self._io.gpus()
        self.answers = opencl_answers(self.gpus)

    def _of(self, *types: str) -> list[Element]:
        return [element for kind in types for element in self._objects.get(kind, [])]

    def _cpus(self, element: Element) -> CpuSet:
        return CpuSet.from_mask(element.attrib["cpuset"]) & self.online

    def _caches(self) -> Iterator[Cache]:
        for element in self._of(*(t for t in self._objects if re.fullmatch(r"(L\di?)?Cache", t))):
            if cpus := self._cpus(element):
                level = int(element.get("depth") or element.attrib["type"][1])
                kind = _CACHE_KINDS.get(element.get("cache_type", "0"), "unified")
                sizes = (_bytes(element.get(name)) for name in ("cache_size", "cache_linesize"))
                yield Cache(level, kind, cpus, *sizes)

    def _efficiency(self, root: Element) -> CpuSet:
        kinds = {self._cpus(kind): infos(kind) for kind in root.iter("cpukind")}
        types = {cpus: info.get("CoreType", "") for cpus, info in kinds.items()}
        if any(types.values()):
            small = (cpus for cpus, name in types.items() if name in ("IntelAtom", "IntelLowPower"))
            return CpuSet().union(*small)
        for key in ("LinuxCapacity", "FrequencyBaseMHz"):
            ratings = {cpus: int(info.get(key, 0)) for cpus, info in kinds.items()}
            if all(ratings.values()) and (slow := slower(ratings)):
                return slow
        return CpuSet()

    def _nodes(self, root: Element, machine: Element) -> tuple[NumaNode, ...]:
        elements = self._of("NUMANode")
        if not elements:
            size = _bytes(machine.get("local_memory"))
            return (NumaNode(0, self.online, size, "ordinary", {0: 10}),)
        ids = [int(element.attrib["os_index"]) for element in elements]
        if len(ids) > NODE_LIMIT or not all(0 <= number < NODE_LIMIT for number in ids):
            raise FormatError(f"the limit is {NODE_LIMIT} NUMA nodes, numbered from 0")
        distances = _distances(root, ids)
        bandwidths, latencies = _speeds(root, "Bandwidth", max), _speeds(root, "Latency", min)
        is_xeon_max = any("CPU Max" in infos(p).get("CPUModel", "") for p in self._of("Package"))
        sized = any("local_memory" in element.attrib for element in elements)

        # hwloc gives a CPU-less node the CPUs of the object that it hangs from. The node that
        # really has them is the plain one that is attached lowest.
        def claim(pair: tuple[int, Element]) -> tuple[bool, int, int]:
            special = pair[1].get("subtype", "DRAM") != "DRAM" or not self._cpus(pair[1])
            return special, len(self._cpus(pair[1])), pair[0]

        nodes: dict[int, NumaNode] = {}
        left = self.online
        for number, element in sorted(zip(ids, elements, strict=True), key=claim):
            near = self._cpus(element)
            is_gpu = element.get("subtype") == "GPUMemory"
            cpus = CpuSet() if is_gpu else near & left
            left -= cpus
            size = _bytes(element.get("local_memory")) or (0 if sized else None)
            kind: MemoryKind = "none" if size == 0 else "ordinary" if cpus else "special"
            kind = "gpu" if is_gpu else kind
            technology = element.get("subtype") or infos(element).get("Type")
            technology = {"MCDRAM": "HBM", "DRAM": None, "GPUMemory": None}.get(
                technology or "", technology and printable(technology)
            )
            if technology and not near:  # format 1 puts it in a group with the node that it serves
                above = next(e for e in machine.iter("object") if element in iter(e))
                near = CpuSet() if above is machine else self._cpus(above)
            users = () if cpus else tuple(n.id for n in nodes.values() if n.cpus & near)
            # Its firmware's speeds are missing from the files of hwloc before 2.3.
            if is_xeon_max and len(users) == 1 and 0 < (size or 0) <= 64 << 30:
                technology = technology or "HBM"
            speeds = (values.get(element.get("gp_index", "")) for values in (bandwidths, latencies))
            bandwidth, latency = speeds
            steps = distances.get(number, {})
            nodes[number] = NumaNode(
                number, cpus, size, kind, steps, users, bandwidth, latency, technology
            )
        return tuple(nodes[number] for number in sorted(nodes))

    def pci_device(self, address: PciAddress) -> PciDevice:
        return self._io.devices[address]

    def ids(self, address: PciAddress) -> tuple[int | None, int | None]:
        return self.pci_device(address)[4:6]

    def link(self, address: PciAddress) -> Link:
        return self._io.links.get(address, Link())

    def model(self, address: PciAddress) -> str | None:
        return self._io.models.get(address)

    def driver(self, address: PciAddress) -> str | None:
        return None

    def physical_function(self, address: PciAddress) -> PciAddress | None:
        return None

    def interrupt_cpus(self, address: PciAddress) -> Mapping[int, CpuSet]:
        return {}


def _limit(mask: str | None) -> CpuSet | None:
    return CpuSet.from_mask(mask) if mask and "..." not in mask else None


def _bytes(text: str | None) -> int | None:
    if not 0 <= (size := int(text or 0)) < 1 << 64:
        raise ValueError(f"{quoted(text or '')} is not a size")
    return size or None


def _speeds(root: Element, name: str, best: Callable[[int, int], int]) -> dict[str, int]:
    """A memory attribute of each object from its best initiator: for reads, if that is given."""
    values: dict[str, int] = {}
    for each in (f"Read{name}", name):
        for entry in () if values else root.iterfind(f"memattr[@name='{each}']/memattr_value"):
            if (value := int(entry.attrib["value"])) > 0 and "initiator_cpuset" in entry.attrib:
                target = entry.attrib["target_obj_gp_index"]
                values[target] = best(value, values.get(target, value))
    return values


def _distances(root: Element, ids: list[int]) -> dict[int, dict[int, int]]:
    rows: dict[int, dict[int, int]] = {}
    for element in root.iter("distances2"):
        if element.get("type") == "NUMANode" and element.get("name") in (None, "NUMALatency"):
            for (origin, target), value in matrix(element).items():
                rows.setdefault(int(origin), {})[int(target)] = value
    for element in root.iter("distances"):  # format 1: relative, in the nodes' order
        base = float(element.get("latency_base", 1))
        values = [round(float(cell.attrib["value"]) * base) for cell in element.iter("latency")]
        if len(values) == len(ids) ** 2:
            cells = iter(values)
            rows = {origin: {target: next(cells) for target in ids} for origin in ids}
    return rows
