"""Check the machine for what makes GPU jobs slow. Exits with 1 on a real problem.

examples:
  topomap doctor
  topomap doctor --json --from machine.tar.gz
"""

import argparse

from topomap.cli.common import Parser, add_machine_arguments, finish, load_machine
from topomap.health.doctor import examine
from topomap.views.text import bold, counted, wrap

_WARNING_OF = {"locality-hidden": "locality-unknown", "opencl-broken": "opencl-unavailable"}


def add_arguments(parser: Parser) -> None:
    add_machine_arguments(parser)


def main(args: argparse.Namespace) -> int:
    machine = load_machine(args)
    findings = examine(machine)
    healthy = all(finding.severity == "info" for finding in findings)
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
    if healthy:
        sizes = counted(len(machine.gpus), "GPU"), counted(len(machine.numa_nodes), "NUMA node")
        blocks.append(f"No problem found ({', '.join(sizes)}).")
    document = {"healthy": healthy, "findings": [finding._asdict() for finding in findings]}
    # What is a finding is not also a warning.
    told = {_WARNING_OF.get(finding.code, finding.code) for finding in findings}
    others = [notice for notice in machine.warnings if notice.code not in told]
    finish(document if args.json else "\n\n".join(blocks), others)
    return int(not healthy)
