#!/usr/bin/env python3
"""Measures real jobs under each way of pinning them, and prints Markdown tables.

usage: .venv/bin/python scripts/job-benchmark.py [--rounds N] [JOB...]

Each route is set against the same job unpinned and, where the job is narrowed, against the same
cores given by taskset before the program starts. Jobs that this host cannot run are left out.
Those under a CPU quota make a cgroup, which needs root.

A job's routes all start together, and wait. They are then measured one at a time, round after
round, in the order that `topomap trial` uses. Its statistics give the intervals.
"""

import argparse
import contextlib
import importlib.util
import os
import socket
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

import topomap
from topomap.sysfs.cgroup import read_hierarchies
from topomap.sysfs.files import Files
from topomap.sysfs.tree import LiveRoot
from topomap.trials.paired import Comparison, order

RUN = [sys.executable, "-m", "topomap", "run"]
PROGRAM = str(Path(__file__).with_name("benchmark-jobs.py"))
RANKS_PROGRAM = str(Path(__file__).with_name("benchmark-ranks.py"))
TORCHRUN = ["-m", "torch.distributed.run", "--standalone"]
CPU_CGROUPS = read_hierarchies(Files(LiveRoot())).get("cpu")
MACHINE = topomap.load()
USABLE = sum(bool(core & MACHINE.allowed_cpus) for core in MACHINE.cores)
HALF, QUARTER = max(USABLE // 2, 1), max(USABLE // 4, 1)
REFERENCES = ("`taskset`", "unpinned", "`run --follow --slice`")


class Route(NamedTuple):
    before: Sequence[str] = ()  # the words that stand before Python
    how: str = "nothing"  # what the program itself does about pinning
    starts_workers: bool = False  # Otherwise the benchmark starts each rank, as a launcher would.
    python_options: Sequence[str] = ()


class Job(NamedTuple):
    program: str  # its name in the script
    needs: str  # a module
    routes: dict[str, Route]
    cores: int = USABLE  # for each worker
    workers: int = 1
    quota: int | None = None
    script: str = PROGRAM


def narrowed(program: str, needs: str, cores: int, workers: int = 1) -> Job:
    """A job whose workers get a part of the machine, by every route."""
    count = ["--cores-per-worker", str(cores)]
    routes = {"unpinned": Route()}
    if workers == 1:
        cpus = topomap.plan(MACHINE, 1, cores_per_worker=cores)[0].cpus
        routes["`taskset`"] = Route(["taskset", "-c", str(cpus)])
    routes["`run`"] = Route([*RUN, *count, "--"])
    several = [*RUN, "--workers", str(workers), *count, "--"]
    routes["`run --workers`"] = Route(several, starts_workers=True)
    if MACHINE.gpus:
        routes["`run --follow`"] = Route([*RUN, "--follow", *count, "--"], "select")
    routes["`pin()` before the imports"] = Route(how="before")
    routes["`pin()` after them"] = Route(how="after")
    routes["`WorkerPool`"] = Route(how="pool", starts_workers=True)
    return Job(program, needs, routes, cores, workers)


def whole(program: str, needs: str, quota: int | None = None, ranks: int = 1) -> Job:
    """A job under `run` with no option. Several ranks are started by torchrun, inside `run`."""
    torchrun = [*TORCHRUN, f"--nproc-per-node={ranks}"]
    plain = Route(starts_workers=True, python_options=torchrun if ranks > 1 else ())
    routes = {"unpinned": plain, "`run`": plain._replace(before=[*RUN, "--"])}
    if quota:  # This is what `run` gives a launcher that a script hides from it.
        routes["`MKL_NUM_THREADS`"] = plain._replace(before=["env", f"MKL_NUM_THREADS={quota}"])
    return Job(program, needs, routes, workers=ranks, quota=quota)


def four_gpus(program: str) -> Job:
    """Four of torchrun's ranks on a built machine with four GPUs, all with equal thread counts."""
    env = ["env", f"OMP_NUM_THREADS={QUARTER}", "GLOO_SOCKET_IFNAME=lo"]
    run, torchrun = [RANKS_PROGRAM, "topomap", "run"], [*TORCHRUN, "--nproc-per-node=4"]
    follow = [*env, sys.executable, *run, "--follow"]
    routes = {
        "unpinned": Route(env, "nothing", True, torchrun),
        "`run --follow --slice`": Route([*follow, "--slice", "--"], "select", True, torchrun),
        "`run --follow`": Route([*follow, "--"], "select", True, torchrun),
        "`run`": Route(env, "nothing", True, [*torchrun, *run, "--", sys.executable]),
        "`pin()` before the imports": Route(env, "before", True, torchrun),
    }
    return Job(program, "torch", routes, workers=4, script=RANKS_PROGRAM)


def runnable_jobs() -> dict[str, Job]:
    jobs = {
        "numpy": narrowed("numpy", "numpy", QUARTER),
        "step": narrowed("step", "torch", QUARTER),
        "loader": narrowed("loader", "torch", QUARTER),
        "request": narrowed("request", "torch", HALF),
        "count": narrowed("count", "torch", HALF),
        "numba": narrowed("numba", "numba", HALF),
        "joblib": whole("joblib", "sklearn"),
    }
    if any(device.kind == "cpu" for device in MACHINE.devices):
        jobs["pocl"] = narrowed("pocl", "pyopencl", QUARTER)
    if USABLE >= 4:
        jobs["four"] = narrowed("step", "torch", QUARTER, workers=4)
    if MACHINE.allowed_cpus == topomap.CpuSet(range(os.cpu_count() or 1)):
        for program in ("even", "training", "heavy_rank", "rank_0_alone", "decoding"):
            jobs[program] = four_gpus(program)
    if CPU_CGROUPS and os.access(f"/{CPU_CGROUPS.mount.path}", os.W_OK):
        jobs["quota-step"] = whole("step", "torch", QUARTER)
        jobs["quota-joblib"] = whole("joblib", "sklearn", QUARTER)
        jobs["quota-joblib-torch"] = whole("joblib-torch", "torch", QUARTER)
        jobs["quota-torchrun"] = whole("tensors", "torch", QUARTER, ranks=4)
    return {name: job for name, job in jobs.items() if importlib.util.find_spec(job.needs)}


@contextlib.contextmanager
def under_quota(cpus: int, name: str) -> Iterator[list[str]]:
    """Makes a cgroup, and yields the words that start a command in it."""
    # Version 2 lets only the root have both processes and children with limits.
    is_v2 = CPU_CGROUPS.mount.kind == "cgroup2"
    folders = (folder for folder in CPU_CGROUPS.folders if os.path.isdir(f"/{folder}"))
    group, period = Path("/", CPU_CGROUPS.mount.path if is_v2 else next(folders), name), 100_000
    group.mkdir()
    try:
        if is_v2:
            (group.parent / "cgroup.subtree_control").write_text("+cpu")
            (group / "cpu.max").write_text(f"{cpus * period} {period}")
        else:
            (group / "cpu.cfs_period_us").write_text(str(period))
            (group / "cpu.cfs_quota_us").write_text(str(cpus * period))
        yield ["sh", "-c", 'echo $$ > "$0" && exec "$@"', str(group / "cgroup.procs")]
    finally:
        with contextlib.suppress(OSError):  # A process may be slow to end.
            group.rmdir()


class Arm:
    """The processes of one job, by one route."""

    def __init__(self, job: Job, route: Route, stack: contextlib.ExitStack) -> None:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="topomap-")))
        self.listener = stack.enter_context(socket.socket(socket.AF_UNIX))
        self.listener.bind(address := str(folder / "socket"))
        self.listener.listen()
        self.listener.settimeout(1)
        self.size, self.workers, self.processes = job.workers, [], []
        cgroup = stack.enter_context(under_quota(job.quota, folder.name)) if job.quota else []
        python = [sys.executable, *route.python_options]
        program = [job.script, job.program, route.how, address, str(job.cores), str(job.workers)]
        environments = [{}]
        if job.workers > 1 and not route.starts_workers:
            size = {"LOCAL_WORLD_SIZE": str(job.workers)}
            environments = [{"LOCAL_RANK": str(rank), **size} for rank in range(job.workers)]
        stack.callback(self.end)
        for env in environments:
            command = [*cgroup, *route.before, *python, *program]
            self.processes.append(psutil.Popen(command, env=os.environ | env))

    def wait_until_ready(self) -> None:
        while len(self.workers) < self.size:
            for process in self.processes:
                if process.poll() is not None:
                    raise subprocess.CalledProcessError(process.returncode, process.args)
            with contextlib.suppress(TimeoutError):
                self.workers.append(self.listener.accept()[0].makefile("rw"))

    def measure(self) -> float:
        """The steps a second of all its workers together."""
        for worker in self.workers:
            print(file=worker, flush=True)
        return sum(float(worker.readline()) for worker in self.workers)

    def end(self) -> None:
        family = []
        for process in self.processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                family += [process, *process.children(recursive=True)]
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(family, timeout=1)


