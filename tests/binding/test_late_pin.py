"""What a late pin does about threads and children that it cannot simply move or resize."""

import glob
import sys
from pathlib import Path

import pytest

from tests.helpers import ROOT, program, shell
from topomap.sysfs.cgroup import free_tasks
from topomap.testing import build

needs_monitoring = pytest.mark.skipif(sys.version_info < (3, 12), reason="needs sys.monitoring")


def test_a_thread_is_parked_for_each_cpu_that_was_taken_until_it_is_given_back(run):
    code = "with topomap.pinned('gpu:1'): within = parked()\nsay(within, settled())"
    assert run(code) == ([[[1], [1]], True], "")


def test_nothing_is_parked_for_a_library_that_loaded_under_the_mask(run):
    code = "import os, topomap; topomap.pin('gpu:0'); exec(open(os.environ['START']).read())"
    assert run(f"{code}; topomap.pin('gpu:1'); say(parked())", start="") == ([[]], "")


def test_a_forked_child_parks_only_what_its_parent_has_not(run):
    code = """
topomap.pin("gpu:0")
if os.fork(): os.wait()
else: topomap.pin("gpu:1"); say(mask(), parked(), team())"""
    assert run(code)[0] == [[1], [], 1]


def test_an_oversized_team_sleeps_where_it_would_have_spun(run):
    """A thread that stops spinning gives up its CPU of its own accord, which the kernel counts."""
    code = """import resource
topomap.pin("gpu:0")
library.omp_set_num_threads(2)
def switches(): return resource.getrusage(resource.RUSAGE_SELF)
before = switches()
sizes = {team() for _ in range(200)}
after = switches()
say(*sizes, after.ru_nvcsw - before.ru_nvcsw >= 100)"""
    # With this count, a thread spins until the scheduler takes its CPU away.
    assert run(code, GOMP_SPINCOUNT="infinite")[0] == [2, True]


@pytest.mark.parametrize("limit", ["RLIMIT_AS, (1 << 40,) * 2", "RLIMIT_NPROC, (15, 15)"])
def test_nothing_is_parked_near_a_limit(run, limit):
    code = f"import resource; resource.setrlimit(resource.{limit}); topomap.pin('gpu:0')"
    found, warnings = run(f"{code}; say(parked(), counts())")
    assert found == [[], [1, 1]] and "making its idle threads sleep" in warnings


def test_the_tightest_cgroup_limits_the_tasks():
    built = build().set("proc/self/cgroup", "0::/pod/job")
    assert free_tasks(built.load().source.files) is None
    built.set("sys/fs/cgroup/pod/job/pids.max", "max").set("sys/fs/cgroup/pod/pids.max", "2048")
    assert free_tasks(built.set("sys/fs/cgroup/pod/pids.current", "48").load().source.files) == 2000


@needs_monitoring
def test_a_thread_that_has_computed_gets_the_lower_count_and_then_its_own(run):
    code = """from concurrent.futures import ThreadPoolExecutor, thread
requests = ThreadPoolExecutor(1)
def there(): return requests.submit(team).result()
before = there()
with topomap.pinned("gpu:0"): within = there()
after = there()
say(before, within, after, sys.monitoring.get_local_events(4, thread._worker.__code__))"""
    assert run(code) == ([2, 1, 2, 0], "")


@pytest.fixture(scope="module")
def llvm(tmp_path_factory):
    """Variables under which the scripts' OpenMP is LLVM's, which also serves GCC's programs."""
    if not (found := glob.glob("/usr/lib/llvm-*/lib/libomp.so.5")):
        pytest.skip("needs LLVM's OpenMP")
    folder = tmp_path_factory.mktemp("llvm")
    shell("cc", "-fopenmp", "-fPIC", "-c", ROOT / "tests/drivers/team.c", cwd=folder)
    rpath = f"-Wl,-rpath,{Path(found[0]).parent}"
    shell("cc", "-shared", "-o", "libteam.so", "team.o", found[0], rpath, cwd=folder)
    return {"TEAM": str(folder / "libteam.so")}


WITH_LLVM = 'assert "libomp" in open("/proc/self/maps").read()\n'


@pytest.mark.parametrize("earlier", ["", "library.omp_get_max_threads()", "team()"])
def test_llvms_threads_and_forked_children_stay_with_their_worker(run, llvm, earlier):
    code = f"{earlier}\ntopomap.pin('cpu:1'); team(); say(every_mask(), in_a_child())"
    assert run(WITH_LLVM + code, **llvm)[0] == [[1], [1]]


def test_so_does_a_team_that_keeps_its_size(run, llvm):
    code = "library.omp_get_max_threads(); topomap.pin('cpu:1'); say(team(), every_mask())"
    assert run(WITH_LLVM + code, OMP_NUM_THREADS="2", **llvm)[0] == [2, [1]]


def test_a_lasting_pin_comes_before_llvms_first_call(run, llvm):
    code = "topomap.pin('cpu:1'); on_a_thread(lambda: say(team(), every_mask()))"
    assert run(WITH_LLVM + code, **llvm)[0] == [1, [1]]


def test_llvm_has_every_cpu_again_after_a_block(run, llvm):
    code = "with topomap.pinned('cpu:1'): within = in_a_child()\n"
    code += "on_a_thread(lambda: say(within, team(), mask()))"
    assert run(WITH_LLVM + code, **llvm)[0] == [[1], 2, [0, 1]]


def test_the_children_of_a_fork_server_that_started_before_the_pin(run):
    assert run(program("pools/fork_server_children"), start="", PYTHONPATH=str(ROOT)) == (
        [[[0, 1], 2], True, [[1], 1], [[0, 1], 2]],
        "",
    )


def test_a_child_of_the_old_fork_server_still_reports_how_it_ended(run):
    assert run(program("pools/fork_server_statuses"), start="", PYTHONPATH=str(ROOT))[0] == [
        8,
        9,
        7,
        0,
    ]


def test_llvm_leaves_the_child_of_a_bound_thread_on_its_cpus(run, llvm):
    code = "topomap.pin('cpu:1', thread=True); say(in_a_child())"
    assert run(WITH_LLVM + code, **llvm)[0] == [[1]]


SLEEPER = """from concurrent.futures import ThreadPoolExecutor
requests = ThreadPoolExecutor(1)
def there(): return requests.submit(team).result()
"""


@needs_monitoring
@pytest.mark.parametrize("later", ["topomap.pin('gpu:0')", "with topomap.pinned('gpu:1'): pass"])
def test_a_thread_that_sleeps_through_several_pins(run, later):
    assert run(f"{SLEEPER}there(); topomap.pin('gpu:0')\n{later}\nsay(there())")[0] == [1]


@needs_monitoring
def test_a_library_that_loads_inside_a_block_grows_for_other_threads_too(run):
    code = "import os, topomap\nwith topomap.pinned('gpu:0'):\n"
    code += f"    exec(open(os.environ['START']).read() + {SLEEPER!r}); within = there()\n"
    assert run(code + "say(within, there())", start="")[0] == [1, 2]


@needs_monitoring
def test_a_sleeping_thread_does_not_slow_others_in_the_same_function(run):
    assert run(program("pools/sleeping_thread"), start="", PYTHONPATH=str(ROOT))[0] == [True, 1]
