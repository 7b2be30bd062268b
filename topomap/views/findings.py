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
    blocks = [
        "\n".join(
            (
                bold(f"{f.severity}: {f.code}"),
                wrap(f.evidence, "  ", "  "),
                wrap(f.fix, "  fix: ", " " * 7),
            )
        )
        for f in findings
    ]
    reasons: dict[str, list[str]] = {}
    for code, reason in unchecked:
        reasons.setdefault(reason, []).append(code)
    sizes = counted(len(machine.gpus), "GPU"), counted(len(machine.numa_nodes), "NUMA node")
    last = []
    if is_healthy(findings):
        last.append(f"No problem found ({', '.join(sizes)}).")
    if last and list(reasons) == [NOT_RECORDED] and not verbose:
        last[0] += f" Not checked: {listing(sorted(reasons.pop(NOT_RECORDED)), 1)}."
    last += [f"Not checked: {', '.join(codes)} ({why})." for why, codes in reasons.items()]
    return "\n\n".join(filter(None, (*blocks, "\n".join(wrap(s, rest="  ") for s in last))))


def line(findings: Sequence[Finding]) -> str:
    """The worst finding. It has no quotes, since NHC passes a drain reason through `eval`."""
    if not (problems := [finding for finding in findings if finding.severity != "info"]):
        return "no problem found"
    worst, more = problems[0], f" (+{len(problems) - 1} more)" * (len(problems) > 1)
    evidence = re.sub(r"""['"`$\\]""", "", printable(worst.evidence.partition("; it affects")[0]))
    short = textwrap.shorten(evidence, _LINE_LIMIT - len(worst.code + more) - 20, placeholder="...")
    has_address = re.search(r"[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]", short)
    where = f" at {worst.cards[0].address}" if worst.cards and not has_address else ""
    return f"{worst.code}{where}: {short}{more}"


def document(findings: Sequence[Finding], unchecked: Sequence[Unchecked]) -> dict[str, object]:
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
        "unchecked": [each._asdict() for each in unchecked],
    }
