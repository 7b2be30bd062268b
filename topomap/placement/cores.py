"""Divides cores among workers, given the CPUs that are near each one's devices."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from topomap.discovery.machine import Machine
from topomap.model.cpuset import CpuSet
from topomap.model.errors import PlanError
from topomap.model.parts import positions
from topomap.placement.matching import Matching, Pool


class Preference(NamedTuple):
    """The CPUs that a worker should have, if there is room."""

    cpus: CpuSet
    known: bool  # whether that is real locality, or only a way to spread out


def ordered_cores(machine: Machine, usable: CpuSet) -> list[CpuSet]:
    """The usable threads of each core, ordered by node, L3 and core."""
    node_of = positions(node.cpus for node in machine.numa_nodes)
    l3_of = positions(machine.hardware.l3)

    def place(core: CpuSet) -> tuple[int, int]:
        first = core.first
        return node_of.get(first, -1), l3_of.get(first, -1)

    if machine.cpus <= usable:
        return sorted(machine.cores, key=place)
    return sorted((threads for core in machine.cores if (threads := core & usable)), key=place)


def divide(
    machine: Machine,
    cores: list[CpuSet],
    preferences: Sequence[Preference],
    each: int | None = None,
    floors: Sequence[int] = (),
) -> list[CpuSet]:
    """Each worker's CPUs: `each` cores, or else an even share of its pool.

    A worker whose pool cannot give it as many cores as its floor adds the nearest others.
    """
    workers = len(preferences)
    if each and each * workers > len(cores):
        raise PlanError(
            f"{workers} worker(s) with {each} cores each need {each * workers} cores, "
            f"but only {len(cores)} may be used"
        )
    if workers > len(cores):  # then each thread counts as a core
        cores = [CpuSet([cpu]) for core in cores for cpu in core]
    division = _Division(machine, cores, preferences)
    counts = [max(floor, 1) for floor in floors] or [each or 1] * workers
    pools = division.give_first_cores(counts, adds=bool(floors))
    # One more core in turn for whoever can still get one: the most even split that exists.
    growing = [] if each or workers >= len(cores) else list(range(workers))
    for turn in itertools.count(1):
        growing = [r for r in growing if counts[r] > turn or division.matching.take(pools[r])]
        if not growing:
            break
        for rank in growing:
            counts[rank] = max(counts[rank], turn + 1)
    held = division.matching.hand_out(pools, counts)
    if each and each > 1 and len(machine.hardware.l3) > 1:
        from topomap.placement.packing import pack

        held = pack(machine, cores, held, [preference.cpus for preference in preferences])
    return [CpuSet().union(*(cores[n] for n in own)) for own in held]


class _Division:
    def __init__(
        self, machine: Machine, cores: list[CpuSet], preferences: Sequence[Preference]
    ) -> None:
        self._nodes, self._preferences, self._size = machine.numa_nodes, preferences, len(cores)
        node_of = {cpu: node.id for node in self._nodes for cpu in node.cpus}
        wanted = list(dict.fromkeys(each.cpus for each in preferences))
        # Each core is compared only with the sets that have any of its CPUs, so that many workers
        # with small sets cost no more than a few with large ones.
        core_of, touching = machine.core_numbers, dict[int | None, list[int]]()
        for index, cpus in enumerate(wanted):
            for physical in set(map(core_of.get, cpus)):
                touching.setdefault(physical, []).append(index)
        blocks: dict[tuple[int, tuple[int, ...]], list[int]] = {}
        for number, core in enumerate(cores):
            near = touching.get(core_of[first := core.first], ())
            wanting = [index for index in near if not core.isdisjoint(wanted[index])]
            blocks.setdefault((node_of.get(first, -1), tuple(wanting)), []).append(number)
        self.matching = Matching(list(blocks.values()))
        self._pools: dict[CpuSet, Pool] = dict.fromkeys(wanted, ())
        for block, (_, indices) in enumerate(blocks):
            for index in indices:
                self._pools[wanted[index]] += (block,)
        self._node_pools: dict[int, Pool] = {}
        for block, (node, _) in enumerate(blocks):
            self._node_pools[node] = (*self._node_pools.get(node, ()), block)

    def give_first_cores(self, needs: Sequence[int], *, adds: bool) -> list[Pool]:
        """Returns each worker's pool. One that is too small is replaced or, with `adds`, grown."""
        pools = [self._pools[each.cpus] for each in self._preferences]
        # With more workers than threads, each thread takes `level`, and `extra` take one more.
        level, extra = divmod(len(pools), self._size) if len(pools) > self._size else (1, 0)

        def take(rank: int, pool: Pool) -> bool:
            return self.matching.take(pool, needs[rank], level)

        def take_extra(rank: int, pool: Pool) -> bool:
            nonlocal extra
            taken = extra > 0 and self.matching.take(pool, needs[rank], level + 1)
            extra -= taken
            return taken

        waiting = sorted(range(len(pools)), key=lambda rank: not self._preferences[rank].known)
        waiting = [rank for rank in waiting if not take(rank, pools[rank])]
        for rank in [rank for rank in waiting if not take_extra(rank, pools[rank])]:
            others = self._fallbacks(self._preferences[rank].cpus, needs[rank], adds)
            pools[rank] = next(p for p in others if take(rank, p) or take_extra(rank, p))
        return pools

    def _fallbacks(self, wanted: CpuSet, need: int, adds: bool) -> Iterator[Pool]:
        """Each node, nearest first; then, for a worker that no node can hold, several."""
        homes = [node for node in self._nodes if not node.cpus.isdisjoint(wanted)]

        def distance(node: int) -> tuple[int, float]:
            steps = (0 if home.id == node else home.distances.get(node, 256) for home in homes)
            return min(steps, default=0), self.matching.crowding(self._node_pools[node])

        nearest = [self._node_pools[node] for node in sorted(self._node_pools, key=distance)]
        growing = self._pools[wanted]
        yield from (tuple(dict.fromkeys(growing + pool)) if adds else pool for pool in nearest)
        for pool in nearest if need > 1 else ():
            growing = tuple(dict.fromkeys(growing + pool))
            yield growing
