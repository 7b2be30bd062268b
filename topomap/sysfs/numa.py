"""/sys/devices/system/node: NUMA nodes, their memory and their distances."""

import re
from collections.abc import Callable, Collection, Iterable

from topomap.model.cpuset import CpuSet
from topomap.model.errors import FormatError
from topomap.model.parts import NODE_LIMIT, MemoryKind, NumaNode
from topomap.sysfs.cgroup import read_status
from topomap.sysfs.cpus import read_packages
from topomap.sysfs.files import Files, cpu_list, natural
from topomap.sysfs.pci import PCI

NODE = "sys/devices/system/node"
_LOCAL_DISTANCE = 10  # firmware's distance from a node to itself


def read_nodes(
    files: Files, online: CpuSet, gpu_nodes: Callable[[], Collection[int]]
) -> tuple[NumaNode, ...]:
    """Return the NUMA nodes in order. `gpu_nodes` is called only if some node has no CPUs."""
    ids = list(files.numbered(NODE, "node"))
    if ids and ids[-1] >= NODE_LIMIT:
        raise FormatError(f"node{ids[-1]} is past the limit of {NODE_LIMIT} NUMA nodes")
    if not ids:
        return _without_folders(files, online)
    with_memory = files.get(f"{NODE}/has_memory", cpu_list)
    with_normal = files.get(f"{NODE}/has_normal_memory", cpu_list) or CpuSet()
    nodes: list[NumaNode] = []
    left = online  # the CPUs that no node has taken yet
    for number in ids:
        folder = f"{NODE}/node{number}"
        stated = (files.cpus(folder, "cpulist", "cpumap") or CpuSet()) & online
        distances = _distances(files, folder, ids)
        twins = _twins(stated, distances, nodes)
        if twins and not any(stated <= package for package in read_packages(files, online)):
            twins = ()  # This is broken firmware, which gives every node every CPU.
        if not stated <= left and not twins:
            files.notices.add(
                "firmware-conflict",
                "NUMA nodes overlap; a CPU that is in several counts as the first one's",
            )
        cpus = stated & left
        left -= cpus
        total = files.get(f"{folder}/meminfo", _total)
        if not stated and number in gpu_nodes():
            kind: MemoryKind = "gpu"
        elif total == 0 or (total is None and with_memory and number not in with_memory):
            kind = "none"
        else:
            kind = "ordinary" if stated or number in with_normal else "special"
        initiators = () if cpus else twins or _initiators(files, folder)
        bandwidth, latency = _speeds(files, folder)
        nodes.append(
            NumaNode(
                id=number,
                cpus=cpus,
                memory_bytes=total,
                memory_kind=kind,
                distances=distances,
                initiators=initiators,
                bandwidth=bandwidth,
                latency=latency,
            )
        )
    if left:
        files.notices.add("cpus-without-node", f"CPUs {left} are in no NUMA node")
    return tuple(nodes)


def _twins(stated: CpuSet, distances: dict[int, int], earlier: list[NumaNode]) -> tuple[int, ...]:
    """Return the earlier nodes that are parts of the same real node as one with these CPUs.

    numa=fake splits a node's memory into several nodes, and gives each part all of the CPUs.
    """
    if not stated:
        return ()
    return tuple(
        node.id
        for node in earlier
        if node.cpus == stated and distances.get(node.id) == _LOCAL_DISTANCE
    )


def _without_folders(files: Files, online: CpuSet) -> tuple[NumaNode, ...]:
    """Return the nodes of a machine that has no folders for them, going by its PCI devices.

    Either the kernel has no NUMA, or a container masks the folders.
    """
    _, allowed_nodes = read_status(files)
    found = dict.fromkeys(allowed_nodes or (), CpuSet())
    left = online
    for name in files.list(PCI):
        folder = f"{PCI}/{name}"
        number = files.about("other").get(f"{folder}/numa_node", int)
        if number is not None and 0 <= number < NODE_LIMIT and not found.get(number):
            found[number] = (files.cpus(folder, "local_cpulist", "local_cpus") or CpuSet()) & left
            left -= found[number]
    if set(found) <= {0} and left in (online, CpuSet()):
        only = NumaNode(
            id=0,
            cpus=online,
            memory_bytes=files.get("proc/meminfo", _total),
            memory_kind="ordinary",
            distances={0: _LOCAL_DISTANCE},
        )
        return (only,)
    if left:
        message = f"/{NODE} is hidden, so the node of CPUs {left} is not known"
        files.notices.add("nodes-hidden", message)
    return tuple(
        NumaNode(
            id=number, cpus=found[number], memory_bytes=None, memory_kind="ordinary", distances={}
        )
        for number in sorted(found)[:NODE_LIMIT]
    )


def check_nesting(files: Files, nodes: Iterable[NumaNode], packages: Collection[CpuSet]) -> None:
    """Warn of a node that has part of a package and part of another."""
    for node in nodes:
        for package in packages:
            if node.cpus & package and not (node.cpus <= package or package <= node.cpus):
                files.notices.add(
                    "firmware-conflict",
                    f"NUMA node {node.id} (CPUs {node.cpus}) cuts across a package "
                    f"(CPUs {package}); nodes decide locality",
                )
                return


def _total(text: str) -> int:
    """Parse the total memory, in bytes, out of a meminfo file."""
    return int(re.findall(r"MemTotal:\s*(\d{1,18}) kB", text)[0]) * 1024


def _distances(files: Files, folder: str, ids: list[int]) -> dict[int, int]:
    """Return the distance from the node in `folder` to each node, by id."""
    if len(ids) == 1:
        return {ids[0]: _LOCAL_DISTANCE}

    def parse(text: str) -> dict[int, int]:
        # Columns follow the sorted ids, which may be sparse.
        return dict(zip(ids, map(natural, text.split()), strict=True))

    return files.get(f"{folder}/distance", parse) or {}


def _speeds(files: Files, folder: str) -> tuple[int | None, int | None]:
    """Return a node's bandwidth and latency for reads, from the firmware's HMAT."""
    for access in (f"{folder}/access1/initiators", f"{folder}/access0/initiators"):
        if files.exists(access):
            bandwidth = files.get(f"{access}/read_bandwidth", natural)
            latency = files.get(f"{access}/read_latency", natural)
            return bandwidth or None, latency or None  # The kernel writes 0 for unknown.
    return None, None


def _initiators(files: Files, folder: str) -> tuple[int, ...]:
    """Return the nodes that firmware names as the best users of a node's memory."""
    # Access class 1 counts only nodes with CPUs; class 0 counts any initiator.
    with_cpus = files.numbered(f"{folder}/access1/initiators", "node")
    return with_cpus or files.numbered(f"{folder}/access0/initiators", "node")
