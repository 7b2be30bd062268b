"""A share stays a share. Each process here is a decision, applied by an applier that records."""

import random

import pytest

import topomap
from tests.decision.jobs import RUN, SERVER, SHARED_5, Program, shell
from tests.helpers import assert_disjoint
from tests.placement.machines import generate
from topomap import CpuSet
from topomap.decision.moves import new_cpus
from topomap.processes.inspection import Process
from topomap.testing import build


def rank_5():
    return shell().rank(5, 8).bind()


def test_ranks_divide_a_slice():
    job = shell(CUDA_VISIBLE_DEVICES="2,3").bind(slice=True, **RUN)
    assert job.cpus == "8-15"
    assert [job.task(n, 4).bind().cpus for n in range(4)] == ["8-9", "10-11", "12-13", "14-15"]
    assert job.child(CUDA_VISIBLE_DEVICES="3").bind(slice=True).cpus == "12-15"


def test_ranks_divide_a_slices_gpus():
    job = shell().bind(slice=True, devices="gpu:4,gpu:5", **RUN)
    assert job.rank(1, 2).bind().placement.device_indices == (5,)


def test_rebind_goes_back_to_the_share_and_no_further():
    job = shell(CUDA_VISIBLE_DEVICES="2,3").bind(slice=True, **RUN)
    for mask, launchers in (("8", "8"), ("1", "8-15")):  # by OpenMP in the launcher; by mpirun
        observed = {"mask": CpuSet(mask), "found": CpuSet(mask), "launcher_mask": CpuSet(launchers)}
        assert job.task(1, 2).bind(observed, rebind=True).cpus == "12-15"


def test_variables_from_another_machine_confine_nothing():
    job = shell(CUDA_VISIBLE_DEVICES="2,3").bind(slice=True, **RUN)
    assert job.task(1, 2).bind({"mask": CpuSet("0-31")}).cpus == "8-15"


@pytest.mark.parametrize(
    ("request_", "expected"),
    [
        pytest.param({}, SHARED_5, id="no arguments"),
        pytest.param({"rank": 0, "size": 2}, "20-21", id="the first of two"),
        pytest.param({"rank": 1, "size": 2}, "22-23", id="the second of two"),
        pytest.param({"rank": 5, "size": 8}, "22", id="the rank's own numbers"),
        pytest.param({"rank": 3}, SHARED_5, id="only a rank"),
        pytest.param({"size": 8}, SHARED_5, id="only a size"),
        pytest.param({"cores_per_worker": 1}, "20", id="one core"),
        pytest.param({"near": "cuda:5"}, SHARED_5, id="near its GPU"),
        pytest.param({"near": "numa:1"}, SHARED_5, id="near its node"),
        pytest.param({"slice": True}, "20-23", id="a slice"),
        pytest.param({"near": "cpu:21"}, "21", id="a CPU in its slice"),
        pytest.param({"near": "cpu:2"}, "2", id="a CPU elsewhere"),
        pytest.param({"near": "cuda:2"}, "0-2,4-6,8-14", id="another GPU"),
    ],
)
def test_a_ranks_data_loader(request_, expected):
    assert rank_5().child().bind(**request_).cpus == expected


def test_a_pool_divides_its_ranks_share():
    bindings = rank_5().decide(role="workers", size=2, **RUN).bindings
    assert [(str(b.placement.cpus), b.placement.devices) for b in bindings] == [
        ("20-21", ("gpu:5",)),
        ("22-23", ("gpu:5",)),
    ]


def test_a_process_replaces_its_own_pin_but_not_what_run_gave_it():
    assert rank_5().bind(rank=0, size=2).cpus == "0-7"
    assert shell().rank(5, 8).bind(**RUN).bind(rank=0, size=2).bind(rank=1, size=2).cpus == "22-23"


def test_peers():
    first = shell().bind(rank=0, size=8)
    assert first.child().bind(rank=5, size=8).cpus == "20-23"
    assert first.rank(5, 8).bind().cpus == SHARED_5
    assert first.child().bind(rank=1, size=2).cpus == "2-3"
    assert len(first.decide(role="workers", **RUN).bindings) == 8


def test_only_a_rank_0_has_peers():
    second = shell(CUDA_VISIBLE_DEVICES="0,4").bind(rank=1, size=2)
    assert second.child().bind(rank=0, size=2).cpus == "16-23"
    pool = second.decide(role="workers", size=2, **RUN).bindings
    assert [str(each.placement.cpus) for each in pool] == ["16-23", "24-31"]


def test_lightnings_peers_have_no_size():
    for first in (shell().bind(rank=0, size=8), shell(LOCAL_RANK="0").bind()):
        assert first.child(LOCAL_RANK="5").bind().cpus == SHARED_5
    assert shell().rank(0, 2).bind().rank(1, 4).bind(slice=True).cpus == "1"


def test_a_rank_that_is_said_again_keeps_its_share():
    task = shell(SLURM_LOCALID="5", SLURM_STEP_TASKS_PER_NODE="8").bind(**RUN)
    assert task.rank(5, 8).bind().cpus == task.child(LOCAL_RANK="5").bind().cpus == "20-23"
    assert task.rank(5, 8).child(TORCHELASTIC_RUN_ID="x").bind(slice=True).cpus == "22"
    assert task.child().bind(rank=5, size=8).cpus == "22"
    assert task.bind(rank=5, size=8).cpus == "20-23"


