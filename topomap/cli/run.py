"""Bind to the cores near a GPU, then run a command.

Under srun, mpirun, PALS or Flux, each rank takes cores of its own. The ranks of
torchrun, and followed workers, share the cores near their GPU unless you give --slice.
With --per-gpu or --workers, topomap starts the workers itself.

examples:
  topomap run --near cuda:1 -- python serve.py
  topomap run --per-gpu -- python train.py
  topomap run --follow -- vllm serve MODEL --tensor-parallel-size 8
  topomap run --pick 4 --wait -- torchrun --nproc-per-node 4 train.py
  mpirun --bind-to none topomap run --nic -- ./solver
"""

import argparse
import os
import sys
from collections.abc import Iterable
from functools import partial

from topomap.binding import apply as applying
from topomap.binding.apply import change_environment
from topomap.binding.commit import Commit
from topomap.binding.log import LOG, STDERR, account, log_target, signed
from topomap.binding.prepare import load_for_binding, prepare
from topomap.cli.common import (
    Parser,
    UsageError,
    add_machine_arguments,
    add_plan_arguments,
    complain,
    finish,
    load_options,
    note_defaults,
    plan_options,
    seconds,
    warn,
    word,
)
from topomap.decision.named import for_each_gpu
from topomap.decision.request import POLICIES, Binding, Decision, Request
from topomap.discovery.machine import Machine
from topomap.environ.state import FOLLOW, THREADPOOLCTL
from topomap.launch.execute import CannotRun, become, find_program, restore_locale, run_unsupervised
from topomap.model.errors import BindError, Notice, Notices

_OWN = (FOLLOW, THREADPOOLCTL)  # variables that would tell a user nothing
_ISOLATED = (
    "with --isolate each worker's GPU is device 0: choose it by TOPOMAP_DEVICE_INDEX, "
    "not by LOCAL_RANK, which still counts the ranks"
)


def add_arguments(parser: Parser) -> None:
    parser.usage = "topomap run [OPTIONS] -- COMMAND..."
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    parser.add_argument(
        "--near", metavar="SELECTOR,...", action="append", help="default: this rank's GPU"
    )
    parser.flag("--per-gpu", "start one worker for each visible GPU")
    parser.flag(
        "--follow", "pin each Python process below as it selects a GPU in PyTorch or pyopencl"
    )
    parser.flag("--dry-run", "show what would be done, and run nothing")
    parser.flag("--verbose", "show what is done, here and in the processes below")
    parser.flag("--strict", "fail on any warning that is more than advice")
    wait = {"metavar": "SECONDS", "nargs": "?", "type": seconds, "const": float("inf")}
    switch, policy = {"action": "store_true"}, {"type": word, "choices": POLICIES}
    add_plan_arguments(
        parser,
        "start N workers",
        devices={"--isolate": switch | {"help": f"hide the other GPUs; {_ISOLATED}"}},
        pick={"--wait": wait | {"help": "with --pick, wait until enough GPUs are free"}},
        isolated={"--rebind": switch | {"help": "plan from the cgroup's CPUs, not the launcher's"}},
        memory_nodes={"--memory": policy | {"help": "a policy (default: pages follow the CPUs)"}},
    )
    add_machine_arguments(parser)
    parser.shorten_help(
        *("--follow", "--per-gpu", "--near", "--pick", "--slice"),
        *("--cores-per-worker", "--nic", "--dry-run"),
    )


