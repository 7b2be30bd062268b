"""What healthy twins have in common: a machine's hardware, less all that varies by chance."""

import itertools
from collections import Counter
from collections.abc import Container
from typing import NamedTuple

from topomap.decision.nics import network_of
from topomap.discovery.machine import Machine
from topomap.health import facts
from topomap.health.facts import Fact, Facts
from topomap.health.findings import cards_of
from topomap.health.pcie import idling_links, is_down, is_virtual
from topomap.model.address import PciAddress
from topomap.model.cpuset import CpuSet
from topomap.model.device import Device
from topomap.model.network import Nic
from topomap.model.parts import PciDevice
from topomap.sysfs.hardware import SysfsHardware
from topomap.sysfs.health import ACS_REDIRECTS

# The kinds of part.
GPU = "GPU"
NIC = "NIC"
DRIVE = "NVMe drive"
BRIDGE = "PCI bridge"
OTHER = "PCI device"
BUILT_IN = "built-in PCI device"  # A function of the chipset, which firmware may hide.
MAIN = (GPU, NIC, DRIVE)

_NVME_CLASS = 0x0108
_NVSWITCH_CLASS = 0x0680
_PRESENCE: dict[bool | None, str] = {True: "present", False: "missing"}

_Readings = dict[Fact, str | float | None]  # A value is None where the recording does not say.
Ends = tuple[PciAddress, PciAddress]


class Part(NamedTuple):
    """One PCI function."""

    kind: str
    model: str  # The vendor and device ids.
    parent: PciAddress | None
    root: str
    path: str  # The way from the root in device and function numbers, which firmware cannot choose.
    facts: Facts


class DirectLink(NamedTuple):
    """The NVLink or xGMI between two GPUs."""

    kind: str  # nvlink | xgmi | none
    width: int | None  # How many links are bonded, if that is known.


class Profile(NamedTuple):
    """All that `diff` compares of one machine."""

    layout: Facts
    memory: dict[int, int]  # The bytes of each node.
    kinds: tuple[str, ...]  # The kinds of part that the recording lists in full.
    parts: dict[PciAddress, Part]
    links: dict[Ends, DirectLink]  # For each pair of the GPUs whose direct links are known.
    names: dict[PciAddress, str]  # The names of the cards.
    used_ports: frozenset[tuple[PciAddress, int | None]]  # The NIC ports that the GPUs would use.
    is_virtual: bool


def profile(machine: Machine) -> Profile:
    """Return what a machine should have in common with a healthy twin."""
    is_nccl_dump = machine.source.whole_switches
    kinds: tuple[str, ...] = (GPU,) if is_nccl_dump else (GPU, NIC)
    if isinstance(machine.hardware, SysfsHardware):
        kinds += (DRIVE, BRIDGE, OTHER, BUILT_IN)
    nodes = [node for node in machine.numa_nodes if node.memory_kind != "gpu"]
    cards = cards_of(machine)
    names = {address: card.name for address, card in cards.items() if card.name != str(address)}
    is_vm = is_virtual(machine)
    return Profile(
        layout={} if is_nccl_dump else _layout(machine),
        memory={node.id: node.memory_bytes for node in nodes if node.memory_bytes is not None},
        kinds=kinds if machine.hardware.pci_classes else (),
        parts=_parts(machine, names, is_vm),
        links=_direct_links(machine),
        names=names,
        used_ports=frozenset(
            (address, nic.port) for nic in network_of(machine).in_use for address in nic.addresses
        ),
        is_virtual=is_vm,
    )


def _layout(machine: Machine) -> Facts:
    """Return the facts about a machine's CPUs, caches and NUMA nodes.

    The CPU counts go from cause to effect, because `compare` reports the first that differs.
    """
    threads = max(map(len, machine.cores))
    layout: Facts = {facts.PACKAGES: len(machine.packages)} if machine.packages else {}
    if threads > 1 or machine.hardware.l3 or machine.packages:
        layout |= {facts.CORES: len(machine.cores), facts.SMT: threads}
    layout[facts.ONLINE_CPUS] = len(machine.cpus)
    if machine.cpu_model:
        layout[facts.PROCESSOR] = machine.cpu_model
    if caches := _largest_caches(machine):
        layout[facts.CACHES] = caches
    nodes = machine.numa_nodes
    if any(node.distances or node.memory_bytes for node in nodes):  # A container may mask nodes.
        with_cpus = [node for node in nodes if node.cpus]
        bare = [n for n in nodes if not n.cpus and n.memory_kind in ("ordinary", "special")]
        layout |= {facts.NODES: len(with_cpus), facts.BARE_NODES: len(bare)}
        layout[facts.NODE_CPUS] = " | ".join(str(node.cpus) for node in with_cpus)
    return layout


