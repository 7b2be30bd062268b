"""The I/O half of lstopo's XML: PCI devices, their names in each runtime, and GPU links."""

import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any
from xml.etree.ElementTree import Element

from topomap.model.address import PciAddress
from topomap.model.cpuset import CpuSet
from topomap.model.drivers import Answer
from topomap.model.errors import Notices, printable, quoted
from topomap.model.hardware import HwlocGpus, OsDevice
from topomap.model.network import Nic, interface_kind, rdma_kind
from topomap.model.parts import KernelName, Link, Nearby, NumaNode, PciDevice, nearby
from topomap.vendors import VENDORS
from topomap.vendors.classes import check_gpu_count, classify, may_compute

_PCI_TYPE = re.compile(r"\s*([0-9a-f]{4}) \[([0-9a-f]{4}):([0-9a-f]{4})\]", re.IGNORECASE)
_RUNTIME_NAME = re.compile(r"(opencl\d{1,2}d|[a-z]+)(\d{1,3})(?:\.(\d{1,2}))?")


def infos(element: Element) -> dict[str, str]:
    pairs = ((info.get("name", ""), info.get("value", "")) for info in element.findall("info"))
    return {name: printable(value.strip()) for name, value in pairs}


def matrix(element: Element) -> dict[tuple[str, str], int]:
    """A distances element's values, by pair of indexes."""

    def words(tag: str) -> list[str]:
        return [word for part in element.findall(tag) for word in (part.text or "").split()]

    indexes = [word.rpartition(":")[2] for word in words("indexes")]
    values = [int(word) for word in words("u64values")]
    if len(values) != len(indexes) ** 2:
        raise ValueError("a distance matrix is not square")
    return dict(zip(itertools.product(indexes, indexes), values, strict=True))


class IoTree:
    def __init__(
        self,
        root: Element,
        machine: Element,
        online: CpuSet,
        nodes: Sequence[NumaNode],
        notices: Notices,
    ) -> None:
        self.devices: dict[PciAddress, PciDevice] = {}
        self.links: dict[PciAddress, Link] = {}
        self.models: dict[PciAddress, str] = {}
        self.kernel_names: list[KernelName] = []
        self.nics: list[Nic] = []
        self._root, self._online, self._nodes, self._notices = root, online, nodes, notices
        self._is_v3 = root.get("version", "").startswith("3")
        self._prefixes = ("opencl", *(p for vendor in VENDORS for p in vendor.hwloc_prefixes))
        self._runtime_names: dict[str, OsDevice] = {}
        self._owners: dict[str, PciAddress] = {}  # by gp_index
        self._walk(machine, nearby(None, online, nodes), None, None)
        check_gpu_count(sum(may_compute(device.class_id) for device in self.devices.values()))

    def _walk(
        self, element: Element, place: Nearby, host: str | None, pci: PciAddress | None
    ) -> None:
        kind = element.get("type")
        if "cpuset" in element.attrib:
            cpus = CpuSet.from_mask(element.attrib["cpuset"]) & self._online
            place = nearby(cpus, self._online, self._nodes)
            # lstopo leaves out the CPUs that its job may not use, but keeps their nodes' devices.
            ids = CpuSet() if cpus else CpuSet.from_mask(element.get("nodeset", ""))
            if nodes := tuple(node.id for node in self._nodes if node.id in ids):
                place = Nearby(cpus, nodes, "firmware")
        elif kind in ("Bridge", "PCIDev") and "pci_busid" in element.attrib:
            pci = self._add_pci(element, place, host, pci)
            host = self.devices[pci].root
        elif kind == "Bridge" and (
            buses := re.match(r"(\w+):\[(\w+)", element.get("bridge_pci", ""))
        ):
            host = f"pci{int(buses[1], 16):04x}:{int(buses[2], 16):02x}"
        elif kind == "OSDev":
            self._add_name(element, pci)
        if pci:
            self._owners[element.get("gp_index", "")] = pci
        for child in element.findall("object"):
            self._walk(child, place, host, pci)

    def _add_pci(
        self, element: Element, place: Nearby, host: str | None, parent: PciAddress | None
    ) -> PciAddress:
        address = PciAddress(element.attrib["pci_busid"])
        if address in self.devices:
            self._notices.add("duplicate-address", f"{address} appears twice; the first is used")
            return address
        if not (ids := _PCI_TYPE.match(element.attrib["pci_type"])):
            raise ValueError(f"{quoted(element.attrib['pci_type'])} is not a pci_type")
        class_id, vendor, device = (int(field, 16) for field in ids.groups())
        host = host or f"pci{address.domain:04x}:{address.bus:02x}"
        self.devices[address] = PciDevice(address, parent, host, class_id, vendor, device, *place)
        if 0 < (speed := float(element.get("pci_link_speed", 0))) < 1e6:
            self.links[address] = Link(recorded_bandwidth=speed)
        if model := infos(element).get("PCIDevice"):
            self.models[address] = model
        return address

    def _add_name(self, element: Element, pci: PciAddress | None) -> None:
        name, info = printable(element.get("name", "")), infos(element)
        if name.startswith(self._prefixes) and (match := _RUNTIME_NAME.fullmatch(name)):
            # hwloc misreads NVIDIA's slot number, and so can hang a name on the wrong device.
            if pci and classify(self.devices[pci]) is None:
                self._notices.add(
                    "opencl-unmatched", f"the file puts {name} on {pci}, which is no GPU"
                )
                pci = None
            part = int(match[3]) if match[3] else None
            self._runtime_names[name] = OsDevice(match[1], int(match[2]), pci, info, part)
            if pci and info.get("GPUModel") and not name.startswith("opencl"):
                self.models[pci] = info["GPUModel"]
        elif pci and name and (kind := self._name_kind(name, int(element.get("osdev_type", -1)))):
            self.kernel_names.append(KernelName(name, kind, pci))
            if kind == "net":
                self.nics.append(Nic(name, interface_kind(self.devices[pci], name), (pci,)))
            elif kind == "rdma" and not name.startswith("usnic"):  # NCCL and UCX cannot use it
                self.nics += _ports(name, self.devices[pci], info)

    def _name_kind(self, name: str, code: int) -> str | None:
        if re.fullmatch(r"(card|renderD)\d+", name):
            return "drm"
        if self._is_v3:  # a bit mask
            return "rdma" if code & 32 else "net" if code & 16 else "storage" if code & 1 else None
        return {0: "storage", 2: "net", 3: "rdma"}.get(code)

    def gpus(self) -> HwlocGpus:
        names = sorted(self._runtime_names.values(), key=lambda name: name.number)
        matrices = {element.get("name", ""): element for element in self._root}
        wanted = (name for name in matrices if name.endswith("Bandwidth"))
        return HwlocGpus(tuple(names), {name: self._bandwidths(matrices[name]) for name in wanted})

    def _bandwidths(self, element: Element) -> dict[tuple[PciAddress, PciAddress], int]:
        ends = (
            (self._owners.get(a), self._owners.get(b), v) for (a, b), v in matrix(element).items()
        )
        return {(a, b): value for a, b, value in ends if a and b and a != b and value > 0}