def test_one_flux_task_a_node_holds_no_share():
    task = shell(FLUX_TASK_LOCAL_ID="0", FLUX_JOB_NNODES="2", FLUX_JOB_SIZE="2").bind(**RUN)
    assert task.rank(5, 8).bind().cpus == SHARED_5


def test_another_gpu_is_planned_from_the_nearest_placement_that_has_it():
    job = shell().bind(slice=True, devices="gpu:2,gpu:3", **RUN)
    rank = job.child().bind(rank=0, size=2)
    assert (rank.cpus, rank.child().bind(near="gpu:3").cpus) == ("8-11", "8-15")
    assert rank.child().bind(near="gpu:7").cpus == "16-31"
    assert rank.child(CUDA_VISIBLE_DEVICES="7").bind().cpus == "16-31"


def test_an_inner_launcher_counts_even_if_the_outer_one_ranks_higher():
    inner = rank_5().child(OMPI_COMM_WORLD_LOCAL_RANK="1", OMPI_COMM_WORLD_LOCAL_SIZE="2")
    assert inner.bind().cpus == "22-23"
    assert rank_5().child(TORCHELASTIC_RUN_ID="none").bind(slice=True).cpus == "22"


def test_a_whole_jobs_placement_confines_nothing():
    assert shell().bind(near="gpu:0", **RUN).child().bind(near="gpu:7").cpus == "16-31"


def test_topomap_replaces_its_own_thread_count_and_keeps_the_users():
    name, outer = "TOPOMAP_THREADS", shell().bind(near="numa:0", **RUN)
    assert outer.env[name] == "16"
    assert outer.decide(role="workers", **RUN).bindings[0].variables[name] == "4"
    assert outer.rank(1, 8).bind().env[name] == "4"
    assert name not in outer.child().bind(smt=False, **RUN).env
    assert outer.rank(1, 8).child(**{name: "3"}).bind(**RUN).env[name] == "3"


def test_a_shares_part_of_a_quota_is_what_is_divided():
    built = build(gpus=2).set("proc/self/cgroup", "0::/").set("sys/fs/cgroup/cpu.max", "800 100")
    rank = Program(built.load()).rank(0, 2).bind()
    assert (rank.placement.threads, rank.child().bind(rank=0, size=2).placement.threads) == (4, 2)


@pytest.mark.parametrize(
    ("visible", "gpu", "verdict", "expected"),
    [("2,3", 3, "local", "12-15"), ("3,4", 4, "unpinned", "16-19"), ("2,3", 7, "remote", "16-31")],
)
def test_moving_a_sliced_jobs_process_divides_the_slice(visible, gpu, verdict, expected):
    job = shell(CUDA_VISIBLE_DEVICES=visible).bind(slice=True, **RUN)
    machine = SERVER.load()
    process = Process(
        9, "", "", (machine.gpus[gpu],), job.placement.cpus, {}, {}, verdict, (), False
    )
    assert str(new_cpus(machine, process, machine.cpus, job.env)) == expected


LAUNCHERS = [
    ("OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"),
    ("LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    ("MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
]


@pytest.mark.parametrize("seed", range(150))
def test_whole_situations(seed):
    """A machine with a cpuset and variables, and up to three generations of launchers on it."""
    rng = random.Random(seed)
    parent = Program(machine := generate(rng))
    limit, gpus = None, set()
    if rng.random() < 0.5:
        sliced = rng.random() < 0.6
        parent.bind(slice=sliced, **RUN)
        if sliced and parent.placement.applied:
            limit, gpus = parent.placement.cpus, set(parent.placement.devices)
    for names in rng.sample(LAUNCHERS, rng.randint(1, 3)):
        size, by_run = rng.randint(2, 5), rng.choice([{}, RUN])
        seen = {"launcher_env": parent.env}
        ranks = [
            parent.child(**dict(zip(names, (str(n), str(size)), strict=True))).bind(seen, **by_run)
            for n in range(size)
        ]
        usable = limit or machine.allowed_cpus - machine.isolated_cpus or machine.allowed_cpus
        cores = sum(bool(core & usable) for core in machine.cores)
        if size <= cores and not any(rank.placement.shared for rank in ranks):
            assert_disjoint([rank.placement.cpus for rank in ranks], size)
        for rank in ranks:
            placement = rank.placement
            assert placement.applied and placement.cpus and placement.cpus <= usable
            assert not limit or set(placement.devices) <= gpus
            near = CpuSet().union(*(machine.device(name).cpus for name in placement.devices))
            near = near.union(*(core for core in machine.cores if core & near))
            assert placement.fit != "local" or placement.cpus <= near
            assert (placement.fit == "remote") == ("remote" in [w.code for w in rank.warnings])
            assert rank.child().bind().placement == placement
            if "TOPOMAP_THREADS" in rank.env:
                assert int(rank.env["TOPOMAP_THREADS"]) <= len(placement.cpus)
        if not limit and machine.catalog.visible and "MPI" in names[0]:
            assert [rank.placement.cpus for rank in ranks] == [
                w.cpus for w in topomap.plan(machine, size)
            ]
        parent = rng.choice(ranks)
        limit, gpus = parent.placement.cpus, set(parent.placement.devices)


def test_frameworks_are_switched_off_around_a_whole_job_inside_a_share():
    job = shell(CUDA_VISIBLE_DEVICES="2,3").bind(slice=True, **RUN)
    inner = job.child().bind(smt=False, **RUN)
    assert inner.placement.devices == ("gpu:2", "gpu:3")
    assert inner.env["TLLM_NUMA_AWARE_WORKER_AFFINITY"] == inner.env["SGLANG_AUTO_NUMA_BIND"] == "0"
