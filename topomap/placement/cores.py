"""Divides cores among workers, given the CPUs that are near each one's devices."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from topomap.discovery.machine import Machine
from topomap.model.cpuset import CpuSet
from topomap.model.errors import PlanError
from topomap.model.parts import UNKNOWN_DISTANCE, positions
from topomap.placement.matching import Matching, Pool
from topomap.placement.packing import pack


class Preference(NamedTuple):
    """The CPUs that a worker should have, if there is room."""

    cpus: CpuSet
    known: bool  # whether that is real locality, or only a way to spread out


def ordered_cores(machine: Machine, usable: CpuSet) -> list[CpuSet]:
    """Return the usable threads of each core, ordered by node, L3 and core."""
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
    count: int | None = None,
    floors: Sequence[int] = (),
) -> list[CpuSet]:
    """Return each worker's CPUs: `count` cores, or else an even share of its pool.

    A worker's pool is the cores that it prefers. `floors` has the fewest cores for each worker:
    if the pool cannot give that many, the nearest other cores are added to it.
    """
    workers = len(preferences)
    if count and count * workers > len(cores):
        raise PlanError(
            f"{workers} worker(s) with {count} cores each need {count * workers} cores, "
            f"but only {len(cores)} may be used"
        )
    if workers > len(cores):  # Then each thread counts as a core.
        cores = [CpuSet([cpu]) for core in cores for cpu in core]
    division = _Division(machine, cores, preferences)
    counts = [max(floor, 1) for floor in floors] if floors else [count or 1] * workers
    pools = division.give_first_cores(counts, grow_pools=bool(floors))
    if not count and workers < len(cores):
        counts = division.give_remaining_cores(pools, counts)
    runs = division.matching.hand_out(pools, counts)
    if count and count > 1 and len(machine.hardware.l3) > 1:
        runs = pack(machine, cores, runs, [preference.cpus for preference in preferences])
    return [CpuSet().union(*(cores[number] for number in run)) for run in runs]


class _Block(NamedTuple):
    """What the cores of one block of the matching have in common."""

    node: int  # -1 for cores that are in no NUMA node
    wanted_by: tuple[int, ...]  # the positions of the preferred CPU sets that touch the cores


def _blocks(
    machine: Machine, cores: Sequence[CpuSet], wanted: Sequence[CpuSet]
) -> dict[_Block, list[int]]:
    """Group the positions of the cores by their node, and by the sets in `wanted` they meet."""
    node_of = {cpu: node.id for node in machine.numa_nodes for cpu in node.cpus}
    core_of = machine.core_numbers
    # Each core is compared only with the sets that have any of its CPUs, so that many workers
    # with small sets cost no more than a few with large ones.
    touching: dict[int | None, list[int]] = {}
    for index, cpus in enumerate(wanted):
        for physical in set(map(core_of.get, cpus)):
            touching.setdefault(physical, []).append(index)
    blocks: dict[_Block, list[int]] = {}
    for number, core in enumerate(cores):
        first = core.first
        near = touching.get(core_of[first], ())
        wanted_by = tuple(index for index in near if not core.isdisjoint(wanted[index]))
        blocks.setdefault(_Block(node_of.get(first, -1), wanted_by), []).append(number)
    return blocks


class _Division:
    """The matching of one call of `divide`, with the pool of each preference and of each node."""

    def __init__(
        self, machine: Machine, cores: list[CpuSet], preferences: Sequence[Preference]
    ) -> None:
        self._nodes = machine.numa_nodes
        self._preferences = preferences
        self._core_count = len(cores)
        wanted = list(dict.fromkeys(preference.cpus for preference in preferences))
        blocks = _blocks(machine, cores, wanted)
        self.matching = Matching(list(blocks.values()))
        self._pools: dict[CpuSet, Pool] = dict.fromkeys(wanted, ())
        self._node_pools: dict[int, Pool] = {}
        for number, block in enumerate(blocks):
            for index in block.wanted_by:
                self._pools[wanted[index]] += (number,)
            self._node_pools[block.node] = (*self._node_pools.get(block.node, ()), number)

    def give_first_cores(self, needs: Sequence[int], *, grow_pools: bool) -> list[Pool]:
        """Give each worker as many cores as it needs, and return the pool that they came from.

        A pool that is too small is replaced by another or, with `grow_pools`, joined by another.
        """
        pools = [self._pools[preference.cpus] for preference in self._preferences]
        # With more workers than cores, each core takes `level` workers, and `extra` take one more.
        level = 1
        extra = 0
        if len(pools) > self._core_count:
            level, extra = divmod(len(pools), self._core_count)

        def take(rank: int, pool: Pool) -> bool:
            return self.matching.take(pool, needs[rank], level)

        def take_extra(rank: int, pool: Pool) -> bool:
            nonlocal extra
            if extra > 0 and self.matching.take(pool, needs[rank], level + 1):
                extra -= 1
                return True
            return False

        # Workers whose locality is known go first. Each round leaves those that got nothing.
        waiting = sorted(range(len(pools)), key=lambda rank: not self._preferences[rank].known)
        waiting = [rank for rank in waiting if not take(rank, pools[rank])]
        waiting = [rank for rank in waiting if not take_extra(rank, pools[rank])]
        for rank in waiting:
            others = self._fallbacks(self._preferences[rank].cpus, needs[rank], grow_pools)
            pools[rank] = next(p for p in others if take(rank, p) or take_extra(rank, p))
        return pools

    def give_remaining_cores(self, pools: Sequence[Pool], counts: Sequence[int]) -> list[int]:
        """Give out the idle cores of the pools, and return how many cores each worker then has.

        In each round, every worker that can grows to the next size. That is the most even split.
        """
        counts = list(counts)
        growing = list(range(len(pools)))
        size = 1
        while growing:
            size += 1
            growing = [r for r in growing if counts[r] >= size or self.matching.take(pools[r])]
            for rank in growing:
                counts[rank] = max(counts[rank], size)
        return counts

    def _fallbacks(self, wanted: CpuSet, need: int, grow_pool: bool) -> Iterator[Pool]:
        """Yield the pools to try for a worker whose own pool is full.

        First comes each node, nearest first. Then, for a worker that no single node has room for,
        come ever more nodes together.
        """
        homes = [node for node in self._nodes if not node.cpus.isdisjoint(wanted)]

        def distance_and_crowding(node: int) -> tuple[int, float]:
            steps = (
                0 if home.id == node else home.distances.get(node, UNKNOWN_DISTANCE)
                for home in homes
            )
            return min(steps, default=0), self.matching.crowding(self._node_pools[node])

        nodes = sorted(self._node_pools, key=distance_and_crowding)
        nearest = [self._node_pools[node] for node in nodes]
        own = self._pools[wanted]
        for pool in nearest:
            yield _joined(own, pool) if grow_pool else pool
        if need > 1:
            for pool in nearest:
                own = _joined(own, pool)
                yield own


def _joined(one: Pool, other: Pool) -> Pool:
    return tuple(dict.fromkeys(one + other))
