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

_PANEL = 600  # The width of a node's panel.
_PAD = 10
_INDENT = 16  # The room for the lines to the root complexes.
_INSIDE = _PANEL - 2 * _PAD
_COLUMN = _PANEL + 2 * GAP + _PAD
_MOST_KEYS = 64  # The legend lists no more workers.

_Panel = tuple[CpuSet, Block]  # A panel, after the CPUs that say which package it is in.


class Picture(str):
    """SVG text that Jupyter shows as a picture."""

    def _repr_svg_(self) -> str:
        return str(self)


def svg(subject: Machine | Plan) -> Picture:
    """Return a self-contained picture of a machine, or of a plan with a colour for each worker.

    The picture is a string of SVG, which Jupyter draws.

    >>> import topomap
    >>> topomap.svg(topomap.load("example")).startswith("<svg")
    True
    """
    if isinstance(subject, Plan):
        if not hasattr(subject, "machine"):
            raise TypeError("svg cannot draw a plan that was pickled, since that has no machine")
        return _Painter(subject.machine, subject).picture()
    if not isinstance(subject, Machine):
        raise TypeError(f"svg takes a machine or a whole plan, not {type(subject).__name__}")
    return _Painter(subject, ()).picture()


class _Painter:
    """Lays out the whole picture. Without workers, it shows the bare machine."""

    def __init__(self, machine: Machine, workers: tuple[Placement, ...]) -> None:
        self._machine = machine
        self._workers = workers
        self._cores = Cores(machine, workers)
        self._devices = Devices(machine, workers)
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
        return _as_document(sheet)

    def _packages_of(self, cpus: CpuSet) -> list[int]:
        return sorted({self._package_of[cpu] for cpu in cpus if cpu in self._package_of})

    def _packages(self, panels: list[_Panel], columns: int) -> list[Block]:
        """Return a box around each package's panels, then the panels that are in no one package."""
        inside: dict[int, list[_Panel]] = {}
        outside = []
        for cpus, panel in panels:
            packages = self._packages_of(cpus)
            if len(packages) == 1:
                inside.setdefault(packages[0], []).append((cpus, panel))
            else:
                outside.append(panel)
        boxes = []
        for number, members in sorted(inside.items()):
            cpu_sets, blocks = zip(*members, strict=True)
            body = flow(blocks, evenly(len(blocks), columns) * _COLUMN)
            boxes.append(self._package(number, CpuSet().union(*cpu_sets), body))
        return boxes + outside

    def _package(self, number: int, cpus: CpuSet, body: Block) -> Block:
        """Return a package's box around `body`, which shows these of the package's CPUs."""
        is_whole = self._machine.packages[number] <= cpus
        title = f"package:{number}" if is_whole else f"part of package:{number}"
        heading = label(title, _INSIDE, 12, bold=True)
        return boxed(stack([heading, body], 3), colours.PACKAGE, title)

    def _panels(self) -> list[_Panel]:
        """Return a panel for each node, followed by panels for all that belongs to no one node."""
        nodes = self._machine.numa_nodes
        places = outline(self._machine)
        # A node with neither CPUs nor devices has no panel. It is drawn in the panel of the CPUs
        # that it is near, or else in a last panel with the others of its kind.
        memory_only = {
            node.id: node for node in nodes if not node.cpus and (node.id,) not in places
        }
        memory_beside: dict[CpuSet, list[Block]] = {node.cpus: [] for node in nodes if node.cpus}
        memory_apart: list[Block] = []
        for node in memory_only.values():
            home = memory_home(node, nodes)
            memory_beside.get(home, memory_apart).append(_memory(node, nodes_of(home, nodes)))

        panels: list[_Panel] = []
        for node in nodes:
            if node.id in memory_only:
                continue
            cpus_text = f"CPUs {node.cpus}" if node.cpus else "no CPU online"
            detail = f"{node_detail(node)} · {cpus_text}"
            top = [*self._core_boxes(node.cpus), *memory_beside.pop(node.cpus, [])]
            roots = places.pop((node.id,), [])
            panels.append((node.cpus, self._panel(f"numa:{node.id}", detail, top, roots)))
        if nodeless := self._machine.cpus - CpuSet().union(*(node.cpus for node in nodes)):
            top = self._core_boxes(nodeless)
            panels.append((nodeless, self._panel("no node", f"CPUs {nodeless}", top)))
        for ids, roots in places.items():
            title = f"numa:{numbers(ids)}" if ids else "unknown"
            detail = "near all of these nodes" if ids else "firmware does not say where these are"
            cpus = CpuSet().union(*(node.cpus for node in nodes if node.id in ids))
            panels.append((cpus, self._panel(title, detail, [], roots)))
        if memory_apart:
            panels.append((CpuSet(), self._panel("memory without CPUs", "", memory_apart)))
        return panels

    def _core_boxes(self, cpus: CpuSet) -> list[Block]:
        """Return the boxes of a node's cores. If the node spans packages, each gets a box too."""
        packages = self._packages_of(cpus)
        if len(packages) < 2:
            return self._cores.boxes(cpus, _INSIDE)
        room = _INSIDE - 2 * GAP
        parts = {number: cpus & self._machine.packages[number] for number in packages}
        boxes = [
            self._package(number, part, flow(self._cores.boxes(part, room), room))
            for number, part in parts.items()
        ]
        return boxes + self._cores.boxes(cpus - CpuSet().union(*parts.values()), _INSIDE)

    def _panel(
        self, title: str, detail: str, top: list[Block], roots: Sequence[Branch] = ()
    ) -> Block:
        """Return a panel with a heading, the blocks in `top`, and the root complexes below them."""
        name = label(title, _INSIDE, 13, bold=True)
        about = label(detail, _INSIDE, 11)
        heading = flow([name, _lowered(about)], _INSIDE, _PAD)
        body = stack([heading, flow(top, _INSIDE), self._bus(roots)], GAP)
        return boxed(body, colours.NODE, title, detail, least=_PANEL, pad=_PAD)

    def _bus(self, roots: Sequence[Branch]) -> Block:
        """Return the root complexes one below another, each with a line up to the node's cores."""
        group = Element("g")
        width = y = 0.0
        for root in roots:
            block = self._devices.root(root, _INSIDE - _INDENT)
            put(group, block, _INDENT, y)
            stroke(group, f"M{GAP} {-GAP}V{y + block.height / 2:g}H{_INDENT}", 2)
            width = max(width, _INDENT + block.width)
            y = y + block.height + GAP
        return Block(group, width, max(y - GAP, 0))

    def _legend(self, room: float) -> list[Block]:
        keys = self._worker_keys() if self._workers else self._hardware_keys()
        keys.append((colours.GREYED, "not allowed or not visible"))
        return [keyed(fill, text, room) for fill, text in keys]

    def _worker_keys(self) -> list[tuple[str, str]]:
        """Return the colours of a plan's legend, each with its meaning."""
        keys = []
        for worker in self._workers[:_MOST_KEYS]:
            text = f"rank {worker.rank} ({worker.fit}): CPUs {worker.cpus}"
            keys.append((colours.worker_colour(worker.rank), text))
        if len(self._workers) > _MOST_KEYS:
            keys.append((colours.WHITE, f"and {len(self._workers) - _MOST_KEYS} more"))
        keys.append((colours.WHITE, "core:N over its rank, + if it has several"))
        return keys

    def _hardware_keys(self) -> list[tuple[str, str]]:
        """Return the colours of a bare machine's legend, each with its meaning."""
        keys = [(colours.CORE, "core:N")]
        if self._machine.efficiency_cpus:
            keys.append((colours.E_CORE, "E core"))
        return [
            *keys,
            (colours.MEMORY, "memory without CPUs"),
            (colours.KINDS["gpu"], "GPU"),
            (colours.KINDS["rdma"], "RDMA"),
            (colours.KINDS["net"], "network"),
        ]


