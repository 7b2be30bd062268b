"""`ps --sample` counts the processes and threads that start or end while it watches."""

import contextlib
import os
import subprocess
import sys

import pytest

from tests.helpers import program

JOB = program("restarting_loaders")


@contextlib.contextmanager
def job(kind, pause=0, rest=0, loaders=4):
    words = sys.executable, "-c", JOB, kind, str(pause), str(rest), str(loaders)
    with subprocess.Popen(words, stdout=-1, start_new_session=True) as process:
        try:
            process.stdout.readline()
            yield process.pid
        finally:
            os.killpg(process.pid, 9)


def sampled(cli, pid):
    arguments = "ps", pid, "--device", "machine", "--sample", 1.5, "--check", "--no-opencl"
    result = cli(*arguments, "--json", status=None)
    (finding,) = result.json["findings"]
    return result.status, finding


@pytest.mark.parametrize(
    ("kind", "rest"),
    [("process", 0), ("process", 0.6), ("thread", 0.6)],
    ids=["restarting at once", "processes with gaps", "threads with gaps"],
)
def test_starved_loaders_count_towards_their_worker(cli, kind, rest):
    with job(kind, rest=rest) as pid:
        status, finding = sampled(cli, pid)
    assert (status, finding["code"], finding["pids"]) == (1, "too-few-cores", [pid])


def test_a_healthy_job_may_restart_its_loaders(cli):
    # Several would wait for each other as they start, if other tests keep the CPU busy.
    with job("process", pause=0.2, rest=0.2, loaders=1) as pid:
        status, finding = sampled(cli, pid)
    assert (status, finding["evidence"]) == (0, "No sign that placement slows the job.")
