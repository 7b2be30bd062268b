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
from topomap.processes.survey import UNREADABLE, Process
from topomap.sysfs.cgroup import read_throttling
from topomap.sysfs.files import Files
from topomap.sysfs.process import cgroups_of, parent_of
from topomap.sysfs.tree import LiveRoot

# Below these, other things matter more than placement does.
_THROTTLED = 0.1  # of the quota's periods
_WAITING = 0.2  # CPUs, and of the time that it ran

_PAUSE = 0.05  # seconds between looks, at least
_OWN_LOAD = 0.05  # CPUs, at most: the job's threads may have to wait while the counters are read


class Load(NamedTuple):
    """What is not known is None."""

    cpu_use: float | None = None  # CPUs
    run_queue_wait: float | None = None  # CPUs: how many threads, on average, waited for one
    throttled: float | None = None  # the share of its quota's periods


class Cause(NamedTuple):
    code: str  # quota | too-few-cores | other-processes | far | none
    pids: tuple[int, ...]
    evidence: str
    fix: str


_Periods = Mapping[str, tuple[int, int]]  # by cgroup: its quota's periods, and the throttled ones


class _Account:
    """What a process has done during the sample, together with its descendants that have none."""

    def __init__(self) -> None:
        self.used = 0.0  # seconds
        self.waited: int | None = None  # nanoseconds
        self.first: _Periods | None = None
        self.last: _Periods = {}

    def load(self, seconds: float) -> Load:
        if self.first is None:  # It had ended before the sample began.
            return Load()
        shares = [
            (throttled - old[1]) / (periods - old[0])
            for folder, (periods, throttled) in self.last.items()
            if (old := self.first.get(folder)) and periods > old[0]
        ]
        return Load(
            round(self.used / seconds, 2),
            None if self.waited is None else round(self.waited / 1e9 / seconds, 2),
            round(min(max(shares, default=0.0), 1.0), 2),
        )


class _Counters(NamedTuple):
    used: float  # seconds
    waited: Mapping[str, int]  # nanoseconds, by thread


def sample(pids: Sequence[int], seconds: float) -> tuple[dict[int, Load], dict[int, float]]:
    """Return each process's load, and the fraction of the time for which each CPU was busy.

    The kernel forgets a thread's waiting when it ends, so the counters are read many times.
    """
    busy_before = _busy_seconds()
    accounts = {pid: _Account() for pid in pids}
    start, cpu = time.monotonic(), time.process_time()
    owners = _owners({**accounts, os.getpid(): None})
    before, now = _look(owners, accounts), start
    while now < start + seconds:
        pause = max(_PAUSE, (time.process_time() - cpu) / _OWN_LOAD)
        time.sleep(max(min(pause, start + seconds - time.monotonic()), 0))
        now, cpu = time.monotonic(), time.process_time()
        owners = _owners(owners)
        after = _look(owners, accounts)
        for pid, counters in after.items():
            if account := owners[pid]:
                _add(account, before.get(pid, _Counters(0.0, {})), counters)
        before = {pid: before[pid] for pid in before if pid in owners} | after
    busy = {
        number: (total - busy_before.get(number, total)) / (now - start)
        for number, total in _busy_seconds().items()
    }
    return {pid: account.load(now - start) for pid, account in accounts.items()}, busy


