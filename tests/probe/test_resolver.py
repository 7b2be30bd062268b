"""Which device is it? The answers come from a C driver, through pyopencl and its loader."""

import json
import os
import shutil

import pytest

import topomap
from tests.helpers import PCI, TOPOMAP, codes, program, python, shell
from topomap.discovery.load import with_opencl
from topomap.probe.live import ask_child
from topomap.testing import build
from topomap.views.matrix import build_matrix


def icd_env(drivers, answers):
    return {"OCL_ICD_VENDORS": str(drivers / "libtesticd.so"), "TEST_ICD": answers}


def with_gpus(*addresses, vendor="0x10de"):
    built = build(cores_per_node=4)
    for position, address in enumerate(addresses):
        files = {"class": "0x030200", "vendor": vendor, "device": "0x1", "numa_node": position % 2}
        for name, value in files.items():
            built.set(f"{PCI}/{address}/{name}", str(value))
    return built


@pytest.fixture
def resolve(drivers):
    def run(built, answers, env=None, **variables):
        answer = ask_child("opencl", os.environ | (env or icd_env(drivers, answers)), 60)
        assert not answer.error
        return with_opencl(built.load(env=variables), answer.data)

    return run


def placed(machine):
    entries = {e.name: (str(d.pci), e.resolved_by) for d in machine.devices for e in d.opencl}
    return [entries[name] for name in sorted(entries)]


@pytest.mark.parametrize(
    ("addresses", "answers", "expected"),
    [
        pytest.param(
            ["0000:00:00.6", "0000:00:06.0"],
            "nv=0:6:0",
            [("0000:00:06.0", "nv")],
            id="NVIDIA's slot as a device",
        ),
        pytest.param(
            ["0000:00:06.0"],
            "nv=0:48:0",
            [("0000:00:06.0", "nv")],
            id="NVIDIA's slot with its function",
        ),
        pytest.param(
            ["0000:86:00.0"], "amd=134:0:0", [("0000:86:00.0", "amd")], id="AMD's bus above 127"
        ),
        pytest.param(
            ["0007:04:00.0"], "nv=4:0", [("0007:04:00.0", "nv")], id="NVIDIA without a domain"
        ),
        pytest.param(
            ["10001:c1:00.0"],
            "khr=65537:193:0:0 chatter",
            [("10001:c1:00.0", "khr")],
            id="a long domain and a noisy driver",
        ),
        pytest.param(
            ["0000:04:00.0"],
            "khr=0:9:0:0 nv=4:0:0",
            [("0000:04:00.0", "nv")],
            id="a wrong Khronos answer",
        ),
        pytest.param(
            ["0004:04:00.0", "0004:05:00.0", "0035:03:00.0", "0035:04:00.0"],
            "nv=4:0:4;nv=5:0:4;nv=3:0:53;nv=4:0:53",
            [(f"{a}:00.0", "nv") for a in ("0004:04", "0004:05", "0035:03", "0035:04")],
            id="the same bus in two domains",
        ),
        pytest.param(
            [f"0000:{bus}:00.0" for bus in ("01", "04", "05", "09")],
            "nv=1:0:0;nv=4:0:0;nv=9:0:0;nv=5:0:0",
            [(f"0000:{bus}:00.0", "nv") for bus in ("01", "04", "09", "05")],
            id="not in bus order",
        ),
    ],
)
def test_answers(resolve, addresses, answers, expected):
    machine = resolve(with_gpus(*addresses), answers)
    assert placed(machine) == expected
    assert len(machine.devices) == len(addresses)


def amd_domains(**options):
    return build(packages=4, cores_per_node=2, gpus=4, vendor="amd", domain_per_gpu=True, **options)


def test_kfd_order_tells_domains_apart(resolve):
    machine = resolve(amd_domains(), "amd=2:0:0;" * 4)
    assert placed(machine) == [(f"000{n}:02:00.0", "kfd") for n in range(4)]
    machine = resolve(amd_domains(), "amd=2:0:0;" * 2, ROCR_VISIBLE_DEVICES="3,1")
    assert placed(machine) == [("0003:02:00.0", "kfd"), ("0001:02:00.0", "kfd")]


def test_when_the_counts_differ_it_is_ambiguous(resolve):
    machine = resolve(amd_domains(), "amd=2:0:0;" * 3)
    device = machine.device("opencl0d0")
    assert (device.pci, device.locality, len(device.opencl[0].candidates)) == (None, "unknown", 4)
    assert "opencl-ambiguous" in codes(machine)


def test_the_uuid_settles_what_the_bus_does_not(resolve):
    built = build(gpus=2, domain_per_gpu=True)
    uuid = built.load().gpus[1].uuid[4:].replace("-", "")
    assert placed(resolve(built, f"nv=2:0 uuid={uuid}")) == [("0001:02:00.0", "uuid")]


