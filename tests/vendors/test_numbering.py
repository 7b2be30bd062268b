"""cuda:N and hip:N, on built machines."""

import errno
import os

import pytest

import topomap
from tests.helpers import PCI, codes, numbered, public_file
from topomap.discovery.load import with_opencl
from topomap.health.doctor import report
from topomap.testing import build
from topomap.vendors.amd.kfd import NODES


def server(**options):
    return build(cores_per_node=20, gpus=8, opencl=False, **options)


def test_the_dask_cuda_case():
    machine = server().load(env={"CUDA_VISIBLE_DEVICES": "4"})
    assert str(machine.device("cuda:0").cpus) == "20-39,60-79"
    assert [gpu.visible for gpu in machine.gpus] == [n == 4 for n in range(8)]
    with pytest.raises(topomap.SelectorError, match="CUDA_VISIBLE_DEVICES=4 leaves cuda:0"):
        machine.device("cuda:1")


@pytest.mark.parametrize(
    ("value", "expected", "warns"),
    [
        pytest.param("3, 1 ,", "31", False, id="spaces and a last comma"),
        pytest.param("", "", False, id="empty"),
        pytest.param("2,-1,3", "2", False, id="a negative number ends it"),
        pytest.param("2,9,3", "2", True, id="a missing GPU ends it"),
        pytest.param("2,2", "", True, id="a repeat"),
        pytest.param("1x", "1", False, id="letters after a number"),
        pytest.param("GPU-A5B0,GPU-a1", "51", False, id="starts of UUIDs"),
        pytest.param("GPU-a", "", True, id="an ambiguous UUID"),
        pytest.param("gpu-a5", "", True, id="a lower-case prefix"),
        pytest.param("GPU-a5,0", "5", True, id="a UUID and a number"),
        pytest.param("all", "", True, id="all"),
    ],
)
def test_cuda_visible_devices(value, expected, warns):
    machine = server().load(env={"CUDA_VISIBLE_DEVICES": value})
    assert (numbered(machine), codes(machine)) == (list(expected), ["visibility"] * warns)


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        pytest.param({"ROCR_VISIBLE_DEVICES": " 5, 2,5,1"}, "52", id="ROCR stops at a repeat"),
        pytest.param({"ROCR_VISIBLE_DEVICES": "gpu-A3"}, "3", id="ROCR by UUID"),
        pytest.param({"ROCR_VISIBLE_DEVICES": ""}, "", id="ROCR empty"),
        pytest.param(
            {"ROCR_VISIBLE_DEVICES": "4,5,6", "HIP_VISIBLE_DEVICES": "2,2,0"},
            "64",
            id="HIP within ROCR",
        ),
        pytest.param(
            {"HIP_VISIBLE_DEVICES": "", "CUDA_VISIBLE_DEVICES": "7"}, "", id="HIP empty beside CUDA"
        ),
        pytest.param(
            {"HIP_VISIBLE_DEVICES": "3", "CUDA_VISIBLE_DEVICES": ""}, "3", id="HIP before CUDA"
        ),
        pytest.param({"CUDA_VISIBLE_DEVICES": ""}, "", id="CUDA empty"),
        pytest.param({"HIP_VISIBLE_DEVICES": '"2,1"'}, "21", id="quotes"),
        pytest.param({"HIP_VISIBLE_DEVICES": "1, 2"}, "1", id="a space"),
        pytest.param({"GPU_DEVICE_ORDINAL": "1"}, "01234567", id="GPU_DEVICE_ORDINAL is ignored"),
    ],
)
def test_rocm_variables(env, expected):
    assert numbered(server(vendor="amd").load(env=env)) == list(expected)


@pytest.mark.parametrize("vendor", ["nvidia", "amd"])
def test_only_gpus_that_can_be_opened_are_numbered(vendor):
    built = server(vendor=vendor, withheld=[0, 1, 2, 3, 4, 7])
    machine = built.load()
    assert (numbered(machine), len(machine.gpus)) == (["5", "6"], 8)
    assert numbered(built.load(env={"CUDA_VISIBLE_DEVICES": "1"})) == ["6"]
    assert len(numbered(built.remove("dev").load())) == 8  # no evidence, so none is withheld