def _busy_seconds() -> dict[int, float]:
    """Return the time for which each CPU has run any process, even those of other containers."""
    text = Files(LiveRoot()).get("proc/stat", str) or ""
    rows = re.findall(r"^cpu(\d+) +(\d+) (\d+) (\d+)", text, re.MULTILINE)  # user, nice, system
    return {int(cpu): sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK") for cpu, *ticks in rows}


def _owners(known: Mapping[int, _Account | None]) -> dict[int, _Account | None]:
    """Every running process, and the account that it counts towards. A new one has its parent's."""
    running = psutil.pids()
    owners = {pid: known[pid] for pid in running if pid in known}
    parents = {pid: parent_of(pid) or 0 for pid in running if pid not in known}
    for pid in parents:
        elder = pid
        for _ in range(256):
            if (elder := parents[elder]) not in parents:
                break
        owners[pid] = known.get(elder)
    return owners


def _look(
    owners: Mapping[int, _Account | None], accounts: Mapping[int, _Account]
) -> dict[int, _Counters]:
    """Reads the counters of the processes that count, and notes the quotas' in the accounts."""
    counters, periods = {}, dict[str | None, _Periods]()
    for pid, account in owners.items():
        if not account:
            continue
        with contextlib.suppress(*UNREADABLE):  # it has ended
            times, waited = psutil.Process(pid).cpu_times(), dict(_waits(pid))
            counters[pid] = _Counters(times.user + times.system, waited)
            if accounts.get(pid) is account:
                if (groups := cgroups_of(pid)) not in periods:
                    periods[groups] = read_throttling(Files(LiveRoot()), str(pid))
                account.first = periods[groups] if account.first is None else account.first
                account.last = periods[groups] or account.last
    return counters


def _waits(pid: int) -> Iterator[tuple[str, int]]:
    for thread in os.listdir(f"/proc/{pid}/task"):
        path = f"/proc/{pid}/task/{thread}/schedstat"
        with contextlib.suppress(OSError), open(path) as file:
            _, waited, turns = map(int, file.read().split())
            if turns:  # a kernel that keeps no such figures gives zeros
                yield thread, waited


def _add(account: _Account, before: _Counters, after: _Counters) -> None:
    account.used += max(after.used - before.used, 0)
    if after.waited:
        news = (max(n - before.waited.get(thread, 0), 0) for thread, n in after.waited.items())
        account.waited = (account.waited or 0) + sum(news)


def explain(
    processes: Sequence[Process],
    loads: Mapping[int, Load],
    busy: Mapping[int, float] = {},
    pin_flags: Sequence[str] = (),
) -> list[Cause]:
    """Each worker counts together with its loaders. `busy` is as `sample` gives it.

    `pin_flags` tell `topomap pin` what the user has told `ps` of the machine and the GPU.
    """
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
    starved = {p: t for p, t in totals.items() if t[0] >= _WAITING * max(t[1], 1)}
    masks = {process.pid: process.cpus for process in processes}
    taken = {pid: _taken_by_others(masks[pid], processes, loads, busy) for pid in starved}
    if crowded := [pid for pid in starved if taken[pid]]:
        worst_off = max(crowded, key=taken.__getitem__)
        evidence = (
            f"Other processes crowd {_named(crowded)}: they used {taken[worst_off]:.1f} of CPUs "
            f"{masks[worst_off]}, while it waited for {starved[worst_off][0]:.1f}."
        )
        fix = "Find them with `top` and move them, or give each job cores of its own with --slice."
        causes.append(Cause("other-processes", tuple(crowded), evidence, fix))
    if starved := {pid: each for pid, each in starved.items() if pid not in crowded}:
        wait, use = max(starved.values())
        waiting = f"waited for {wait:.1f} CPUs while using {use:.1f}"
        evidence = f"Too few cores: {_named(starved)} {waiting}{', at worst' * (len(starved) > 1)}."
        fix = "The job crowds itself. Give it more cores, or start fewer threads and loaders."
        causes.append(Cause("too-few-cores", tuple(starved), evidence, fix))
    if far := [process.pid for process in processes if process.is_far]:
        evidence = f"Far from its GPU: {_named(far)} may run, or keep memory, on other nodes."
        commands = [f"`{command}`" for command in _pin_commands(processes, pin_flags)]
        fix = f"Run {listing(commands, len(commands))}, or start it with `topomap run`."
        causes.append(Cause("far", tuple(far), evidence, fix))
    return causes or [_nothing(processes, loads)]


def _pin_commands(processes: Sequence[Process], flags: Sequence[str]) -> list[str]:
    """Return the commands that move every far process, each by way of its worker."""
    workers = list(dict.fromkeys(p.worker or p.pid for p in processes if p.is_far))
    parents = {p.ppid for p in processes if p.pid in workers}
    listed = {process.pid for process in processes}
    # A parent's cores are divided among its workers. Any other parent may be the user's own shell.
    if len(workers) > 1 and len(parents) == 1 and parents <= listed and "--near" not in flags:
        workers = [pid for pid in listed if pid in parents]
    return [
        shlex.join(["topomap", "pin", str(pid), *flags, "--children", "--migrate"])
        for pid in workers
    ]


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


def _nothing(processes: Sequence[Process], loads: Mapping[int, Load]) -> Cause:
    evidence = "Nothing that placement explains."
    if unknown := [p.pid for p in processes if p.verdict == "unknown" and p.devices]:
        evidence += f" But nearness to the GPU is not known for {_named(unknown)}."
    measured = {p.worker or p.pid for p in processes if loads[p.pid].run_queue_wait is not None}
    if blind := [p.pid for p in processes if (p.worker or p.pid) not in measured]:
        evidence += f" But waiting could not be measured for {_named(blind)}."
    return Cause("none", (), evidence, "If the job is slow, look at its I/O, its code or its GPUs.")


def _named(pids: Collection[int]) -> str:
    return f"process{'es' * (len(pids) > 1)} {listing([str(pid) for pid in pids], 4)}"
