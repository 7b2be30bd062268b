"""`trial`: runs a command with and without pinning, in turn, and says whether pinning helped."""

import json
import os
import re
import shlex
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from topomap.binding.log import LOG
from topomap.environ.site_defaults import VARIABLE, read_defaults
from topomap.launch.execute import find_program
from topomap.model.arguments import plain
from topomap.model.errors import Notice, ParseError, TopomapError, printable, quoted
from topomap.trials.metric import Reading, read_number
from topomap.trials.paired import Comparison, order
from topomap.trials.timing import Run, run_once
from topomap.trials.verdict import Arm, Logged, Results, conclusion, trial_warnings

_MOST_ROUNDS = 1000
_ASSIGNMENT = r"([A-Za-z_][A-Za-z0-9_]*)=([^\0]*)"


class Trial(NamedTuple):
    arms: tuple[Arm, ...]  # unpinned, pinned, and then those that were tried
    conclusion: str
    warnings: tuple[Notice, ...]
    interrupted: bool  # Ctrl-C ended it, so it has fewer rounds


class RunFailed(TopomapError):
    """The message is `cause`, and then the end of the command's output."""

    def __init__(self, cause: str, tail: Sequence[str]) -> None:
        cause += "; its output ends:" if tail else "; it printed nothing"
        super().__init__("\n".join([cause, *(f"  {printable(line)}" for line in tail)]))


def trial(
    command: str | Sequence[str | os.PathLike[str]],
    *,
    rounds: int = 6,
    metric: str | re.Pattern[str] | None = None,
    lower_is_better: bool = False,
    tries: str | Sequence[str] = (),
    progress: Callable[[str], object] | None = None,
) -> Trial:
    """Time a command that has `topomap run` or `pin()` within it, unpinned and pinned.

    The command runs many times, so it must be safe to repeat. One that fails raises TopomapError.
    Ctrl-C ends it, and the result then has the rounds that were finished.

    metric           a pattern whose last match in the output counts, in place of the wall time
    lower_is_better  the metric is a time, or the like
    tries            further arms: pinned with options such as "--no-smt", or unpinned with
                     variables such as "OMP_NUM_THREADS=4"
    progress         is called with a line of text before the first run, and after each
    """
    words, rounds = _words(command), plain(rounds)
    _check(words, rounds, metric, lower_is_better)
    arms = _arms([tries] if isinstance(tries, str) else tries)
    names = list(arms)
    results = [Results(name, arm.is_pinned, [], set()) for name, arm in arms.items()]
    runner = _Runner(words, _pattern(metric), 1 + rounds * len(names), progress or (lambda _: None))
    runner.say(
        f"{runner.total} runs: a warm-up, then {rounds} rounds of {len(names)} arms. "
        "The command must be safe to repeat."
    )
    warm_up, interrupted = None, False
    try:
        warm_up = runner.run(arms["pinned"], "warm-up")[0]
        for number in range(rounds):
            runs = {n: runner.run(arms[names[n]], names[n]) for n in order(len(names), number)}
            for arm, (value, logged) in runs.items():
                results[arm].values.append(value)
                results[arm].logged.update(logged)
    except KeyboardInterrupt:
        interrupted = True
    lower = lower_is_better or metric is None

    def compare(arm: Results, base: Results) -> Comparison:
        return Comparison.of(arm.values, base.values, lower, len(names) - 1)

    rows = (_arm(each, compare(each, results[0]) if n else None) for n, each in enumerate(results))
    warnings = tuple(trial_warnings(results, warm_up))
    return Trial(tuple(rows), conclusion(results, compare), warnings, interrupted)


def _words(command: str | Sequence[str | os.PathLike[str]]) -> list[str]:
    try:
        return shlex.split(command) if isinstance(command, str) else [os.fspath(w) for w in command]
    except ValueError as error:
        raise ParseError(f"the command {quoted(str(command))} cannot be read: {error}") from None


def _check(words: Sequence[str], rounds: int, metric: object, lower_is_better: bool) -> None:
    if sys.platform != "linux":
        raise TopomapError("a trial needs Linux")
    if not words:
        raise ParseError("no command to try: write topomap trial [OPTIONS] -- COMMAND")
    if not isinstance(rounds, int) or not 2 <= rounds <= _MOST_ROUNDS:
        raise ParseError(f"a trial takes from 2 to {_MOST_ROUNDS} rounds, not {rounds!r}")
    if lower_is_better and metric is None:
        raise ParseError("--lower-is-better goes with --metric")


def _pattern(metric: str | re.Pattern[str] | None) -> re.Pattern[str] | None:
    try:
        return None if metric is None else re.compile(metric)
    except re.error as error:
        raise ParseError(f"the metric {quoted(str(metric))} is no pattern: {error}") from None


