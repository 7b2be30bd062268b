"""`ps --sample`: whether placement is holding processes back, from the scheduler's counters."""

import contextlib
import os
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import psutil

from topomap.model.errors import listing
from topomap.processes.survey import UNREADABLE, Process
from topomap.sysfs.cgroup import read_throttling
from topomap.sysfs.files import Files
from topomap.sysfs.process import cgroups_of
from topomap.sysfs.tree import LiveRoot

# Below these, other things matter more than placement does.
_THROTTLED = 0.1  # of the quota's periods
_WAITING = 0.2  # CPUs, and of the time that it ran


class Load(NamedTuple):
    """What is not known is None."""

    cpu_use: float | None = None  # CPUs
    run_queue_wait: float | None = None  # CPUs: how many threads, on average, waited for one
    throttled: float | None = None  # the share of its quota's periods


class Cause(NamedTuple):
    code: str  # quota | too-few-cores | far | none
    pids: tuple[int, ...]
    evidence: str
    fix: str


class _Counters(NamedTuple):
    at: float
    used: float  # seconds
    waited: Mapping[str, int]  # nanoseconds, by thread
    periods: Mapping[str, tuple[int, int]]


def sample(pids: Sequence[int], seconds: float) -> dict[int, Load]:
    before = _read(pids)
    time.sleep(seconds)
    after = _read(pids)
    return {p: _load(before[p], after[p]) if p in before and p in after else Load() for p in pids}


def _read(pids: Sequence[int]) -> dict[int, _Counters]:
    counters, periods = {}, {}
    for pid in pids:
        with contextlib.suppress(*UNREADABLE):  # it has ended
            if (groups := cgroups_of(pid)) not in periods:
                periods[groups] = read_throttling(Files(LiveRoot()), str(pid))
            times, waited = psutil.Process(pid).cpu_times(), dict(_waits(pid))
            used = times.user + times.system
            counters[pid] = _Counters(time.monotonic(), used, waited, periods[groups])
    return counters


def _waits(pid: int) -> Iterator[tuple[str, int]]:
    for thread in os.listdir(f"/proc/{pid}/task"):
        path = f"/proc/{pid}/task/{thread}/schedstat"
        with contextlib.suppress(OSError), open(path) as file:
            _, waited, turns = map(int, file.read().split())
            if turns:  # a kernel that keeps no such figures gives zeros
                yield thread, waited


def _load(before: _Counters, after: _Counters) -> Load:
    seconds = after.at - before.at
    waited = sum(max(n - before.waited.get(thread, 0), 0) for thread, n in after.waited.items())
    shares = [
        (throttled - old[1]) / (periods - old[0])
        for folder, (periods, throttled) in after.periods.items()
        if (old := before.periods.get(folder)) and periods > old[0]
    ]
    return Load(
        round((after.used - before.used) / seconds, 2),
        round(waited / 1e9 / seconds, 2) if after.waited else None,
        round(min(max(shares, default=0.0), 1.0), 2),
    )


def explain(processes: Sequence[Process], loads: Mapping[int, Load]) -> list[Cause]:
    """Each worker counts together with its loaders."""
    causes = []
    throttled = {
        p.pid: share for p in processes if (share := loads[p.pid].throttled or 0) >= _THROTTLED
    }
    if throttled:
        worst = f"{max(throttled.values()):.0%} of its periods"
        evidence = f"A CPU quota throttled {_named(throttled)} in {worst}."
        fix = "Raise the container's CPU limit, or start fewer threads. Pinning cannot help."
        causes.append(Cause("quota", tuple(throttled), evidence, fix))
    families: dict[int, list[Load]] = {}
    for process in processes:  # time that a quota takes away counts as waiting too
        if process.pid not in throttled:
            families.setdefault(process.worker or process.pid, []).append(loads[process.pid])
    totals = {
        pid: (sum(n.run_queue_wait or 0 for n in each), sum(n.cpu_use or 0 for n in each))
        for pid, each in families.items()
    }
    if starved := {p: t for p, t in totals.items() if t[0] >= _WAITING * max(t[1], 1)}:
        wait, use = max(starved.values())
        waiting = f"waited for {wait:.1f} CPUs while using {use:.1f}"
        evidence = f"Too few cores: {_named(starved)} {waiting}{', at worst' * (len(starved) > 1)}."
        fix = "Give each worker more cores, and cores of its own, or start fewer threads."
        causes.append(Cause("too-few-cores", tuple(starved), evidence, fix))
    if far := [process.pid for process in processes if process.is_far]:
        evidence = f"Far from its GPU: {_named(far)} may run, or keep memory, on other nodes."
        parents = [p.ppid for p in processes if p.is_far and not p.worker]
        is_one_job = len(parents) > 1 and len(set(parents)) == 1 and parents[0] != 1
        server = parents[0] if is_one_job else None
        command = f"topomap pin {server or far[0]} --children --migrate"
        fix = f"Run `{command}`, or start it with `topomap run`."
        causes.append(Cause("far", tuple(far), evidence, fix))
    return causes or [_nothing(processes, loads)]


def _nothing(processes: Sequence[Process], loads: Mapping[int, Load]) -> Cause:
    evidence = "Nothing that placement explains."
    if unknown := [p.pid for p in processes if p.verdict == "unknown" and p.devices]:
        evidence += f" But nearness to the GPU is not known for {_named(unknown)}."
    if blind := [pid for pid, load in loads.items() if load.run_queue_wait is None]:
        evidence += f" But waiting could not be measured for {_named(blind)}."
    return Cause("none", (), evidence, "If the job is slow, look at its I/O, its code or its GPUs.")


def _named(pids: Collection[int]) -> str:
    return f"process{'es' * (len(pids) > 1)} {listing([str(pid) for pid in pids], 4)}"
