"""`thread=True`: on this host's two CPUs with a built GPU each, and on a stand-in for more."""

import itertools
import json
import os
import sys
import threading
import warnings

import pytest

import topomap
from tests.helpers import TOPOMAP, on_built, program, shell, two_gpus
from topomap.testing import build, stand_in

START = program("starts/threads")


@pytest.fixture
def run(tmp_path, drivers):
    prefix = (*on_built(two_gpus(), tmp_path), "taskset", "-c", "0,1")

    def run(code, *before, **env):
        env = {"TEAM": str(drivers / "libteam.so")} | env
        result = shell(*prefix, *before, sys.executable, "-c", START + code, env=env)
        return json.loads(result.stdout), result.stderr

    return run


TWO = """
def work(gpu):
    with pinned(gpu, thread=THREAD):
        both.wait(); found = cpus(), held(); both.wait()
    return found
before = dict(os.environ)
say(together(work, "gpu:0", "gpu:1"), cpus(), held(), before == os.environ)"""


def test_two_threads_each_keep_their_own(run):
    found = run(TWO.replace("THREAD", "True"))
    assert found == ([[[[0], [0]], [[1], [1]]], [0, 1], None, True], "")


def test_blocks_for_the_process_that_overlap_are_advised(run):
    code = TWO.replace("THREAD", "False, strict=True")
    assert run(code)[1].count("pass thread=True") == 1
    assert run(code.replace("gpu:1", "gpu:0"))[1] == ""
    assert run("with pinned('gpu:0'), pinned('gpu:1'): say()")[1] == ""


def test_it_exports_nothing_and_moves_no_other_thread(run):
    code = (
        "e = dict(os.environ); on_a_thread(lambda: pin('gpu:1', thread=True, memory='preferred'))"
    )
    code = code.replace("gpu:1", "gpu:0")
    code += "\nsay(cpus(), held(), e == os.environ, topomap.current_binding().policy)"
    assert run(code) == ([[0, 1], None, True, None], "")


def test_a_bound_thread_and_those_it_starts_still_plan_from_the_process(run):
    code = """pin("gpu:0", thread=True)
child = on_a_thread(lambda: [cpus(), held(), pin("gpu:1", thread=True).fit, cpus()])
say(child, sorted(topomap.load().allowed_cpus), pin("gpu:1", thread=True).fit, cpus())"""
    assert run(code) == ([[[0], None, "local", [1]], [0, 1], "local", [1]], "")


def test_blocks_nest(run):
    code = """with pinned("gpu:0", thread=True):
    with pinned("gpu:1", thread=True): inner = cpus(), held()
    outer = cpus(), held()
say(inner, outer, cpus(), held())"""
    assert run(code)[0] == [[[1], [1]], [[0], [0]], [0, 1], None]


@pytest.mark.parametrize("before", [(), (TOPOMAP, "run", "--near", "gpu:0", "--")])
def test_it_keeps_within_the_processs_placement(run, before):
    code = "pin('gpu:0'); " * (not before) + "say(pin('gpu:1', thread=True).fit, cpus())"
    found, said = run(code, *before, TOPOMAP_OPTIONS="--rebind")
    assert found == ["remote", [0]] and "distant ones" in said


def test_a_pin_of_the_process_replaces_a_threads(run):
    code = """pin("gpu:0", thread=True)
with pinned("gpu:1"): within = cpus(), held()
after = cpus(), held(); pin("all"); say(within, after, cpus(), held())"""
    assert run(code)[0] == [[[1], [1]], [[0], [0]], [0, 1], [0, 1]]


def test_a_threads_block_that_ends_within_one_for_the_process(run):
    code = """own, whole = pinned("gpu:0", thread=True), pinned("gpu:1")
own.__enter__(); whole.__enter__(); own.__exit__(None, None, None)
between = cpus(); whole.__exit__(None, None, None); say(between, cpus(), held())"""
    assert run(code)[0] == [[1], [0, 1], None]


def test_a_forked_child_has_only_the_threads_cpus(run):
    code = (
        "pin('gpu:1', thread=True); os.wait() if os.fork() else say(*topomap.load().allowed_cpus)"
    )
    assert run(code)[0] == [1]


def test_only_that_threads_openmp_count_is_lowered(run):
    code = """import numpy, threadpoolctl
team = ctypes.CDLL(os.environ["TEAM"]).team
def work():
    with pinned("gpu:1", thread=True): within = team(); both.wait(); both.wait()
    return within, team()
with ThreadPoolExecutor() as pool:
    result = pool.submit(work); both.wait()
    main = team(), [each["num_threads"] for each in threadpoolctl.threadpool_info()]; both.wait()
say(result.result(), *main)"""
    assert run(code) == ([[1, 2], 2, [2, 2]], "")


@pytest.mark.large
def test_so_it_is_with_real_pytorch(run):
    code = """import torch
def count(): torch.ones(999, 999).sum(); return torch.get_num_threads()
def work():
    with pinned("gpu:1", thread=True): return count(), on_a_thread(torch.get_num_threads)
say(on_a_thread(work)[0], count())"""
    assert run(code) == ([1, 2], "")


