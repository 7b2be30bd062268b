"""What the commands share: options, loading and output."""

from __future__ import annotations

import argparse
import re
import sys
from collections.abc import Collection, Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

from topomap.model.errors import Notice, Notices, TopomapError, printable, quoted

if TYPE_CHECKING:
    from topomap.discovery.machine import Machine
    from topomap.placement.options import Options

SCHEMA = 1
# topomap is not translated, and argparse's search for translations costs every command 2 ms.
vars(argparse)["_"] = str


class UsageError(TopomapError):
    """The command line is wrong."""


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, doc: str) -> None:
        description, _, examples = doc.partition("examples:")
        super().__init__(
            f"topomap {command}",
            description=description,
            epilog=f"examples:{examples}",
            # With a width of its own, argparse does not import shutil to find one.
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
    def __call__(self, parser: Any, args: Any, values: Any, flag: Any = None) -> None:
        short = Parser(parser.prog.partition(" ")[2], parser.description)
        short.usage, short.epilog = parser.usage, parser.epilog
        known = parser._option_string_actions
        short._optionals._group_actions[:] = [known[each] for each in self.const]
        short.epilog += f"\n{parser.prog} --help shows all the options."
        short.print_help()
        parser.exit()


class _Source(argparse.Action):
    def __call__(self, parser: Any, args: Any, path: Any, flag: Any = None) -> None:
        if args.source not in (None, path):
            complain(f"warning: --from is given more than once, so {args.source} is not read")
        args.source = path


def word(text: str) -> str:
    return text.strip().lower()


def count(text: str) -> int:
    if not (text.strip().isdecimal() and len(text) < 10 and int(text) > 0):
        raise argparse.ArgumentTypeError(f"{quoted(text)} is not a whole number above 0")
    return int(text)


def seconds(text: str) -> float:
    if (
        not re.fullmatch(r"\s*[0-9]{0,7}\.?[0-9]+\s*s?\s*", text)
        or not 0 < float(text.strip(" s")) < 1e7
    ):
        raise argparse.ArgumentTypeError(f"{quoted(text)} is not a number of seconds above 0")
    return float(text.strip(" s"))


def _word_or_count(words: tuple[str, ...], takes_count: bool, text: str) -> str | int:
    if word(text) in words:
        return word(text)
    if takes_count and not text.strip().isalpha():
        return count(text)
    choices = " or ".join(["a number"] * takes_count + list(words))
    raise argparse.ArgumentTypeError(f"{quoted(text)} is not {choices}")


def _variable(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals or not name.strip():
        raise argparse.ArgumentTypeError(f"{quoted(text)} is not NAME=VALUE")
    return name.strip(), value


def add_machine_arguments(parser: Parser, live: str | None = None) -> None:
    """`live` says why the command needs this very machine."""
    parser.set_defaults(live=live)
    parser.flag("--json", "print one JSON object")
    add = parser.add_argument_group("the machine").add_argument
    text = argparse.SUPPRESS if live else "a recording, folder, XML file, or `example`"
    add("--from", dest="source", metavar="PATH", action=_Source, help=text)
    add("--locality", metavar="FILE", help="overrides: TOML, or an NCCL topology")
    add("--allowed-cpus", metavar="CPUS", help="take these as allowed: a list, mask or selector")
    add(
        "--env",
        metavar="NAME=VALUE",
        type=_variable,
        action="append",
        default=[],
        help="take this variable as set",
    )
    add("--no-opencl", action="store_true", help="load no OpenCL driver")
    add(
        "--driver-timeout",
        metavar="SECONDS",
        type=float,
        help="how long a driver may take (default 10)",
    )


def load_options(args: argparse.Namespace) -> dict[str, Any]:
    return {
        "path": args.source,
        "locality": args.locality,
        "allowed_cpus": args.allowed_cpus,
        "env": dict(args.env),
        "opencl": not args.no_opencl,
        "driver_timeout": args.driver_timeout,
    }


def load_machine(args: argparse.Namespace) -> Machine:
    from topomap.discovery.load import load

    if args.live and args.source is not None:
        raise UsageError(f"{args.live}, so it cannot take --from")
    if args.live and sys.platform != "linux":
        raise UsageError(f"{args.live}, which needs Linux")
    return load(**load_options(args))


def add_plan_arguments(
    parser: Parser, workers: str, without: str = "", **after: Mapping[str, Mapping[str, Any]]
) -> None:
    """`after` has the command's own flags, by the keyword of the option that they follow."""
    from topomap.placement.options import OPTIONS, SECTIONS

    add = parser.add_argument_group("workers and their GPUs").add_argument
    add("--workers", metavar="N", type=count, help=workers)
    for keyword, (default, usage, text, words) in OPTIONS.items():
        if keyword in SECTIONS:
            add = parser.add_argument_group(SECTIONS[keyword]).add_argument
        flag, _, value = usage.partition(" ")
        kind: dict[str, Any] = {"metavar": value, "type": count if value == "N" else str}
        if words:
            kind["type"] = partial(_word_or_count, words, value.startswith("N|"))
        elif not value:
            kind = {"action": "store_false" if default else "store_true"}
        if keyword != without:
            add(flag, dest=keyword, default=default, help=text, **kind)
        for own, settings in after.get(keyword, {}).items():
            add(own, **settings)


def plan_options(args: argparse.Namespace) -> Options:
    from topomap.placement.options import OPTIONS, with_defaults

    return with_defaults({k: value for k, value in vars(args).items() if k in OPTIONS}, "plan")


def complain(message: str) -> None:
    # One write, so that the lines of several ranks do not mix.
    try:
        if sys.stderr:
            sys.stderr.write(f"topomap: {printable(message)}\n")
            sys.stderr.flush()
    except OSError:  # a full disk or a closed pipe must not stop a job, nor change its status
        sys.stderr = None


def note_defaults(flags: Collection[str]) -> None:
    if flags:
        complain(f"from TOPOMAP_OPTIONS: {' '.join(flags)}")


def warn(notices: Iterable[Notice]) -> None:
    for notice in notices:
        complain(f"warning: {notice.message}")


def finish(result: str | Mapping[str, object], *warnings: Iterable[Notice]) -> int:
    """Print text as it is, or a document as JSON."""
    notices = Notices(*warnings)
    if not isinstance(result, str):
        import json

        listed = [notice._asdict() for notice in notices]
        result = json.dumps({"schema": SCHEMA, **result, "warnings": listed}, indent=2)
    warn(notices)
    print(result)
    return 0
