"""topomap's values mix with Python's and NumPy's."""

import operator
import random
from collections.abc import Set

import numpy
import pytest

import topomap
from topomap import CpuSet
from topomap.testing import build, stand_in

MACHINE = build(gpus=4).load()
GPU, NODE = MACHINE.gpus[3], MACHINE.numa_nodes[1]


@pytest.mark.parametrize("name", "and_ or_ sub xor eq ne le lt ge gt".split())  # noqa: SIM905
def test_a_cpuset_does_what_a_frozenset_does(name):
    rng, function = random.Random(name), getattr(operator, name)
    for _ in range(100):
        a, b = (frozenset(rng.sample([0, 1, 61, 64, 999], rng.randrange(5))) for _ in "ab")
        for x, y in [(CpuSet(a), CpuSet(b)), (CpuSet(a), set(b)), (a, CpuSet(b))]:
            assert function(x, y) == function(a, b) and x.isdisjoint(y) == a.isdisjoint(b)
            assert isinstance(function(x, y), CpuSet | bool)
        assert hash(CpuSet(a)) == hash(a)


def test_beside_things_that_are_no_cpus():
    cpus = CpuSet("0-1")
    assert isinstance(cpus, Set) and numpy.int64(1) in cpus and numpy.uint8(200) not in cpus
    assert all(other not in cpus for other in (-1, "0", None, [0], 1 << 70))
    assert cpus & {0, "a", -1} == {0} == cpus - {1, None} and cpus < {0, 1, "a"} and cpus != [0, 1]
    for other in ("0-1", [0], 1):
        with pytest.raises(TypeError):
            cpus & other


@pytest.mark.parametrize(
    ("thing", "text"),
    [
        (GPU, "gpu:3"),
        (GPU.pci, "gpu:3"),
        (NODE, "numa:1"),
        (CpuSet("16-19"), "cpu:16-19"),
        ({16, numpy.int32(17)}, "cpu:16-17"),
    ],
)
def test_an_object_serves_as_its_selector(thing, text):
    device = MACHINE.device(text)
    assert MACHINE.device(thing) == device and MACHINE.select(thing) == (device,)
    assert MACHINE.cpus_near(thing, "~core:17") == MACHINE.cpus_near(text, "~core:17")
    assert MACHINE.devices_near(thing) == MACHINE.devices_near(text)
    for given in (thing, [thing]):
        assert [each.cpus for each in topomap.plan(MACHINE, devices=given)] == [device.cpus]
        assert topomap.plan(MACHINE, 1, reserve=given, devices="all")[0].cpus == (
            MACHINE.cpus - device.cpus
        )
        with stand_in(MACHINE):
            assert topomap.pin(given).cpus == device.cpus
    assert build(gpus=4).load(allowed_cpus=thing).allowed_cpus == device.cpus
    assert topomap.plan(MACHINE, memory_nodes=[thing])[0].memory_nodes == (1,)


def test_a_set_of_devices_is_no_set_of_cpus():
    assert topomap.plan(MACHINE, devices={GPU})[0].devices == ("gpu:3",)
    assert MACHINE.link(GPU) == MACHINE.link("gpu:3")
    for bad, says in [(set(), "empty"), (3, "a string"), ({999}, "online CPUs")]:
        with pytest.raises(topomap.SelectorError, match=says):
            MACHINE.device(bad)


def test_numpys_integers():
    one, two = numpy.int64(1), numpy.uint8(2)
    given = {"cores_per_worker": two, "gpus_per_worker": two, "reserve": numpy.arange(2)}
    plain = {"cores_per_worker": 2, "gpus_per_worker": 2, "reserve": [0, 1]}
    assert topomap.plan(MACHINE, two, **given) == topomap.plan(MACHINE, 2, **plain)
    with stand_in(MACHINE):
        with topomap.pinned(rank=one, size=two, **given) as placement:
            assert (placement.rank, str(placement.cpus)) == (1, "16-17,48-49")
        with topomap.pinned(numpy.arange(2)) as placement:
            assert placement.devices == ("gpu:0", "gpu:1")
        with topomap.claim(one, wait=one) as placement:
            assert len(placement.devices) == 1
    assert len(topomap.subdevices(by=one)) == len(topomap.subdevices(by=1))


def test_machines_and_plans_draw_themselves():
    for thing in (MACHINE, topomap.plan(MACHINE)):
        assert thing._repr_svg_() == topomap.svg(thing)
