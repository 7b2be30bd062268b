"""Divides cores among workers, given the CPUs that each would like."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from topomap.model.cpuset import CpuSet
from topomap.model.errors import PlanError
from topomap.model.machine import Machine
from topomap.placement.seating import Pool, Seating


class Wish(NamedTuple):
    cpus: CpuSet
    known: bool  # whether that is real locality, or only a way to spread out


def ordered_cores(machine: Machine, usable: CpuSet) -> list[CpuSet]:
    """The usable threads of each core, ordered by node, L3 and core."""
    node_of = positions(node.cpus for node in machine.numa_nodes)
    l3_of = positions(machine.reader.hardware.l3)

    def place(core: CpuSet) -> tuple[int, int]:
        first = core.first
        return node_of.get(first, -1), l3_of.get(first, -1)

    if machine.cpus <= usable:
        return sorted(machine.cores, key=place)
    return sorted((threads for core in machine.cores if (threads := core & usable)), key=place)


def positions(groups: Iterable[CpuSet]) -> dict[int, int]:
    """For each CPU, which of the groups has it."""
    return {cpu: position for position, group in enumerate(groups) for cpu in group}


def divide(
    machine: Machine, cores: list[CpuSet], wishes: Sequence[Wish], each: int | None
) -> list[CpuSet]:
    """Each worker's CPUs: `each` cores, or else an even share of its pool."""
    if each and each * len(wishes) > len(cores):
        raise PlanError(
            f"{len(wishes)} worker(s) with {each} cores each need {each * len(wishes)} cores, "
            f"but only {len(cores)} may be used"
        )
    seats = cores if len(wishes) <= len(cores) else [CpuSet([n]) for core in cores for n in core]
    hall = _Hall(machine, seats, wishes)
    pools = hall.seat_everyone(each or 1)
    counts = [each or 1] * len(wishes)
    # One more seat in turn for whoever can still get one: the most even split that exists.
    hungry = [] if each or len(wishes) >= len(seats) else list(range(len(wishes)))
    while hungry := [rank for rank in hungry if hall.seating.take(pools[rank])]:
        for rank in hungry:
            counts[rank] += 1
    return [CpuSet().union(*(seats[n] for n in own)) for own in hall.seating.deal(pools, counts)]


class _Hall:
    def __init__(self, machine: Machine, seats: list[CpuSet], wishes: Sequence[Wish]) -> None:
        self._nodes, self._wishes, self._size = machine.numa_nodes, wishes, len(seats)
        node_of = {cpu: node.id for node in self._nodes for cpu in node.cpus}
        wanted = list(dict.fromkeys(wish.cpus for wish in wishes))
        blocks: dict[tuple[int, tuple[bool, ...]], list[int]] = {}
        for number, seat in enumerate(seats):
            unwanted = tuple(map(seat.isdisjoint, wanted))
            blocks.setdefault((node_of.get(seat.first, -1), unwanted), []).append(number)
        self.seating = Seating(list(blocks.values()))
        self._pools = {
            cpus: tuple(b for b, (_, unwanted) in enumerate(blocks) if not unwanted[index])
            for index, cpus in enumerate(wanted)
        }
        self._node_pools: dict[int, Pool] = {}
        for block, (node, _) in enumerate(blocks):
            self._node_pools[node] = (*self._node_pools.get(node, ()), block)

    def seat_everyone(self, need: int) -> list[Pool]:
        """Give every worker its first seats. Returns the pool that each ends up with."""
        pools = [self._pools[wish.cpus] for wish in self._wishes]
        # With more workers than threads, each thread takes `level`, and `extra` take one more.
        level, extra = divmod(len(pools), self._size) if len(pools) > self._size else (1, 0)

        def squeeze_in(pool: Pool) -> bool:
            nonlocal extra
            seated = extra > 0 and self.seating.take(pool, need, level + 1)
            extra -= seated
            return seated

        waiting = sorted(range(len(pools)), key=lambda rank: not self._wishes[rank].known)
        waiting = [rank for rank in waiting if not self.seating.take(pools[rank], need, level)]
        for rank in [rank for rank in waiting if not squeeze_in(pools[rank])]:
            pools[rank] = next(
                pool
                for pool in self._fallbacks(self._wishes[rank].cpus, need)
                if self.seating.take(pool, need, level) or squeeze_in(pool)
            )
        return pools

    def _fallbacks(self, wanted: CpuSet, need: int) -> Iterator[Pool]:
        """Each node, nearest first; then, for a worker that no node can hold, several."""
        homes = [node for node in self._nodes if not node.cpus.isdisjoint(wanted)]

        def distance(node: int) -> tuple[int, float]:
            steps = (0 if home.id == node else home.distances.get(node, 256) for home in homes)
            return min(steps, default=0), self.seating.crowding(self._node_pools[node])

        nearest = [self._node_pools[node] for node in sorted(self._node_pools, key=distance)]
        yield from nearest
        growing = self._pools[wanted]
        for pool in nearest if need > 1 else ():
            growing = tuple(dict.fromkeys(growing + pool))
            yield growing
