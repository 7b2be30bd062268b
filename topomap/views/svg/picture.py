"""The machine as a picture: packages, and in them a panel for each NUMA node."""

import math
from collections.abc import Sequence
from xml.etree.ElementTree import Element, tostring

from topomap.discovery.machine import Machine
from topomap.model.cpuset import CpuSet
from topomap.model.parts import NumaNode, memory_home, nodes_of, positions
from topomap.placement.values import Placement, Plan
from topomap.views.outline import Branch, memory_speeds, node_detail, outline, summary
from topomap.views.svg import colours
from topomap.views.svg.cores import Cores
from topomap.views.svg.devices import Devices, chip
from topomap.views.svg.drawing import (
    FONT,
    GAP,
    Block,
    boxed,
    evenly,
    flow,
    keyed,
    label,
    put,
    rect,
    stack,
    stroke,
)
from topomap.views.svg.links import links_panel
from topomap.views.text import numbers

_PANEL, _PAD, _INDENT = 600, 10, 16
_INSIDE = _PANEL - 2 * _PAD
_COLUMN = _PANEL + 2 * GAP + _PAD
_MOST_KEYS = 64


class Picture(str):
    """SVG text that Jupyter shows as a picture."""

    def _repr_svg_(self) -> str:
        return str(self)


def svg(subject: Machine | Plan) -> Picture:
    """A self-contained picture of a machine, or of a plan with a colour for each worker."""
    if isinstance(subject, Plan):
        if not hasattr(subject, "machine"):
            raise TypeError("svg cannot draw a plan that was pickled, since that has no machine")
        return _Painter(subject.machine, subject).picture()
    if not isinstance(subject, Machine):
        raise TypeError(f"svg takes a machine or a whole plan, not {type(subject).__name__}")
    return _Painter(subject, ()).picture()


