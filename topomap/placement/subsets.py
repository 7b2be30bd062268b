"""Chooses the best-linked few of some GPUs, given a weight for each pair."""

from collections.abc import Sequence
from itertools import combinations
from math import ceil, comb

Weights = Sequence[Sequence[int]]
_MOST_SETS_TO_TRY = comb(16, 8)
_MOST_SEEDS = 32


class Subsets:
    """Scores sets of GPUs, which are given by their positions in the matrix of weights."""

    def __init__(self, weights: Weights, nodes: Sequence[int]) -> None:
        """`nodes` has a bit for each NUMA node of each GPU. A GPU's weight to itself is 0."""
        self._weights = weights
        self._nodes = nodes
        self._total_weights = [sum(row) for row in weights]

    def score(self, chosen: Sequence[int]) -> tuple[int, ...]:
        """Return a key that is higher for a better set.

        In order, it prefers a strong weakest pair, a high total, few NUMA nodes, strong links
        among the GPUs that are left, and low numbers.
        """
        pairs = [self._weights[a][b] for a, b in combinations(chosen, 2)]
        nodes = 0
        for gpu in chosen:
            nodes |= self._nodes[gpu]
        # Among sets with the same total, the one whose GPUs have the least weight leaves the most.
        taken = sum(self._total_weights[gpu] for gpu in chosen)
        low_numbers = [-gpu for gpu in chosen]
        return min(pairs, default=0), sum(pairs), -nodes.bit_count(), -taken, *low_numbers

    def best(self, among: Sequence[int], count: int) -> tuple[int, ...]:
        """Return the best `count` of these GPUs, or a good set if there are too many to try."""
        if comb(len(among), count) <= _MOST_SETS_TO_TRY:
            return max(combinations(among, count), key=self.score)
        seeds = among[:: ceil(len(among) / _MOST_SEEDS)]
        return max((self._grow(seed, among, count) for seed in seeds), key=self.score)

    def _grow(self, seed: int, among: Sequence[int], count: int) -> tuple[int, ...]:
        """Return the set that starts from `seed`, and adds the best-linked GPU at each step."""
        chosen = [seed]
        nodes = self._nodes[seed]
        row = self._weights[seed]
        # For each other GPU: its weakest link to those chosen, and the total of its links to them.
        links = {gpu: (row[gpu], row[gpu]) for gpu in among if gpu != seed}

        def merit(gpu: int) -> tuple[tuple[int, int], bool, int]:
            shares_a_node = bool(self._nodes[gpu] & nodes)
            return links[gpu], shares_a_node, -gpu

        while len(chosen) < count:
            added = max(links, key=merit)
            chosen.append(added)
            nodes |= self._nodes[added]
            row = self._weights[added]
            del links[added]
            for gpu, (weakest, total) in links.items():
                links[gpu] = (min(weakest, row[gpu]), total + row[gpu])
        return tuple(sorted(chosen))
