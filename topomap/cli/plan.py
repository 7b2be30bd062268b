"""Show who would get which cores, memory nodes and NIC, and why. Changes nothing.

examples:
  topomap plan
  topomap plan --workers 16 --no-smt --reserve 1/l3
  srun "$(topomap plan --format slurm)" python train.py
"""

import argparse

from topomap.cli.common import (
    Parser,
    add_machine_arguments,
    add_plan_arguments,
    finish,
    load_machine,
    note_defaults,
    plan_options,
    word,
)
from topomap.decision.plan import plan_for
from topomap.decision.request import POLICIES, Request
from topomap.exports import EXPORTS, export, exports_of
from topomap.placement.idle import idle_nodes
from topomap.placement.values import Plan


def add_arguments(parser: Parser) -> None:
    parser.usage = "topomap plan [OPTIONS]"
    formats = ("table", "json", "svg", *exports_of("plan"))
    parser.choice("--format", formats, "default: table", "table")
    text = "the memory policy in numactl and container lines (default: none)"
    memory = {"--memory": {"type": word, "choices": POLICIES, "help": text}}
    # It shows NICs unasked.
    add_plan_arguments(parser, "default: one for each visible GPU", "nic", memory_nodes=memory)
    add_machine_arguments(parser)


def main(args: argparse.Namespace) -> int:
    machine, form = load_machine(args), "json" if args.json else args.format
    options = plan_options(args) | {"nic": form not in EXPORTS}
    workers, request = plan_for(machine, args.workers, Request(options=options, memory=args.memory))
    if form not in EXPORTS:
        workers.warnings += tuple(idle_nodes(machine, workers, request.options))
    if form != "json":
        note_defaults(request.defaults.values())
    if form in EXPORTS:
        policy = request.memory or ("preferred" if request.options["memory_nodes"] else None)
        return finish(*export(form, workers, policy), workers.warnings)
    view = _view(workers, form)
    defaults = {"defaults": list(request.defaults.values())}
    return finish(view | defaults if isinstance(view, dict) else view, workers.warnings)


def _view(workers: Plan, form: str) -> str | dict[str, object]:
    pairs = list(zip(workers, workers.env, strict=True))
    if form == "json":
        return {"workers": [w.as_json() | ({"env": env} if env else {}) for w, env in pairs]}
    if form == "svg":
        from topomap.views.svg.picture import svg

        return svg(workers)
    import shlex

    from topomap.views.tables import plan_table

    lines = (
        f"\nrank {w.rank}: {shlex.join(map('='.join, env.items()))}" for w, env in pairs if env
    )
    return plan_table(workers) + "".join(lines)
