"""`pin PID` does not silently crowd a process's threads onto too few CPUs."""

import json
import os
import re
import subprocess
import sys

import pytest

from tests.helpers import TOPOMAP, on_built, program, shell, two_gpus
from topomap.processes import move
from topomap.processes.thread_pools import busy_threads
from topomap.testing import stand_in

# Each job prints a line once its threads are as the test needs them.
NUMPY = "import numpy; a = numpy.ones((400, 400)); a @ a\n"
BUSY_POOL = NUMPY + "print()\nwhile True: a @ a"
# OpenBLAS's threads spin for a while after their last work.
RESTING_POOL = f"""{NUMPY}
from topomap.sysfs.process import runnable_threads
while runnable_threads(os.getpid()) > 1: time.sleep(0.02)
"""
IDLE_THREADS = "for _ in range(8): threading.Thread(target=time.sleep, args=[600]).start()\n"
REST = "print(); time.sleep(600)"
BUSY_THREADS = """
import hashlib
for _ in range(3):
    threading.Thread(target=hashlib.pbkdf2_hmac, args=["sha256", b"", b"", 2**30]).start()
print()
"""

SERVER = program("pin_busy_workers")
BOTH = [0, 1]
COUNTS = "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "GOTO_NUM_THREADS"


@pytest.fixture
def pin(tmp_path, monkeypatch):
    """Gives each worker's and its loader's CPUs, and `pin`'s status, output and warnings."""
    for name in COUNTS:
        monkeypatch.delenv(name, raising=False)
    prefix = (*on_built(two_gpus(), tmp_path), "taskset", "-c", "0,1", sys.executable, "-c", SERVER)

    def run(jobs, *words, env=None):
        return json.loads(shell(*prefix, json.dumps([TOPOMAP, jobs, words]), env=env).stdout)

    return run


def codes(output):
    return [warning["code"] for warning in json.loads(output)["warnings"]]


STAYS, WARNS, QUIET = (BOTH, 1, ["threads-busy"]), ([0], 0, ["pool-oversized"]), ([0], 0, [])
ROWS = {  # the job and the flags; then its CPUs, the status under --strict, and the warnings
    "a busy pool stays": (BUSY_POOL, "", STAYS),
    "naming a GPU is not naming CPUs": (BUSY_POOL, "--near gpu:0", STAYS),
    "a named CPU is obeyed": (BUSY_POOL, "--near cpu:0", WARNS),
    "so is a named node": (BUSY_POOL, "--near numa:0", WARNS),
    "a pool at rest stays too": (RESTING_POOL + REST, "", STAYS),
    "unless its CPU is named": (RESTING_POOL + REST, "--near cpu:0", WARNS),
    "busy threads need no library to stay": (BUSY_THREADS, "", STAYS),
    "nor to be warned of": (BUSY_THREADS, "--near cpu:0", WARNS),
    "idle threads are no pool": (IDLE_THREADS + REST, "", QUIET),
    "one busy thread fits": (IDLE_THREADS + "print()\nwhile True: pass", "", QUIET),
    "a move that does not narrow is harmless": (
        "os.sched_setaffinity(0, [1])" + BUSY_THREADS,
        "",
        QUIET,
    ),
    "a dry run refuses too": (BUSY_POOL, "--dry-run", STAYS),
    "a dry run warns too": (BUSY_POOL, "--near cpu:0 --dry-run", (BOTH, *WARNS[1:])),
}


@pytest.mark.parametrize(("job", "flags", "expected"), ROWS.values(), ids=ROWS)
def test_what_becomes_of_a_job(pin, job, flags, expected):
    ((cpus, _),), status, output, _ = pin([job], "--json", *flags.split())
    assert (cpus, status, codes(output)) == expected


@pytest.mark.parametrize(
    ("env", "advice"),
    [
        ({}, "restart it under `topomap run`, or move"),
        ({"OMP_NUM_THREADS": "1"}, None),
        ({"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "2"}, "with OPENBLAS_NUM_THREADS=1"),
        ({"OMP_NUM_THREADS": "many"}, "restart it under `topomap run`, or move"),
    ],
    ids=["none", "one that fits", "the library's own comes first", "no number"],
)
def test_variables_bound_a_pool(pin, env, advice):
    *_, warnings = pin([RESTING_POOL + IDLE_THREADS + REST], env=env)
    assert advice in warnings if advice else not warnings


def test_a_refusal_says_why_and_claims_no_move(pin):
    _, _, output, warnings = pin([BUSY_THREADS], "--children")
    assert output.count("after:  not moved") == 2
    assert "3 busy threads would share 1 CPU(s)" in warnings
    flags = re.search(r"`topomap pin \d+ (.*)`", warnings)[1].split()
    assert pin([BUSY_THREADS], *flags)[:2] == [[[[0], [0]]], 0]
    (entry,) = json.loads(pin([BUSY_THREADS], "--json")[2])["moves"]
    assert (entry["cpus"], entry["after"]) == ("0-1", entry["before"])


def test_a_busy_worker_keeps_its_loader_while_the_others_move(pin):
    masks, status, output, _ = pin([BUSY_POOL, REST], "--children", "--json")
    assert (masks, status, codes(output)) == ([[BOTH, BOTH], [[1], [1]]], 1, ["threads-busy"])


def test_a_family_is_sampled_once_and_keeps_its_pages(cli, monkeypatch):
    if not os.sched_getaffinity(0) >= {0, 1}:
        pytest.skip("needs the built machine's CPUs")
    samples, migrated = [], []
    monkeypatch.setattr(move, "busy_threads", lambda p: samples.append(p) or busy_threads(p))
    monkeypatch.setattr(move, "migrate_pages", lambda pid, *_: migrated.append(pid))
    code = f"import os, threading\nos.sched_setaffinity(0, [0, 1]); os.fork(){BUSY_THREADS}"
    with subprocess.Popen([sys.executable, "-uc", code], stdout=-1, start_new_session=True) as job:
        try:
            job.stdout.read(2)
            with stand_in(two_gpus()):
                cli("pin", job.pid, "--near", "gpu:0", "--children", "--migrate")
        finally:
            os.killpg(job.pid, 9)
    assert ([len(pids) for pids in samples], migrated) == ([2], [])
