"""The supervisor loses no work: real workers, real signals."""

import signal
import subprocess
import sys
import time

import pytest

from tests.helpers import TOPOMAP, is_gone, shell, wait_until

# The grace after a failure is cut to nothing here, so that any clock would show at once.
IMPATIENT = (
    sys.executable,
    "-c",
    "import sys, topomap.launch.supervisor as s, topomap.cli.main as m; "
    "s.GRACE = 0; sys.exit(m.main())",
)


@pytest.fixture
def start(tmp_path):
    """Starts two workers of a script, and waits until each has printed a line."""
    jobs = []

    def start(script):
        command = [*IMPATIENT, "run", "--workers", "2", "bash", "-c", script]
        pipes = {"stdin": -1, "stdout": -1, "stderr": -1, "text": True}
        jobs.append(job := subprocess.Popen(command, cwd=tmp_path, start_new_session=True, **pipes))
        job.lines = [job.stdout.readline().strip() for _ in range(2)]
        return job

    yield start
    for job in jobs:
        job.kill()
        job.communicate()


def test_a_writer_that_a_worker_leaves_behind_finishes(tmp_path):
    script = "seq 3 > >(sleep 1; cat > piped); (sleep 1; seq 3 > later) &"
    shell(TOPOMAP, "run", "--workers", 1, "bash", "-c", script, cwd=tmp_path)
    assert (tmp_path / "piped").read_text() == (tmp_path / "later").read_text() == "1\n2\n3\n"


def test_the_log_of_a_worker_that_failed_is_written(tmp_path):
    script = "exec > >(sleep 1; cat > log); echo why; exit 3"
    result = shell(TOPOMAP, "run", "--workers", 1, "bash", "-c", script, cwd=tmp_path, check=False)
    assert (result.returncode, (tmp_path / "log").read_text()) == (3, "why\n")


@pytest.mark.parametrize("name", ["INT", "TERM", "QUIT", "USR1", "USR2"])
def test_after_a_signal_one_worker_may_die_while_another_saves(start, name):
    job = start(f"""if [ $LOCAL_RANK = 0 ]; then trap 'exit 7' {name}
        else trap 'sleep 1.5; echo saved; exit' {name}; fi
        echo up; while :; do read -t 0.1; done""")
    job.send_signal(signal.Signals[f"SIG{name}"])
    assert (job.wait(60), job.stdout.readline()) == (7, "saved\n")


def test_a_hang_up_is_only_forwarded(start, tmp_path):
    job = start(
        "trap 'echo reloaded' HUP; echo up; until rm stop 2>&-; do read -t 0.1; done; exit 9"
    )
    job.send_signal(signal.SIGHUP)
    assert [job.stdout.readline() for _ in range(2)] == ["reloaded\n"] * 2
    time.sleep(1.2)
    assert job.poll() is None
    (tmp_path / "stop").touch()  # A failure still ends the other worker.
    assert job.wait(60) == 9


def test_the_first_interrupt_says_that_a_second_kills(start):
    job = start("trap '' INT; echo $$; sleep 600")
    job.send_signal(signal.SIGINT)
    time.sleep(0.01)
    job.send_signal(signal.SIGINT)  # `timeout` sends its signal twice.
    assert "a second interrupt kills it" in job.stderr.readline()
    assert job.poll() is None and not any(map(is_gone, job.lines))
    job.send_signal(signal.SIGINT)
    assert job.wait(60) == -signal.SIGINT and all(map(is_gone, job.lines))


@pytest.mark.parametrize("name", ["KILL", "USR1", "QUIT"])
def test_a_job_ends_with_its_trial(name, tmp_path):
    script = "trap '' TERM; setsid sleep 600 & echo $$ $! > new; mv new pids; wait"
    command = [TOPOMAP, "trial", "--", TOPOMAP, "run", "--workers", "1", "sh", "-c", script]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL) as trial:
        wait_until((tmp_path / "pids").exists)
        trial.send_signal(signal.Signals[f"SIG{name}"])
    assert wait_until(lambda: all(map(is_gone, (tmp_path / "pids").read_text().split())))


def test_a_trial_kills_what_a_nested_supervisor_leaves(tmp_path):
    run = (TOPOMAP, "run", "--workers", 1, "sh", "-c", "setsid sleep 600 & echo $! >> pids")
    shell(TOPOMAP, "trial", "--rounds", 2, "--", *run, cwd=tmp_path)
    pids = (tmp_path / "pids").read_text().split()
    assert len(pids) == 5 and all(map(is_gone, pids))


def test_an_interrupt_that_a_wrapper_passes_on_is_not_a_second_one(start):
    job = start("trap 'sleep 1.5; echo saved; exit' INT; echo up; while :; do read -t 0.1; done")
    job.send_signal(signal.SIGINT)
    assert "a second interrupt" in job.stderr.readline()
    shell("sh", "-c", f"kill -INT {job.pid}")
    assert [job.stdout.readline() for _ in range(2)] == ["saved\n"] * 2
