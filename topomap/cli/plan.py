"""Show who would get which cores, memory nodes and NIC, and why. Changes nothing.

examples:
  topomap plan
  topomap plan --workers 16 --no-smt --reserve 1/l3
  srun "$(topomap plan --format slurm)" python train.py
"""

import argparse
import shlex

from topomap.cli.common import (
    add_machine_arguments,
    add_plan_arguments,
    finish,
    load_machine,
    note_defaults,
    plan_options,
)
from topomap.cli.parser import Parser
from topomap.decision.plan import plan_for
from topomap.decision.request import Request
from topomap.exports import EXPORTS, export, exports_of
from topomap.placement.idle import idle_nodes
from topomap.placement.options import Trait, having, policy_of
from topomap.placement.values import Plan
from topomap.views.tables import plan_table


def add_arguments(parser: Parser) -> None:
    parser.usage = "topomap plan [OPTIONS]"
    formats = ("table", "json", "svg", *exports_of("plan"))
    parser.choice("--format", formats, "default: table", "table")
    without = ["nic", *having(Trait.NEEDS_A_PROCESS)]  # A plan shows NICs unasked.
    add_plan_arguments(parser, "plan for N workers (default: one for each visible GPU)", without)
    add_machine_arguments(parser)


def main(args: argparse.Namespace) -> int:
    machine = load_machine(args)
    form = "json" if args.json else args.format
    options = plan_options(args) | {"nic": form not in EXPORTS}
    plan, request = plan_for(machine, args.workers, Request(options=options))
    defaults = list(request.defaults.values())
    if form != "json":
        note_defaults(defaults)
    if form in EXPORTS:
        text, notices = export(form, plan, policy_of(request.options))
        return finish(text, notices, plan.warnings)

    plan.warnings += tuple(idle_nodes(machine, plan, request.options))
    if form == "json":
        return finish({"workers": _documents(plan), "defaults": defaults}, plan.warnings)
    if form == "svg":
        from topomap.views.svg.picture import svg  # It brings in xml.

        return finish(svg(plan), plan.warnings)
    return finish(_table(plan), plan.warnings)


def _documents(plan: Plan) -> list[dict[str, object]]:
    pairs = zip(plan, plan.env, strict=True)
    return [worker.as_json() | ({"env": env} if env else {}) for worker, env in pairs]


def _table(plan: Plan) -> str:
    """Return the plan's table, and below it any variables of each worker."""
    lines = [plan_table(plan)]
    for worker, env in zip(plan, plan.env, strict=True):
        if env:
            settings = (f"{name}={value}" for name, value in env.items())
            lines.append(f"rank {worker.rank}: {shlex.join(settings)}")
    return "\n".join(lines)
