"""The shares that `--follow` gives, and what its job exports."""

import itertools
import random

import pytest

from tests.decision.jobs import SHARED_5, Followed, Program, shell
from tests.helpers import SERVER, assert_disjoint
from topomap import CpuSet
from topomap.placement.closest import dealt
from topomap.testing import build


def test_the_job_keeps_its_cores_and_gets_no_thread_count():
    job = Followed(shell(CUDA_VISIBLE_DEVICES="5"), cores_per_worker=2, memory="bind", nic=True)
    assert (job.cpus, job.binding.memory) == ("16-31", None)
    assert job.env["TLLM_NUMA_AWARE_WORKER_AFFINITY"] == "0"
    worker = job.selects(5)
    assert (worker.cpus, worker.env["TOPOMAP_NIC"]) == ("16-17", "mlx5_2")
    assert "OMP_NUM_THREADS" not in job.env | worker.env
    assert worker.child().bind().placement == worker.placement


def test_a_gpu_that_is_not_the_jobs_gives_only_its_slice():
    job = Followed(shell(CUDA_VISIBLE_DEVICES="0,4"), cores_per_worker=4)
    assert job.selects(1).cpus == "4-7"


def test_a_slice_is_what_is_divided():
    job = Followed(shell(CUDA_VISIBLE_DEVICES="2,3"), slice=True)
    assert [job.selects(*gpus).cpus for gpus in ([2], [3], [2, 3])] == ["8-11", "12-15", "8-15"]


def test_reserved_cores_are_taken_once():
    job = Followed(Program(build(gpus=2, cores_per_node=4).load()), reserve="1/numa", smt=False)
    assert (job.cpus, job.selects(1).cpus) == ("1-3,5-7,9-11,13-15", "5-7")


@pytest.mark.parametrize("outside", [False, True])
@pytest.mark.parametrize("seed", range(20))
def test_ranks_get_cores_of_their_own_in_any_order(seed, outside):
    rng = random.Random(seed)
    size = rng.choice([2, 3, 4, 6, 8, 16])
    gpus = rng.sample(range(8), min(size, 8))
    if size == 16:
        gpus = rng.choice([gpus * 2, list(itertools.chain(*zip(gpus, gpus, strict=True)))])
    ranks = []
    for rank, gpu in enumerate(gpus):
        job = Followed(shell().rank(rank, size) if outside else shell(), slice=True)
        ranks.append(job.selects(gpu, process=job.rank(rank, size)).placement)
    assert_disjoint([rank.cpus for rank in ranks], size)
    least = 4 // -(-size // 8)
    assert all(rank.fit == "local" and len(rank.cpus) >= least for rank in ranks)


