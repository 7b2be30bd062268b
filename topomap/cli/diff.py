"""Group machines that are alike, and say how the others differ from the largest
group. With one machine, compare it with this one.

Exits with 1 if they are not all alike, and with 2 if one cannot be read
or checked.

examples:
  topomap diff recordings/
  topomap diff good.tar.gz node17.tar.gz node18.xml
"""

import argparse
import sys

from topomap.cli.common import Parser, complain, finish
from topomap.health.fleet import Diff, diff
from topomap.model.errors import listing
from topomap.views.text import bold, counted, wrap


def add_arguments(parser: Parser) -> None:
    text = "what --from reads, or a folder of those"
    parser.add_argument("machines", metavar="PATH", nargs="+", help=text)
    parser.flag("--json", "print one JSON object")


def main(args: argparse.Namespace) -> int:
    result = diff(
        *args.machines, progress=_progress if sys.stderr and sys.stderr.isatty() else None
    )
    for each in result.unreadable:
        complain(each.error if each.machine in each.error else f"{each.machine}: {each.error}")
    groups = [
        {
            "machines": group.machines,
            "differences": [
                {"what": d.what, "expected": d.expected, "found": d.found}
                for d in group.differences
            ],
        }
        for group in result.groups
    ]
    document = {"groups": groups, "unreadable": [each._asdict() for each in result.unreadable]}
    finish(document if args.json else _text(result))
    return 2 if result.unreadable else int(len(groups) > 1)


def _progress(done: int, total: int) -> None:
    print(
        "\r\x1b[K" + (f"read {done} of {total}" if done < total else ""),
        end="",
        file=sys.stderr,
        flush=True,
    )


def _text(result: Diff) -> str:
    if not result.groups:
        return "No machine could be read."
    norm, *others = result.groups
    count = len(norm.machines)
    if not others:
        return f"All {count} machines are alike." if count > 1 else "Nothing could be compared."
    blocks = [
        wrap(f"The norm, {counted(count, 'machine')}: {listing(norm.machines, 3)}", rest="  ")
    ]
    for group in others:
        lines = [bold(wrap(f"{', '.join(group.machines)}:"))]
        for each in group.differences:
            names = f" ({listing(each.devices, 4)})" if each.devices else ""
            line = f"{each.what}{names}: {each.found}; expected {each.expected}"
            lines.append(wrap(line, "  ", "    "))
        blocks.append("\n".join(lines))
    return "\n\n".join(blocks)
