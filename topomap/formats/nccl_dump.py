"""Reads what NCCL and RCCL write to NCCL_TOPO_DUMP_FILE."""

import re
from collections import Counter
from collections.abc import Mapping
from xml.etree.ElementTree import Element

from topomap.model.address import PciAddress, as_address
from topomap.model.cpuset import CpuSet
from topomap.model.errors import FormatError, Notices, printable
from topomap.model.hardware import Cgroup, HwlocGpus, OsDevice
from topomap.model.network import Nic, interface_kind, rdma_kind
from topomap.model.parts import (
    MACHINE_CPU_LIMIT,
    NODE_LIMIT,
    Cache,
    KernelName,
    Link,
    Nearby,
    NumaNode,
    PciDevice,
    nearby,
)
from topomap.vendors import VENDORS
from topomap.vendors.classes import check_gpu_count

_NVSWITCH = 0x068000


def read_dump(root: Element, notices: Notices) -> "DumpHardware":
    if root.find("cpu//gpu") is None:  # a cloud's file of hints
        raise FormatError("it is an NCCL topology, not a machine; give it to --locality")
    # Where NVLink joins several hosts, one dump has them all.
    if len(hosts := dict.fromkeys(cpu.get("host_hash") for cpu in root.findall("cpu"))) > 1:
        root[:] = [cpu for cpu in root.findall("cpu") if cpu.get("host_hash") == next(iter(hosts))]
        notices.add("partial-dump", f"the dump has {len(hosts)} hosts, and only the first is read")
    check_gpu_count(len(root.findall("cpu//gpu")))
    notices.add(
        "partial-dump",
        "an NCCL dump has only its job's devices, and no cores or caches: a CPU counts as a core",
    )
    if not any(cpu.get("affinity") for cpu in root.findall("cpu")):  # NCCL saw no NUMA node
        notices.add("partial-dump", "this one names no CPU, so CPU 0 stands for them all")
    try:
        if not _is_in_rank_order(root):
            cause = "a dump's `dev` is NVML's or rocm-smi's index, and its ranks differ"
            notices.add("numbering-uncertain", f"cuda:N and hip:N are uncertain: {cause}")
        return DumpHardware(root)
    except FormatError:
        raise
    except ValueError as error:
        raise FormatError(f"an element has a bad value: {error}") from None


def _is_in_rank_order(root: Element) -> bool:
    gpus = (gpu for gpu in root.findall("cpu//gpu") if int(gpu.get("rank", "-1")) >= 0)
    ranks = [int(gpu.attrib["rank"]) for gpu in sorted(gpus, key=lambda g: int(g.get("dev", "0")))]
    return ranks == sorted(ranks)


