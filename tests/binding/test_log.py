"""TOPOMAP_LOG, and the host and rank in warnings."""

import json
import os
import socket
import sys

import pytest

import topomap
from tests.helpers import ROOT, TOPOMAP, on_built, shell, two_gpus
from topomap.environ.launchers import world_rank

HOST = socket.gethostname()


def entries(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_each_route_adds_a_line_and_a_supervisor_none(tmp_path):
    code = """
import os, topomap, torch, warnings
warnings.simplefilter("ignore")
os.chdir("/")
with topomap.pinned("gpu:1"): pass
with topomap.claim(1): pass
topomap.WorkerPool(mp_context="fork").shutdown()
torch.cuda.set_device(1)
torch.cuda.set_device(9)"""
    env = {"TOPOMAP_LOG": os.path.relpath(tmp_path / "log"), "PYTHONPATH": f"{ROOT}/tests/drivers"}
    run = (*on_built(two_gpus(), tmp_path), TOPOMAP, "run")
    shell(*run, "--follow", sys.executable, "-c", code, env=env)
    job, pinned, claim, *pool, follower, lost = lines = entries(tmp_path / "log")
    assert [each["cpus"] for each in (job, pinned, claim, follower)] == ["0-1", "1", "0", "1"]
    assert sorted(each["cpus"] for each in pool) == ["0", "1"]
    assert [each["job"] for each in lines] == [True] + [False] * 6
    assert [each["applied"] for each in lines] == [True] * 6 + [False] and "hip:9" in lost["reason"]
    assert len({each["pid"] for each in lines}) == 3 and {each["host"] for each in lines} == {HOST}
    pid = shell(*run, "--pick", 1, "sh", "-c", "echo $$", env=env).stdout
    assert [each["pid"] for each in entries(tmp_path / "log")[7:]] == [int(pid)]


@pytest.mark.parametrize(
    "launcher", ["mpirun.openmpi --allow-run-as-root --bind-to none", "mpiexec.mpich"]
)
def test_real_launchers_give_the_rank(launcher, two_cores, tmp_path):
    shell(
        *launcher.split(), "-n", 2, TOPOMAP, "run", "true", env={"TOPOMAP_LOG": f"{tmp_path}/log"}
    )
    lines = sorted((each["world_rank"], each["cpus"]) for each in entries(tmp_path / "log"))
    assert lines == [(worker.rank, str(worker.cpus)) for worker in topomap.plan(two_cores, 2)]


def test_a_process_that_is_left_alone_has_its_real_mask(two_cores, tmp_path):
    env = {"TOPOMAP_LOG": f"{tmp_path}/log", "TOPOMAP_DISABLE": "1"}
    shell(TOPOMAP, "run", "--workers", 2, "true", env=env)
    found = [(each["cpus"], each["applied"]) for each in entries(tmp_path / "log")]
    assert found == [(str(two_cores.allowed_cpus), False)] * 2


def test_verbose_reaches_the_processes_below(two_cores):
    inner = (sys.executable, "-c", "import topomap; topomap.pin(rank=1, size=2)")
    lines = shell(TOPOMAP, "run", "--verbose", *inner).stderr.splitlines()
    cpus = topomap.plan(two_cores, 2)[1].cpus
    assert (
        lines[-1].startswith(f"topomap: rank 1: CPUs {cpus},")
        and f"(host {HOST}, proc" in lines[-1]
    )


@pytest.mark.parametrize("name", ["missing/log", "", "fifo"])
def test_a_log_that_cannot_be_written_costs_one_warning(name, two_cores, tmp_path):
    os.mkfifo(tmp_path / "fifo")
    run = (TOPOMAP, "run", "--strict", "--workers", 2, "echo")
    result = shell(*run, env={"TOPOMAP_LOG": str(tmp_path / name)})
    assert result.stdout == "\n\n" and result.stderr.count("cannot write to TOPOMAP_LOG") == 1


SLURM = {"SLURM_LOCALID": "1", "SLURM_STEP_TASKS_PER_NODE": "2", "SLURM_PROCID": "41"}


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        pytest.param(SLURM, 41, id="Slurm"),
        pytest.param(SLURM | {"LOCAL_RANK": "3", "RANK": "11"}, 11, id="the innermost"),
        pytest.param(SLURM | {"LOCAL_RANK": "1"}, 41, id="a copied rank"),
        pytest.param(
            SLURM | {"LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "8"}, None, id="not its task's"
        ),
        pytest.param({"FLUX_TASK_LOCAL_ID": "0", "FLUX_TASK_RANK": "8"}, 8, id="Flux"),
        pytest.param({"PALS_LOCAL_RANKID": "0", "PALS_RANKID": "8"}, 8, id="PALS"),
        pytest.param({"SLURM_PROCID": "0", "RANK": "1"}, None, id="no launcher"),
    ],
)
def test_the_rank_in_the_whole_job(env, expected):
    assert world_rank(env) == expected


def test_warnings_under_a_launcher_name_the_host_and_the_rank(two_cores, monkeypatch):
    for name, value in (SLURM | {"OMP_NUM_THREADS": "9999"}).items():
        monkeypatch.setenv(name, value)
    assert shell(TOPOMAP, "run", "true").stderr.endswith(f"(host {HOST}, world rank 41)\n")
    with pytest.warns(topomap.TopomapWarning, match="world rank 41"), topomap.pinned():
        pass


def test_workers_that_run_starts_are_not_the_launchers_ranks(two_cores, tmp_path):
    env = SLURM | {"RANK": "5", "TOPOMAP_LOG": f"{tmp_path}/log"}
    shell(TOPOMAP, "run", "--workers", 2, "true", env=env)
    assert [each["world_rank"] for each in entries(tmp_path / "log")] == [None, None]


def test_the_policy_in_force_is_logged_and_a_default_leaves_the_users_alone(tmp_path):
    if shell("numactl", "--interleave=all", "true", check=False).returncode:
        pytest.skip("needs memory policies")
    env = {"TOPOMAP_LOG": f"{tmp_path}/log", "TOPOMAP_OPTIONS": "--memory bind"}
    twice = (TOPOMAP, "run", "--near", "all", TOPOMAP, "run", "--near", "all", "true")
    shell("numactl", "--interleave=all", *twice, env=env)
    shell(*twice[:4], "--memory", "preferred", *twice[4:], env=env)
    policies = [each["memory"] for each in entries(tmp_path / "log")]
    assert policies == ["interleave", "interleave", "preferred", "bind"]


@pytest.mark.parametrize("path", ["/dev/stderr", " /dev/fd/2"])
def test_a_log_to_stderr_by_its_path_is_the_readable_one(path):
    result = shell(
        TOPOMAP, "run", "--verbose", "--near", "core:0", "true", env={"TOPOMAP_LOG": path}
    )
    assert result.stderr.count("topomap: rank 0: CPUs") == 1 and "{" not in result.stderr
