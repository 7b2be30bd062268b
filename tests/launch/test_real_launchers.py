"""Real launchers, on loopback, and the examples."""

import json
import os
import re
import sys

import pytest

from tests.helpers import (
    PRINT_CPUS,
    PROGRAMS,
    ROOT,
    TOPOMAP,
    assert_disjoint,
    masks,
    on_built,
    shell,
    two_gpus,
)
from topomap import CpuSet

MPIRUN = ("mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "-n", 2)
EXAMPLES = ROOT / "examples"

pytestmark = pytest.mark.usefixtures("two_cores")


def reported(result):
    return [CpuSet(cpus) for cpus in re.findall(r"rank \d.*CPUs (\S+)", result.stdout)]


@pytest.mark.parametrize("launcher", [(*MPIRUN, "--bind-to", "none"), ("mpiexec.hydra", "-n", 2)])
def test_mpi_ranks_get_disjoint_cores(launcher):
    assert len(set(masks(shell(*launcher, *PRINT_CPUS)))) == 1
    # Through a wrapper script, which is not the launcher.
    result = shell(*launcher, "sh", "-c", '"$@"; true', "sh", TOPOMAP, "run", *PRINT_CPUS)
    assert_disjoint(masks(result), 2)
    assert "topomap" not in result.stderr


@pytest.mark.parametrize(
    ("launcher", "flag"),
    [
        ((*MPIRUN, "--bind-to", "core"), "mpirun --bind-to none"),
        (("mpiexec.hydra", "-n", 2, "-bind-to", "core"), "mpiexec -bind-to none"),
    ],
)
def test_a_launchers_own_binding_is_kept(launcher, flag):
    result = shell(*launcher, TOPOMAP, "run", *PRINT_CPUS)
    assert set(masks(result)) == set(masks(shell(*launcher, *PRINT_CPUS)))
    assert result.stderr.count(flag) == 2


@pytest.fixture
def near_two_gpus(tmp_path):
    """Runs a command on a built machine with a GPU near each of two CPUs, and a stand-in torch."""
    prefix = (*on_built(two_gpus(), tmp_path), "taskset", "-c", "0,1")
    env = {"PYTHONPATH": f"{ROOT}/tests/drivers", "OMPI_MCA_btl": "self,vader,tcp"}
    env |= {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    return lambda *command: shell(*prefix, *command, env=env)


@pytest.mark.parametrize("options", [("--follow",), ("--near", "gpu:1")])
def test_workers_that_open_mpi_spawns_get_their_cores(near_two_gpus, options):
    program = (sys.executable, PROGRAMS / "mpi_workers.py", "spawn")
    result = near_two_gpus(TOPOMAP, "run", *options, "--", *program)
    assert json.loads(result.stdout) == [1] and "topomap" not in result.stderr


@pytest.mark.parametrize("flags", [(), ("--bind-to", "core"), ("--map-by", "slot:PE=1")])
def test_followed_mpi_ranks_are_bound_by_mpirun_only_on_request(near_two_gpus, flags):
    program = (sys.executable, PROGRAMS / "mpi_workers.py")
    result = near_two_gpus(TOPOMAP, "run", "--follow", "--", *MPIRUN, *flags, *program)
    cpus = dict(map(json.loads, result.stdout.splitlines()))
    assert cpus == ({0: [0], 1: [1]} if flags else {0: [1], 1: [0]})
    assert result.stderr.count("`mpirun --bind-to none`") == (2 if flags else 0)
    assert "allowed CPUs" not in result.stderr


def test_mpirun_with_pyopencl():
    result = shell(*MPIRUN, "--bind-to", "none", sys.executable, EXAMPLES / "mpi_opencl.py")
    assert_disjoint(reported(result), 2)
    assert result.stdout.count("sum 85344") == 2


def test_worker_pool():
    assert "sum 85344" in shell(sys.executable, EXAMPLES / "worker_pool.py").stdout


def test_dask():
    assert_disjoint(reported(shell(sys.executable, EXAMPLES / "dask_cluster.py")), 2)


@pytest.mark.large
def test_torchrun():
    torchrun = (sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2)
    torchrun += ("--master-addr", "127.0.0.1", "--master-port", 20000 + os.getpid() % 10000)
    result = shell(*torchrun, EXAMPLES / "torch_dataloader.py")
    assert_disjoint(reported(result), 2)
    assert result.stdout.count("sum 85344") == 2
    assert_disjoint(masks(shell(*torchrun, "--no-python", TOPOMAP, "run", *PRINT_CPUS)), 2)


@pytest.mark.large
def test_ray():
    # Ray looks for a cloud's services on its own, so it gets a network with only loopback.
    offline = ("unshare", "-rn", "sh", "-c", 'busybox ip link set lo up; exec "$@"', "sh")
    env = {"RAY_USAGE_STATS_ENABLED": "0"}
    result = shell(*offline, sys.executable, EXAMPLES / "ray_actors.py", env=env)
    assert_disjoint(reported(result), 2)
