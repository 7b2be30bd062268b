"""Each launcher's variables, on a built machine. Real launchers are in tests/binding."""

import pytest

from topomap.environ.launchers import read_rank
from topomap.testing import build

TORCHRUN = "LOCAL_RANK=5 LOCAL_WORLD_SIZE=8"
BOUND = "OMPI_COMM_WORLD_LOCAL_RANK=5 OMPI_COMM_WORLD_LOCAL_SIZE=8 OMPI_MCA_orte_bound_at_launch=1"
SLURM = "SLURM_LOCALID=5 SLURM_NODEID=3 SLURM_STEP_TASKS_PER_NODE=2(x3),8"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    return build(threads_per_core=1, gpus=8).write(tmp_path_factory.mktemp("m") / "m.tar.gz")


@pytest.fixture
def share(cli, server):
    def run(variables, *options, source=server):
        env = [word for setting in variables.split() for word in ("--env", setting)]
        document = cli("run", "--dry-run", "--json", "--from", source, *env, *options).json
        return document["workers"][0] | {"warnings": [w["message"] for w in document["warnings"]]}

    return run


@pytest.mark.parametrize(
    "variables",
    [
        pytest.param(TORCHRUN, id="torchrun"),
        pytest.param(SLURM, id="Slurm"),
        pytest.param("OMPI_COMM_WORLD_LOCAL_RANK=5 OMPI_COMM_WORLD_LOCAL_SIZE=8", id="Open MPI"),
        pytest.param("MPI_LOCALRANKID=5 MPI_LOCALNRANKS=8", id="MPICH"),
        pytest.param("MV2_COMM_WORLD_LOCAL_RANK=5 MV2_COMM_WORLD_LOCAL_SIZE=8", id="MVAPICH2"),
        pytest.param("MVP_COMM_WORLD_LOCAL_RANK=5 MVP_COMM_WORLD_LOCAL_SIZE=8", id="MVAPICH"),
        pytest.param(
            "FLUX_TASK_LOCAL_ID=5 MPI_LOCALRANKID=0 MPI_LOCALNRANKS=1",
            id="Flux beside MPICH's lone rank",
        ),
        pytest.param(
            "FLUX_TASK_LOCAL_ID=5 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2",
            id="Flux beside MPICH's other numbers",
        ),
        pytest.param(
            "FLUX_TASK_LOCAL_ID=0 FLUX_JOB_SIZE=2 FLUX_JOB_NNODES=2 "
            "MPI_LOCALRANKID=5 MPI_LOCALNRANKS=8",
            id="MPICH within a Flux task",
        ),
        pytest.param(f"{SLURM} LOCAL_RANK=0", id="Slurm beside a stray LOCAL_RANK"),
        pytest.param(
            f"{SLURM} LOCAL_RANK=0 LOCAL_WORLD_SIZE=1", id="Slurm beside a lone torchrun rank"
        ),
        pytest.param(
            "FLUX_TASK_LOCAL_ID=0 FLUX_JOB_SIZE=2 FLUX_JOB_NNODES=1 "
            "OMPI_COMM_WORLD_LOCAL_RANK=5 OMPI_COMM_WORLD_LOCAL_SIZE=8",
            id="Open MPI within one of several Flux tasks",
        ),
        pytest.param("HOROVOD_LOCAL_RANK=5 HOROVOD_LOCAL_SIZE=8", id="Horovod"),
        pytest.param("PALS_LOCAL_RANKID=5 PALS_LOCAL_SIZE=8", id="PALS"),
        pytest.param("FLUX_TASK_LOCAL_ID=5", id="Flux without a size"),
        pytest.param("LOCAL_RANK=5", id="torchrun without a size"),
        pytest.param(
            f"{TORCHRUN} SLURM_LOCALID=0 SLURM_STEP_TASKS_PER_NODE=1",
            id="torchrun within a Slurm task",
        ),
        pytest.param(
            f"{TORCHRUN} OMPI_COMM_WORLD_LOCAL_RANK=0 OMPI_MCA_orte_bound_at_launch=1",
            id="torchrun within a bound Open MPI rank",
        ),
        pytest.param(
            f"{SLURM} SLURM_CPU_BIND_LIST=0xFFFFFFFF,0xFFFFFFFF",
            id="Slurm binds every task to all CPUs",
        ),
    ],
)
def test_a_rank_takes_its_share(share, variables):
    is_torchrun = variables.startswith(("LOCAL_RANK", "HOROVOD"))  # These share unless they ask.
    assert share(variables)["shared"] == is_torchrun
    worker = share(variables, "--slice") if is_torchrun else share(variables)
    assert (worker["cpus"], worker["shared"], worker["warnings"]) == ("20-23", False, [])
    assert worker["env"] == {
        "TOPOMAP_DEVICE": "0000:34:00.0",
        "TOPOMAP_DEVICE_INDEX": "5",
        "TOPOMAP_THREADS": "4",
        "TLLM_NUMA_AWARE_WORKER_AFFINITY": "0",
        "SGLANG_AUTO_NUMA_BIND": "0",
        "OMPI_MCA_hwloc_base_binding_policy": "none",
        "OMPI_MCA_rmaps_base_inherit": "1",
        "PRTE_MCA_hwloc_default_binding_policy": "none",
        "POCL_MAX_PTHREAD_COUNT": "4",
    }


