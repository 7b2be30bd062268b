"""Finds a trial's metric in a program's output, and reads the whole number that was printed.

A pattern often matches only part of a number: `([\\d.]+) tok/s` takes 100.0 out of 1,100.0. So the
match only points at the number. The number is then read whole, or refused if it is ambiguous.
"""

import re
from typing import NamedTuple

from topomap.model.errors import ParseError, quoted

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
# A pattern takes quadratic time on a long run of dots or digits, so such runs are shortened.
_LONG_RUN = re.compile(r"([0-9.]{50})[0-9.]+(?=[0-9.]{50})|((.)\3{49})\3+")
_LONGEST_NUMBER = 40

_GROUPING = "_'\u2019\u00a0\u2009\u202f"  # These marks only ever stand between thousands.
_PREFIXES = {"k": 1e3, "K": 1e3, "M": 1e6, "G": 1e9}
# Units that programs change as a value grows. tqdm turns from it/s to s/it.
_UNIT = re.compile(
    r"\s?([kKMGTP]i?[Bb]|[kKMGTB]|[kKMGT](?=[a-zA-Z])|[nuµμm]s|it/s|s/it|s|m|h|sec|min|hour)"
    r"(?:(?<=[kKMGT])|(?:onds?|utes?|s)?\b)"
)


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
    for match in reversed(list(pattern.finditer(line))):
        group = next((n for n, text in enumerate(match.groups(), 1) if text is not None), 0)
        if not match[group].strip(".,"):  # A pattern for numbers also matches an ellipsis.
            continue
        start, end = match.span(group)
        beside = line[match.start() : start][-1:] + line[end : match.end()][:1]
        literal = re.sub(r"\[.*?\]|\{.*?\}|\(\?:", "", pattern.pattern)
        return Match(line, start, end, "".join(c for c in ",:" if c in beside and c in literal))
    return None


def read_number(match: Match) -> Reading:
    r"""Read the number that a match points at. Raises ParseError if that is not certain.

    >>> def read(line):
    ...     return read_number(last_match(re.compile(r"([\d.]+)\w* tok/s"), f"{line} tok/s")).value
    >>> [read(text) for text in ("1,100.0", "1.5e+03", "1.2k", "1m23.5s", "loading....7")]
    [1100.0, 1500.0, 1200.0, 83.5, 7.0]
    """
    found = [
        number
        for number in _numbers(match.separators).finditer(match.line)
        if number.start() < match.end and match.start < number.end()
    ]
    if len(found) != 1:
        text = quoted(match.line[match.start : match.end])
        raise ParseError(f"{text} is not a number; put parentheses around just the number")
    (number,) = found
    if ":" in number[0] and match.start > number.start():
        raise ParseError(f"{quoted(number[0])} is not a number for certain: it may be a duration")
    value = _value(number[0])
    if not 0 < value < float("inf"):
        raise ParseError(f"{quoted(number[0])} is not a number above 0")
    unit = _UNIT.match(match.line, number.end())
    return Reading(value, unit[1] if unit else "", match.excerpt)


def _numbers(separators: str) -> re.Pattern[str]:
    """Return a pattern for all that may be one number, whether or not it can be read."""
    marks = "".join(mark for mark in f".,:{_GROUPING}" if mark not in separators)
    sign = r"(?:(?<![\w-])[-\u2212])?"
    # The digits in a name such as rank0 take no part in the number after them.
    name = r"(?<=[a-zA-Z])[0-9]+(?=:)"
    joint = rf"[{marks}hm]|h (?=[0-9]+m)|m (?=[0-9.]+s\b)"  # as in 1,000 or 1h 2m 3s
    digits = rf"(?:(?<![\w.])\.)?[0-9]+(?:(?:{joint})[0-9]+)*"
    ending = r"(?:[eE][+-]?[0-9]+|[kKMG]\b)?"
    return re.compile(f"{name}|{sign}{digits}{ending}")


def _value(text: str) -> float:
    if len(text) > _LONGEST_NUMBER:
        raise ParseError(f"{quoted(text)} is not a number that a program would measure")
    if text[-1] in _PREFIXES:
        return _value(text[:-1]) * _PREFIXES[text[-1]]
    if re.fullmatch(r"[0-9]+(:[0-5][0-9]){1,2}(\.[0-9]+)?", text):
        parts = reversed(text.split(":"))
        return sum(float(part) * 60.0**power for power, part in enumerate(parts))
    if duration := re.fullmatch(r"(?:([0-9]+)h ?)?([0-9]+)m ?([0-9]+(?:\.[0-9]+)?)", text):
        return int(duration[1] or 0) * 3600 + int(duration[2]) * 60 + float(duration[3])
    # A comma is between thousands for certain only beside a point, or another comma.
    if re.fullmatch(r"[0-9]{1,3}(,[0-9]{3})+(\.[0-9]+|,[0-9]{3})", text):
        return float(text.replace(",", ""))
    if re.fullmatch(rf"[0-9]{{1,3}}([{_GROUPING}][0-9]{{3}})+(\.[0-9]+)?", text):
        return float(re.sub(f"[{_GROUPING}]", "", text))
    if re.fullmatch(r"[-\u2212]?[0-9]*\.?[0-9]+([eE][+-]?[0-9]+)?", text):
        return float(text.replace("\u2212", "-"))
    cause = "its comma may mark thousands or decimals" if "," in text else "its form is unusual"
    raise ParseError(f"{quoted(text)} is not a number for certain: {cause}")
