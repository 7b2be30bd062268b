"""The machine as a networkx tree."""

from __future__ import annotations

from typing import TYPE_CHECKING

import networkx

from topomap.discovery.hierarchy import Hierarchy
from topomap.model.cpuset import CpuSet
from topomap.model.parts import PciDevice, caches_by_kind

if TYPE_CHECKING:
    from topomap.discovery.machine import Machine


def build_tree(machine: Machine) -> networkx.DiGraph[str]:
    tree: networkx.DiGraph[str] = networkx.DiGraph()
    hierarchy = Hierarchy(machine)
    tree.add_node("machine", kind="machine", cpus=str(machine.cpus))
    _add_processors(tree, machine, hierarchy)
    _add_pci(tree, machine, hierarchy)
    _add_devices(tree, machine)
    return tree


def _add(tree: networkx.DiGraph[str], parent: str, name: str, /, **facts: object) -> None:
    """File formats have numbers and text, and no null."""
    known = {key: value for key, value in facts.items() if value is not None}
    tree.add_node(name, **{k: v if isinstance(v, int) else str(v) for k, v in known.items()})
    tree.add_edge(parent, name)


def _add_processors(tree: networkx.DiGraph[str], machine: Machine, hierarchy: Hierarchy) -> None:
    caches, nodes = caches_by_kind(machine.caches), {node.id: node for node in machine.numa_nodes}
    for part, parent in hierarchy.parents.items():
        facts: dict[str, object] = {}
        if part.kind == "numa":
            names = ("memory_bytes", "memory_kind", "bandwidth", "latency", "technology")
            facts = {name: getattr(nodes[part.number], name) for name in names}
        elif cache := caches.get((part.kind, part.cpus)):
            facts = {"size_bytes": cache.size_bytes, "line_bytes": cache.line_bytes}
        _add(tree, parent.name, part.name, kind=part.kind, cpus=part.cpus, **facts)


def _add_pci(tree: networkx.DiGraph[str], machine: Machine, hierarchy: Hierarchy) -> None:
    roots: dict[str, list[PciDevice]] = {}
    for pci in machine.pci:
        roots.setdefault(pci.root, []).append(pci)
    for root, below in roots.items():
        known = [pci for pci in below if pci.locality != "unknown"]
        cpus = CpuSet().union(*(pci.cpus for pci in known))
        home, nodes = hierarchy.home(cpus).name, {n for pci in known for n in pci.numa_nodes}
        if not cpus and len(nodes) == 1:  # Its node's CPUs are offline.
            home = f"numa:{nodes.pop()}"
        _add(tree, home, root, kind="root", cpus=cpus if known else machine.cpus)
    tree.add_nodes_from(str(pci.address) for pci in machine.pci)
    for pci in machine.pci:
        name, parent = str(pci.address), str(pci.parent)
        # Links in a damaged copy can make devices each other's parents.
        if parent not in tree or parent in {name, *networkx.descendants(tree, name)}:
            parent = pci.root
        facts = {"cpus": pci.cpus, "locality": pci.locality, "class_id": pci.class_id}
        _add(tree, parent, name, kind="bridge" if pci.is_bridge else "pci", **facts)


def _add_devices(tree: networkx.DiGraph[str], machine: Machine) -> None:
    for device in machine.devices:
        facts = {key: getattr(device, key) for key in ("cpus", "locality", "model", "memory_bytes")}
        names = [entry.name for entry in device.opencl]
        parent = device.parent or (str(device.pci) if str(device.pci) in tree else "machine")
        kind = "opencl" if device.name in names else device.kind
        _add(tree, parent, device.name, kind=kind, **facts)
        for name in (name for name in names if name != device.name):
            _add(tree, device.name, name, kind="opencl", **facts)
    for entry in machine.hardware.kernel_names:
        if entry.name not in tree and (pci := tree.nodes.get(str(entry.address))):
            facts = {key: pci[key] for key in ("cpus", "locality")}
            _add(tree, str(entry.address), entry.name, kind=entry.kind, **facts)