def _largest_caches(machine: Machine) -> str:
    """Return the size of the largest data cache at each level, as "L1 48 KiB, L2 1024 KiB"."""
    largest: dict[int, int] = {}
    for cache in machine.caches:
        if cache.size_bytes and cache.kind != "instruction":
            largest[cache.level] = max(largest.get(cache.level, 0), cache.size_bytes)
    return ", ".join(f"L{level} {largest[level] >> 10} KiB" for level in sorted(largest))


def _parts(machine: Machine, named: Container[PciAddress], is_vm: bool) -> dict[PciAddress, Part]:
    """Return every PCI function but the virtual ones. `named` has the cards that have names."""
    hardware = machine.hardware
    gpus = {gpu.pci: gpu for gpu in machine.gpus if gpu.pci}
    idling = idling_links(machine)
    physical_of = {address: hardware.physical_function(address) for address in hardware.pci_classes}
    virtual_counts = Counter(physical_of.values())
    adapters = _adapter_readings(machine)
    inside_cards = {
        port for gpu in gpus if gpu in physical_of for port in machine.bus.card_ports(gpu)
    }
    parts = {}
    for address in sorted(address for address, physical in physical_of.items() if not physical):
        pci = hardware.pci_device(address)  # This is as firmware has it, without overrides.
        kind = GPU if address in gpus else _kind(pci, address in named)
        readings: _Readings = {facts.NUMA_NODE: str(CpuSet(pci.numa_nodes)) or "unknown"}
        if address not in inside_cards:
            readings |= _link_readings(machine, pci, kind, idling)
        readings |= adapters.get(address, {})
        if kind == GPU:
            readings |= _gpu_readings(machine, gpus[address], address)
        if kind in MAIN or address in named:
            readings |= _driver_readings(machine, address)
        if kind in (GPU, NIC) and isinstance(hardware, SysfsHardware):
            readings[facts.VIRTUAL_FUNCTIONS] = virtual_counts[address]
            if (domain := machine.health.iommu(address)) is not None:
                readings[facts.IOMMU] = domain.removesuffix("-FQ")  # DMA-FQ translates as DMA does.
        if kind == BRIDGE:
            control = machine.health.acs_control(address)
            if control is not None:
                readings[facts.ACS] = "on" if control & ACS_REDIRECTS else "off"
        root, path = _slot(machine, pci, is_vm)
        parts[address] = Part(
            kind=kind,
            model=_model(pci),
            parent=pci.parent,
            root=root,
            path=path,
            facts={fact: value for fact, value in readings.items() if value is not None},
        )
    return parts


def _kind(pci: PciDevice, is_named: bool) -> str:
    """Return the kind of a part that is not a GPU."""
    if pci.is_network:
        return NIC
    if pci.is_bridge:
        return BRIDGE
    if pci.class_id == _NVME_CLASS:
        return DRIVE
    if pci.parent or is_named or pci.class_id == _NVSWITCH_CLASS:
        return OTHER
    return BUILT_IN


def _model(pci: PciDevice) -> str:
    """Return the vendor and device ids as "10de:2330", or "" if they are not known."""
    return f"{pci.vendor_id:04x}:{pci.device_id:04x}" if pci.vendor_id and pci.device_id else ""


def _slot(machine: Machine, pci: PciDevice, is_vm: bool) -> tuple[str, str]:
    """Return the `root` and the `path` of a part.

    A VM's roots omit the PCI domain, because Hyper-V makes it from a device's instance id.
    """
    root = pci.root.rpartition(":")[2] if is_vm else pci.root
    chain = (step.address for step in machine.bus.upstream(pci.address))
    return root, "/".join(f"{address.device}.{address.function}" for address in chain)


def _gpu_readings(machine: Machine, gpu: Device, address: PciAddress) -> _Readings:
    """Return whether a GPU can be opened, and whether its compute driver has it."""
    readings: _Readings = {}
    if not gpu.withheld:
        readings[facts.GPU_ACCESS] = "possible"
    if vendor := machine.inventory.owners.get(address):
        readings[facts.COMPUTE_DRIVER] = _PRESENCE.get(vendor.is_driven(address))
    return readings


