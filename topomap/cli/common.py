"""What the commands share: options, loading and output."""

import argparse
import json
import re
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from typing import Any, TypeVar

from topomap.cli.parser import Parser, UsageError, complain
from topomap.discovery.load import load
from topomap.discovery.machine import Machine
from topomap.model.errors import Notice, Notices, ParseError, quoted
from topomap.placement.option_values import Count
from topomap.placement.options import GPU_SECTION, OPTIONS, Options, with_defaults

T = TypeVar("T")
SCHEMA = 1


class _Source(argparse.Action):
    """Stores --from, with a warning if that replaces an earlier one."""

    def __call__(self, parser: Any, args: Any, path: Any, flag: Any = None) -> None:
        if args.source not in (None, path):
            complain(f"warning: --from is given more than once, so {args.source} is not read")
        args.source = path


def _argument_type(parse: Callable[[str], T]) -> Callable[[str], T]:
    """Wrap a parser of ours, so that argparse reports its message."""

    def convert(text: str) -> T:
        try:
            return parse(text)
        except ParseError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert


count = _argument_type(Count().from_text)


def seconds(text: str) -> float:
    is_number = re.fullmatch(r"\s*[0-9]{0,7}\.?[0-9]+\s*s?\s*", text)
    if not is_number or not 0 < float(text.strip(" s")) < 1e7:
        raise argparse.ArgumentTypeError(f"{quoted(text)} is not a number of seconds above 0")
    return float(text.strip(" s"))


def _variable(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals or not name.strip():
        raise argparse.ArgumentTypeError(f"{quoted(text)} is not NAME=VALUE")
    return name.strip(), value


def add_machine_arguments(parser: Parser, why_live_only: str | None = None) -> None:
    """Add --json and the flags of `load`. With `why_live_only`, --from is refused."""
    parser.set_defaults(why_live_only=why_live_only)
    parser.flag("--json", "print one JSON object")
    add = parser.add_argument_group("the machine").add_argument
    text = (
        argparse.SUPPRESS
        if why_live_only
        else (
            "read a saved machine instead: a recording, a copy of /sys, hwloc's or NCCL's XML, or "
            "`example`, a server with 8 GPUs"
        )
    )
    add("--from", dest="source", metavar="PATH", action=_Source, help=text)
    add(
        "--locality",
        metavar="FILE",
        help="say which CPUs are near each device, where firmware does not: a TOML override "
        "file, or an NCCL topology",
    )
    add(
        "--allowed-cpus",
        metavar="CPUS",
        help="act as if only these CPUs were allowed: a list such as 0-15, a mask or a selector",
    )
    add(
        "--env",
        metavar="NAME=VALUE",
        type=_variable,
        action="append",
        default=[],
        help="act as if this environment variable were set",
    )
    add("--no-opencl", action="store_true", help="load no OpenCL driver")
    add(
        "--driver-timeout",
        metavar="SECONDS",
        type=float,
        help="how long to wait for a GPU driver to answer (default 10)",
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
    if args.why_live_only and args.source is not None:
        raise UsageError(f"{args.why_live_only}, so it cannot take --from")
    if args.why_live_only and sys.platform != "linux":
        raise UsageError(f"{args.why_live_only}, which needs Linux")
    return load(**load_options(args))


def add_plan_arguments(
    parser: Parser, workers_help: str, without: Collection[str] = ()
) -> argparse._ArgumentGroup:
    """Add --workers, and a flag for each option but those in `without`.

    Returns the help's section on GPUs, for a command to add flags of its own.
    """
    titles = dict.fromkeys(option.section for option in OPTIONS.values())
    sections = {title: parser.add_argument_group(title) for title in titles}
    sections[GPU_SECTION].add_argument("--workers", metavar="N", type=count, help=workers_help)
    for keyword, option in OPTIONS.items():
        if keyword in without:
            continue
        add = partial(
            sections[option.section].add_argument,
            option.flag,
            dest=keyword,
            default=option.default,
            help=option.help,
        )
        if option.value:
            add(metavar=option.value.usage, type=_argument_type(option.value.from_text))
        else:
            add(action="store_false" if option.default else "store_true")
    return sections[GPU_SECTION]


def plan_options(args: argparse.Namespace) -> Options:
    """Return the options that the flags of `add_plan_arguments` have given."""
    given = {name: value for name, value in vars(args).items() if name in OPTIONS}
    return with_defaults(given, "plan")


def note_defaults(flags: Collection[str]) -> None:
    if flags:
        complain(f"from TOPOMAP_OPTIONS: {' '.join(flags)}")


def warn(notices: Iterable[Notice]) -> None:
    for notice in notices:
        complain(f"warning: {notice.message}")


def finish(result: str | Mapping[str, object], *warnings: Iterable[Notice]) -> int:
    """Print the warnings, and text as it is or a document as JSON. Returns the status 0."""
    notices = Notices(*warnings)
    if not isinstance(result, str):
        listed = [notice._asdict() for notice in notices]
        result = json.dumps({"schema": SCHEMA, **result, "warnings": listed}, indent=2)
    warn(notices)
    print(result)
    return 0
