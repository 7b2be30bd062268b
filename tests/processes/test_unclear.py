"""`pin PID --children` leaves alone the processes whose GPU cannot be told, and says so."""

import json
import sys

import pytest

from tests.helpers import TOPOMAP, on_built, program, shell, two_gpus
from topomap.testing import build

SERVER = program("pin_unclear_workers")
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
