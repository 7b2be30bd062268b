"""Shares cores among workers whose pools overlap. A pool is the cores that a worker would like.

Cores that the same pools contain form a block, so a pool is a tuple of blocks. Giving a pool a
core may move other pools' cores to other blocks: an augmenting path, as in bipartite matching.
So a core is refused only when no arrangement has room for it.
"""

from collections import Counter
from collections.abc import Sequence

Pool = tuple[int, ...]


class Matching:
    def __init__(self, blocks: Sequence[Sequence[int]]) -> None:
        self._blocks = blocks
        self._held: list[Counter[Pool]] = [Counter() for _ in blocks]
        self._load = [0] * len(blocks)

    def crowding(self, pool: Pool) -> float:
        return sum(self._load[b] for b in pool) / sum(len(self._blocks[b]) for b in pool)

    def take(self, pool: Pool, count: int = 1, per_core: int = 1) -> bool:
        """Give `pool` `count` more cores, or none. A core holds up to `per_core` workers."""
        if count == 1:
            return self._take_one(pool, per_core)
        before = [held.copy() for held in self._held], self._load.copy()
        if all(self._take_one(pool, per_core) for _ in range(count)):
            return True
        self._held, self._load = before
        return False

    def _take_one(self, pool: Pool, per_core: int) -> bool:
        # For each pool reached: the block that it would leave, and the pool that wants that.
        reached: dict[Pool, tuple[int, Pool] | None] = {pool: None}
        queue = [pool]
        for mover in queue:
            for block in mover:
                if self._load[block] < len(self._blocks[block]) * per_core:
                    self._load[block] += 1
                    self._held[block][mover] += 1
                    while step := reached[mover]:
                        vacated, taker = step
                        self._held[vacated][mover] -= 1
                        self._held[vacated][taker] += 1
                        mover = taker
                    return True
                for holder, count in self._held[block].items():
                    if count and holder not in reached:
                        reached[holder] = block, mover
                        queue.append(holder)
        return False

    def hand_out(self, pools: Sequence[Pool], counts: Sequence[int]) -> list[list[int]]:
        """Each worker's cores. Workers of one pool get consecutive runs, in rank order."""
        cores: dict[Pool, list[int]] = {pool: [] for pool in pools}
        order = {pool: position for position, pool in enumerate(cores)}
        for block, held, load in zip(self._blocks, self._held, self._load, strict=True):
            spread = (block[n * len(block) // max(load, len(block))] for n in range(load))
            for pool in sorted(filter(order.__contains__, held), key=order.__getitem__):
                cores[pool].extend(next(spread) for _ in range(held[pool]))
        runs = {pool: iter(sorted(own)) for pool, own in cores.items()}
        return [[next(runs[p]) for _ in range(n)] for p, n in zip(pools, counts, strict=True)]
