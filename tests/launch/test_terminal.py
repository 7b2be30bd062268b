"""`run --workers` under an interactive shell, on a real pseudo-terminal."""

import contextlib
import os
import pty
import re
import select
import subprocess
import sys
import time

import psutil
import pytest

from tests.helpers import TOPOMAP, wait_until

RUN = f"{TOPOMAP} run --workers 2 --"


class Terminal:
    def __init__(self):
        self._ours, theirs = pty.openpty()
        command = ["setsid", "--ctty", "bash", "--norc", "--noediting", "-i", "-b"]
        env = os.environ | {"PS1": "", "HISTFILE": ""}
        self.shell = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=env)
        os.close(theirs)
        self.seen = ""
        self.type("stty -echo; echo ready$((1))\n")
        self.expect("ready1")

    def type(self, text):
        os.write(self._ours, text.encode())

    def expect(self, pattern, count=1):
        deadline = time.monotonic() + 60
        while len(found := re.findall(pattern, self.seen)) < count:
            assert time.monotonic() < deadline, self.seen
            if select.select([self._ours], [], [], 1)[0]:
                self.seen += os.read(self._ours, 4096).decode()
        return found

    def close(self):
        for process in psutil.Process(self.shell.pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):  # It may just have ended.
                process.kill()
        self.shell.kill()
        self.shell.wait()
        os.close(self._ours)


@pytest.fixture
def terminal():
    yield (opened := Terminal())
    opened.close()


def test_ctrl_c_ends_a_loop(terminal):
    terminal.type(f"bash -c 'for n in 1 2; do {RUN} sh -c \"echo round$n; exec sleep 30\"; done'\n")
    terminal.expect("round1", 2)
    terminal.type("\x03echo status $?\n")
    assert terminal.expect(r"status (\d+)|round2") == ["130"]


def test_ctrl_c_reaches_each_worker_once(terminal):
    worker = "trap 'echo got' INT; echo up; sleep 30; sleep 1; echo done"
    terminal.type(f'{RUN} bash -c "{worker}"; echo status $?\n')
    terminal.expect("up", 2)
    wait_until(
        lambda: (
            sum(p.name() == "sleep" for p in psutil.Process(terminal.shell.pid).children(True)) == 2
        )
    )
    terminal.type("\x03")
    terminal.expect("status 0")
    assert (terminal.seen.count("got"), terminal.seen.count("done")) == (2, 2)


def test_workers_can_open_the_terminal(terminal):
    terminal.type(f"{RUN} sh -c 'echo tty$LOCAL_RANK > /dev/tty'; echo status $?\n")
    assert terminal.expect(r"status (\d+)") == ["0"] and len(terminal.expect(r"tty\d")) == 2


def test_a_background_job_stops_for_input_and_resumes(terminal):
    terminal.type(f"{RUN} sh -c 'read line; echo worker got $line' &\n")
    terminal.expect("Stopped")
    terminal.type("echo shell got $((6 * 7))\n")
    terminal.expect("shell got 42")
    terminal.type("fg; echo status $?\none\ntwo\n")
    assert terminal.expect(r"status (\d+)") == ["0"]
    assert len(terminal.expect(r"worker got \w*\r")) == 2


def test_ctrl_z_and_a_failure(terminal):
    worker = "sleep 600 & echo pid $!; [ $LOCAL_RANK = 0 ] || { read go; exit 9; }; wait"
    terminal.type(f"{RUN} sh -c '{worker}'\n")
    sleepers = [psutil.Process(int(pid)) for pid in terminal.expect(r"pid (\d+)\r", 2)]
    terminal.type("\x1a")
    terminal.expect("Stopped")
    wait_until(lambda: {process.status() for process in sleepers} == {"stopped"})
    terminal.type("fg; echo status $?\ngo\n")
    assert terminal.expect(r"status (\d+)") == ["9"]
    assert not any(process.is_running() for process in sleepers)


def test_workers_end_if_the_supervisor_is_killed(terminal):
    terminal.type(f"{RUN} sh -c 'sleep 600 & echo pids $PPID $!; wait'\n")
    pairs = terminal.expect(r"pids (\d+) (\d+)\r", 2)
    sleepers = [psutil.Process(int(pid)) for _, pid in pairs]
    psutil.Process(int(pairs[0][0])).kill()
    assert wait_until(lambda: all(not p.is_running() or p.status() == "zombie" for p in sleepers))


def test_ctrl_c_reaches_a_worker_with_a_group_of_its_own(terminal):
    terminal.type(f"{RUN} timeout 100 sh -c 'echo up; exec sleep 100'\n")
    terminal.expect("up", 2)
    terminal.type("\x03echo status $?\n")
    assert terminal.expect(r"status (\d+)") == ["130"]


COUNTER = """
import os, signal
signal.pthread_sigmask(signal.SIG_BLOCK, wanted := {signal.SIGUSR1, signal.SIGUSR2})
os.write(1, b"up\\n")
while signal.sigwait(wanted) == signal.SIGUSR1:
    os.write(1, b"got\\n")
os.write(1, b"end\\n")
"""


def test_a_signal_to_the_job_or_to_topomap_arrives_once(terminal, tmp_path):
    (script := tmp_path / "counter.py").write_text(COUNTER)
    terminal.type(f"{RUN} {sys.executable} {script} &\n")
    terminal.expect("up", 2)
    for count, target in enumerate(("%1", "$!", "%1"), 1):
        terminal.type(f"kill -USR1 {target}; sleep 0.5; echo sent\n")
        terminal.expect("got", 2 * count)
        terminal.expect("sent", count)
    terminal.type("kill -USR2 $!\n")
    terminal.expect("end", 2)
    assert terminal.seen.count("got") == 6
