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

from topomap.cli.common import finish
from topomap.cli.parser import Parser, complain
from topomap.health.fleet import Diff, Group, diff
from topomap.model.errors import listing
from topomap.views.text import bold, counted, wrap

_CLEAR_LINE = "\r\x1b[K"


def add_arguments(parser: Parser) -> None:
    text = "a recording or XML file, or a folder of them"
    parser.add_argument("machines", metavar="PATH", nargs="+", help=text)
    parser.flag("--json", "print one JSON object")


def main(args: argparse.Namespace) -> int:
    on_terminal = sys.stderr and sys.stderr.isatty()
    result = diff(*args.machines, progress=_show_progress if on_terminal else None)
    for failure in result.unreadable:
        if failure.machine in failure.error:
            complain(failure.error)
        else:
            complain(f"{failure.machine}: {failure.error}")
    finish(_document(result) if args.json else _text(result))
    if result.unreadable:
        return 2
    return 1 if len(result.groups) > 1 else 0


def _show_progress(done: int, total: int) -> None:
    """Rewrite the terminal's last line with the count of machines read, and clear it at the end."""
    line = f"read {done} of {total}" if done < total else ""
    print(_CLEAR_LINE + line, end="", file=sys.stderr, flush=True)


def _document(result: Diff) -> dict[str, object]:
    """Return what --json prints."""
    groups = []
    for group in result.groups:
        differences = [
            {"what": difference.what, "expected": difference.expected, "found": difference.found}
            for difference in group.differences
        ]
        groups.append({"machines": group.machines, "differences": differences})
    return {"groups": groups, "unreadable": [failure._asdict() for failure in result.unreadable]}


def _text(result: Diff) -> str:
    """Return the report for people: the largest group, and then a paragraph for each other one."""
    if not result.groups:
        return "No machine could be read."
    norm, *others = result.groups
    count = len(norm.machines)
    if not others:
        return f"All {count} machines are alike." if count > 1 else "Nothing could be compared."
    heading = wrap(f"The norm, {counted(count, 'machine')}: {listing(norm.machines, 3)}", rest="  ")
    return "\n\n".join([heading, *map(_group_text, others)])


def _group_text(group: Group) -> str:
    """Return a group's machines, and a line for each way in which they differ from the norm."""
    lines = [bold(wrap(f"{', '.join(group.machines)}:"))]
    for difference in group.differences:
        subject = difference.what
        if difference.devices:
            subject += f" ({listing(difference.devices, 4)})"
        line = f"{subject}: {difference.found}; expected {difference.expected}"
        lines.append(wrap(line, "  ", "    "))
    return "\n".join(lines)
