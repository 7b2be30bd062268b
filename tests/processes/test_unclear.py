"""`pin PID --children` leaves alone the processes whose GPU cannot be told, and says so."""

import json
import sys

import pytest

from tests.helpers import TOPOMAP, on_built, shell, two_gpus
from topomap.testing import build

# Each worker has a loader with no GPU open.
SERVER = """
import json, os, subprocess, sys
def start(gpus):
    opens = " ".join(f"{3 + int(n)}</dev/dri/renderD{128 + int(n)}" for n in gpus)
    script = f"sleep 60 & exec {opens}; echo $!; wait"
    process = subprocess.Popen(["sh", "-c", script], stdout=-1, start_new_session=True)
    return process.pid, int(process.stdout.readline())
topomap, own, *workers = sys.argv[1:]
workers = list(map(start, workers))
held = [open(f"/dev/dri/renderD{128 + int(n)}") for n in own]
try:
    words = topomap, "pin", str(os.getpid()), "--children", "--strict", "--json", "--no-opencl"
    result = subprocess.run(words, stdout=-1)
    document = json.loads(result.stdout)
    verdicts = {move["pid"]: move["after"]["verdict"] for move in document["moves"]}
    def state(pid):
        return verdicts[pid] + " " + "".join(map(str, sorted(os.sched_getaffinity(pid))))
    assert all(state(worker) == state(loader) for worker, loader in workers)
    states = [state(os.getpid()), *(state(worker) for worker, _ in workers)]
    print(json.dumps([states, result.returncode, [w["code"] for w in document["warnings"]]]))
finally:
    for worker, _ in workers:
        os.killpg(worker, 9)
"""
LEFT = "unknown 01"
ROWS = {  # the GPUs that the server and each worker have open, and what becomes of them
    "no worker is clear": (["", "01", "01"], [LEFT, LEFT, LEFT]),
    "nor is the server": (["01", "01", "01"], [LEFT, LEFT, LEFT]),
    "one worker is clear": (["", "0", "01"], [LEFT, "local 0", LEFT]),
    "one is, and the server has all open": (["01", "0", "01"], [LEFT, "local 0", LEFT]),
    "only the front end is clear": (["0", "01", "01"], ["local 0", LEFT, LEFT]),
}


def pinned(built, opened, folder):
    prefix = (*on_built(built, folder), "taskset", "-c", "0,1")
    return json.loads(shell(*prefix, sys.executable, "-c", SERVER, TOPOMAP, *opened).stdout)


@pytest.mark.parametrize(("opened", "states"), ROWS.values(), ids=ROWS)
def test_it_says_that_it_cannot_tell(opened, states, tmp_path):
    assert pinned(two_gpus(), opened, tmp_path) == [states, 1, ["gpu-unknown"]]


def test_a_worker_whose_gpus_are_near_the_same_cpus_goes_there(tmp_path):
    built = build(cores_per_node=1, threads_per_core=1, gpus=4, vendor="amd", opencl=False)
    assert pinned(built, ["", "0", "23"], tmp_path) == [["local 01", "local 0", "local 1"], 0, []]