def _driver_readings(machine: Machine, address: PciAddress) -> _Readings:
    """Return a part's kernel driver and that driver's version."""
    driver = machine.hardware.driver(address)
    if driver is None:
        return {}
    if not driver:
        return {facts.DRIVER: "none"}
    return {facts.DRIVER: driver, facts.DRIVER_VERSION: machine.health.driver_version(driver)}


def _link_readings(
    machine: Machine, pci: PciDevice, kind: str, idling: Container[PciAddress]
) -> _Readings:
    """Return the state, the width and the speed of the PCIe link above a part.

    Each link counts once, at the first function of its lower end.
    """
    is_upper_end = kind == BRIDGE and len(machine.bus.upstream(pci.address)) % 2 == 1
    if kind == BUILT_IN or is_upper_end or pci.address.function:
        return {}
    hop = machine.bus.hops(pci.address)[0]
    readings: _Readings = {}
    if is_down(machine, pci.address):
        readings[facts.LINK] = "down"
    elif hop.below.width:
        readings[facts.LINK] = "up"
    if kind == OTHER:  # An unknown device may slow or narrow its link when it is idle.
        return readings
    readings[facts.LINK_WIDTH] = hop.width
    if hop.lower in idling:
        knows_both_ends = hop.below.max_speed and (hop.above.max_speed or not hop.upper)
        if knows_both_ends:
            readings[facts.BEST_LINK_SPEED] = hop.possible_speed
        return readings
    readings[facts.LINK_SPEED] = hop.below.speed
    if kind == NIC and hop.below.recorded_bandwidth is not None:
        readings[facts.LINK_BANDWIDTH] = round(hop.below.recorded_bandwidth, 1)
    return readings


def _adapter_readings(machine: Machine) -> dict[PciAddress, _Readings]:
    """Return the facts about each network adapter's RDMA ports, or else about its interface.

    The interface of an RDMA port is left out, since it repeats the port's state.
    """
    nics = [nic for nic in machine.bus.nics if not nic.members]
    with_rdma = {nic.addresses[0] for nic in machine.bus.nics if nic.port}
    interface_counts = Counter(nic.addresses[0] for nic in nics if not nic.port)
    # A container with a network of its own has names for virtual functions at most.
    sees_host = isinstance(machine.hardware, SysfsHardware) and any(
        nic.is_named and not machine.hardware.physical_function(nic.addresses[0]) for nic in nics
    )
    adapters: dict[PciAddress, _Readings] = {}
    for nic in nics:
        address = nic.addresses[0]
        readings = adapters.setdefault(address, {})
        if sees_host:
            readings[facts.RDMA_DEVICE] = _PRESENCE[address in with_rdma]
        if nic.port:
            readings[facts.FIRMWARE] = machine.health.firmware(nic.name)
        # Several interfaces of one adapter are left out, since only names tell them apart.
        is_only_interface = address not in with_rdma and interface_counts[address] == 1
        if nic.port or is_only_interface:
            readings |= _port_readings(nic)
    return adapters


def _port_readings(nic: Nic) -> _Readings:
    """Return the type, the state and the rate of an RDMA port or of an interface."""
    port = nic.port or None
    state = None
    if nic.up is not None:
        state = "up" if nic.up else "down"
    return {
        facts.PORT_TYPE.at(port): nic.kind if port and state else None,
        facts.PORT_STATE.at(port): state,
        facts.PORT_RATE.at(port): nic.rate if nic.up else None,
    }


def _direct_links(machine: Machine) -> dict[Ends, DirectLink]:
    """Return the link, or the lack of one, between every two GPUs whose links are known."""
    inventory = machine.inventory
    found = {link.ends: DirectLink(link.kind, link.width) for link in inventory.peer_links}
    links = {}
    for vendor in inventory.vendors:
        if not vendor.knows_links:
            continue
        # MIG may turn a GPU's links off.
        split = {unit.slot.address for unit in vendor.units if unit.slot.partition is not None}
        undriven = {gpu.address for gpu in vendor.gpus if vendor.is_driven(gpu.address) is False}
        unknown = split.difference(*found) | undriven
        # A container's driver tells only of the container's own GPUs.
        gpus = [g for g in machine.gpus if inventory.vendor_of(g) is vendor and not g.withheld]
        addresses = [gpu.pci for gpu in gpus if gpu.pci and gpu.pci not in unknown]
        for ends in itertools.combinations(addresses, 2):
            links[ends] = found.get(frozenset(ends), DirectLink("none", 0))
    return links
