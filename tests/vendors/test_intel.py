"""ze:N, as compute-runtime's execution_environment.cpp has it."""

import pytest

import topomap
from tests.deciding import decided
from tests.helpers import PCI, assert_disjoint, codes, hwloc_xml, numbered, public_file
from topomap.testing import build

CARDS = ("0000:13:00.0", "0000:14:00.0", "0000:23:00.0")


def tiled(**options):
    return build(cores_per_node=4, gpus=3, vendor="intel", partitions=2, **options)


def variables(hierarchy=None, mask=None):
    return {"ZE_FLAT_DEVICE_HIERARCHY": hierarchy, "ZE_AFFINITY_MASK": mask}


@pytest.mark.parametrize(
    ("hierarchy", "mask", "expected", "warning"),
    [
        pytest.param(None, None, "0.0 0.1 1.0 1.1 2.0 2.1", None, id="no variables"),
        pytest.param(None, "", "0.0 0.1 1.0 1.1 2.0 2.1", None, id="an empty mask"),
        pytest.param(
            "composite", "default", "0.0 0.1 1.0 1.1 2.0 2.1", None, id="the default mask"
        ),
        pytest.param("FLAT", "5, 2,2,", "1.0 2.1", None, id="flat, with repeats"),
        pytest.param(
            "COMBINED", "0x3,010,1x", "0.1 1.1", "entry-skipped", id="combined, with odd numbers"
        ),
        pytest.param("FLAT", "2.1", "", "visibility", id="flat, with a tile"),
        pytest.param("FLAT", "-1", "", None, id="flat, negative"),
        pytest.param("FLAT", "0,all", "", "visibility", id="flat, with a word"),
        pytest.param("COMPOSITE", None, "0 1 2", None, id="composite"),
        pytest.param("COMPOSITE", "2.1,0", "0 2.1", None, id="composite, with a tile"),
        pytest.param("COMPOSITE", "1.1,1.0", "1", None, id="composite, with both tiles"),
        pytest.param(
            "COMPOSITE", "3,1.2,1.0.0,2", "2", "entry-skipped", id="composite, with bad entries"
        ),
    ],
)
def test_hierarchies_and_masks(hierarchy, mask, expected, warning):
    machine = tiled(opencl=False).load(env=variables(hierarchy, mask))
    assert (numbered(machine), codes(machine)) == (expected.split(), [warning] * bool(warning))
    assert [w.devices[0][4:] for w in topomap.plan(machine) if w.devices] == expected.split()


def test_a_cards_tiles_are_visible_with_it():
    machine = tiled().load(env=variables("COMPOSITE", "0,2.1"))
    assert [d.name[4:] for d in machine.devices if d.visible] == ["0", "0.0", "0.1", "2", "2.1"]


def test_ranks_divide_a_lone_card_that_they_all_see():
    built = build(
        packages=1, cores_per_node=2, threads_per_core=1, gpus=1, vendor="intel", partitions=2
    )
    env = variables("COMPOSITE") | {"LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2"}
    assert str(decided(built.load(env=env), omp=True).bindings[0].placement.cpus) == "1"


def test_withheld_cards_are_not_counted():
    assert numbered(tiled(withheld=[0]).load(env=variables(mask="0,3"))) == ["1.0", "2.1"]


