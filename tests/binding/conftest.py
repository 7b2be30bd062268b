import json
import sys

import pytest

from tests.helpers import PROGRAMS, ROOT, on_built, shell, two_gpus
from topomap.testing import build

START_FILE = PROGRAMS / "starts" / "pools.py"
START = START_FILE.read_text()


@pytest.fixture
def run(tmp_path_factory, drivers):
    """Runs a script on two real CPUs, with a built GPU near each. Gives its JSON and its stderr."""

    def run(code, *before, start=START, python=sys.executable, quota=None, one_node=False, **env):
        folder, built = tmp_path_factory.mktemp("run"), two_gpus()
        if one_node:  # A memory policy can name only nodes that this host has.
            shape = {"packages": 1, "cores_per_node": 2, "threads_per_core": 1}
            built = build(gpus=2, vendor="amd", opencl=False, **shape)
        if quota:  # The files of both versions of cgroups, since /proc stays the host's.
            built.set("sys/fs/cgroup/cpu.max", f"{quota}00000 100000")
            for mount in ("cpu", "cpu,cpuacct"):
                built.set(f"sys/fs/cgroup/{mount}/cpu.cfs_quota_us", f"{quota}00000")
                built.set(f"sys/fs/cgroup/{mount}/cpu.cfs_period_us", "100000")
        (script := folder / "script.py").write_text(start + code)
        usual = {"TEAM": f"{drivers}/libteam.so", "PYTHONPATH": f"{ROOT}/tests/drivers"}
        prefix = (*on_built(built, folder), "taskset", "-c", "0,1")
        env = usual | {"START": str(START_FILE)} | env
        result = shell(*prefix, *before, python, script, env=env, timeout=900)
        return json.loads(result.stdout), result.stderr

    return run
