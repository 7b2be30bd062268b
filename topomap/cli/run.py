"""Run a command on the cores near its GPU.

Under srun, mpirun, PALS or Flux, each rank gets cores of its own.
Around torchrun or vLLM, give --follow: without it, `run` pins no rank.
--per-gpu starts independent workers; it does not replace torchrun.

examples:
  topomap run --near cuda:1 -- python serve.py
  topomap run --per-gpu -- ./simulate
  topomap run --follow -- vllm serve MODEL --tensor-parallel-size 8
  topomap run --pick 4 --follow -- torchrun --nproc-per-node 4 train.py
  mpirun --bind-to none topomap run --nic -- ./solver
"""

import argparse
import os
import shlex
import sys
from collections.abc import Iterable
from functools import partial

from topomap.binding import apply as applying
from topomap.binding.apply import change_environment
from topomap.binding.commit import Commit
from topomap.binding.log import LOG, STDERR, account, label, log_target, signed
from topomap.binding.prepare import load_for_binding, prepare
from topomap.cli.common import (
    add_machine_arguments,
    add_plan_arguments,
    finish,
    load_options,
    note_defaults,
    plan_options,
    seconds,
    warn,
)
from topomap.cli.parser import Parser, UsageError, complain
from topomap.decision.defaults import Entry
from topomap.decision.entries.process import decide_for_process
from topomap.decision.entries.workers import decide_for_workers
from topomap.decision.named import for_each_gpu
from topomap.decision.request import Binding, Decision, Request
from topomap.discovery.machine import Machine
from topomap.environ.state import FOLLOW, THREADPOOLCTL
from topomap.launch.execute import CannotRun, become, find_program, restore_locale, run_unsupervised
from topomap.model.errors import BindError, Notice, Notices
from topomap.placement.idle import idle_nodes
from topomap.placement.values import Placement

_OWN = (FOLLOW, THREADPOOLCTL)  # variables that would tell a user nothing
_ISOLATED = (
    "with --isolate each worker's GPU is device 0: choose it by TOPOMAP_DEVICE_INDEX, "
    "not by LOCAL_RANK, which still counts the ranks"
)


def add_arguments(parser: Parser) -> None:
    parser.usage = "topomap run [OPTIONS] -- COMMAND..."
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    parser.add_argument(
        "--near",
        metavar="SELECTOR,...",
        action="append",
        help="the GPU to run near (default: this rank's)",
    )
    parser.flag("--per-gpu", "start a copy of COMMAND for each visible GPU")
    parser.flag(
        "--follow",
        "pin each Python process that COMMAND starts, when it selects a GPU in PyTorch or pyopencl",
    )
    parser.flag("--dry-run", "show what would be done, and run nothing")
    parser.flag("--verbose", "show what is done, here and in the processes that COMMAND starts")
    parser.flag("--strict", "treat warnings as errors, except those that only give advice")
    gpus = add_plan_arguments(
        parser, "start N copies of COMMAND, and divide the GPUs and cores among them"
    )
    gpus.add_argument("--isolate", action="store_true", help=f"hide the other GPUs; {_ISOLATED}")
    gpus.add_argument(
        "--wait",
        metavar="SECONDS",
        nargs="?",
        type=seconds,
        const=float("inf"),
        help="with --pick, wait until enough GPUs are free",
    )
    add_machine_arguments(parser)
    parser.shorten_help(
        *("--follow", "--per-gpu", "--near", "--pick", "--slice"),
        *("--cores-per-worker", "--nic", "--dry-run"),
    )


def main(args: argparse.Namespace) -> int:
    if args.command[:1] == ["--"]:
        del args.command[0]
    _check_arguments(args)
    machine, notices = load_for_binding(**load_options(args))
    if not args.dry_run:
        _set_environment(args)
    starts_workers = bool(args.per_gpu or args.workers)
    request = Request(
        near=",".join(args.near or ()) or None,
        options=plan_options(args),
        size=args.workers,
        hides_gpus=args.isolate,
        exports_ranks=starts_workers,
    )
    if args.per_gpu:
        request = for_each_gpu(machine, request)
    decide = partial(
        prepare,
        entry=_entry(args.follow, starts_workers),
        notices=notices,
        before_start=True,
        command=args.command,
        strict=args.strict,
        dry_run=args.dry_run,
    )
    if not args.pick:
        return _carry_out(machine, decide(machine, request), args)

    from topomap.launch.picked import picked_job  # A plain `run` claims nothing.

    wait = None
    if not args.dry_run:  # What can fail must do so before any waiting.
        applying.APPLIER.check(machine)
        find_program(args.command[0])
        wait = args.wait or 0
    with picked_job(machine, request, decide, notices=notices, wait=wait, say=complain) as decision:
        return _carry_out(machine, decision, args)


