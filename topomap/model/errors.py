"""Errors, warnings, and the wording of their messages."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from topomap.model.codes import FAILS_STRICT


def printable(text: str) -> str:
    r"""Return `text` with escapes for the characters that a terminal or XML parser would act on.

    >>> print(printable("H100\x1b[2J"))
    H100\x1b[2J
    """
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def quoted(text: str) -> str:
    """Return someone else's text in quotes, short and safe enough for a one-line message."""
    return repr(text if len(text) <= 60 else text[:57] + "...")


def listing(names: Sequence[str], most: int = 8) -> str:
    """Return names as an English phrase, which only counts those after the first `most`.

    >>> listing(["a", "b", "c"]), listing(list("abcde"), most=3), listing([])
    ('a, b and c', 'a, b, c and 2 more', 'none')
    """
    if len(names) > most:
        names = [*names[:most], f"{len(names) - most} more"]
    all_but_last = ", ".join(names[:-1])
    return " and ".join(filter(None, [all_but_last, *names[-1:]])) or "none"


class TopomapError(Exception):
    """The base of every error that topomap raises.

    For example:

        try:
            topomap.pin("cuda:0")
        except topomap.TopomapError as error:
            print(f"not pinned: {error}")
    """


class ParseError(TopomapError, ValueError):
    """A CPU set, PCI address or other value is malformed.

    For example, `topomap.CpuSet("3-1")` raises it.
    """


class SelectorError(TopomapError, LookupError, ValueError):
    """A selector names nothing on this machine, or several things.

    For example, `topomap.load("example").device("cuda:9")` raises it.
    """


class AmbiguousSelectorError(SelectorError):
    """A selector fits several things."""


class FormatError(TopomapError, ValueError):
    """A file is missing, damaged, past a limit, or not what it should be.

    For example, `topomap.load("missing.tar.gz")` raises it.
    """


class PlanError(TopomapError, ValueError):
    """The options ask for something that the machine cannot give.

    For example, `topomap.plan(topomap.load("example"), cores_per_worker=1000)` raises it.
    """


class BindError(TopomapError, RuntimeError):
    """A placement could not be applied.

    For example, `topomap.pin(strict=True)` raises it in place of a warning.
    """


class OpenCLError(TopomapError, RuntimeError):
    """An OpenCL call failed. `name` is OpenCL's name for `code`, as in CL_INVALID_VALUE.

    For example:

        except topomap.OpenCLError as error:
            if error.name == "CL_OUT_OF_RESOURCES":
                ...
    """

    def __init__(self, message: str, code: int | None = None, name: str | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.name = name


class BuildError(OpenCLError):
    """An OpenCL program did not build. `log` is the compiler's whole output.

    For example:

        except topomap.BuildError as error:
            print(error.log)
    """

    log = ""


class TopomapWarning(RuntimeWarning):
    """A problem in the environment that did not stop the job.

    For example, this line silences them all:

        warnings.simplefilter("ignore", topomap.TopomapWarning)
    """


class Notice(NamedTuple):
    """A warning: a stable code for programs and a message for people."""

    code: str
    message: str


class Notices:
    """A list of warnings that drops repeats, and keeps only the first few that have each code."""

    _MOST_OF_A_KIND = 10

    def __init__(self, *groups: Iterable[Notice]) -> None:
        self._messages: dict[str, list[str]] = {}
        self.extend(notice for group in groups for notice in group)

    def extend(self, notices: Iterable[Notice]) -> None:
        for notice in notices:
            self.add(*notice)

    def add(self, code: str, message: str) -> None:
        messages = self._messages.setdefault(code, [])
        message = printable(message)
        if message in messages or len(messages) > self._MOST_OF_A_KIND:
            return
        if len(messages) == self._MOST_OF_A_KIND:
            message = f"further warnings of the kind '{code}' are left out"
        messages.append(message)

    @property
    def faults(self) -> list[Notice]:
        """The warnings that fail `--strict`. The others are advice."""
        return [notice for notice in self if FAILS_STRICT[notice.code]]

    def __iter__(self) -> Iterator[Notice]:
        for code, messages in list(self._messages.items()):
            yield from (Notice(code, message) for message in messages)