def measure(job: Job, rounds: int) -> dict[str, list[float]]:
    """Each route's steps a second, round by round."""
    names = list(job.routes)
    rates: dict[str, list[float]] = {name: [] for name in names}
    with contextlib.ExitStack() as stack:
        arms = [Arm(job, route, stack) for route in job.routes.values()]
        for arm in arms:
            arm.wait_until_ready()
        for number in range(rounds):
            for index in order(len(arms), number):
                rates[names[index]].append(arms[index].measure())
    return rates


def against(reference: str, rates: dict[str, list[float]]) -> dict[str, str]:
    cells = {reference: f"{statistics.median(rates[reference]):.4g}/s"}
    for name in rates.keys() - {reference}:
        comparison = Comparison.of(rates[name], rates[reference], False, len(rates) - 1)
        low, high = comparison.interval
        cells[name] = f"{comparison.speedup:.2f} ({low:.2f}-{high:.2f})"
    return cells


def print_table(reference: str, results: dict[str, dict[str, list[float]]]) -> None:
    results = {job: rates for job, rates in results.items() if reference in rates}
    if not results:
        return
    columns = [against(reference, rates) for rates in results.values()]
    print(f"\n| Against {reference} |", " | ".join(results), "|")
    print("|---" * (len(columns) + 1) + "|")
    for route in dict.fromkeys(route for rates in results.values() for route in rates):
        print(f"| {route} |", " | ".join(column.get(route, "") for column in columns), "|")


def main() -> None:
    jobs = runnable_jobs()
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=6, choices=range(2, 101), metavar="N")
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"any of {', '.join(jobs)}")
    args = parser.parse_args()
    if unknown := set(args.jobs) - set(jobs):
        parser.error(f"this host cannot run {', '.join(unknown)}")
    results = {}
    for name in args.jobs or jobs:
        results[name] = measure(jobs[name], args.rounds)
        print(name, results[name], file=sys.stderr, flush=True)
    print(f"{USABLE} cores; {args.rounds} rounds")
    for reference in REFERENCES:
        print_table(reference, results)


if __name__ == "__main__":
    main()