class _Painter:
    def __init__(self, machine: Machine, workers: tuple[Placement, ...]) -> None:
        self._machine, self._workers = machine, workers
        self._cores, self._devices = Cores(machine, workers), Devices(machine, workers)
        self._package_of = positions(machine.packages)

    def picture(self) -> Picture:
        panels = self._panels()
        columns = 2 if len(panels) <= 12 else 4
        body = flow(self._packages(panels, columns), columns * _COLUMN, _PAD)
        room = max(body.width, _PANEL)
        title = label(summary(self._machine), room, 13, bold=True)
        if model := self._machine.cpu_model:
            title = stack([title, label(model, room)], 2)
        legend = flow(self._legend(room), room, _PAD)
        sheet = stack([title, body, *links_panel(self._machine, room), legend], _PAD)
        width, height = math.ceil(sheet.width + 2 * _PAD), math.ceil(sheet.height + 2 * _PAD)
        root = Element(
            "svg", xmlns="http://www.w3.org/2000/svg", width=str(width), height=str(height)
        )
        root.set("viewBox", f"0 0 {width} {height}")
        root.set("font-family", FONT)
        rect(root, 0, 0, width, height, colours.WHITE, r=0)
        put(root, sheet, _PAD, _PAD)
        return Picture(tostring(root, encoding="us-ascii").decode())

    def _packages_of(self, cpus: CpuSet) -> list[int]:
        return sorted({self._package_of[cpu] for cpu in cpus if cpu in self._package_of})

    def _packages(self, panels: list[tuple[CpuSet, Block]], columns: int) -> list[Block]:
        """A box around each package's panels, then the panels that are in no one package."""
        inside: dict[int, list[tuple[CpuSet, Block]]] = {}
        outside = []
        for cpus, panel in panels:
            if len(packages := self._packages_of(cpus)) == 1:
                inside.setdefault(packages[0], []).append((cpus, panel))
            else:
                outside.append(panel)
        boxes = []
        for number, members in sorted(inside.items()):
            sets, blocks = zip(*members, strict=True)
            body = flow(blocks, evenly(len(blocks), columns) * _COLUMN)
            boxes.append(self._package(number, CpuSet().union(*sets), body))
        return boxes + outside

    def _package(self, number: int, cpus: CpuSet, body: Block) -> Block:
        title = f"{'part of ' * (not self._machine.packages[number] <= cpus)}package:{number}"
        heading = label(title, _INSIDE, 12, bold=True)
        return boxed(stack([heading, body], 3), colours.PACKAGE, title)

    def _panels(self) -> list[tuple[CpuSet, Block]]:
        """Each panel, with the CPUs that say which package it is in."""
        machine, nodes = self._machine, self._machine.numa_nodes
        places = outline(machine)
        panels: list[tuple[CpuSet, Block]] = []
        apart: list[Block] = []
        beside: dict[CpuSet, list[Block]] = {node.cpus: [] for node in nodes if node.cpus}
        bare = {node.id: node for node in nodes if not node.cpus and (node.id,) not in places}
        for node in bare.values():
            home = memory_home(node, nodes)
            beside.get(home, apart).append(_memory(node, nodes_of(home, nodes)))
        for node in (node for node in nodes if node.id not in bare):
            detail = f"{node_detail(node)} · " + (
                f"CPUs {node.cpus}" if node.cpus else "no CPU online"
            )
            top = [*self._core_boxes(node.cpus), *beside.pop(node.cpus, [])]
            roots = places.pop((node.id,), [])
            panels.append((node.cpus, self._panel(f"numa:{node.id}", detail, top, roots)))
        if nodeless := machine.cpus - CpuSet().union(*(node.cpus for node in nodes)):
            top = self._core_boxes(nodeless)
            panels.append((nodeless, self._panel("no node", f"CPUs {nodeless}", top)))
        for ids, roots in places.items():
            title = f"numa:{numbers(ids)}" if ids else "unknown"
            detail = "near all of these nodes" if ids else "firmware does not say where these are"
            cpus = CpuSet().union(*(node.cpus for node in nodes if node.id in ids))
            panels.append((cpus, self._panel(title, detail, [], roots)))
        if apart:
            panels.append((CpuSet(), self._panel("memory without CPUs", "", apart)))
        return panels

    def _core_boxes(self, cpus: CpuSet) -> list[Block]:
        """A node that spans packages has their boxes inside it."""
        if len(packages := self._packages_of(cpus)) < 2:
            return self._cores.boxes(cpus, _INSIDE)
        room = _INSIDE - 2 * GAP
        parts = {number: cpus & self._machine.packages[number] for number in packages}
        boxes = [
            self._package(n, p, flow(self._cores.boxes(p, room), room)) for n, p in parts.items()
        ]
        return boxes + self._cores.boxes(cpus - CpuSet().union(*parts.values()), _INSIDE)

    def _panel(
        self, title: str, detail: str, top: list[Block], roots: Sequence[Branch] = ()
    ) -> Block:
        name = label(title, _INSIDE, 13, bold=True)
        about = label(detail, _INSIDE, 11)
        heading = flow([name, _lowered(about)], _INSIDE, _PAD)
        body = stack([heading, flow(top, _INSIDE), self._bus(roots)], GAP)
        return boxed(body, colours.NODE, title, detail, least=_PANEL, pad=_PAD)

    def _bus(self, roots: Sequence[Branch]) -> Block:
        """A line from the cores to each root complex shows what hangs off this node."""
        group, width, y = Element("g"), 0.0, 0.0
        for root in roots:
            block = self._devices.root(root, _INSIDE - _INDENT)
            put(group, block, _INDENT, y)
            stroke(group, f"M{GAP} {-GAP}V{y + block.height / 2:g}H{_INDENT}", 2)
            width, y = max(width, _INDENT + block.width), y + block.height + GAP
        return Block(group, width, max(y - GAP, 0))

    def _legend(self, room: float) -> list[Block]:
        entries = [
            (colours.worker_colour(w.rank), f"rank {w.rank} ({w.fit}): CPUs {w.cpus}")
            for w in self._workers[:_MOST_KEYS]
        ] or [
            (colours.CORE, "core:N"),
            *[(colours.E_CORE, "E core")] * bool(self._machine.efficiency_cpus),
            (colours.MEMORY, "memory without CPUs"),
            (colours.KINDS["gpu"], "GPU"),
            (colours.KINDS["rdma"], "RDMA"),
            (colours.KINDS["net"], "network"),
        ]
        if len(self._workers) > _MOST_KEYS:
            entries.append((colours.WHITE, f"and {len(self._workers) - _MOST_KEYS} more"))
        if self._workers:
            entries.append((colours.WHITE, "core:N over its rank, + if it has several"))
        entries.append((colours.GREYED, "not allowed or not visible"))
        return [keyed(fill, text, room) for fill, text in entries]


def _lowered(block: Block) -> Block:
    """Bring small text down to the baseline of a title beside it."""
    put(group := Element("g"), block, 0, 2)
    return Block(group, block.width, block.height and block.height + 2)


def _memory(node: NumaNode, near: tuple[int, ...]) -> Block:
    """A node without CPUs, such as HBM or CXL."""
    amount = node_detail(node._replace(bandwidth=None, latency=None))
    lines = [amount, ", ".join(memory_speeds(node)), f"near numa:{numbers(near)}" if near else ""]
    return chip(f"numa:{node.id}", lines, colours.MEMORY, (f"numa:{node.id}", *lines))
