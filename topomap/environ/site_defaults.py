"""Reads TOPOMAP_OPTIONS, in which a site gives defaults for the options of a placement."""

import shlex
from collections.abc import Iterator
from typing import Any, NamedTuple

from topomap.model.errors import ParseError, quoted
from topomap.placement.options import OPTIONS, Trait

VARIABLE = "TOPOMAP_OPTIONS"
_KEYWORDS = {
    option.flag: keyword
    for keyword, option in OPTIONS.items()
    if Trait.NO_SITE_DEFAULT not in option.traits
}


class Default(NamedTuple):
    value: Any
    text: str  # the flag with its value, for messages


def read_defaults(text: str) -> tuple[dict[str, Default], list[str]]:
    """Return the defaults by keyword, and a message for each part that cannot be read.

    If an option, or its rival, is given twice, the later one counts.
    """
    try:
        flags = list(_flags(text))
    except ValueError as error:  # A quote is left open.
        return {}, [f"{quoted(text)} cannot be read: {str(error).lower()}"]
    defaults: dict[str, Default] = {}
    faults = []
    for flag, value in flags:
        try:
            keyword, default = _read_flag(flag, value)
        except ParseError as error:
            faults.append(str(error))
        else:
            defaults.pop(OPTIONS[keyword].rival or keyword, None)
            defaults[keyword] = default
    return defaults, faults


def _flags(text: str) -> Iterator[tuple[str, str | None]]:
    """Yield each flag, with all the words up to the next flag as its value."""
    groups: list[list[str]] = []
    for word in shlex.split(text.removeprefix("\ufeff")):
        if word.startswith("--") or not groups:
            groups.append(word.split("=", 1))
        else:
            groups[-1].append(word)
    for flag, *words in groups:
        yield flag.lower(), " ".join(words).strip() if words else None


def _read_flag(flag: str, text: str | None) -> tuple[str, Default]:
    if flag not in _KEYWORDS:
        raise ParseError(f"{quoted(flag)} is not one of its options: {', '.join(_KEYWORDS)}")
    keyword = _KEYWORDS[flag]
    option = OPTIONS[keyword]
    if option.value is None:
        if text is not None:
            raise ParseError(f"{flag} takes no value")
        return keyword, Default(not option.default, flag)
    if text is None:
        raise ParseError(f"{flag} takes a value")
    try:
        value = option.value.from_text(text)
    except ParseError:
        raise ParseError(f"{flag} takes {option.value.expected}, not {quoted(text)}") from None
    return keyword, Default(value, f"{flag} {text!r}" if " " in text else f"{flag} {text}")