class _Setting(NamedTuple):
    """How an arm runs the command."""

    is_pinned: bool
    options: str = ""  # added to TOPOMAP_OPTIONS
    variables: Mapping[str, str] = {}


def _arms(tries: Sequence[str]) -> dict[str, _Setting]:
    """Return every arm by its name. A fault is an error now, and not a warning in every run."""
    arms = {"unpinned": _Setting(is_pinned=False), "pinned": _Setting(is_pinned=True)}
    for text in map(str.strip, tries):
        arms[text] = _with_variables(text) if re.match(_ASSIGNMENT, text) else _with_options(text)
    return arms


def _with_options(text: str) -> _Setting:
    defaults, faults = read_defaults(text)
    if faults or not defaults:
        cause = faults[0] if faults else "it has no option"
        raise ParseError(f"--try {quoted(text)} cannot go into {VARIABLE}: {cause}")
    return _Setting(is_pinned=True, options=text)


def _with_variables(text: str) -> _Setting:
    variables = {}
    for word in _words(text):
        if not (assignment := re.fullmatch(_ASSIGNMENT, word)):
            raise ParseError(
                f"--try {quoted(text)} sets variables, for an unpinned arm, so it cannot also "
                f"have {quoted(word)}"
            )
        variables[assignment[1]] = assignment[2]
    return _Setting(is_pinned=False, variables=variables)


def _arm(results: Results, comparison: Comparison | None) -> Arm:
    name, _, values, logged = results
    # A followed job's own line says nothing of its workers.
    workers = [each for each in logged if not each.is_job] or logged
    cpus = tuple(sorted({each.cpus for each in workers}, key=lambda cpus: cpus.first))
    threads = tuple(sorted({each.threads for each in workers}))
    arm = Arm(name, tuple(values), statistics.median(values) if values else None, cpus, threads)
    if not comparison or not values:
        return arm
    low, high = comparison.interval or (None, None)
    return arm._replace(speedup=comparison.speedup, low=low, high=high, verdict=comparison.verdict)


class _Runner:
    def __init__(
        self,
        command: Sequence[str],
        metric: re.Pattern[str] | None,
        total: int,
        say: Callable[[str], object],
    ) -> None:
        self._path, self._command, self._metric = find_program(command[0]), command, metric
        self.total, self.say, self._took = total, say, list[float]()
        self._first: Reading | None = None

    def run(self, arm: _Setting, label: str) -> tuple[float, set[Logged]]:
        number, start = len(self._took) + 1, time.monotonic()
        with tempfile.TemporaryDirectory(prefix="topomap-trial-") as folder:
            env = {
                "TOPOMAP_DISABLE": None if arm.is_pinned else "1",
                VARIABLE: f"{os.environ.get(VARIABLE, '')} {arm.options}".strip() or None,
                **arm.variables,
                LOG: os.path.join(folder, "log"),
                "TOPOMAP_TRIAL_RUN": str(number),
            }
            run = run_once(self._path, self._command, env, self._metric)
            logged = _read_log(os.path.join(folder, "log"))
        which = f"run {number} of {self.total} ({label})"
        value = self._value(run, which)
        self._took.append(time.monotonic() - start)
        left = statistics.fmean(self._took[1:] or self._took) * (self.total - number)
        wait = f"{left:.0f} s" if left < 100 else f"{left / 60:.0f} min"
        shown = f"{value:g}" if self._metric else f"{value:.3f} s"
        self.say(f"{which}: {shown}" + f"; about {wait} left" * (number < self.total))
        return value, logged

    def _value(self, run: Run, which: str) -> float:
        if run.status:
            raise RunFailed(f"{which} failed with status {run.status}", run.tail)
        if not self._metric:
            return run.seconds
        if run.metric is None:
            raise RunFailed(f"{which} printed no match of {quoted(self._metric.pattern)}", run.tail)
        try:
            reading = read_number(run.metric)
        except ParseError as error:
            raise RunFailed(
                f"in {which}, {error}. The line is {run.metric.excerpt}", run.tail
            ) from None
        first = self._first = self._first or reading
        if reading.unit != first.unit:
            raise RunFailed(
                f"in {which}, the metric has another unit than in the warm-up: {reading.excerpt}, "
                f"against {first.excerpt}",
                run.tail,
            )
        return reading.value


def _read_log(path: str) -> set[Logged]:
    """What each process had in the end."""
    latest: dict[object, Logged] = {}
    if not os.path.exists(path):
        return set()
    with open(path, errors="replace") as file:
        for line in file:
            try:
                entry = json.loads(line)
                latest[entry["host"], entry["pid"]] = Logged.of(entry)
            except (ValueError, LookupError, TypeError):  # Over NFS, hosts' lines can mix.
                continue
    return set(latest.values())