def _check_arguments(args: argparse.Namespace) -> None:
    if not args.command and not args.dry_run:
        raise UsageError("no command to run: write topomap run [OPTIONS] -- COMMAND")
    if args.near and args.devices:
        raise UsageError("give --near or --devices, not both")
    if args.per_gpu and args.workers:
        raise UsageError("give --per-gpu or --workers, not both")
    if args.json and not args.dry_run:
        raise UsageError("--json works only with --dry-run")
    if args.wait and not args.pick:
        raise UsageError("--wait works only with --pick")


def _entry(follows: bool, starts_workers: bool) -> Entry:
    if follows:
        from topomap.binding.follow import job_entry  # A plain `run` needs no hook.

        return job_entry(starts_workers=starts_workers)
    return decide_for_workers if starts_workers else decide_for_process


def _carry_out(machine: Machine, decision: Decision, args: argparse.Namespace) -> int:
    """Show the decision, or start the command by it. Returns the status to exit with."""
    has_local_rank = decision.starts_workers or "LOCAL_RANK" in machine.env
    is_first_rank = has_local_rank and decision.bindings[0].placement.rank == 0
    if args.isolate and (args.dry_run or args.verbose or is_first_rank):
        complain(f"note: {_ISOLATED}")
    if args.dry_run:
        return _show(machine, decision, args)
    if args.verbose:
        note_defaults(decision.defaults)
        for share in decision.shares():
            complain(_on_selecting(share))

    start = partial(_start, find_program(args.command[0]), args, decision.warnings)
    _warn(decision.warnings)
    if not decision.starts_workers and not args.pick:
        return start(decision.bindings[0])
    starters = [partial(start, binding) for binding in decision.bindings]
    if sys.platform != "linux":
        return run_unsupervised(starters)
    from topomap.launch.supervisor import supervise  # It needs Linux's signals, and ctypes.

    return supervise(starters, complain, is_one_command=not decision.starts_workers)


def _show(machine: Machine, decision: Decision, args: argparse.Namespace) -> int:
    """Print what would be done, for --dry-run."""
    bindings, shares = decision.bindings, decision.shares()
    workers = [b.placement for b in bindings if b.enclosure and b.enclosure.is_share]
    decision.warnings.extend(idle_nodes(machine, shares or workers, decision.options))
    if args.json:
        document: dict[str, object] = {
            "workers": [b.placement.as_json() | {"env": b.variables} for b in bindings]
        }
        if args.follow:
            document["shares"] = [share.as_json() for share in shares]
        return finish(document | {"defaults": decision.defaults}, decision.warnings)
    lines = []
    if decision.defaults:
        lines.append(f"from TOPOMAP_OPTIONS: {' '.join(decision.defaults)}")
    for binding in bindings:
        lines += [_account(binding, binding.placement), *_settings(binding)]
    lines += map(_on_selecting, shares)
    return finish("\n".join(lines), decision.warnings)


def _on_selecting(share: Placement) -> str:
    return f"on selecting {','.join(share.devices)}: CPUs {share.cpus}; {share.reason}"


def _set_environment(args: argparse.Namespace) -> None:
    """Give this process the variables that the command is to inherit."""
    restore_locale()
    change_environment(dict(args.env))
    if args.verbose and not log_target():
        os.environ[LOG] = STDERR


def _start(path: str, args: argparse.Namespace, given: Notices, binding: Binding) -> int:
    """Bind this process, and become the command. Returns a status only if that fails.

    `given` are the warnings that have been printed already.
    """
    try:
        commit = Commit(binding, args.strict, has_pools=False).keep()
        _warn(notice for notice in commit.warnings if notice not in given)
        if args.verbose and log_target() != STDERR:  # That log has the same line.
            complain(_account(binding, commit.placement))
        if args.verbose:
            for line in _settings(binding):
                complain(line)
        become(path, args.command)
    except (BindError, CannotRun) as error:
        complain(str(error))
        return getattr(error, "status", 125)


def _warn(notices: Iterable[Notice]) -> None:
    warn(notice._replace(message=signed(notice.message)) for notice in notices)


def _account(binding: Binding, placement: Placement) -> str:
    """Return the line that shows a binding's placement, as planned or as applied."""
    text = account(placement, binding.memory, binding.binds)
    return f"{label(placement, binding.is_job)}: {text}"


def _settings(binding: Binding) -> list[str]:
    """Return the line that shows a binding's variables, or no line if it has none."""
    settings = [
        f"{name}={shlex.quote(value)}"
        for name, value in binding.variables.items()
        if value is not None and name not in _OWN
    ]
    return [f"{label(binding.placement, binding.is_job)}: {' '.join(settings)}"] if settings else []
