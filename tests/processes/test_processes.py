"""`ps`, `pin PID` and `watch` on this machine. tests/guest has them on two sockets."""

import json
import os
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest

import topomap
from tests.helpers import SERVER, TOPOMAP, on_built, program, shell, two_gpus
from topomap.model.errors import Notices
from topomap.processes import usage
from topomap.processes.inspection import Process
from topomap.processes.sample import Load, explain
from topomap.testing import build

THREADED = """
import threading
(thread := threading.Thread(target=input)).start()
print(thread.native_id, flush=True)
"""


@pytest.fixture
def job():
    with subprocess.Popen(
        [sys.executable, "-c", THREADED], stdin=-1, stdout=-1, text=True
    ) as process:
        yield SimpleNamespace(pid=process.pid, thread=int(process.stdout.readline()))
        process.kill()


def test_ps_then_pin(cli, job, two_cores):
    def judged(selector, status):
        arguments = ("ps", job.pid, "--device", selector, "--check", "--json")
        return cli(*arguments, status=status).json["processes"][0]

    assert judged("core:0", 1)["verdict"] == "unpinned"
    assert "dry run" in cli("pin", job.pid, "--near", "core:0", "--dry-run").out
    assert judged("core:0", 1)["verdict"] == "unpinned"
    assert "before:" in cli("pin", job.pid, "--near", "core:0").out
    assert judged("core:0", 0)["threads"] == [{"cpus": str(two_cores.cores[0]), "count": 2}]
    assert judged("core:1", 1)["verdict"] == "remote"
    os.sched_setaffinity(job.thread, two_cores.cores[1])
    assert "rebound" in judged("core:0", 1)["notes"][0]


def test_ranks_that_share_cores_are_pointed_out(cli, job, two_cores):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as other:
        for pid in (job.pid, other.pid):
            cli("pin", pid, "--near", "core:0")
        result = cli("ps", job.pid, other.pid, "--device", "core:0", "--check", status=1)
    assert f"shares cores with {other.pid}" in result.out


def test_missing_processes(cli, refused, job):
    assert "no process 999999999" in cli("ps", 999999999).err
    assert "no process" in refused("pin", 999999999, "--near", "cpu:0")
    assert "--near" in refused("pin", job.pid)
    assert "--from" in refused("ps", "--from", SERVER)


def test_kfd_says_which_of_the_open_gpus_has_work(monkeypatch):
    built = build(gpus=4, vendor="amd")
    machine = built.load()
    opened = {f"/dev/dri/renderD{128 + n}" for n in range(4)}
    monkeypatch.setattr(usage, "open_files", lambda _: opened)
    assert not usage.Usage(machine, Notices()).of(os.getpid()).certain
    built.set(f"sys/class/kfd/kfd/proc/{os.getpid()}/vram_1003", "4096")
    for on_host in (True, False):
        monkeypatch.setattr(usage, "has_hosts_pids", lambda on_host=on_host: on_host)
        assert usage.Usage(machine, Notices()).of(os.getpid()) == ((machine.gpus[2],), True)
    # In a container, a number that is no process with that GPU open must be the host's.
    built.set("sys/class/kfd/kfd/proc/1/vram_1001", "4096")
    monkeypatch.setattr(usage, "open_files", lambda pid: set() if pid == 1 else opened)
    assert not usage.Usage(machine, notices := Notices()).of(os.getpid()).certain
    assert [notice.code for notice in notices] == ["pids-foreign"]


def test_check_counts_what_it_cannot_judge(cli, job):
    assert "1 process(es) could not be judged" in cli("ps", job.pid, "--check").out
    assert cli("ps", job.pid, 999999999, "--strict", "--json", status=1).json["unjudged"] == 2
    listed = cli("ps", job.pid, "--threads", "--json").json["processes"][0]
    assert [thread["tid"] for thread in listed["thread_masks"]] == [job.pid, job.thread]
    assert f"thread {job.thread}: CPUs" in cli("ps", job.pid, "--threads").out


