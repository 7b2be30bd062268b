"""Writes hwloc's XML in format 2, which every hwloc from 2.0 on reads."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from topomap.discovery.machine import Machine
from topomap.model.address import PciAddress
from topomap.model.cpuset import CpuSet
from topomap.model.device import Device
from topomap.model.errors import Notices
from topomap.model.hardware import HWLOC_GPU
from topomap.model.parts import NumaNode, PciDevice, cpus_near, nodes_of

_HEADER = '<?xml version="1.0" encoding="UTF-8"?>\n<!DOCTYPE topology SYSTEM "hwloc2.dtd">\n'
_OSDEV_TYPES = {"storage": 0, "drm": 1, "net": 2, "rdma": 3, "accel": 5}
_CACHE_TYPES = {"unified": 0, "data": 1, "instruction": 2}

_Part = tuple[str, CpuSet, Mapping[str, object]]


def hwloc_xml(machine: Machine, notices: Notices) -> str:
    root = _Writer(machine, notices).root
    indent(root)
    # hwloc's built-in parser wants "/>" straight after the last attribute.
    return _HEADER + tostring(root, encoding="unicode").replace('" />', '"/>')


class _Writer:
    def __init__(self, machine: Machine, notices: Notices) -> None:
        self._machine, self._notices = machine, notices
        self._numbers = itertools.count(1)
        self._homes: dict[CpuSet, Element] = {}  # the outermost object with each set of CPUs
        self._bare: dict[tuple[int, ...], Element] = {}  # the group of each node without CPUs
        self._memories: list[tuple[NumaNode, Element]] = []
        self._gpu_names: dict[PciAddress, Element] = {}
        self.root = Element("topology", version="2.0")
        self._add_processors()
        self._add_memory()
        self._add_pci()
        self._add_peer_links()
        self._add_memory_speeds()

    def _object(self, parent: Element, kind: str, /, **attributes: object) -> Element:
        texts = {name: str(value) for name, value in attributes.items() if value is not None}
        return SubElement(
            parent, "object", {"type": kind, **texts}, gp_index=str(next(self._numbers))
        )

    def _sets(self, cpus: CpuSet, nodes: CpuSet | None = None) -> dict[str, object]:
        if nodes is None:
            nodes = CpuSet(nodes_of(cpus, self._machine.numa_nodes))
        masks = cpus.to_hwloc(), nodes.to_hwloc()
        names = "cpuset", "nodeset", "complete_cpuset", "complete_nodeset"
        return dict(zip(names, masks * 2, strict=True))

    def _parts(self) -> Iterator[_Part]:
        """Every object below the machine, outermost kind first."""
        machine = self._machine
        yield from (("Package", cpus, {"os_index": n}) for n, cpus in enumerate(machine.packages))
        dies, clusters = machine.hardware.dies, machine.hardware.clusters
        yield from (("Die", cpus, {"os_index": n}) for n, cpus in enumerate(dies))
        plain = {machine.cpus, *machine.packages, *dies}
        groups = (*(node.cpus for node in machine.numa_nodes), *(pci.cpus for pci in machine.pci))
        for cpus in dict.fromkeys(cpus for cpus in groups if cpus and cpus not in plain):
            yield "Group", cpus, {"kind": 1000, "subkind": 0}
        for cpus in clusters:
            yield "Group", cpus, {"subtype": "Cluster", "kind": 222, "subkind": 0}
        for cache in sorted(machine.caches, key=lambda c: (-c.level, _CACHE_TYPES[c.kind])):
            if 1 <= cache.level <= (3 if cache.kind == "instruction" else 5):
                name = f"L{cache.level}{'i' * (cache.kind == 'instruction')}Cache"
                sizes = {"cache_size": cache.size_bytes or 0, "depth": cache.level}
                more = {"cache_linesize": cache.line_bytes, "cache_type": _CACHE_TYPES[cache.kind]}
                yield name, cache.cpus, {**sizes, **more}
        yield from (("Core", cpus, {"os_index": n}) for n, cpus in enumerate(machine.cores))
        yield from (("PU", CpuSet([cpu]), {"os_index": cpu}) for cpu in machine.cpus)

    def _add_processors(self) -> None:
        machine = self._machine
        every_node = CpuSet(node.id for node in machine.numa_nodes)
        top = self._object(self.root, "Machine", os_index=0, **self._sets(machine.cpus, every_node))
        top.set("allowed_cpuset", machine.allowed_cpus.to_hwloc())
        top.set("allowed_nodeset", (CpuSet(machine.allowed_nodes) or every_node).to_hwloc())
        self._homes[machine.cpus] = top
        nodes = [node.cpus for node in machine.numa_nodes]
        innermost = dict.fromkeys(machine.cpus, top)
        lowest: dict[Element, int] = {}
        for kind, cpus, attributes in sorted(self._parts(), key=lambda part: -len(part[1])):
            parents = {innermost[cpu] for cpu in cpus}
            # hwloc's tree must nest, and nodes decide locality, so what cuts across one goes.
            if len(parents) > 1 or any(n & cpus and not (n <= cpus or cpus <= n) for n in nodes):
                self._notices.add("left-out", f"a {kind} that does not nest is left out")
                continue
            element = self._object(parents.pop(), kind, **attributes, **self._sets(cpus))
            innermost.update(dict.fromkeys(cpus, element))
            lowest[element] = cpus.first
            if cpus not in self._homes or kind == "Package":
                self._homes[cpus] = element
        for element in (top, *lowest):
            element[:] = sorted(element, key=lowest.__getitem__)

    def _add_memory(self) -> None:
        nodes = self._machine.numa_nodes
        top = self.root[0]
        for node in nodes:
            sets = self._sets(node.cpus, CpuSet([node.id]))
            home = self._homes.get(node.cpus, top)
            if not node.cpus:
                home = self._bare[node.id,] = self._object(
                    top, "Group", **sets, kind=1001, subkind=0
                )
            subtype = "GPUMemory" if node.memory_kind == "gpu" else node.technology
            attributes = {
                "os_index": node.id,
                "subtype": subtype,
                "local_memory": node.memory_bytes,
            }
            element = self._object(home, "NUMANode", **attributes, **sets)
            home.remove(element)
            home.insert(0, element)
            self._memories.append((node, element))
        if len(nodes) > 1 and all(len(node.distances) >= len(nodes) for node in nodes):
            values = [origin.distances.get(target.id, 0) for origin in nodes for target in nodes]
            self._matrix("NUMANode", "NUMALatency", 5, "os", [node.id for node in nodes], values)

    def _add_memory_speeds(self) -> None:
        for name, flags in (("Bandwidth", "5"), ("Latency", "6")):
            values = Element("memattr", name=name, flags=flags)
            for node, element in self._memories:
                users = cpus_near(node, self._machine.numa_nodes)
                if (value := getattr(node, name.lower())) and users:
                    SubElement(
                        values,
                        "memattr_value",
                        target_obj_type="NUMANode",
                        target_obj_gp_index=element.attrib["gp_index"],
                        value=str(value),
                        initiator_cpuset=users.to_hwloc(),
                    )
            if len(values):
                self.root.append(values)

    def _matrix(
        self,
        of: str,
        name: str,
        kind: int,
        indexing: str,
        indexes: Sequence[object],
        values: Sequence[int],
    ) -> None:
        attributes = {
            "nbobjs": str(len(indexes)),
            "kind": str(kind),
            "name": name,
            "indexing": indexing,
        }
        element = SubElement(self.root, "distances2", {"type": of, **attributes})
        for tag, items in (("indexes", indexes), ("u64values", values)):
            for start in range(0, len(items), 10):
                text = "".join(f"{item} " for item in items[start : start + 10])
                SubElement(element, tag, length=str(len(text))).text = text  # in characters

    def _add_pci(self) -> None:
        machine = self._machine
        devices = {device.address: device for device in machine.pci}
        elements: dict[PciAddress, Element] = {}
        hosts: dict[object, Element] = {}

        def add(device: PciDevice, depth: int = 0) -> Element:
            if device.address in elements:
                return elements[device.address]
            above = devices.get(device.parent) if device.parent and depth < 64 else None
            # In hwloc a device is as near as its host bridge, so one that differs gets its own.
            if above and above.is_bridge and above.nearby[:2] == device.nearby[:2]:
                parent = add(above, depth + 1)
            else:
                key = device.root if not above else str(device.address), device.nearby[:2]
                if key not in hosts:
                    home = self._homes.get(
                        device.cpus, self._bare.get(device.numa_nodes, self.root[0])
                    )
                    hosts[key] = self._object(home, "Bridge", bridge_type="0-1", depth=0)
                parent = hosts[key]
            return elements.setdefault(device.address, self._pci_object(parent, device))

        for device in machine.pci:
            add(device)
        for bridge in (*hosts.values(), *elements.values()):
            if bridge.get("type") == "Bridge":
                below = _addresses(bridge)
                first, last = below[0], below[-1]
                bridge.set("bridge_pci", f"{first.domain:04x}:[{first.bus:02x}-{last.bus:02x}]")
        states: dict[str, dict[str, str]] = {}
        for nic in (nic for nic in machine.bus.nics if nic.port and nic.up is not None):
            states.setdefault(nic.name, {})[f"Port{nic.port}State"] = "4" if nic.up else "1"
        for entry in (
            entry for entry in machine.hardware.kernel_names if entry.address in elements
        ):
            notes = states.get(entry.name, {})
            self._name(elements[entry.address], entry.name, _OSDEV_TYPES[entry.kind], None, **notes)
        for gpu in machine.devices:
            if gpu.pci and gpu.pci in elements:
                self._add_runtime_names(elements[gpu.pci], gpu.pci, gpu)

    def _pci_object(self, parent: Element, device: PciDevice) -> Element:
        ids = f"{device.vendor_id or 0:04x}:{device.device_id or 0:04x}"
        attributes: dict[str, object] = {
            "pci_busid": device.address,
            "pci_type": f"{device.class_id:04x} [{ids}] [0000:0000] 00",
            "pci_link_speed": f"{self._machine.link(device.address).bandwidth or 0:f}",
        }
        if not device.is_bridge:
            return self._object(parent, "PCIDev", **attributes)
        depth = int(parent.get("depth", 0)) + 1
        return self._object(parent, "Bridge", bridge_type="1-1", depth=depth, **attributes)

    def _name(
        self, parent: Element, name: str, code: int, subtype: str | None = None, **notes: str | None
    ) -> Element:
        element = self._object(parent, "OSDev", name=name, subtype=subtype, osdev_type=code)
        for key, value in notes.items():
            if value:
                SubElement(element, "info", name=key, value=value)
        return element

    def _add_runtime_names(self, parent: Element, address: PciAddress, gpu: Device) -> None:
        vendor = self._machine.inventory.vendor_of(gpu)
        for subtype, code, name in vendor.hwloc_names(gpu) if vendor else ():
            text = f"{name.prefix}{name.number}" + ("" if name.part is None else f".{name.part}")
            element = self._name(parent, text, code, subtype, **name.info)
            if code == HWLOC_GPU:
                self._gpu_names.setdefault(address, element)
        for entry in gpu.opencl:
            kind = "GPU" if gpu.kind == "gpu" else "Accelerator"
            size = str(gpu.memory_bytes >> 10) if gpu.memory_bytes else None
            notes = {
                "OpenCLDeviceType": kind,
                "GPUModel": gpu.model,
                "OpenCLGlobalMemorySize": size,
            }
            self._name(parent, entry.name, 5, "OpenCL", **notes)

    def _add_peer_links(self) -> None:
        """Only NVLinks are written."""
        links = {
            k.ends: k.bandwidth for k in self._machine.inventory.peer_links if k.kind == "nvlink"
        }
        gpus = [address for address in self._gpu_names if any(address in ends for ends in links)]
        if len(gpus) > 1 and all(links.values()):
            values = [links.get(frozenset((a, b))) or 0 for a in gpus for b in gpus]
            indexes = [self._gpu_names[address].attrib["gp_index"] for address in gpus]
            self._matrix("OSDev", "NVLinkBandwidth", 9, "gp", indexes, values)


def _addresses(bridge: Element) -> list[PciAddress]:
    """The addresses below a bridge, in order; for one with nothing below, its own."""
    found = [PciAddress(o.attrib["pci_busid"]) for o in bridge.iter() if "pci_busid" in o.attrib]
    return sorted(found[1:] if "pci_busid" in bridge.attrib and len(found) > 1 else found)
