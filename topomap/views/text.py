"""Columns, sizes and emphasis for the terminal.

These columns are not rich's: importing it takes longer than most commands do.
"""

import itertools
import os
import shutil
import sys
import textwrap
from collections.abc import Iterable, Sequence

from topomap.model.cpuset import CpuSet
from topomap.model.errors import printable

_GAP = "  "  # Between the columns of a table.
_NARROWEST_WRAPPED = 15  # A column is not narrowed below this, to fit the terminal.


def width() -> int:
    """Return the terminal's width, but at least 40."""
    return max(shutil.get_terminal_size().columns, 40)


def has_colour() -> bool:
    """Return whether the output goes to a terminal on which colour is possible and wanted."""
    return (
        sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    )


def bold(text: str) -> str:
    return f"\x1b[1m{text}\x1b[0m" if has_colour() else text


def wrap(text: str, first: str = "", rest: str = "") -> str:
    """Return text wrapped to the terminal. `first` begins its first line, and `rest` the others."""
    lines = textwrap.wrap(
        printable(text), width(), initial_indent=first, subsequent_indent=rest,
        break_on_hyphens=False, break_long_words=False,
    )  # fmt: skip
    return "\n".join(lines)


def table(header: Sequence[str], rows: Iterable[Sequence[object] | str]) -> str:
    """Return rows in aligned columns, under a bold header.

    A row that is a string spans the table. Long cells wrap, after a space or a comma.
    """
    body = [row if isinstance(row, str) else [printable(str(c)) for c in row] for row in rows]
    widths = _column_widths([header, *(row for row in body if not isinstance(row, str))])
    lines = [bold(line) for line in _row_lines(header, widths)]
    for row in body:
        if isinstance(row, str):
            lines.append(wrap(row, rest="  "))
        else:
            lines += _row_lines(row, widths)
    return "\n".join(lines)


def _column_widths(rows: Sequence[Sequence[str]]) -> list[int]:
    """Return each column's width. The widest give way until the table fits the terminal."""
    columns = list(zip(*rows, strict=True))
    widths = [max(map(len, column)) for column in columns]
    least = []
    for column in columns:
        longest_piece = max(len(piece.strip()) for cell in column for piece in _pieces(cell))
        least.append(max(longest_piece, _NARROWEST_WRAPPED))
    excess = sum(widths) + len(_GAP) * (len(widths) - 1) - width()
    for _ in range(excess):
        can_shrink = [index for index in range(len(widths)) if widths[index] > least[index]]
        if not can_shrink:
            break
        widest = max(can_shrink, key=lambda index: widths[index])
        widths[widest] -= 1
    return widths


def _pieces(cell: str) -> list[str]:
    """Split a cell after each space and comma, which is where it may wrap."""
    return cell.replace(",", ",\0").replace(" ", " \0").split("\0")


def _cell_lines(cell: str, room: int) -> list[str]:
    """Return a cell wrapped to the width of its column."""
    lines = [""]
    for piece in _pieces(cell):
        if lines[-1] and len(lines[-1] + piece.rstrip()) > room:
            lines.append("")
        lines[-1] += piece
    return [line.strip() for line in lines]


def _row_lines(row: Sequence[str], widths: Sequence[int]) -> list[str]:
    """Return the lines of one row: as many as its tallest cell needs."""
    cells = [_cell_lines(cell, room) for cell, room in zip(row, widths, strict=True)]
    lines = []
    for texts in itertools.zip_longest(*cells, fillvalue=""):
        padded = [text.ljust(room) for text, room in zip(texts, widths, strict=True)]
        lines.append(_GAP.join(padded).rstrip())
    return lines


def size(count: int | None) -> str:
    """Return a count of bytes in the largest binary unit that fits.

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
    """Return numbers as ranges, such as "0-2,4", or `none` if there are no numbers."""
    return str(CpuSet(values)) or none


def counted(count: int, noun: str) -> str:
    """Return a count with its noun, such as "1 core" or "2 cores"."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
