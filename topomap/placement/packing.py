"""`--cores-per-worker`: keeps each worker within as few L3s as it can."""

import itertools
from collections.abc import Sequence

from topomap.discovery.machine import Machine
from topomap.model.cpuset import CpuSet
from topomap.model.parts import positions

Run = list[int]  # one worker's cores, as positions in the list of cores


def pack(
    machine: Machine, cores: Sequence[CpuSet], held: Sequence[Run], wanted: Sequence[CpuSet]
) -> list[Run]:
    """Workers that are within one pool choose again, among their cores and its idle ones."""
    l3_at, node_at = (
        positions(machine.hardware.l3),
        positions(node.cpus for node in machine.numa_nodes),
    )
    l3, node = ([at.get(core.first, -1) for core in cores] for at in (l3_at, node_at))

    def cost(runs: Sequence[Run]) -> tuple[int, ...]:
        """The slowest worker sets a job's pace, so the worst counts first."""
        spans = [len({l3[n] for n in run}) for run in runs]
        return max(spans), sum(spans)

    def take(free: dict[int, Run], count: int) -> Run:
        groups = [group for group in free.values() if group]
        largest = sorted(groups, key=len, reverse=True)
        totals = itertools.accumulate(map(len, largest))
        fewest = next(n for n, total in enumerate(totals, 1) if total >= count)
        windows = [groups[start : start + fewest] for start in range(len(groups))]
        runs = (list(itertools.chain(*each))[:count] for each in (*windows, largest[:fewest]))
        run = min((r for r in runs if len(r) == count), key=lambda r: len({node[n] for n in r}))
        for number in run:
            free[l3[number]].remove(number)
        return sorted(run)

    held = list(held)
    for cpus in sorted(dict.fromkeys(wanted), key=len):
        pool = {n for n, core in enumerate(cores) if not core.isdisjoint(cpus)}
        ranks = [r for r, run in enumerate(held) if wanted[r] == cpus and pool.issuperset(run)]
        others = set().union(*(held[rank] for rank in set(range(len(held))).difference(ranks)))
        free: dict[int, Run] = {}
        for number in sorted(pool - others):
            free.setdefault(l3[number], []).append(number)
        runs = sorted(take(free, len(held[rank])) for rank in ranks)
        if ranks and cost(runs) < cost([held[rank] for rank in ranks]):
            for rank, run in zip(ranks, runs, strict=True):
                held[rank] = run
    return held
