"""`topomap run`, as real processes."""

import os
import re
import shutil
import signal
import subprocess
import sys

import psutil
import pytest

import topomap
from tests.helpers import (
    PRINT_CPUS,
    SERVER,
    TOPOMAP,
    assert_disjoint,
    is_gone,
    masks,
    shell,
    wait_until,
)

HEAVY = {"pyopencl", "numpy", "networkx", "psutil", "pyudev", "rich", "subprocess"}
HEAVY |= {"ctypes", "dataclasses", "tarfile", "tomllib", "xml", "multiprocessing", "pynvml"}
HEAVY |= {f"topomap.{name}" for name in ("compute", "health", "network", "processes", "views")}


def test_it_binds_and_then_becomes_the_command(two_cores):
    cpu = max(two_cores.allowed_cpus)
    script = "echo $$ $PPID $TOPOMAP_THREADS; awk '/^Cpus_allowed_list/ {print $2}' /proc/$$/status"
    result = shell(TOPOMAP, "run", "--near", f"cpu:{cpu}", "--", "sh", "-c", script)
    _, parent, threads, cpus = result.stdout.split()
    assert (int(parent), threads, result.stderr) == (os.getpid(), "1", "")
    assert cpus == str(cpu)


@pytest.mark.parametrize("options", [(), ("--workers", "1")])
@pytest.mark.parametrize("ctype", [{}, {"LC_CTYPE": "C"}, {"LC_CTYPE": "C.UTF-8"}])
def test_signals_and_locale_are_as_a_shell_leaves_them(options, ctype):
    show = ("sh", "-c", "echo $LC_CTYPE; exec grep -E '^Sig(Ign|Blk)' /proc/self/status")
    env = {"LANG": "C", "LC_ALL": "", **ctype}
    plain = shell("env", *show, env=env).stdout
    assert shell("env", TOPOMAP, "run", *options, *show, env=env).stdout == plain


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        pytest.param(("--", "sh", "-c", "exit 7"), 7, id="the command's own"),
        pytest.param(("--", "no-such-command"), 127, id="no such command"),
        pytest.param(
            ("--workers", "2", "--", "no-such-command"), 127, id="no such command for workers"
        ),
        pytest.param(("--", "/etc/passwd"), 126, id="not executable"),
        pytest.param(("--cores-per-worker", "999", "--", "echo", "ran"), 125, id="too many cores"),
        pytest.param(
            ("--workers", "2", "--cores-per-worker", "999", "--", "echo", "ran"),
            125,
            id="too many cores for workers",
        ),
        pytest.param(
            ("--near", "gpu:99", "--no-opencl", "--", "echo", "ran"), 125, id="no such GPU"
        ),
        pytest.param(("--from", SERVER, "--", "echo", "ran"), 125, id="a recording"),
        pytest.param(("--bogus", "--", "echo", "ran"), 125, id="an unknown flag"),
        pytest.param((), 125, id="no command"),
    ],
)
def test_statuses(arguments, status):
    result = shell(TOPOMAP, "run", *arguments, check=False)
    assert (result.returncode, result.stdout) == (status, "")
    assert result.stderr.count("\n") == (status != 7)


@pytest.mark.parametrize("env", [{"LOCAL_RANK": "x"}, {"TOPOMAP_LOCALITY": "/missing.toml"}])
def test_trouble_in_the_environment_is_one_warning_unless_strict(env):
    result = shell(TOPOMAP, "run", "echo", "ran", env=env)
    assert (result.stdout, result.stderr.count("\n")) == ("ran\n", 1)
    assert shell(TOPOMAP, "run", "--strict", "true", env=env, check=False).returncode == 125


def test_disable(two_cores):
    result = shell(TOPOMAP, "run", "--near", "core:0", *PRINT_CPUS, env={"TOPOMAP_DISABLE": "1"})
    assert masks(result) == [two_cores.allowed_cpus]
    assert (
        shell(TOPOMAP, "run", "true", env={"TOPOMAP_DISABLE": "1", "LOCAL_RANK": "x"}).stderr == ""
    )


