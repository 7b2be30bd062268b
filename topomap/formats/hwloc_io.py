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

# A class, a vendor id and a device id, as in "0302 [10de:2330]".
_PCI_TYPE = re.compile(r"\s*([0-9a-f]{4}) \[([0-9a-f]{4}):([0-9a-f]{4})\]", re.IGNORECASE)
# A prefix, a number and perhaps a part, as in cuda0, opencl0d1 and ze0.1.
_RUNTIME_NAME = re.compile(r"(opencl\d{1,2}d|[a-z]+)(\d{1,3})(?:\.(\d{1,2}))?")
# What an `osdev_type` means. In format 3 it is a bit mask, and the first of these bits counts.
_KINDS_BY_NUMBER = {0: "storage", 2: "net", 3: "rdma"}
_KINDS_BY_BIT = {32: "rdma", 16: "net", 1: "storage"}


def cpus_of(element: Element, online: CpuSet) -> CpuSet:
    """Return the online CPUs in an object's cpuset."""
    return CpuSet.from_mask(element.attrib["cpuset"]) & online


def infos(element: Element) -> dict[str, str]:
    """Return the names and values of an element's <info> children."""
    pairs = ((info.get("name", ""), info.get("value", "")) for info in element.findall("info"))
    return {name: printable(value.strip()) for name, value in pairs}


def matrix(element: Element) -> dict[tuple[str, str], int]:
    """Return the values of a distances element, by pair of indexes."""

    def words(tag: str) -> list[str]:
        return [word for part in element.findall(tag) for word in (part.text or "").split()]

    indexes = [word.rpartition(":")[2] for word in words("indexes")]
    values = [int(word) for word in words("u64values")]
    if len(values) != len(indexes) ** 2:
        raise ValueError("a distance matrix is not square")
    return dict(zip(itertools.product(indexes, indexes), values, strict=True))


