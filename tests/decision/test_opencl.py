"""`opencl:all` and PYOPENCL_CTX, on built machines with built answers."""

import pytest

import topomap
from tests.decision.jobs import RUN, Program
from tests.decision.platforms import CPU, INTEGRATED, TWO_GPUS, device, offering
from tests.helpers import AMD_SERVER, PCI, SERVER, load_once
from topomap.model.errors import Notices
from topomap.testing import build

FIRST, SECOND = (gpu.pci for gpu in TWO_GPUS.load().gpus)


REVERSED = ("Built platform", device(SECOND), device(FIRST))
ALL = {
    "in the platform's order": ([("PoCL", CPU), REVERSED], "gpu:1 gpu:0"),
    "the most discrete GPUs": ([("One", device(FIRST), INTEGRATED), REVERSED], "gpu:1 gpu:0"),
    "no integrated one beside others": ([("Both", INTEGRATED, device(FIRST))], "gpu:0"),
    "an integrated one alone": ([("PoCL", CPU), ("Small", CPU, INTEGRATED)], "opencl1d1"),
    "no GPU at all": ([("Empty",), ("PoCL", CPU, CPU), ("Other", CPU)], "opencl1d0 opencl1d1"),
    "a platform that is listed twice": ([REVERSED, REVERSED], "gpu:1 gpu:0"),
}


@pytest.mark.parametrize(("platforms", "expected"), ALL.values(), ids=ALL)
def test_opencl_all(platforms, expected):
    assert [d.name for d in offering(*platforms).select("OpenCL:ALL")] == expected.split()


def rank_1(machine, **request):
    rank = Program(machine).task(1, 2).bind(**{"devices": "opencl:all"} | RUN | request)
    return rank.env.get("PYOPENCL_CTX"), [warning.code for warning in rank.warnings]


CUDA = ("NVIDIA CUDA", device(FIRST), device(SECOND))
CONTEXTS = {  # the platforms and the request; then the value and the warnings
    "the platform's name and position": ([REVERSED], {}, "Built platform:1", []),
    "listed twice": ([CUDA, CUDA], {}, "NVIDIA CUDA:1", []),
    "the named platform": (
        [CUDA, REVERSED],
        {"devices": "opencl1d1,opencl1d0"},
        "Built platform:0",
        [],
    ),
    "two devices": ([CUDA], {"gpus_per_worker": 2}, "NVIDIA CUDA:0,1", []),
    "isolated": ([CUDA], {"isolate": True}, "NVIDIA CUDA:0", []),
    "isolated from an unknown driver": ([REVERSED], {"isolate": True}, None, ["opencl-unset"]),
    "a name within another": ([CUDA, ("NVIDIA CUDA 2", CPU)], {}, None, ["opencl-unset"]),
    "not named in OpenCL's terms": ([CUDA], {"devices": "gpu:all"}, None, []),
}


@pytest.mark.parametrize(("platforms", "asked", "value", "codes"), CONTEXTS.values(), ids=CONTEXTS)
def test_pyopencl_ctx(platforms, asked, value, codes):
    assert rank_1(offering(*platforms), **asked) == (value, codes)


@pytest.mark.parametrize(
    ("value", "conflicts"), [("0:1", False), ("cuda:1", False), ("0", True), ("port:1", True)]
)
def test_a_users_value_stays(value, conflicts):
    machine = offering(CUDA, ("Portable", CPU, CPU), PYOPENCL_CTX=value)
    assert rank_1(machine) == (value, ["variable-conflict"] * conflicts)


def test_a_later_placement_replaces_or_removes_it():
    first = Program(offering(CUDA)).bind(near="opencl0d1", **RUN)
    assert first.child().bind(near="opencl0d0").env["PYOPENCL_CTX"] == "NVIDIA CUDA:0"
    assert first.child().bind(near="gpu:1", smt=False).env["PYOPENCL_CTX"] == "NVIDIA CUDA:1"
    assert "PYOPENCL_CTX" not in first.child().bind(near="gpu:0").env


