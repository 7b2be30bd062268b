"""Thread pools fit the mask: real NumPy, OpenMP and PoCL, on two CPUs with a built GPU each."""

import venv

import pytest

from tests.helpers import ROOT, TOPOMAP, program

FOLLOW = (TOPOMAP, "run", "--follow", "--")
BOTH, ONE = [2, 2], [1, 1]


@pytest.mark.parametrize(
    "block", ["pinned('gpu:1')", "claim(1)", "Workspace('opencl:cpu', pin=True)"]
)
def test_a_block_lowers_the_pools_and_gives_them_back(run, block):
    code = (
        "warnings.simplefilter('ignore'); os.environ['TOPOMAP_OPTIONS'] = '--cores-per-worker 1'\n"
    )
    code += f"before = counts()\nwith topomap.{block}: within = counts()\n"
    assert run(code + "say(before, within, counts())")[0] == [BOTH, ONE, BOTH]


def test_a_wider_pin_gives_back_what_a_narrower_took(run):
    code = "topomap.pin('gpu:0'); first = counts(); topomap.pin('all'); say(first, counts())"
    assert run(code) == ([ONE, BOTH], "")


def test_a_count_that_the_program_has_set_since_stays(run):
    code = (
        "with topomap.pinned('gpu:0'): threadpoolctl.threadpool_limits(3, 'openmp')\nsay(counts())"
    )
    assert run(code)[0] == [[2, 3]]


def test_nothing_is_lowered_unless_the_mask_narrows(run):
    assert run("threadpoolctl.threadpool_limits(3); topomap.pin('all'); say(team())")[0] == [3]


def test_nothing_is_given_back_in_a_forked_child(run):
    code = "with topomap.pinned('gpu:0'): child = os.fork()\nos.wait() if child else say(counts())"
    assert run(code)[0] == [ONE]


def test_blocks_that_overlap_in_two_threads(run):
    code = """
first, second = topomap.pinned("gpu:0"), topomap.pinned("gpu:1")
first.__enter__(); on_a_thread(second.__enter__); first.__exit__(None, None, None)
between = blas(); second.__exit__(None, None, None); say(between, counts())"""
    assert run(code)[0] == [1, BOTH]


@pytest.mark.parametrize("first", ["all", "cpu:0"])
def test_blocks_that_overlap_on_one_thread(run, first):
    """As under asyncio, the first block ends while the second is open."""
    code = f"""
first, second = topomap.pinned({first!r}, memory="bind"), topomap.pinned("cpu:1", memory="bind")
first.__enter__(); second.__enter__(); first.__exit__(None, None, None)
between = counts(), topomap.current_binding().policy
second.__exit__(None, None, None); say(between, counts(), topomap.current_binding().policy)"""
    assert run(code, one_node=True)[0] == [[ONE, "bind"], BOTH, None]


def test_blocks_of_one_thread_that_overlap(run):
    code = """
first, second = (topomap.pinned(cpu, thread=True, rebind=True) for cpu in ("cpu:0", "cpu:1"))
first.__enter__(); second.__enter__(); first.__exit__(None, None, None)
between = mask(), team()
second.__exit__(None, None, None); say(between, mask(), team())"""
    assert run(code)[0] == [[[1], 1], [0, 1], 2]


def test_a_pin_inside_a_block_ends_with_the_block(run):
    code = """
before = dict(os.environ)
with topomap.pinned("all"): topomap.pin(rank=0, size=4, memory="bind"); within = counts()
say(within, counts(), topomap.current_binding().policy, dict(os.environ) == before)"""
    assert run(code, one_node=True)[0] == [ONE, BOTH, None, True]


@pytest.mark.parametrize(("env", "after"), [({}, BOTH), ({"OMP_NUM_THREADS": "1"}, ONE)])
def test_a_library_that_loads_inside_a_block_grows_afterwards(run, env, after):
    code = "import os, topomap\nwith topomap.pinned('gpu:0'):\n"
    code += "    exec(open(os.environ['START']).read()); within = counts()\nsay(within, counts())"
    assert run(code, start="", **env)[0] == [ONE, after]


def test_a_count_from_before_a_block_comes_back_whatever_it_was(run):
    code = """
for count in (1, 3):
    threadpoolctl.threadpool_limits(count, "openmp")
    with topomap.pinned("gpu:0"): pass
    assert team() == count
say()"""
    assert run(code) == ([], "")


UNDER_A_QUOTA = {  # what stands before Python; the program
    "pin() after the imports": ((), "topomap.pin('all')"),
    "pin() with no GPU": (("env", "ROCR_VISIBLE_DEVICES="), "topomap.pin()"),
    "pin() under run": ((TOPOMAP, "run", "--near", "all", "--"), "topomap.pin()"),
    "a follower": (FOLLOW, "import torch; torch.cuda.set_device(0); torch.cuda.set_device(1)"),
}


