"""`trial`: its statistics on simulated timings, and the command with real processes."""

import random
import signal
import subprocess
import sys
import tracemalloc

import psutil
import pytest

import topomap
from tests.helpers import TOPOMAP, wait_until
from topomap.trials.paired import Comparison, order


def verdicts(rng, speeds, outliers=0.0):
    """Six rounds under 3% noise, on a host whose speed wanders, and drifts by up to 1% a run."""
    values, level, drift = [[] for _ in speeds], 1.0, rng.uniform(-0.01, 0.01)
    for number in range(6):
        for arm in order(len(speeds), number):
            level *= 1 + drift + rng.gauss(0, 0.005)
            stall = rng.uniform(1.3, 2.5) if rng.random() < outliers else 1
            values[arm].append(level * stall * rng.gauss(1, 0.03) / speeds[arm])
    return [Comparison.of(each, values[0], True, len(speeds) - 1).verdict for each in values[1:]]


@pytest.mark.parametrize("outliers", [0, 0.1])
@pytest.mark.parametrize("arms", [2, 3, 5])
def test_equal_arms_seldom_get_a_verdict(arms, outliers):
    rng = random.Random(arms)
    false = sum(set(verdicts(rng, [1] * arms, outliers)) != {"unclear"} for _ in range(2000))
    assert 0 < false <= 0.06 * 2000


@pytest.mark.parametrize(("speed", "verdict"), [(1.1, "faster"), (1 / 1.1, "slower")])
def test_a_tenth_is_found(speed, verdict):
    rng = random.Random(0)
    assert sum(verdicts(rng, [1, speed]) == [verdict] for _ in range(2000)) >= 0.9 * 2000


@pytest.mark.parametrize("arms", range(2, 8))
def test_every_arm_has_the_same_average_place(arms):
    rounds = [order(arms, number) for number in range(6)]
    assert {sum(each.index(arm) for each in rounds) for arm in range(arms)} == {3 * (arms - 1)}


def scripted(unpinned, pinned, tried=1):
    """Prints a rate that depends on the arm, and a little on the run."""
    arm = f"case $TOPOMAP_DISABLE$TOPOMAP_OPTIONS in 1*) r={unpinned};; *smt) r={tried};;"
    arm += f" *) r={pinned};; esac"
    return ["sh", "-c", f"{arm}; echo rate: 1; echo rate: $r.$((TOPOMAP_TRIAL_RUN % 7)). >&2"]


@pytest.mark.parametrize(
    ("rates", "options", "expected", "says"),
    [
        ((50, 60, 60), {}, ["faster", "faster"], "as the command does now: it ran 1.20 times"),
        ((50, 60, 70), {}, ["faster", "faster"], "and add --no-smt"),
        ((50, 60, 70), {"lower_is_better": True}, ["slower", "slower"], "Run this job unpinned"),
        ((5, 5, 5), {}, ["unclear", "unclear"], "rounds might detect"),
        ((500, 500, 400), {}, ["unclear", "slower"], "Avoid --no-smt, which ran slower"),
    ],
)
def test_conclusions(rates, options, expected, says):
    result = topomap.trial(
        scripted(*rates), metric=r"rate: ([\d.]+)", tries=["--no-smt"], **options
    )
    assert [arm.verdict for arm in result.arms] == [None, *expected] and says in result.conclusion
    assert [(len(arm.values), int(arm.median)) for arm in result.arms] == [(6, r) for r in rates]


def test_real_workers(cli, two_cores, tmp_path):
    record = f"echo $TOPOMAP_TRIAL_RUN >> {tmp_path}/runs"
    run = (TOPOMAP, "run", "--workers", 2, "--", "sh", "-c", record)
    result = cli("trial", "--json", "--rounds", 2, "--try=--p-cores", "--", *run)
    unpinned, pinned, tried = result.json["arms"]
    assert unpinned["cpus"] == [str(two_cores.allowed_cpus)] and tried["name"] == "--p-cores"
    assert pinned["cpus"] == [str(worker.cpus) for worker in topomap.plan(two_cores, 2)]
    assert pinned["low"] < pinned["speedup"] < pinned["high"]
    assert "pinned and --p-cores were placed alike" in result.err
    assert result.err.startswith("topomap: 7 runs") and "safe to repeat" in result.err
    assert (tmp_path / "runs").read_text().split() == [str(n) for n in range(1, 8) for _ in "ab"]


