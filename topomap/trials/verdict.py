"""What a trial's results mean: its conclusion, and the reasons to doubt that."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from topomap.model.cpuset import CpuSet
from topomap.model.errors import Notice, listing
from topomap.trials.paired import Comparison

_SMALLEST_GAIN = 0.02  # that it is worth running more rounds to find


class Arm(NamedTuple):
    """One way to run the command. The fields from `speedup` on compare it with `unpinned`."""

    name: str
    values: tuple[float, ...]  # by round: seconds, or the metric
    median: float | None
    cpus: tuple[CpuSet, ...]  # the masks of its workers, as far as they reached the log
    threads: tuple[int, ...]  # their thread counts
    speedup: float | None = None  # above 1 is better, whatever the metric
    low: float | None = None  # the ends of its 95% interval
    high: float | None = None
    verdict: str | None = None  # faster | slower | unclear


class Logged(NamedTuple):
    """What the log says of a process, as far as it bears on speed."""

    host: str
    cpus: CpuSet
    threads: int
    memory: tuple[object, ...]  # the policy and its nodes, if there is one
    nics: tuple[str, ...]
    applied: bool
    is_job: bool

    @classmethod
    def of(cls, entry: Mapping[str, Any]) -> "Logged":
        """Return what one line of the log says."""
        count = (entry["omp_num_threads"] or "").strip()
        return cls(
            host=entry["host"],
            cpus=CpuSet(entry["cpus"]),
            threads=int(count) if count.isdecimal() else entry["threads"],
            memory=(entry["memory"], *entry["memory_nodes"]) if entry["memory"] else (),
            nics=tuple(entry["nics"]),
            applied=entry["applied"],
            is_job=entry["job"],
        )


class Results(NamedTuple):
    """What the runs of one arm have given so far."""

    name: str
    is_pinned: bool
    values: list[float]
    logged: set[Logged]


Compare = Callable[[Results, Results], Comparison]  # an arm, against a baseline


def conclusion(results: Sequence[Results], compare: Compare) -> str:
    """Say what to do with the job. `results` start with the arms `unpinned` and `pinned`."""
    unpinned, pinned, *_ = results
    if len(unpinned.values) < 2:
        return "Too few rounds were finished to tell anything."
    gains = {arm.name: compare(arm, unpinned) for arm in results[1:]}
    faster = [arm for arm in results[1:] if gains[arm.name].verdict == "faster"]
    faster.sort(key=lambda arm: gains[arm.name].speedup, reverse=True)

    def earns_its_options(arm: Results) -> bool:
        """Options must change the placement and, if plain pinning helps, help beyond that."""
        beats_plain = pinned not in faster or compare(arm, pinned).verdict == "faster"
        return arm is pinned or (beats_plain and not _are_alike(arm, pinned))

    best = next((arm for arm in faster if arm.is_pinned and earns_its_options(arm)), None)
    rival = next((arm for arm in faster if not arm.is_pinned), None)
    if rival and not (best and compare(best, rival).verdict == "faster"):
        gain = _times_as_fast(gains[rival.name], "without that")
        return f"Set {rival.name}: it ran {gain}, and pinning was not shown to do better."
    if not best:
        pinned_gains = {arm.name: gains[arm.name] for arm in results if arm.is_pinned}
        return _no_gain(pinned_gains)
    if (gains[best.name].interval or (0, 0))[1] < 1.01:
        return "Pinning made this job less than 1% faster."
    gain = _times_as_fast(gains[best.name], "unpinned")
    if _are_alike(best, unpinned):
        return f"{best.name} ran {gain}, but the log shows no difference in their placement."
    if rival:
        gain += f", and {_times_as_fast(compare(best, rival), f'with {rival.name}')}"
    how = "as the command does now" if best is pinned else f"and add {best.name}"
    return f"Pin this job, {how}: it ran {gain}."


def _times_as_fast(gain: Comparison, baseline: str) -> str:
    low, high = gain.interval or (0, 0)
    return f"{gain.speedup:.2f} times as fast as {baseline} ({low:.2f} to {high:.2f})"


def _no_gain(gains: Mapping[str, Comparison]) -> str:
    """Return the conclusion for where no pinned arm is to be recommended."""
    if not (unclear := [gain for gain in gains.values() if gain.verdict != "slower"]):
        return "Run this job unpinned: every pinned arm was slower."
    ends = [end for gain in unclear for end in gain.interval or ()]
    bound = math.ceil(100 * max(abs(end - 1) for end in ends)) or 1
    likeliest = max(unclear, key=lambda gain: gain.speedup)
    gain_seen = max(abs(likeliest.speedup - 1), _SMALLEST_GAIN)
    rounds = likeliest.rounds_to_tell(gain_seen)
    slower = [name for name, gain in gains.items() if gain.verdict == "slower"]
    start = f"Avoid {', '.join(slower)}, which ran slower. Otherwise no" if slower else "No"
    if bound <= 100 * _SMALLEST_GAIN:
        return f"{start} difference larger than {bound}% showed; more rounds would tell little."
    if bound > 100:
        return "The runs were too noisy to tell anything; try more rounds, or longer runs."
    needed = f"about {rounds} rounds might" if rounds else "even 1,000 rounds might not"
    return (
        f"{start} difference larger than {bound}% showed; {needed} detect a difference of "
        f"{gain_seen:.0%}."
    )


def trial_warnings(results: Sequence[Results], warm_up: float | None) -> Iterator[Notice]:
    """Yield the reasons to doubt a trial. `warm_up` is the first run's value."""
    if not results[0].values:
        return
    if cause := _why_unbound([arm for arm in results if arm.is_pinned]):
        yield Notice("nothing-bound", f"the log shows that nothing was bound: {cause}")
    else:
        # The log does not show what most variables do, so the arms that set one are left out.
        placed = [arm for arm in results if arm.is_pinned or arm is results[0]]
        groups = (tuple(b.name for b in placed if _are_alike(a, b)) for a in placed)
        for names in dict.fromkeys(names for names in groups if len(names) > 1):
            yield Notice(
                "arms-alike",
                f"{listing(names)} were placed alike, so any difference between them is chance; "
                "`topomap run --dry-run` says if an option is ignored",
            )
    for arm in results:
        # A job that resumes its checkpoint does all its work in the warm-up.
        values = list(arm.values)
        if warm_up and arm.name == "pinned":
            values.append(warm_up)
        if max(values) >= 3 * min(values):
            is_only_warm_up = max(arm.values) < 3 * min(arm.values)
            which = ", with the warm-up," if is_only_warm_up else ""
            yield Notice(
                "runs-differ",
                f"the runs of {arm.name}{which} differ threefold, from {min(values):.4g} to "
                f"{max(values):.4g}; the machine may be busy, or the job may be resuming a "
                "checkpoint, in which case put TOPOMAP_TRIAL_RUN in the checkpoint's path",
            )


def _why_unbound(pinned: Sequence[Results]) -> str | None:
    """Say why the log shows no bound worker in any pinned arm, if it shows none."""
    logged = [process for arm in pinned for process in arm.logged]
    if not logged:
        return "the command needs `topomap run` or pin(), unless all its workers are on other hosts"
    if not any(process.applied for process in logged):
        return "topomap left each process alone; `topomap run --dry-run` says why"
    if all(process.is_job for process in logged if process.applied):
        return "--follow pinned no worker, since none was seen to select a GPU"
    return None


def _are_alike(one: Results, other: Results) -> bool:
    """Whether the log shows the same placements in two arms."""

    def placements(arm: Results) -> set[Logged]:
        return {process._replace(applied=True, is_job=False) for process in arm.logged}

    return bool(one.logged) and placements(one) == placements(other)
