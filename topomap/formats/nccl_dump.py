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

# PCI class codes
_NVSWITCH = 0x068000
_3D_CONTROLLER = 0x030200


def read_dump(root: Element, notices: Notices) -> "DumpHardware":
    """Return the machine in a parsed dump. Raises FormatError if the file is not a valid dump."""
    if root.find("cpu//gpu") is None:  # A cloud's file of hints has no <gpu>.
        raise FormatError("it is an NCCL topology, not a machine; give it to --locality")
    _keep_first_host(root, notices)
    check_gpu_count(len(root.findall("cpu//gpu")))
    notices.add(
        "partial-dump",
        "an NCCL dump has only its job's devices, and no cores or caches: a CPU counts as a core",
    )
    if not any(cpu.get("affinity") for cpu in root.findall("cpu")):  # NCCL saw no NUMA node
        notices.add("partial-dump", "this NCCL dump names no CPU, so CPU 0 stands for them all")
    try:
        if not _is_in_rank_order(root):
            cause = "a dump's `dev` is NVML's or rocm-smi's index, and its ranks differ"
            notices.add("numbering-uncertain", f"cuda:N and hip:N are uncertain: {cause}")
        return DumpHardware(root)
    except FormatError:
        raise
    except ValueError as error:
        raise FormatError(f"an element has a bad value: {error}") from None


def _keep_first_host(root: Element, notices: Notices) -> None:
    """Remove the other hosts from a dump. Where NVLink joins several, one dump has them all."""
    hosts = list(dict.fromkeys(cpu.get("host_hash") for cpu in root.findall("cpu")))
    if len(hosts) > 1:
        root[:] = [cpu for cpu in root.findall("cpu") if cpu.get("host_hash") == hosts[0]]
        notices.add("partial-dump", f"the dump has {len(hosts)} hosts, and only the first is read")


def _is_in_rank_order(root: Element) -> bool:
    """Return whether the GPUs' ranks rise with their `dev` numbers."""
    gpus = [gpu for gpu in root.findall("cpu//gpu") if int(gpu.get("rank", "-1")) >= 0]
    gpus.sort(key=lambda gpu: int(gpu.get("dev", "0")))
    ranks = [int(gpu.attrib["rank"]) for gpu in gpus]
    return ranks == sorted(ranks)


class DumpHardware:
    """The `Hardware` of a dump, all read at once. Each <cpu> in a dump is a NUMA node."""

    # A dump says nothing of these.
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
        self.nodes = _nodes(masks, self.online)

        self._devices: dict[PciAddress, PciDevice] = {}
        self._links: dict[PciAddress, Link] = {}
        self._names: list[OsDevice] = []
        self._counts = Counter[tuple[PciAddress, PciAddress | None]]()
        self._nics: list[Nic] = []
        for cpu, mask in masks.items():
            self._add(cpu, None, nearby(mask, self.online, self.nodes if mask else ()))
        self.nics = _prefer_data_direct(self._nics)
        self.pci_classes = {address: pci.class_id for address, pci in self._devices.items()}
        self.kernel_names = tuple(
            KernelName(nic.name, "rdma" if nic.port else "net", nic.addresses[0])
            for nic in self.nics
        )
        names = tuple(sorted(self._names, key=lambda name: name.number))
        # In a VM, the GPUs may have links of which none shows where it leads.
        links_are_unknown = root.find("cpu//nvlink") is not None and not self._counts
        self.gpus = HwlocGpus(names, link_counts=None if links_are_unknown else self._counts)

    def _add(self, above: Element, parent: PciDevice | None, place: Nearby) -> None:
        """Add every PCI device below an element, with its link and its NICs."""
        for element in above.findall("pci"):
            address = PciAddress(element.get("busid", ""))
            if address in self._devices:
                continue
            class_code = int(element.get("class") or "0", 16)
            vendor_id = int(element.get("vendor") or "0", 16)
            device_id = int(element.get("device") or "0", 16)
            gpu = element.find("gpu")
            if gpu is not None:
                class_code = class_code or _3D_CONTROLLER
                vendor_id = self._add_gpu(gpu, address) or vendor_id
            device = PciDevice(
                address=address,
                parent=parent.address if parent else None,
                root=parent.root if parent else f"pci{address.domain:04x}:{address.bus:02x}",
                class_id=class_code >> 8,
                vendor_id=vendor_id or None,
                device_id=device_id or None,
                cpus=place.cpus,
                numa_nodes=place.numa_nodes,
                locality=place.locality,
            )
            self._devices[address] = device
            self._links[address] = _link(element)
            for net in element.findall("nic/net"):
                self._nics += _nics(net, device)
            self._add(element, device, place)

    def _add_gpu(self, gpu: Element, address: PciAddress) -> int | None:
        """Add a GPU's links and name. Return its vendor's PCI id, which older dumps lack."""
        for link in (*gpu.findall("nvlink"), *gpu.findall("xgmi")):
            to_switch = int(link.get("tclass") or "0", 16) == _NVSWITCH
            target = None if to_switch else as_address(link.get("target", ""))
            # In a VM, a link can seem to lead back to its own GPU.
            leads_away = to_switch or target not in (None, address)
            if not leads_away:
                continue
            count = int(link.get("count", "0"))
            if 0 < count < 1000:
                self._counts[address, target] += count
        for vendor in reversed(VENDORS):
            if vendor.nccl_attribute in gpu.attrib:
                name = OsDevice(
                    prefix=vendor.hwloc_prefixes[0],
                    number=int(gpu.get("dev", "0")),
                    address=address,
                    info={"gcn": gpu.get("gcn", "")},
                )
                self._names.append(name)
                return vendor.pci_id
        return None

    def pci_device(self, address: PciAddress) -> PciDevice:
        return self._devices[address]

    def ids(self, address: PciAddress) -> tuple[int | None, int | None]:
        device = self.pci_device(address)
        return device.vendor_id, device.device_id

    def link(self, address: PciAddress) -> Link:
        return self._links.get(address, Link())

    def model(self, address: PciAddress) -> str | None:
        return None

    def driver(self, address: PciAddress) -> str | None:
        return None

    def physical_function(self, address: PciAddress) -> PciAddress | None:
        return None

    def interrupt_cpus(self, address: PciAddress) -> Mapping[int, CpuSet]:
        return {}