def test_a_nested_run_starts_from_the_mask_that_was_found(two_cores):
    first, last = (f"cpu:{pick(two_cores.allowed_cpus)}" for pick in (min, max))
    outer = (TOPOMAP, "run", "--near", first)
    assert int(last[4:]) in masks(shell(*outer, TOPOMAP, "run", "--near", last, *PRINT_CPUS))[0]
    assert masks(shell(*outer, TOPOMAP, "run", *PRINT_CPUS)) == masks(shell(*outer, *PRINT_CPUS))
    theirs = ("taskset", "-c", first[4:], TOPOMAP, "run", "--near", last, *PRINT_CPUS)
    assert masks(shell(*theirs)) == [topomap.CpuSet(first[4:])]


@pytest.mark.parametrize(
    "command",
    [(TOPOMAP, "run", "--near", "numa:0", "true"), ("-c", "import topomap; topomap.pin()")],
)
def test_nothing_heavy_is_imported_and_no_driver_starts(command):
    report = shell(sys.executable, "-X", "importtime", *command).stderr
    imported = {line.rpartition("|")[2].strip() for line in report.splitlines()}
    assert "topomap.placement.planner" in imported and not imported & HEAVY


def test_workers_get_ranks_and_disjoint_cores(two_cores):
    assert_disjoint(masks(shell(TOPOMAP, "run", "--workers", 2, *PRINT_CPUS)), 2)
    ranks = shell(TOPOMAP, "run", "--workers", 2, "sh", "-c", "echo $LOCAL_RANK/$LOCAL_WORLD_SIZE")
    assert sorted(ranks.stdout.split()) == ["0/2", "1/2"]


def start_workers(script, count):
    """Starts two workers, and waits for `count` processes to print their ids."""
    command = [TOPOMAP, "run", "--workers", "2", "sh", "-c", script]
    parent = subprocess.Popen(
        command, stdout=subprocess.PIPE, stdin=subprocess.PIPE, text=True, start_new_session=True
    )
    return parent, [int(parent.stdout.readline()) for _ in range(count)]


def test_a_failure_stops_the_rest_and_leaves_no_orphan():
    script = """trap '' TERM; setsid sleep 600 & echo $!; echo $$
                if [ $LOCAL_RANK = 1 ]; then read go; exit 9; fi; sleep 600"""
    parent, pids = start_workers(script, 4)
    parent.communicate("go\n", timeout=60)
    assert parent.returncode == 9 and all(map(is_gone, pids))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_signals_are_forwarded(number):
    parent, _ = start_workers(
        f"trap 'echo got; kill $!; exit 0' {int(number)}; sleep 600 & echo $$; wait", 2
    )
    parent.send_signal(number)
    assert (parent.communicate(timeout=60)[0], parent.returncode) == ("got\ngot\n", 0)


def test_a_logger_that_the_shell_started_is_not_taken_for_an_orphan():
    script = 'exec > >(sleep 2; cat); exec "$0" run --workers 1 echo kept'
    assert shell("bash", "-c", script, TOPOMAP).stdout == "kept\n"


def test_job_control_stops_and_resumes_the_workers():
    parent, pids = start_workers("echo $$; exec sleep 600", 2)
    for number, status in ((signal.SIGTSTP, "stopped"), (signal.SIGCONT, "sleeping")):
        parent.send_signal(number)
        everyone = [psutil.Process(pid) for pid in (parent.pid, *pids)]
        wait_until(lambda: {process.status() for process in everyone} == {status})  # noqa: B023
    parent.terminate()
    assert parent.wait(60) == 128 + signal.SIGTERM


def test_workers_end_even_if_the_parent_is_killed():
    parent, pids = start_workers("sleep 600 & echo $!; echo $$; wait", 4)
    parent.kill()
    parent.communicate(timeout=60)
    assert wait_until(lambda: all(map(is_gone, pids)))


@pytest.mark.parametrize("size", [16, pytest.param(64, marks=pytest.mark.slow)])
def test_many_ranks_at_once_agree_on_one_plan(size, tmp_path):
    source = shutil.unpack_archive(SERVER, tmp_path) or tmp_path
    command = [
        TOPOMAP,
        "run",
        "--dry-run",
        "--nic",
        "--from",
        source,
        "--env",
        f"MPI_LOCALNRANKS={size}",
    ]
    ranks = [
        subprocess.Popen(
            [*command, "--env", f"MPI_LOCALRANKID={rank}"], stdout=subprocess.PIPE, text=True
        )
        for rank in range(size)
    ]
    for process, worker in zip(
        ranks, topomap.plan(topomap.load(source), size, nic=True), strict=True
    ):
        account = process.communicate(timeout=300)[0]
        assert f"CPUs {worker.cpus}," in account and f"={worker.nic}:1" in account


