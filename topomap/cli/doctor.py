"""Check the machine for what makes GPU jobs slow. Exits with 1 on a real problem.

examples:
  topomap doctor
  topomap doctor --expect good.tar.gz --fail-on pcie-errors --format line
  topomap doctor --json --from example
"""

import argparse
import difflib

from topomap.cli.common import add_machine_arguments, finish, load_machine
from topomap.cli.parser import Parser, UsageError, word
from topomap.discovery.load import load
from topomap.health.doctor import report
from topomap.health.findings import CODES, is_healthy
from topomap.health.policy import against, with_policy
from topomap.model.errors import listing, quoted
from topomap.views import findings as views
from topomap.views.metrics import metrics

# The code of the machine's warning that says the same as a finding, where the two codes differ.
_WARNING_OF = {"locality-hidden": "locality-unknown", "opencl-broken": "opencl-unavailable"}


def add_arguments(parser: Parser) -> None:
    text = "also compare with this recording of a good machine"
    parser.add_argument("--expect", metavar="FILE", help=text)
    for flag, text in (
        ("--ignore", "leave these findings out"),
        ("--fail-on", "fail on these findings, even if their severity is only info"),
    ):
        parser.add_argument(
            flag, metavar="CODE,...", type=_codes, action="extend", default=[], help=text
        )
    forms = ("text", "json", "prometheus", "line")
    parser.choice(
        "--format",
        forms,
        "default: text; line is one line, to give a scheduler as the reason for draining the "
        "machine",
        default="text",
    )
    parser.flag("--verbose", "list every check that a recording has no data for")
    add_machine_arguments(parser)


def _codes(text: str) -> list[str]:
    """Return the codes in a list that has commas or spaces. Refuse a code that no finding has."""
    codes = word(text).replace(",", " ").split()
    for code in codes:
        if code not in CODES:
            like = difflib.get_close_matches(code, CODES, 1)
            hint = f"did you mean {like[0]}?" if like else f"the codes are {', '.join(CODES)}"
            raise argparse.ArgumentTypeError(f"no finding has the code {quoted(code)}; {hint}")
    return codes


def main(args: argparse.Namespace) -> int:
    if both := sorted({*args.ignore} & {*args.fail_on}):
        raise UsageError(f"both --ignore and --fail-on have {listing(both)}")
    machine = load_machine(args)
    found = report(machine) if args.expect is None else against(machine, load(args.expect))
    findings, unchecked = with_policy(found, args.ignore, args.fail_on)
    result: str | dict[str, object]
    form = "json" if args.json else args.format
    match form:
        case "json":
            result = views.document(findings, unchecked)
        case "prometheus":
            result = metrics(machine, findings, unchecked)
        case "line":
            result = views.line(findings)
        case _:
            result = views.text(machine, findings, unchecked, args.verbose)
    # A warning that repeats a finding is left out, even if --ignore has dropped that finding.
    all_findings, _ = found
    repeated = {_WARNING_OF.get(finding.code, finding.code) for finding in all_findings}
    finish(result, [notice for notice in machine.warnings if notice.code not in repeated])
    return 0 if is_healthy(findings) else 1