def test_twelve_ranks_on_six_cards():
    plan = topomap.plan(topomap.load(public_file("built/intel-tiles.tar.gz")), 12)
    assert [(w.memory_nodes, w.device_indices) for w in plan] == [
        ((n // 6,), (n,)) for n in range(12)
    ]


def without_gts(built):
    for number in range(3):
        built.remove(f"sys/class/drm/card{number}/gt")
    return built


@pytest.mark.parametrize("driver", ["i915", "xe"])
def test_tiles_survive_a_recording_and_hwloc(driver, tmp_path):
    built = tiled() if driver == "i915" else without_gts(tiled())
    for card, tile in ((c, t) for c in range(3) for t in range(2) if driver == "xe"):
        built.set(f"sys/class/drm/card{card}/device/tile{tile}/gt{tile}/id", "0")
    for env, count in (({}, 6), (variables("COMPOSITE"), 3)):
        machine = built.load(env=env)
        topomap.record(tmp_path / "r.tar.gz", machine)
        (tmp_path / "m.xml").write_text(hwloc_xml(machine))
        for copy in map(topomap.load, (tmp_path / "r.tar.gz", tmp_path / "m.xml")):
            assert numbered(copy) == numbered(machine) and len(numbered(copy)) == count
            assert len(copy.devices) == 9


def test_tiles_that_are_not_recorded_cast_doubt():
    built = without_gts(tiled(opencl=False))
    assert codes(built.load()) == ["numbering-uncertain"]
    assert codes(built.load(env=variables("COMPOSITE"))) == []
    for card in CARDS:
        built.set(f"{PCI}/{card}/device", "0x0bda")  # the Max 1100 has one tile
    assert (numbered(built.load()), codes(built.load())) == (["0", "1", "2"], [])


def test_a_media_engine_is_no_tile():
    built = tiled(opencl=False)
    for card in CARDS:
        built.set(f"{PCI}/{card}/device", "0x7d55")
    assert [device.name for device in built.load().devices] == ["gpu:0", "gpu:1", "gpu:2"]


def test_families_with_different_defaults_cast_doubt():
    built = tiled(opencl=False).set(f"{PCI}/{CARDS[0]}/device", "0x56c0")
    assert codes(built.load()) == ["numbering-uncertain"]
    assert numbered(built.load(env=variables("FLAT", "0,1"))) == ["0", "1.0"]


def test_discrete_gpus_come_first():
    path = public_file("built/arc-and-integrated.tar.gz")
    assert numbered(topomap.load(path)) == ["1", "0"]
    assert numbered(topomap.load(path, env={"ZE_ENABLE_PCI_ID_DEVICE_ORDER": "1"})) == ["0", "1"]
    (arc,) = decided(topomap.load(path), near="gpu:1", isolate=True).bindings
    assert arc.variables["ZE_AFFINITY_MASK"] == "0"


@pytest.mark.parametrize(
    ("name", "second"),
    [("hwloc-xml/intel-4gpu.xml", "gpu:1"), ("sites/intel-flat-4gpu.xml", "gpu:0.1")],
)
def test_an_hwloc_file_keeps_its_hierarchy_until_a_variable_changes_it(name, second):
    path = public_file(name)
    assert topomap.load(path).device("ze:1").name == second
    for hierarchy, expected in (("FLAT", "gpu:1.1"), ("COMPOSITE", "gpu:3")):
        assert topomap.load(path, env=variables(hierarchy)).device("ze:3").name == expected


def test_opencl_devices_are_the_tiles():
    assert tiled().load().device("opencl0d3").name == "gpu:1.1"


@pytest.mark.parametrize(
    ("hierarchy", "near", "expected"), [("FLAT", "gpu:1", (2, 3)), ("COMPOSITE", "gpu:1.1", (1,))]
)
def test_a_card_and_its_tiles_stand_for_each_others_numbers(hierarchy, near, expected):
    assert (
        topomap.plan(tiled().load(env=variables(hierarchy)), devices=near)[0].device_indices
        == expected
    )


def test_a_rank_that_sees_only_its_own_card_keeps_both_tiles():
    env = variables(mask="4,5") | {"PALS_LOCAL_RANKID": "2", "PALS_LOCAL_SIZE": "3"}
    placement = decided(tiled().load(env=env)).bindings[0].placement
    assert (placement.devices, str(placement.cpus)) == (("gpu:2.0", "gpu:2.1"), "4-7,12-15")


def test_slices_of_cards_and_of_tiles_do_not_collide():
    path = public_file("built/intel-tiles.tar.gz")
    jobs = [
        topomap.load(path, env=variables("COMPOSITE", mask)) for mask in ("0", "1.0", "1.1", "2")
    ]
    assert_disjoint([topomap.plan(job, slice=True)[0].cpus for job in jobs], 4)
