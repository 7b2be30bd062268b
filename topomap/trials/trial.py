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
from topomap.trials.paired import MOST_ROUNDS, Comparison, order
from topomap.trials.timing import Run, run_once
from topomap.trials.verdict import Arm, Logged, Results, conclusion, trial_warnings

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

    Returns each arm's results, and a conclusion:

        result = topomap.trial("topomap run --per-gpu -- python train.py")
        print(result.arms[1].speedup, result.conclusion)

    The command runs many times, so it must be safe to repeat. One that fails raises TopomapError.
    Ctrl-C ends it, and the result then has the rounds that were finished.

    metric           a pattern whose last match in the output counts, in place of the wall time
    lower_is_better  the metric is a time, or the like
    tries            further arms: pinned with options such as "--no-smt", or unpinned with
                     variables such as "OMP_NUM_THREADS=4"
    progress         is called with a line of text before the first run, and after each
    """
    words = _words(command)
    rounds = plain(rounds)
    _check(words, rounds, metric, lower_is_better)
    settings = _settings([tries] if isinstance(tries, str) else tries)
    results = [
        Results(name=name, is_pinned=setting.is_pinned, values=[], logged=set())
        for name, setting in settings.items()
    ]
    total = 1 + rounds * len(results)
    runner = _Runner(words, _pattern(metric), total, progress or (lambda line: None))
    runner.say(
        f"{total} runs: a warm-up, then {rounds} rounds of {len(results)} arms. "
        "The command must be safe to repeat."
    )
    warm_up = None
    interrupted = False
    try:
        warm_up, _ = runner.run(settings["pinned"], "warm-up")
        for number in range(rounds):
            arms = [results[index] for index in order(len(results), number)]
            runs = [runner.run(settings[arm.name], arm.name) for arm in arms]
            for arm, (value, logged) in zip(arms, runs, strict=True):  # Only whole rounds count.
                arm.values.append(value)
                arm.logged.update(logged)
    except KeyboardInterrupt:
        interrupted = True

    def compare(arm: Results, base: Results) -> Comparison:
        is_time = lower_is_better or metric is None
        return Comparison.of(arm.values, base.values, is_time, among=len(results) - 1)

    unpinned, *others = results
    return Trial(
        arms=(_summary(unpinned, None), *(_summary(arm, compare(arm, unpinned)) for arm in others)),
        conclusion=conclusion(results, compare),
        warnings=tuple(trial_warnings(results, warm_up)),
        interrupted=interrupted,
    )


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
    if not isinstance(rounds, int) or not 2 <= rounds <= MOST_ROUNDS:
        raise ParseError(f"a trial takes from 2 to {MOST_ROUNDS} rounds, not {rounds!r}")
    if lower_is_better and metric is None:
        raise ParseError("--lower-is-better works only with --metric")


def _pattern(metric: str | re.Pattern[str] | None) -> re.Pattern[str] | None:
    try:
        return None if metric is None else re.compile(metric)
    except re.error as error:
        raise ParseError(
            f"the metric {quoted(str(metric))} is not a valid regular expression: {error}"
        ) from None


class _Setting(NamedTuple):
    """How an arm runs the command."""

    is_pinned: bool
    options: str = ""  # added to TOPOMAP_OPTIONS
    variables: Mapping[str, str] = {}


def _settings(tries: Sequence[str]) -> dict[str, _Setting]:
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


def _summary(results: Results, comparison: Comparison | None) -> Arm:
    """Return what is reported of one arm. The unpinned arm has no comparison."""
    # A followed job's own line in the log says nothing of its workers.
    workers = [process for process in results.logged if not process.is_job] or results.logged
    arm = Arm(
        name=results.name,
        values=tuple(results.values),
        median=statistics.median(results.values) if results.values else None,
        cpus=tuple(sorted({worker.cpus for worker in workers}, key=lambda cpus: cpus.first)),
        threads=tuple(sorted({worker.threads for worker in workers})),
    )
    if not comparison or not results.values:
        return arm
    low, high = comparison.interval or (None, None)
    return arm._replace(speedup=comparison.speedup, low=low, high=high, verdict=comparison.verdict)


class _Runner:
    """Runs the command, one arm at a time, and reports the progress."""

    def __init__(
        self,
        command: Sequence[str],
        metric: re.Pattern[str] | None,
        total: int,
        say: Callable[[str], object],
    ) -> None:
        self.total = total
        self.say = say
        self._path = find_program(command[0])
        self._command = command
        self._metric = metric
        self._took: list[float] = []  # the seconds of each run so far
        self._first: Reading | None = None  # the warm-up's metric, whose unit all must have

    def run(self, arm: _Setting, label: str) -> tuple[float, set[Logged]]:
        """Run the command once. Returns its time or metric, and what its processes were given."""
        number = len(self._took) + 1
        start = time.monotonic()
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
        if number < self.total:
            shown += f"; about {wait} left"
        self.say(f"{which}: {shown}")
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
    """Return the last placement that the log has for each process."""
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
