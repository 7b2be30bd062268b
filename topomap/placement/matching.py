"""Shares cores among workers whose pools overlap. A pool is the cores that a worker would like.

Cores that the same pools contain form a block, so a pool is a tuple of blocks. Giving a pool a
core may move other pools' cores to other blocks: an augmenting path, as in bipartite matching.
So a core is refused only when no arrangement has room for it.
"""

from collections import Counter
from collections.abc import Sequence

Pool = tuple[int, ...]


class Matching:
    """Counts how many cores each pool has in each block. `hand_out` then says which cores."""

    def __init__(self, blocks: Sequence[Sequence[int]]) -> None:
        """`blocks` has the numbers of the cores in each block."""
        self._blocks = blocks
        self._taken: list[Counter[Pool]] = [Counter() for _ in blocks]  # by block, then by pool
        self._load = [0] * len(blocks)  # by block: how many cores all pools have taken

    def crowding(self, pool: Pool) -> float:
        """Return the mean number of workers on a core of the pool."""
        load = sum(self._load[block] for block in pool)
        return load / sum(len(self._blocks[block]) for block in pool)

    def take(self, pool: Pool, count: int = 1, per_core: int = 1) -> bool:
        """Give `pool` `count` more cores, or none, and return whether it got them.

        A core has room for `per_core` workers.
        """
        if count == 1:
            return self._take_one(pool, per_core)
        taken_before = [taken.copy() for taken in self._taken]
        load_before = self._load.copy()
        if all(self._take_one(pool, per_core) for _ in range(count)):
            return True
        self._taken = taken_before
        self._load = load_before
        return False

    def _take_one(self, pool: Pool, per_core: int) -> bool:
        """Search breadth first for a chain of moves that ends in a block with room, and make it."""
        # For each pool reached: the block that it would leave, and the pool that wants that block.
        reached: dict[Pool, tuple[int, Pool] | None] = {pool: None}
        queue = [pool]
        for mover in queue:
            for block in mover:
                if self._load[block] < len(self._blocks[block]) * per_core:
                    self._load[block] += 1
                    self._taken[block][mover] += 1
                    while step := reached[mover]:
                        vacated, taker = step
                        self._taken[vacated][mover] -= 1
                        self._taken[vacated][taker] += 1
                        mover = taker
                    return True
                for occupant, count in self._taken[block].items():
                    if count and occupant not in reached:
                        reached[occupant] = block, mover
                        queue.append(occupant)
        return False

    def hand_out(self, pools: Sequence[Pool], counts: Sequence[int]) -> list[list[int]]:
        """Return each worker's cores, given its pool and how many cores it has taken.

        Workers of one pool get consecutive runs, in rank order.
        """
        cores: dict[Pool, list[int]] = {pool: [] for pool in pools}
        order = {pool: position for position, pool in enumerate(cores)}
        for block, taken, load in zip(self._blocks, self._taken, self._load, strict=True):
            # These are the block's first cores or, if it is overfull, all of them, repeated evenly.
            spread = (block[n * len(block) // max(load, len(block))] for n in range(load))
            occupants = [pool for pool in taken if pool in order]
            for pool in sorted(occupants, key=lambda pool: order[pool]):
                cores[pool].extend(next(spread) for _ in range(taken[pool]))
        runs = {pool: iter(sorted(own)) for pool, own in cores.items()}
        return [
            [next(runs[pool]) for _ in range(count)]
            for pool, count in zip(pools, counts, strict=True)
        ]
