"""The parts of a machine, as plain values."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from topomap.model.address import PciAddress
from topomap.model.cpuset import CpuSet

Locality = Literal["firmware", "single-node", "override", "unknown"]
# A "special" node has no CPUs, and its memory is not known to be ordinary.
MemoryKind = Literal["ordinary", "gpu", "special", "none"]

INFINIBAND = (0x0207, 0x0C06)  # PCI classes

# Twice what Linux can be built for. Work on a machine grows with this number.
MACHINE_CPU_LIMIT = 16384
NODE_LIMIT = 4096  # Linux allows 1024
GPU_LIMIT = 2048  # partitions and other accelerators included
UNKNOWN_DISTANCE = 256  # farther than any NUMA distance that firmware can give


class Cache(NamedTuple):
    """One CPU cache, with the CPUs that share it. A size that is not known is None.

    >>> import topomap
    >>> sorted({cache.level for cache in topomap.load("example").caches})
    [1, 2, 3]
    """

    level: int
    kind: str  # unified | data | instruction
    cpus: CpuSet
    size_bytes: int | None
    line_bytes: int | None = None


class NumaNode(NamedTuple):
    """One NUMA node: its CPUs, its memory, and its distance to each node by id.

    >>> import topomap
    >>> node = topomap.load("example").numa_nodes[0]
    >>> node.id, node.memory_kind, node.distances[0]
    (0, 'ordinary', 10)
    """

    id: int
    cpus: CpuSet
    memory_bytes: int | None
    memory_kind: MemoryKind
    distances: Mapping[int, int]
    # For a node without CPUs: the nodes that firmware names as its best users.
    initiators: tuple[int, ...] = ()
    # For reads from its best users, as firmware states them.
    bandwidth: int | None = None  # MiB/s
    latency: int | None = None  # ns
    technology: str | None = None  # HBM, CXL-DRAM, NVM: what an hwloc file says that it is


class Nearby(NamedTuple):
    """The CPUs and nodes near something. If they are unknown: every online CPU, and no node."""

    cpus: CpuSet
    numa_nodes: tuple[int, ...]
    locality: Locality


class PciDevice(NamedTuple):
    """One PCI function, with its place in the PCI tree and the CPUs and nodes that are near it."""

    address: PciAddress
    parent: PciAddress | None
    root: str  # the root complex, as sysfs names it: pci0000:40
    class_id: int  # class and subclass: 0x0302
    vendor_id: int | None
    device_id: int | None
    cpus: CpuSet
    numa_nodes: tuple[int, ...]
    locality: Locality

    @property
    def nearby(self) -> Nearby:
        return Nearby(self.cpus, self.numa_nodes, self.locality)

    @property
    def is_bridge(self) -> bool:
        return self.class_id in (0x0604, 0x0609)

    @property
    def is_network(self) -> bool:
        return is_network(self.class_id)


class Link(NamedTuple):
    """A PCIe link: GT/s a lane, and lanes. What is not known is None."""

    speed: float | None = None
    width: int | None = None
    max_speed: float | None = None
    max_width: int | None = None
    # hwloc's files keep only the product, in GB/s.
    recorded_bandwidth: float | None = None
    silent: bool = False  # its registers read as all ones: it does not answer, or has no link

    @property
    def bandwidth(self) -> float | None:
        """GB/s in one direction, at the present speed and width."""
        return pcie_bandwidth(self.speed, self.width) or self.recorded_bandwidth


class KernelName(NamedTuple):
    """One of the kernel's names for a PCI device, such as card0 or eth0."""

    name: str
    kind: str  # drm | accel | net | rdma | storage
    address: PciAddress


class PeerLink(NamedTuple):
    """A direct connection between two GPUs."""

    ends: frozenset[PciAddress]
    kind: str  # nvlink | xgmi
    width: int | None = None  # how many links are bonded
    bandwidth: int | None = None  # MB/s in one direction, over all of them


def as_size(value: object) -> int | None:
    """Return a value from a driver or a file as a number of bytes, or None if it cannot be one."""
    return value if type(value) is int and 0 < value < 1 << 63 else None


def is_network(class_id: int) -> bool:
    return class_id >> 8 == 0x02 or class_id in INFINIBAND


