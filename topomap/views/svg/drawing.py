"""Boxes, text and a flow layout, as SVG elements. Each box is sized around what it holds."""

import math
import re
from collections.abc import Iterable
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement

from topomap.model.errors import printable

GAP = 6
LINE = "#8893a5"
# With a fixed pitch, the width of a line is known whichever of these the viewer has.
FONT = "'DejaVu Sans Mono', Menlo, Consolas, 'Liberation Mono', monospace"
_PITCH = 0.61
_INK, _FAINT = "#1c2330", "#2f3848"
_MOST_LINES = 3


class Block(NamedTuple):
    """Something drawn at the origin, to be moved into place."""

    group: Element
    width: float
    height: float


def rect(
    parent: Element,
    x: float,
    y: float,
    w: float,
    h: float,
    fill: str,
    stroke: str = "none",
    r: int = 4,
) -> None:
    box = {"x": x, "y": y, "width": w, "height": h, "rx": r}
    SubElement(parent, "rect", {k: f"{v:g}" for k, v in box.items()}, fill=fill, stroke=stroke)


def stroke(parent: Element, path: str, width: int = 1) -> None:
    SubElement(parent, "path", {"stroke-width": str(width)}, d=path, fill="none", stroke=LINE)


def text_width(text: str, px: int) -> float:
    """A character that may come from another font counts twice."""
    return px * _PITCH * (len(text) + len(re.findall("[^ -~·…]", text)))


def _write(parent: Element, x: float, y: float, text: str, px: int, bold: bool = False) -> None:
    style = {"font-size": str(px), "font-weight": "700" if bold else "400"}
    fill = _INK if bold else _FAINT
    SubElement(parent, "text", style, x=f"{x:g}", y=f"{y:g}", fill=fill).text = text


def centred(parent: Element, x: float, y: float, text: str, px: int, bold: bool = False) -> None:
    """Write a number or a mark around a point, in a box that the caller made wide enough."""
    _write(parent, x - text_width(text, px) / 2, y + px * 0.36, text, px, bold)


def _wrapped(text: str, room: float, px: int) -> list[str]:
    """Break after a space, a comma or "..", or anywhere in a word that is too long for a line."""
    lines = [""]
    for word in re.split(r"(?<=[ ,])|(?<=\.\.)", text):
        for piece in [word] if text_width(word.rstrip(), px) <= room else word:
            if lines[-1] and text_width((lines[-1] + piece).rstrip(), px) > room:
                if len(lines) == _MOST_LINES:
                    return [*lines[:-1], f"{lines[-1][:-1]}…"]
                lines.append("")
            lines[-1] += piece
    return lines


def label(text: str, room: float, px: int = 10, *, bold: bool = False) -> Block:
    """Text no wider than `room`. What does not fit on three lines is cut."""
    group = Element("g")
    lines = [line.strip() for line in _wrapped(printable(text), room, px) if line.strip()]
    for number, line in enumerate(lines):
        _write(group, 0, number * (px + 3) + px, line, px, bold)
    widest = max((text_width(line, px) for line in lines), default=0)
    return Block(group, widest, len(lines) * (px + 3))


def new_group(*tooltip: str) -> Element:
    group = Element("g")
    if tooltip:
        SubElement(group, "title").text = "\n".join(map(printable, filter(None, tooltip)))
    return group


def flow(blocks: Iterable[Block], room: float, gap: float = GAP) -> Block:
    """Lay blocks out left to right, in as many rows as they need. Empty ones are left out."""
    group = Element("g")
    x = y = widest = bottom = 0.0
    for block in (block for block in blocks if block.height):
        if x and x + block.width > room:
            x, y = 0, bottom + gap
        put(group, block, x, y)
        widest, bottom = max(widest, x + block.width), max(bottom, y + block.height)
        x += block.width + gap
    return Block(group, widest, bottom)


def evenly(count: int, most: float) -> int:
    """How many to put in a row, so that the last row is not left nearly empty.

    >>> evenly(4, 3), evenly(64, 25)
    (2, 22)
    """
    return math.ceil(count / math.ceil(count / int(most)))


def stack(blocks: Iterable[Block], gap: float = 0) -> Block:
    return flow(blocks, 0, gap)


def put(parent: Element, block: Block, x: float, y: float) -> None:
    if x or y:
        block.group.set("transform", f"translate({x:g},{y:g})")
    parent.append(block.group)


def boxed(inner: Block, fill: str, *tooltip: str, least: float = 0, pad: float = GAP) -> Block:
    group = new_group(*tooltip)
    width, height = max(inner.width + 2 * pad, least), inner.height + 2 * pad
    rect(group, 0, 0, width, height, fill, LINE)
    put(group, inner, pad, pad)
    return Block(group, width, height)


def keyed(fill: str, text: str, room: float) -> Block:
    """An entry of a legend."""
    swatch = Element("g")
    rect(swatch, 0, 1, 12, 12, fill, LINE, 2)
    return flow([Block(swatch, 12, 13), label(text, room - 20, 11)], room)