@pytest.mark.parametrize("variables", ["", "SLURM_LOCALID=0", "LOCAL_RANK=-1"])
def test_without_a_launcher_it_is_near_all_the_visible_gpus(share, variables):
    worker = share(f"{variables} CUDA_VISIBLE_DEVICES=6,7")
    assert (worker["cpus"], worker["devices"]) == ("16-31", ["gpu:6", "gpu:7"])
    assert worker["env"].keys().isdisjoint({"OMP_NUM_THREADS", "TOPOMAP_THREADS"})


@pytest.mark.parametrize(
    "variables", ["CUDA_VISIBLE_DEVICES=", "CUDA_VISIBLE_DEVICES=MIG-1234", "LOCAL_RANK=x"]
)
def test_nothing_changes_without_a_certain_gpu(share, variables):
    worker = share(variables)
    assert worker["reason"].startswith("not pinned") and worker["env"].keys() <= {"TOPOMAP_THREADS"}


@pytest.mark.parametrize(
    ("mask", "cpus", "warning"),
    [("8-23", "16-23", None), ("0-15", "0-15", "far from gpu:5"), ("17", "17", "one core")],
)
def test_a_launchers_mask_is_not_divided(share, mask, cpus, warning):
    worker = share(BOUND, "--allowed-cpus", mask)
    assert worker["cpus"] == cpus and len(worker["warnings"]) == bool(warning)
    assert all(warning in text and "--bind-to none" in text for text in worker["warnings"])
    assert share(BOUND, "--allowed-cpus", mask, "--rebind")["cpus"] == "20-23"
    assert share(BOUND, "--allowed-cpus", mask, "--slice")["cpus"] == cpus


def test_an_uncertain_rank_is_not_pinned_but_keeps_its_index(share, tmp_path):
    mixed = build(gpus=8).set("sys/bus/pci/devices/0000:13:00.0/device", "0x1eb8")
    worker = share(TORCHRUN, source=mixed.write(tmp_path / "m.tar.gz"))
    assert (worker["devices"], worker["cpus"]) == (["cuda:5"], "0-63")
    assert worker["env"] == {"TOPOMAP_DEVICE_INDEX": "5", "TOPOMAP_THREADS": "4"}
    assert "uncertain" in worker["warnings"][0]


@pytest.mark.parametrize("launcher", [SLURM, ""], ids=["srun", "ray"])
def test_a_rank_that_sees_only_its_own_gpu(share, launcher):
    worker = share(f"{launcher} CUDA_VISIBLE_DEVICES=6")
    cpus = "16-18,20-22,24-30" if launcher else "16-31"
    assert (worker["devices"], worker["cpus"], worker["shared"]) == (["gpu:6"], cpus, True)
    worker = share(f"{launcher} CUDA_VISIBLE_DEVICES=6", "--slice")
    assert (worker["cpus"], worker["shared"]) == ("24-27", False)


def test_naming_a_gpu_under_a_launcher(share):
    assert share(TORCHRUN, "--near", "cuda:5")["cpus"] == "16-18,20-26,28-30"
    assert share(TORCHRUN, "--near", "cuda:2", "--slice")["cpus"] == "8-11"
    assert share(TORCHRUN, "--near", "numa:0")["cpus"] == "10-11"


def test_omp_threads_respect_the_quota_and_the_user(share, tmp_path):
    built = build(gpus=8).set("proc/self/cgroup", "0::/").set("sys/fs/cgroup/cpu.max", "1700 100")
    assert share(TORCHRUN, source=built.write(tmp_path / "m"))["env"]["OMP_NUM_THREADS"] == "2"
    assert "OMP_NUM_THREADS" not in share(f"{TORCHRUN} OMP_NUM_THREADS=1")["env"]


def test_nic_variables(share):
    env = share(TORCHRUN, "--nic")["env"]
    assert (env["TOPOMAP_NIC"], env["UCX_NET_DEVICES"]) == ("mlx5_2", "mlx5_2:1")


