"""Boxes, text and a flow layout, as SVG elements."""

from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement

from topomap.model.errors import printable

GAP = 6
LINE = "#8893a5"
_INK, _FAINT = "#1c2330", "#475163"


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


def write(
    parent: Element, x: float, y: float, text: str, room: float, px: int = 11, *, bold: bool = False
) -> None:
    """Write a line, cut to fit `room` pixels."""
    most = int(room / (px * (0.62 if bold else 0.56)))
    style = {"font-size": str(px), "font-weight": "600" if bold else "400"}
    element = SubElement(
        parent, "text", style, x=f"{x:g}", y=f"{y:g}", fill=_INK if bold else _FAINT
    )
    element.text = printable(text if len(text) <= most else f"{text[: most - 1]}…")


def new_group(*tooltip: str) -> Element:
    group = Element("g")
    if tooltip:
        SubElement(group, "title").text = "\n".join(map(printable, filter(None, tooltip)))
    return group


def flow(blocks: list[Block], room: float, gap: float = GAP) -> Block:
    """Lay blocks out left to right, in as many rows as they need."""
    group = Element("g")
    x = y = widest = bottom = 0.0
    for block in blocks:
        if x and x + block.width > room:
            x, y = 0, bottom + gap
        put(group, block, x, y)
        widest, bottom = max(widest, x + block.width), max(bottom, y + block.height)
        x += block.width + gap
    return Block(group, widest, bottom)


def put(parent: Element, block: Block, x: float, y: float) -> None:
    block.group.set("transform", f"translate({x:g},{y:g})")
    parent.append(block.group)


def framed(title: str, inner: Block, fill: str, least: float = 0) -> Block:
    group, width = new_group(title), max(inner.width + 2 * GAP, least)
    rect(group, 0, 0, width, inner.height + 26, fill, LINE)
    write(group, GAP, 14, title, width - GAP, 10)
    put(group, inner, GAP, 20)
    return Block(group, width, inner.height + 26)
