"""The NUMA nodes that a worker's memory comes from."""

import re
from collections.abc import Iterable
from functools import cache

from topomap.discovery.machine import Machine
from topomap.discovery.selectors.forms import split, targets
from topomap.discovery.selectors.names import NoMatch
from topomap.discovery.selectors.ranges import parse_indices
from topomap.discovery.warnings import warnings_for
from topomap.model.arguments import NumbersOrSelectors, as_text, numbers_or_text
from topomap.model.cpuset import CpuSet
from topomap.model.device import Device, nearest_cpus
from topomap.model.errors import Notices, PlanError, SelectorError, quoted
from topomap.model.parts import NumaNode, cpus_near, memory_home, nearest, nodes_of
from topomap.placement.mapping import selectors_in
from topomap.placement.values import Placement


def memory_nodes(machine: Machine, cpus: CpuSet) -> tuple[int, ...]:
    """The nodes of `cpus`, with the nearest usable ones in place of any that is not."""
    allowed = set(machine.allowed_nodes)

    def of_kind(kind: str) -> list[NumaNode]:
        return [n for n in machine.numa_nodes if n.id in allowed and n.memory_kind == kind]

    usable = of_kind("ordinary") or of_kind("special")
    homes = nodes_of(cpus, machine.numa_nodes)
    described = any(node.distances or node.memory_bytes for node in machine.numa_nodes)
    if not described and cpus - CpuSet().union(*(node.cpus for node in machine.numa_nodes)):
        return ()  # they may be on a node that is hidden from us
    chosen = [] if homes else usable
    for node in machine.numa_nodes:
        if node.id in homes:
            chosen += [node] if node in usable else nearest(node, usable)
        elif node.id in allowed and node.memory_kind in ("ordinary", "special"):
            # Memory that is as near as a node's own, as under numa=fake, counts as that node's.
            chosen += [
                node for home in homes if home in node.initiators and node.distances.get(home) == 10
            ]
    return tuple(sorted({node.id for node in chosen}))


def memory_beside(machine: Machine, cpus: CpuSet) -> list[NumaNode]:
    """The nodes without CPUs, such as HBM and CXL memory, that belong to any of `cpus`."""
    return [node for node in machine.numa_nodes if memory_home(node, machine.numa_nodes) & cpus]


def with_memory_nodes(
    machine: Machine,
    placements: Iterable[Placement],
    given: NumbersOrSelectors | None,
    notices: Notices,
) -> list[Placement]:
    """With nothing given, a target such as numa:8, which has only memory, names itself."""
    value = None if given is None else numbers_or_text(given)
    text = value if isinstance(value, str | None) else ",".join(map(str, value))
    bare = CpuSet(n.id for n in machine.numa_nodes if not n.cpus and n.memory_kind != "none")

    @cache
    def choose(homes: tuple[int, ...], devices: tuple[str, ...]) -> tuple[int, ...]:
        if text is None:
            named = [CpuSet(name[5:]) if name.startswith("numa:") else None for name in devices]
            is_bare = all(nodes and nodes <= bare for nodes in named)
            wanted = set(CpuSet().union(*filter(None, named))) if is_bare else set()
        elif text.strip().lower() == "fast":
            nodes = (node for node in machine.numa_nodes if node.id in homes)
            wanted = {each for node in nodes for each in _fastest(machine, node.cpus, notices)}
        else:
            wanted = _named(machine, text)
        return _allowed(machine, wanted, notices)

    return [
        each._replace(
            memory_nodes=choose(nodes_of(each.cpus, machine.numa_nodes), each.devices)
            or each.memory_nodes
        )
        for each in placements
    ]


def nodes_near(
    machine: Machine, selectors: Iterable[str | Device], notices: Notices
) -> tuple[int, ...]:
    """For memory that is to be near some things. A node means its own memory, if it has any."""
    nodes = machine.numa_nodes
    devices, homes = list[Device](), set[int]()
    for selector in selectors_in(list(selectors)):
        devices += (found := targets(machine, selector))
        text = re.sub(r"\s", "", as_text(selector).lower())
        # A selector for a node without CPUs stands for the nearest CPUs, and so for their node.
        if match := re.fullmatch(r"(?:numa|node|numanode):([0-9,-]+)", text):
            homes.update(n.id for n in nodes for each in parse_indices(match[1])[0] if n.id in each)
        else:
            homes.update(node for device in found for node in device.numa_nodes)
    notices.extend(n for n in warnings_for(machine, devices) if n.code != "node-without-cpus")
    empty = [node for node in nodes if node.id in homes and node.memory_kind == "none"]
    for node in empty:
        homes = homes - {node.id} | set(memory_nodes(machine, cpus_near(node, nodes)))
    cpus = CpuSet().union(*(nearest_cpus(device, nodes) for device in devices))
    return _allowed(machine, homes, notices) or memory_nodes(machine, cpus)


def _allowed(machine: Machine, wanted: set[int], notices: Notices) -> tuple[int, ...]:
    if denied := CpuSet(wanted.difference(machine.allowed_nodes)):
        message = f"the cpuset does not allow memory on node {denied}"
        notices.add("memory-policy", f"{message}, only on {CpuSet(machine.allowed_nodes)}")
    return tuple(sorted(wanted.intersection(machine.allowed_nodes)))


def _named(machine: Machine, text: str) -> set[int]:
    nodes, wanted = {node.id: node for node in machine.numa_nodes}, set()
    for selector in split(text) or [text]:
        if selector.strip().lower() in ("hbm", "mcdram"):
            raise SelectorError(f"no node {quoted(selector)}: write 'fast', or as in numa:8")
        match = re.fullmatch(r"(?:numa:)?([0-9,-]+|all)", re.sub(r"\s", "", selector.lower()))
        if not match:
            wanted |= set(memory_nodes(machine, machine.cpus_near(selector)))
            continue
        try:
            ranges, ends = parse_indices(match[1])
        except NoMatch as cause:
            raise SelectorError(f"no node {quoted(selector)}: {cause}") from None
        for end in ends:
            machine.device(f"numa:{end}")
        named = [node for node in nodes.values() if any(node.id in each for each in ranges)]
        # A GPU's memory is used only where no other is named.
        usable = [n.id for n in named if n.memory_kind in ("ordinary", "special")]
        if not (usable := usable or [n.id for n in named if n.memory_kind == "gpu"]):
            raise PlanError(f"{quoted(selector)} has no memory")
        wanted |= set(usable)
    return wanted


def _fastest(machine: Machine, cpus: CpuSet, notices: Notices) -> list[int]:
    """Among the memory of one node's CPUs."""
    own = memory_nodes(machine, cpus)
    usual = [node for node in machine.numa_nodes if node.id in own]
    others = [n for n in memory_beside(machine, cpus) if n.id in machine.allowed_nodes]
    others = [node for node in others if node.id not in own]
    if hbm := [node.id for node in others if node.technology == "HBM"]:
        return hbm
    if unknown := [node.id for node in others if not _is_comparable(node, usual)]:
        message = f"firmware does not say whether node {CpuSet(unknown)} is faster"
        notices.add("memory-speed-unknown", f"{message}, so it is not used; name it if it is")
    best = max((node.bandwidth or 0 for node in usual), default=0)
    faster = [node for node in others if node.id not in unknown and (node.bandwidth or 0) > best]
    most = max((node.bandwidth or 0 for node in faster), default=0)
    return [node.id for node in faster if node.bandwidth == most] or list(own)


def _is_comparable(node: NumaNode, usual: list[NumaNode]) -> bool:
    return bool(node.technology) or all(each.bandwidth for each in (node, *usual))
