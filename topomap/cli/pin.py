"""Move every thread of a running process near its GPU.

examples:
  topomap pin 4242
  topomap pin 4242 --near gpu:1 --children --migrate
"""

import argparse

from topomap.cli.common import add_machine_arguments, count, finish, load_machine
from topomap.cli.parser import Parser
from topomap.discovery.selectors.forms import targets
from topomap.discovery.warnings import warnings_for
from topomap.environ.ownership import is_disabled
from topomap.processes.inspection import Process
from topomap.processes.move import Move, move
from topomap.views.processes import memory_text, process_document
from topomap.views.text import numbers


def add_arguments(parser: Parser) -> None:
    parser.add_argument("pid", metavar="PID", type=count)
    parser.add_argument(
        "--near",
        metavar="SELECTOR,...",
        action="append",
        help="the GPU to move it near, such as cuda:1 (default: the one that it has open)",
    )
    parser.flag("--children", "move its descendants too, and divide its cores among the workers")
    parser.flag("--migrate", "move its memory too")
    parser.flag("--dry-run", "show what would be done")
    parser.flag("--strict", "exit with 1 if there is a warning")
    add_machine_arguments(parser, why_live_only="pin moves a running process")


def main(args: argparse.Namespace) -> int:
    machine = load_machine(args)
    names_devices = args.near and any(args.near)  # An empty --near counts as none.
    near = targets(machine, ",".join(args.near)) if names_devices else []
    notices = warnings_for(machine, near or None)
    disabled = is_disabled(machine.env)
    if disabled:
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
    if args.json:
        finish({"moves": [_document(process_move) for process_move in moves]}, notices)
    else:
        finish("\n".join(_text(process_move) for process_move in moves), notices)
    return 1 if args.strict and notices.faults else 0


def _document(process_move: Move) -> dict[str, object]:
    """Return what --json prints for one process."""
    return {
        "pid": process_move.before.pid,
        "cpus": str(process_move.cpus),
        "memory_nodes": process_move.memory_nodes,
        "before": process_document(process_move.before),
        "after": process_document(process_move.after) if process_move.after else None,
    }


def _text(process_move: Move) -> str:
    """Return three lines for people: which process it is, where it was, and where it is now."""
    if process_move.stays:
        after = "not moved"
    elif process_move.after:
        after = _whereabouts(process_move.after)
    else:
        nodes = numbers(process_move.memory_nodes)
        after = f"CPUs {process_move.cpus}, memory node {nodes} (dry run)"
    process = process_move.before
    devices = ",".join(device.name for device in process.devices)
    return (
        f"{process.pid} ({process.name}), near {devices}\n"
        f"  before: {_whereabouts(process)}\n"
        f"  after:  {after}"
    )


def _whereabouts(process: Process) -> str:
    """Return a process's CPUs, its memory and the verdict on them, in words."""
    return f"CPUs {process.cpus}, memory {memory_text(process)}, {process.verdict}"
