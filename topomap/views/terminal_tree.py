"""The machine as a tree for the terminal."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from rich.console import Console
from rich.text import Text
from rich.tree import Tree

from topomap.discovery.hierarchy import Hierarchy
from topomap.discovery.machine import Machine
from topomap.model.cpuset import CpuSet
from topomap.model.parts import Cache, caches_by_kind
from topomap.views.outline import Branch, Leaf, brief, fold, node_detail, numbered, outline, summary
from topomap.views.text import counted, has_colour, numbers, size, width

_USUAL_LEVELS = ("package", "numa", "l3")
_ALL_LEVELS = (*_USUAL_LEVELS, "die", "cluster", "l2")
_INDENT = 4  # The columns that each level of the tree takes.
_STYLES = {"gpu": "bold green", "accelerator": "green", "rdma": "cyan", "net": "cyan"}


class _Part(NamedTuple):
    """A package, node, cache or the like, before identical siblings are folded."""

    kind: str
    number: int
    cpus: CpuSet
    detail: str
    children: list[_Part]
    roots: list[Branch]  # The root complexes of a NUMA node.
    cores: list[str]  # A line for each kind of core that is in none of the children.

    @property
    def shape(self) -> object:
        """A key that is equal for siblings that may fold. Parts with devices never fold."""
        identity = self.number if self.roots else None
        children = tuple(child.shape for child in self.children)
        return self.kind, self.detail, identity, tuple(self.cores), children


def tree_text(machine: Machine, everything: bool = False) -> str:
    """Return the tree of `show`. `everything` adds more levels of caches, and every PCI device."""
    places = outline(machine, everything)
    tree = Tree(Text(summary(machine), style="bold"))
    if machine.cpu_model:
        tree.add(Text(machine.cpu_model))
    for label, cpus in (("allowed", machine.allowed_cpus), ("isolated", machine.isolated_cpus)):
        if cpus and cpus != machine.cpus:
            tree.add(Text(f"{label} CPUs {cpus}"))
    _add_parts(tree, _parts(machine, places, everything))
    for nodes, roots in places.items():
        if len(nodes) != 1:  # The devices of a single node are shown under that node.
            label = f"near numa:{numbers(nodes)}" if nodes else "locality unknown"
            _add_devices(tree.add(Text(label, style="bold")), roots, shown_cpus=None, depth=2)
    on_bus = machine.hardware.pci_classes
    for device in machine.devices:
        if device.pci not in on_bus:
            tree.add(Text(f"{device.name}  {device.model or ''}".rstrip()))
    return _rendered(tree)


def _rendered(tree: Tree) -> str:
    console = Console(
        file=sys.stdout, width=width(), color_system="standard" if has_colour() else None
    )
    with console.capture() as capture:
        console.print(tree)
    return "\n".join(line.rstrip() for line in capture.get().splitlines())


def _parts(
    machine: Machine, places: dict[tuple[int, ...], list[Branch]], everything: bool
) -> list[_Part]:
    """Return the machine's outermost parts, each with all that is inside it."""
    caches = caches_by_kind(machine.caches)
    nodes = {node.id: node for node in machine.numa_nodes}
    hierarchy = Hierarchy(machine, _ALL_LEVELS if everything else _USUAL_LEVELS)
    parts = {}
    for place in (hierarchy.top, *hierarchy.parents):
        detail = ""
        roots: list[Branch] = []
        if place.kind == "numa":
            detail = node_detail(nodes[place.number])
            roots = places.get((place.number,), [])
        elif cache := caches.get((place.kind, place.cpus)):
            detail = _cache_detail(cache, with_line_size=everything)
        parts[place] = _Part(
            kind=place.kind,
            number=place.number,
            cpus=place.cpus,
            detail=detail,
            children=[],
            roots=roots,
            cores=[],
        )
    for place, parent in hierarchy.parents.items():
        parts[parent].children.append(parts[place])

    descriptions = _core_descriptions(machine, everything)
    for part in parts.values():
        own_cpus = part.cpus - CpuSet().union(*(child.cpus for child in part.children))
        counts = Counter(descriptions[cpu] for cpu in own_cpus if cpu in descriptions)
        part.cores.extend(counted(count, "core") + text for text, count in counts.items())
    return parts[hierarchy.top].children


def _cache_detail(cache: Cache, *, with_line_size: bool) -> str:
    words = []
    if cache.size_bytes:
        words.append(size(cache.size_bytes))
    if with_line_size and cache.line_bytes:
        words.append(f"{cache.line_bytes} B lines")
    return ", ".join(words)


