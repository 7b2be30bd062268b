"""Reads lstopo's XML, in formats 1, 2 and 3."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from xml.etree.ElementTree import Element

from topomap.formats.hwloc_io import IoTree, cpus_of, infos, opencl_answers
from topomap.formats.hwloc_memory import read_nodes, size_in_bytes
from topomap.model.address import PciAddress
from topomap.model.cpuset import CpuSet
from topomap.model.errors import FormatError, Notices, quoted
from topomap.model.hardware import Cgroup
from topomap.model.parts import (
    MACHINE_CPU_LIMIT,
    Cache,
    Link,
    PciDevice,
    disjoint,
    l2_groups,
)
from topomap.sysfs.cpus import slower

_CACHE_KINDS = {"0": "unified", "1": "data", "2": "instruction"}


def read_hwloc(root: Element, notices: Notices) -> HwlocHardware:
    """Return the machine in a parsed hwloc file. Raises FormatError if the file is not valid."""
    machine = root.find("object")
    if root.tag != "topology" or machine is None:
        raise FormatError("it is XML, but not hwloc's: there is no <topology> with objects")
    if root.get("version", "1").partition(".")[0] not in ("1", "2", "3"):
        raise FormatError(f"hwloc format {quoted(root.attrib['version'])} is not one of 1, 2 and 3")
    try:
        return HwlocHardware(root, machine, notices)
    except FormatError:  # This is a ValueError too, but already has its message.
        raise
    except KeyError as error:
        raise FormatError(f"an object lacks the attribute {error}") from None
    except (ValueError, OverflowError) as error:
        raise FormatError(f"an object has a bad value: {error}") from None


class HwlocHardware:
    """The `Hardware` of an hwloc file, all read at once."""

    # hwloc's files say nothing of these.
    isolated = CpuSet()
    offline = CpuSet()
    cgroup = Cgroup()

    def __init__(self, root: Element, machine: Element, notices: Notices) -> None:
        self._objects: dict[str, list[Element]] = {}  # by their type
        for element in machine.iter("object"):
            self._objects.setdefault(element.attrib["type"], []).append(element)
        self.online = _online(machine)
        self.allowed_cpus = _limit(machine.get("allowed_cpuset"))
        allowed_nodes = _limit(machine.get("allowed_nodeset"))
        self.allowed_nodes = frozenset(allowed_nodes) if allowed_nodes else None

        packages = self._of("Package", "Socket")
        self.packages = disjoint(map(self._cpus, packages))
        models = (infos(element).get("CPUModel") for element in (*packages, machine))
        self.cpu_model = next(filter(None, models), None)
        # A CPU that is in no Core counts as a core of its own.
        singles = (CpuSet([cpu]) for cpu in self.online)
        self.cores = disjoint([*map(self._cpus, self._of("Core")), *singles])
        self.caches = tuple(
            sorted(self._caches(), key=lambda cache: (cache.level, cache.cpus.first, cache.kind))
        )
        self.l3 = disjoint(cache.cpus for cache in self.caches if cache.level == 3)
        self.l2 = l2_groups(self.caches)
        dies = [*self._of("Die"), *self._groups("Die")]  # Format 2.0 has no type for a die.
        self.dies = disjoint(map(self._cpus, dies))
        self.clusters = disjoint(map(self._cpus, self._groups("Cluster")))
        self.efficiency = self._efficiency(root)
        self.nodes = read_nodes(root, machine, self.online)

        self._io = IoTree(root, machine, self.online, self.nodes, notices)
        self.pci_classes = {address: pci.class_id for address, pci in self._io.devices.items()}
        self.kernel_names = tuple(self._io.kernel_names)
        self.nics = tuple(self._io.nics)
        self.gpus = self._io.gpus()
        self.answers = opencl_answers(self.gpus)  # as if a driver had reported the devices

    def _of(self, *types: str) -> list[Element]:
        """Return the objects that have any of these types."""
        return [element for kind in types for element in self._objects.get(kind, [])]

    def _groups(self, subtype: str) -> list[Element]:
        """Return the objects of type Group that have this subtype."""
        groups = self._of("Group")
        return [
            group
            for group in groups
            if (group.get("subtype") or infos(group).get("Type")) == subtype
        ]

    def _cpus(self, element: Element) -> CpuSet:
        return cpus_of(element, self.online)

    def _caches(self) -> Iterator[Cache]:
        """Yield the caches that have an online CPU. Their types are Cache, L2Cache and so on."""
        types = [name for name in self._objects if re.fullmatch(r"(L\di?)?Cache", name)]
        for element in self._of(*types):
            if cpus := self._cpus(element):
                yield Cache(
                    level=int(element.get("depth") or element.attrib["type"][1]),
                    kind=_CACHE_KINDS.get(element.get("cache_type", "0"), "unified"),
                    cpus=cpus,
                    size_bytes=size_in_bytes(element.get("cache_size")),
                    line_bytes=size_in_bytes(element.get("cache_linesize")),
                )

    def _efficiency(self, root: Element) -> CpuSet:
        """Return the CPUs of efficiency cores, by the file's types of core or else its ratings."""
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

    def pci_device(self, address: PciAddress) -> PciDevice:
        return self._io.devices[address]

    def ids(self, address: PciAddress) -> tuple[int | None, int | None]:
        device = self.pci_device(address)
        return device.vendor_id, device.device_id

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
    """Return the members of an `allowed_*` mask, or None if the mask is absent or infinite."""
    return CpuSet.from_mask(mask) if mask and "..." not in mask else None


def _online(machine: Element) -> CpuSet:
    online = CpuSet.from_mask(machine.attrib["cpuset"])
    if "online_cpuset" in machine.attrib:  # Format 1 lists offline CPUs too.
        online &= CpuSet.from_mask(machine.attrib["online_cpuset"])
    if not online or max(online) >= MACHINE_CPU_LIMIT:
        raise FormatError(f"a machine needs CPUs, numbered below {MACHINE_CPU_LIMIT}")
    return online
