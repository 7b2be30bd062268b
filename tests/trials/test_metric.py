"""A trial's metric stands for the whole number that the program printed."""

import random
import re

import pytest

import topomap
from topomap.trials.metric import last_match, read_number

BEFORE, AFTER = r"([\d.]+)\w* tok/s", r"rate ([\d.]+)"


def read(pattern, line):
    return read_number(last_match(re.compile(pattern), line)).value


@pytest.mark.parametrize("pattern", [BEFORE, AFTER, r"rate (\S+)", r"rate.*(\d)"])
@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1,100.0", 1100),
        ("1,234,567", 1234567),
        ("1_100", 1100),
        ("1.5e+03", 1500),
        ("2E-2", 0.02),
        ("1.2k", 1200),
        ("3M", 3e6),
        ("1m23.45s", 83.45),
        ("1h2m3s", 3723),
        (".5", 0.5),
        ("1.e+03", 1000),
        ("1.5D+03", 1500),
    ],
)
def test_a_number_is_read_whole_whichever_part_matches(pattern, text, value):
    assert read(pattern, f"rate {text} tok/s") == pytest.approx(value)


@pytest.mark.parametrize("pattern", [BEFORE, AFTER + "|(-)", r"rate (\S+)"])
@pytest.mark.parametrize(
    "text", ["19,05", "1,100", "1.234,5", "1.2.3", "3s 4s", "-3.5", "0", "9" * 500]
)
def test_a_number_that_is_not_certain_is_refused(pattern, text):
    with pytest.raises(topomap.ParseError, match=r"is (not|ambiguous as) a number"):
        read(pattern, f"rate {text} tok/s")


@pytest.mark.parametrize(
    ("pattern", "line", "value"),
    [
        (r"^\d+,([\d.]+),", "5,120.5,0.3", 120.5),
        (BEFORE, "rank0:12.5 tok/s", 12.5),
        (BEFORE, "steps 10-20 tok/s", 20),
        (BEFORE, "." * 30_000 + "7 tok/s" + "." * 30_000, 7),
        (r"took ([\d.]+)", "took 1:02.5, then took ...", 62.5),
        (r"took ([\d.]+)", "took 2m 5s.", 125),
    ],
    ids=["csv", "a name", "a dash", "dots", "minutes", "spaced units"],
)
def test_what_stands_beside_a_number(pattern, line, value):
    assert read(pattern, line) == value


def test_any_format_of_pythons_is_read_rightly_or_refused():
    rng = random.Random(0)
    for _ in range(2000):
        value, form = 10 ** rng.uniform(1, 8), rng.choice([",.1f", "_.0f", ".3e", ".6g", ",.0f"])
        text = format(value, form)
        try:
            found = read(rng.choice([BEFORE, AFTER]), f"rate {text} tok/s")
        except topomap.ParseError:
            assert re.fullmatch(r"\d+,\d+", text)
        else:
            assert found == pytest.approx(value, rel=0.05), text


@pytest.mark.parametrize(
    ("first", "later"),
    [
        ("950  MB/s", "1.1  GB/s"),
        ("980 msec", "1.1 sec"),
        ("980ms", "1.1s"),
        ("1.1it/s", "1.1s/it"),
    ],
)
def test_a_unit_that_changes_stops_the_trial_and_names_the_lines(first, later):
    script = f"[ $TOPOMAP_TRIAL_RUN = 1 ] && echo 'rate {first}' || echo 'rate {later}'"
    with pytest.raises(topomap.TopomapError, match=f"'rate {later}', against 'rate {first}'"):
        topomap.trial(["sh", "-c", script], metric=AFTER)


@pytest.mark.parametrize(
    ("pattern", "line", "value"),
    [
        pytest.param(r"step \d+, .*?([\d.]+) tok", "step 5, rate 1,100.0 tok", 1100, id="a comma"),
        pytest.param(r"tps: ([\d,.]+), loss", "tps: 1,100.0, loss", 1100, id="commas inside"),
        pytest.param(r"([\d.]+) tok/s", "1.2k tok/s", 1200, id="a prefix that it does not allow"),
        pytest.param(r"([\d.]+)s per", "2min 3s per loop", 123, id="timeit"),
        pytest.param(r"([\d.]+) seconds", "1 minutes 23 seconds", 83, id="words"),
        pytest.param(r"took ([\d.]+)", "took 1 day, 2:03:04", 93784, id="timedelta"),
        pytest.param(r"took ([\d.]+)", "took 1-02:03:04", 93784, id="Slurm"),
        pytest.param(r"([\d.]+)ms", "1s 200ms", 1.2, id="milliseconds"),
        pytest.param(r"([\d.]+)ms/step", "12s 150ms/step", 150, id="Keras"),
        pytest.param(r"([\d.,]+) tok/s", "1," * 30_000 + " 7 tok/s", 7, id="a long list"),
    ],
)
def test_real_programs_forms(pattern, line, value):
    assert read(pattern, line) == pytest.approx(value)


def test_a_comma_that_may_end_the_field_or_mark_thousands_is_refused():
    with pytest.raises(topomap.ParseError, match="end a field"):
        read(r"tps=([\d.]+),", "tps=1,100.0, loss=2")
