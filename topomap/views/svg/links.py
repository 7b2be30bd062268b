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

_ROW = 17


class _Grade(NamedTuple):
    """A sort of link. What is not known is 0."""

    bandwidth: int
    width: int
    kind: str

    @property
    def mark(self) -> str:
        if self.bandwidth:
            return f"{self.bandwidth / 1000:.0f}"
        return f"x{self.width}" if self.width else "+"

    def __str__(self) -> str:
        width = counted(self.width, "link") if self.width else ""
        speed = f"{self.bandwidth / 1000:g} GB/s each way" if self.bandwidth else ""
        return ", ".join(filter(None, (DIRECT[self.kind], width, speed)))


def links_panel(machine: Machine, room: float) -> list[Block]:
    names = [gpu.name for gpu in machine.gpus]
    row_of = {gpu.pci: row for row, gpu in enumerate(machine.gpus)}
    pairs: dict[tuple[int, int], _Grade] = {}
    for link in machine.inventory.peer_links:
        if len(rows := [row_of[end] for end in link.ends if end in row_of]) == 2:
            pairs[min(rows), max(rows)] = _Grade(link.bandwidth or 0, link.width or 0, link.kind)
    if not pairs:
        return [label("GPU links: no NVLink or xGMI is known", room, 11)] if names[1:] else []
    grades, inner = sorted(set(pairs.values())), room - 2 * GAP
    fills = {grade: link_colour(n / len(grades)) for n, grade in enumerate(grades, 1)}
    linked = {names[row] for pair in pairs for row in pair}
    if len(grades) == 1 and len(pairs) == math.comb(len(linked), 2):
        body = keyed(fills[grades[0]], f"every pair of {gpu_list(linked)}: {grades[0]}", inner)
    else:
        keys = [keyed(fills[grade], f"{grade.mark}: {grade}", inner) for grade in grades[::-1]]
        if len(pairs) < math.comb(len(names), 2):
            keys.append(keyed(WHITE, "no direct link known", inner))
        body = flow([_matrix(names, pairs, fills), stack(keys, GAP)], inner, 3 * GAP)
    title = label(
        "GPU links, at their nominal speed" if grades[-1].bandwidth else "GPU links",
        inner,
        13,
        bold=True,
    )
    return [boxed(stack([title, body], GAP), NODE, "GPU links")]


def _matrix(
    names: list[str], pairs: dict[tuple[int, int], _Grade], fills: dict[_Grade, str]
) -> Block:
    heads = [name.removeprefix("gpu:") for name in names]
    cell = max(text_width(text, 10) for text in (*heads, *(grade.mark for grade in fills))) + 10
    left = max(text_width(name, 10) for name in names) + GAP
    group = new_group()
    for row, name in enumerate(names):
        centred(group, left + (row + 0.5) * cell, _ROW / 2, heads[row], 10)
        put(group, label(name, left), 0, (row + 1) * _ROW + 2)
        rect(group, left, (row + 1) * _ROW, len(names) * cell, _ROW, WHITE, LINE, 0)
        rect(group, left + row * cell, (row + 1) * _ROW, cell, _ROW, GREYED, LINE, 0)
    for pair, grade in sorted(pairs.items()):
        for row, column in (pair, pair[::-1]):
            square = new_group(f"link {names[row]} to {names[column]}: {grade}")
            rect(square, 0, 0, cell, _ROW, fills[grade], LINE, 0)
            centred(square, cell / 2, _ROW / 2, grade.mark, 10)
            put(group, Block(square, cell, _ROW), left + column * cell, (row + 1) * _ROW)
    return Block(group, left + len(names) * cell, (len(names) + 1) * _ROW)