def test_sample_tells_a_starved_job_from_an_idle_one(cli, job, two_cores):
    def sampled(pid, *more):
        return cli("ps", pid, "--device", "machine", "--sample", 0.5, *more, status=None)

    cpu, spin = (
        str(two_cores.allowed_cpus.first),
        "for n in 1 2 3; do while :; do :; done & done; echo; wait",
    )
    with subprocess.Popen(
        ["taskset", "-c", cpu, "sh", "-c", spin], stdout=-1, start_new_session=True
    ) as busy:
        try:
            busy.stdout.readline()
            text, document = (
                sampled(busy.pid, "--tree"),
                sampled(busy.pid, "--tree", "--json", "--check"),
            )
        finally:
            os.killpg(busy.pid, 9)
    assert "+ 3 loaders" in text.out and f"Too few cores: process {busy.pid} " in text.out
    _, *loaders = document.json["processes"]
    assert [(p["ppid"], p["worker"]) for p in loaders] == [(busy.pid, busy.pid)] * 3
    assert sum(p["run_queue_wait"] for p in loaders) > 1 and document.status == 1
    assert [found["code"] for found in sampled(job.pid, "--json").json["findings"]] == ["none"]
    far = cli("ps", job.pid, "--device", f"cpu:{cpu}", "--sample", ".1s").out
    assert "Far from its GPU" in far
    cli(*re.search("`topomap (pin .*?)`", far)[1].split())
    assert os.sched_getaffinity(job.pid) == {int(cpu)}


SERVER_WITH_WORKERS = program("pin_server_workers")


@pytest.mark.parametrize("packages", [1, 2])
def test_pin_divides_a_servers_cores_among_its_workers(packages, tmp_path):
    shape = {"packages": packages, "cores_per_node": 2 // packages, "threads_per_core": 1}
    prefix = on_built(build(**shape, gpus=2, vendor="amd"), tmp_path)
    result = shell(
        *prefix, "taskset", "-c", "0,1", sys.executable, "-c", SERVER_WITH_WORKERS, TOPOMAP
    )
    assert json.loads(result.stdout) == [packages - 1, [[0, 1], [1], [0]], 0, 5]


@pytest.mark.parametrize(
    ("load", "code"),
    [((1, 3, 0.5), "quota"), ((1, 3, 0), "too-few-cores"), ((16, 1, 0), "none")],
)
def test_what_waiting_is_blamed_on(load, code):
    process = Process(7, "x", "u", (), topomap.CpuSet("0"), {}, {}, "local", (), False)
    assert [cause.code for cause in explain([process], {7: Load(*load)})] == [code]


def test_watch_is_quiet_while_nothing_changes():
    assert list(topomap.watch(timeout=0.3, interval=0.1)) == []
    assert shell(TOPOMAP, "watch", "--json", "--timeout", 1).stdout == ""


def test_a_front_end_that_has_one_gpu_open_is_no_worker(tmp_path):
    script = f"""exec 3</dev/dri/renderD128
        for n in 0 1; do
            taskset -c $n sh -c "exec 3</dev/dri/renderD$((128 + n)); touch up$n; exec sleep 60" &
            workers="$workers $!"; while [ ! -e up$n ]; do sleep 0.05; done
        done
        {TOPOMAP} ps $$ $workers --check --json --no-opencl
        status=$?; kill $workers; exit $status"""
    prefix = (*on_built(two_gpus(), tmp_path), "taskset", "-c", "0,1", "env", "-C", tmp_path)
    found = json.loads(shell(*prefix, "sh", "-c", script).stdout)["processes"]
    assert [p["devices"] for p in found] == [["gpu:0", "gpu:1"], ["gpu:0"], ["gpu:1"]]


def test_a_followed_process_is_not_taken_for_its_parent(monkeypatch):
    machine = build(gpus=2, vendor="amd").load()
    env = {"TOPOMAP_DEVICE": str(machine.gpus[0].pci)}
    monkeypatch.setattr(usage, "initial_environment", lambda _: env)
    monkeypatch.setattr(usage, "open_files", lambda _: {f"/dev/dri/renderD{n}" for n in (128, 129)})
    assert usage.Usage(machine, Notices()).of(1).certain
    env["TOPOMAP_FOLLOW"] = "{}"
    assert not usage.Usage(machine, Notices()).of(1).certain


@pytest.mark.parametrize(
    ("parents", "moved"), [((5, 5), [5]), ((4, 4), [7, 8]), ((4, 5), [7, 8])], ids=str
)
def test_the_suggested_commands_move_every_far_worker_and_nobodys_shell(parents, moved):
    near = Process(5, "x", "u", (), topomap.CpuSet("0"), {}, {}, "local", (), False)
    far = [
        near._replace(pid=pid, ppid=up, is_far=True)
        for pid, up in zip((7, 8), parents, strict=True)
    ]
    (cause,) = explain([near, *far], dict.fromkeys((5, 7, 8), Load()))
    assert re.findall(r"topomap pin (\d+)", cause.fix) == list(map(str, moved))
