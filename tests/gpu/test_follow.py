"""`--follow` and `ps --sample` with real PyTorch, Lightning and accelerate on an NVIDIA GPU."""

import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys

import pytest

import topomap
from tests.helpers import TOPOMAP, program, python, shell

pytestmark = pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="needs an NVIDIA GPU")


@pytest.mark.parametrize("name", ["torch", "lightning", "accelerate"])
def test_unedited_programs(name, tmp_path):
    if not importlib.util.find_spec(name):
        pytest.skip(f"needs {name}")
    (script := tmp_path / "train.py").write_text(program(f"gpu/train_{name}"))
    # On one GPU, accelerate selects it only when it is started as a distributed job.
    launcher = ("-m", "torch.distributed.run", "--nproc-per-node=1") * (name == "accelerate")
    follow = (TOPOMAP, "run", "--follow", "--cores-per-worker", 2, "--")
    result = shell(*follow, sys.executable, *launcher, script, cwd=tmp_path)
    machine = topomap.load()
    share, whole = (len(topomap.plan(machine, cores_per_worker=n)[0].cpus) for n in (2, None))
    counts = dict(re.findall(r"<(worker|parent) (\d+)>", result.stdout))
    # Lightning's parent starts the runtime too, and sees just one GPU.
    parent = share if name == "lightning" else whole
    assert counts == {"worker": str(share), "parent": str(parent)} and share < whole
    assert "not pinned" not in result.stderr


def test_a_whole_graph_still_compiles():
    code = """
import os, torch
function = torch.compile(lambda x: (x * 2).sin() + 1, fullgraph=True)
x = torch.ones(1024, device="cuda")
assert torch.allclose(function(x), (x * 2).sin() + 1)
torch.accelerator.set_device_index(0)
print(len(os.sched_getaffinity(0)))"""
    follow = (TOPOMAP, "run", "--follow", "--cores-per-worker", 1, "--no-smt")
    assert shell(*follow, sys.executable, "-c", code).stdout == "1\n"


def test_pin_takes_a_torch_device():
    code = "import topomap, torch; print(list(topomap.pin(torch.device('cuda', 0)).device_indices))"
    assert python(code) == [0]


@pytest.mark.parametrize(("cores", "finding"), [(1, "too-few-cores"), (None, "none")])
def test_sample_tells_a_starved_job_from_a_healthy_one(cores, finding):
    code = program("gpu/slow_loaders")
    options = ("--cores-per-worker", str(cores)) if cores else ()
    run = [TOPOMAP, "run", "--follow", *options, sys.executable, "-c", code]
    with subprocess.Popen(run, stdout=-1, start_new_session=True) as job:
        try:
            job.stdout.readline()
            print(shell(TOPOMAP, "ps", job.pid, "--tree", "--sample", 1).stdout)
            found = json.loads(shell(TOPOMAP, "ps", "--tree", "--sample", 2, "--json").stdout)
        finally:
            os.killpg(job.pid, 9)
    assert [each["code"] for each in found["findings"]] == [finding]
    assert [each["worker"] for each in found["processes"]] == [None] + [job.pid] * 4


FOLLOW_ON_TWO = (
    TOPOMAP,
    "run",
    "--follow",
    "--cores-per-worker",
    2,
    "--no-smt",
    sys.executable,
    "-c",
)


def test_a_worker_that_only_moves_a_tensor_is_pinned_and_its_pools_fit():
    code = r"""
import os, re, torch
torch.set_num_threads(len(os.sched_getaffinity(0)))  # as Lightning does
assert torch.cuda.device_count() == 1 and len(os.sched_getaffinity(0)) > 2
torch.ones(9).to("cuda")
counts = re.findall(r"_(?:num|max)_threads\(\) : (\d+)", torch.__config__.parallel_info())
print(len(os.sched_getaffinity(0)), *set(counts))"""
    assert shell(*FOLLOW_ON_TWO, code).stdout == "2 2\n"


def test_a_pyopencl_program_is_pinned_by_its_context():
    code = """
import os, pyopencl as cl
platform = next(each for each in cl.get_platforms() if "NVIDIA" in each.name)
cl.Context(properties=[(cl.context_properties.PLATFORM, platform)], dev_type=cl.device_type.GPU)
print(len(os.sched_getaffinity(0)))"""
    env = {"OCL_ICD_FILENAMES": "libnvidia-opencl.so.1"}
    assert shell(*FOLLOW_ON_TWO, code, env=env).stdout == "2\n"
