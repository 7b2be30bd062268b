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

_LOCAL_DISTANCE = 10  # what firmware gives as the distance from a node to itself


def memory_nodes(machine: Machine, cpus: CpuSet) -> tuple[int, ...]:
    """Return the nodes of `cpus`, with the nearest usable nodes in place of any unusable one."""
    allowed = set(machine.allowed_nodes)

    def of_kind(kind: str) -> list[NumaNode]:
        return [n for n in machine.numa_nodes if n.id in allowed and n.memory_kind == kind]

    usable = of_kind("ordinary") or of_kind("special")
    homes = nodes_of(cpus, machine.numa_nodes)
    described = any(node.distances or node.memory_bytes for node in machine.numa_nodes)
    if not described and cpus - CpuSet().union(*(node.cpus for node in machine.numa_nodes)):
        return ()  # The CPUs may be on a node that is hidden from us.
    chosen = [] if homes else usable
    for node in machine.numa_nodes:
        if node.id in homes:
            chosen += [node] if node in usable else nearest(node, usable)
        elif node.id in allowed and node.memory_kind in ("ordinary", "special"):
            # Memory that is as near as a node's own, as under numa=fake, counts as that node's.
            served = [home for home in homes if home in node.initiators]
            if any(node.distances.get(home) == _LOCAL_DISTANCE for home in served):
                chosen.append(node)
    return tuple(sorted({node.id for node in chosen}))


def memory_beside(machine: Machine, cpus: CpuSet) -> list[NumaNode]:
    """Return the nodes without CPUs, such as HBM and CXL memory, that belong to any of `cpus`."""
    return [node for node in machine.numa_nodes if memory_home(node, machine.numa_nodes) & cpus]


def with_memory_nodes(
    machine: Machine,
    placements: Iterable[Placement],
    given: NumbersOrSelectors | None,
    notices: Notices,
) -> list[Placement]:
    """Return the placements with the nodes that `--memory-nodes` chooses, given as `given`.

    Without that option, a worker whose target has only memory, such as numa:8, gets that memory.
    A worker for which nothing is chosen keeps its nodes.
    """
    value = None if given is None else numbers_or_text(given)
    text = value if isinstance(value, str | None) else ",".join(map(str, value))
    memory_only = CpuSet(n.id for n in machine.numa_nodes if not n.cpus and n.memory_kind != "none")

    @cache
    def choose(homes: tuple[int, ...], devices: tuple[str, ...]) -> tuple[int, ...]:
        if text is None:
            wanted = _targeted_nodes(devices, memory_only)
        elif text.strip().lower() == "fast":
            wanted = set()
            for node in machine.numa_nodes:
                if node.id in homes:
                    wanted.update(_fastest(machine, node.cpus, notices))
        else:
            wanted = _named(machine, text)
        return _allowed(machine, wanted, notices)

    result = []
    for worker in placements:
        chosen = choose(nodes_of(worker.cpus, machine.numa_nodes), worker.devices)
        result.append(worker._replace(memory_nodes=chosen or worker.memory_nodes))
    return result


def _targeted_nodes(devices: Iterable[str], memory_only: CpuSet) -> set[int]:
    """Return the nodes that a worker's targets name, if all its targets are in `memory_only`."""
    targeted: set[int] = set()
    for name in devices:
        nodes = CpuSet(name.removeprefix("numa:")) if name.startswith("numa:") else CpuSet()
        if not nodes or not nodes <= memory_only:
            return set()
        targeted.update(nodes)
    return targeted


def nodes_near(
    machine: Machine, selectors: Iterable[str | Device], notices: Notices
) -> tuple[int, ...]:
    """Return the nodes for memory that is to be near what the selectors name.

    A selector for a node means that node's own memory, if it has any.
    """
    nodes = machine.numa_nodes
    devices: list[Device] = []
    homes: set[int] = set()
    for selector in selectors_in(list(selectors)):
        found = targets(machine, selector)
        devices += found
        text = re.sub(r"\s", "", as_text(selector).lower())
        # For a node without CPUs, `found` has the nearest CPUs and their node. So go by the text.
        if match := re.fullmatch(r"(?:numa|node|numanode):([0-9,-]+)", text):
            ranges, _ = parse_indices(match[1])
            homes.update(node.id for node in nodes if any(node.id in span for span in ranges))
        else:
            homes.update(node for device in found for node in device.numa_nodes)
    notices.extend(n for n in warnings_for(machine, devices) if n.code != "node-without-cpus")
    without_memory = [node for node in nodes if node.id in homes and node.memory_kind == "none"]
    for node in without_memory:
        homes.discard(node.id)
        homes.update(memory_nodes(machine, cpus_near(node, nodes)))
    cpus = CpuSet().union(*(nearest_cpus(device, nodes) for device in devices))
    return _allowed(machine, homes, notices) or memory_nodes(machine, cpus)


def _allowed(machine: Machine, wanted: set[int], notices: Notices) -> tuple[int, ...]:
    """Return the wanted nodes that the cpuset allows, and warn of the others."""
    if denied := CpuSet(wanted.difference(machine.allowed_nodes)):
        message = f"the cpuset does not allow memory on node {denied}"
        notices.add("memory-policy", f"{message}, only on {CpuSet(machine.allowed_nodes)}")
    return tuple(sorted(wanted.intersection(machine.allowed_nodes)))


def _named(machine: Machine, text: str) -> set[int]:
    """Return the nodes that a list of selectors names, or that are near what it names."""
    wanted: set[int] = set()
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
            machine.device(f"numa:{end}")  # This raises an error if there is no such node.
        named = [node for node in machine.numa_nodes if any(node.id in span for span in ranges)]
        usable = [node.id for node in named if node.memory_kind in ("ordinary", "special")]
        if not usable:  # A GPU's memory is used only where no other memory is named.
            usable = [node.id for node in named if node.memory_kind == "gpu"]
        if not usable:
            raise PlanError(f"{quoted(selector)} has no memory")
        wanted |= set(usable)
    return wanted


def _fastest(machine: Machine, cpus: CpuSet, notices: Notices) -> list[int]:
    """Return the fastest of the nodes that belong to some CPUs, and warn of unknown speeds."""
    own = memory_nodes(machine, cpus)
    usual = [node for node in machine.numa_nodes if node.id in own]
    others = [n for n in memory_beside(machine, cpus) if n.id in machine.allowed_nodes]
    others = [node for node in others if node.id not in own]
    if hbm := [node.id for node in others if node.technology == "HBM"]:
        return hbm
    if unknown := [node.id for node in others if not _is_comparable(node, usual)]:
        message = f"firmware does not say whether node {CpuSet(unknown)} is faster"
        notices.add(
            "memory-speed-unknown",
            f"{message}, so it is not used; to use it, name it in --memory-nodes",
        )
    best = max((node.bandwidth or 0 for node in usual), default=0)
    faster = [node for node in others if node.id not in unknown and (node.bandwidth or 0) > best]
    most = max((node.bandwidth or 0 for node in faster), default=0)
    return [node.id for node in faster if node.bandwidth == most] or list(own)


def _is_comparable(node: NumaNode, usual: list[NumaNode]) -> bool:
    """Say whether firmware tells enough to know if a node is faster than the usual nodes."""
    return bool(node.technology) or all(other.bandwidth for other in (node, *usual))
