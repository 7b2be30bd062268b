"""Bind to the cores near a GPU, then run a command.

Under torchrun, srun, mpirun, PALS or Flux, each rank takes its own share.
With --per-gpu or --workers, topomap starts the workers itself.

examples:
  topomap run --near cuda:1 -- python serve.py
  topomap run --per-gpu -- python train.py
  mpirun --bind-to none topomap run --nic -- ./solver
"""

import argparse
from functools import partial

from topomap.binding.job import (
    Job,
    Request,
    carry_out,
    decide,
    insist,
    load_for_binding,
    require_live,
    trouble,
)
from topomap.binding.launch import CannotRun, become, check_runnable
from topomap.binding.memory import POLICIES
from topomap.binding.state import change_environment
from topomap.cli.common import (
    Parser,
    UsageError,
    add_machine_arguments,
    add_plan_arguments,
    complain,
    finish,
    load_options,
    plan_options,
    warn,
)
from topomap.model.cpuset import CpuSet
from topomap.model.errors import BindError, Notices
from topomap.placement.values import Options

_ISOLATED = (
    "with --isolate each worker's GPU is device 0: choose it by TOPOMAP_DEVICE_INDEX, "
    "not by LOCAL_RANK, which still counts the ranks"
)


def add_arguments(parser: Parser) -> None:
    parser.usage = "topomap run [OPTIONS] -- COMMAND..."
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    parser.add_argument("--near", metavar="SELECTOR", help="default: this rank's GPU")
    parser.flag("--per-gpu", "start one worker for each visible GPU")
    parser.choice("--memory", POLICIES, "set a memory policy (default: pages follow the CPUs)")
    parser.flag("--nic", "choose the nearest NIC, and set NCCL's and UCX's variables")
    parser.flag("--isolate", f"hide the other GPUs; {_ISOLATED}")
    parser.flag("--rebind", "plan from the cgroup's CPUs, ignoring the launcher's binding")
    parser.flag("--strict", "fail on anything that would be a warning")
    parser.flag("--dry-run", "show what would be done, and run nothing")
    parser.flag("--verbose", "show what is done")
    add_plan_arguments(parser)
    add_machine_arguments(parser)


def main(args: argparse.Namespace) -> int:
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command and not args.dry_run:
        raise UsageError("no command to run: write topomap run [OPTIONS] -- COMMAND")
    for one, other in (("near", "devices"), ("per_gpu", "workers")):
        if getattr(args, one) and getattr(args, other):
            raise UsageError(f"give --{one.replace('_', '-')} or --{other}, not both")
    if args.json and not args.dry_run:
        raise UsageError("--json goes with --dry-run")
    machine = load_for_binding(**load_options(args))
    if not args.dry_run:
        require_live(machine)
    notices = trouble(machine)
    options = Options(**plan_options(args))._replace(nic=args.nic)
    request = Request(args.near, options, None, args.memory, args.rebind, args.isolate)
    starts_workers = args.per_gpu or args.workers
    if starts_workers:
        from topomap.binding.crew import plan_jobs, with_ranks

        jobs = with_ranks(plan_jobs(machine, args.workers, request))
    else:
        jobs = [decide(machine, request, set_threads=True)]
    if args.strict:
        insist(notices)
    has_rank = starts_workers or "LOCAL_RANK" in machine.reader.context.env
    if args.isolate and (args.dry_run or args.verbose or (has_rank and not jobs[0].placement.rank)):
        complain(f"note: {_ISOLATED}")
    if args.dry_run:
        workers = [job.placement.as_json() | {"env": job.variables} for job in jobs]
        lines = [line for job in jobs for line in _account(job)]
        return finish({"workers": workers} if args.json else "\n".join(lines), notices)

    check_runnable(command[0])
    warn(notices)
    change_environment(dict(args.env))
    if not starts_workers:
        return _start(jobs[0], command, args)
    from topomap.binding.supervisor import supervise

    return supervise([partial(_start, job, command, args) for job in jobs])


def _start(job: Job, command: list[str], args: argparse.Namespace) -> int:
    """Returns only if the command could not be started."""
    notices = Notices()
    try:
        placement = carry_out(job, notices)
        if args.strict:
            insist(notices)
        warn(notices)
        for line in _account(job._replace(placement=placement)) if args.verbose else ():
            complain(line)
        become(command)
    except (BindError, CannotRun) as error:
        complain(str(error))
        return getattr(error, "status", 125)


def _account(job: Job) -> list[str]:
    import shlex

    worker = job.placement
    memory = f"memory {job.memory or 'from'} node {CpuSet(worker.memory_nodes)}"
    where = f"CPUs {worker.cpus}, {memory}; " if job.binds else ""
    settings = [f"{name}={shlex.quote(v)}" for name, v in job.variables.items() if v is not None]
    lines = [f"{where}{worker.reason}", " ".join(settings)]
    return [f"rank {worker.rank}: {line}" for line in lines if line]
