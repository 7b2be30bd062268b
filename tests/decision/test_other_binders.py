"""Programs that bind or renumber by themselves: Open MPI, AMD's runtime, MPS and others."""

import os
from types import SimpleNamespace
from unittest import mock

import pytest

import topomap
from tests.deciding import decided
from tests.helpers import AMD_SERVER, SERVER, public_file
from topomap.binding.targets import selectors_for
from topomap.discovery.machine import Machine
from topomap.model.drivers import Answer
from topomap.testing import build

POLICY, TENSORRT = "OMPI_MCA_hwloc_base_binding_policy", "TLLM_NUMA_AWARE_WORKER_AFFINITY"
ROCR = "HSA_OVERRIDE_CPU_AFFINITY_DEBUG"
MPS = {"CUDA_MPS_PIPE_DIRECTORY": "/home/alice/mps"}


def exported(path, env=None, command="app", **request):
    machine = topomap.load(path, env=env)
    decision = decided(machine, {"command": command.split()}, before_start=True, **request)
    return decision.bindings[0].variables


@pytest.mark.parametrize(
    ("env", "command", "policy"),
    [
        ({}, "mpirun -n 2 --map-by slot app", "none"),
        ({}, "mpirun --map-by ppr:1:socket:PE=8 app", None),
        ({}, "mpirun --rankfile ranks app", None),
        ({POLICY: "core"}, "mpirun app", None),
        ({"OMPI_MCA_rmaps_base_mapping_policy": "slot:oversubscribe"}, "app", "none"),
        ({}, "mpirun --mca rmaps_base_mapping_policy slot:PE=1 app", None),
        ({}, "mpirun --mca hwloc_base_binding_policy core app", None),
        ({"PRTE_MCA_rmaps_default_mapping_policy": "numa"}, "mpirun app", None),
    ],
)
def test_only_open_mpis_default_binding_is_turned_off(env, command, policy):
    variables = exported(SERVER, env, command, follow=True)
    assert variables.get(POLICY) == policy and (TENSORRT in variables) == bool(policy)


@pytest.mark.parametrize(("start", "is_exported"), [("", False), ("# ", True)])
def test_a_binding_in_open_mpis_settings_file_stands(start, is_exported, tmp_path):
    (tmp_path / ".openmpi").mkdir()
    (tmp_path / ".openmpi/mca-params.conf").write_text(f"{start}hwloc_base_binding_policy = core\n")
    machine = topomap.load(opencl=False)
    with mock.patch.dict(os.environ, HOME=str(tmp_path)):
        (binding,) = decided(machine, before_start=True, near="core:0").bindings
    assert (POLICY in binding.variables) == is_exported


def test_around_a_whole_job_open_mpi_and_the_framework_both_keep_their_ways():
    assert not exported(SERVER).keys() & {POLICY, TENSORRT}


def test_under_a_running_mpirun_spawned_workers_may_still_clear_their_one_core():
    env = {f"OMPI_COMM_WORLD_{name}": "1" for name in ("SIZE", "LOCAL_SIZE")}
    env["OMPI_COMM_WORLD_LOCAL_RANK"] = "0"
    assert TENSORRT not in exported(SERVER, env, follow=True)
    assert TENSORRT in exported(SERVER, env | {"OMPI_MCA_rmaps_base_inherit": "1"}, follow=True)


@pytest.mark.parametrize("request_", [{"follow": True}, {"near": "gpu:1"}, {"near": "numa:0"}])
def test_amds_variable_goes_only_where_its_gpu_is(request_):
    assert exported(AMD_SERVER, **request_)[ROCR] == "0"
    assert ROCR not in exported(SERVER, **request_)


def test_on_a_mixed_machine_the_workers_own_gpu_decides():
    path = public_file("built/nvidia-and-radeon.tar.gz")
    assert ROCR in exported(path, near="hip:0") and ROCR not in exported(path, near="cuda:0")


def under_mps(listed):
    """A built machine on which CUDA lists the GPUs with these numbers."""
    machine = build(gpus=4, opencl=False).load(env=MPS)
    data = [{"pci": str(machine.gpus[n].pci), "uuid": machine.gpus[n].uuid[4:]} for n in listed]
    return Machine(machine.source._replace(answers=(Answer("cuda", MPS, data),)))


def test_an_mps_daemon_that_renumbers_and_its_recording(tmp_path):
    topomap.record(saved := tmp_path / "m.tar.gz", machine := under_mps([3, 1]))
    for each in (machine, topomap.load(saved)):
        assert [worker.devices for worker in topomap.plan(each)] == [("gpu:3",), ("gpu:1",)]
    assert "alice" not in str(topomap.load(saved).env)


def test_an_mps_daemon_that_splits():
    decision = decided(under_mps([0, 0, 3]), role="workers", isolate=True)
    assert [b.placement.devices for b in decision.bindings] == [
        ("gpu:0.0",),
        ("gpu:0.1",),
        ("gpu:3",),
    ]
    assert decision.bindings[1].variables["CUDA_VISIBLE_DEVICES"] == "1"


def test_a_daemon_in_the_usual_place_makes_numbers_uncertain_until_cuda_is_asked(tmp_path):
    built = build(gpus=2, opencl=False)
    built.set("tmp/nvidia-mps/control", "")
    topomap.record(saved := tmp_path / "m.tar.gz", built.load())
    decision = decided(topomap.load(saved), near="cuda:0")
    assert "MPS" in next(iter(decision.warnings)).message and not decision.bindings[0].binds


@pytest.mark.parametrize(
    ("variable", "devices", "is_uncertain"),
    [
        ("HABANA_VISIBLE_MODULES=4,5", "accel:all", True),
        ("ASCEND_RT_VISIBLE_DEVICES=4,5", "ACCEL: all", True),
        ("HABANA_VISIBLE_DEVICES=all", "accel:all", False),
        ("HABANA_VISIBLE_MODULES=4,5", "accel:4,5", False),
    ],
)
def test_a_variable_that_selects_among_accelerators(variable, devices, is_uncertain):
    env = dict([variable.split("=")], LOCAL_RANK="1", LOCAL_WORLD_SIZE="2")
    machine = topomap.load(public_file("built/ascend.tar.gz"), env=env)
    decision = decided(machine, devices=devices)
    assert decision.bindings[0].binds != is_uncertain
    for warnings in (decision.warnings, topomap.plan(machine, devices=devices).warnings):
        assert ("numbering-uncertain" in [each.code for each in warnings]) == is_uncertain


@pytest.mark.parametrize(
    ("env", "gpu"),
    [
        ({}, "gpu:1"),
        ({"ZE_ENABLE_PCI_ID_DEVICE_ORDER": "1"}, "gpu:1"),
        ({"ZE_AFFINITY_MASK": "1"}, "gpu:0"),
    ],
)
def test_an_integrated_gpu_counts_only_where_pytorch_lists_it(env, gpu):
    machine = topomap.load(public_file("built/arc-and-integrated.tar.gz"), env=env)
    assert [worker.devices for worker in topomap.plan(machine)] == [(gpu,)]
    (selector,) = selectors_for(machine, SimpleNamespace(type="xpu", index=0))
    assert machine.device(selector).name == gpu
