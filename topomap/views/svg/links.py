"""The picture's NVLink and xGMI: one line if all GPUs are linked alike, or else a matrix."""

import math
from typing import NamedTuple

from topomap.discovery.interconnect import DIRECT
from topomap.discovery.machine import Machine
from topomap.views.outline import gpu_list
from topomap.views.svg.colours import GREYED, NODE, WHITE, link_colour
from topomap.views.svg.drawing import (
    GAP,
    LINE,
    Block,
    boxed,
    centred,
    flow,
    keyed,
    label,
    new_group,
    put,
    rect,
    stack,
    text_width,
)
from topomap.views.text import counted

_ROW = 17  # The height of a row of the matrix.


class _LinkType(NamedTuple):
    """A sort of link. A figure that is not known is 0."""

    bandwidth: int  # In MB/s, each way.
    width: int  # The number of parallel links.
    kind: str

    @property
    def mark(self) -> str:
        """The short text that stands for this sort in the matrix."""
        if self.bandwidth:
            return f"{self.bandwidth / 1000:.0f}"
        return f"x{self.width}" if self.width else "+"

    def __str__(self) -> str:
        width = counted(self.width, "link") if self.width else ""
        speed = f"{self.bandwidth / 1000:g} GB/s each way" if self.bandwidth else ""
        return ", ".join(filter(None, (DIRECT[self.kind], width, speed)))


def links_panel(machine: Machine, room: float) -> list[Block]:
    """Return the panel of the GPUs' direct links, or nothing if there are not two GPUs."""
    names = [gpu.name for gpu in machine.gpus]
    if len(names) < 2:
        return []
    pairs = _linked_pairs(machine)
    if not pairs:
        return [label("GPU links: no NVLink or xGMI is known", room, 11)]
    inner = room - 2 * GAP
    grades = sorted(set(pairs.values()))
    fills = {grade: link_colour(step / len(grades)) for step, grade in enumerate(grades, 1)}
    linked = {names[number] for pair in pairs for number in pair}
    all_linked_alike = len(grades) == 1 and len(pairs) == math.comb(len(linked), 2)
    if all_linked_alike:
        body = keyed(fills[grades[0]], f"every pair of {gpu_list(linked)}: {grades[0]}", inner)
    else:
        keys = [keyed(fills[grade], f"{grade.mark}: {grade}", inner) for grade in reversed(grades)]
        if len(pairs) < math.comb(len(names), 2):
            keys.append(keyed(WHITE, "no direct link known", inner))
        body = flow([_matrix(names, pairs, fills), stack(keys, GAP)], inner, 3 * GAP)
    title = "GPU links, at their nominal speed" if grades[-1].bandwidth else "GPU links"
    heading = label(title, inner, 13, bold=True)
    return [boxed(stack([heading, body], GAP), NODE, "GPU links")]


def _linked_pairs(machine: Machine) -> dict[tuple[int, int], _LinkType]:
    """Return the link between each two linked GPUs, by their numbers with the lower first."""
    number_of = {gpu.pci: number for number, gpu in enumerate(machine.gpus)}
    pairs = {}
    for link in machine.inventory.peer_links:
        gpus = [number_of[end] for end in link.ends if end in number_of]
        if len(gpus) == 2:
            pairs[min(gpus), max(gpus)] = _LinkType(link.bandwidth or 0, link.width or 0, link.kind)
    return pairs


def _matrix(
    names: list[str], pairs: dict[tuple[int, int], _LinkType], fills: dict[_LinkType, str]
) -> Block:
    """Return a grid with a row and a column for each GPU, and a coloured square for each link."""
    heads = [name.removeprefix("gpu:") for name in names]
    cell = max(text_width(text, 10) for text in (*heads, *(grade.mark for grade in fills))) + 10
    left = max(text_width(name, 10) for name in names) + GAP
    group = new_group()
    for row, name in enumerate(names):
        top = (row + 1) * _ROW
        centred(group, left + (row + 0.5) * cell, _ROW / 2, heads[row], 10)
        put(group, label(name, left), 0, top + 2)
        rect(group, left, top, len(names) * cell, _ROW, WHITE, LINE, radius=0)
        rect(group, left + row * cell, top, cell, _ROW, GREYED, LINE, radius=0)
    for (first, second), grade in sorted(pairs.items()):
        for row, column in ((first, second), (second, first)):
            square = new_group(f"link {names[row]} to {names[column]}: {grade}")
            rect(square, 0, 0, cell, _ROW, fills[grade], LINE, radius=0)
            centred(square, cell / 2, _ROW / 2, grade.mark, 10)
            put(group, Block(square, cell, _ROW), left + column * cell, (row + 1) * _ROW)
    return Block(group, left + len(names) * cell, (len(names) + 1) * _ROW)