class DumpHardware:
    isolated = offline = efficiency = CpuSet()
    packages = dies = l3 = clusters = l2 = tuple[CpuSet, ...]()
    caches: tuple[Cache, ...] = ()
    cpu_model = None
    cgroup = Cgroup()

    def __init__(self, root: Element) -> None:
        masks = {cpu: CpuSet.from_mask(cpu.get("affinity", "")) for cpu in root.findall("cpu")}
        self.online = CpuSet().union(*masks.values()) or CpuSet([0])
        if max(self.online) >= MACHINE_CPU_LIMIT:
            raise FormatError(f"an affinity is past the limit of {MACHINE_CPU_LIMIT} CPUs")
        self.cores = tuple(CpuSet([cpu]) for cpu in self.online)
        nodes, left = dict[int, NumaNode](), self.online
        for cpu, mask in masks.items():
            if 0 <= (number := int(cpu.get("numaid", "-1"))) < NODE_LIMIT and number not in nodes:
                nodes[number] = NumaNode(number, mask & left, None, "ordinary", {})
                left -= mask
        only = NumaNode(0, self.online, None, "ordinary", {})
        self.nodes = tuple(nodes[number] for number in sorted(nodes)) or (only,)

        self._devices: dict[PciAddress, PciDevice] = {}
        self._links: dict[PciAddress, Link] = {}
        self._names: list[OsDevice] = []
        self._counts = Counter[tuple[PciAddress, PciAddress | None]]()
        self._nics: list[Nic] = []
        for cpu, mask in masks.items():
            self._add(cpu, None, nearby(mask, self.online, self.nodes if mask else ()))
        # NCCL adds _dma to an adapter's name for its Data Direct path, which is the one to a GPU.
        direct = {nic.name.removesuffix("_dma") for nic in self._nics if nic.name.endswith("_dma")}
        kept = (nic for nic in self._nics if nic.name not in direct)
        self.nics = tuple(nic._replace(name=nic.name.removesuffix("_dma")) for nic in kept)
        self.pci_classes = {address: pci.class_id for address, pci in self._devices.items()}
        self.kernel_names = tuple(
            KernelName(nic.name, "rdma" if nic.port else "net", nic.addresses[0])
            for nic in self.nics
        )
        names = tuple(sorted(self._names, key=lambda name: name.number))
        are_hidden = root.find("cpu//nvlink") is not None and not self._counts  # as by a VM
        self.gpus = HwlocGpus(names, link_counts=None if are_hidden else self._counts)

    def _add(self, above: Element, parent: PciDevice | None, place: Nearby) -> None:
        for element in above.findall("pci"):
            if (address := PciAddress(element.get("busid", ""))) in self._devices:
                continue
            code, maker, model = (
                int(element.get(k) or "0", 16) for k in ("class", "vendor", "device")
            )
            if (gpu := element.find("gpu")) is not None:
                code, maker = code or 0x030200, self._add_gpu(gpu, address) or maker
            root = parent.root if parent else f"pci{address.domain:04x}:{address.bus:02x}"
            ids = code >> 8, maker or None, model or None
            device = PciDevice(address, parent and parent.address, root, *ids, *place)
            self._devices[address] = device
            # NCCL writes the most that both ends of a link allow.
            speed = re.match(r"[0-9]{1,4}(\.[0-9])?", element.get("link_speed", ""))
            figures = (
                (speed and float(speed[0])) or None,
                int(element.get("link_width") or 0) or None,
            )
            self._links[address] = Link(*figures, *figures)
            self._nics += (nic for net in element.findall("nic/net") for nic in _nics(net, device))
            self._add(element, device, place)

    def _add_gpu(self, gpu: Element, address: PciAddress) -> int | None:
        """Returns its vendor's PCI id, which older dumps lack."""
        for link in (*gpu.findall("nvlink"), *gpu.findall("xgmi")):
            to_switch = int(link.get("tclass") or "0", 16) == _NVSWITCH
            target = None if to_switch else as_address(link.get("target", ""))
            # In a VM, a link can seem to lead back to its own GPU.
            leads_away = to_switch or target not in (None, address)
            if leads_away and 0 < (count := int(link.get("count", "0"))) < 1000:
                self._counts[address, target] += count
        for vendor in reversed(VENDORS):
            if vendor.nccl_attribute in gpu.attrib:
                number, info = int(gpu.get("dev", "0")), {"gcn": gpu.get("gcn", "")}
                self._names.append(OsDevice(vendor.hwloc_prefixes[0], number, address, info))
                return vendor.pci_id
        return None

    def pci_device(self, address: PciAddress) -> PciDevice:
        return self._devices[address]

    def ids(self, address: PciAddress) -> tuple[int | None, int | None]:
        return self.pci_device(address)[4:6]

    def link(self, address: PciAddress) -> Link:
        return self._links.get(address, Link())

    def model(self, address: PciAddress) -> str | None:
        return None

    driver = model

    def physical_function(self, address: PciAddress) -> PciAddress | None:
        return None

    def interrupt_cpus(self, address: PciAddress) -> Mapping[int, CpuSet]:
        return {}


def _nics(net: Element, pci: PciDevice) -> list[Nic]:
    """NCCL gives sockets port 0, counts on through an adapter's functions, and fuses some: a+b."""
    names = (printable(net.get("name", "")) or str(pci.address)).split("+")
    rate = min(max(int(net.get("speed") or 0), 0), 10**9) / 1000 / len(names) or None
    if all(re.fullmatch("cxi[0-9]+", name) for name in names):  # libfabric's names
        return [Nic(n, "Slingshot", (pci.address,), None, True, rate, device=n) for n in names]
    if int(net.get("port") or 0):
        return [Nic(name, rdma_kind(pci, None), (pci.address,), 1, True, rate) for name in names]
    return [
        Nic(name, interface_kind(pci, name), (pci.address,), None, True, rate) for name in names
    ]
