"""The command as a process, in places that are not an ordinary root shell on Linux."""

import json
import os
import pty
import shlex
import signal
import subprocess
import sys

import psutil
import pytest

import topomap
from tests.helpers import SERVER, TOPOMAP, python, shell, wait_until
from topomap.cli.main import COMMANDS, parser_of


def test_version_and_module():
    assert (
        shell(sys.executable, "-m", "topomap", "--version").stdout
        == f"topomap {topomap.__version__}\n"
    )


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_examples_that_parse(name):
    examples = parser_of(name).format_help().partition("examples:")[2].strip().splitlines()
    assert examples
    for line in examples:
        own = line.partition(f"topomap {name}")[2].partition(">")[0]
        words = shlex.split(own.partition(")")[0] if "$(" in line else own)
        parser_of(name).parse_args(words)


def test_bad_usage_is_one_line(refused):
    assert "no command" in refused("device")
    assert "--format" in refused("cpus", "cpu:0", "--format", "hex")
    assert "NAME=VALUE" in refused("devices", "--env", "X")
    assert "none that is online" in refused("plan", "--allowed-cpus", "9999")
    assert "timeout" in refused("devices", "--driver-timeout", "nan")
    assert "leaves cuda:0 and cuda:1" in refused(
        "cpus", "cuda:4", "--from", SERVER, "--env", "CUDA_VISIBLE_DEVICES=2,3"
    )


@pytest.mark.parametrize(
    ("form", "text"),
    [
        ("list", "0,64"),
        ("MASK", "00000001,00000000,00000001"),
        ("hwloc", "0x00000001,,0x00000001"),
        ("taskset", hex(2**64 + 1)),
    ],
)
def test_cpus_formats(cli, form, text):
    assert cli("cpus", "cpu:0", "cpu:64", "--format", form, "--from", SERVER).out == f"{text}\n"


def test_a_closed_pipe_ends_quietly():
    for command in (["show", "--json"], ["cpus", "cpu:0"]):
        with subprocess.Popen(
            [TOPOMAP, *command, "--from", SERVER], stdout=-1, stderr=-1
        ) as process:
            process.stdout.close()
            assert (process.stderr.read(), process.wait()) == (b"", 141)


def test_ctrl_c_ends_quietly_and_takes_a_hung_driver_with_it(drivers):
    env = os.environ | {"OCL_ICD_VENDORS": str(drivers / "libtesticd.so"), "TEST_ICD": "hang"}
    command = [TOPOMAP, "devices", "--driver-timeout", "300"]
    with subprocess.Popen(command, env=env, stderr=-1) as process:
        (child,) = wait_until(psutil.Process(process.pid).children)
        wait_until(lambda: any("libtesticd" in region.path for region in child.memory_maps()))
        process.send_signal(signal.SIGINT)
        assert (process.stderr.read(), process.wait()) == (b"", 130)
    child.wait(60)


@pytest.mark.parametrize(("no_colour", "coloured"), [("", True), ("1", False)])
@pytest.mark.parametrize("command", ["plan", "show"])
def test_colour_only_on_a_terminal(command, no_colour, coloured):
    ours, theirs = pty.openpty()
    env = os.environ | {"NO_COLOR": no_colour, "TERM": "xterm"}
    subprocess.run([TOPOMAP, command, "--no-opencl"], stdout=theirs, env=env, check=True)
    assert (b"\x1b[" in os.read(ours, 65536)) == coloured


def test_an_ascii_terminal():
    assert (
        "gpu:7"
        in shell(TOPOMAP, "show", "--from", SERVER, env={"PYTHONIOENCODING": "ascii"}).stdout
    )


def test_without_sys():
    hide = ("unshare", "-rm", "sh", "-c", 'mount -t tmpfs none /sys && exec "$@"', "sh", TOPOMAP)
    document = json.loads(shell(*hide, "show", "--json").stdout)
    assert document["allowed_cpus"] == str(topomap.CpuSet(os.sched_getaffinity(0)))
    assert [warning["code"] for warning in document["warnings"]] == ["no-sysfs"]
    assert shell(*hide, "run", "--workers", 1, "echo", "ran").stdout == "ran\n"
    assert "No GPU" in shell(*hide, "devices").stdout


IN_PROCESS = """
import contextlib, ctypes, io, json, os, sys
from topomap.cli.main import COMMANDS, main, parser_of
{}
def status(line):
    errors = io.StringIO()
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(errors):
        return main(line.split()), errors.getvalue()
print(json.dumps([status(line) for line in sys.argv[1:]]))
"""


@pytest.mark.skipif(os.geteuid() != 0, reason="the whole suite is running as an ordinary user")
def test_as_an_ordinary_user():
    lines = ["devices --no-opencl", "show --no-opencl", "plan", "ps 1", "watch --timeout 1"]
    # Everything is imported first, since nobody may not be able to read root's Python.
    warm_up = "[main(line.split()) for line in sys.argv[1:-1]]; parser_of('pin'); os.setuid(65534)"
    *results, refused = python(IN_PROCESS.format(warm_up), *lines, "pin 1 --near cpu:0")
    assert [status for status, _ in results] == [0] * 5 and "may not be read" in results[3][1]
    assert refused[0] == 2 and "root" in refused[1]


def test_without_libudev():
    hide = "import ctypes.util; ctypes.util.find_library = lambda name: None"
    shown, watched = python(IN_PROCESS.format(hide), "show --all", "watch --timeout 1")
    assert shown == [0, ""] and watched[0] == 0 and "no hot-plug events" in watched[1]


def test_on_another_operating_system():
    pretend = "sys.platform = 'darwin'; del os.sched_getaffinity, os.sched_setaffinity, os.O_PATH"
    lines = f"devices --from {SERVER}", f"plan --from {SERVER}", "run --strict true"
    listed, planned, bound = python(IN_PROCESS.format(f"import networkx; {pretend}"), *lines)
    assert listed == planned == [0, ""]
    assert bound == [125, "topomap: binding needs Linux, and this is darwin\n"]
    start = f"import os, sys, subprocess, topomap; from topomap.cli.main import main; {pretend}\n"
    for flags, ranks in (("", [""]), ("--workers 2", ["0", "1"])):
        words = ["run", *flags.split(), "--", "sh", "-c", "echo $LOCAL_RANK; exit 3"]
        result = shell(sys.executable, "-c", f"{start}sys.exit(main({words}))", check=False)
        assert (sorted(result.stdout.splitlines()), result.returncode) == (ranks, 3)
        assert result.stderr.count("binding needs Linux") == 1
    pool = "with topomap.WorkerPool(2, mp_context='fork') as pool: print(pool.broadcast(abs, -1))"
    result = shell(sys.executable, "-c", start + pool)
    assert result.stdout == "[1, 1]\n" and "binding needs Linux" in result.stderr
    script = f"import os, sys, topomap; {pretend}; print(int(topomap.pin(rank=0, size=1).applied))"
    result = shell(sys.executable, "-c", script)
    assert result.stdout == "0\n" and "binding needs Linux" in result.stderr