def test_the_log_names_the_thread(run, tmp_path):
    code = "pin('all'); say(on_a_thread(lambda: pin(1, thread=True) and threading.get_native_id()))"
    (thread,), _ = run(code, TOPOMAP_LOG=str(log := tmp_path / "log"))
    assert [json.loads(line)["thread"] for line in log.read_text().splitlines()] == [None, thread]


def test_current_binding_is_the_kernels_whoever_bound_it():
    code = "import topomap; b = topomap.current_binding(); print(b.cpus, *b[1:])"
    cpu = max(os.sched_getaffinity(0))
    pinned = ("taskset", "-c", cpu, sys.executable, "-c", code)
    assert shell(*pinned).stdout == f"{cpu} {cpu} None ()\n"
    assert shell(TOPOMAP, "run", "--memory", "bind", *pinned).stdout == f"{cpu} {cpu} bind (0,)\n"


def in_threads(calls):
    threads = [threading.Thread(target=topomap.pin, kwargs=c | {"thread": True}) for c in calls]
    for thread in threads:
        thread.start()
        thread.join()


@pytest.mark.parametrize(
    "process", [None, {"device": "numa:1"}, {"rank": 1, "size": 2, "gpus_per_worker": 4}]
)
@pytest.mark.parametrize(
    "call",
    [
        lambda n: {"device": f"gpu:{4 + n}", "slice": True},
        lambda n: {"rank": n, "size": 4},
        lambda n: {"device": f"gpu:{4 + n}", "rank": n, "size": 4},
        lambda n: {"device": "gpu:4", "rank": n, "size": 4, "devices": "gpu:4"},
        lambda n: {"device": "numa:1", "rank": n, "size": 4},
    ],
    ids=["slices", "ranks", "ranks that name GPUs", "ranks of one GPU", "ranks of a node"],
)
def test_threads_get_cores_of_their_own(process, call):
    with stand_in(build(gpus=8, opencl=False)) as noted, warnings.catch_warnings(action="ignore"):
        whole = topomap.pin(**process).cpus if process else topomap.load().cpus
        in_threads(map(call, range(4)))
        assert not process or topomap.current_placement() == noted[0]
    assert all(each.thread and each.cpus <= whole and len(each.cpus) >= 4 for each in noted[-4:])
    assert all(a.cpus.isdisjoint(b.cpus) for a, b in itertools.combinations(noted[-4:], 2))


def test_a_threads_rank_is_not_taken_for_its_processs():
    with stand_in(build(gpus=2, opencl=False)):
        whole = topomap.pin(rank=1, size=2)
        assert len(topomap.pin(rank=1, size=2, thread=True).cpus) * 2 == len(whole.cpus)


def test_a_sites_count_of_cores_is_for_whole_workers(monkeypatch):
    with stand_in(build(gpus=2, opencl=False)):
        monkeypatch.setenv("TOPOMAP_OPTIONS", "--cores-per-worker 4 --no-smt")
        topomap.pin("gpu:0")
        assert str(topomap.pin(rank=1, size=2, thread=True).cpus) == "2-3"


def test_the_fixture_notes_threads_and_policies(topomap_machine, topomap_bindings):
    topomap_machine(build(gpus=2))
    with topomap.pinned("gpu:1", thread=True, memory="bind") as own:
        assert topomap.current_placement() == own
    assert topomap.current_placement() is None
    topomap.pin("gpu:0")
    noted = [(each.thread, each.policy, each.memory_nodes) for each in topomap_bindings]
    assert noted == [(True, "bind", (1,)), (False, None, (0,))]


def test_openmps_variables_cannot_be_a_threads():
    with pytest.raises(topomap.PlanError, match="exports no variables"):
        topomap.pin(thread=True, omp=True)


def test_a_thread_keeps_its_binding_when_the_process_block_ends(run):
    code = """
def work(is_outer):
    if is_outer:
        with pinned("gpu:1"): both.wait(); both.wait()
        return both.wait() * 0 or cpus()
    both.wait()
    with pinned("cpu:1", thread=True): both.wait(); both.wait(); inside = cpus(), held()
    return inside, cpus(), held()
say(*together(work, True, False))"""
    assert run(code)[0] == [[0, 1], [[[1], [1]], [0, 1], None]]


def test_a_block_that_has_ended_leaves_no_trace(run):
    code = """
with pinned("gpu:0", thread=True): os.sched_setaffinity(0, {1})
after = cpus()
os.sched_setaffinity(0, {0})
say(after, sorted(topomap.load().allowed_cpus))"""
    assert run(code)[0] == [[0, 1], [0]]


def test_a_thread_with_a_gpu_that_its_process_lacks_is_shared():
    with stand_in(build(gpus=8).load()), topomap.pinned(["gpu:0", "gpu:1"]):
        for gpu in range(4):
            with topomap.pinned(f"gpu:{gpu}", thread=True, slice=True) as placement:
                assert placement.shared == (gpu > 1)
