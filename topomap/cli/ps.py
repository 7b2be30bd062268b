"""Show each process that uses a GPU, and whether it runs near that GPU.

examples:
  topomap ps
  topomap ps --check
  topomap ps 4242 --tree --sample 5
  topomap ps 4242 --device cuda:1
"""

import argparse

from topomap.cli.common import Parser, add_machine_arguments, count, finish, load_machine, seconds
from topomap.discovery.warnings import warnings_for
from topomap.model.device import Device
from topomap.processes.sample import Load, explain, sample
from topomap.processes.survey import survey
from topomap.views.processes import process_document, processes_table


def add_arguments(parser: Parser) -> None:
    add = parser.add_argument
    add("pids", metavar="PID", type=count, nargs="*", help="default: all with a GPU")
    add("--device", metavar="SELECTOR", help="the PIDs' GPU; without PIDs, a filter")
    add("--sample", metavar="SECONDS", type=seconds, help="watch, and say what slows them")
    parser.flag("--tree", "take in descendants, and fold data loaders under their rank")
    parser.flag("--threads", "list each thread's CPUs")
    parser.flag("--check", "exit with 1 if a process is misplaced")
    parser.flag("--strict", "as --check, and also if one cannot be judged")
    add_machine_arguments(parser, live="ps looks at running processes")


def main(args: argparse.Namespace) -> int:
    machine = load_machine(args)
    device = machine.device(args.device) if args.device else None
    notices = warnings_for(machine, [device] if device else None)
    checks = args.check or args.strict
    tree = bool(args.tree or args.sample or checks)  # It is often the loaders that starve.
    processes, unjudged = survey(machine, args.pids, device, notices, tree=tree)
    loads: dict[int, Load] = {}
    causes = []
    if args.sample and processes:
        loads, busy = sample([p.pid for p in processes], args.sample)
        causes = explain(processes, loads, busy, _pin_flags(args, device))
    held_back = {pid for cause in causes for pid in cause.pids}
    processes = [p._replace(problem=p.problem or p.pid in held_back) for p in processes]
    if args.json:
        entries = [process_document(p, loads.get(p.pid), threads=args.threads) for p in processes]
        findings = {"findings": [cause._asdict() for cause in causes]} if args.sample else {}
        finish({"processes": entries, "unjudged": unjudged, **findings}, notices)
    else:
        parts = ["No process that uses a GPU was found."]
        if processes:
            parts = [processes_table(processes, loads, fold=tree, threads=args.threads)]
        parts += [f"{unjudged} process(es) could not be judged."] * bool(checks and unjudged)
        finish("\n\n".join(parts + [f"{c.evidence}\n{c.fix}" for c in causes]), notices)
    return int(bool(checks and any(p.problem for p in processes)) or bool(args.strict and unjudged))


def _pin_flags(args: argparse.Namespace, device: Device | None) -> list[str]:
    flags = ["--near", device.name] if device and args.pids else []
    return flags + (["--locality", args.locality] if args.locality else [])
