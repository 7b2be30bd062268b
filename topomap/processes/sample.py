"""`ps --sample`: whether placement is holding processes back, from the scheduler's counters."""

import contextlib
import os
import re
import shlex
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import psutil

from topomap.model.cpuset import CpuSet
from topomap.model.errors import listing
from topomap.processes.ancestry import ancestors
from topomap.processes.inspection import UNREADABLE, Process
from topomap.sysfs.cgroup import read_throttling
from topomap.sysfs.files import Files
from topomap.sysfs.process import cgroups_of, descendants
from topomap.sysfs.tree import LiveRoot

# Below these limits, other things matter more than placement does.
_THROTTLED = 0.1  # The fraction of a quota's periods in which it throttled the process.
_WAITING = 0.2  # The waiting for a CPU, both in CPUs and as a fraction of the CPUs in use.

_PAUSE = 0.05  # The least number of seconds between looks.
_OWN_LOAD = (
    0.05  # The most CPUs that the looks may use, since they can make the job's threads wait.
)


class Load(NamedTuple):
    """What a process did during a sample. A figure that is not known is None."""

    cpu_use: float | None = None  # How many CPUs it used, on average.
    run_queue_wait: float | None = None  # How many of its threads waited for a CPU, on average.
    throttled: float | None = None  # The fraction of its quota's periods that were throttled.


class Cause(NamedTuple):
    """One reason why processes are held back, and what to do about it."""

    code: str  # quota | too-few-cores | other-processes | far | none
    pids: tuple[int, ...]
    evidence: str
    fix: str


# For each cgroup with a quota: how many periods have passed, and how many of them were throttled.
_Periods = Mapping[str, tuple[int, int]]


class _Counters(NamedTuple):
    """One look at the scheduler's counters of a process."""

    used: float  # In seconds.
    waited: Mapping[str, int]  # In nanoseconds, for each thread.


class _Account:
    """What a process has done during the sample, together with descendants that have no account."""

    def __init__(self) -> None:
        self._used = 0.0  # In seconds.
        self._waited: int | None = None  # In nanoseconds.
        self._first_periods: _Periods | None = None
        self._last_periods: _Periods = {}

    def add(self, before: _Counters, after: _Counters) -> None:
        """Add what one process has done between two looks."""
        self._used += max(after.used - before.used, 0)
        for thread, waited in after.waited.items():
            growth = max(waited - before.waited.get(thread, 0), 0)
            self._waited = (self._waited or 0) + growth

    def note_periods(self, periods: _Periods) -> None:
        """Keep the first and the latest reading of the quotas' counters."""
        if self._first_periods is None:
            self._first_periods = periods
        if periods:
            self._last_periods = periods

    def load(self, seconds: float) -> Load:
        """Return the averages over a sample that took this long."""
        if self._first_periods is None:  # The process had ended before the sample began.
            return Load()
        worst_share = 0.0
        for cgroup, (periods, throttled) in self._last_periods.items():
            if cgroup not in self._first_periods:
                continue
            old_periods, old_throttled = self._first_periods[cgroup]
            if periods > old_periods:
                share = (throttled - old_throttled) / (periods - old_periods)
                worst_share = max(worst_share, share)
        return Load(
            cpu_use=round(self._used / seconds, 2),
            run_queue_wait=None if self._waited is None else round(self._waited / 1e9 / seconds, 2),
            throttled=round(min(worst_share, 1.0), 2),
        )


# For each running process, the account that it counts towards. That is None outside the job.
_Owners = dict[int, _Account | None]


def sample(pids: Sequence[int], seconds: float) -> tuple[dict[int, Load], dict[int, float]]:
    """Return each process's load, and the fraction of the time for which each CPU was busy.

    The kernel forgets a thread's waiting when it ends, so the counters are read many times.
    """
    busy_before = _busy_seconds()
    accounts = {pid: _Account() for pid in pids}
    start = now = time.monotonic()
    own_cpu_time = time.process_time()
    owners = _first_owners(accounts)
    before = _look(owners, accounts)
    while now < start + seconds:
        cost_of_last_look = time.process_time() - own_cpu_time
        pause = max(_PAUSE, cost_of_last_look / _OWN_LOAD)
        time_left = start + seconds - time.monotonic()
        time.sleep(max(min(pause, time_left), 0))
        now = time.monotonic()
        own_cpu_time = time.process_time()
        owners = _present_owners(owners)
        after = _look(owners, accounts)
        for pid, counters in after.items():
            if account := owners[pid]:
                account.add(before.get(pid, _Counters(0.0, {})), counters)
        before = {pid: before[pid] for pid in before if pid in owners} | after
    busy = {
        cpu: (total - busy_before.get(cpu, total)) / (now - start)
        for cpu, total in _busy_seconds().items()
    }
    return {pid: account.load(now - start) for pid, account in accounts.items()}, busy


