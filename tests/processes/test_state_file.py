"""`ps` and `pin PID` know the GPU of a worker that topomap pinned, with no driver to ask."""

import json
import sys

import pytest

from tests.helpers import ROOT, TOPOMAP, on_built, program, shell, two_gpus

START = program("starts/state_file")
KNOWN, UNKNOWN = [["gpu:1"], "local", None], [["gpu:0", "gpu:1"], "unknown", None]
RANKS = [[["gpu:0"], "local", 0], [["gpu:1"], "local", 1]]
PIN = "import topomap; topomap.pin('gpu:1')\n"
FORK = "if os.fork(): os.wait(); os._exit(0)\n"


@pytest.fixture
def run(tmp_path):
    def run(options, code, built=None):
        prefix = (*on_built(built or two_gpus(), tmp_path), "taskset", "-c", "0,1")
        command = (TOPOMAP, "run", *options.split(), "--") if options else ()
        env = {"PYTHONPATH": f"{ROOT}:{ROOT}/tests/drivers"}
        result = shell(*prefix, *command, sys.executable, "-c", START + code, env=env)
        assert not result.stderr
        return sorted(map(json.loads, result.stdout.splitlines()))

    return run


def table(rows):
    return pytest.mark.parametrize(("options", "code", "expected"), rows.values(), ids=rows)


POOL = """import topomap
with topomap.WorkerPool(mp_context="fork") as pool:
    for each in pool.broadcast(judged): say(each)
"""
CLAIM = """import topomap, warnings; warnings.filterwarnings("ignore", "the picked GPUs")
with topomap.claim(1, devices="gpu:1"): say(judged())
"""
BLOCK = "import topomap\nwith topomap.pinned('gpu:0', rebind=True): pass\nsay(judged())"
LOADER = f"{PIN}open_gpus()\n{FORK}say(ask('ps')['processes'][0]['verdict'])"


@table(
    {
        "run": ("--near gpu:1", "say(judged())", [KNOWN]),
        "run's workers": ("--per-gpu", "say(judged())", RANKS),
        "pin": ("", f"{PIN}say(judged())", [KNOWN]),
        "pin within run": ("--near gpu:0", f"{PIN}say(judged())", [KNOWN]),
        "follower": ("--follow", "import torch; torch.cuda.set_device(1); say(judged())", [KNOWN]),
        "follower that has not chosen": ("--follow", "say(judged())", [UNKNOWN]),
        "claim": ("", CLAIM, [KNOWN]),
        "pool": ("", POOL, RANKS),
        "a block's end brings back the placement": ("--near gpu:1", BLOCK, [KNOWN]),
        "a block's end brings back none": ("", BLOCK, [UNKNOWN]),
        "a fork is not given a GPU that its parent left": ("--near gpu:0", LOADER, ["unknown"]),
    }
)
def test_the_gpu_is_known(run, options, code, expected):
    assert run(options, code) == expected


def test_widen_is_known(run):
    built = two_gpus()
    for cpu in (0, 1):
        built.set(f"sys/devices/system/cpu/cpu{cpu}/topology/physical_package_id", "0")
        for name in ("package_cpus_list", "core_siblings_list"):
            built.set(f"sys/devices/system/cpu/cpu{cpu}/topology/{name}", "0-1")
    code = "say([judged()[1], len(os.sched_getaffinity(0))])"
    assert run("--near gpu:1 --widen package", code, built) == [["local", 2]]


def test_pin_brings_a_worker_back(run):
    code = f"{PIN}open_gpus(); os.sched_setaffinity(0, [0]); say(ask('pin')['moves'][0]['cpus'])"
    assert run("", code) == ["1"]


COUNT = "say(len(state_files()))"
EXEC = "os.execvp('sh', ['sh', '-c', 'ls -l /proc/$$/fd | grep -c memfd:topomap; true'])"
TAKEN = f"""{PIN}(n,) = state_files(); os.dup2(1, n)
if not os.fork(): os.write(n, b"1\\n"); os._exit(0)
os.wait(); topomap.pin("gpu:0"); os.write(n, b"2\\n")
"""
NAMESAKE = (
    f"own = os.dup2(os.memfd_create('topomap'), 20)\n{PIN}os.write(own, b'{{'); say(judged())"
)
STAND_IN = f"""import topomap.testing as t
with t.stand_in(t.build(gpus=2)): t = __import__("topomap").pin("gpu:1"); {COUNT}
"""
FEW_FILES = "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (10, 10))\n"


@table(
    {
        "above 9": ("--near gpu:1", "say([n > 9 for n in state_files()])", [[True]]),
        "replaces the inherited one": ("--near gpu:0", f"{PIN}{PIN}{COUNT}", [1]),
        "none without a device": ("--near gpu:1", f"{PIN}topomap.pin('cpu:1'); {COUNT}", [0]),
        "closed by fork": ("", f"{PIN}{FORK}{COUNT}", [0]),
        "closed by exec": ("", f"{PIN}{EXEC}", [0]),
        "the program has closed it": ("", f"{PIN}os.close(*state_files())\n{PIN}{COUNT}", [1]),
        "the program has taken its number": ("", TAKEN, [1, 2]),
        "the program has a file of that name": ("", NAMESAKE, [KNOWN]),
        "none for a stand-in": ("", STAND_IN, [0]),
        "no memfd_create": ("", f"del os.memfd_create\n{PIN}{COUNT}", [0]),
        "no descriptor to spare": ("", f"{FEW_FILES}{PIN}{COUNT}", [0]),
    }
)
def test_the_descriptor(run, options, code, expected):
    assert run(options, code) == expected


def test_a_huge_file_of_that_name_is_not_read(run):
    assert run("", "os.ftruncate(os.memfd_create('topomap'), 1 << 40); say(judged())") == [UNKNOWN]
