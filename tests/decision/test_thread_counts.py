"""Which thread counts are exported, and how a CPU quota is divided."""

import random

import pytest

import topomap
from tests.decision.jobs import RUN, Followed, Program
from tests.helpers import public_file
from topomap.decision.threads import COUNT_NAMES
from topomap.testing import build

RANK = {"LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2"}
SHORT_NAMES = {name: name.partition("_")[0] for name in COUNT_NAMES}


def machine(quota=None, **shape):
    """Built: by default one GPU, and 8 cores with one CPU each."""
    shape = {"gpus": 1, "packages": 1, "cores_per_node": 8, "threads_per_core": 1} | shape
    built = build(opencl=False, **shape)
    if quota:
        built.set("proc/self/cgroup", "0::/").set("sys/fs/cgroup/cpu.max", f"{quota * 100:g} 100")
    return built


def counts(env):
    return " ".join(f"{short}={env[name]}" for name, short in SHORT_NAMES.items() if env.get(name))


def codes(process):
    return [warning.code for warning in process.warnings]


ROWS = {  # the machine, the variables and the request; then the counts in the environment
    "the whole machine": (machine(), {}, RUN, "TOPOMAP=8"),
    "two threads a core": (machine(threads_per_core=2), {}, RUN, "TOPOMAP=8"),
    "no GPU": (machine(gpus=0), {}, RUN, "TOPOMAP=8"),
    "a lone worker, narrowed": (machine(), {}, RUN | {"cores_per_worker": 2}, "TOPOMAP=2 POCL=2"),
    "a lone worker that sees one of two GPUs": (
        machine(gpus=2),
        {"CUDA_VISIBLE_DEVICES": "1"},
        RUN,
        "TOPOMAP=8",
    ),
    "a rank with its own cores": (machine(), {}, RUN | {"rank": 1, "size": 2}, "TOPOMAP=4 POCL=4"),
    "ranks that share CPUs": (
        machine(),
        {},
        RUN | {"rank": 1, "size": 16},
        "TOPOMAP=1 OMP=1 POCL=1",
    ),
    "--omp": (machine(threads_per_core=2), {}, RUN | {"omp": True}, "TOPOMAP=8 OMP=8"),
    "a quota": (machine(4), {}, RUN, "TOPOMAP=4 MKL=4 POCL=4"),
    "a quota and no GPU": (machine(4, gpus=0), {}, RUN, "TOPOMAP=4 MKL=4 POCL=4"),
    "a quota that the mask cannot use up": (machine(8), {}, RUN, "TOPOMAP=8"),
    "a quota between cores and CPUs": (
        machine(12, threads_per_core=2),
        {},
        RUN,
        "TOPOMAP=8 MKL=8 POCL=8",
    ),
    "a quota below one CPU": (machine(0.5), {}, RUN, "TOPOMAP=1 MKL=1 POCL=1"),
    "a rank under a quota": (machine(4), RANK, RUN, "TOPOMAP=2 OMP=2 POCL=2"),
    "the same by pin()": (machine(4), RANK, {}, "OMP=2 POCL=2"),
    "a launcher under a quota": (machine(4, gpus=2), {}, RUN, ""),
    "the user's OpenMP count": (
        machine(4),
        {"OMP_NUM_THREADS": "3"},
        RUN,
        "TOPOMAP=4 OMP=3 POCL=4",
    ),
    "the user's MKL count": (
        machine(4),
        RANK | {"MKL_NUM_THREADS": "1"},
        RUN,
        "TOPOMAP=2 MKL=1 POCL=2",
    ),
    "disabled": (machine(4), RANK | {"TOPOMAP_DISABLE": "1"}, RUN, "TOPOMAP=4"),
}


@pytest.mark.parametrize(("built", "env", "asked", "expected"), ROWS.values(), ids=ROWS)
def test_what_is_exported(built, env, asked, expected):
    process = Program(built.load(env=env)).bind(**asked)
    assert (counts(process.env), codes(process)) == (expected, [])


def test_off_x86_pytorch_is_told_of_a_narrowed_mask():
    arm = machine().set("proc/cpuinfo", "processor\t: 0\nCPU implementer\t: 0x41").load()
    assert counts(Program(arm).bind(**RUN).env) == "TOPOMAP=8"
    assert counts(Program(arm).bind(rank=0, size=2, **RUN).env) == "TOPOMAP=4 MKL=4 POCL=4"


def test_a_rank_takes_back_the_count_that_its_launcher_was_given():
    launcher = Program(machine(4).load()).bind(**RUN)
    assert counts(launcher.rank(1, 2).bind().env) == "TOPOMAP=2 OMP=2 POCL=2"


