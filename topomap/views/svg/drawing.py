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
_PITCH = 0.61  # The width of a character, as a fraction of the font's size.
_INK = "#1c2330"
_FAINT = "#2f3848"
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
    width: float,
    height: float,
    fill: str,
    stroke: str = "none",
    radius: int = 4,
) -> None:
    """Draw a rectangle, with corners rounded to `radius`."""
    box = {"x": x, "y": y, "width": width, "height": height, "rx": radius}
    attributes = {name: f"{value:g}" for name, value in box.items()}
    SubElement(parent, "rect", attributes, fill=fill, stroke=stroke)


def stroke(parent: Element, path: str, width: int = 1) -> None:
    """Draw a line along an SVG path."""
    SubElement(parent, "path", {"stroke-width": str(width)}, d=path, fill="none", stroke=LINE)


def text_width(text: str, px: int) -> float:
    """Return the width of a line. A character that may come from another font counts twice."""
    return px * _PITCH * (len(text) + len(re.findall("[^ -~·…]", text)))


def _write(parent: Element, x: float, y: float, text: str, px: int, bold: bool = False) -> None:
    style = {"font-size": str(px), "font-weight": "700" if bold else "400"}
    fill = _INK if bold else _FAINT
    SubElement(parent, "text", style, x=f"{x:g}", y=f"{y:g}", fill=fill).text = text


def centred(parent: Element, x: float, y: float, text: str, px: int, bold: bool = False) -> None:
    """Write a number or a mark around a point, in a box that the caller made wide enough."""
    _write(parent, x - text_width(text, px) / 2, y + px * 0.36, text, px, bold)


def _wrapped(text: str, room: float, px: int) -> list[str]:
    """Return text in lines that fit `room`.

    A line breaks after a space, a comma or "..", or anywhere in a word that is too long for a line.
    """
    lines = [""]
    for word in re.split(r"(?<=[ ,])|(?<=\.\.)", text):
        fits_a_line = text_width(word.rstrip(), px) <= room
        pieces = [word] if fits_a_line else list(word)
        for piece in pieces:
            if lines[-1] and text_width((lines[-1] + piece).rstrip(), px) > room:
                if len(lines) == _MOST_LINES:
                    return [*lines[:-1], f"{lines[-1][:-1]}…"]
                lines.append("")
            lines[-1] += piece
    return lines


def label(text: str, room: float, px: int = 10, *, bold: bool = False) -> Block:
    """Return a block of text no wider than `room`. What does not fit on three lines is cut."""
    group = Element("g")
    lines = [line.strip() for line in _wrapped(printable(text), room, px) if line.strip()]
    for number, line in enumerate(lines):
        _write(group, 0, number * (px + 3) + px, line, px, bold)
    widest = max((text_width(line, px) for line in lines), default=0)
    return Block(group, widest, len(lines) * (px + 3))


def new_group(*tooltip: str) -> Element:
    """Return an empty group, with a tooltip of these lines. Empty lines are left out."""
    group = Element("g")
    if tooltip:
        SubElement(group, "title").text = "\n".join(map(printable, filter(None, tooltip)))
    return group


def flow(blocks: Iterable[Block], room: float, gap: float = GAP) -> Block:
    """Lay blocks out left to right, in as many rows as they need. Empty ones are left out."""
    group = Element("g")
    x = y = widest = bottom = 0.0
    for block in blocks:
        if not block.height:
            continue
        if x and x + block.width > room:
            x = 0
            y = bottom + gap
        put(group, block, x, y)
        widest = max(widest, x + block.width)
        bottom = max(bottom, y + block.height)
        x += block.width + gap
    return Block(group, widest, bottom)


def evenly(count: int, most: float) -> int:
    """Return how many of `count` things to put in a row, so that the last is not nearly empty.

    A row has room for `most`.

    >>> evenly(4, 3), evenly(64, 25)
    (2, 22)
    """
    rows = math.ceil(count / int(most))
    return math.ceil(count / rows)


def stack(blocks: Iterable[Block], gap: float = 0) -> Block:
    """Lay blocks out from top to bottom."""
    return flow(blocks, 0, gap)


def put(parent: Element, block: Block, x: float, y: float) -> None:
    """Add a block to an element, with its top left corner at a point."""
    if x or y:
        block.group.set("transform", f"translate({x:g},{y:g})")
    parent.append(block.group)


def boxed(inner: Block, fill: str, *tooltip: str, least: float = 0, pad: float = GAP) -> Block:
    """Return a block inside a filled box, which is at least `least` wide."""
    group = new_group(*tooltip)
    width = max(inner.width + 2 * pad, least)
    height = inner.height + 2 * pad
    rect(group, 0, 0, width, height, fill, LINE)
    put(group, inner, pad, pad)
    return Block(group, width, height)


def keyed(fill: str, text: str, room: float) -> Block:
    """Return an entry of a legend: a swatch of a colour, and what that colour means."""
    swatch = Element("g")
    rect(swatch, 0, 1, 12, 12, fill, LINE, radius=2)
    return flow([Block(swatch, 12, 13), label(text, room - 20, 11)], room)