def _nodes(masks: Mapping[Element, CpuSet], online: CpuSet) -> tuple[NumaNode, ...]:
    """Return the nodes that the <cpu> elements number, or a single node if none has a number."""
    node_cpus: dict[int, CpuSet] = {}
    left = online
    for cpu, mask in masks.items():
        number = int(cpu.get("numaid", "-1"))
        if 0 <= number < NODE_LIMIT and number not in node_cpus:
            node_cpus[number] = mask & left
            left -= mask
    if not node_cpus:
        node_cpus[0] = online
    return tuple(
        NumaNode(
            id=number,
            cpus=node_cpus[number],
            memory_bytes=None,
            memory_kind="ordinary",
            distances={},
        )
        for number in sorted(node_cpus)
    )


def _link(pci: Element) -> Link:
    """Return a device's PCIe link. NCCL writes only the most that both ends allow."""
    match = re.match(r"[0-9]{1,4}(\.[0-9])?", pci.get("link_speed", ""))
    speed = (float(match[0]) or None) if match else None
    width = int(pci.get("link_width") or 0) or None
    return Link(speed=speed, width=width, max_speed=speed, max_width=width)


def _nics(net: Element, pci: PciDevice) -> list[Nic]:
    """Return the NICs of a <net> element. There are several if NCCL has fused them, as in a+b."""
    names = (printable(net.get("name", "")) or str(pci.address)).split("+")
    megabits = min(max(int(net.get("speed") or 0), 0), 10**9)
    rate = megabits / 1000 / len(names) or None

    def nic(name: str, kind: str, port: int | None = None, device: str | None = None) -> Nic:
        return Nic(
            name=name,
            kind=kind,
            addresses=(pci.address,),
            port=port,
            up=True,
            rate=rate,
            device=device,
        )

    if all(re.fullmatch("cxi[0-9]+", name) for name in names):  # These are libfabric's names.
        return [nic(name, "Slingshot", device=name) for name in names]
    # NCCL gives sockets port 0. Its other numbers count on through all of an adapter's functions,
    # so they are not the ports' own.
    if int(net.get("port") or 0):
        return [nic(name, rdma_kind(pci, None), port=1) for name in names]
    return [nic(name, interface_kind(pci, name)) for name in names]


def _prefer_data_direct(nics: list[Nic]) -> tuple[Nic, ...]:
    """Return the NICs, with an adapter's Data Direct path in place of its ordinary one.

    That is the path to a GPU. NCCL lists it under the adapter's name followed by _dma.
    """
    direct = {nic.name.removesuffix("_dma") for nic in nics if nic.name.endswith("_dma")}
    kept = (nic for nic in nics if nic.name not in direct)
    return tuple(nic._replace(name=nic.name.removesuffix("_dma")) for nic in kept)