def test_a_follower_gets_no_count_but_its_part_of_the_quota():
    job = Followed(Program(machine(4, gpus=2).load()))
    worker = job.selects(1, process=job.rank(1, 2))
    assert (
        counts(worker.env),
        worker.placement.threads,
        worker.binding.mask_overstates_threads,
    ) == ("", 2, True)


def test_a_frameworks_count_is_lowered_to_the_quota():
    job = Followed(Program(machine(2, gpus=2).load()))
    assert counts(job.selects(1, process=job.child(OMP_NUM_THREADS="4")).env) == "OMP=1"


def test_a_second_pin_still_knows_of_the_quota():
    worker = Program(machine(4).load()).bind(**RUN)
    assert worker.bind().binding.mask_overstates_threads


@pytest.mark.parametrize(
    ("flags", "visible", "threads"),
    [
        pytest.param("--slice", "3", [2], id="a slice of one GPU"),
        pytest.param("--slice", "2,3", [4], id="a slice of two"),
        pytest.param("--slice --per-gpu", "2,3", [2, 2], id="a worker for each of two"),
        pytest.param("--slice --workers 2", "3", [1, 1], id="two workers on one"),
        pytest.param("--pick 2", "0,1,2,3", [4], id="two picked"),
        pytest.param("", "3", [16], id="no slice"),
    ],
)
def test_the_gpus_that_a_container_may_open_divide_its_quota(cli, flags, visible, threads):
    pod = public_file("built/pod-8-gpus-quota-16.tar.gz")
    words = (*flags.split(), "--json", "--from", pod, "--env", f"CUDA_VISIBLE_DEVICES={visible}")
    assert [w["threads"] for w in cli("run", "--dry-run", *words).json["workers"]] == threads


def test_withheld_gpus_take_nothing_of_a_quota(cli):
    pod = public_file("built/pod-1-gpu-quota-8.tar.gz")
    assert cli("plan", "--slice", "--json", "--from", pod).json["workers"][0]["threads"] == 8


def test_the_followers_of_a_slice_divide_its_part():
    job = Followed(Program(machine(4, gpus=2).load(env={"CUDA_VISIBLE_DEVICES": "1"})), slice=True)
    assert job.selects(1).placement.threads == 2


@pytest.mark.parametrize("gpus", [0, 1])
def test_a_users_count_beyond_the_quota_is_warned_of(gpus):
    process = Program(machine(4, gpus=gpus).load(env={"OMP_NUM_THREADS": "6"})).bind(**RUN)
    assert (codes(process), process.env["OMP_NUM_THREADS"]) == (["variable-conflict"], "6")
    assert "CPU quota (4)" in next(iter(process.warnings)).message


def test_plans_and_dry_runs_name_the_quota(cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    pod = ("--from", public_file("built/pod-8-gpus-quota-16.tar.gz"))
    heading, first = cli("plan", *pod).out.splitlines()[:2]
    assert first.split()[heading.split().index("THREADS")] == "2"
    for words in (["plan"], ["run", "--dry-run", "--per-gpu"]):
        assert cli(*words, *pod).out.count("2 threads under a CPU quota of 16") == 8


@pytest.mark.parametrize("seed", range(40))
def test_separate_slices_together_keep_within_the_quota(seed):
    rng = random.Random(seed)
    gpus = rng.choice([1, 2, 4, 8])
    quota, ranks = rng.randint(2 * gpus, 30), rng.choice([1, 2])
    built, total = machine(quota, gpus=gpus, cores_per_node=32), 0
    for gpu in range(gpus):
        host = built.load(env={"CUDA_VISIBLE_DEVICES": str(gpu)})
        planned = [worker.threads for worker in topomap.plan(host, ranks, slice=True)]
        job = Program(host).bind(slice=True, **RUN)
        assert [job.rank(n, ranks).bind().placement.threads for n in range(ranks)] == planned
        total += sum(planned)
    assert quota - gpus * ranks < total <= quota


@pytest.mark.parametrize(
    ("command", "has_count"),
    [
        (["python", "torchrun_test.py"], True),
        (["/opt/env/bin/torchrun", "--nproc-per-node", "4", "train.py"], False),
        (["python", "-m", "torch.distributed.run", "train.py"], False),
        (["sh", "-c", "cd job && torchrun train.py"], False),
    ],
)
def test_torchrun_keeps_its_own_limit(cli, tmp_path, command, has_count):
    source = machine(4).write(tmp_path / "pod.tar.gz")
    (worker,) = cli("run", "--dry-run", "--json", "--from", source, "--", *command).json["workers"]
    assert ("MKL_NUM_THREADS" in worker["env"]) == has_count