def test_a_container_without_gpus_withholds_all():
    built = server(withheld=range(8)).remove("dev/nvidiactl")
    assert len(numbered(built.set("proc/mounts", "udev /dev devtmpfs rw 0 0").load())) == 8
    assert numbered(built.set("proc/mounts", "tmpfs /dev tmpfs rw 0 0").load()) == []


def test_a_filtered_procfs_withholds():
    assert numbered(server().remove("proc/driver/nvidia/gpus/0000:13:00.0").load()) == list(
        "1234567"
    )


def test_device_files_that_cannot_be_told_apart_cast_doubt():
    assert codes(server(withheld=[0]).remove("proc/driver").load()) == ["numbering-uncertain"]
    assert codes(server().remove("proc/driver").load()) == []


def test_minors_need_not_follow_pci_order():
    built = build(gpus=2, withheld=[0])
    for address, minor in (("13", 1), ("23", 0)):
        built.set(
            f"proc/driver/nvidia/gpus/0000:{address}:00.0/information", f"Device Minor: {minor}"
        )
    assert numbered(built.load()) == ["0"]


def test_kfd_nodes_that_are_refused_are_skipped_and_those_unreadable_cast_doubt():
    built = server(vendor="amd")
    built._tree.add_unreadable(f"{NODES}/1/properties", errno.EPERM)
    assert (numbered(built.load()), codes(built.load())) == (list("1234567"), [])
    assert "numbering-uncertain" in codes(built.set(f"{NODES}/2/properties", "junk").load())


def mixed():
    return build(gpus=2, opencl=False).set(f"{PCI}/0000:13:00.0/device", "0x1eb8")


def test_mixed_models_are_uncertain_without_cudas_answer():
    assert codes(mixed().load()) == ["numbering-uncertain"]
    assert codes(mixed().load(env={"CUDA_DEVICE_ORDER": "PCI_BUS_ID"})) == []
    assert codes(mixed().load(env={"CUDA_VISIBLE_DEVICES": "GPU-a1"})) == []


def test_mixed_models_take_cudas_order_and_a_recording_keeps_it(drivers, tmp_path):
    env = os.environ | {"LD_LIBRARY_PATH": str(drivers), "TEST_CUDA": "0000:23:00.0,0000:13:00.0"}
    machine = topomap.Machine(mixed().load().source._replace(env=env, live=True, opencl=False))
    assert (numbered(machine), codes(machine)) == (["1", "0"], [])
    topomap.record(tmp_path / "r.tar.gz", machine)
    replay = topomap.load(tmp_path / "r.tar.gz", env={"CUDA_VISIBLE_DEVICES": "0"})
    assert (numbered(replay), codes(replay)) == (["1"], [])


def test_an_order_that_cuda_rejects_is_reported():
    machine = server().load(env={"CUDA_DEVICE_ORDER": "pci_bus_id"})
    assert numbered(machine) == [] and "PCI_BUS_ID" in machine.warnings[0].message


def test_mig():
    built = build(gpus=2, partitions=3)
    machine = built.load()
    assert numbered(machine) == ["0.0", "0.1", "0.2", "1.0", "1.1", "1.2"]
    instance = machine.device("gpu:1.2")
    for value in (instance.uuid, f"MIG-{machine.gpus[1].uuid}/3/0"):
        one = built.load(env={"CUDA_VISIBLE_DEVICES": value})
        assert (numbered(one), codes(one)) == (["1.2"], [])
        assert one.device("cuda:0").cpus == machine.gpus[1].cpus


def test_an_older_mig_id_names_its_gpu_by_itself():
    machine = server().load(env={"CUDA_VISIBLE_DEVICES": f"MIG-{server().load().gpus[5].uuid}/1/0"})
    assert (numbered(machine), codes(machine)) == (["5"], [])


def test_a_mig_id_that_nobody_can_place_is_uncertain():
    machine = server().load(
        env={"CUDA_VISIBLE_DEVICES": "MIG-11111111-0000-4000-8000-000000000000"}
    )
    with pytest.raises(topomap.SelectorError, match="uncertain"):
        machine.device("cuda:0")


def test_an_integrated_gpu_does_not_shift_the_ranks():
    built = build(gpus=2)
    for name, value in {"class": "0x030000", "vendor": "0x8086", "numa_node": "0"}.items():
        built.set(f"{PCI}/0000:00:02.0/{name}", value)
    assert [worker.devices for worker in topomap.plan(built.load())] == [("gpu:1",), ("gpu:2",)]