def _core_descriptions(machine: Machine, everything: bool) -> dict[int, str]:
    """Return the text that follows a count of cores, for the first CPU of each core.

    An example is " x 2 threads, L2 1 MiB, L1d 48 KiB".
    """
    highest_level = 1 if everything else 2  # With `everything`, L2 caches have lines of their own.
    caches: dict[int, list[str]] = {}
    for cache in reversed(machine.caches):
        if cache.level > highest_level or cache.kind == "instruction" or not cache.size_bytes:
            continue
        name = f"L{cache.level}d" if cache.kind == "data" else f"L{cache.level}"
        for cpu in cache.cpus:
            caches.setdefault(cpu, []).append(f"{name} {size(cache.size_bytes)}")
    efficiency_cpus = machine.efficiency_cpus
    descriptions = {}
    for core in machine.cores:
        letter = ""
        if efficiency_cpus:
            letter = " (E)" if core & efficiency_cpus else " (P)"
        threads = f"{letter} x {counted(len(core), 'thread')}"
        descriptions[core.first] = ", ".join([threads, *caches.get(core.first, ())])
    return descriptions


def _add_parts(tree: Tree, parts: list[_Part], depth: int = 1, parent_count: int = 1) -> None:
    """Add parts to the tree, with identical ones folded into one line.

    The parts are the children of `parent_count` parents, which were folded into `tree`.
    """
    groups: dict[object, list[_Part]] = {}
    for part in sorted(parts, key=lambda part: (not part.cpus, part.kind, part.number)):
        groups.setdefault(part.shape, []).append(part)
    for group in groups.values():
        _add_group(tree, group, depth, count=len(group) // parent_count)


def _add_group(tree: Tree, group: list[_Part], depth: int, count: int) -> None:
    """Add a line for identical parts, of which each parent has `count`, and what is below them."""
    name = _name_of(group)
    inside = [child for part in group for child in part.children]
    with_cpus = [child for child in inside if child.cpus]
    is_one_child_each = [child.cpus for child in with_cpus] == [part.cpus for part in group]
    if group[0].kind == "package" and is_one_child_each:
        # A package shares its line with a child that has all its CPUs, as "package:0 numa:0".
        without_cpus = [child for child in inside if not child.cpus]
        group = with_cpus
        inside = [child for part in group for child in part.children] + without_cpus
        name += f" {_name_of(group)}"

    first = group[0]
    cpus = CpuSet().union(*(part.cpus for part in group))
    details = [first.detail] if first.detail else []
    core_lines = first.cores
    if first.kind in ("l3", "l2") and len(core_lines) == 1:  # The cores fit on the cache's line.
        details += core_lines
        core_lines = []
    words = []
    if detail := ", ".join(details):
        words.append(f"{count} x ({detail})" if count > 1 else detail)
    if first.kind == "numa":
        words.append(f"CPUs {cpus}" if cpus else "no CPUs")

    branch = tree.add(Text.assemble((name, "bold"), *(f"  {word}" for word in words)))
    _add_parts(branch, inside, depth + 1, parent_count=len(group))
    for line in core_lines:
        branch.add(Text(line))
    _add_devices(branch, first.roots, cpus, depth + 1)


def _name_of(group: list[_Part]) -> str:
    return numbered(group[0].kind, [part.number for part in group])


def _add_devices(
    tree: Tree, items: Iterable[Branch | Leaf], shown_cpus: CpuSet | None, depth: int
) -> None:
    """Add PCI branches and devices. `shown_cpus` are named further up, and need no repeating."""
    for item in fold(list(items)):
        if not isinstance(item, Branch):
            tree.add(_leaves_text(item, shown_cpus, width() - _INDENT * depth))
        elif item.kind == "root" and len(fold(item.children)) == 1:
            _add_devices(tree, item.children, shown_cpus, depth)
        else:
            label = "  ".join(filter(None, (f"{item.kind} {item.name}", item.speed)))
            _add_devices(tree.add(Text(label)), item.children, shown_cpus, depth + 1)


def _leaves_text(group: list[Leaf], shown_cpus: CpuSet | None, room: int) -> Text:
    """Return the line for one device or several identical ones, within `room` columns if it can."""
    leaf = group[0]
    name = brief([member.name for member in group])
    before_model = []
    if len(group) == 1:
        other_names = (brief(list(leaf.aliases)), brief(list(leaf.opencl)))
        before_model.append(" ".join(filter(None, other_names)))
        if leaf.name != str(leaf.pci.address):
            before_model.append(str(leaf.pci.address))
    after_model = [
        counted(leaf.partitions, "partition") if leaf.partitions else "",
        size(leaf.memory_bytes) if leaf.memory_bytes else "",
        leaf.speed,
        f"CPUs {leaf.pci.cpus}" if shown_cpus and leaf.pci.cpus != shown_cpus else "",
        "" if leaf.visible else "(not visible)",
    ]
    # The model's name gives way, so that a device takes one line.
    model = f"{len(group)} x {leaf.model}" if len(group) > 1 else leaf.model
    without_model = "  ".join(filter(None, (name, *before_model, *after_model)))
    model_room = max(room - len(without_model) - 2, 16)
    if len(model) > model_room:
        model = f"{model[: model_room - 2]}.."
    words = filter(None, (*before_model, model, *after_model))
    return Text.assemble((name, _STYLES.get(leaf.kind, "")), *(f"  {word}" for word in words))