@pytest.mark.parametrize(
    ("vendor", "before", "after"),
    [
        ("nvidia", "", {"CUDA_VISIBLE_DEVICES": "1"}),
        ("nvidia", "CUDA_VISIBLE_DEVICES=GPU-a3,GPU-a2", {"CUDA_VISIBLE_DEVICES": "GPU-a2"}),
        (
            "amd",
            "ROCR_VISIBLE_DEVICES=1,2,3 HIP_VISIBLE_DEVICES=0,2",
            {"ROCR_VISIBLE_DEVICES": "3", "HIP_VISIBLE_DEVICES": "0"},
        ),
    ],
)
def test_isolation_leaves_the_same_gpu_as_device_0(share, tmp_path, vendor, before, after):
    built = build(gpus=4, vendor=vendor)
    source = built.write(tmp_path / "m.tar.gz")
    worker = share(f"LOCAL_RANK=1 LOCAL_WORLD_SIZE=2 {before}", "--isolate", source=source)
    assert after.items() <= worker["env"].items() and worker["env"]["TOPOMAP_DEVICE_INDEX"] == "0"
    assert [gpu.name for gpu in built.load(env=after).gpus if gpu.visible] == worker["devices"]


@pytest.mark.parametrize("step", ["4294967291", "4294967290", "batch"])
def test_a_batch_script_is_no_slurm_task(share, step):
    # It inherits the counts of a step that submitted it.
    assert len(share(f"{SLURM} SLURM_STEP_ID={step}")["devices"]) == 8
    assert share(f"{SLURM} SLURM_STEP_ID=7")["devices"] == ["gpu:5"]


@pytest.mark.parametrize("setting", ["SLURM_GPUS_PER_TASK=2", "SLURM_GPUS_PER_TASK=h100:2"])
def test_a_task_keeps_all_the_gpus_that_slurm_gave_it(share, setting):
    assert share(f"{SLURM} {setting} CUDA_VISIBLE_DEVICES=6,7")["devices"] == ["gpu:6", "gpu:7"]
    assert share(f"{SLURM} {setting} CUDA_VISIBLE_DEVICES=5,6,7")["devices"] == ["gpu:7"]
    assert share(f"{SLURM} CUDA_VISIBLE_DEVICES=6,7")["devices"] == ["gpu:7"]


def test_ranks_that_name_their_gpus_in_reverse_get_a_share_each(share):
    def cpus(rank):
        variables = f"LOCAL_RANK={rank} LOCAL_WORLD_SIZE=4 CUDA_VISIBLE_DEVICES=0,7"
        return share(variables, "--near", f"cuda:{1 - rank % 2}", "--slice")["cpus"]

    assert [cpus(rank) for rank in range(4)] == ["28-29", "2-3", "30-31", "0-1"]


@pytest.mark.parametrize("launcher", ["LOCAL_RANK", "FLUX_TASK_LOCAL_ID"])
def test_a_rank_beyond_the_gpus_is_shared_where_the_number_of_ranks_is_unknown(share, launcher):
    worker = share(f"{launcher}=13")
    assert (worker["devices"], worker["cpus"], worker["shared"]) == (
        ["gpu:5"],
        "16-18,20-26,28-30",
        True,
    )


@pytest.mark.parametrize(
    ("variables", "options", "advised"),
    [
        pytest.param(SLURM, "", True, id="each of 8 tasks starts them"),
        pytest.param(BOUND, "--allowed-cpus 8-23", True, id="bound ranks with the same GPUs"),
        pytest.param(f"{SLURM} CUDA_VISIBLE_DEVICES=5", "", True, id="own GPUs, the same cores"),
        pytest.param(f"{SLURM} CUDA_VISIBLE_DEVICES=5", "--slice", False, id="own GPUs and cores"),
        pytest.param(
            f"{SLURM} CUDA_VISIBLE_DEVICES=5", "--slice --allowed-cpus 16-31", True, id="one cpuset"
        ),
        pytest.param("SLURM_LOCALID=0 SLURM_STEP_TASKS_PER_NODE=1", "", False, id="the only task"),
    ],
)
def test_workers_within_a_rank(share, variables, options, advised):
    warnings = share(variables, "--strict", "--workers", "8", *options.split())["warnings"]
    assert ["64 processes" in text for text in warnings] == [True] * advised


def test_the_workers_that_an_mpi_rank_starts_have_their_own_numbers():
    """There are as many as there are MPI ranks, so the first could pass for a constant."""
    outer = {"OMPI_COMM_WORLD_LOCAL_RANK": "1", "OMPI_COMM_WORLD_LOCAL_SIZE": "2"}
    workers = [outer | {"LOCAL_RANK": rank, "LOCAL_WORLD_SIZE": "2"} for rank in "01"]
    assert [read_rank(env).rank for env in workers] == [0, 1]
