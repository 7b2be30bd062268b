"""Selectors that name several things, and sets of CPUs made from them."""

import random
import sys
from types import SimpleNamespace

import pytest

import topomap
from tests.deciding import decided
from tests.helpers import SERVER, hwloc, load_once, public_file
from topomap import CpuSet
from topomap.discovery.selectors.expressions import cpu_set
from topomap.testing import build, stand_in

MACHINE = build(gpus=4, cores_per_node=4, l3_per_node=2, opencl=False).load(
    env={"CUDA_VISIBLE_DEVICES": "3,1"}
)


@pytest.mark.parametrize(
    ("selector", "names"),
    [
        ("gpu:1-3", "gpu:1 gpu:2 gpu:3"),
        (" GPU: 3, 0 - 1 ", "gpu:3 gpu:0 gpu:1"),
        ("cuda:all,numa:ALL", "gpu:3 gpu:1 numa:0 numa:1"),
        ("core:6-", "core:6 core:7"),
        ("l3:all.core:0", "core:0 core:2 core:4 core:6"),
        ("numa:1.cpu:0-2", "cpu:4 cpu:12 cpu:5"),
        ("package:1.gpu:all", "gpu:2 gpu:3"),
        ("gpu:2.l3:1.core:odd", "core:7"),
    ],
)
def test_ranges_and_nesting(selector, names):
    assert [device.name for device in MACHINE.select(selector)] == names.split()


def test_ranges_of_partitions_and_of_sparse_nodes():
    split = build(gpus=2, vendor="amd", partitions=2).load()
    assert [d.name for d in split.select("gpu:all.1")] == ["gpu:0.1", "gpu:1.1"]
    with_hbm = load_once(public_file("sites/topo.dp-intelmax01-flat.xml"))
    assert [d.name for d in with_hbm.select("numa:6-9")] == ["numa:6", "numa:7"]
    lassen = load_once(public_file("hwloc-xml/coral-lassen.xml"))
    assert [d.name for d in lassen.select("numa:all")] == ["numa:0", "numa:8"]


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("0-3,7", "0-3,7"),
        ("9,3", "3,9"),
        ("0xFF00 ~core:0", "9-15"),
        ("0x0,0x00000003", "0-1"),
        ("0-10:5,1", "0-1,5,10"),
        ("all xnuma:1 ~l3:all.core:0 cpu:0", "0,5,7,13,15"),
        ("gpu:0 ^l3:1-2", "0-1,4-5,8-9,12-13"),
        ("~core:0", ""),
    ],
)
def test_sets_of_cpus(words, expected):
    assert str(MACHINE.cpus_near(*words.split())) == expected


@pytest.mark.parametrize(
    ("selector", "message"),
    [
        ("core:6-999999999", "the last is core:7"),
        ("core:3-1", "runs backwards"),
        ("core:1..2", "not a number"),
        ("core:", "not a number"),
        ("cuda:0-2", "leaves cuda:0 and cuda:1"),
        ("hip:all", "no device 'hip:all'"),
        ("numa:1.core:4", "at most 4 of 'core' within numa:1"),
        ("numa:1.tile:0", "'tile' is not one of"),
        ("tile:0-1", "numbered names start with"),
        ("0,1", "ambiguous.*gpu:0,1"),
        ("12", "ambiguous"),
        ("99-100", "the online CPUs are 0-15"),
        ("gpu:0-1", "names gpu:0 and gpu:1, where one is wanted"),
    ],
)
def test_errors(selector, message):
    with pytest.raises(topomap.SelectorError, match=message):
        MACHINE.device(selector)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("0-15 ~2-3", "0-1,4-15"),
        ("  0-7   ^4-9 ", "0-3,8-9"),
        ("0-3 8-9", "0-3,8-9"),
        ("0-7 x4-15 ~0x10", "5-7"),
        ("0-999 ~2-3", "0-1,4-15"),
        ("numa:0 ~0-1,8-14:2", "2-3,9,11"),
        ("0-3 ~1 X0,1", "0"),  # `cpus` could take these for GPUs
        ("core:0 14-", "0,8,14-15"),
        ("0-3, 8", "0-3,8"),
        ("0 - 3", "0-3"),
        ("0-10:5", "0,5,10"),
        ("15-20,99", "15-20,99"),
    ],
)
def test_options_that_take_cpus(given, expected):
    assert cpu_set(MACHINE, given) == CpuSet(expected)


def test_allowed_and_reserved_cpus_read_as_the_cpus_command_does(cli, refused):
    source, words = ("--json", "--from", SERVER), "0-15 ~2-3"
    cpus = cli("cpus", *words.split(), *source).json["cpus"]
    assert cli("show", "--allowed-cpus", words, *source).json["allowed_cpus"] == cpus
    planned = [cli("plan", "--reserve", each, *source).json for each in (words, cpus)]
    assert planned[0]["workers"] == planned[1]["workers"]
    assert cpu_set(MACHINE, "") == cpu_set(MACHINE, " ") == CpuSet()
    for wrong in ("3-1", "0-15 ~", "0-15 ~3-1", "-", "1.5"):
        assert "is not a CPU list" in refused("show", "--allowed-cpus", wrong, "--from", SERVER)


def test_a_cpu_list_is_no_list_of_devices():
    with pytest.raises(topomap.SelectorError, match="gpu:0-3"):
        topomap.plan(MACHINE, devices="0-3")


