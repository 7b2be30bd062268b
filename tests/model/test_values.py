import pickle
import random

import pytest

import topomap
from tests.helpers import hwloc
from topomap import CpuSet, ParseError, PciAddress
from topomap.model.device import Labels
from topomap.model.parts import Nearby


def random_sets(count=200):
    rng = random.Random(1)
    for _ in range(count):
        width = rng.choice([8, 64, 300, 5000])
        yield {rng.randrange(width) for _ in range(rng.randrange(40))}


def test_cpu_sets_agree_with_python_sets():
    sets = list(random_sets())
    for a, b in zip(sets, [set(), *sets], strict=False):
        x, y = CpuSet(a), CpuSet(b)
        assert [list(x | y), list(x & y), list(x - y), list(x ^ y)] == [
            sorted(result) for result in (a | b, a & b, a - b, a ^ b)
        ]
        assert (x <= y, x < y, x >= y, x == y, len(x)) == (a <= b, a < b, a >= b, a == b, len(a))
        assert x.isdisjoint(y) == a.isdisjoint(b)


def test_every_notation_reads_back():
    for cpus in map(CpuSet, random_sets()):
        assert CpuSet(str(cpus)) == pickle.loads(pickle.dumps(cpus)) == cpus
        for mask in (cpus.to_mask(), cpus.to_hwloc(), cpus.to_taskset()):
            assert CpuSet.from_mask(mask) == cpus


@pytest.mark.parametrize("text", ["0", "64", "0,64-79", "31-32", "5,200"])
def test_hwloc_writes_the_same_bitmaps(text):
    cpus = CpuSet(text)
    calc = ("hwloc-calc", "-i", "pu:256", *(f"pu:{cpu}" for cpu in cpus))
    assert hwloc(*calc).stdout.strip() == cpus.to_hwloc()
    assert hwloc(*calc, "--taskset").stdout.strip() == cpus.to_taskset()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("\n", ""),
        (" 0 - 3 , 8\r\n", "0-3,8"),
        ("0-10:3", "0,3,6,9"),
        ("100-160:2/25", "100-101,125-126,150-151"),
    ],
)
def test_lists_as_typed(text, expected):
    assert str(CpuSet(text)) == expected


@pytest.mark.parametrize(
    "text", ["3-1", "-1", "a", "1 2", "0-9:0", "0-9:3/2", "0-99999999999", "²"]
)
def test_bad_lists(text):
    with pytest.raises(ParseError):
        CpuSet(text)


@pytest.mark.parametrize("text", ["xyz", "1,123456789", "0xf...f", "-1", "f" * 300_000])
def test_bad_masks(text):
    with pytest.raises(ParseError):
        CpuSet.from_mask(text)


def test_addresses():
    assert {str(PciAddress(t)) for t in ("C1:00.0", " 00000000:c1:00.0\n")} == {"0000:c1:00.0"}
    assert PciAddress("ffffffff:00:00.0").domain == 0xFFFFFFFF
    assert PciAddress("ffff:00:00.0") < PciAddress("10000:00:00.0")
    assert pickle.loads(pickle.dumps(PciAddress("1:2:3.4"))) == PciAddress.of(1, 2, 3, 4)
    for text in ("41:00", "41:20.0", "41:00.8", "100000000:00:00.0", ""):
        with pytest.raises(ParseError):
            PciAddress(text)


def test_a_devices_names_may_be_read_by_another_thread_meanwhile():
    class Racing(topomap.Device):
        def __getattribute__(self, name):
            value = super().__getattribute__(name)
            if name == "_labels":  # the other thread finishes just after each look
                vars(self)[name] = Labels(model="x")
            return value

    assert (
        Racing("gpu:0", "gpu", None, Nearby(CpuSet(), (), ""), lambda: Labels(model="x")).model
        == "x"
    )