WAYS = pytest.mark.parametrize("options", [(), ("--workers", "1")])


@WAYS
def test_a_warning_that_cannot_be_written_does_not_stop_the_job(options):
    reading, writing = os.pipe()
    os.close(reading)
    env = os.environ | {"TOPOMAP_LOCALITY": "/missing.toml"}
    with open("/dev/full", "w") as full, open(writing, "w") as closed:
        for stderr in (full, closed):
            command = [TOPOMAP, "run", "--verbose", *options, "echo", "ran"]
            result = subprocess.run(command, env=env, stdout=subprocess.PIPE, stderr=stderr)
            assert (result.returncode, result.stdout) == (0, b"ran\n")


@WAYS
def test_a_script_without_an_interpreter_line_goes_to_the_shell(options, tmp_path):
    (tmp_path / "job").write_text('echo "$1"\n')
    (tmp_path / "job").chmod(0o755)
    path = ("--env", f"PATH={tmp_path}")
    assert shell(TOPOMAP, "run", *options, *path, "job", "a b").stdout == "a b\n"


NO_PROC = ("unshare", "-rm", "sh", "-c", 'mount -t tmpfs none /proc && exec "$@"', "sh")
PIN_A_THREAD = """
import os, threading, topomap
(thread := threading.Thread(target=(stop := threading.Event()).wait)).start()
placement = topomap.pin(rank=1, size=2)
print(os.sched_getaffinity(thread.native_id) == set(placement.cpus))
stop.set()
"""


@pytest.mark.parametrize("inside", [NO_PROC, ("unshare", "-rpf")], ids=["empty", "foreign"])
def test_without_its_own_proc(inside, two_cores):
    result = shell(*inside, TOPOMAP, "run", "--workers", 2, "nproc")
    assert (len(result.stdout.split()), result.stderr) == (2, "")
    result = shell(*inside, TOPOMAP, "ps", check=False)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1) and "/proc" in result.stderr
    result = shell(*inside, sys.executable, "-c", PIN_A_THREAD)
    assert result.stdout == "True\n" and "only Python's own threads" in result.stderr


def test_an_outer_thread_count_is_replaced_and_a_share_is_kept(two_cores):
    show = ("sh", "-c", "echo $TOPOMAP_THREADS")
    inner = (TOPOMAP, "run", "--workers", len(two_cores.allowed_cpus))
    assert set(shell(TOPOMAP, "run", "--near", "machine", *inner, *show).stdout.split()) == {"1"}
    second = {"LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2"}
    found = masks(shell(TOPOMAP, "run", *inner, *PRINT_CPUS, env=second))
    assert topomap.CpuSet().union(*found) == topomap.plan(two_cores, 2)[1].cpus


def test_real_openmp_under_omp(drivers, two_cores):
    result = shell(TOPOMAP, "run", "--omp", "--strict", drivers / "openmp")
    threads = {topomap.CpuSet(cpus) for cpus in re.findall(r"cpus=([0-9,-]+)", result.stderr)}
    assert len(threads) == result.stderr.count("cpus=") > 1
    assert threads <= {core & two_cores.allowed_cpus for core in two_cores.cores}
    late = "import ctypes, topomap; ctypes.CDLL('libgomp.so.1'); topomap.pin(omp=True)"
    assert "OpenMP has already loaded" in shell(sys.executable, "-c", late).stderr


def test_ranks_see_the_masks_that_their_siblings_were_given(two_cores, tmp_path):
    first, second = list(two_cores.allowed_cpus)[:2]
    code = """import topomap; from topomap.binding.observe import observe
masks = observe(topomap.load(), siblings=True).sibling_masks
print({rank: str(masks[rank]) for rank in sorted(masks)})"""
    script = f"""MPI_LOCALRANKID=0 {TOPOMAP} run --near cpu:{first} \\
            sh -c 'touch up; exec sleep 60' &
        while [ ! -e up ]; do sleep 0.05; done
        MPI_LOCALRANKID=1 taskset -c {second} {sys.executable} -c "$0"; kill $!"""
    result = shell("sh", "-c", script, code, cwd=tmp_path)
    assert result.stdout == f"{ {0: str(two_cores.allowed_cpus), 1: str(second)} }\n"
