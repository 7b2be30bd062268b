"""Sets of CPU numbers, in the notations of the kernel, hwloc and taskset."""

from __future__ import annotations

import operator
import re
from collections.abc import Iterable, Iterator, Set
from itertools import chain, starmap
from typing import Any

from topomap.model.errors import ParseError, quoted

CPU_LIMIT = 1 << 20

_RANGE = re.compile(r"(\d{1,18})\s*-\s*(\d{1,18})(?::(\d{1,18})(?:/(\d{1,18}))?)?", re.ASCII)
_WORD = re.compile(r"(?:0x)?([0-9a-f]*)")


class CpuSet(Set[int]):
    """An immutable set of the kernel's CPU numbers. It equals, and mixes with, Python's own sets.

    >>> near = CpuSet("0-3,8")
    >>> near & CpuSet([3, 4, 8])
    CpuSet('3,8')
    >>> near.to_mask(), len(near), 8 in near
    ('0000010f', 5, True)
    """

    __slots__ = ("_bits", "_hashed")
    _bits: int
    _hashed: int  # set on first use

    def __init__(self, cpus: str | Iterable[int] = ()) -> None:
        """Take CPU numbers, or a list such as `0-3,8`, `0-10:2` or `0-63:2/8`."""
        if isinstance(cpus, str):
            self._bits = _parse_list(cpus)
        elif isinstance(cpus, CpuSet):
            self._bits = cpus._bits
        elif isinstance(cpus, bytes | bytearray):  # Each byte would be taken for a CPU's number.
            raise ParseError(f"a CPU list is text, and not bytes: decode {cpus[:60]!r} first")
        else:
            bits = 0
            for cpu in cpus:
                bits |= 1 << _checked(cpu)
            self._bits = bits

    @classmethod
    def from_mask(cls, text: str) -> CpuSet:
        """Read a kernel mask, an hwloc bitmap or taskset's single hex number.

        >>> CpuSet.from_mask("3,00000001"), CpuSet.from_mask("0x00000001,,0x0")
        (CpuSet('0,32-33'), CpuSet('64'))
        """
        words = text.strip().lower().split(",")
        if words[0].startswith("0xf...f"):
            raise ParseError(f"the mask {quoted(text)} is infinite: name the CPUs instead")
        digits = []
        for word in words:
            match = _WORD.fullmatch(word.strip())
            if not match or (len(words) > 1 and len(match[1]) > 8):
                raise ParseError(f"{quoted(text)} is not a CPU mask such as ff,0000ffff")
            digits.append(match[1].zfill(8))
        bits = int("".join(digits), 16)
        _checked(max(bits.bit_length() - 1, 0))
        return _of(bits)

    def to_mask(self) -> str:
        """The kernel's form: 32-bit hex words, highest first."""
        width = max(1, -(-self._bits.bit_length() // 32)) * 8
        digits = f"{self._bits:0{width}x}"
        return ",".join(digits[start : start + 8] for start in range(0, width, 8))

    def to_hwloc(self) -> str:
        """hwloc's form, in which zero words are empty, except for the last."""
        words = [f"0x{word}" if int(word, 16) else "" for word in self.to_mask().split(",")]
        return ",".join([*words[:-1], words[-1] or "0x0"])

    def to_taskset(self) -> str:
        """One hex number, as taskset and Slurm take it."""
        return hex(self._bits)

    @property
    def first(self) -> int:
        """The lowest CPU."""
        if not self._bits:
            raise ValueError("an empty CPU set has no first CPU")
        return (self._bits & -self._bits).bit_length() - 1

    def union(self, *others: Iterable[int]) -> CpuSet:
        bits = self._bits
        for other in others:
            bits |= (other if isinstance(other, CpuSet) else CpuSet(other))._bits
        return _of(bits)

    def isdisjoint(self, other: Iterable[Any]) -> bool:
        return not self._bits & (other._bits if type(other) is CpuSet else self._bits_among(other))

    def __or__(self, other: Set[int]) -> CpuSet:  # type: ignore[override]
        return self.union(other) if _is_set(other) else NotImplemented

    def __and__(self, other: Set[Any]) -> CpuSet:
        if isinstance(other, CpuSet):
            return _of(self._bits & other._bits)
        return _of(self._bits & self._bits_among(other)) if _is_set(other) else NotImplemented

    def __sub__(self, other: Set[Any]) -> CpuSet:
        if isinstance(other, CpuSet):
            return _of(self._bits & ~other._bits)
        return _of(self._bits & ~self._bits_among(other)) if _is_set(other) else NotImplemented

    def __xor__(self, other: Set[int]) -> CpuSet:  # type: ignore[override]
        return _of(self._bits ^ CpuSet(other)._bits) if _is_set(other) else NotImplemented

    def __rsub__(self, other: Set[int]) -> CpuSet:
        return CpuSet(other) - self if _is_set(other) else NotImplemented

    __ror__, __rand__, __rxor__ = __or__, __and__, __xor__  # type: ignore[assignment]

    def __le__(self, other: Set[Any]) -> bool:
        if isinstance(other, CpuSet):
            return not self._bits & ~other._bits
        return not self._bits & ~self._bits_among(other) if _is_set(other) else NotImplemented

    def __ge__(self, other: Set[Any]) -> bool:
        return other <= self if isinstance(other, CpuSet) else super().__ge__(other)

    def __eq__(self, other: object) -> bool:
        return self._bits == other._bits if isinstance(other, CpuSet) else super().__eq__(other)

    def __hash__(self) -> int:
        try:
            return self._hashed
        except AttributeError:
            self._hashed = hash(frozenset(self))
            return self._hashed

    def _bits_among(self, other: Iterable[Any]) -> int:
        """Leaves out what is not ours, since another set may hold things that are no CPUs."""
        cpus = other if isinstance(other, CpuSet) else CpuSet(filter(self.__contains__, other))
        return cpus._bits

    def __bool__(self) -> bool:
        return bool(self._bits)

    def __len__(self) -> int:
        return self._bits.bit_count()

    def __contains__(self, cpu: object) -> bool:
        try:
            return bool(self._bits >> operator.index(cpu) & 1)  # type: ignore[arg-type]
        except (TypeError, ValueError):  # It is no whole number, or is negative.
            return False

    def __iter__(self) -> Iterator[int]:
        if self._bits.bit_count() > 8:
            return chain.from_iterable(starmap(range, self._runs()))
        bits, cpus = self._bits, []  # a core: the commonest set by far
        while bits:
            cpus.append(cpu := bits.bit_length() - 1)
            bits ^= 1 << cpu
        return reversed(cpus)

    def __str__(self) -> str:
        return ",".join(f"{a}-{b - 1}" if b - a > 1 else str(a) for a, b in self._runs())

    def __format__(self, specification: str) -> str:
        return format(str(self), specification)

    def __repr__(self) -> str:
        return f"CpuSet('{self}')"

    def __reduce__(self) -> tuple[type[CpuSet], tuple[str]]:
        return CpuSet, (str(self),)

    def _runs(self) -> Iterator[tuple[int, int]]:
        bits, start = self._bits, 0
        while bits:
            zeros = (bits & -bits).bit_length() - 1
            bits >>= zeros
            ones = (bits ^ (bits + 1)).bit_length() - 1
            yield start + zeros, start + zeros + ones
            bits >>= ones
            start += zeros + ones


def _is_set(other: object) -> bool:
    return isinstance(other, (CpuSet, Set))  # The first is much the quicker test.


def _of(bits: int) -> CpuSet:
    cpus = object.__new__(CpuSet)
    cpus._bits = bits
    return cpus


def _checked(cpu: int) -> int:
    if not hasattr(cpu, "__index__"):
        raise ParseError(f"a CPU is a whole number, and not {cpu!r}")
    if not 0 <= cpu < CPU_LIMIT:
        raise ParseError(f"CPU {cpu} is out of range: the limit is {CPU_LIMIT - 1}")
    return int(cpu)


def _parse_list(text: str) -> int:
    bits = 0
    for item in text.split(","):
        item = item.strip()
        if item.isdecimal() and len(item) < 19:
            bits |= 1 << (int(item) if len(item) < 7 else _checked(int(item)))
        elif match := _RANGE.fullmatch(item):
            bits |= _range_bits(first := _checked(int(match[1])), match) << first
        elif item:
            raise ParseError(f"{quoted(text)} is not a CPU list such as 0-3,8")
    return bits


def _range_bits(first: int, match: re.Match[str]) -> int:
    width = _checked(int(match[2])) - first + 1
    if width < 1:
        raise ParseError(f"the CPU range {quoted(match[0])} runs backwards")
    everything = (1 << width) - 1
    if not match[3]:
        return everything
    # The kernel writes "used/group"; taskset writes only a step.
    used, group = (int(match[3]), int(match[4])) if match[4] else (1, int(match[3]))
    if group < max(used, 1):
        raise ParseError(f"the CPU range {quoted(match[0])} has an impossible stride")
    bits = (1 << min(used, width)) - 1
    while group < width:
        bits |= bits << group
        group *= 2
    return bits & everything