@pytest.mark.parametrize(("before", "code"), UNDER_A_QUOTA.values(), ids=UNDER_A_QUOTA)
def test_a_quota_lowers_the_pools_though_the_mask_stays(run, before, code):
    assert run(f"{code}; say(mask(), counts())", *before, quota=1)[0] == [[0, 1], ONE]


def test_a_rank_that_pins_before_its_imports_gets_its_part_of_a_quota(run):
    code = "import os, topomap; topomap.pin('all'); exec(open(os.environ['START']).read())"
    rank = {"OMPI_COMM_WORLD_LOCAL_RANK": "1", "OMPI_COMM_WORLD_LOCAL_SIZE": "2"}
    rank["OMPI_MCA_orte_bound_at_launch"] = "1"
    assert run(f"{code}; say(mask(), counts())", start="", quota=1, **rank)[0] == [[0, 1], ONE]


def test_other_threads_can_still_set_limits(run):
    code = (
        "topomap.pin('gpu:0'); on_a_thread(lambda: threadpoolctl.threadpool_limits(2)); say(blas())"
    )
    assert run(code)[0] == [2]


@pytest.mark.parametrize(
    ("name", "left"), [("OMP_NUM_THREADS", BOTH), ("OPENBLAS_NUM_THREADS", [2, 1])]
)
def test_the_users_variable_stays_with_a_warning(run, name, left):
    found, warnings = run("topomap.pin('gpu:0'); say(counts())", **{name: "2"})
    assert found == [left] and f"{name}='2' is more threads" in warnings and "pool" not in warnings


def test_a_count_that_run_exported_is_not_the_users(run):
    code = "before = os.environ['MKL_NUM_THREADS']; topomap.pin('cpu:0'); say(before, counts())"
    assert run(code, TOPOMAP, "run", "--near", "all", "--", quota=1) == (["1", ONE], "")


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_the_pools_workers(run, method):
    code = f"""
if __name__ == "__main__":
    with topomap.WorkerPool(mp_context={method!r}) as pool: say(pool.broadcast(counts), counts())"""
    assert run(code) == ([[ONE, ONE], BOTH], "")


def test_a_pin_on_another_thread_reaches_the_main_threads_pool(run):
    assert run("on_a_thread(lambda: topomap.pin('gpu:0')); say(counts())") == ([ONE], "")


def test_a_block_on_another_thread_gives_the_main_threads_pool_back(run):
    code = """
entered, done = threading.Event(), threading.Event()
def block():
    with topomap.pinned("gpu:0"): entered.set(); done.wait()
(thread := threading.Thread(target=block)).start()
entered.wait(); within = team(); done.set(); thread.join(); say(within, team())"""
    assert run(code) == ([1, 2], "")


SELECT = "import torch; torch.cuda.set_device(1); say(counts(), os.environ.get('OMP_NUM_THREADS'))"


def test_a_follower_lowers_them_and_gives_back_with_a_second_gpu(run):
    assert run(SELECT, *FOLLOW) == ([ONE, None], "")
    assert run(SELECT.replace("(1)", "(1); torch.cuda.set_device(0)"), *FOLLOW)[0] == [BOTH, None]


def test_under_follow_only_a_count_from_before_the_job_is_the_users(run):
    assert run(SELECT, *FOLLOW, "env", "OMP_NUM_THREADS=2") == ([ONE, "1"], "")
    found, warnings = run(SELECT, *FOLLOW, OMP_NUM_THREADS="2")
    assert found == [BOTH, "2"] and "OMP_NUM_THREADS='2' is more threads" in warnings


@pytest.mark.parametrize("own", ["", "__version__ = '3.6.0'"], ids=["none", "an old one"])
def test_a_follower_needs_no_threadpoolctl_of_its_own(run, tmp_path, own):
    venv.create(tmp_path / "env")
    if own:
        (next(tmp_path.glob("env/lib/*/site-packages")) / "threadpoolctl.py").write_text(own)
    code = """import ctypes, importlib.util, json, os, sys, torch
team = ctypes.CDLL(os.environ["TEAM"]).team
torch.cuda.set_device(1)
found = importlib.util.find_spec("threadpoolctl")
print(json.dumps([team(), bool(found), "threadpoolctl" in sys.modules]))"""
    python = tmp_path / "env/bin/python"
    assert run(code, *FOLLOW, start="", python=python) == ([1, bool(own), False], "")
    # As after `pip install --no-deps`.
    code = code.replace(
        "torch.cuda.set_device(1)", "import topomap; topomap.pin('gpu:0', strict=True)"
    )
    found, warnings = run(code, start="", python=python, PYTHONPATH=f"{ROOT}:{ROOT}/tests/drivers")
    assert found[0] == 2 and "threadpoolctl 3.7 or later is not installed" in warnings


