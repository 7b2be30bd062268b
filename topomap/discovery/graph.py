"""The machine as a networkx graph."""

from __future__ import annotations

from collections.abc import Iterable

import networkx

from topomap.discovery.topology import Topology
from topomap.model.cpuset import CpuSet
from topomap.model.parts import memory_home


def build_graph(machine: Topology) -> networkx.Graph[str]:
    """Return the graph of `Machine.graph`."""
    graph: networkx.Graph[str] = networkx.Graph()
    core_of = _add_processors(graph, machine)
    _add_pci(graph, machine)
    _add_devices(graph, machine, core_of)
    return graph


def _add_processors(graph: networkx.Graph[str], machine: Topology) -> dict[int, str]:
    """Add packages, nodes, L3s, cores and CPUs. Return the name of each CPU's core."""
    graph.add_node("machine", kind="machine", cpus=machine.cpus)

    def add(
        kind: str, groups: Iterable[tuple[int, CpuSet]], *above: dict[int, str]
    ) -> dict[int, str]:
        """Add numbered parts below the levels `above`. Return the name of each CPU's part."""
        owners = {}
        for number, cpus in groups:
            name = f"{kind}:{number}"
            graph.add_node(name, kind=kind, cpus=cpus)
            parents = sorted({level[cpu] for level in above for cpu in cpus if cpu in level})
            graph.add_edges_from(((p, name) for p in parents or ["machine"]), kind="contains")
            owners.update(dict.fromkeys(cpus, name))
        return owners

    packages = add("package", enumerate(machine.packages))
    nodes = add("numa", ((node.id, node.cpus) for node in machine.numa_nodes), packages)
    l3 = add("l3", enumerate(machine.hardware.l3), nodes)
    cores = add("core", enumerate(machine.cores), packages | nodes, l3)
    add("cpu", ((cpu, CpuSet([cpu])) for cpu in machine.cpus), cores)
    for node in machine.numa_nodes:
        facts = ("memory_bytes", "memory_kind", "bandwidth", "latency", "technology")
        name = f"numa:{node.id}"
        graph.add_node(name, **{fact: getattr(node, fact) for fact in facts})
        near = (cores[cpu] for cpu in memory_home(node, machine.numa_nodes))
        graph.add_edges_from(((name, core) for core in near), kind="near")
    return cores


def _add_pci(graph: networkx.Graph[str], machine: Topology) -> None:
    for pci in machine.pci:
        kind = "bridge" if pci.is_bridge else "pci"
        graph.add_node(str(pci.address), kind=kind, cpus=pci.cpus, class_id=pci.class_id)
        graph.add_node(pci.root, kind="root")
        graph.add_edge(str(pci.parent or pci.root), str(pci.address), kind="pci")
        graph.add_edges_from(((pci.root, f"numa:{n}") for n in pci.numa_nodes), kind="local")
        if not pci.numa_nodes:
            graph.add_edge("machine", pci.root, kind="contains")
    for entry in machine.hardware.kernel_names:
        if entry.name not in graph and str(entry.address) in graph:
            graph.add_node(entry.name, kind=entry.kind)
            graph.add_edge(entry.name, str(entry.address), kind="is")


def _add_devices(graph: networkx.Graph[str], machine: Topology, core_of: dict[int, str]) -> None:
    for device in machine.devices:
        names = {device.name: device.kind} | {entry.name: "opencl" for entry in device.opencl}
        known = device.locality != "unknown"
        cores = dict.fromkeys(core_of[cpu] for cpu in device.cpus) if known else {}
        for name, kind in names.items():
            graph.add_node(name, kind=kind, cpus=device.cpus, locality=device.locality)
            graph.add_edges_from(((name, core) for core in cores), kind="near")
            if name != device.name:
                graph.add_edge(name, device.name, kind="is")
            if str(device.pci) in graph:
                graph.add_edge(name, str(device.pci), kind="is")
            else:
                graph.add_edge("machine", name, kind="contains")
        if device.parent:
            graph.add_edge(device.parent, device.name, kind="contains")
