"""Show who would get which cores, memory nodes and NIC, and why. Changes nothing.

examples:
  topomap plan
  topomap plan --workers 16 --no-smt --reserve 1/l3
  srun "$(topomap plan --format slurm)" python train.py
"""

import argparse

from topomap.binding.memory import POLICIES
from topomap.cli.common import (
    Parser,
    add_machine_arguments,
    add_plan_arguments,
    finish,
    load_machine,
    plan_options,
)
from topomap.placement import exports
from topomap.placement.planner import plan
from topomap.placement.values import Plan


def add_arguments(parser: Parser) -> None:
    formats = ("table", "json", "svg", "slurm", "rankfile", "numactl")
    parser.choice("--format", formats, "default: table", "table")
    parser.choice("--memory", POLICIES, "the memory policy in numactl lines (default: none)")
    add_plan_arguments(parser)
    add_machine_arguments(parser)


def main(args: argparse.Namespace) -> int:
    machine = load_machine(args)
    form = "json" if args.json else args.format
    options = plan_options(args)
    options["nic"] = form in ("table", "json", "svg")
    workers = plan(machine, args.workers, **options)
    document = {"workers": [worker.as_json() for worker in workers]}
    result = document if form == "json" else _render(workers, form, args.memory)
    return finish(result, machine.reader.notices)


def _render(workers: Plan, form: str, memory: str | None) -> str:
    if form == "slurm":
        return exports.slurm_option(workers)
    if form == "rankfile":
        return exports.rankfile(workers)
    if form == "numactl":
        return exports.numactl_lines(workers, memory)
    if form == "svg":
        from topomap.views.svg import svg

        return svg(workers)
    from topomap.views.tables import plan_table

    return plan_table(workers)