def _busy_seconds() -> dict[int, float]:
    """Return the time for which each CPU has run any process, even those of other containers."""
    text = Files(LiveRoot()).get("proc/stat", str) or ""
    rows = re.findall(r"^cpu(\d+) +(\d+) (\d+) (\d+)", text, re.MULTILINE)  # user, nice, system
    return {int(cpu): sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK") for cpu, *ticks in rows}


def _first_owners(accounts: Mapping[int, _Account]) -> _Owners:
    """Return the account of each process that is running when the sample begins."""
    # Most of a machine's processes are outside the job. One pass rules them all out, which costs
    # far less than asking for the ancestors of each.
    outsiders = set(psutil.pids()).difference(descendants(accounts))
    return _present_owners({**dict.fromkeys(outsiders), **accounts, os.getpid(): None})


def _present_owners(known: _Owners) -> _Owners:
    """Return the account of each running process. A new one has its nearest known ancestor's."""
    owners: _Owners = {}
    for pid in psutil.pids():
        if pid in known:
            owners[pid] = known[pid]
        else:
            owners[pid] = next((known[elder] for elder in ancestors(pid) if elder in known), None)
    return owners


def _look(owners: _Owners, accounts: Mapping[int, _Account]) -> dict[int, _Counters]:
    """Return the counters of the job's processes, and note their quotas' periods in `accounts`."""
    counters = {}
    periods: dict[str | None, _Periods] = {}  # Processes in the same cgroups share one reading.
    for pid, account in owners.items():
        if not account:
            continue
        with contextlib.suppress(*UNREADABLE):  # The process has ended.
            times = psutil.Process(pid).cpu_times()
            counters[pid] = _Counters(times.user + times.system, dict(_waits(pid)))
            if accounts.get(pid) is account:
                cgroups = cgroups_of(pid)
                if cgroups not in periods:
                    periods[cgroups] = read_throttling(Files(LiveRoot()), str(pid))
                account.note_periods(periods[cgroups])
    return counters


def _waits(pid: int) -> Iterator[tuple[str, int]]:
    """Yield each thread of a process, with the nanoseconds for which it has waited for a CPU."""
    for thread in os.listdir(f"/proc/{pid}/task"):
        path = f"/proc/{pid}/task/{thread}/schedstat"
        with contextlib.suppress(OSError), open(path) as file:
            _, waited, turns = map(int, file.read().split())
            if turns:  # A kernel that keeps no such figures gives zeros.
                yield thread, waited


class _Demand(NamedTuple):
    """The CPUs that a worker and its loaders together waited for, and used."""

    waited: float
    used: float


def explain(
    processes: Sequence[Process],
    loads: Mapping[int, Load],
    busy: Mapping[int, float] = {},
    pin_flags: Sequence[str] = (),
) -> list[Cause]:
    """Return what held the processes back, or else one cause with the code "none".

    `loads` and `busy` are as `sample` gives them. Each worker counts together with its loaders.
    `pin_flags` tell `topomap pin` what the user has told `ps` of the machine and the GPU.
    """
    causes = []
    shares = {process.pid: loads[process.pid].throttled or 0 for process in processes}
    throttled = {pid: share for pid, share in shares.items() if share >= _THROTTLED}
    if throttled:
        causes.append(_quota_cause(throttled))

    # The time that a quota takes away counts as waiting too, so throttled processes are left out.
    starved = _starved([process for process in processes if process.pid not in throttled], loads)
    masks = {process.pid: process.cpus for process in processes}
    taken = {pid: _taken_by_others(masks[pid], processes, loads, busy) for pid in starved}
    crowded = [pid for pid in starved if taken[pid]]
    if crowded:
        worst_off = max(crowded, key=lambda pid: taken[pid])
        evidence = (
            f"Other programs crowd {_named(crowded)}. They kept {taken[worst_off]:.1f} CPUs busy "
            f"among CPUs {masks[worst_off]}, where process {worst_off} was short of "
            f"{starved[worst_off].waited:.1f}."
        )
        fix = "Find them with `top` and move them, or give each job cores of its own with --slice."
        causes.append(
            Cause(code="other-processes", pids=tuple(crowded), evidence=evidence, fix=fix)
        )
    short_of_cores = {pid: demand for pid, demand in starved.items() if not taken[pid]}
    if short_of_cores:
        causes.append(_too_few_cores_cause(short_of_cores))

    if any(process.is_far for process in processes):
        causes.append(_far_cause(processes, pin_flags))
    return causes or [_no_cause(processes, loads)]


def _starved(processes: Sequence[Process], loads: Mapping[int, Load]) -> dict[int, _Demand]:
    """Return the workers that, together with their loaders, waited much for a CPU."""
    loads_by_worker: dict[int, list[Load]] = {}
    for process in processes:
        loads_by_worker.setdefault(process.worker or process.pid, []).append(loads[process.pid])
    starved = {}
    for worker, family in loads_by_worker.items():
        waited = sum(load.run_queue_wait or 0 for load in family)
        used = sum(load.cpu_use or 0 for load in family)
        if waited >= _WAITING * max(used, 1):
            starved[worker] = _Demand(waited, used)
    return starved


def _taken_by_others(
    cpus: CpuSet, job: Sequence[Process], loads: Mapping[int, Load], busy: Mapping[int, float]
) -> float:
    """Return how many of these CPUs other processes used, if that is why the job waited. Else 0."""
    used = waited = 0.0
    for process in job:
        part = len(process.cpus & cpus) / max(len(process.cpus), 1)
        used += part * (loads[process.pid].cpu_use or 0)
        waited += part * (loads[process.pid].run_queue_wait or 0)
    others = sum(busy.get(cpu, 0) for cpu in cpus) - used
    # This much of the waiting would remain if the job had the CPUs to itself.
    own_excess = used + waited - len(cpus)
    return others if others >= waited / 2 and own_excess < waited / 4 else 0


def _quota_cause(throttled: Mapping[int, float]) -> Cause:
    worst = max(throttled.values())
    return Cause(
        code="quota",
        pids=tuple(throttled),
        evidence=f"A CPU quota throttled {_named(throttled)} in {worst:.0%} of its periods.",
        fix="Raise the container's CPU limit, or start fewer threads. Pinning cannot help.",
    )


def _too_few_cores_cause(starved: Mapping[int, _Demand]) -> Cause:
    worst = max(starved.values())
    waiting = f"waited for {worst.waited:.1f} CPUs while using {worst.used:.1f}"
    if len(starved) > 1:
        waiting += ", at worst"
    return Cause(
        code="too-few-cores",
        pids=tuple(starved),
        evidence=f"Too few cores: {_named(starved)} {waiting}.",
        fix="The job crowds itself. Give it more cores, or start fewer threads and loaders.",
    )


def _far_cause(processes: Sequence[Process], pin_flags: Sequence[str]) -> Cause:
    far = tuple(process.pid for process in processes if process.is_far)
    commands = [f"`{command}`" for command in _pin_commands(processes, pin_flags)]
    return Cause(
        code="far",
        pids=far,
        evidence=f"Far from its GPU: {_named(far)} may run, or keep memory, on other nodes.",
        fix=f"Run {listing(commands, len(commands))}, or start it with `topomap run`.",
    )


def _pin_commands(processes: Sequence[Process], flags: Sequence[str]) -> list[str]:
    """Return the commands that move every far process, each by way of its worker."""
    to_pin = list(dict.fromkeys(p.worker or p.pid for p in processes if p.is_far))
    parents = {process.ppid for process in processes if process.pid in to_pin}
    listed = {process.pid for process in processes}
    # Pinning the workers' common parent divides its cores among them. But a parent that is not
    # listed may be the user's own shell.
    have_one_listed_parent = len(parents) == 1 and parents <= listed
    if len(to_pin) > 1 and have_one_listed_parent and "--near" not in flags:
        to_pin = [pid for pid in listed if pid in parents]
    return [
        shlex.join(["topomap", "pin", str(pid), *flags, "--children", "--migrate"])
        for pid in to_pin
    ]


def _no_cause(processes: Sequence[Process], loads: Mapping[int, Load]) -> Cause:
    """Return the finding that placement is not to blame, with what could not be measured."""
    evidence = "No sign that placement slows the job."
    if unknown := [p.pid for p in processes if p.verdict == "unknown" and p.devices]:
        evidence += f" But nearness to the GPU is not known for {_named(unknown)}."
    measured = {p.worker or p.pid for p in processes if loads[p.pid].run_queue_wait is not None}
    if unmeasured := [p.pid for p in processes if (p.worker or p.pid) not in measured]:
        evidence += f" But waiting could not be measured for {_named(unmeasured)}."
    fix = "If the job is slow, look at its I/O, its code or its GPUs."
    return Cause(code="none", pids=(), evidence=evidence, fix=fix)


def _named(pids: Collection[int]) -> str:
    """Return a phrase such as "process 7" or "processes 7 and 8"."""
    noun = "processes" if len(pids) > 1 else "process"
    return f"{noun} {listing([str(pid) for pid in pids], 4)}"