@pytest.mark.parametrize(
    ("command", "says"),
    [
        (["true"], "needs `topomap run`"),
        ([TOPOMAP, "run", "--env", "LOCAL_RANK=x", "true"], "left each process alone"),
        ([TOPOMAP, "run", "--follow", "--p-cores", "true"], "select a GPU"),
    ],
)
def test_it_says_when_nothing_was_bound(command, says):
    warnings = {each.code: each.message for each in topomap.trial(command, rounds=2).warnings}
    assert says in warnings["nothing-bound"] and "arms-alike" not in warnings


@pytest.mark.parametrize("slow_run", [1, 2], ids=["the warm-up", "a later run"])
def test_a_job_that_resumes_its_checkpoint(slow_run):
    command = ["sh", "-c", f"[ $TOPOMAP_TRIAL_RUN = {slow_run} ] && echo 30 || echo 10"]
    assert "runs-differ" in [each.code for each in topomap.trial(command, metric=r"\d+").warnings]


@pytest.mark.parametrize(
    ("script", "says"),
    [
        ("seq 99; printf 'boom\\033[2J'; exit 3", "failed with status 3"),
        ("seq 99; printf 'boom\\033[2J'", "printed no match"),
        ("seq 99; printf 'boom\\033[2J t=1,234'", "'1,234' is ambiguous as a number"),
    ],
)
def test_a_failure_stops_it_with_the_end_of_the_output(cli, script, says):
    result = cli("trial", "--metric", "t=([0-9,]+)", "--", "sh", "-c", script, status=2)
    assert says in result.err and "  99\n" in result.err and "  1\n" not in result.err
    assert "boom\\x1b[2J" in result.err and not result.out


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        ("", "no command"),
        ("--rounds 1 true", "from 2"),
        ("--metric ( true", "not a valid regular expression"),
        ("--lower-is-better true", "works only with --metric"),
        ("--try=--omp true", "'--omp' is not one of"),
        ("--try=A-B=1 true", "is not one of"),
        ("no-such-program", "cannot run"),
    ],
)
def test_wrong_arguments(refused, arguments, says):
    assert says in refused("trial", *arguments.split())


def test_progress_bars_colours_and_endless_output():
    code = "import os\nfor _ in range(300): os.write(1, b'x' * 65536)\n"
    code += r"os.write(1, b'\r3 it/s\r\x1b[1m4.5\x1b[0m it/s\xff')"
    tracemalloc.start()
    result = topomap.trial([sys.executable, "-Sc", code], metric=r"\b([\d.]+) it/s", rounds=2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result.arms[1].values == (4.5, 4.5) and peak < 5 << 20


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_an_interrupt_leaves_nothing_running_and_reports_the_finished_rounds(number, tmp_path):
    stray = f"(setsid sh -c 'echo $$ > {tmp_path}/pid; exec sleep 600' &); sleep 600"
    command = ["sh", "-c", f"if [ $TOPOMAP_TRIAL_RUN = 7 ]; then {stray}; fi"]
    with subprocess.Popen([TOPOMAP, "trial", *command], stdout=-1, stderr=-1, text=True) as job:
        pid = wait_until(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text())
        job.send_signal(number)
        out = job.communicate(timeout=60)[0]
    assert job.returncode == 130 and "after 2 round(s)" in out and not psutil.pid_exists(int(pid))


@pytest.mark.parametrize(
    ("text", "value"), [("v 1.1e+03", 1100), ("v 1,050.5", 1050.5), ("w 7, 123", 7), ("w 2.5", 2.5)]
)
def test_a_pattern_that_ends_within_a_number_reads_all_of_it(text, value):
    result = topomap.trial(["echo", text], metric=r"v ([\d.]+)|w (\d+)", rounds=2)
    assert result.arms[0].median == value


def test_an_option_that_changed_nothing_is_not_recommended():
    command = [TOPOMAP, "run", "--near", "all", *scripted(50, 50, 70)]
    result = topomap.trial(command, metric=r"rate: (\d+)", tries="--nics smt", rounds=2)
    assert result.arms[2].verdict == "faster" and "Pin this" not in result.conclusion


@pytest.mark.parametrize(
    ("pinned", "says"),
    [(70, "Set X=70: it ran 1.40 times"), (90, "times as fast as with X=70")],
)
def test_pinning_must_beat_an_unpinned_arm_with_a_variable(pinned, says):
    rate = f"[ $TOPOMAP_DISABLE ] && r=${{X:-50}} || r={pinned}"
    command = ["sh", "-c", f"{rate}; echo $r.$((TOPOMAP_TRIAL_RUN % 3))"]
    result = topomap.trial(command, metric=r"[\d.]+", tries="X=70")
    assert int(result.arms[2].median) == 70 and says in result.conclusion