def test_gpus_that_are_hidden_from_opencl_stay_hidden():
    machine = topomap.load(AMD_SERVER, env={"GPU_DEVICE_ORDINAL": "2,3"})
    assert [gpu.name for gpu in machine.select("opencl:all")] == ["gpu:2", "gpu:3"]
    workers = Program(machine).decide(role="workers", isolate=True, **RUN).bindings
    assert [each.variables["ROCR_VISIBLE_DEVICES"] for each in workers] == ["2", "3"]
    named = Program(machine).bind(near="gpu:0", isolate=True, **RUN)
    assert named.env["GPU_DEVICE_ORDINAL"] == ""


def test_a_gpu_that_only_opencl_knows_is_the_same_live_or_recorded():
    built = build(gpus=1, other_devices=1, opencl=False)
    other = next(pci.address for pci in built.load().pci if not pci.parent and not pci.is_bridge)
    recorded = offering(
        ("Built", device(other)), built=built.set(f"{PCI}/{other}/class", "0x118000")
    )
    assert [d.name for d in recorded.devices] == ["gpu:0", "gpu:1"]
    # Live, gpu:all asks no driver, and so gives what a machine without answers gives.
    assert recorded.select("gpu:all") == built.load().select("gpu:all")


@pytest.mark.parametrize(("cards", "names"), [(1, "gpu:0"), (2, "gpu:0 gpu:1 opencl0d0")])
def test_a_vendors_only_card_is_its_drivers_only_gpu(cards, names):
    built = build(gpus=cards, vendor="amd", opencl=False)
    machine = offering(("Clover", device(CL_DEVICE_VENDOR_ID=0x1002)), built=built)
    assert [d.name for d in machine.devices] == names.split()
    assert not Notices(machine.warnings).faults


@pytest.mark.parametrize("name", ["opencl0d1", "mlx5_1", "0000:14:00.0", "card1"])
def test_any_name_can_be_followed_by_parts(name):
    machine = load_once(SERVER)
    assert machine.cpus_near(f"{name}.core:0") == machine.cpus_near("gpu:1.core:0")


def test_counts_nodes_and_widths(cli):
    for form, expected in (("count", "256\n"), ("nodes", "0,1\n")):
        assert cli("cpus", "gpu:all", "--format", form, "--from", "example").out == expected
    assert f"{topomap.CpuSet('0-3'):>5}|{FIRST:<13}|" == f"  0-3|{FIRST} |"


def test_a_file_named_example_wins(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert topomap.load("example").gpus == load_once(SERVER).gpus
    build(gpus=1).write("example")
    assert len(topomap.load("example").gpus) == 1


def test_the_views_show_opencl_and_the_processor(cli, tmp_path):
    built = build(gpus=2).set("proc/cpuinfo", "processor: 0\nmodel name\t: Built  CPU")
    source = ("--from", built.write(tmp_path / "m.tar.gz"))
    for form in ("tree", "svg"):
        shown = cli("show", "--format", form, *source).out
        assert "opencl0d1" in shown and "Built CPU" in shown
    assert "OpenCL: NVIDIA CUDA; PCI address from cl_khr_pci" in cli("devices", *source).out


def test_a_variable_that_outranks_it_is_warned_of():
    assert rank_1(offering(CUDA, PYOPENCL_TEST="0"))[1] == ["variable-conflict"]


@pytest.mark.parametrize("devices", ["opencl:all", "CUDA:All"])
@pytest.mark.parametrize("options", [{}, {"slice": True}])
def test_all_of_a_runtime_changes_no_cores_where_each_task_sees_its_own_gpu(devices, options):
    def cpus(**more):
        shell = Program(topomap.load(SERVER, env={"CUDA_VISIBLE_DEVICES": "5"}))
        return shell.task(5, 8).bind(**RUN | options | more).placement.cpus

    assert cpus(devices=devices) == cpus() >= topomap.CpuSet("80-95")
    assert len(cpus(devices="gpu:5")) <= 16  # This says that all eight tasks use that GPU.
