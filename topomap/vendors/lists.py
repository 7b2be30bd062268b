"""Comma-separated lists of devices, such as the value of CUDA_VISIBLE_DEVICES."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Literal, NamedTuple

from topomap.model.drivers import Slot, Unit
from topomap.model.errors import Notice, quoted

# The usual ways of asking for no device, which deserve no warning.
NO_DEVICE = ("-1", "NoDevFiles")


class Filtered(NamedTuple):
    """The devices that a list leaves, in order, and the entry that ended it early."""

    units: list[Unit]
    bad_entry: str | None = None

    @property
    def slots(self) -> list[Slot]:
        return [unit.slot for unit in self.units]

    def warnings(self, variable: str, reader: str = "the runtime") -> dict[str, Notice]:
        """Return a warning under `variable`'s name if a bad entry ended the list, or else {}."""
        if self.bad_entry is None or self.bad_entry in NO_DEVICE:
            return {}
        message = (
            f"{variable} has {quoted(self.bad_entry)}, which names no device or repeats one, so "
            f"{reader} sees {len(self.units) or 'none'} of the GPUs"
        )
        return {variable: Notice("visibility", message)}


def read_list(
    value: str, find: Callable[[str], Unit | None], repeats: Literal["skip", "stop", "fail"]
) -> Filtered:
    """Return the devices that `find` gives for a list's entries, until an entry names nothing.

    Runtimes differ over an entry that repeats a device: they "skip" it, "stop" there and keep the
    earlier devices, or "fail" and keep none.
    """
    if not value:
        return Filtered([])
    kept: list[Unit] = []
    for entry in value.removesuffix(",").split(","):
        unit = find(entry)
        if unit is None:
            return Filtered(kept, entry)
        if unit not in kept:
            kept.append(unit)
        elif repeats == "stop":
            return Filtered(kept, entry)
        elif repeats == "fail":
            return Filtered([], entry)
    return Filtered(kept)


def c_integer(text: str) -> int | None:
    """Return the number that `text` starts with, as C's strtol reads it in base 0, or None.

    >>> c_integer(" 12x"), c_integer("0x10"), c_integer("010"), c_integer("all")
    (12, 16, 8, None)
    """
    match = re.match(r"\s*([+-]?)(?:0[xX]([0-9a-fA-F]{1,15})|(0[0-7]{0,17})|([0-9]{1,18}))", text)
    if not match:
        return None
    sign, hexadecimal, octal, decimal = match.groups()
    if hexadecimal:
        return int(sign + hexadecimal, 16)
    if octal:
        return int(sign + octal, 8)
    return int(sign + decimal)


def unit_at(units: Sequence[Unit], index: int) -> Unit | None:
    """Return `units[index]`, or None if the index is negative or past the end."""
    return units[index] if 0 <= index < len(units) else None


def entry_for(index: int, value: str | None) -> str:
    """Return the entry that names device number `index` of a variable's `value`.

    The user's own entry is kept, whether it is a number or a UUID. With the variable unset, the
    entry is the index itself.

    >>> entry_for(1, "3,GPU-ab"), entry_for(1, None)
    ('GPU-ab', '1')
    """
    return str(index) if value is None else value.split(",")[index].strip()


def joined(entries: Iterable[object]) -> str:
    """Return the entries as one string, with commas between them."""
    return ",".join(map(str, entries))
