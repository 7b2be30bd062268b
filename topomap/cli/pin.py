"""Move every thread of a running process near its GPU.

examples:
  topomap pin 4242
  topomap pin 4242 --near gpu:1 --children --migrate
"""

import argparse

from topomap.cli.common import Parser, add_machine_arguments, count, finish, load_machine
from topomap.discovery.selectors.forms import targets
from topomap.discovery.warnings import warnings_for
from topomap.environ.ownership import is_disabled
from topomap.processes.move import Move, move
from topomap.processes.survey import Process
from topomap.views.processes import memory_text, process_document
from topomap.views.text import numbers


def add_arguments(parser: Parser) -> None:
    parser.add_argument("pid", metavar="PID", type=count)
    parser.add_argument(
        "--near", metavar="SELECTOR,...", action="append", help="default: the GPU that it has open"
    )
    parser.flag("--children", "move its descendants too, and divide its cores among the workers")
    parser.flag("--migrate", "move its pages too")
    parser.flag("--dry-run", "show what would be done")
    parser.flag("--strict", "exit with 1 if there is a warning")
    add_machine_arguments(parser, live="pin moves a running process")


def main(args: argparse.Namespace) -> int:
    machine = load_machine(args)
    near = targets(machine, ",".join(args.near)) if any(args.near or ()) else []
    notices = warnings_for(machine, near or None)
    if disabled := is_disabled(machine.env):
        notices.add("disabled", "TOPOMAP_DISABLE is set, so nothing is moved")
    dry_run = args.dry_run or disabled
    moves = move(
        machine,
        args.pid,
        near,
        notices,
        children=args.children,
        migrate=args.migrate,
        dry_run=dry_run,
    )
    entries = [
        {
            "pid": each.before.pid,
            "cpus": str(each.cpus),
            "memory_nodes": each.memory_nodes,
            "before": process_document(each.before),
            "after": each.after and process_document(each.after),
        }
        for each in moves
    ]
    finish({"moves": entries} if args.json else "\n".join(map(_text, moves)), notices)
    return int(bool(args.strict and notices.faults))


def _text(each: Move) -> str:
    def state(process: Process) -> str:
        return f"CPUs {process.cpus}, memory {memory_text(process)}, {process.verdict}"

    old = each.before
    planned = f"CPUs {each.cpus}, memory node {numbers(each.memory_nodes)} (dry run)"
    after = "not moved" if each.stays else state(each.after) if each.after else planned
    return (
        f"{old.pid} ({old.name}), near {','.join(device.name for device in old.devices)}\n"
        f"  before: {state(old)}\n  after:  {after}"
    )
