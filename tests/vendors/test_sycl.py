"""ONEAPI_DEVICE_SELECTOR, and containers, on four built cards of two tiles."""

from types import SimpleNamespace

import pytest

import topomap
from tests.decision.jobs import RUN, Program
from tests.helpers import codes, numbered
from topomap.exports import export
from topomap.testing import build, stand_in

CARDS = build(gpus=4, vendor="intel", partitions=2, opencl=False)
ALL = [f"{card}.{tile}" for card in range(4) for tile in range(2)]
SELECTOR = "ONEAPI_DEVICE_SELECTOR"

VALUES = {
    "level_zero:7": (["3.1"], []),
    "LEVEL_ZERO:5,2": (["1.0", "2.1"], []),
    "opencl:gpu;level_zero:gpu": (ALL, []),
    "*:*;!level_zero:0,1": (ALL[2:], []),
    "opencl:gpu": (ALL, []),
    "opencl:cpu": ([], ["visibility"]),
    "!level_zero:0;*:*": (ALL, ["numbering-uncertain"]),
    "": (ALL, []),
    "level_zero:9": ([], ["visibility"]),
    "level_zero:0.1": (ALL, ["numbering-uncertain"]),
    "opencl:1": (ALL, ["numbering-uncertain"]),
    "7": (ALL, ["numbering-uncertain"]),
}


@pytest.mark.parametrize("value", VALUES)
def test_the_selector(value):
    machine = CARDS.load(env={SELECTOR: value})
    assert (numbered(machine), codes(machine)) == VALUES[value]


def test_it_counts_within_the_mask_and_pytorch_goes_by_it():
    machine = CARDS.load(env={SELECTOR: "level_zero:1", "ZE_AFFINITY_MASK": "2,7"})
    with stand_in(machine), topomap.pinned(SimpleNamespace(type="xpu", index=0)) as placement:
        assert placement.devices == ("gpu:3.1",)


def test_isolation_leaves_the_tile_visible():
    worker = (
        Program(CARDS.load(env={SELECTOR: "level_zero:6,7"})).rank(1, 2).bind(isolate=True, **RUN)
    )
    assert numbered(CARDS.load(env=worker.env)) == ["3.1"]
    hidden = Program(CARDS.load(env={SELECTOR: "level_zero:7"})).bind(isolate=True, near="gpu:0.0")
    assert "not-isolated" in [each.code for each in hidden.warnings]


@pytest.mark.parametrize(
    ("options", "masks"),
    [
        ({}, ["0", "1"] * 4),
        ({"gpus_per_worker": 2}, [""] * 4),
        ({"gpus_per_worker": 3}, ["0,1,2", "1,2,3"]),
    ],
)
def test_a_containers_line_selects_its_tiles(options, masks):
    text, warnings = export("docker", topomap.plan(CARDS.load(), **options), None)
    found = [line.partition("ZE_AFFINITY_MASK=")[2].partition(" ")[0] for line in text.splitlines()]
    assert (found, list(warnings)) == (masks, [])