def pcie_bandwidth(speed: float | None, width: int | None) -> float | None:
    """Return the GB/s of `width` lanes at `speed` GT/s after line coding, if both are known."""
    if not speed or not width:
        return None
    if speed <= 5:
        coding = 8 / 10  # 8b/10b
    elif speed <= 32:
        coding = 128 / 130  # 128b/130b
    else:
        coding = 242 / 256  # the payload's bytes in each flit
    return speed * width * coding / 8


def disjoint(groups: Iterable[CpuSet]) -> tuple[CpuSet, ...]:
    """Return the groups in order of their lowest CPUs, without any that overlaps an earlier one."""
    kept = []
    taken = CpuSet()
    for group in groups:
        if group and group.isdisjoint(taken):
            kept.append(group)
            taken |= group
    return tuple(sorted(kept, key=lambda cpus: cpus.first))


def caches_by_kind(caches: Iterable[Cache]) -> dict[tuple[str, CpuSet], Cache]:
    """Return the caches that hold data, each under a kind such as "l2" and its CPUs."""
    return {
        (f"l{cache.level}", cache.cpus): cache for cache in caches if cache.kind != "instruction"
    }


def l2_groups(caches: Iterable[Cache]) -> tuple[CpuSet, ...]:
    """Return the CPUs that share each L2 cache."""
    return disjoint(cpus for kind, cpus in caches_by_kind(caches) if kind == "l2")


def positions(groups: Iterable[CpuSet]) -> dict[int, int]:
    """Return, for each CPU, the position of the group that has it."""
    return {cpu: position for position, group in enumerate(groups) for cpu in group}


def nodes_of(cpus: CpuSet, nodes: Iterable[NumaNode]) -> tuple[int, ...]:
    """Return the ids of the nodes that have any of these CPUs."""
    return tuple(node.id for node in nodes if not node.cpus.isdisjoint(cpus))


def nearby(cpus: CpuSet | None, online: CpuSet, nodes: Iterable[NumaNode]) -> Nearby:
    """Return where a device is, given the CPUs that firmware says are near it.

    If firmware names every CPU or none, the place is unknown, unless one node has all the CPUs.
    """
    if cpus and cpus != online:
        return Nearby(cpus, nodes_of(cpus, nodes), "firmware")
    for node in nodes:
        if node.cpus == online:
            return Nearby(online, (node.id,), "single-node")
    return Nearby(online, (), "unknown")


def nearest(origin: NumaNode, nodes: Iterable[NumaNode]) -> list[NumaNode]:
    """Return the nodes at the least distance from `origin`, or all if no distance is known."""
    ranked = [(origin.distances.get(node.id, 1 << 30), node) for node in nodes]
    least = min((distance for distance, _ in ranked), default=0)
    return [node for distance, node in ranked if distance == least]


def cpus_near(origin: NumaNode, nodes: Iterable[NumaNode]) -> CpuSet:
    """Return a node's CPUs or, if it has none, the CPUs of the nodes closest to it."""
    if origin.cpus:
        return origin.cpus
    hosts = [node for node in nodes if node.cpus]
    best = [node for node in hosts if node.id in origin.initiators] or nearest(origin, hosts)
    return CpuSet().union(*(node.cpus for node in best))


def memory_home(node: NumaNode, nodes: Iterable[NumaNode]) -> CpuSet:
    """Return the CPUs that a node of host memory belongs to, if the node has none of its own.

    The set is empty for any other node, and where firmware does not say.
    """
    is_known = node.memory_kind in ("ordinary", "special") and (node.initiators or node.distances)
    return cpus_near(node, nodes) if is_known and not node.cpus else CpuSet()


def distance(
    one: CpuSet, other: CpuSet, nodes: Sequence[NumaNode], groups: Iterable[CpuSet]
) -> tuple[int, bool]:
    """Return how far apart two sets of CPUs are, as a key that sorts the nearest first.

    The key is firmware's least distance between their nodes, and then whether none of `groups`
    has CPUs of both sets.
    """
    origins = [node for node in nodes if node.cpus & one]
    targets = [node for node in nodes if node.cpus & other]
    steps = (
        0 if origin is target else origin.distances.get(target.id, UNKNOWN_DISTANCE)
        for origin in origins
        for target in targets
    )
    share_a_group = any(group & one and group & other for group in groups)
    return min(steps, default=UNKNOWN_DISTANCE), not share_a_group