def _as_document(sheet: Block) -> Picture:
    """Return a block as a whole SVG document, on a white background with a margin."""
    width = math.ceil(sheet.width + 2 * _PAD)
    height = math.ceil(sheet.height + 2 * _PAD)
    root = Element("svg", xmlns="http://www.w3.org/2000/svg", width=str(width), height=str(height))
    root.set("viewBox", f"0 0 {width} {height}")
    root.set("font-family", FONT)
    rect(root, 0, 0, width, height, colours.WHITE, radius=0)
    put(root, sheet, _PAD, _PAD)
    return Picture(tostring(root, encoding="us-ascii").decode())


def _lowered(block: Block) -> Block:
    """Bring small text down to the baseline of a title beside it."""
    group = Element("g")
    put(group, block, 0, 2)
    height = block.height + 2 if block.height else 0  # An empty block stays empty.
    return Block(group, block.width, height)


def _memory(node: NumaNode, near: tuple[int, ...]) -> Block:
    """Return the box of a node without CPUs, such as HBM or CXL, which is `near` other nodes."""
    amount = node_detail(node._replace(bandwidth=None, latency=None))
    lines = [amount, ", ".join(memory_speeds(node)), f"near numa:{numbers(near)}" if near else ""]
    return chip(f"numa:{node.id}", lines, colours.MEMORY, (f"numa:{node.id}", *lines))
