"""The kinds of value that an option can take, each with its parser."""

from typing import Any

from topomap.model.arguments import numbers_or_text
from topomap.model.errors import ParseError, PlanError, quoted


class Value:
    """Reads an option's value. This base class takes any value as it is."""

    words: tuple[str, ...] = ()  # for a shell to complete
    expected = "any text"  # what it takes, for messages

    def __init__(self, usage: str) -> None:
        self.usage = usage  # stands for the value in --help

    def from_text(self, text: str) -> object:
        """Read the value from a command line, or from TOPOMAP_OPTIONS. Raises ParseError."""
        return text

    def from_keyword(self, value: Any, keyword: str) -> object:
        """Return a Python program's value in its plain form. Raises PlanError."""
        return value


class Text(Value):
    """Selectors or patterns, which can be checked only against a machine."""


class Numbers(Value):
    """The numbers of CPUs or nodes, or selectors that stand for them."""

    def from_keyword(self, value: Any, keyword: str) -> object:
        return numbers_or_text(value)


class Count(Value):
    """A whole number above 0. The planner checks a keyword's value as it uses it."""

    expected = "a whole number above 0"

    def __init__(self) -> None:
        super().__init__("N")

    def from_text(self, text: str) -> int:
        if not (text.strip().isdecimal() and len(text) < 10 and int(text) > 0):
            raise ParseError(f"{quoted(text)} is not {self.expected}")
        return int(text)


class Words(Value):
    """One of a few words, in any letter case. With `or_count`, a number will do too."""

    def __init__(self, *words: str, or_count: bool = False) -> None:
        super().__init__("|".join(("N", *words) if or_count else words))
        self.words = words
        self._or_count = or_count
        self.expected = " or ".join(("a number", *words) if or_count else words)

    def from_text(self, text: str) -> object:
        word = text.strip().lower()
        if word in self.words:
            return word
        if self._or_count and not word.isalpha():
            return Count().from_text(text)
        raise ParseError(f"{quoted(text)} is not {self.expected}")

    def from_keyword(self, value: Any, keyword: str) -> object:
        if self._or_count and isinstance(value, int):
            return value
        word = str(value).strip().lower()
        if word not in self.words:
            raise PlanError(f"{keyword}= takes {self.expected}, not {value!r}")
        return word
