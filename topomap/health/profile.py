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
from topomap.model.parts import PciDevice
from topomap.sysfs.hardware import SysfsHardware
from topomap.sysfs.health import ACS_REDIRECTS

_Readings = dict[Fact, str | float | None]  # None where the recording does not say
GPU, NIC, DRIVE, BRIDGE, OTHER = "GPU", "NIC", "NVMe drive", "PCI bridge", "PCI device"
BUILT_IN = "built-in PCI device"  # a function of the chipset, which firmware may hide
MAIN = (GPU, NIC, DRIVE)
_NVSWITCH_CLASS = 0x0680
_PRESENCE: dict[bool | None, str] = {True: "present", False: "missing"}


class Part(NamedTuple):
    kind: str
    model: str  # the vendor and device ids
    parent: PciAddress | None
    root: str
    path: str  # from the root, in device and function numbers, which firmware does not choose
    facts: Facts


class Profile(NamedTuple):
    layout: Facts
    memory: dict[int, int]  # bytes, by node
    kinds: tuple[str, ...]  # the kinds of part that the recording lists in full
    parts: dict[PciAddress, Part]
    # Between the GPUs whose direct links are known: the kind and the count, or "none".
    links: dict[tuple[PciAddress, PciAddress], tuple[str, int | None]]
    names: dict[PciAddress, str]  # of the cards
    used_ports: frozenset[tuple[PciAddress, int | None]]
    is_virtual: bool


def profile(machine: Machine) -> Profile:
    is_dump = machine.source.whole_switches
    kinds: tuple[str, ...] = (GPU,) if is_dump else (GPU, NIC)
    if isinstance(machine.hardware, SysfsHardware):
        kinds += (DRIVE, BRIDGE, OTHER, BUILT_IN)
    nodes = [node for node in machine.numa_nodes if node.memory_kind != "gpu"]
    names = {a: card.name for a, card in cards_of(machine).items() if card.name != str(a)}
    is_vm = is_virtual(machine)
    return Profile(
        {} if is_dump else _layout(machine),
        {node.id: node.memory_bytes for node in nodes if node.memory_bytes is not None},
        kinds if machine.hardware.pci_classes else (),
        _parts(machine, names, is_vm),
        _links(machine),
        names,
        frozenset((a, nic.port) for nic in network_of(machine).in_use for a in nic.addresses),
        is_vm,
    )


def _layout(machine: Machine) -> Facts:
    """The CPU counts go from cause to effect, because `compare` reports the first that differs."""
    threads = max(map(len, machine.cores))
    layout: Facts = {facts.PACKAGES: len(machine.packages)} if machine.packages else {}
    if threads > 1 or machine.hardware.l3 or machine.packages:
        layout |= {facts.CORES: len(machine.cores), facts.SMT: threads}
    layout[facts.ONLINE_CPUS] = len(machine.cpus)
    if machine.cpu_model:
        layout[facts.PROCESSOR] = machine.cpu_model
    largest: dict[int, int] = {}  # by level
    for cache in machine.caches:
        if cache.size_bytes and cache.kind != "instruction":
            largest[cache.level] = max(largest.get(cache.level, 0), cache.size_bytes)
    if largest:
        sizes = (f"L{level} {largest[level] >> 10} KiB" for level in sorted(largest))
        layout[facts.CACHES] = ", ".join(sizes)
    nodes = machine.numa_nodes
    if any(node.distances or node.memory_bytes for node in nodes):  # a container may mask nodes
        hosts = [node for node in nodes if node.cpus]
        bare = [n for n in nodes if not n.cpus and n.memory_kind in ("ordinary", "special")]
        layout |= {facts.NODES: len(hosts), facts.BARE_NODES: len(bare)}
        layout[facts.NODE_CPUS] = " | ".join(str(node.cpus) for node in hosts)
    return layout


def _parts(machine: Machine, named: Container[PciAddress], is_vm: bool) -> dict[PciAddress, Part]:
    gpus = {gpu.pci: gpu for gpu in machine.gpus if gpu.pci}
    idling, parts = idling_links(machine), {}
    parents = {
        address: machine.hardware.physical_function(address)
        for address in machine.hardware.pci_classes
    }
    virtual = Counter(parents.values())
    ports = _ports(machine)
    inside = {port for gpu in gpus if gpu in parents for port in machine.bus.card_ports(gpu)}
    for address in sorted(address for address, parent in parents.items() if not parent):
        pci = machine.hardware.pci_device(address)  # as firmware has it, without overrides
        kind = GPU if address in gpus else _kind(pci, address in named)
        readings: _Readings = {
            facts.NUMA_NODE: str(CpuSet(pci.numa_nodes)) or "unknown",
            **({} if address in inside else _link(machine, pci, kind, idling)),
            **ports.get(address, {}),
        }
        if kind == GPU and not gpus[address].withheld:
            readings[facts.GPU_ACCESS] = "possible"
        if kind == GPU and (vendor := machine.inventory.owners.get(address)):
            readings[facts.COMPUTE_DRIVER] = _PRESENCE.get(vendor.is_driven(address))
        driver = machine.hardware.driver(address) if kind in MAIN or address in named else None
        if driver is not None:
            readings[facts.DRIVER] = driver or "none"
            if driver:
                readings[facts.DRIVER_VERSION] = machine.health.driver_version(driver)
        if kind in (GPU, NIC) and isinstance(machine.hardware, SysfsHardware):
            readings[facts.VIRTUAL_FUNCTIONS] = virtual[address]
            domain = machine.health.iommu(address)  # DMA-FQ translates as DMA does
            readings[facts.IOMMU] = domain and domain.removesuffix("-FQ")
        if kind == BRIDGE and (control := machine.health.acs_control(address)) is not None:
            readings[facts.ACS] = "on" if control & ACS_REDIRECTS else "off"
        model = (
            f"{pci.vendor_id:04x}:{pci.device_id:04x}" if pci.vendor_id and pci.device_id else ""
        )
        known = {fact: value for fact, value in readings.items() if value is not None}
        parts[address] = Part(kind, model, pci.parent, *_slot(machine, pci, is_vm), known)
    return parts


