"""Finds a trial's metric in a program's output, and reads the whole number that was printed.

A pattern often matches only part of a number: `([\\d.]+) tok/s` takes 100.0 out of 1,100.0. So the
match only points at the number. The number is then read whole, or refused if it is ambiguous.
"""

import math
import re
from typing import NamedTuple

from topomap.model.errors import ParseError, quoted
from topomap.trials.numbers import find_numbers, unit_of, value_of, without_prefixes

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
# A pattern takes quadratic time on a long run of digits, or of any one character. So the middle of
# such a run is left out.
_LONG_RUN = re.compile(r"([0-9.,]{100})[0-9.,]+(?=[0-9.,]{100})|((.)\3{49})\3+")


class Match(NamedTuple):
    """Where the metric's pattern matched."""

    line: str
    start: int
    end: int
    separators: str  # the marks that the pattern itself puts beside the number

    @property
    def excerpt(self) -> str:
        """The line, or the part of a long one that is around the match, quoted for a message."""
        return repr(self.line[max(self.start - 60, 0) : self.start + 60].strip())


class Reading(NamedTuple):
    value: float
    unit: str  # what follows the number, if it is a unit that could change from run to run
    excerpt: str


def last_match(pattern: re.Pattern[str], line: str) -> Match | None:
    """Return the last match in a line, or that of its first group that took part."""
    line = _LONG_RUN.sub(r"\1\2", _COLOUR.sub("", line))
    # A pattern for "950 tok/s" must not pass over "1.2k tok/s", and take an earlier line.
    matches = list(pattern.finditer(line)) or list(pattern.finditer(without_prefixes(line)))
    for match in reversed(matches):
        group = next((n for n, text in enumerate(match.groups(), 1) if text is not None), 0)
        if match[group].strip(".,"):  # A pattern for numbers also matches an ellipsis.
            start, end = match.span(group)
            beside = re.findall(r"([,:])\((?!\?)|(?<!\\)\)([,:])", pattern.pattern)
            separators = "".join(mark for pair in beside for mark in pair)
            return Match(line=match.string, start=start, end=end, separators=separators)
    return None


def read_number(match: Match) -> Reading:
    """Read the whole number that a match points at. Raises ParseError if that is not certain."""
    number = _number_at(match)
    if ":" in number[0] and match.start > number.start():
        raise ParseError(f"{quoted(number[0])} is ambiguous as a number: it may be a duration")
    value = value_of(number[0])
    if not 0 < value < math.inf:
        raise ParseError(f"{quoted(number[0])} is not a number above 0")
    return Reading(value=value, unit=unit_of(number), excerpt=match.excerpt)


def _number_at(match: Match) -> re.Match[str]:
    """Return the number that overlaps a match. It ends at a mark that the pattern has there."""
    whole = _only_number(match, separators="")
    # If the pattern itself has matched such a mark, that is inside the number.
    inside = match.line[match.start : match.end].strip(",:")
    field = _only_number(match, "".join(mark for mark in match.separators if mark not in inside))
    if field[0] != whole[0] and re.fullmatch(r"[0-9]{1,3}(,[0-9]{3})+(\.[0-9]+)?", whole[0]):
        cause = "its comma may mark thousands or end a field"
        raise ParseError(f"{quoted(whole[0])} is ambiguous as a number: {cause}")
    return field


def _only_number(match: Match, separators: str) -> re.Match[str]:
    numbers = find_numbers(match.line, separators)
    found = [n for n in numbers if n.start() < match.end and match.start < n.end()]
    if len(found) != 1:
        text = quoted(match.line[match.start : match.end])
        raise ParseError(f"{text} is not a number; put parentheses around just the number")
    return found[0]
