#!/usr/bin/env python3
"""Measures real jobs under each way of pinning them, and prints a Markdown table.

usage: .venv/bin/python scripts/job-benchmark.py [--rounds N] [JOB...]

One worker gets a quarter of the cores, and each route is set against the same cores given by
taskset before the program starts. In the job "four", four ranks of "step" fill the machine, and are
set against the same ranks unpinned. Jobs and routes that this host cannot run are left out.

In each round, the arms start together and wait. They are then measured one at a time, in the order
that `topomap trial` uses, and its statistics give the intervals.
"""

import argparse
import contextlib
import importlib.util
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import topomap
from topomap.processes.paired import Comparison, order

RUN = [str(Path(sys.executable).with_name("topomap")), "run"]
PROGRAM = [sys.executable, str(Path(__file__).with_name("benchmark-jobs.py"))]
MACHINE = topomap.load()
USABLE = sum(bool(core & MACHINE.allowed_cpus) for core in MACHINE.cores)
CORES = max(USABLE // 4, 1)
COUNT = ["--cores-per-worker", str(CORES)]


def runnable() -> list[str]:
    jobs = ["numpy"]
    if importlib.util.find_spec("torch"):
        jobs += ["step", "thread", "loader", *["four"] * (USABLE >= 4)]
    return jobs + ["pocl"] * any(device.kind == "cpu" for device in MACHINE.devices)


def arms(workers: int) -> dict[str, tuple[list[str], str]]:
    """What stands before the program, and what that does itself. The first is the reference."""
    cpus = topomap.plan(MACHINE, 1, cores_per_worker=CORES)[0].cpus
    found = {"taskset": (["taskset", "-c", str(cpus)], "nothing")} if workers == 1 else {}
    found["unpinned"] = [], "nothing"
    found["`run`"] = [*RUN, *COUNT, "--"], "nothing"
    found["`run --workers`"] = [*RUN, "--workers", str(workers), *COUNT, "--"], "nothing"
    if MACHINE.gpus:
        found["`run --follow`"] = [*RUN, "--follow", *COUNT * (workers == 1), "--"], "select"
    found["`pin()` before imports"] = [], "before"
    found["`pin()` after them"] = [], "after"
    found["`WorkerPool`"] = [], "pool"
    return found


class Arm:
    """One arm's processes, for one round."""

    def __init__(self, job: str, workers: int, before: list[str], how: str, folder: Path) -> None:
        self.folder, self.workers = folder, workers
        os.mkfifo(folder / "go")
        command = [*before, *PROGRAM, job, how, str(folder), str(CORES), str(workers)]
        is_ranks = workers > 1 and how != "pool" and "--workers" not in before
        ranks = [{"LOCAL_RANK": str(n), "LOCAL_WORLD_SIZE": str(workers)} for n in range(workers)]
        self.processes = [
            subprocess.Popen(command, env=os.environ | env, stdout=-1, start_new_session=True)
            for env in (ranks if is_ranks else [{}])
        ]

    def wait_until_ready(self) -> None:
        while len(list(self.folder.glob("ready-*"))) < self.workers:
            if failed := [each.args for each in self.processes if each.poll() is not None]:
                sys.exit(f"failed: {failed[0]}")
            time.sleep(0.05)

    def measure(self) -> float:
        """The steps a second of all its workers together."""
        each = self.workers // len(self.processes)
        with open(self.folder / "go", "w"):
            return sum(float(p.stdout.readline()) for p in self.processes for _ in range(each))

    def end(self) -> None:
        for process in self.processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def one_round(job: str, workers: int, number: int) -> list[float]:
    with contextlib.ExitStack() as stack:
        started = []
        for before, how in arms(workers).values():
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            started.append(Arm(job, workers, before, how, folder))
            stack.callback(started[-1].end)
        for arm in started:
            arm.wait_until_ready()
        time.sleep(0.3)  # for the last threads to stop spinning
        rates = {}
        for index in order(len(started), number):
            rates[index] = started[index].measure()
            started[index].end()
        return [rates[index] for index in range(len(started))]


def column(job: str, rounds: int) -> dict[str, str]:
    workers = 4 if job == "four" else 1
    by_round = [one_round("step" if job == "four" else job, workers, n) for n in range(rounds)]
    (name, reference), *others = zip(arms(workers), zip(*by_round, strict=True), strict=True)
    cells = {name: f"{statistics.median(reference):.4g}/s"}
    for name, rates in others:
        comparison = Comparison.of(rates, reference, False, len(others))
        low, high = comparison.interval
        cells[name] = f"{comparison.speedup:.2f} ({low:.2f}-{high:.2f})"
    print(job, cells, file=sys.stderr)
    return cells


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=6, choices=range(2, 101), metavar="N")
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"any of {', '.join(runnable())}")
    args = parser.parse_args()
    if unknown := set(args.jobs) - set(runnable()):
        parser.error(f"this host cannot run {', '.join(unknown)}")
    columns = {job: column(job, args.rounds) for job in args.jobs or runnable()}
    print(f"{CORES} of {USABLE} cores a worker; {args.rounds} rounds\n")
    print("| Route |", " | ".join(columns), "|\n" + "|---" * (len(columns) + 1) + "|")
    for route in arms(1):
        print(f"| {route} |", " | ".join(each.get(route, "") for each in columns.values()), "|")