@pytest.mark.parametrize("gpus", [2, 3, 4, 8])
def test_more_ranks_than_gpus_in_blocks_or_in_turn(gpus):
    for size in range(gpus, 5 * gpus):
        turns = dealt(size, -(-size // gpus), gpus)
        assert len({(rank % gpus, turn) for rank, turn in enumerate(turns)}) == size
        assert len({(rank * gpus // size, turn) for rank, turn in enumerate(turns)}) == size


def test_a_slurm_task_with_its_own_gpus_is_one_job():
    task = {"SLURM_LOCALID": "0", "SLURM_STEP_TASKS_PER_NODE": "1"}
    job = Followed(shell(**task), slice=True)
    assert [job.selects(gpu).cpus for gpu in (0, 7)] == ["0-3", "28-31"]
    job = Followed(
        shell(**task | {"SLURM_STEP_TASKS_PER_NODE": "8"}, CUDA_VISIBLE_DEVICES="4"), slice=True
    )
    assert job.selects(4).cpus == "16-19"


def test_the_command(cli, refused):
    run = ("run", "--dry-run", "--follow", "--from", SERVER)
    assert "on selecting gpu:7: CPUs 112-127,240-255" in cli(*run, "--slice").out
    shares = cli(*run, "--json", "--cores-per-worker", 2, "--no-smt").json["shares"]
    assert [share["cpus"] for share in shares[::4]] == ["0-1", "64-65"]
    workers = cli(*run, "--json", "--per-gpu").json["workers"]
    assert len(workers) == 8 and not any("OMP_NUM_THREADS" in w["env"] for w in workers)
    assert "PYTHONPATH" not in cli(*run, "--env", "TOPOMAP_DISABLE=1").out
    assert "only 128 may be used" in refused(*run, "--cores-per-worker", 129, status=125)
    assert "--omp" in refused(*run, "--omp", status=125)


def test_pin_names_follow_to_a_lightning_rank():
    lightning = {"LOCAL_RANK": "1", "NODE_RANK": "0", "WORLD_SIZE": "2"}
    (warning,) = shell(**lightning).bind().warnings
    assert "Lightning" in warning.message and "follow()" in warning.message
    assert not list(shell(**lightning).bind(near="gpu:5").warnings)
    assert not list(shell(**lightning, LOCAL_WORLD_SIZE="2").bind().warnings)


@pytest.mark.parametrize(
    ("request_", "follows"),
    [
        pytest.param({"before_start": True}, True, id="a plain run"),
        pytest.param({"before_start": True, "smt": False}, False, id="run with an option"),
        pytest.param({"before_start": True, "memory": "bind"}, True, id="run with only a policy"),
        pytest.param({"smt": False}, True, id="pin with an option"),
        pytest.param({"near": "gpu:1"}, False, id="pin with a target"),
        pytest.param({"devices": "gpu:1"}, False, id="pin with devices"),
    ],
)
def test_what_is_asked_for_explicitly_ends_following(request_, follows):
    assert ("TOPOMAP_FOLLOW" in Followed(shell()).child().bind(**request_).env) == follows


def narrowed(mask):
    return {"mask": CpuSet(mask), "found": CpuSet(mask)}


@pytest.mark.parametrize(
    ("mask", "env", "expected", "shared"),
    [
        pytest.param("16-31", {}, SHARED_5, True, id="its share is within the mask"),
        pytest.param("0-1,16-17,24-25", {}, "16-17,24-25", True, id="the part near its GPU"),
        pytest.param("2-3", {}, "2-3", True, id="all of a far mask"),
        pytest.param("0", {"OMP_PROC_BIND": "true"}, SHARED_5, True, id="OpenMP's first place"),
        pytest.param("0-15", {"OMP_PLACES": "sockets"}, SHARED_5, True, id="a wide place"),
        pytest.param("3", {"OMP_PLACES": "{3},{4}"}, SHARED_5, True, id="a listed place"),
        pytest.param("17", {"OMP_PROC_BIND": "true"}, "17", True, id="no place of OpenMP's"),
    ],
)
def test_a_follower_that_something_else_has_narrowed(mask, env, expected, shared):
    job = Followed(shell())
    worker = job.selects(5, process=job.child(**env), **narrowed(mask))
    assert (worker.cpus, worker.placement.shared) == (expected, shared)


def test_a_trainer_keeps_the_jobs_cores_until_it_selects_another_gpu():
    alone = {"by_multiprocessing": False}
    for job in (Followed(shell()), Followed(shell(TOPOMAP_OPTIONS="--cores-per-worker 4"))):
        assert job.selects(0, **alone).cpus == "0-31"
    job, shared_0 = Followed(shell()), "0-6,8-10,12-14"
    assert job.selects(0, 4, **alone).cpus == f"{shared_0},16-22,24-26,28-30"
    assert job.selects(0).cpus == job.selects(0, process=job.rank(0, 8), **alone).cpus == shared_0
    assert Followed(shell(), memory="bind").selects(0, **alone).cpus == shared_0
    assert job.selects(5, process=job.child(CUDA_VISIBLE_DEVICES="5"), **alone).cpus == SHARED_5


@pytest.mark.parametrize(
    ("options", "value"), [({}, None), ({"memory": "bind"}, "0"), ({"memory_nodes": "0"}, "0")]
)
def test_sglangs_binding_is_left_on_unless_it_would_undo_a_policy(options, value):
    job = Followed(shell(), **options)
    assert (
        job.env.get("SGLANG_AUTO_NUMA_BIND")
        == job.selects(1).env.get("SGLANG_AUTO_NUMA_BIND")
        == value
    )
    assert len(list(Followed(shell(SGLANG_AUTO_NUMA_BIND="1"), **options).warnings)) == bool(value)