def _ports(name: str, pci: PciDevice, info: Mapping[str, str]) -> list[Nic]:
    ports = []
    for number in [int(n) for n in re.findall(r"\bPort([0-9]{1,3})State\b", " ".join(info))] or [1]:
        state, lid = (info.get(f"Port{number}{key}") for key in ("State", "LID"))
        kind = rdma_kind(pci, True if lid not in (None, "0x0") else None)  # Ethernet has no LID
        up = None if state is None else state == "4"  # ACTIVE
        ports.append(Nic(name, kind, (pci.address,), number, up))
    return ports


def opencl_answers(gpus: HwlocGpus) -> tuple[Answer, ...]:
    """The OpenCL names, in the form of a driver's answer."""
    found: dict[int, list[OsDevice]] = {}
    for name in gpus.names:
        if match := re.fullmatch(r"opencl(\d+)d", name.prefix):
            found.setdefault(int(match[1]), []).append(name)
    platforms = []
    for number in range(max(found, default=-1) + 1):
        names = found.get(number, [])
        title = names[0].info.get("OpenCLPlatformName", "") if names else ""
        devices = [{"index": name.number, **_cl_device(name.address, name.info)} for name in names]
        platforms.append({"name": title, "vendor": "", "version": "", "devices": devices})
    return (Answer("opencl", {}, platforms),) if platforms else ()


def _cl_device(address: PciAddress | None, info: Mapping[str, str]) -> dict[str, Any]:
    name = info.get("GPUModel", "")
    kind = {"GPU": "gpu", "CPU": "cpu"}.get(info.get("OpenCLDeviceType", "GPU"), "accelerator")
    kib = int(info.get("OpenCLGlobalMemorySize", "0").removesuffix("KiB"))
    properties = {
        "CL_DEVICE_NAME": name,
        "CL_DEVICE_VENDOR": info.get("GPUVendor"),
        "CL_DEVICE_TYPE": f"CL_DEVICE_TYPE_{kind.upper()}",
        "CL_DEVICE_MAX_COMPUTE_UNITS": int(info.get("OpenCLComputeUnits", 0)),
        "CL_DEVICE_GLOBAL_MEM_SIZE": kib << 10,
    }
    bus = (
        {"hwloc": [address.domain, address.bus, address.device, address.function]}
        if address
        else {}
    )
    known = {key: value for key, value in properties.items() if value}
    return {"name": name, "kind": kind, "bus": bus, "uuid": None, "properties": known}