def main(args: argparse.Namespace) -> int:
    args.command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not args.command and not args.dry_run:
        raise UsageError("no command to run: write topomap run [OPTIONS] -- COMMAND")
    for one, other in (("near", "devices"), ("per_gpu", "workers")):
        if getattr(args, one) and getattr(args, other):
            raise UsageError(f"give --{one.replace('_', '-')} or --{other}, not both")
    if args.json and not args.dry_run:
        raise UsageError("--json goes with --dry-run")
    if args.wait and not args.pick:
        raise UsageError("--wait goes with --pick")
    machine, notices = load_for_binding(**load_options(args))
    if not args.dry_run:
        _set_environment(args)
    starts_workers = bool(args.per_gpu or args.workers)
    request = Request(
        "workers" if starts_workers else "process",
        ",".join(args.near or ()) or None,
        plan_options(args),
        size=args.workers,
        memory=args.memory,
        rebind=args.rebind,
        isolate=args.isolate,
        exports_ranks=starts_workers,
    )
    if args.per_gpu:
        request = for_each_gpu(machine, request)
    how = {
        "before_start": True,
        "command": args.command,
        "follow": args.follow,
        "strict": args.strict,
        "dry_run": args.dry_run,
    }
    if not args.pick:
        return _run(machine, prepare(machine, request, notices, **how), args)
    from topomap.launch.picked import picked_job

    if not args.dry_run:  # before any waiting
        applying.APPLIER.check(machine)
        find_program(args.command[0])
    wait = None if args.dry_run else args.wait or 0
    with picked_job(machine, request, notices, wait, complain, **how) as decision:
        return _run(machine, decision, args)


def _run(machine: Machine, decision: Decision, args: argparse.Namespace) -> int:
    bindings, starts_workers = decision.bindings, bool(args.per_gpu or args.workers)
    is_first = (starts_workers or "LOCAL_RANK" in machine.env) and not bindings[0].placement.rank
    if args.isolate and (args.dry_run or args.verbose or is_first):
        complain(f"note: {_ISOLATED}")
    shares = decision.shares() if args.dry_run or args.verbose else []
    later = [f"on selecting {','.join(s.devices)}: CPUs {s.cpus}; {s.reason}" for s in shares]
    if args.dry_run:
        from topomap.placement.idle import idle_nodes

        placed = [each.placement for each in bindings if each.enclosure and each.enclosure.is_share]
        decision.warnings.extend(idle_nodes(machine, shares or placed, decision.options))
        entries = [each.placement.as_json() | {"env": each.variables} for each in bindings]
        lines = [line for each in bindings for line in (_account(each), *_settings(each))]
        followed = {"shares": [share.as_json() for share in shares]} if args.follow else {}
        document = {"workers": entries, **followed, "defaults": decision.defaults}
        if decision.defaults:
            lines.insert(0, f"from TOPOMAP_OPTIONS: {' '.join(decision.defaults)}")
        return finish(document if args.json else "\n".join(lines + later), decision.warnings)
    note_defaults(decision.defaults if args.verbose else ())
    for line in later:
        complain(line)

    start = partial(_start, find_program(args.command[0]), args, decision.warnings)
    _warn(decision.warnings)
    if not starts_workers and not args.pick:
        return start(bindings[0])
    workers = [partial(start, binding) for binding in bindings]
    if sys.platform != "linux":
        return run_unsupervised(workers)
    from topomap.launch.supervisor import supervise

    return supervise(workers, complain, is_one_command=not starts_workers)


def _set_environment(args: argparse.Namespace) -> None:
    """Give this process the variables that the command is to inherit."""
    restore_locale()
    change_environment(dict(args.env))
    if args.verbose and not log_target():
        os.environ[LOG] = STDERR


def _start(path: str, args: argparse.Namespace, given: Notices, binding: Binding) -> int:
    """Returns only if the command could not be started. `given` are the warnings so far."""
    try:
        commit = Commit(binding, args.strict, has_pools=False).keep()
        _warn(notice for notice in commit.warnings if notice not in given)
        if args.verbose and log_target() != STDERR:  # That log has the same line.
            complain(account(commit.placement, binding.memory, binding.binds))
        for line in _settings(binding) if args.verbose else ():
            complain(line)
        become(path, args.command)
    except (BindError, CannotRun) as error:
        complain(str(error))
        return getattr(error, "status", 125)


def _warn(notices: Iterable[Notice]) -> None:
    warn(notice._replace(message=signed(notice.message)) for notice in notices)


def _account(binding: Binding) -> str:
    return account(binding.placement, binding.memory, binding.binds)


def _settings(binding: Binding) -> list[str]:
    """The line that shows its variables, if it has any."""
    import shlex

    variables = binding.variables.items()
    settings = [f"{k}={shlex.quote(v)}" for k, v in variables if v is not None and k not in _OWN]
    return [f"rank {binding.placement.rank}: {' '.join(settings)}"] if settings else []
