"""What the tree and the picture both show: PCI devices, grouped by place and by switch."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from topomap.discovery.machine import Machine
from topomap.model.cpuset import CpuSet
from topomap.model.device import Device
from topomap.model.parts import NumaNode, PciDevice
from topomap.model.paths import switches
from topomap.views.text import counted, size

_NVME_CLASS = 0x0108


class Leaf(NamedTuple):
    """A device at the end of a PCI path."""

    kind: str  # gpu | accelerator | rdma | net | storage | pci
    name: str
    aliases: tuple[str, ...]
    model: str
    pci: PciDevice
    speed: str  # The bandwidth of the device's link, or "" if that is not known.
    visible: bool = True
    partitions: int = 0
    memory_bytes: int | None = None
    opencl: tuple[str, ...] = ()  # A GPU's names in OpenCL.


class Branch(NamedTuple):
    """A root complex, a switch or a bridge."""

    kind: str
    name: str
    speed: str
    children: list[Branch | Leaf]

    def leaves(self) -> Iterator[Leaf]:
        """Yield every device below this branch."""
        for child in self.children:
            if isinstance(child, Branch):
                yield from child.leaves()
            else:
                yield child


def outline(machine: Machine, everything: bool = False) -> dict[tuple[int, ...], list[Branch]]:
    """Return the root complexes by their NUMA nodes. The key `()` has those of unknown place.

    With `everything` they hold every bridge and device, and otherwise only the switches that
    branch, the GPUs, the NICs and the drives.
    """
    places: dict[tuple[int, ...], list[Branch]] = {}
    branches: dict[tuple[tuple[int, ...], str], Branch] = {}
    for leaf in _leaves(machine, everything):
        nodes = leaf.pci.numa_nodes
        root = leaf.pci.root
        if (nodes, root) not in branches:
            branches[nodes, root] = Branch(kind="root", name=root, speed="", children=[])
            places.setdefault(nodes, []).append(branches[nodes, root])
        parent = branches[nodes, root]
        chain = machine.bus.upstream(leaf.pci.address)
        ports_from_top = chain[::-1] if everything else switches(chain)
        for port in ports_from_top:
            if port.address == leaf.pci.address:
                continue
            name = str(port.address)
            if (nodes, name) not in branches:
                kind = "bridge" if everything else "switch"
                speed = _speed(machine, port)
                branches[nodes, name] = Branch(kind=kind, name=name, speed=speed, children=[])
                parent.children.append(branches[nodes, name])
            parent = branches[nodes, name]
        parent.children.append(leaf)
    if not everything:
        for branch in branches.values():
            branch.children[:] = map(_shortened, branch.children)
    return places


def _shortened(item: Branch | Leaf) -> Branch | Leaf:
    """Return an item, or if it is a switch that leads to only one thing, that thing."""
    while isinstance(item, Branch) and len(item.children) == 1:
        item = item.children[0]
    return item


def _leaves(machine: Machine, everything: bool) -> Iterator[Leaf]:
    """Yield the GPUs, accelerators, NICs and drives, and with `everything` all other devices."""
    devices = {device.pci: device for device in machine.devices if not device.parent}
    kernel_names: dict[object, dict[str, str]] = {}  # For each address, the kind of each name.
    for entry in machine.hardware.kernel_names:
        kernel_names.setdefault(entry.address, {})[entry.name] = entry.kind
    parents = {pci.parent for pci in machine.pci}
    for pci in machine.pci:
        if device := devices.get(pci.address):
            yield _device_leaf(machine, device, pci, everything)
            continue
        kind_of = kernel_names.get(pci.address, {})
        kind = _io_kind(pci, kind_of.values())
        if kind or (everything and pci.address not in parents):
            # A name of the device's own kind comes first, as mlx5_0 does before ib0.
            names = sorted(kind_of, key=lambda name: kind_of[name] != kind) or [str(pci.address)]
            yield Leaf(
                kind=kind or "pci",
                name=names[0],
                aliases=tuple(names[1:]),
                model=machine.bus.model(pci) or "",
                pci=pci,
                speed=_speed(machine, pci),
            )


def _device_leaf(machine: Machine, device: Device, pci: PciDevice, everything: bool) -> Leaf:
    """Return the leaf of a GPU or an accelerator, which stands for its partitions too."""
    partitions = [other for other in machine.devices if other.parent == device.name]
    units = (device, *partitions)
    return Leaf(
        kind=device.kind,
        name=device.name,
        aliases=tuple(unit.runtime_name for unit in units if unit.runtime_name),
        model=device.model or "",
        pci=pci,
        speed=_speed(machine, pci),
        visible=device.visible,
        partitions=len(partitions),
        memory_bytes=device.memory_bytes if everything else None,
        opencl=tuple(entry.name for unit in units for entry in unit.opencl),
    )


def _io_kind(pci: PciDevice, name_kinds: Collection[str]) -> str | None:
    """Return a NIC's or a drive's kind, from its class and its kernel names. Others have none."""
    if "rdma" in name_kinds:
        return "rdma"
    if "net" in name_kinds or pci.is_network:
        return "net"
    return "storage" if pci.class_id == _NVME_CLASS else None


def _speed(machine: Machine, pci: PciDevice) -> str:
    bandwidth = machine.link(pci.address).bandwidth
    if not bandwidth:
        return ""
    digits = 3 if bandwidth >= 100 else 2
    return f"{bandwidth:.{digits}g} GB/s"


def fold(items: list[Branch | Leaf]) -> list[Branch | list[Leaf]]:
    """Return the items in the order in which they are shown, with the leaves in groups.

    The GPUs come first, each on its own; then the branches; then the other devices, with identical
    ones together.
    """
    branches = []
    groups: dict[object, list[Leaf]] = {}
    for item in items:
        if isinstance(item, Branch):
            branches.append(item)
        elif item.kind == "gpu":
            groups.setdefault(item.name, []).append(item)
        else:
            groups.setdefault((item.kind, item.model, item.speed, item.pci.cpus), []).append(item)
    gpus = [group for group in groups.values() if group[0].kind == "gpu"]
    others = [group for group in groups.values() if group[0].kind != "gpu"]
    return [*gpus, *branches, *others]


def brief(names: list[str]) -> str:
    """Return up to two names in full, and of more only the first and the last.

    >>> brief(["a", "b"]), brief(["a", "b", "c"])
    ('a b', 'a..c')
    """
    return " ".join(names) if len(names) <= 2 else f"{names[0]}..{names[-1]}"


def numbered(kind: str, numbers: list[int]) -> str:
    """Return one name for several parts of a kind, such as "l3:0-3"."""
    return f"{kind}:{CpuSet(numbers)}"


def gpu_list(names: Iterable[str]) -> str:
    """Return one name for several GPUs.

    >>> gpu_list(["gpu:4", "gpu:0", "gpu:1", "gpu:2"])
    'gpu:0-2,4'
    """
    return numbered("gpu", [int(name.removeprefix("gpu:")) for name in names])


def summary(machine: Machine) -> str:
    """Return a line that counts the machine's packages, nodes, cores, CPUs, GPUs and memory."""
    counts = {
        "package": len(machine.packages),
        "NUMA node": len(machine.numa_nodes),
        "core": len(machine.cores),
        "CPU": len(machine.cpus),
        "GPU": len(machine.gpus),
    }
    memory = sum(node.memory_bytes or 0 for node in machine.numa_nodes if node.memory_kind != "gpu")
    parts = [counted(count, noun) for noun, count in counts.items() if count]
    if memory:
        parts.append(size(memory))
    return "machine: " + ", ".join(parts)


def node_detail(node: NumaNode) -> str:
    """Return the size, the kind and the speed of a NUMA node's memory, as far as they are known."""
    if node.memory_kind == "none":
        return "no memory"
    amount = size(node.memory_bytes) if node.memory_bytes else "memory"
    if node.memory_kind == "gpu":
        return f"{amount} of GPU memory"
    if node.technology:
        amount += f" {node.technology}"
    return ", ".join([amount, *memory_speeds(node)])


def memory_speeds(node: NumaNode) -> list[str]:
    """Return the bandwidth and the latency of a node's memory, each if it is known."""
    speeds = []
    if node.bandwidth:
        speeds.append(f"{node.bandwidth / 1024:.4g} GiB/s")
    if node.latency:
        speeds.append(f"{node.latency} ns")
    return speeds
