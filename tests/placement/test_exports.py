"""Real consumers take our exports."""

import csv
import shlex

import pytest

import topomap
from tests.helpers import (
    PRINT_CPUS,
    TOPOMAP,
    assert_disjoint,
    masks,
    public_file,
    shell,
)
from tests.slurm import one_node_slurm
from topomap.testing import build


def test_mpirun_binds_by_our_rankfile(cli, tmp_path, two_cores):
    # Reversed, so that mpirun's own default would not pass.
    order = ("--devices", f"core:{len(two_cores.cores) - 1},core:0")
    (tmp_path / "ranks").write_text(cli("plan", "--format", "rankfile", *order).out)
    mpirun = ("mpirun.openmpi", "--allow-run-as-root", "--tag-output", "-n", 2)
    lines = sorted(shell(*mpirun, "--rankfile", tmp_path / "ranks", *PRINT_CPUS).stdout.split())
    assert [topomap.CpuSet(line.partition(":")[2]) for line in lines] == [
        two_cores.cores[-1],
        two_cores.cores[0],
    ]


def test_numactl_runs_our_lines(cli, two_cores):
    lines = cli("plan", "--format", "numactl", "--workers", 2).out.splitlines()
    found = [masks(shell(*shlex.split(line), *PRINT_CPUS))[0] for line in lines]
    assert found == [worker.cpus for worker in topomap.plan(two_cores, 2)]


def test_logical_and_os_numbers_differ(cli):
    source = ("--from", public_file("sysfs/16em64t-4s2c2t.tar.bz2"), "--devices", "package:1")
    assert cli("plan", "--format", "rankfile", *source).out == "rank 0=localhost slot=2-3\n"
    assert cli("plan", "--format", "slurm", *source).out == "--cpu-bind=mask_cpu:0x2222\n"


def test_gres_has_logical_cores_on_socket_boundaries(cli, tmp_path):
    built = build(nodes_per_package=4, gpus=[3, 4])
    assert str(built.load().gpus[0].cpus) == "48-63,176-191"
    assert cli("show", "--format", "gres", "--from", built.write(tmp_path / "m.tar.gz")).out == (
        "Name=gpu File=/dev/nvidia0 Cores=0-63\nName=gpu File=/dev/nvidia1 Cores=64-127\n"
    )


@pytest.mark.parametrize(
    ("vendor", "files"), [("amd", (128, 129, 130, 131)), ("intel", (128, 129))]
)
def test_gres_has_slurm_set_only_the_vendors_variable(vendor, files, cli, tmp_path):
    source = build(gpus=[0, 0], vendor=vendor, partitions=2).write(tmp_path / "m.tar.gz")
    assert cli("show", "--format", "gres", "--from", source).out.splitlines() == [
        f"Name=gpu File=/dev/dri/renderD{n} Cores=0-15 Flags={vendor}_gpu_env" for n in files
    ]


def test_a_rankfile_cannot_share_cores(refused):
    assert "whole cores" in refused("plan", "--format", "rankfile", "--workers", 5000)


@pytest.fixture
def slurm(tmp_path, two_cores):
    with one_node_slurm(tmp_path, two_cores):
        yield


@pytest.mark.large
def test_slurm(slurm, cli, two_cores):
    assert "Gres=gpu:1(S:0)" in shell("scontrol", "show", "node").stdout
    srun = ("srun", "--exclusive", "--gres=gpu:1", "-n", 2)
    mask = cli("plan", "--format", "slurm", "--devices", "core:1,core:0").out.strip()
    lines = sorted(shell(*srun, "--label", mask, *PRINT_CPUS).stdout.splitlines())
    assert [topomap.CpuSet(line.split()[1]) for line in lines] == list(two_cores.cores[1::-1])

    unbound = shell(*srun, "--cpu-bind=none", TOPOMAP, "run", *PRINT_CPUS)
    assert_disjoint(masks(unbound), 2)
    assert "launcher" not in unbound.stderr
    bound = shell(*srun, mask, TOPOMAP, "run", *PRINT_CPUS)
    assert set(masks(bound)) == set(two_cores.cores[:2]) and "--cpu-bind=none" in bound.stderr
    everything = f"--cpu-bind=mask_cpu:{two_cores.cpus.to_taskset()}"
    assert_disjoint(masks(shell(*srun, everything, TOPOMAP, "run", *PRINT_CPUS)), 2)


def test_container_flags(cli, tmp_path):
    def lines(*options, form="docker", **shape):
        built = build(**{"gpus": 2, "cores_per_node": 2, "threads_per_core": 1} | shape)
        file = built.write(tmp_path / "m.tar.gz")
        out = cli("plan", "--from", file, "--format", form, *options).out
        return [shlex.split(line) for line in out.splitlines()], built.load().gpus

    (_, second), gpus = lines("--memory", "bind")
    assert second == ["--gpus", f"device={gpus[1].uuid}", "--cpuset-cpus=2-3", "--cpuset-mems=1"]
    ((_, both, _),), _ = lines("--gpus-per-worker", 2)
    assert next(csv.reader([both])) == [f"device={gpus[0].uuid},{gpus[1].uuid}"]
    assert lines(form="podman")[0][0][0] == f"--device=nvidia.com/gpu={gpus[0].uuid}"
    node = "--device=/dev/dri/renderD129"
    assert lines(vendor="amd")[0][1] == ["--device=/dev/kfd", node, "--cpuset-cpus=2-3"]
    assert lines(vendor="intel")[0][1] == [node, "--cpuset-cpus=2-3"]
    assert lines(gpus=0)[0] == [["--cpuset-cpus=0-3"]]
