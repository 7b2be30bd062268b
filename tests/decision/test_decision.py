"""The decision, given what is observed of a process."""

import pytest

import topomap
from tests.deciding import decided
from tests.helpers import CPU, NODE, PCI, SERVER
from topomap import CpuSet
from topomap.exports import export
from topomap.testing import build, stand_in

SERVER_OF_8 = build(threads_per_core=1, gpus=8, opencl=False)
TORCHRUN = {"LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2"}
SLURM = {"SLURM_LOCALID": "1", "SLURM_STEP_TASKS_PER_NODE": "2"}
ONE_GPU = {"CUDA_VISIBLE_DEVICES": "6"}


@pytest.mark.parametrize(
    ("launcher", "theirs", "expected"),
    [
        (TORCHRUN, ONE_GPU, True),
        (TORCHRUN, {}, False),
        (TORCHRUN, None, False),
        (SLURM, ONE_GPU, False),  # each task's may differ from the daemon's
    ],
)
def test_whether_ranks_see_the_same_gpu(launcher, theirs, expected):
    """Ranks that all see it divide its slice. Otherwise each is taken to have a GPU of its own."""
    machine = SERVER_OF_8.load(env=launcher | ONE_GPU)
    placement = decided(machine, {"launcher_env": theirs}, slice=True).bindings[0].placement
    assert len(placement.cpus) == (2 if expected else 4)


@pytest.mark.parametrize(
    ("env", "theirs", "expected"),
    [
        (TORCHRUN, "0-7", "4-7"),
        (TORCHRUN, "0-31", "0-7"),
        (SLURM, "0-31", "0-7"),
        (SLURM | {"SLURM_CPU_BIND_LIST": "0xff,0xff"}, "0-31", "4-7"),
    ],
)
def test_a_mask_that_is_not_the_launchers_is_the_ranks_own(env, theirs, expected):
    machine = SERVER_OF_8.load(env=env, allowed_cpus="0-7")
    (binding,) = decided(machine, {"launcher_mask": CpuSet(theirs)}, omp=True).bindings
    assert str(binding.placement.cpus) == expected


@pytest.mark.parametrize(
    ("options", "count"), [("--per-gpu", 1), ("--workers 3", 3), ("--workers 2 --near cuda:0", 2)]
)
def test_workers_start_unpinned_where_the_numbers_are_uncertain(cli, options, count):
    source = ("--from", SERVER, "--env", "CUDA_VISIBLE_DEVICES=MIG-1234")
    result = cli("run", "--dry-run", "--json", "--near", "cuda:0", *options.split(), *source).json
    assert [(w["rank"], w["cpus"]) for w in result["workers"]] == [
        (n, "0-255") for n in range(count)
    ]
    assert [warning["code"] for warning in result["warnings"]] == ["numbering-uncertain"]


def test_nothing_of_the_host_counts_for_a_recording(cli, monkeypatch):
    run = ("run", "--dry-run", "--json", "--from", SERVER, "--allowed-cpus", "0")
    ranks = ("--env", "LOCAL_RANK=0", "--env", "LOCAL_WORLD_SIZE=2")
    monkeypatch.setenv("OMP_PROC_BIND", "true")
    assert "OpenMP" not in cli(*run, *ranks).err
    assert "OpenMP" in cli(*run, *ranks, "--env", "OMP_PROC_BIND=true").err


def test_no_warning_sticks_to_a_machine():
    built = build(gpus=2).set(f"{NODE}/node2/meminfo", "Node 2 MemTotal: 9 kB")
    for node in range(3):
        built.set(f"{NODE}/node{node}/distance", "10 20 20")
    built.set(f"{CPU}/cpu0/cache/index0/size", "junk").set(f"{PCI}/0000:14:00.0/local_cpus", "1")
    with stand_in(built.load(env={"ROCR_VISIBLE_DEVICES": "0"})):
        machine = topomap.load()
        with (
            pytest.warns(topomap.TopomapWarning, match="no CPUs"),
            topomap.pinned("numa:2", machine=machine),
        ):
            export("rankfile", topomap.plan(machine, smt=False), None)
        _ = machine.caches, machine.devices
        assert {warning.code for warning in machine.warnings} == {
            "garbled-attribute",
            "firmware-conflict",
            "opencl-as-recorded",
        }
        with topomap.pinned(machine=machine, strict=True) as placement:
            assert placement.applied
        with pytest.raises(topomap.BindError, match="local_cpus says"):
            topomap.pin("mlx5_0", machine=machine, strict=True)


def test_what_is_wrong_with_the_gpus_concerns_only_a_placement_near_them():
    machine = build(gpus=2, hide_locality=True).load(env={"CUDA_VISIBLE_DEVICES": "0,9"})
    assert {w.code for w in decided(machine).warnings} == {"visibility", "locality-unknown"}
    assert not list(decided(machine, near="numa:0").warnings)


def test_a_wrong_name_is_an_error_even_beside_an_uncertain_one():
    machine = SERVER_OF_8.load(env={"CUDA_VISIBLE_DEVICES": "MIG-1234"})
    with pytest.raises(topomap.SelectorError, match="bogus"):
        decided(machine, devices="cuda:0,bogus", role="workers")
