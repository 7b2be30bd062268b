"""The manual's table "Under a launcher", row for row."""

import pytest

from tests.deciding import decided
from tests.helpers import ROOT
from topomap.environ.state import Job
from topomap.placement.options import DEFAULTS
from topomap.testing import build

SERVER = build(threads_per_core=1, gpus=8, opencl=False)  # four cores for each GPU
RANK = {"LOCAL_RANK": "5", "LOCAL_WORLD_SIZE": "8"}
BOUND = {"SLURM_LOCALID": "1", "SLURM_STEP_TASKS_PER_NODE": "8", "SLURM_CPU_BIND_LIST": "0x3,0xc"}
TASK = {"SLURM_LOCALID": "0", "SLURM_STEP_TASKS_PER_NODE": "1"}
JOB = Job(SERVER.load().cpus, ("gpu:0", "gpu:7"), None, DEFAULTS, {}, (), None, {})

# How a row starts; the variables and the request; and the first worker's CPUs, and whether it is
# bound, shared, and given a thread count.
ROWS = {
    "The runtime's numbers": (RANK | {"CUDA_VISIBLE_DEVICES": "MIG-1"}, {}, "0-31 threads"),
    "topomap starts the workers": (RANK, {"role": "workers", "size": 2}, "0-7 bound threads"),
    "No launcher": ({"CUDA_VISIBLE_DEVICES": "6,7"}, {}, "16-31 bound"),
    "A Slurm step has one task": (TASK, {}, "0-31 bound"),
    "A follower without a rank": (
        {},
        {"role": "follower", "near": ["gpu:0"], "job": JOB},
        "0-31 bound",
    ),
    "Each rank sees only": (
        RANK | {"CUDA_VISIBLE_DEVICES": "6"},
        {},
        "16-18,20-22,24-30 bound shared threads",
    ),
    "The number of ranks is unknown": (
        {"LOCAL_RANK": "9"},
        {},
        "0-2,4-10,12-14 bound shared threads",
    ),
    "The launcher bound this rank": (BOUND, {}, "2-3 bound threads"),
    "The rank names or selects": (RANK, {"near": "cuda:2", "slice": True}, "8-11 bound threads"),
    "The rank has another target": (RANK, {"near": "numa:0"}, "10-11 bound threads"),
    "Ranks share a mask": (RANK, {"slice": True}, "20-23 bound threads"),
}


def test_the_manual_has_a_row_for_each_rule():
    page = (ROOT / "docs" / "rules.md").read_text()
    rows = page.partition("| Situation | What happens |")[2].partition("\n\n")[0].splitlines()[2:]
    assert all(row.startswith(f"| {start}") for row, start in zip(rows, ROWS, strict=True))


@pytest.mark.parametrize("row", ROWS)
def test_each_row(row):
    env, request, expected = ROWS[row]
    machine = SERVER.load(env=env, allowed_cpus="2-3" if env is BOUND else None)
    binding = decided(machine, before_start=True, **request).bindings[0]
    placement, has_count = binding.placement, "TOPOMAP_THREADS" in binding.variables
    marks = {"bound": binding.binds, "shared": placement.shared, "threads": has_count}
    assert [str(placement.cpus), *(word for word in marks if marks[word])] == expected.split()
