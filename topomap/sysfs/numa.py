"""/sys/devices/system/node: NUMA nodes, their memory and their distances."""

import re
from collections.abc import Callable, Collection, Iterable

from topomap.model.cpuset import CpuSet
from topomap.model.errors import FormatError
from topomap.model.parts import NODE_LIMIT, NumaNode
from topomap.sysfs.files import Files, cpu_list, natural

NODE = "sys/devices/system/node"


def read_nodes(
    files: Files, online: CpuSet, gpu_nodes: Callable[[], Collection[int]]
) -> tuple[NumaNode, ...]:
    ids = list(files.numbered(NODE, "node"))
    if ids and ids[-1] >= NODE_LIMIT:
        raise FormatError(f"node{ids[-1]} is past the limit of {NODE_LIMIT} NUMA nodes")
    if not ids:  # a kernel built without NUMA
        total = files.get("proc/meminfo", _total)
        return (NumaNode(0, online, total, "ordinary", {0: 10}),)
    with_memory = files.get(f"{NODE}/has_memory", cpu_list)
    with_normal = files.get(f"{NODE}/has_normal_memory", cpu_list) or CpuSet()
    nodes = []
    left = online
    for number in ids:
        folder = f"{NODE}/node{number}"
        stated = (files.cpus(folder, "cpulist", "cpumap") or CpuSet()) & online
        if not stated <= left:
            files.notices.add(
                "firmware-conflict",
                "NUMA nodes overlap; a CPU that is in several counts as the first one's",
            )
        cpus = stated & left
        left -= cpus
        total = files.get(f"{folder}/meminfo", _total)
        if not stated and number in gpu_nodes():
            kind = "gpu"
        elif total == 0 or (total is None and with_memory and number not in with_memory):
            kind = "none"
        else:
            kind = "ordinary" if stated or number in with_normal else "special"
        initiators = () if cpus else _initiators(files, folder)
        distances = _distances(files, folder, ids)
        nodes.append(NumaNode(number, cpus, total, kind, distances, initiators))
    if left:
        files.notices.add("cpus-without-node", f"CPUs {left} are in no NUMA node")
    return tuple(nodes)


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
    return int(re.findall(r"MemTotal:\s*(\d{1,18}) kB", text)[0]) * 1024


def _distances(files: Files, folder: str, ids: list[int]) -> dict[int, int]:
    if len(ids) == 1:
        return {ids[0]: 10}

    def parse(text: str) -> dict[int, int]:
        # Columns follow the sorted ids, which may be sparse.
        return dict(zip(ids, map(natural, text.split()), strict=True))

    return files.get(f"{folder}/distance", parse) or {}


def _initiators(files: Files, folder: str) -> tuple[int, ...]:
    # Class 1 counts only nodes with CPUs; class 0 counts any initiator.
    return files.numbered(f"{folder}/access1/initiators", "node") or files.numbered(
        f"{folder}/access0/initiators", "node"
    )
