"""What a site installs: the one-file build, completion and man pages."""

import json
import os
import shutil
import sys
from pathlib import Path

import psutil
import pytest

from tests.helpers import ROOT, SERVER, on_built, shell, two_gpus
from topomap.cli.main import COMMANDS

HOSTILE = {
    "PYTHONHOME": "/nowhere",
    "PYTHONPATH": "/some where:",
    "PYTHONINSPECT": "1",
    "PYTHONEXECUTABLE": "/nowhere/python",
}


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prefix")
    shell(sys.executable, ROOT / "scripts/build-zipapp.py", folder / "bin/topomap")
    shell(sys.executable, ROOT / "scripts/build-help.py", folder)
    return folder


@pytest.fixture
def one_file(prefix):
    return lambda *words, **options: shell(prefix / "bin/topomap", *words, cwd="/", **options)


def test_the_users_variables_are_ignored_and_passed_on(one_file):
    lines = one_file("run", "--", "env", env=HOSTILE).stdout.splitlines()
    assert {f"{name}={value}" for name, value in HOSTILE.items()} <= set(lines)


@pytest.mark.parametrize("command", ["plan", "cpus gpu:5", "devices --no-opencl"])
def test_it_answers_as_the_package_does(command, one_file, cli):
    words = (*command.split(), "--from", SERVER)
    assert one_file(*words, env=HOSTILE).stdout == cli(*words).out


def test_a_command_that_needs_more_says_what_to_install(prefix, tmp_path):
    shell(sys.executable, "-m", "venv", "--without-pip", tmp_path)
    bare = (tmp_path / "bin/python", "-I", prefix / "bin/topomap")
    assert "package networkx" in shell(*bare, "show", "--format", "graphml", check=False).stderr
    assert "pyopencl: install it" in shell(*bare, "devices", env=HOSTILE).stderr


def test_bench_finds_the_file_again_and_no_module_of_the_users(prefix, tmp_path):
    shell(sys.executable, "-m", "venv", "--without-pip", tmp_path)
    (packages,) = tmp_path.glob("lib/python*/site-packages")
    (packages / "others.pth").write_text(str(Path(psutil.__file__).parents[1]))  # all but topomap
    (tmp_path / "statistics.py").write_text("raise SystemExit(1)")
    words = (tmp_path / "bin/python", "-I", prefix / "bin/topomap", "bench", "--json")
    result = shell(*words, "--size=1", "--rounds=1", cwd=tmp_path)
    assert json.loads(result.stdout)["devices"][0]["nodes"][0]["launch_us"]["median"] > 0


def test_a_path_that_followers_cannot_be_given_costs_a_warning(prefix, tmp_path):
    file = shutil.copy(prefix / "bin/topomap", tmp_path / "topomap:0.3")
    result = shell(file, "run", "--follow", "--", "env", env={"PYTHONPATH": "/mine"})
    assert "PYTHONPATH=/mine" in result.stdout.splitlines() and "without a colon" in result.stderr
    assert "selecting" not in shell(file, "run", "--follow", "--dry-run", "--from", SERVER).stdout


def test_it_brings_nvml_along(prefix):
    code = f"import sys; sys.path[:0] = ['{prefix}/bin/topomap']; import pynvml; print(pynvml)"
    assert str(prefix) in shell(sys.executable, "-ISc", code).stdout


def test_a_follower_is_pinned_and_its_pool_fitted(prefix, tmp_path, drivers):
    shell(sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare")
    code = """import ctypes, importlib.util, json, os, torch
openmp = ctypes.CDLL("libgomp.so.1"); before = openmp.omp_get_max_threads()
torch.cuda.set_device(1)
found = [bool(importlib.util.find_spec(name)) for name in ("topomap", "threadpoolctl")]
print(json.dumps([sorted(os.sched_getaffinity(0)), before, openmp.omp_get_max_threads(), found]))"""
    machine = (*on_built(two_gpus(), tmp_path), "taskset", "-c", "0,1")
    run = (
        prefix / "bin/topomap",
        "run",
        "--follow",
        "--",
        tmp_path / "bare/bin/python",
        "-Pc",
        code,
    )
    result = shell(*machine, *run, env={"PYTHONPATH": str(ROOT / "tests/drivers")})
    assert (json.loads(result.stdout), result.stderr) == ([[1], 2, 1, [False, False]], "")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("do", "doctor"),
        ("run --use", "--use-isolcpus"),
        ("run --memory int", "interleave"),
        ("plan --map b", "block"),
    ],
)
def test_bash_completes(line, expected, prefix):
    script = f"""source {prefix}/share/bash-completion/completions/topomap
        COMP_WORDS=(topomap {line}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
        _shtab_topomap; echo "${{COMPREPLY[@]}}" """
    assert shell("bash", "-c", script).stdout.split() == [expected]


@pytest.mark.skipif(not shutil.which("zsh"), reason="needs zsh")
def test_zsh_reads_its_completion(prefix):
    shell("zsh", "-n", file := prefix / "share/zsh/site-functions/_topomap")
    assert '"(-)*::the command:_normal"' in file.read_text()
    assert "--priority-cores" in file.read_text()


@pytest.mark.skipif(not shutil.which("man"), reason="needs man")
def test_man_finds_a_page_for_each_command(prefix):
    env = {"PATH": f"{prefix}/bin:{os.environ['PATH']}", "MANWIDTH": "200"}
    assert len(
        shell("man", "-w", *(f"topomap-{c}" for c in COMMANDS), env=env).stdout.split()
    ) == len(COMMANDS)
    assert "--fail-on CODE" in shell("man", "topomap-doctor", env=env).stdout


def test_short_and_long_help(cli):
    short, full = (
        shell(sys.executable, "-m", "topomap", "run", f).stdout for f in ("-h", "--help")
    )
    assert short.count("\n  --") == 8 and "--use-isolcpus" in full


def test_the_flag_that_uses_isolated_cpus(cli, tmp_path):
    flag = "--use-isolcpus"
    file = two_gpus().set("sys/devices/system/cpu/isolated", "1").write(tmp_path / "m.tar.gz")
    for words in ((flag,), ("--env", f"TOPOMAP_OPTIONS={flag}")):
        assert cli("plan", "--json", "--from", file, *words).json["workers"][1]["cpus"] == "1"
    assert cli("plan", "--json", "--from", file).json["workers"][1]["cpus"] == "0"


def test_drivers_are_asked_under_a_long_path_and_ignored_variables():
    code = """import sys, topomap
sys.path += [f"/nowhere/{n:0200}" for n in range(1000)]
print(topomap.load().devices[-1].name)"""
    result = shell(sys.executable, "-Ec", code, env={"PYTHONHOME": "/nowhere"})
    assert result.stdout.startswith("opencl")
