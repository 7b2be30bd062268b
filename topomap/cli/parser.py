"""A command's argument parser, and how a command complains. Neither needs a machine."""

import argparse
import sys
from collections.abc import Iterable
from functools import partial
from typing import Any, NoReturn

from topomap.model.errors import TopomapError, printable


class UsageError(TopomapError):
    """The command line is wrong."""


class Parser(argparse.ArgumentParser):
    """One command's parser. Its description and examples come from the command's docstring."""

    def __init__(self, command: str, doc: str) -> None:
        description, _, examples = doc.partition("examples:")
        super().__init__(
            f"topomap {command}",
            description=description,
            epilog=f"examples:{examples}",
            formatter_class=partial(argparse.RawDescriptionHelpFormatter, width=80),
            allow_abbrev=False,
        )

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see {self.prog} --help)")

    def shorten_help(self, *flags: str) -> None:
        """Have -h show only these options, and --help all of them."""
        self._optionals.conflict_handler = "resolve"
        self.add_argument(
            "-h", action=_ShortHelp, nargs=0, const=flags, help="show the main options"
        )

    def flag(self, name: str, text: str) -> None:
        self.add_argument(name, action="store_true", help=text)

    def choice(
        self, name: str, choices: Iterable[str], text: str, default: str | None = None
    ) -> None:
        self.add_argument(name, type=word, choices=list(choices), default=default, help=text)


class _ShortHelp(argparse.Action):
    """Prints the help for only the flags in its `const`."""

    def __call__(self, parser: Any, args: Any, values: Any, flag: Any = None) -> None:
        short = Parser(parser.prog.partition(" ")[2], parser.description)
        short.usage, short.epilog = parser.usage, parser.epilog
        known = parser._option_string_actions
        short._optionals._group_actions[:] = [known[name] for name in self.const]
        short.epilog += f"\n{parser.prog} --help shows all the options."
        short.print_help()
        parser.exit()


def word(text: str) -> str:
    return text.strip().lower()


def complain(message: str) -> None:
    """Print a line on stderr. It takes one write, so that several ranks' lines do not mix."""
    try:
        if sys.stderr:
            sys.stderr.write(f"topomap: {printable(message)}\n")
            sys.stderr.flush()
    except OSError:  # A full disk or a closed pipe must not stop a job, nor change its status.
        sys.stderr = None
