"""Paths and small tools that the tests share."""

import functools
import json
import math
import os
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import topomap
from topomap.exports import export
from topomap.testing import build

ROOT = Path(__file__).parents[1]
FIXTURES = ROOT / "fixtures" / "sysfs"
SERVER = FIXTURES / "built-nvidia-8gpu.tar.gz"
AMD_SERVER = FIXTURES / "built-amd-4domain.tar.gz"
VM = FIXTURES / "built-vm-hidden-locality.tar.gz"
PUBLIC = ROOT.parent / "shared" / "machines"
PROGRAMS = ROOT / "tests" / "programs"
TOPOMAP = str(Path(sys.executable).with_name("topomap"))
PCI = "sys/bus/pci/devices"
NODE = "sys/devices/system/node"
CPU = "sys/devices/system/cpu"

NO_PUBLIC = pytest.mark.skip(reason="the public recordings in ../shared/machines are absent")


def public(*patterns):
    """Parameters for each public recording that matches, or one visible skip."""
    if not PUBLIC.is_dir():
        return [pytest.param(None, marks=NO_PUBLIC)]
    paths = [p for pattern in patterns for p in sorted(PUBLIC.glob(pattern)) if p.suffix != ".json"]
    assert paths, patterns
    return [pytest.param(path, id=path.name) for path in paths]


def public_file(name):
    """Return the path of a public recording, or skip the test if there are none."""
    if not PUBLIC.is_dir():
        pytest.skip(NO_PUBLIC.kwargs["reason"])
    return PUBLIC / name


def sampled(cases):
    """Return parameters for a long sweep: a fixed quarter always runs, and the rest with --all."""
    rows = [row if isinstance(row, type(pytest.param())) else pytest.param(row) for row in cases]
    quick = set(random.Random(0).sample(range(len(rows)), math.ceil(len(rows) / 4)))
    for number, row in enumerate(rows):
        if number not in quick:
            rows[number] = pytest.param(
                *row.values, id=row.id, marks=[*row.marks, pytest.mark.slow]
            )
    return rows


load_once = functools.cache(topomap.load)


def codes(machine):
    return [notice.code for notice in machine.warnings]


def numbered(machine):
    devices = [d for d in machine.devices if d.runtime_name]
    return [d.name[4:] for d in sorted(devices, key=lambda d: int(d.runtime_name.split(":")[1]))]


def hwloc_xml(machine):
    return export("hwloc-xml", machine)[0]


def shell(*command, env=None, check=True, timeout=300, **options):
    """Run a command with some variables changed."""
    result = subprocess.run(
        [str(word) for word in command],
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
        timeout=timeout,
        **options,
    )
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def hwloc(tool, *arguments, **options):
    """Run one of hwloc's tools, or skip the test if that is not installed."""
    if not shutil.which(tool):
        pytest.skip("needs hwloc's tools")
    return shell(tool, *arguments, **options)


def program(name):
    """Return the source of a program in tests/programs, such as "claims/waiting"."""
    return (PROGRAMS / f"{name}.py").read_text()


def python(code, *arguments, **options):
    """What a script prints as JSON on its last line."""
    output = shell(sys.executable, "-c", code, *arguments, **options).stdout
    return json.loads(output.splitlines()[-1])


def is_gone(pid):
    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return result


# A worker that prints its CPUs, without Python.
PRINT_CPUS = ("awk", "/^Cpus_allowed_list/ {print $2}", "/proc/self/status")


def masks(result):
    return [topomap.CpuSet(line) for line in result.stdout.split()]


def assert_disjoint(sets, count):
    assert len(sets) == count and all(sets)
    assert len(topomap.CpuSet().union(*sets)) == sum(map(len, sets)), sets


def on_built(built, folder):
    """A command prefix under which a built machine's /sys and /dev are this machine's."""
    root = built.write(folder / "root")
    (root / "dev").mkdir(exist_ok=True)
    script = f"""set -e; cd {root}/dev; mkdir -p shm
        for name in null urandom; do touch $name; mount --bind /dev/$name $name; done
        mount --bind /dev/shm shm; mount --rbind {root}/dev /dev; mount --bind {root}/sys /sys
        cd {os.getcwd()}; exec "$@" """
    prefix = ("unshare", "-rm", "sh", "-c", script, "sh")
    if (
        not built.load().cpus <= topomap.load().allowed_cpus
        or shell(*prefix, "true", check=False).returncode
    ):
        pytest.skip("needs a mount namespace, and the built machine's CPUs")
    return prefix


def two_gpus():
    """Built: gpu:0 is near CPU 0, and gpu:1 near CPU 1."""
    return build(cores_per_node=1, threads_per_core=1, gpus=2, vendor="amd", opencl=False)
