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

_USUAL = ("package", "numa", "l3")
_ALL = (*_USUAL, "die", "cluster", "l2")
_STYLES = {"gpu": "bold green", "accelerator": "green", "rdma": "cyan", "net": "cyan"}


class _Part(NamedTuple):
    """A package, node, cache or the like, before identical siblings are folded."""

    kind: str
    number: int
    cpus: CpuSet
    detail: str
    children: list[_Part]
    roots: list[Branch]
    cores: list[str]  # those that are in none of its children

    @property
    def shape(self) -> object:
        """Equal for siblings that may fold. Those with devices never do."""
        own = self.number if self.roots else None
        return self.kind, self.detail, own, tuple(self.cores), *(c.shape for c in self.children)


def tree_text(machine: Machine, everything: bool = False) -> str:
    places = outline(machine, everything)
    tree = Tree(Text(summary(machine), style="bold"))
    if machine.cpu_model:
        tree.add(Text(machine.cpu_model))
    for label, cpus in (("allowed", machine.allowed_cpus), ("isolated", machine.isolated_cpus)):
        if cpus and cpus != machine.cpus:
            tree.add(Text(f"{label} CPUs {cpus}"))
    _add_parts(tree, _parts(machine, places, everything))
    for nodes, roots in places.items():
        if len(nodes) != 1:
            label = f"near numa:{numbers(nodes)}" if nodes else "locality unknown"
            _add_io(tree.add(Text(label, style="bold")), roots, None, 2)
    on_bus = machine.hardware.pci_classes
    for device in machine.devices:
        if device.pci not in on_bus:
            tree.add(Text(f"{device.name}  {device.model or ''}".rstrip()))
    console = Console(
        file=sys.stdout, width=width(), color_system="standard" if has_colour() else None
    )
    with console.capture() as capture:
        console.print(tree)
    return "\n".join(line.rstrip() for line in capture.get().splitlines())


def _parts(
    machine: Machine, places: dict[tuple[int, ...], list[Branch]], everything: bool
) -> list[_Part]:
    caches, nodes = caches_by_kind(machine.caches), {node.id: node for node in machine.numa_nodes}
    hierarchy = Hierarchy(machine, _ALL if everything else _USUAL)
    top = _Part(*hierarchy.top, "", [], [], [])
    parts = {hierarchy.top: top}
    for part, parent in hierarchy.parents.items():
        detail, roots = "", list[Branch]()
        if part.kind == "numa":
            detail, roots = node_detail(nodes[part.number]), places.get((part.number,), [])
        elif cache := caches.get((part.kind, part.cpus)):
            detail = _cache_size(cache, everything)
        parts[part] = _Part(*part, detail, [], roots, [])
        parts[parent].children.append(parts[part])
    kinds = _core_kinds(machine, everything)
    for each in parts.values():
        own = each.cpus - CpuSet().union(*(child.cpus for child in each.children))
        found = Counter(kinds[cpu] for cpu in own if cpu in kinds)
        each.cores.extend(counted(count, "core") + kind for kind, count in found.items())
    return top.children


def _cache_size(cache: Cache, with_lines: bool) -> str:
    words = [size(cache.size_bytes)] if cache.size_bytes else []
    return ", ".join(
        words + [f"{cache.line_bytes} B lines"] * bool(with_lines and cache.line_bytes)
    )


def _add_parts(tree: Tree, parts: list[_Part], depth: int = 1, scale: int = 1) -> None:
    """Add `parts`, which stand for those of `scale` folded parents."""
    groups: dict[object, list[_Part]] = {}
    for part in sorted(parts, key=lambda part: (not part.cpus, part.kind, part.number)):
        groups.setdefault(part.shape, []).append(part)
    for group in groups.values():
        name, count = numbered(group[0].kind, [part.number for part in group]), len(group) // scale
        inside = [child for part in group for child in part.children]
        hosts, bare = ([c for c in inside if bool(c.cpus) is has] for has in (True, False))
        if group[0].kind == "package" and [c.cpus for c in hosts] == [p.cpus for p in group]:
            group, inside = hosts, [child for part in hosts for child in part.children] + bare
            name += " " + numbered(group[0].kind, [part.number for part in group])
        first, cpus = group[0], CpuSet().union(*(part.cpus for part in group))
        inline = first.kind in ("l3", "l2") and len(first.cores) == 1
        detail = ", ".join(filter(None, [first.detail, *(first.cores if inline else ())]))
        words = [f"{count} x ({detail})" if count > 1 and detail else detail]
        if first.kind == "numa":
            words.append(f"CPUs {cpus}" if cpus else "no CPUs")
        branch = tree.add(Text.assemble((name, "bold"), *(f"  {word}" for word in words if word)))
        _add_parts(branch, inside, depth + 1, len(group))
        for text in () if inline else first.cores:
            branch.add(Text(text))
        _add_io(branch, first.roots, cpus, depth + 1)


def _core_kinds(machine: Machine, everything: bool) -> dict[int, str]:
    """What each core is, by its first CPU: " x 2 threads, L2 1 MiB, L1d 48 KiB"."""
    caches: dict[int, list[str]] = {}
    for cache in reversed(machine.caches):
        if (
            cache.level < (2 if everything else 3)
            and cache.kind != "instruction"
            and cache.size_bytes
        ):
            for cpu in cache.cpus:
                name = f"L{cache.level}{'d' * (cache.kind == 'data')}"
                caches.setdefault(cpu, []).append(f"{name} {size(cache.size_bytes)}")
    small = machine.efficiency_cpus
    kinds = {}
    for core in machine.cores:
        letter = "" if not small else " (E)" if core & small else " (P)"
        shape = f"{letter} x {counted(len(core), 'thread')}"
        kinds[core.first] = ", ".join([shape, *caches.get(core.first, ())])
    return kinds


def _add_io(tree: Tree, items: Iterable[Branch | Leaf], cpus: CpuSet | None, depth: int) -> None:
    """`cpus` are those already shown above, which need no repeating."""
    for item in fold(list(items)):
        if not isinstance(item, Branch):
            tree.add(_leaves_text(item, cpus, width() - 4 * depth))
        elif item.kind == "root" and len(fold(item.children)) == 1:
            _add_io(tree, item.children, cpus, depth)
        else:
            label = "  ".join(filter(None, (f"{item.kind} {item.name}", item.speed)))
            _add_io(tree.add(Text(label)), item.children, cpus, depth + 1)


def _leaves_text(group: list[Leaf], cpus: CpuSet | None, room: int) -> Text:
    leaf, name = group[0], brief([each.name for each in group])
    address = "" if leaf.name == str(leaf.pci.address) else str(leaf.pci.address)
    names = " ".join(filter(None, (brief(list(leaf.aliases)), brief(list(leaf.opencl)))))
    before = [names, address] if len(group) == 1 else []
    after = [
        counted(leaf.partitions, "partition") if leaf.partitions else "",
        size(leaf.memory_bytes) if leaf.memory_bytes else "",
        leaf.speed,
        f"CPUs {leaf.pci.cpus}" if cpus and leaf.pci.cpus != cpus else "",
        "" if leaf.visible else "(not visible)",
    ]
    model = f"{len(group)} x {leaf.model}" if len(group) > 1 else leaf.model
    # The model's name gives way, so that a device takes one line.
    most = max(room - len("  ".join(filter(None, (name, *before, *after)))) - 2, 16)
    words = [*before, model if len(model) <= most else f"{model[: most - 2]}..", *after]
    return Text.assemble((name, _STYLES.get(leaf.kind, "")), *(f"  {w}" for w in words if w))