@pytest.mark.parametrize(
    ("near", "devices", "cpus"),
    [
        ("core:0-1,6", "core:0-1,6", "0-1,6,8-9,14"),
        ("0-2,5", "cpu:0-2,5", "0-2,5"),
        ("l3:0,core:7", "cpu:0-1,7-9,15", "0-1,7-9,15"),
        ("cuda:all", "gpu:3 gpu:1", "0-15"),
    ],
)
def test_several_targets(near, devices, cpus):
    (binding,), warnings, *_ = decided(MACHINE, near=near)
    placement = binding.placement
    assert (placement.devices, str(placement.cpus)) == (tuple(devices.split()), cpus)
    assert not list(warnings) and MACHINE.cpus_near(*placement.devices) == placement.cpus


def test_ranks_that_name_a_pair_each_get_its_share():
    machine = build(gpus=8, threads_per_core=1).load()
    pairs = ("gpu:6-7", "gpu:4-5", "gpu:2-3", "gpu:0-1")
    ranks = [
        decided(machine, near=p, rank=n, size=4, slice=True).bindings[0]
        for n, p in enumerate(pairs)
    ]
    assert [str(rank.placement.cpus) for rank in ranks] == ["24-31", "16-23", "8-15", "0-7"]


def test_commands(cli):
    source = ("--from", SERVER)
    assert cli("cpus", "core:0-3", "~cpu:1", "--no-smt", *source).out == "0,2-3,129\n"
    near = cli("devices", "--json", "--near", "cpu:64", *source).json["devices"]
    assert [device["name"] for device in near] == ["gpu:4", "gpu:5", "gpu:6", "gpu:7"]
    twice = cli("run", "--dry-run", "--json", "--near", "gpu:0", "--near", "gpu:7", *source)
    assert twice.json["workers"][0]["devices"] == ["gpu:0", "gpu:7"]
    for allowed in ("0xf", "core:0-3 x0-127"):
        assert (
            cli("show", "--json", "--allowed-cpus", allowed, *source).json["allowed_cpus"] == "0-3"
        )


def test_devices_of_unknown_locality_are_near_nothing(cli, tmp_path):
    file = build(gpus=2, hide_locality=True).write(tmp_path / "m.tar.gz")
    result = cli("devices", "--near", "numa:0", "--from", file)
    assert result.out == "No GPU is near that.\n" and "gpu:0 and gpu:1" in result.err


def test_devices_near_an_offline_socket_says_what_stands_in(cli):
    file = public_file("built/online-narrowed.tar.gz")
    warnings = cli("devices", "--near", "gpu:1", "--from", file).err
    assert "nearest online CPUs are used" in warnings and "CPUs are offline: gpu:1" in warnings


@pytest.mark.parametrize(
    ("vendor", "kind"), [("nvidia", "cuda"), ("amd", "cuda"), ("intel", "xpu")]
)
def test_pin_takes_the_runtimes_numbers(vendor, kind, monkeypatch):
    device = SimpleNamespace
    with stand_in(build(gpus=4, vendor=vendor)):
        assert len(topomap.pin(device(type=kind, index=None)).devices) == 4
        assert topomap.pin(0).devices == ("gpu:0",)
        assert topomap.pin(device(type=kind, index=3)).devices == ("gpu:3",)
        assert topomap.pin([2, "gpu:3"]).devices == ("gpu:2", "gpu:3")
        assert str(topomap.pin(CpuSet("4-5")).cpus) == "4-5"
        started = SimpleNamespace(is_initialized=lambda: True, current_device=lambda: 2)
        monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(**{kind: started}))
        assert topomap.pin(device(type=kind, index=None)).devices == ("gpu:2",)
        for wrong in (True, -1, 4, 1.0, [], device(type="cpu", index=None)):
            with pytest.raises(topomap.SelectorError):
                topomap.pin(wrong)


# On these, hwloc's logical order is also that of each object's lowest CPU.
@pytest.mark.parametrize("name", ["epyc-corona", "eas-tioga", "tuo.SPX", "turin-4gpu"])
def test_expressions_agree_with_hwloc_calc(name):
    path = public_file(f"hwloc-xml/{name}.xml")
    machine, rng = load_once(path), random.Random(name)
    counts = {"package": machine.packages, "numa": machine.numa_nodes, "l3": machine.hardware.l3}
    counts = {kind: len(each) for kind, each in (counts | {"core": machine.cores}).items()}

    def word():
        if rng.random() < 0.15:
            return CpuSet(rng.sample(list(machine.cpus), 20)).to_hwloc()
        steps, above = [], 1
        for kind in sorted(rng.sample(list(counts), rng.randint(1, 3)), key=list(counts).index):
            first, last = sorted(rng.choices(range(counts[kind] // above), k=2))
            index = rng.choice([first, f"{first}-{last}", f"{first}-", "all", "even"])
            steps.append(f"{kind}:{index}")
            above = counts[kind]
        return ".".join(steps)

    for _ in range(30):
        words = [rng.choice(["", "", "~", "x", "^"]) + word() for _ in range(rng.randint(1, 4))]
        smt = rng.random() < 0.7
        theirs = hwloc("hwloc-calc", "--disallowed", "-i", path, *["--no-smt"] * (not smt), *words)
        assert machine.cpus_near(*words, smt=smt) == CpuSet.from_mask(theirs.stdout), words
