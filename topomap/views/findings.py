"""`doctor`'s report as text, as one line, and as JSON."""

import re
import textwrap
from collections.abc import Sequence

from topomap.discovery.machine import Machine
from topomap.health.findings import NOT_RECORDED, Finding, Unchecked, is_healthy
from topomap.model.errors import listing, printable
from topomap.views.text import bold, counted, wrap

_LINE_LIMIT = 140


def text(
    machine: Machine, findings: Sequence[Finding], unchecked: Sequence[Unchecked], verbose: bool
) -> str:
    """Return a paragraph for each finding, and a last one that says what was not checked."""
    paragraphs = [_paragraph(finding) for finding in findings]
    if closing := _closing_lines(machine, findings, unchecked, verbose):
        paragraphs.append("\n".join(wrap(sentence, rest="  ") for sentence in closing))
    return "\n\n".join(paragraphs)


def _paragraph(finding: Finding) -> str:
    heading = bold(f"{finding.severity}: {finding.code}")
    evidence = wrap(finding.evidence, first="  ", rest="  ")
    fix = wrap(finding.fix, first="  fix: ", rest="       ")
    return f"{heading}\n{evidence}\n{fix}"


def _closing_lines(
    machine: Machine, findings: Sequence[Finding], unchecked: Sequence[Unchecked], verbose: bool
) -> list[str]:
    """Return a line if the machine is healthy, and one for each reason for skipping checks."""
    codes_by_reason: dict[str, list[str]] = {}
    for code, reason in unchecked:
        codes_by_reason.setdefault(reason, []).append(code)
    lines = [f"Not checked: {', '.join(codes)} ({why})." for why, codes in codes_by_reason.items()]
    if not is_healthy(findings):
        return lines
    gpus = counted(len(machine.gpus), "GPU")
    nodes = counted(len(machine.numa_nodes), "NUMA node")
    verdict = f"No problem found ({gpus}, {nodes})."
    if list(codes_by_reason) == [NOT_RECORDED] and not verbose:
        return [f"{verdict} Not checked: {listing(sorted(codes_by_reason[NOT_RECORDED]), 1)}."]
    return [verdict, *lines]


def line(findings: Sequence[Finding]) -> str:
    """Return the worst finding as one short line.

    The line has no quotes, since NHC passes a drain reason through `eval`.
    """
    problems = [finding for finding in findings if finding.severity != "info"]
    if not problems:
        return "no problem found"
    worst = problems[0]
    more = f" (+{len(problems) - 1} more)" if len(problems) > 1 else ""
    evidence = re.sub(r"""['"`$\\]""", "", printable(worst.evidence.partition("; it affects")[0]))
    room = _LINE_LIMIT - len(worst.code + more) - 20  # That leaves enough for an address.
    short = textwrap.shorten(evidence, room, placeholder="...")
    has_address = re.search(r"[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]", short)
    where = f" at {worst.cards[0].address}" if worst.cards and not has_address else ""
    return f"{worst.code}{where}: {short}{more}"


def document(findings: Sequence[Finding], unchecked: Sequence[Unchecked]) -> dict[str, object]:
    """Return the report as JSON data."""
    return {
        "healthy": is_healthy(findings),
        "findings": [
            {
                "code": finding.code,
                "severity": finding.severity,
                "evidence": finding.evidence,
                "fix": finding.fix,
                "devices": finding.devices,
                "pci": [str(card.address) for card in finding.cards],
            }
            for finding in findings
        ],
        "unchecked": [check._asdict() for check in unchecked],
    }
