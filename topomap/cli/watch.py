"""Report GPUs, NICs and CPUs that come and go, and how locality changes.

With --json, each event is one JSON object on a line of its own.

examples:
  topomap watch
  topomap watch --json --timeout 60
"""

import argparse
import json
import time
import warnings

from topomap.cli.common import SCHEMA, add_machine_arguments, count, load_machine
from topomap.cli.parser import Parser, complain
from topomap.health.watch import Event, watch
from topomap.views.documents import text
from topomap.views.text import numbers


def add_arguments(parser: Parser) -> None:
    parser.add_argument(
        "--timeout",
        metavar="SECONDS",
        type=count,
        help="stop after this long (default: run until interrupted)",
    )
    parser.add_argument(
        "--interval",
        metavar="SECONDS",
        type=count,
        default=5,
        help="how often to check if the kernel reports no change (default 5)",
    )
    add_machine_arguments(parser, why_live_only="watch follows this machine")


def main(args: argparse.Namespace) -> int:
    machine = load_machine(args)
    with warnings.catch_warnings(record=True) as caught:
        events = watch(args.timeout, interval=args.interval, locality=args.locality)
    for warning in caught:
        complain(f"warning: {warning.message}")
    complain(f"watching {len(machine.cpus)} CPUs and {len(machine.gpus)} GPUs")
    for event in events:
        print(_json(event) if args.json else _text(event), flush=True)
    return 0


def _json(event: Event) -> str:
    """Return an event as one line of JSON."""
    document = {"schema": SCHEMA, "time": time.time(), **event._asdict(), "warnings": []}
    document["pci"] = text(event.pci)
    document["cpus"] = text(event.cpus)
    document["previous_cpus"] = text(event.previous_cpus)
    return json.dumps(document)


def _text(event: Event) -> str:
    """Return an event as one line for people."""
    line = f"{time.strftime('%H:%M:%S')}  {event.action:<7}  {event.kind}  {event.name}"
    if event.pci:
        line += f"  {event.pci}"
    line += f"  node {numbers(event.numa_nodes, '?')}"
    if event.previous_cpus and event.previous_cpus != event.cpus:
        line += f"  CPUs {event.previous_cpus} -> {event.cpus}"
    elif event.pci:
        line += f"  CPUs {event.cpus}"
    return line
