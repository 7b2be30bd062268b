"""The memory part of lstopo's XML: NUMA nodes, their kinds, distances and speeds."""

from collections.abc import Callable, Iterable, Sequence
from xml.etree.ElementTree import Element

from topomap.formats.hwloc_io import cpus_of, infos, matrix
from topomap.model.cpuset import CpuSet
from topomap.model.errors import FormatError, printable, quoted
from topomap.model.parts import NODE_LIMIT, MemoryKind, NumaNode

_XEON_MAX_HBM = 64 << 30  # the bytes of HBM in one package


def read_nodes(root: Element, machine: Element, online: CpuSet) -> tuple[NumaNode, ...]:
    """Return a file's NUMA nodes in order. A file that lists none has a single node."""
    elements = _objects(machine, "NUMANode")
    if not elements:
        size = size_in_bytes(machine.get("local_memory"))
        only = NumaNode(
            id=0, cpus=online, memory_bytes=size, memory_kind="ordinary", distances={0: 10}
        )
        return (only,)
    ids = [int(element.attrib["os_index"]) for element in elements]
    if len(ids) > NODE_LIMIT or not all(0 <= number < NODE_LIMIT for number in ids):
        raise FormatError(f"the limit is {NODE_LIMIT} NUMA nodes, numbered from 0")
    distances = _distances(root, ids)
    bandwidths = _speeds(root, "Bandwidth", max)
    latencies = _speeds(root, "Latency", min)
    models = (infos(package).get("CPUModel", "") for package in _objects(machine, "Package"))
    is_xeon_max = any("CPU Max" in model for model in models)
    has_sizes = any("local_memory" in element.attrib for element in elements)

    nodes: dict[int, NumaNode] = {}
    left = online  # the CPUs that no node has taken yet
    for number, element in _owners_first(zip(ids, elements, strict=True), online):
        near = cpus_of(element, online)
        cpus = CpuSet() if _is_gpu_memory(element) else near & left
        left -= cpus
        size = size_in_bytes(element.get("local_memory"))
        if size is None and has_sizes:
            size = 0
        technology = _technology(element)
        if technology and not near:
            near = _cpus_of_group(element, machine, online)
        initiators = () if cpus else tuple(node.id for node in nodes.values() if node.cpus & near)
        # Before release 2.3, hwloc's files lack the speeds that would show a Xeon Max's HBM.
        if is_xeon_max and len(initiators) == 1 and 0 < (size or 0) <= _XEON_MAX_HBM:
            technology = technology or "HBM"
        nodes[number] = NumaNode(
            id=number,
            cpus=cpus,
            memory_bytes=size,
            memory_kind=_memory_kind(element, cpus, size),
            distances=distances.get(number, {}),
            initiators=initiators,
            bandwidth=bandwidths.get(element.get("gp_index", "")),
            latency=latencies.get(element.get("gp_index", "")),
            technology=technology,
        )
    return tuple(nodes[number] for number in sorted(nodes))


def size_in_bytes(text: str | None) -> int | None:
    """Parse an attribute that holds a size. Returns None if it is absent or 0."""
    size = int(text or 0)
    if not 0 <= size < 1 << 64:
        raise ValueError(f"{quoted(text or '')} is not a size")
    return size or None


def _objects(machine: Element, kind: str) -> list[Element]:
    return [element for element in machine.iter("object") if element.get("type") == kind]


def _owners_first(
    nodes: Iterable[tuple[int, Element]], online: CpuSet
) -> Sequence[tuple[int, Element]]:
    """Sort nodes, each given with its id, so that the one that really has some CPUs comes first.

    hwloc gives a node without CPUs those of the object that it hangs from. The node that really
    has them is the plain one that is attached lowest.
    """

    def order(node: tuple[int, Element]) -> tuple[bool, int, int]:
        number, element = node
        cpus = cpus_of(element, online)
        is_special = element.get("subtype", "DRAM") != "DRAM" or not cpus
        return is_special, len(cpus), number

    return sorted(nodes, key=order)


def _is_gpu_memory(node: Element) -> bool:
    return node.get("subtype") == "GPUMemory"


def _memory_kind(node: Element, cpus: CpuSet, size: int | None) -> MemoryKind:
    if _is_gpu_memory(node):
        return "gpu"
    if size == 0:
        return "none"
    return "ordinary" if cpus else "special"


def _technology(node: Element) -> str | None:
    """Return what the file calls a node's memory, such as HBM. None for DRAM or a GPU's memory."""
    name = node.get("subtype") or infos(node).get("Type")
    if name in ("DRAM", "GPUMemory"):
        return None
    if name == "MCDRAM":
        return "HBM"
    return name and printable(name)


def _cpus_of_group(node: Element, machine: Element, online: CpuSet) -> CpuSet:
    """Return the CPUs of the object above a node, or none if that is the whole machine.

    Format 1 puts a node of special memory in a group with the node that it serves.
    """
    above = next(element for element in machine.iter("object") if node in iter(element))
    return CpuSet() if above is machine else cpus_of(above, online)


def _speeds(root: Element, name: str, best: Callable[[int, int], int]) -> dict[str, int]:
    """Return each node's "Bandwidth" or "Latency" from its `best` initiator, by its gp_index.

    The figures for reads are used if the file has any.
    """
    values: dict[str, int] = {}
    for attribute in (f"Read{name}", name):
        for entry in root.iterfind(f"memattr[@name='{attribute}']/memattr_value"):
            value = int(entry.attrib["value"])
            if value > 0 and "initiator_cpuset" in entry.attrib:
                target = entry.attrib["target_obj_gp_index"]
                values[target] = best(value, values.get(target, value))
        if values:
            break
    return values


def _distances(root: Element, ids: list[int]) -> dict[int, dict[int, int]]:
    """Return the distance from each node to each node, by their ids."""
    rows: dict[int, dict[int, int]] = {}
    for element in root.iter("distances2"):
        if element.get("type") == "NUMANode" and element.get("name") in (None, "NUMALatency"):
            for (origin, target), value in matrix(element).items():
                rows.setdefault(int(origin), {})[int(target)] = value
    # Format 1 gives multiples of a base, in the order of the nodes in the file.
    for element in root.iter("distances"):
        base = float(element.get("latency_base", 1))
        values = [round(float(cell.attrib["value"]) * base) for cell in element.iter("latency")]
        if len(values) == len(ids) ** 2:
            cells = iter(values)
            rows = {origin: {target: next(cells) for target in ids} for origin in ids}
    return rows