def test_the_hosts_variables_do_not_count_for_a_recording(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    monkeypatch.setenv("TOPOMAP_LOCALITY", "missing.toml")
    assert numbered(topomap.load(build(gpus=2).write(tmp_path / "m"))) == ["0", "1"]


def test_an_empty_ordinal_leaves_opencl_nothing_to_pair_with_kfd():
    built = build(packages=2, cores_per_node=2, gpus=2, vendor="amd", domain_per_gpu=True)
    platforms = built.load().drivers.opencl.data
    for env, expected in (({}, "gpu:1"), ({"GPU_DEVICE_ORDINAL": ""}, "opencl0d1")):
        assert with_opencl(built.load(env=env), platforms).device("opencl0d1").name == expected


@pytest.mark.parametrize(
    ("names", "value", "expected"),
    [
        ("CUDA", "0,1", []),
        ("CUDA ROCR HIP", "0,1", []),  # as Slurm sets them
        ("CUDA", "0,2", ["visibility"]),
        ("HIP", "0,1", ["visibility"]),
    ],
)
def test_the_runtime_in_use_judges_a_shared_value(names, value, expected):
    env = {f"{name}_VISIBLE_DEVICES": value for name in names.split()}
    machine = topomap.load(public_file("built/nvidia-and-radeon.tar.gz"), env=env)
    assert [finding.code for finding in report(machine)[0]] == codes(machine) == expected
    assert bool(topomap.plan(machine).warnings) == (value == "0,2")
    assert topomap.plan(machine, devices="hip:0").warnings


def test_doctor_blames_only_the_variable_at_fault():
    path = public_file("built/nvidia-and-radeon.tar.gz")
    env = {"CUDA_VISIBLE_DEVICES": "0,1", "ROCR_VISIBLE_DEVICES": ""}
    assert not report(topomap.load(path, env=env))[0]
    env = {"ROCR_VISIBLE_DEVICES": "0", "HIP_VISIBLE_DEVICES": ""}
    (finding,) = report(server(vendor="amd").load(env=env))[0]
    assert finding.evidence.startswith("HIP_")


@pytest.mark.parametrize(
    ("ids", "is_gpu"),
    [
        pytest.param("0x038000 0x1af4 0x1050", False, id="virtio"),
        pytest.param("0x030200 0x1414 0x008e", False, id="Microsoft"),
        pytest.param("0x038000 0x1a03 0x2000", False, id="ASPEED"),
        pytest.param("0x030000 0x1234 0x1111", False, id="QEMU's VGA"),
        pytest.param("0x038000 0x1234 0x1111", True, id="an unknown display controller"),
        pytest.param("0x030200 0x1ed5 0x0100", True, id="an unknown 3D controller"),
    ],
)
def test_a_virtual_display_is_a_gpu_only_if_a_compute_driver_claims_it(ids, is_gpu):
    built = build(cores_per_node=1)
    for name, value in zip(("class", "vendor", "device"), ids.split(), strict=True):
        built.set(f"{PCI}/0000:05:00.0/{name}", value)
    assert len(built.load().gpus) == is_gpu
    device = {"name": "x", "kind": "gpu", "bus": {"khr": [0, 5, 0, 0]}, "uuid": None}
    platform = {"name": "", "vendor": "", "version": "", "devices": [device | {"properties": {}}]}
    assert with_opencl(built.load(), [platform]).device("opencl0d0").name == "gpu:0"


def test_accelerators_that_are_not_planned_for_are_mentioned(cli):
    source = ("--from", public_file("built/accelerators.tar.gz"))
    assert "--devices accel:0" in cli("plan", *source).err
    assert "--devices accel:0" in cli("run", "--dry-run", "--strict", "--per-gpu", *source).err
    assert cli("plan", "--devices", "accel:0,accel:7", *source).err == ""


def test_a_model_that_no_database_has_is_shown_by_its_ids():
    # udev is asked about the real machine, which has no such device.
    built = build(gpus=1, vendor="amd", opencl=False).set(f"{PCI}/0000:13:00.0/device", "0xfffe")
    machine = topomap.Machine(built.load().source._replace(live=True, opencl=False))
    assert machine.gpus[0].model == "1002:fffe"
