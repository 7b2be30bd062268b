"""Columns, sizes and emphasis for the terminal.

These columns are not rich's: importing it takes longer than most commands do.
"""

import os
import shutil
import sys
import textwrap
from collections.abc import Iterable, Sequence

from topomap.model.cpuset import CpuSet
from topomap.model.errors import printable


def width() -> int:
    return max(shutil.get_terminal_size().columns, 40)


def has_colour() -> bool:
    return (
        sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    )


def bold(text: str) -> str:
    return f"\x1b[1m{text}\x1b[0m" if has_colour() else text


def wrap(text: str, first: str = "", rest: str = "") -> str:
    lines = textwrap.wrap(
        printable(text), width(), initial_indent=first, subsequent_indent=rest,
        break_on_hyphens=False, break_long_words=False,
    )  # fmt: skip
    return "\n".join(lines)


def table(header: Sequence[str], rows: Iterable[Sequence[object] | str]) -> str:
    """A row that is a string spans the table. Long cells wrap, after a space or a comma."""
    body = [row if isinstance(row, str) else [printable(str(c)) for c in row] for row in rows]
    columns = list(zip(header, *(row for row in body if not isinstance(row, str)), strict=True))
    widths = [max(map(len, column)) for column in columns]
    least = [
        max(len(piece.strip()) for cell in column for piece in _pieces(cell)) for column in columns
    ]
    for _ in range(sum(widths) + 2 * (len(widths) - 1) - width()):
        slack = [i for i, size in enumerate(widths) if size > max(least[i], 15)]
        if slack:
            widths[max(slack, key=widths.__getitem__)] -= 1
    lines = [bold(line) for line in _lines(header, widths)]
    for row in body:
        lines += [wrap(row, rest="  ")] if isinstance(row, str) else _lines(row, widths)
    return "\n".join(lines)


def _pieces(cell: str) -> list[str]:
    return cell.replace(",", ",\0").replace(" ", " \0").split("\0")


def _lines(row: Sequence[str], widths: Sequence[int]) -> list[str]:
    cells = []
    for cell, size in zip(row, widths, strict=True):
        cells.append(lines := [""])
        for piece in _pieces(cell):
            if lines[-1] and len(lines[-1] + piece.rstrip()) > size:
                lines.append("")
            lines[-1] += piece
    return [
        "  ".join(
            (c[n].strip() if n < len(c) else "").ljust(w)
            for c, w in zip(cells, widths, strict=True)
        ).rstrip()
        for n in range(max(map(len, cells)))
    ]


def size(count: int | None) -> str:
    """
    >>> size(48 << 10), size(1536 << 20), size(None)
    ('48 KiB', '1.5 GiB', '?')
    """
    if count is None:
        return "?"
    power = min(max(count.bit_length() - 1, 0) // 10, 4)
    value = count / 1024**power
    unit = ("B", "KiB", "MiB", "GiB", "TiB")[power]
    return f"{round(value, 0 if value >= 100 else 1):g} {unit}"


def numbers(values: Iterable[int], none: str = "-") -> str:
    return str(CpuSet(values)) or none


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
