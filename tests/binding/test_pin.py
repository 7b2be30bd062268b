"""`pin`, `pinned` and `WorkerPool`. What changes a process for good runs in another one."""

import os
import signal
import sys
import threading
import time
from concurrent.futures import CancelledError

import pytest

import topomap
from tests.helpers import PROGRAMS, SERVER, assert_disjoint, load_once, python, shell, wait_until
from topomap import CpuSet
from topomap.binding import masks as affinity


def mask(thread=0):
    return CpuSet(os.sched_getaffinity(thread))


def test_pinned_moves_every_thread_and_puts_all_back(two_cores):
    stop, env = threading.Event(), dict(os.environ)
    early, late = (threading.Thread(target=stop.wait) for _ in range(2))
    early.start()
    try:
        with pytest.raises(KeyError), topomap.pinned(rank=1, size=2) as placement:
            late.start()
            assert placement.applied and placement == topomap.current_placement()
            assert mask() == mask(early.native_id) == placement.cpus < two_cores.allowed_cpus
            raise KeyError
        assert mask() == mask(early.native_id) == mask(late.native_id) == two_cores.allowed_cpus
        assert dict(os.environ) == env
    finally:
        stop.set()


def test_a_second_pin_is_not_confined_by_the_first(two_cores):
    with topomap.pinned(rank=0, size=2) as first, topomap.pinned(rank=1, size=2) as second:
        assert_disjoint([first.cpus, second.cpus], 2)


def test_with_no_gpu_nothing_changes():
    if topomap.load(opencl=False).gpus:
        pytest.skip("this machine has a GPU")
    assert not topomap.pin().applied


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        pytest.param({"device": "numa:999"}, topomap.SelectorError, id="no such node"),
        pytest.param({"device": 0}, topomap.SelectorError, id="no such GPU"),
        pytest.param({"cores_per_worker": 999}, topomap.PlanError, id="too many cores"),
        pytest.param({"rank": 2, "size": 2}, topomap.PlanError, id="a rank past the size"),
        pytest.param({"size": 2}, topomap.PlanError, id="a size without a rank"),
        pytest.param({"memory": "near"}, topomap.PlanError, id="no such policy"),
        pytest.param({"sise": 2}, TypeError, id="a misspelt keyword"),
    ],
)
def test_wrong_arguments_are_errors(arguments, error):
    with pytest.raises(error):
        topomap.pin(**arguments)


def test_a_recording_cannot_be_bound_to():
    with pytest.raises(topomap.BindError, match="not this one"):
        topomap.pin(machine=load_once(SERVER))


def test_a_mask_that_the_kernel_narrows_is_noticed(two_cores):
    machine = topomap.load(allowed_cpus=CpuSet([9999]) | two_cores.allowed_cpus)
    machine.hardware.online |= CpuSet([9999])  # as if it went offline a moment ago
    request = {"machine": machine, "rank": 0, "size": 1, "devices": "machine"}
    with pytest.warns(topomap.TopomapWarning) as caught, topomap.pinned(**request) as placement:
        assert placement.cpus == two_cores.allowed_cpus
    assert "the kernel gave" in str(caught[-1].message) and caught[-1].filename == __file__


def test_strict_raises_in_place_of_warning(monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "x")
    with pytest.warns(topomap.TopomapWarning, match="LOCAL_RANK") as caught:
        assert not topomap.pin().applied
    assert caught[0].filename == __file__
    with pytest.raises(topomap.BindError, match="LOCAL_RANK"):
        topomap.pin(strict=True)


OPENMP = """
import ctypes, json, os, warnings, topomap
ctypes.CDLL("libgomp.so.1")
shrunk = len(os.sched_getaffinity(0))
with warnings.catch_warnings(record=True) as caught:
    placement = topomap.pin(rank=1, size=2)
print(json.dumps([shrunk, str(placement.cpus), [str(w.message) for w in caught]]))
"""


def test_openmp_is_noticed(two_cores):
    shrunk, cpus, (warning,) = python(OPENMP, env={"OMP_PROC_BIND": "true"})
    assert (shrunk, cpus) == (1, str(topomap.plan(two_cores, 2)[1].cpus)) and "OpenMP" in warning


SHRUNK_LAUNCHER = """
import ctypes, json, os, subprocess, sys
ctypes.CDLL("libgomp.so.1")
env = os.environ | {"LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2"}
run = [sys.executable, "-m", "topomap", "run", "--dry-run", "--json", *sys.argv[1:]]
print(json.dumps(json.loads(subprocess.check_output(run, env=env))))
"""


def test_a_launcher_that_openmp_shrank_is_noticed(two_cores):
    env = {"OMP_PROC_BIND": "true"}
    assert "openmp-bound" in [w["code"] for w in python(SHRUNK_LAUNCHER, env=env)["warnings"]]
    assert not python(SHRUNK_LAUNCHER, "--rebind", env=env)["workers"][0]["shared"]


def report(_=None):
    return topomap.current_placement(), mask(), topomap.pin().cpus, os.environ.get("MARK")


