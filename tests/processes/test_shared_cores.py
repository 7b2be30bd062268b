"""`ps` and `pin PID` on workers that share cores: two real CPUs, on a built machine."""

import contextlib
import os
import subprocess
import sys

import psutil
import pytest

from tests.helpers import TOPOMAP, on_built, wait_until
from topomap import CpuSet
from topomap.processes.inspection import Process
from topomap.processes.sample import Load, explain
from topomap.testing import build, stand_in

SHAPE = {"packages": 1, "threads_per_core": 1, "gpus": 2, "vendor": "amd", "opencl": False}
WAITS = ("sh", "-c", "echo; exec sleep 600")


@contextlib.contextmanager
def started(*command, **env):
    """The process, once it has printed a line."""
    words = [str(word) for word in command]
    with subprocess.Popen(words, env=os.environ | env, stdout=-1, start_new_session=True) as job:
        try:
            assert job.stdout.readline()
            yield job.pid
        finally:
            os.killpg(job.pid, 9)


@pytest.fixture
def check(cli):
    def run(built, *pids):
        with stand_in(built):
            result = cli("ps", *pids, "--device", "gpu:0", "--check", "--json", status=None)
        return result.status, [note for p in result.json["processes"] for note in p["notes"]]

    return run


@pytest.mark.parametrize(("second", "status"), [("a rank", 0), ("a stranger", 1)])
def test_cores_that_are_shared_on_purpose(check, tmp_path, second, status):
    prefix = on_built(build(cores_per_node=2, **SHAPE), tmp_path)
    run = (*prefix, "taskset", "-c", "0,1", TOPOMAP, "run", "--")
    other = run if second == "a rank" else ("taskset", "-c", "0,1")
    with (
        started(*run, *WAITS, LOCAL_RANK="0", LOCAL_WORLD_SIZE="2") as first,
        started(*other, *WAITS, LOCAL_RANK="1", LOCAL_WORLD_SIZE="2") as second,
    ):
        # Processes that have every CPU of the machine do not count as pinned.
        found, notes = check(build(cores_per_node=3, **SHAPE), first, second)
    assert (found, sum("shares cores" in note for note in notes)) == (status, 2 * status)


@pytest.mark.parametrize(
    ("flags", "env"),
    [((), {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "2"}), (("--slice", "--widen", "package"), {})],
    ids=["a rank on shared cores", "--widen"],
)
def test_a_worker_on_its_packages_spare_cores(check, tmp_path, flags, env):
    built = build(**SHAPE | {"nodes_per_package": 2, "cores_per_node": 1, "gpus": [0]})
    run = (*on_built(built, tmp_path), "taskset", "-c", "0,1", TOPOMAP, "run", *flags, "--")
    with started(*run, *WAITS, **env) as pid:
        assert os.sched_getaffinity(pid) == {0, 1} and check(built, pid) == (0, [])


LOADERS = """
import ctypes, os, sys, time
ctypes.CDLL(sys.argv[1]).team()
for _ in range(4):
    if not os.fork(): time.sleep(600)
print(flush=True); time.sleep(600)
"""


@pytest.mark.parametrize(("bind", "status"), [("true", 1), ("false", 0)])
def test_loaders_that_openmp_left_on_one_core(check, drivers, two_cores, bind, status):
    job = ("taskset", "-c", "0,1", sys.executable, "-c", LOADERS, drivers / "libteam.so")
    with started(*job, OMP_PROC_BIND=bind) as pid:
        found, notes = check(build(cores_per_node=2, **SHAPE), pid)
    assert found == status == any("4 of its children" in note for note in notes)


def test_sample_tells_other_processes_from_the_job_itself(cli, two_cores):
    spin = ("taskset", "-c", two_cores.allowed_cpus.first, "sh", "-c", "echo; while :; do :; done")

    def causes(*pids):
        result = cli("ps", *pids, "--device", "machine", "--sample", 1, "--json", "--no-opencl")
        return [finding["code"] for finding in result.json["findings"]]

    with started(*spin) as first, started(*spin) as second, started(*spin) as third:
        assert causes(first) == ["other-processes"]
        assert causes(first, second, third) == ["too-few-cores"]


PINS_AND_FORKS = """
import multiprocessing.resource_tracker, os, time, topomap
os.sched_setaffinity(0, [1]); multiprocessing.resource_tracker.ensure_running()
os.sched_setaffinity(0, [0, 1]); topomap.pin()
if not os.fork(): time.sleep(600)
print(flush=True); time.sleep(600)
"""


def test_a_loader_on_its_workers_spare_cores_and_an_idle_helper(check, tmp_path):
    built = build(**SHAPE | {"nodes_per_package": 2, "cores_per_node": 1, "gpus": [0]})
    job = (*on_built(built, tmp_path), sys.executable, "-c", PINS_AND_FORKS)
    with started(*job, LOCAL_RANK="0", LOCAL_WORLD_SIZE="2") as pid:
        assert check(built, pid) == (0, [])


def test_workers_that_topomap_put_on_one_core_are_no_loaders(check, two_cores):
    job = ("taskset", "-c", "0,1", TOPOMAP, "run", "--workers", 4, "--", "sleep", "600")
    with started("sh", "-c", 'echo; exec "$@"', "sh", *job) as pid:
        wait_until(lambda: [c.name() for c in psutil.Process(pid).children()].count("sleep") == 4)
        assert not any(
            "children" in note for note in check(build(cores_per_node=2, **SHAPE), pid)[1]
        )


@pytest.mark.parametrize(("waited", "code"), [(0.8, "other-processes"), (1.5, "too-few-cores")])
def test_a_job_with_too_many_threads_crowds_itself_whatever_else_runs(waited, code):
    """Built figures: others use 0.8 of the job's one CPU."""
    job = Process(9, "", "", (), CpuSet("0"), {}, {}, "local", (), False)
    assert [cause.code for cause in explain([job], {9: Load(0.2, waited, 0)}, {0: 1.0})] == [code]