def _kind(pci: PciDevice, is_named: bool) -> str:
    if pci.is_network or pci.is_bridge or pci.class_id == 0x0108:
        return NIC if pci.is_network else BRIDGE if pci.is_bridge else DRIVE
    return OTHER if pci.parent or is_named or pci.class_id == _NVSWITCH_CLASS else BUILT_IN


def _slot(machine: Machine, pci: PciDevice, is_vm: bool) -> tuple[str, str]:
    """A VM's slots omit the PCI domain, because Hyper-V makes it from a device's instance id."""
    steps = (f"{d.address.device}.{d.address.function}" for d in machine.bus.upstream(pci.address))
    return pci.root.rpartition(":")[2] if is_vm else pci.root, "/".join(steps)


def _link(machine: Machine, pci: PciDevice, kind: str, idling: Container[PciAddress]) -> _Readings:
    """Each link counts once, at the first function of its lower end."""
    is_upper_end = kind == BRIDGE and len(machine.bus.upstream(pci.address)) % 2
    if kind == BUILT_IN or is_upper_end or pci.address.function:
        return {}
    hop = machine.bus.hops(pci.address)[0]
    state = "down" if is_down(machine, pci.address) else "up" if hop.below.width else None
    if kind == OTHER:  # an unknown device may slow or narrow its link when idle
        return {facts.LINK: state}
    readings: _Readings = {facts.LINK: state, facts.LINK_WIDTH: hop.width}
    if hop.lower in idling:
        has_both = hop.below.max_speed and (hop.above.max_speed or not hop.upper)
        return readings | {facts.BEST_LINK_SPEED: hop.possible_speed if has_both else None}
    bandwidth = hop.below.recorded_bandwidth if kind == NIC else None
    return readings | {
        facts.LINK_SPEED: hop.below.speed,
        facts.LINK_BANDWIDTH: bandwidth and round(bandwidth, 1),
    }


def _ports(machine: Machine) -> dict[PciAddress, _Readings]:
    """Each adapter's RDMA ports, or else its interface: a port's interface repeats its state."""
    ports: dict[PciAddress, _Readings] = {}
    has_rdma = {nic.addresses[0] for nic in machine.bus.nics if nic.port}
    counts = Counter(
        nic.addresses[0] for nic in machine.bus.nics if not nic.members and not nic.port
    )
    own_nics = [nic for nic in machine.bus.nics if not nic.members]
    # A container with a network of its own has names for virtual functions at most.
    sees_host = isinstance(machine.hardware, SysfsHardware) and any(
        nic.is_named and not machine.hardware.physical_function(nic.addresses[0])
        for nic in own_nics
    )
    for nic in own_nics:
        own = ports.setdefault(nic.addresses[0], {})
        if sees_host:
            own[facts.RDMA_DEVICE] = _PRESENCE[nic.addresses[0] in has_rdma]
        if nic.port:
            own[facts.FIRMWARE] = machine.health.firmware(nic.name)
        # Several interfaces of one adapter are left out, since only names tell them apart.
        if nic.port or (nic.addresses[0] not in has_rdma and counts[nic.addresses[0]] == 1):
            port = nic.port or None
            own[facts.PORT_TYPE.at(port)] = nic.kind if port and nic.up is not None else None
            own[facts.PORT_STATE.at(port)] = None if nic.up is None else "up" if nic.up else "down"
            own[facts.PORT_RATE.at(port)] = nic.rate if nic.up else None
    return ports


def _links(machine: Machine) -> dict[tuple[PciAddress, PciAddress], tuple[str, int | None]]:
    found = {link.ends: (link.kind, link.width) for link in machine.inventory.peer_links}
    links = {}
    for vendor in (vendor for vendor in machine.inventory.vendors if vendor.knows_links):
        # A container's driver tells only of its own GPUs, and MIG may turn a GPU's links off.
        split = {unit.slot.address for unit in vendor.units if unit.slot.partition is not None}
        lost = {gpu.address for gpu in vendor.gpus if vendor.is_driven(gpu.address) is False}
        unlinked = split.difference(*found) | lost
        gpus = [
            g.pci
            for g in machine.gpus
            if machine.inventory.vendor_of(g) is vendor and not g.withheld
        ]
        for pair in itertools.combinations((a for a in gpus if a and a not in unlinked), 2):
            links[pair] = found.get(frozenset(pair), ("none", 0))
    return links