def test_partitions_share_out_their_gpus_cores(resolve):
    built = with_gpus("0000:02:00.0", vendor="0x1002")
    machine = resolve(built, "amd=2:0:0;amd=2:0:1;amd=2:0:2")
    assert machine.device("opencl0d2").name == "gpu:0.2"
    assert [str(worker.cpus) for worker in topomap.plan(machine)] == ["0-1,8-9", "2,10", "3,11"]


def test_an_answer_that_fits_nothing_is_not_believed(resolve):
    machine = resolve(build(gpus=1), "khr=0:153:0:0;khr=0:16:1:0")  # nothing, and a bridge
    assert placed(machine) == [("None", None)] * 2
    assert codes(machine) == ["opencl-unmatched"] * 2


def test_without_a_pci_bus_the_drivers_address_stands(resolve):
    (device,) = resolve(build(), "khr=0:65:0:0").devices
    assert (device.name, str(device.pci), device.locality) == (
        "opencl0d0",
        "0000:41:00.0",
        "unknown",
    )


def test_a_driver_makes_a_gpu_of_another_makers_vga(resolve):
    built = with_gpus("0000:05:00.0", vendor="0x1ed5").set(f"{PCI}/0000:05:00.0/class", "0x030000")
    assert not built.load().gpus
    assert resolve(built, "khr=0:5:0:0").device("opencl0d0").name == "gpu:0"


def test_one_gpu_on_two_platforms(resolve, drivers, tmp_path):
    for name in ("a", "b"):
        library = shutil.copy(drivers / "libtesticd.so", tmp_path / f"lib{name}.so")
        (tmp_path / f"{name}.icd").write_text(f"{library}\n")
    env = {"OCL_ICD_VENDORS": str(tmp_path), "TEST_ICD": "khr=0:4:0:0"}
    (gpu,) = resolve(with_gpus("0000:04:00.0"), "", env).devices
    assert gpu.aliases == ("cuda:0", "opencl0d0", "opencl1d0")


LIVE_DRIVERS_ON_A_BUILT_MACHINE = """
import json, os, topomap, topomap.testing
source = topomap.testing.build(gpus=2, opencl=False).load().source
machine = topomap.Machine(source._replace(env=dict(os.environ), live=True, driver_timeout=3))
print(json.dumps([[d.aliases for d in machine.devices], machine.warnings]))
"""


@pytest.mark.parametrize(("answers", "cause"), [("crash", "Segmentation"), ("hang", "within 3 s")])
def test_a_bad_driver_costs_a_warning_and_the_opencl_names(drivers, answers, cause):
    aliases, warnings = python(LIVE_DRIVERS_ON_A_BUILT_MACHINE, env=icd_env(drivers, answers))
    assert aliases == [["cuda:0", "card0"], ["cuda:1", "card1"]]
    assert [code for code, message in warnings if cause in message] == ["opencl-unavailable"]


def test_no_platform_is_a_warning(tmp_path):
    env = {"OCL_ICD_VENDORS": str(tmp_path), "OCL_ICD_FILENAMES": ""}
    assert "no OpenCL platform" in shell(TOPOMAP, "devices", env=env).stderr


def test_no_opencl_loads_no_driver(drivers):
    result = shell(TOPOMAP, "devices", "--json", "--no-opencl", env=icd_env(drivers, "crash"))
    assert "opencl-unavailable" not in [w["code"] for w in json.loads(result.stdout)["warnings"]]


LOCATE = program("locate")


def test_locate_agrees_with_the_selectors(beside_pocl):
    env = beside_pocl | {"TEST_ICD": "amd=2:0:0;" * 4}
    found = python(LOCATE, "built", env=env)
    assert found[:4] == [[True, "gpu", f"000{n}:02:00.0"] for n in range(4)]
    assert [True, "cpu", "None"] in found
    assert all(same for same, _, _ in python(LOCATE, "live", env=env))


def test_pocl_is_listed_as_the_cpu():
    machine = topomap.load()
    device = machine.device("opencl:cpu")
    assert (device.kind, device.cpus, device.pci) == ("cpu", machine.cpus, None)


def test_cuda_is_asked_in_a_child(drivers):
    env = os.environ | {"LD_LIBRARY_PATH": str(drivers), "TEST_CUDA": "0000:C1:00.0,0000:13:00.0"}
    assert [d["pci"] for d in ask_child("cuda", env, 60).data] == ["0000:C1:00.0", "0000:13:00.0"]
    assert ask_child("cuda", env | {"TEST_CUDA": ""}, 60).data == []


PYNVML = program("pynvml_stand_in")


def test_nvlinks_come_from_nvml(tmp_path, monkeypatch):
    (tmp_path / "pynvml.py").write_text(PYNVML)
    monkeypatch.syspath_prepend(tmp_path)
    source = build(gpus=3).load().source
    source = source._replace(answers=(ask_child("nvml", os.environ, 60),))
    paths = build_matrix(topomap.Machine(source)).paths
    assert (paths["gpu:0"]["gpu:1"], paths["gpu:0"]["gpu:2"]) == ("NV3", "SYS")
    assert [gpu.memory_bytes >> 30 for gpu in topomap.Machine(source).gpus] == [13, 14, 23]
