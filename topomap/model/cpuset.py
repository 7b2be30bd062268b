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
    _bits: int  # Bit N is set if CPU N is in the set.
    _hashed: int  # `__hash__` sets this on first use.

    def __init__(self, cpus: str | Iterable[int] = ()) -> None:
        """Take CPU numbers, or a list such as `0-3,8`, `0-10:2` or `0-63:2/8`."""
        if isinstance(cpus, str):
            self._bits = _parse_list(cpus)
        elif isinstance(cpus, CpuSet):
            self._bits = cpus._bits
        elif isinstance(cpus, bytes | bytearray | memoryview):  # Each byte would count as a CPU.
            raise ParseError(
                f"a CPU list is text, and not bytes: decode {bytes(cpus[:60])!r} first"
            )
        else:
            bits = 0
            for cpu in cpus:
                bits |= 1 << _checked(cpu)
            self._bits = bits

    @classmethod
    def from_mask(cls, text: str) -> CpuSet:
        """Return the CPUs of a kernel mask, an hwloc bitmap or taskset's single hex number.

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
        """Return the set in the kernel's form: 32-bit hex words, with the highest first.

        >>> CpuSet("0,32-33").to_mask()
        '00000003,00000001'
        """
        word_count = max(1, (self._bits.bit_length() + 31) // 32)
        width = word_count * 8
        digits = f"{self._bits:0{width}x}"
        return ",".join(digits[start : start + 8] for start in range(0, width, 8))

    def to_hwloc(self) -> str:
        """Return the set in hwloc's form, in which a zero word is empty unless it is the last.

        >>> CpuSet("64").to_hwloc()
        '0x00000001,,0x0'
        """
        words = [f"0x{word}" if int(word, 16) else "" for word in self.to_mask().split(",")]
        return ",".join([*words[:-1], words[-1] or "0x0"])

    def to_taskset(self) -> str:
        """Return the set as one hex number, as taskset and Slurm take it.

        >>> CpuSet("0-3,8").to_taskset()
        '0x10f'
        """
        return hex(self._bits)

    @property
    def first(self) -> int:
        """The lowest CPU's number. Raises ValueError if the set is empty.

        >>> CpuSet("4-7").first
        4
        """
        if not self._bits:
            raise ValueError("an empty CPU set has no first CPU")
        return (self._bits & -self._bits).bit_length() - 1

    def union(self, *others: Iterable[int]) -> CpuSet:
        """Return the CPUs that are in this set or in any of the others.

        >>> CpuSet("0-1").union([2], CpuSet("8"))
        CpuSet('0-2,8')
        """
        bits = self._bits
        for other in others:
            bits |= (other if isinstance(other, CpuSet) else CpuSet(other))._bits
        return _of(bits)

    def isdisjoint(self, other: Iterable[Any]) -> bool:
        """Return whether this set and `other` have no CPU in common.

        >>> CpuSet("0-3").isdisjoint([4, 5])
        True
        """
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

    __ror__ = __or__
    __rand__ = __and__
    __rxor__ = __xor__  # type: ignore[assignment]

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
        """Return bits for `other` that are right at least for the CPUs of this set.

        Other members are left out, since a Python set may hold things that are not CPUs.
        """
        cpus = other if isinstance(other, CpuSet) else CpuSet(filter(self.__contains__, other))
        return cpus._bits

    def __bool__(self) -> bool:
        return bool(self._bits)

    def __len__(self) -> int:
        return self._bits.bit_count()

    def __contains__(self, cpu: object) -> bool:
        try:
            return bool(self._bits >> operator.index(cpu) & 1)  # type: ignore[arg-type]
        except (TypeError, ValueError):  # `cpu` is not a whole number, or is negative.
            return False

    def __iter__(self) -> Iterator[int]:
        if self._bits.bit_count() > 8:
            return chain.from_iterable(starmap(range, self._runs()))
        # By far the commonest set is one core, for which taking off each bit is quicker.
        bits = self._bits
        cpus = []
        while bits:
            highest = bits.bit_length() - 1
            cpus.append(highest)
            bits ^= 1 << highest
        return reversed(cpus)

    def __str__(self) -> str:
        return ",".join(
            f"{start}-{stop - 1}" if stop - start > 1 else str(start)
            for start, stop in self._runs()
        )

    def __format__(self, specification: str) -> str:
        return format(str(self), specification)

    def __repr__(self) -> str:
        return f"CpuSet('{self}')"

    def __reduce__(self) -> tuple[type[CpuSet], tuple[str]]:
        return CpuSet, (str(self),)

    def _runs(self) -> Iterator[tuple[int, int]]:
        """Yield each run of consecutive CPUs as the start and the stop of a `range`."""
        bits = self._bits
        start = 0
        while bits:
            zeros = (bits & -bits).bit_length() - 1
            bits >>= zeros
            ones = (bits ^ (bits + 1)).bit_length() - 1
            yield start + zeros, start + zeros + ones
            bits >>= ones
            start += zeros + ones


def _is_set(other: object) -> bool:
    return isinstance(other, (CpuSet, Set))  # Testing for CpuSet is much quicker than for Set.


def _of(bits: int) -> CpuSet:
    """Return the set that has these bits, without parsing or checking anything."""
    cpus = object.__new__(CpuSet)
    cpus._bits = bits
    return cpus


def _checked(cpu: int) -> int:
    """Return a CPU's number as an int. Raises ParseError if no CPU can have that number."""
    if not hasattr(cpu, "__index__"):
        raise ParseError(f"a CPU is a whole number, and not {cpu!r}")
    if not 0 <= cpu < CPU_LIMIT:
        raise ParseError(f"CPU {cpu} is out of range: the limit is {CPU_LIMIT - 1}")
    return int(cpu)


def _parse_list(text: str) -> int:
    """Return the bits of a list such as `0-3,8`."""
    bits = 0
    for item in text.split(","):
        item = item.strip()
        if item.isdecimal() and len(item) < 19:
            # A number of six digits or fewer is always below the limit.
            cpu = int(item) if len(item) < 7 else _checked(int(item))
            bits |= 1 << cpu
        elif match := _RANGE.fullmatch(item):
            first = _checked(int(match[1]))
            bits |= _range_bits(first, match) << first
        elif item:
            raise ParseError(f"{quoted(text)} is not a CPU list such as 0-3,8")
    return bits


def _range_bits(first: int, match: re.Match[str]) -> int:
    """Return the bits of a range that `_RANGE` matched, with bit 0 standing for CPU `first`."""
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
    while group < width:  # Double the pattern until it covers the range.
        bits |= bits << group
        group *= 2
    return bits & everything