def mark(value):
    os.environ["MARK"] = value


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_pool(two_cores, method):
    # The parent is pinned to the first worker's cores, and the second worker still gets its own.
    with (
        topomap.pinned(rank=0, size=2),
        topomap.WorkerPool(2, mp_context=method, initializer=mark, initargs=("x",)) as pool,
    ):
        assert [p.cpus for p in pool.placements] == [p.cpus for p in topomap.plan(two_cores, 2)]
        expected = [(p, p.cpus, p.cpus, "x") for p in pool.placements]
        assert pool.broadcast(report) == expected
        assert set(pool.map(report, range(6))) <= set(expected)
        with pytest.raises(ZeroDivisionError):
            pool.broadcast(divmod, 1, 0)
        assert pool.submit(pow, 2, 5).result() == 32


def test_an_impossible_pool_fails_before_it_starts():
    with pytest.raises(topomap.PlanError):
        topomap.WorkerPool(cores_per_worker=999)


def test_a_misspelt_keyword_names_the_function():
    calls = {"pin": topomap.pin, "WorkerPool": topomap.WorkerPool}
    for name, call in (calls | {"plan": lambda **k: topomap.plan(load_once(SERVER), **k)}).items():
        with pytest.raises(
            TypeError, match=rf"^{name}\(\) got an unexpected keyword argument 'smtt'"
        ):
            call(smtt=False)


def test_blocks_that_overlap_in_two_threads_leave_nothing_behind(two_cores):
    entered, leave, env = threading.Event(), threading.Event(), dict(os.environ)

    def second():
        with topomap.pinned(rank=1, size=2):
            entered.set()
            leave.wait()

    with topomap.pinned(rank=0, size=2):
        (thread := threading.Thread(target=second)).start()
        entered.wait()
    during = mask()
    leave.set()
    thread.join()
    assert during == topomap.plan(two_cores, 2)[1].cpus
    assert (mask(), dict(os.environ)) == (two_cores.allowed_cpus, env)


def test_a_thread_that_starts_as_the_block_ends_is_not_left_behind(two_cores, monkeypatch):
    stop, listing = threading.Event(), affinity.thread_masks
    late = threading.Thread(target=stop.wait)

    def start_after_listing(pid):
        masks = listing(pid)
        if not late.ident:
            late.start()
        return masks

    with topomap.pinned(rank=0, size=2):
        monkeypatch.setattr(affinity, "thread_masks", start_after_listing)
    found = mask(late.native_id)
    stop.set()
    assert found == two_cores.allowed_cpus


def test_the_placement_outlasts_a_change_of_visible_devices(monkeypatch):
    with topomap.pinned("numa:0") as placement:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
        assert topomap.current_placement() == placement
        ask = "import json, topomap; print(json.dumps(bool(topomap.current_placement())))"
        assert not python(ask)  # as a Ray actor, which is a worker of its own


def who(_=None):
    return topomap.current_placement().rank, str(mask()), os.getpid()


def test_a_retired_worker_is_replaced_in_its_place(two_cores):
    with topomap.WorkerPool(max_workers=2, max_tasks_per_child=2) as pool:
        rounds = [pool.broadcast(who) for _ in range(5)]
        expected = [(p.rank, str(p.cpus)) for p in pool.placements]
        assert all([report[:2] for report in reports] == expected for reports in rounds)
        assert rounds[0] == rounds[1] != rounds[2] == rounds[3] != rounds[4]
        assert len(list(pool.map(who, range(9), timeout=120))) == 9
    with pytest.raises(topomap.PlanError, match="disagree"):
        topomap.WorkerPool(1, max_workers=2)


def linger():
    threading.Timer(3, int).start()  # The worker cannot end until this thread has.
    return topomap.current_placement().rank


def test_a_replacement_waits_for_a_worker_that_is_slow_to_end():
    with topomap.WorkerPool(1, max_tasks_per_child=1) as pool:
        assert pool.submit(linger).result() == 0
        wait_until(lambda: not pool._processes)
        assert pool.submit(who).result()[0] == 0


def hold(path):
    wait_until(lambda: os.path.exists(path))


def test_an_interrupted_broadcast_leaves_the_pool_usable(tmp_path):
    with topomap.WorkerPool(2) as pool:
        busy = pool.submit(hold, tmp_path / "go")
        threading.Timer(0.5, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            pool.broadcast(os.mkdir, tmp_path / "ran")
        try:  # the idle worker is free again, while the other is still busy
            assert pool.submit(pow, 2, 5).result(60) == 32
        finally:
            (tmp_path / "go").touch()
        busy.result(60)
        assert [report[0] for report in pool.broadcast(who)] == [0, 1]
    assert not (tmp_path / "ran").exists()


def test_a_cancelled_broadcast_ends(tmp_path):
    pool, outcome = topomap.WorkerPool(6), []
    for _ in range(10):  # six run and four are queued, so the broadcast is only partly sent
        pool.submit(hold, tmp_path / "go")

    def broadcast():
        try:
            pool.broadcast(who)
        except CancelledError as error:
            outcome.append(error)

    (thread := threading.Thread(target=broadcast, daemon=True)).start()
    time.sleep(0.5)
    threading.Timer(0.5, (tmp_path / "go").touch).start()
    pool.shutdown(cancel_futures=True)
    thread.join(60)
    assert outcome


def test_a_child_that_is_forked_while_another_thread_uses_topomap_can_pin():
    assert shell(sys.executable, PROGRAMS / "fork_while_busy.py").stdout == f"{[0] * 20}\n"
