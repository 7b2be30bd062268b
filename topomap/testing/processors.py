"""The CPUs, caches and NUMA nodes of a built machine."""

import posixpath
from collections.abc import Callable

from topomap.model.cpuset import CpuSet
from topomap.sysfs.cpus import CPU
from topomap.sysfs.numa import NODE
from topomap.sysfs.tree import MemoryTree

_NODE_KB = 256 << 20


def put(tree: MemoryTree, folder: str, **attributes: object) -> None:
    """Write a file in a folder for each keyword, with the value and a newline as in sysfs."""
    for name, value in attributes.items():
        tree.add_file(f"{folder}/{name}", f"{value}\n".encode())


def link(tree: MemoryTree, path: str, target: str) -> None:
    """Make the folder `target`, and a relative link to it at `path`."""
    tree.add_folder(target)
    tree.add_link(path, posixpath.relpath(f"/{target}", f"/{posixpath.dirname(path)}"))


def add_processors(
    tree: MemoryTree,
    *,
    packages: int,
    nodes_per_package: int,
    cores_per_node: int,
    threads_per_core: int,
    l3_per_node: int,
) -> list[CpuSet]:
    """Write the files of the CPUs, the caches and the NUMA nodes, and return each node's CPUs."""
    core_count = packages * nodes_per_package * cores_per_node

    def groups_of(size: int) -> list[CpuSet]:
        """Return the CPUs of each run of `size` cores."""
        return [
            CpuSet(
                thread * core_count + core
                for core in range(start, start + size)
                for thread in range(threads_per_core)
            )
            for start in range(0, core_count, size)
        ]

    cpus = CpuSet(range(core_count * threads_per_core))
    put(tree, CPU, online=cpus, present=cpus, possible=cpus, offline="", isolated="")
    _add_topology(tree, packages=groups_of(core_count // packages), cores=groups_of(1))
    _add_caches(tree, groups_of, cores_per_l3=cores_per_node // l3_per_node)
    nodes = groups_of(cores_per_node)
    _add_nodes(tree, nodes, nodes_per_package)
    return nodes


def _add_topology(tree: MemoryTree, packages: list[CpuSet], cores: list[CpuSet]) -> None:
    for number, cpus in enumerate(packages):
        files = {"core_siblings": cpus.to_mask(), "core_siblings_list": str(cpus)}
        for cpu in cpus:
            put(tree, f"{CPU}/cpu{cpu}/topology", physical_package_id=number, **files)
    for number, cpus in enumerate(cores):
        files = {"thread_siblings": cpus.to_mask(), "thread_siblings_list": str(cpus)}
        for cpu in cpus:
            put(tree, f"{CPU}/cpu{cpu}/topology", core_id=number, **files)


def _add_caches(
    tree: MemoryTree, groups_of: Callable[[int], list[CpuSet]], cores_per_l3: int
) -> None:
    # Each row has a cache's level, its type, its size in KiB and how many cores share it.
    caches = [
        (1, "Data", 48, 1),
        (1, "Instruction", 32, 1),
        (2, "Unified", 1024, 1),
        (3, "Unified", 32768, cores_per_l3),
    ]
    for index, (level, kind, kb, cores) in enumerate(caches):
        for cpus in groups_of(cores):
            files = {"shared_cpu_map": cpus.to_mask(), "shared_cpu_list": str(cpus)}
            for cpu in cpus:
                folder = f"{CPU}/cpu{cpu}/cache/index{index}"
                put(tree, folder, level=level, type=kind, size=f"{kb}K", **files)


def _add_nodes(tree: MemoryTree, nodes: list[CpuSet], nodes_per_package: int) -> None:
    def distance(node: int, other: int) -> int:
        if node == other:
            return 10
        in_same_package = node // nodes_per_package == other // nodes_per_package
        return 12 if in_same_package else 32

    ids = CpuSet(range(len(nodes)))
    put(tree, NODE, online=ids, possible=ids, has_cpu=ids, has_memory=ids, has_normal_memory=ids)
    for node, cpus in enumerate(nodes):
        put(
            tree,
            f"{NODE}/node{node}",
            cpulist=cpus,
            cpumap=cpus.to_mask(),
            distance=" ".join(str(distance(node, other)) for other in ids),
            meminfo=f"Node {node} MemTotal: {_NODE_KB} kB",
        )
    put(tree, "proc", meminfo=f"MemTotal: {_NODE_KB * len(nodes)} kB")
