"""What the tree and the picture both show: PCI devices, grouped by place and by switch."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from topomap.discovery.machine import Machine
from topomap.model.cpuset import CpuSet
from topomap.model.parts import NumaNode, PciDevice
from topomap.model.paths import switches
from topomap.views.text import counted, size


class Leaf(NamedTuple):
    kind: str  # gpu | accelerator | rdma | net | storage | pci
    name: str
    aliases: tuple[str, ...]
    model: str
    pci: PciDevice
    speed: str  # of its link, or ""
    visible: bool = True
    partitions: int = 0
    memory_bytes: int | None = None
    opencl: tuple[str, ...] = ()  # a GPU's names in OpenCL


class Branch(NamedTuple):
    """A root complex, a switch or a bridge."""

    kind: str
    name: str
    speed: str
    children: list[Branch | Leaf]

    def leaves(self) -> Iterator[Leaf]:
        for child in self.children:
            yield from child.leaves() if isinstance(child, Branch) else [child]


def outline(machine: Machine, everything: bool = False) -> dict[tuple[int, ...], list[Branch]]:
    """The root complexes near each set of nodes. No nodes means unknown."""
    places: dict[tuple[int, ...], list[Branch]] = {}
    branches: dict[tuple[tuple[int, ...], str], Branch] = {}
    for leaf in _leaves(machine, everything):
        nodes = leaf.pci.numa_nodes
        if (nodes, leaf.pci.root) not in branches:
            branches[nodes, leaf.pci.root] = Branch("root", leaf.pci.root, "", [])
            places.setdefault(nodes, []).append(branches[nodes, leaf.pci.root])
        parent = branches[nodes, leaf.pci.root]
        chain = machine.bus.upstream(leaf.pci.address)
        for port in chain[:0:-1] if everything else switches(chain):
            if port.address == leaf.pci.address:
                continue
            name = str(port.address)
            if (nodes, name) not in branches:
                kind = "bridge" if everything else "switch"
                branches[nodes, name] = Branch(kind, name, _speed(machine, port), [])
                parent.children.append(branches[nodes, name])
            parent = branches[nodes, name]
        parent.children.append(leaf)
    if not everything:
        for branch in branches.values():
            branch.children[:] = map(_shortened, branch.children)
    return places


def _shortened(item: Branch | Leaf) -> Branch | Leaf:
    """Skip switches that lead to only one thing."""
    while isinstance(item, Branch) and len(item.children) == 1:
        item = item.children[0]
    return item


def _leaves(machine: Machine, everything: bool) -> Iterator[Leaf]:
    devices = {device.pci: device for device in machine.devices if not device.parent}
    names: dict[object, dict[str, str]] = {}
    for entry in machine.hardware.kernel_names:
        names.setdefault(entry.address, {})[entry.name] = entry.kind
    parents = {pci.parent for pci in machine.pci}
    for pci in machine.pci:
        if device := devices.get(pci.address):
            parts = [d for d in machine.devices if d.parent == device.name]
            known = [d.runtime_name for d in (device, *parts) if d.runtime_name]
            yield Leaf(
                kind=device.kind,
                name=device.name,
                aliases=tuple(known),
                model=device.model or "",
                pci=pci,
                speed=_speed(machine, pci),
                visible=device.visible,
                partitions=len(parts),
                memory_bytes=device.memory_bytes if everything else None,
                opencl=tuple(entry.name for each in (device, *parts) for entry in each.opencl),
            )
            continue
        own = names.get(pci.address, {})
        kind = next((k for k in ("rdma", "net") if k in own.values()), None)
        kind = kind or ("net" if pci.is_network else "storage" if pci.class_id == 0x0108 else None)
        if kind or (everything and pci.address not in parents):
            first, *rest = sorted(own, key=lambda name: own[name] != kind) or [str(pci.address)]
            model = machine.bus.model(pci) or ""
            yield Leaf(kind or "pci", first, tuple(rest), model, pci, _speed(machine, pci))


def _speed(machine: Machine, pci: PciDevice) -> str:
    bandwidth = machine.link(pci.address).bandwidth
    return f"{bandwidth:.{3 if bandwidth >= 100 else 2}g} GB/s" if bandwidth else ""


def fold(items: list[Branch | Leaf]) -> list[Branch | list[Leaf]]:
    """GPUs first, each on its own; then branches; then other devices, identical ones together."""
    groups: dict[object, list[Leaf]] = {}
    for leaf in (item for item in items if isinstance(item, Leaf)):
        same = (leaf.kind, leaf.model, leaf.speed, leaf.pci.cpus)
        groups.setdefault(leaf.name if leaf.kind == "gpu" else same, []).append(leaf)
    gpus = [group for group in groups.values() if group[0].kind == "gpu"]
    others = [group for group in groups.values() if group[0].kind != "gpu"]
    return [*gpus, *(item for item in items if isinstance(item, Branch)), *others]


def brief(names: list[str]) -> str:
    """
    >>> brief(["a", "b"]), brief(["a", "b", "c"])
    ('a b', 'a..c')
    """
    return " ".join(names) if len(names) <= 2 else f"{names[0]}..{names[-1]}"


def numbered(kind: str, numbers: list[int]) -> str:
    return f"{kind}:{CpuSet(numbers)}"


def gpu_list(names: Iterable[str]) -> str:
    """
    >>> gpu_list(["gpu:4", "gpu:0", "gpu:1", "gpu:2"])
    'gpu:0-2,4'
    """
    return numbered("gpu", [int(name.removeprefix("gpu:")) for name in names])


def summary(machine: Machine) -> str:
    counts = {
        "package": len(machine.packages),
        "NUMA node": len(machine.numa_nodes),
        "core": len(machine.cores),
        "CPU": len(machine.cpus),
        "GPU": len(machine.gpus),
    }
    memory = sum(node.memory_bytes or 0 for node in machine.numa_nodes if node.memory_kind != "gpu")
    parts = [counted(count, noun) for noun, count in counts.items() if count]
    return "machine: " + ", ".join([*parts, size(memory)] if memory else parts)


def node_detail(node: NumaNode) -> str:
    if node.memory_kind == "none":
        return "no memory"
    amount = size(node.memory_bytes) if node.memory_bytes else "memory"
    if node.memory_kind == "gpu":
        return f"{amount} of GPU memory"
    amount += f" {node.technology}" if node.technology else ""
    return ", ".join([amount, *memory_speeds(node)])


def memory_speeds(node: NumaNode) -> list[str]:
    bandwidth = [f"{node.bandwidth / 1024:.4g} GiB/s"] if node.bandwidth else []
    return bandwidth + ([f"{node.latency} ns"] if node.latency else [])
