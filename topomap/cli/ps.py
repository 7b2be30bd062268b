"""Show each process that uses a GPU, and whether it runs near that GPU.

examples:
  topomap ps
  topomap ps --check
  topomap ps 4242 --tree --sample 5
  topomap ps 4242 --device cuda:1
"""

import argparse
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from topomap.cli.common import add_machine_arguments, count, finish, load_machine, seconds
from topomap.cli.parser import Parser
from topomap.discovery.warnings import warnings_for
from topomap.model.device import Device
from topomap.processes.inspection import Process
from topomap.processes.sample import Cause, Load, explain, sample
from topomap.processes.survey import survey
from topomap.views.processes import process_document, processes_table


class _Report(NamedTuple):
    """All that `ps` has found out."""

    processes: Sequence[Process]
    unjudged: int  # the number of processes that could not be judged
    loads: Mapping[int, Load]  # by pid; empty without --sample
    causes: Sequence[Cause]  # what slows the processes; empty without --sample


def add_arguments(parser: Parser) -> None:
    add = parser.add_argument
    add(
        "pids",
        metavar="PID",
        type=count,
        nargs="*",
        help="the processes to show (default: all that use a GPU)",
    )
    add(
        "--device",
        metavar="SELECTOR",
        help="show only this GPU's processes; with PIDs, take this to be the GPU that they use",
    )
    add(
        "--sample",
        metavar="SECONDS",
        type=seconds,
        help="watch the processes for this long, and say what slows them",
    )
    parser.flag("--tree", "include child processes, and group data loaders under their worker")
    parser.flag("--threads", "list each thread's CPUs")
    parser.flag("--check", "exit with 1 if a process is misplaced")
    parser.flag("--strict", "as --check, and also if one cannot be judged")
    add_machine_arguments(parser, why_live_only="ps looks at running processes")


def main(args: argparse.Namespace) -> int:
    machine = load_machine(args)
    device = machine.device(args.device) if args.device else None
    notices = warnings_for(machine, [device] if device else None)
    is_checking = args.check or args.strict
    # A sample or a check takes in descendants too, since it is often the data loaders that starve.
    tree = bool(args.tree or args.sample or is_checking)
    processes, unjudged = survey(machine, args.pids, device, notices, tree=tree)
    report = _Report(processes=processes, unjudged=unjudged, loads={}, causes=[])
    if args.sample and processes:
        report = _with_sample(report, args.sample, _pin_flags(args, device))

    if args.json:
        finish(_document(report, threads=args.threads, sampled=bool(args.sample)), notices)
    else:
        finish(_text(report, threads=args.threads, fold=tree, is_checking=is_checking), notices)

    if is_checking and any(process.problem for process in report.processes):
        return 1
    return 1 if args.strict and unjudged else 0


def _with_sample(report: _Report, duration: float, pin_flags: Sequence[str]) -> _Report:
    """Watch the processes for some seconds, and return the report with their loads and causes.

    A process that one of the causes slows counts as having a problem.
    """
    loads, busy = sample([process.pid for process in report.processes], duration)
    causes = explain(report.processes, loads, busy, pin_flags)
    slowed = {pid for cause in causes for pid in cause.pids}
    processes = [
        process._replace(problem=process.problem or process.pid in slowed)
        for process in report.processes
    ]
    return report._replace(processes=processes, loads=loads, causes=causes)


def _pin_flags(args: argparse.Namespace, device: Device | None) -> list[str]:
    """Return the flags that a suggested `topomap pin` needs, to see what this `ps` has seen."""
    flags = []
    if device and args.pids:
        flags += ["--near", device.name]
    if args.locality:
        flags += ["--locality", args.locality]
    return flags


def _document(report: _Report, *, threads: bool, sampled: bool) -> dict[str, object]:
    """Return what --json prints."""
    entries = [
        process_document(process, report.loads.get(process.pid), threads=threads)
        for process in report.processes
    ]
    document: dict[str, object] = {"processes": entries, "unjudged": report.unjudged}
    if sampled:
        document["findings"] = [cause._asdict() for cause in report.causes]
    return document


def _text(report: _Report, *, threads: bool, fold: bool, is_checking: bool) -> str:
    """Return the table of processes, and a paragraph for each cause of slowness."""
    if report.processes:
        paragraphs = [processes_table(report.processes, report.loads, fold=fold, threads=threads)]
    else:
        paragraphs = ["No process that uses a GPU was found. To see others, give their PIDs."]
    if is_checking and report.unjudged:
        paragraphs.append(f"{report.unjudged} process(es) could not be judged.")
    paragraphs += [f"{cause.evidence}\n{cause.fix}" for cause in report.causes]
    return "\n\n".join(paragraphs)