def test_threadpoolctl_is_loaded_only_beside_such_a_library(run):
    code = "import sys, topomap as t; t.pin('gpu:0'); print(str([*sys.modules]).count('poolctl'))"
    assert run(code, start="") == (0, "")


def test_pocl_starts_a_thread_for_each_of_the_workers_cores(run):
    code = (
        "import pyopencl; print(pyopencl.create_some_context(False).devices[0].max_compute_units)"
    )
    worker = (TOPOMAP, "run", "--near", "gpu:1", "--")
    assert run(code, *worker, start="") == (1, "")
    assert "POCL_AFFINITY" in run("print(0)", *worker, start="", POCL_AFFINITY="1")[1]
    code = "import json, os; print(json.dumps(os.environ.get('POCL_MAX_PTHREAD_COUNT')))"
    assert run(code, *worker, start="", POCL_CPU_MAX_CU_COUNT="1") == (None, "")


TORCH = program("starts/real_torch")


@pytest.mark.large
@pytest.mark.parametrize("earlier", ["", "torch.set_num_threads(2)", "counts()"])
def test_real_pytorch(run, earlier):
    code = f"""{earlier}
with topomap.pinned("gpu:0"): within = counts(), on_a_thread()
print(json.dumps([*within, counts(), on_a_thread()]))"""
    assert run(code, start=TORCH, PYTHONPATH="") == ([[1], [1], [2], [2]], "")


@pytest.mark.large
def test_real_pytorch_on_the_main_thread_when_another_pins(run):
    code = """counts()
(thread := threading.Thread(target=topomap.pin, args=["gpu:0"])).start(); thread.join()
print(counts())"""
    assert run(code, start=TORCH, PYTHONPATH="") == ([1], "")


@pytest.mark.large
def test_a_pin_inside_a_block_leaves_real_pytorch_as_it_was(run):
    code = 'with topomap.pinned("all"): topomap.pin("gpu:0")\nprint([counts(), on_a_thread()])'
    assert run(code, start=TORCH, PYTHONPATH="") == ([[2], [2]], "")


@pytest.mark.large
def test_real_pytorch_grows_after_the_block_in_which_it_loaded(run):
    code = f"import topomap\nwith topomap.pinned('gpu:0'): exec({TORCH!r}); within = counts()\n"
    assert run(code + "print([within, counts()])", start="", PYTHONPATH="") == ([[1], [2]], "")


@pytest.mark.large
def test_a_pool_after_importing_real_pytorch_is_silent(run):
    code = "with topomap.WorkerPool(2, mp_context='fork') as pool: print(pool.broadcast(counts))"
    assert run(code, start=TORCH, PYTHONPATH="") == ([[1], [1]], "")


@pytest.mark.large
def test_real_numba(run):
    code = """import numba
before = numba.get_num_threads()
with topomap.pinned("gpu:0"): within = numba.get_num_threads()
say(before, within, numba.get_num_threads())"""
    assert run(code)[0] == [2, 1, 2]


@pytest.mark.large
@pytest.mark.parametrize("quota", [None, 1])
def test_real_joblib_keeps_its_own_limit_under_run(run, quota):
    code = """from joblib import Parallel, delayed
say(*Parallel(n_jobs=2)(delayed(os.getenv)("OPENBLAS_NUM_THREADS") for _ in "ab"),
    *Parallel(n_jobs=2)(delayed(os.getenv)("OMP_NUM_THREADS") for _ in "ab"))"""
    worker = (TOPOMAP, "run", "--near", "all", "--")
    assert run(code, *worker, quota=quota)[0] == ["1"] * 4


@pytest.mark.large
def test_forked_workers_of_a_parent_that_has_used_its_pool(run):
    code = """
def worker(results):
    try:
        torch.accelerator.set_device_index(1)
    except (AttributeError, RuntimeError):  # This build may have no GPUs, but the hook comes first.
        pass
    (torch.ones(999, 999) * 2).sum()
    results.put(counts())
torch.set_num_threads(2); (torch.ones(999, 999) * 2).sum(); torch.set_num_threads = None
context, found = multiprocessing.get_context("fork"), []
for _ in range(100):
    process = context.Process(target=worker, args=[results := context.Queue()], daemon=True)
    process.start()
    found.append(results.get(timeout=60))
    process.join()
print(json.dumps(found))"""
    found, warnings = run(code, *FOLLOW, start=TORCH, PYTHONPATH="")
    assert found == [[1]] * 100 and not warnings