class IoTree:
    """The PCI devices of an hwloc file, with their links, models and names, all read at once."""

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
        self._root = root
        self._online = online
        self._nodes = nodes
        self._notices = notices
        self._is_v3 = root.get("version", "").startswith("3")
        prefixes = (prefix for vendor in VENDORS for prefix in vendor.hwloc_prefixes)
        self._prefixes = ("opencl", *prefixes)
        self._runtime_names: dict[str, OsDevice] = {}
        self._owners: dict[str, PciAddress] = {}  # each object's PCI device, by its gp_index
        self._walk(machine, nearby(None, online, nodes), None, None)
        check_gpu_count(sum(may_compute(device.class_id) for device in self.devices.values()))

    def _walk(
        self, element: Element, place: Nearby, host: str | None, pci: PciAddress | None
    ) -> None:
        """Read an object and all that is below it.

        The objects above give its `place`, its root complex `host`, and the nearest `pci` device.
        """
        kind = element.get("type")
        if "cpuset" in element.attrib:
            place = self._place_of(element)
        elif kind in ("Bridge", "PCIDev") and "pci_busid" in element.attrib:
            pci = self._add_pci(element, place, host, pci)
            host = self.devices[pci].root
        elif kind == "Bridge":  # A host bridge has no address, but a range such as 0000:[40-4f].
            if buses := re.match(r"(\w+):\[(\w+)", element.get("bridge_pci", "")):
                host = f"pci{int(buses[1], 16):04x}:{int(buses[2], 16):02x}"
        elif kind == "OSDev":
            self._add_name(element, pci)
        if pci:
            self._owners[element.get("gp_index", "")] = pci
        for child in element.findall("object"):
            self._walk(child, place, host, pci)

    def _place_of(self, element: Element) -> Nearby:
        """Return the CPUs and nodes that are near the devices below an object with a cpuset."""
        cpus = cpus_of(element, self._online)
        if not cpus:
            # lstopo leaves out the CPUs that its job may not use, but keeps their nodes' devices.
            ids = CpuSet.from_mask(element.get("nodeset", ""))
            if nodes := tuple(node.id for node in self._nodes if node.id in ids):
                return Nearby(cpus, nodes, "firmware")
        return nearby(cpus, self._online, self._nodes)

    def _add_pci(
        self, element: Element, place: Nearby, host: str | None, parent: PciAddress | None
    ) -> PciAddress:
        """Add a PCI device or bridge, with its link and its model, and return its address."""
        address = PciAddress(element.attrib["pci_busid"])
        if address in self.devices:
            self._notices.add("duplicate-address", f"{address} appears twice; the first is used")
            return address
        ids = _PCI_TYPE.match(element.attrib["pci_type"])
        if not ids:
            raise ValueError(f"{quoted(element.attrib['pci_type'])} is not a pci_type")
        class_id, vendor_id, device_id = (int(field, 16) for field in ids.groups())
        self.devices[address] = PciDevice(
            address=address,
            parent=parent,
            root=host or f"pci{address.domain:04x}:{address.bus:02x}",
            class_id=class_id,
            vendor_id=vendor_id,
            device_id=device_id,
            cpus=place.cpus,
            numa_nodes=place.numa_nodes,
            locality=place.locality,
        )
        speed = float(element.get("pci_link_speed", 0))
        if 0 < speed < 1e6:
            self.links[address] = Link(recorded_bandwidth=speed)
        if model := infos(element).get("PCIDevice"):
            self.models[address] = model
        return address

    def _add_name(self, element: Element, pci: PciAddress | None) -> None:
        """Add an OSDev object, which is a runtime's or the kernel's name for the device `pci`."""
        name = printable(element.get("name", ""))
        info = infos(element)
        match = _RUNTIME_NAME.fullmatch(name)
        if match and name.startswith(self._prefixes):
            self._add_runtime_name(match, info, pci)
        elif pci and name:
            self._add_kernel_name(name, int(element.get("osdev_type", -1)), info, pci)

    def _add_runtime_name(
        self, match: re.Match[str], info: Mapping[str, str], pci: PciAddress | None
    ) -> None:
        name = match[0]
        prefix, number, part = match.groups()
        # hwloc misreads NVIDIA's slot number, and so can hang a name on the wrong device.
        if pci and classify(self.devices[pci]) is None:
            self._notices.add("opencl-unmatched", f"the file puts {name} on {pci}, which is no GPU")
            pci = None
        self._runtime_names[name] = OsDevice(
            prefix=prefix,
            number=int(number),
            address=pci,
            info=info,
            part=int(part) if part else None,
        )
        if pci and info.get("GPUModel") and not name.startswith("opencl"):
            self.models[pci] = info["GPUModel"]

    def _add_kernel_name(
        self, name: str, osdev_type: int, info: Mapping[str, str], pci: PciAddress
    ) -> None:
        kind = self._name_kind(name, osdev_type)
        if not kind:
            return
        self.kernel_names.append(KernelName(name, kind, pci))
        if kind == "net":
            self.nics.append(Nic(name, interface_kind(self.devices[pci], name), (pci,)))
        elif kind == "rdma" and not name.startswith("usnic"):  # NCCL and UCX cannot use usNIC.
            self.nics += _ports(name, self.devices[pci], info)

    def _name_kind(self, name: str, osdev_type: int) -> str | None:
        """Return the `KernelName.kind` of a name, or None if it is of no interest."""
        if re.fullmatch(r"(card|renderD)\d+", name):
            return "drm"
        if self._is_v3:
            return next((kind for bit, kind in _KINDS_BY_BIT.items() if osdev_type & bit), None)
        return _KINDS_BY_NUMBER.get(osdev_type)

    def gpus(self) -> HwlocGpus:
        """Return the runtimes' names for the GPUs, and the matrices of bandwidth between them."""
        names = sorted(self._runtime_names.values(), key=lambda name: name.number)
        matrices = {element.get("name", ""): element for element in self._root}
        wanted = (name for name in matrices if name.endswith("Bandwidth"))
        return HwlocGpus(tuple(names), {name: self._bandwidths(matrices[name]) for name in wanted})

    def _bandwidths(self, element: Element) -> dict[tuple[PciAddress, PciAddress], int]:
        """Return a matrix's positive values, by pair of different PCI devices."""
        bandwidths = {}
        for (row, column), value in matrix(element).items():
            origin = self._owners.get(row)
            target = self._owners.get(column)
            if origin and target and origin != target and value > 0:
                bandwidths[origin, target] = value
        return bandwidths


def _ports(name: str, pci: PciDevice, info: Mapping[str, str]) -> list[Nic]:
    """Return the ports that an RDMA device's notes list, or port 1 if they list none."""
    numbers = [int(digits) for digits in re.findall(r"\bPort([0-9]{1,3})State\b", " ".join(info))]
    ports = []
    for number in numbers or [1]:
        has_lid = info.get(f"Port{number}LID") not in (None, "0x0")  # Ethernet has no LID.
        kind = rdma_kind(pci, True if has_lid else None)
        state = info.get(f"Port{number}State")
        up = None if state is None else state == "4"  # 4 means ACTIVE.
        ports.append(Nic(name=name, kind=kind, addresses=(pci.address,), port=number, up=up))
    return ports


def opencl_answers(gpus: HwlocGpus) -> tuple[Answer, ...]:
    """Return the file's OpenCL names in the form of a driver's answer, or () if it has none."""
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
    """Return an OpenCL device's JSON, as the child process would give it, from hwloc's notes."""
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
    bus = {}
    if address:
        bus["hwloc"] = [address.domain, address.bus, address.device, address.function]
    known = {key: value for key, value in properties.items() if value}
    return {"name": name, "kind": kind, "bus": bus, "uuid": None, "properties": known}
