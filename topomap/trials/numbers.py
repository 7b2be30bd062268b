"""Finds the numbers in a line of a program's output, and reads them in their many forms."""

import re

from topomap.model.errors import ParseError, quoted

_LONGEST = 40  # characters in a number
_GROUPING = "_'\u2019\u00a0\u2009\u202f"  # These marks only ever stand between thousands.
_PREFIXES = {"k": 1e3, "K": 1e3, "M": 1e6, "G": 1e9}
_SECONDS_BY_UNIT = {
    "d|days?": 86400,
    "h|hrs?|hours?": 3600,
    "m|mins?|minutes?": 60,
    "s|secs?|seconds?": 1,
    "ms|msecs?|milliseconds?": 1e-3,
    "[uµμ]s|usecs?|microseconds?": 1e-6,
    "ns|nsecs?|nanoseconds?": 1e-9,
}
_TIME_UNIT = f"(?:{'|'.join(_SECONDS_BY_UNIT)})(?![a-zA-Z])"
_DECIMAL = r"[0-9]+(?:\.[0-9]+)?"
_CLOCK = r"[0-9]+(?::[0-5][0-9]){1,2}(?:\.[0-9]+)?"
_TIME_PART = rf"({_DECIMAL}) ?({_TIME_UNIT})"
# A time in several units, as in 1m23.4s, "1 min 23 s", "1 day, 2:03:04" and Slurm's 1-02:03:04.
# Keras's "12s 150ms/step" is two numbers.
_DURATION = (
    rf"(?:{_TIME_PART},? ?)+(?:{_CLOCK}|{_TIME_PART})(?![0-9/])"
    r"|[0-9]+-[0-9]{2}:[0-9]{2}:[0-9]{2}"
)
# Units that programs change as a value grows. tqdm turns from it/s to s/it.
_UNIT = re.compile(
    rf"[\s(\[]*(it/s|s/it|{_TIME_UNIT}|[kKMGTP]i?[Bb]|[kKMGTB](?=\b|it|[A-Z])|[mb]illion)"
)


def find_numbers(line: str, separators: str = "") -> list[re.Match[str]]:
    """Return all that may be one number, readable or not. `separators` never belong to one."""
    marks = "".join(mark for mark in f".,:{_GROUPING}" if mark not in separators)
    label = r"(?<=[a-zA-Z])[0-9]+(?=:)"  # The 0 of "rank0:" is no part of the number after it.
    sign = r"(?:(?<![\w-])[-\u2212])?"
    digits = rf"(?:(?<![\w.])\.)?[0-9]+(?:[{marks}hm][0-9]+)*"
    ending = r"(?:\.?[eEdD][+-][0-9]+|[eE][0-9]+|[kKMG]\b)?"
    return list(re.finditer(f"{label}|{_DURATION}|{sign}{digits}{ending}", line))


def unit_of(number: re.Match[str]) -> str:
    """Return the unit after a number if it is one that could change from run to run, or else ""."""
    if re.fullmatch(f"{_DURATION}|{_CLOCK}", number[0]):
        return "1 s"
    unit = _UNIT.match(number.string, number.end())
    if not unit:
        return ""
    seconds = _seconds_in(unit[1])
    return unit[1] if seconds is None else f"{seconds} s"


def without_prefixes(line: str) -> str:
    """Return a line with each number such as 1.2k written out."""
    return re.sub(rf"(?<![\w.,]){_DECIMAL}[kKMG]\b", lambda found: f"{value_of(found[0]):f}", line)


def value_of(text: str) -> float:
    """Read one number, with a duration in seconds. Raises ParseError if it is ambiguous.

    >>> [value_of(text) for text in ("1,100.0", "1.5e+03", "1.2k", "1m23.5s", "1 day, 0:00:01")]
    [1100.0, 1500.0, 1200.0, 83.5, 86401.0]
    """
    if len(text) > _LONGEST:
        raise ParseError(f"{quoted(text)} is not a number that a program would measure")
    if re.fullmatch(f"{_DURATION}|{_CLOCK}", text):
        return _duration(text)
    if text[-1] in _PREFIXES:
        return value_of(text[:-1]) * _PREFIXES[text[-1]]
    # A comma is between thousands for certain only beside a point, or another comma.
    if re.fullmatch(r"[0-9]{1,3}(,[0-9]{3})+(\.[0-9]+|,[0-9]{3})", text):
        return float(text.replace(",", ""))
    if re.fullmatch(rf"[0-9]{{1,3}}([{_GROUPING}][0-9]{{3}})+(\.[0-9]+)?", text):
        return float(re.sub(f"[{_GROUPING}]", "", text))
    try:
        return float(text.replace("\u2212", "-").lower().replace("d", "e").replace("_", "?"))
    except ValueError:
        cause = "its comma may mark thousands or decimals" if "," in text else "its form is unusual"
        raise ParseError(f"{quoted(text)} is ambiguous as a number: {cause}") from None


def _duration(text: str) -> float:
    """Return the seconds in a text that matches _DURATION or _CLOCK."""
    parts = re.findall(_TIME_PART, text.replace("-", "d "))
    sizes = [_seconds_in(unit) or 0 for _, unit in parts]
    if sizes != sorted(set(sizes), reverse=True):
        raise ParseError(f"{quoted(text)} is ambiguous as a number: it may be several durations")
    seconds = sum(float(count) * size for (count, _), size in zip(parts, sizes, strict=True))
    if clock := re.search(_CLOCK, text):
        fields = reversed(clock[0].split(":"))
        seconds += sum(float(field) * 60.0**power for power, field in enumerate(fields))
    return seconds


def _seconds_in(unit: str) -> float | None:
    sizes = (size for names, size in _SECONDS_BY_UNIT.items() if re.fullmatch(names, unit))
    return next(sizes, None)
