"""Compares timings that drift, by running every arm once in each round."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

_ERROR_RATE = 0.05
MOST_ROUNDS = 1000


def order(arms: int, number: int) -> list[int]:
    """Return the arms of a round. Every second round is the last reversed, so drift cancels.

    >>> [order(3, number) for number in range(4)]
    [[0, 1, 2], [2, 1, 0], [1, 2, 0], [0, 2, 1]]
    """
    rotated = [(arm + number // 2) % arms for arm in range(arms)]
    return rotated[::-1] if number % 2 else rotated


class Comparison(NamedTuple):
    """One arm against another, by the logarithm of each round's speed-up."""

    gains: tuple[float, ...]
    among: int  # how many comparisons share the 5% chance of a false verdict

    @classmethod
    def of(
        cls, values: Sequence[float], base: Sequence[float], lower_is_better: bool, among: int
    ) -> "Comparison":
        sign = -1 if lower_is_better else 1
        pairs = zip(values, base, strict=True)
        return cls(tuple(sign * (math.log(a) - math.log(b)) for a, b in pairs), among)

    @property
    def speedup(self) -> float:
        return _ratio(statistics.fmean(self.gains))

    @property
    def interval(self) -> tuple[float, float] | None:
        """Student's interval, with Bonferroni's allowance for other arms. One round gives none."""
        if len(self.gains) < 2:
            return None
        mean, margin = statistics.fmean(self.gains), self._margin(len(self.gains))
        return _ratio(mean - margin), _ratio(mean + margin)

    @property
    def verdict(self) -> str:
        low, high = self.interval or (1, 1)
        if low > 1:
            return "faster"
        return "slower" if high < 1 else "unclear"

    def rounds_to_tell(self, gain: float) -> int | None:
        """Return how many rounds would find this gain four times in five, or None if too many."""
        rounds = len(self.gains) + 1
        while rounds <= MOST_ROUNDS:
            if self._margin(rounds, power=0.84) < math.log1p(gain):
                return rounds
            rounds += max(rounds // 8, 1)
        return None

    def _margin(self, rounds: int, power: float = 0) -> float:
        """Return half the interval's width. `power` is the normal quantile of a chance."""
        factor = student(1 - _ERROR_RATE / self.among, rounds - 1) + power
        return factor * statistics.stdev(self.gains) / math.sqrt(rounds)


def _ratio(logarithm: float) -> float:
    return math.exp(min(logarithm, 700))  # More would overflow.


def student(share: float, freedom: int) -> float:
    """Return the t for which Student's distribution has this share between -t and t.

    >>> [round(student(0.95, freedom), 3) for freedom in (1, 2, 5, 30)], round(student(0.99, 5), 3)
    ([12.706, 4.303, 2.571, 2.042], 4.032)
    """

    def within(angle: float) -> float:
        """Return the share for t = sqrt(freedom) tan(angle), by a finite series."""
        odd = freedom % 2
        total = 0.0
        term = math.cos(angle) ** odd
        for power in range(odd, freedom - 1, 2):
            total += term
            term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
        return (angle + math.sin(angle) * total) * 2 / math.pi if odd else math.sin(angle) * total

    low, high = 0.0, math.pi / 2
    for _ in range(50):
        middle = (low + high) / 2
        low, high = (middle, high) if within(middle) < share else (low, middle)
    return math.sqrt(freedom) * math.tan(low)
