"""The machine as a networkx tree."""

from __future__ import annotations

import networkx

from topomap.discovery.hierarchy import Hierarchy
from topomap.discovery.topology import Topology
from topomap.model.cpuset import CpuSet
from topomap.model.parts import PciDevice, caches_by_kind


def build_tree(machine: Topology) -> networkx.DiGraph[str]:
    """Return the tree of `Machine.tree`."""
    tree: networkx.DiGraph[str] = networkx.DiGraph()
    hierarchy = Hierarchy(machine)
    tree.add_node("machine", kind="machine", cpus=str(machine.cpus))
    _add_processors(tree, machine, hierarchy)
    _add_pci(tree, machine, hierarchy)
    _add_devices(tree, machine)
    return tree


def _add(tree: networkx.DiGraph[str], parent: str, name: str, /, **facts: object) -> None:
    """Add a node below `parent`.

    Facts that are None are dropped, and all but integers become text, as GraphML needs.
    """
    known = {key: value for key, value in facts.items() if value is not None}
    tree.add_node(name, **{k: v if isinstance(v, int) else str(v) for k, v in known.items()})
    tree.add_edge(parent, name)


def _add_processors(tree: networkx.DiGraph[str], machine: Topology, hierarchy: Hierarchy) -> None:
    caches = caches_by_kind(machine.caches)
    nodes = {node.id: node for node in machine.numa_nodes}
    for part, parent in hierarchy.parents.items():
        facts: dict[str, object] = {}
        if part.kind == "numa":
            names = ("memory_bytes", "memory_kind", "bandwidth", "latency", "technology")
            facts = {name: getattr(nodes[part.number], name) for name in names}
        elif cache := caches.get((part.kind, part.cpus)):
            facts = {"size_bytes": cache.size_bytes, "line_bytes": cache.line_bytes}
        _add(tree, parent.name, part.name, kind=part.kind, cpus=part.cpus, **facts)


def _add_pci(tree: networkx.DiGraph[str], machine: Topology, hierarchy: Hierarchy) -> None:
    roots: dict[str, list[PciDevice]] = {}
    for pci in machine.pci:
        roots.setdefault(pci.root, []).append(pci)
    for root, below in roots.items():
        known = [pci for pci in below if pci.locality != "unknown"]
        cpus = CpuSet().union(*(pci.cpus for pci in known))
        parent = hierarchy.home(cpus).name
        nodes = {node for pci in known for node in pci.numa_nodes}
        if not cpus and len(nodes) == 1:  # The CPUs of the root's node are offline.
            parent = f"numa:{nodes.pop()}"
        _add(tree, parent, root, kind="root", cpus=cpus if known else machine.cpus)
    tree.add_nodes_from(str(pci.address) for pci in machine.pci)
    for pci in machine.pci:
        name = str(pci.address)
        parent = str(pci.parent)
        # Links in a damaged copy can make devices each other's parents.
        if parent not in tree or parent in {name, *networkx.descendants(tree, name)}:
            parent = pci.root
        facts = {"cpus": pci.cpus, "locality": pci.locality, "class_id": pci.class_id}
        _add(tree, parent, name, kind="bridge" if pci.is_bridge else "pci", **facts)


def _add_devices(tree: networkx.DiGraph[str], machine: Topology) -> None:
    """Add the GPUs and accelerators, their OpenCL names, and the kernel's names for devices."""
    for device in machine.devices:
        facts = {key: getattr(device, key) for key in ("cpus", "locality", "model", "memory_bytes")}
        names = [entry.name for entry in device.opencl]
        place = str(device.pci) if str(device.pci) in tree else "machine"
        parent = device.parent or place
        # A device that has no name but its OpenCL name gets one node, and not two.
        kind = "opencl" if device.name in names else device.kind
        _add(tree, parent, device.name, kind=kind, **facts)
        for name in names:
            if name != device.name:
                _add(tree, device.name, name, kind="opencl", **facts)
    for entry in machine.hardware.kernel_names:
        pci = tree.nodes.get(str(entry.address))
        if pci and entry.name not in tree:
            facts = {key: pci[key] for key in ("cpus", "locality")}
            _add(tree, str(entry.address), entry.name, kind=entry.kind, **facts)
