"""`--cores-per-worker`: keeps each worker within as few L3s as it can."""

import itertools
from collections.abc import Iterable, Sequence

from topomap.discovery.machine import Machine
from topomap.model.cpuset import CpuSet
from topomap.model.parts import positions

Run = list[int]  # one worker's cores, as positions in the list of cores


def pack(
    machine: Machine, cores: Sequence[CpuSet], runs: Sequence[Run], wanted: Sequence[CpuSet]
) -> list[Run]:
    """Return each worker's cores, rearranged where that makes the workers span fewer L3s.

    `runs` are the cores that the workers have now, and `wanted` the CPUs of their pools. The
    workers that lie within one pool choose again, among their own cores and the pool's idle ones.
    """
    l3_of = _group_of_each_core(cores, machine.hardware.l3)
    node_of = _group_of_each_core(cores, [node.cpus for node in machine.numa_nodes])

    def cost(group: Sequence[Run]) -> tuple[int, ...]:
        """Count the L3s that workers span. The slowest sets a job's pace, so the worst is first."""
        spans = [len({l3_of[core] for core in run}) for run in group]
        return max(spans), sum(spans)

    runs = list(runs)
    for cpus in sorted(dict.fromkeys(wanted), key=len):
        pool = {number for number, core in enumerate(cores) if not core.isdisjoint(cpus)}
        ranks = [r for r, run in enumerate(runs) if wanted[r] == cpus and pool.issuperset(run)]
        if not ranks:
            continue
        other_ranks = set(range(len(runs))).difference(ranks)
        in_use = set().union(*(runs[rank] for rank in other_ranks))
        free: dict[int, Run] = {}  # by L3
        for core in sorted(pool - in_use):
            free.setdefault(l3_of[core], []).append(core)
        packed = []
        for rank in ranks:
            run = _tightest_run(free.values(), len(runs[rank]), node_of)
            for core in run:
                free[l3_of[core]].remove(core)
            packed.append(run)
        if cost(packed) < cost([runs[rank] for rank in ranks]):
            for rank, run in zip(ranks, sorted(packed), strict=True):
                runs[rank] = run
    return runs


def _group_of_each_core(cores: Sequence[CpuSet], groups: Sequence[CpuSet]) -> list[int]:
    """Return, for each core, the position of the group that it is in, or -1."""
    group_of_cpu = positions(groups)
    return [group_of_cpu.get(core.first, -1) for core in cores]


def _tightest_run(free_by_l3: Iterable[Run], count: int, node_of: Sequence[int]) -> Run:
    """Return `count` free cores in the fewest L3s, and then in the fewest nodes.

    The candidates are each series of neighbouring L3s, and last the L3s with the most free cores.
    """
    l3s = [free for free in free_by_l3 if free]
    largest = sorted(l3s, key=len, reverse=True)
    totals = itertools.accumulate(map(len, largest))
    fewest = next(needed for needed, total in enumerate(totals, 1) if total >= count)
    candidates = [l3s[start : start + fewest] for start in range(len(l3s))]
    candidates.append(largest[:fewest])
    runs = (list(itertools.chain(*candidate))[:count] for candidate in candidates)
    complete = (run for run in runs if len(run) == count)
    return sorted(min(complete, key=lambda run: len({node_of[core] for core in run})))
