"""Claims, by real processes over a built /sys."""

import sys

import pytest

from tests.helpers import ROOT, TOPOMAP, on_built, program, shell, two_gpus

START = program("starts/claims")


@pytest.fixture
def run(tmp_path):
    def run(code, built=None):
        built = built or two_gpus().set("sys/class/kfd/kfd/proc/none", "")
        prefix = (*on_built(built, tmp_path), "taskset", "-c", "0,1")
        shell(
            *prefix, sys.executable, "-c", START + code, env={"PYTHONPATH": str(ROOT)}, timeout=120
        )

    return run


def test_jobs_take_the_free_gpus_and_wait_for_them(run):
    run(program("claims/free_gpus"))


RENAMED = "printf 'a\\033[2J' > /proc/$$/comm; echo; read x"
LOGGED = ("bash", "-c", 'exec 2> >(exec tee /dev/null); exec "$@"', "bash")


@pytest.mark.parametrize(
    ("starter", "command", "name"),
    [
        ((sys.executable, "-m", "topomap"), ("sh", "-c", "echo; read x"), "sh"),
        ((*LOGGED, TOPOMAP), ("sh", "-c", "(sleep 9 >&- 2>&- &); echo; read x"), "sh"),
        ((TOPOMAP,), (TOPOMAP, "run", "--per-gpu", "sh", "-c", "echo; read x"), "sh"),
        ((TOPOMAP,), ("sh", "-c", RENAMED), r"a\x1b[2J"),
    ],
    ids=["as a module", "beside a logger and an orphan", "nested", "with an escape in its name"],
)
def test_a_claim_names_the_jobs_command(run, starter, command, name):
    run(f"""
job = subprocess.Popen({[*starter, "run", "--pick", "1", *command]!r}, stdin=-1, stdout=-1)
job.stdout.readline()
assert (holders(), holders("command")) == ([job.pid, None], [{name!r}, None])
job.communicate(b"\\n")
""")


@pytest.mark.parametrize("name", ["head", "cat"])
def test_a_claim_names_the_jobs_command_at_a_terminal(run, name):
    run(f"""
open("/dev/tty", "x").close()  # in the built /dev: a supervisor that can open it starts a witness
job = start("1", command=["sh", "-c", "echo; exec {name}"])
job.stdout.readline()
assert holders("command") == [{name!r}, None]
job.communicate("")
""")


def test_a_program_that_claims_keeps_its_own_name(run):
    run("""
with topomap.claim(1):
    if not (fork := os.fork()):
        time.sleep(60)
    with subprocess.Popen(["head"], stdin=-1):
        named = holders("command")
os.kill(fork, 9)
assert named == [open("/proc/self/comm").read().strip(), None]
""")


def test_a_command_can_neither_lose_the_claim_nor_keep_it(run):
    closes = "import os; os.closerange(3, 999); os.system('sleep 9 >&- 2>&- &'); "
    closes += "print(flush=True); input()"
    run(f"""
job = start("1", command=[sys.executable, "-c", {closes!r}]); job.stdout.readline()
assert holders() == [job.pid, None]
job.communicate("\\n"); assert holders() == [None, None]
""")


def test_a_gpu_that_another_process_computes_on_is_not_free(run):
    busy = two_gpus().set("sys/class/kfd/kfd/proc/1/vram_1001", "4096")
    run(
        """
worker, = topomap.plan(topomap.load(), pick=1)
assert worker.devices == ("gpu:1",) and "gpu:0 used by process 1" in worker.reason
""",
        busy,
    )


def test_a_lock_that_cannot_be_seen_still_counts(run):
    run("""
from topomap.launch import claims
job = start("1"); job.stdout.readline()
claims.claims = lambda machine: {}
with topomap.claim(1) as placement:
    assert placement.devices == ("gpu:1",) and "cannot be seen" in placement.reason
job.kill()
""")


def test_claim(run):
    run(
        program("claims/block"),
        two_gpus(),
    )


def test_a_forked_child_that_leaves_the_block_does_not_end_the_claim(run):
    run("""
with topomap.claim(1):
    if child := os.fork():
        os.waitpid(child, 0)
        assert holders() == [os.getpid(), None]
""")


def test_killing_the_holder_ends_workers_that_have_a_session_of_their_own(run):
    run("""
job = start("2", command=["sh", "-c", "setsid sh -c 'echo; exec sleep 600' & wait"])
job.stdout.readline(); job.kill()
assert job.stdout.read() == ""
""")


def test_exec_drops_the_claim(run):
    execs = "import os, topomap\nwith topomap.claim(1): os.execlp('sh', 'sh', '-c', 'echo; cat')"
    run(f"""
job = subprocess.Popen([sys.executable, "-c", {execs!r}], stdin=-1, stdout=-1)
job.stdout.readline()
assert holders() == [None, None] and job.poll() is None
job.communicate()
""")


def test_killing_the_holder_misses_only_orphans_outside_the_workers_group(run):
    run("""
import psutil
script = "(sleep 600 &); (setsid sh -c 'echo $$; exec sleep 60 >&-' &); echo 0; cat"
job = start("2", command=["sh", "-c", script])
orphan = psutil.Process(int(job.stdout.readline()) + int(job.stdout.readline())); job.kill()
assert job.stdout.read() == "" and holders() == [None, None] and orphan.status() != "zombie"
orphan.kill()
""")


def test_a_job_does_not_wait_for_itself(run):
    run(program("claims/not_for_itself"))


def test_only_a_request_that_some_gpus_can_meet_waits(run):
    run(program("claims/hopeless"))
