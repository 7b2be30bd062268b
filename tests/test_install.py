"""Installed outside the checkout, from a wheel and from a git URL."""

import os
import shutil
import sys

import pytest

from tests.helpers import ROOT, SERVER, shell


def install(venv, *arguments):
    shell(sys.executable, "-m", "venv", "--without-pip", venv)
    shell(sys.executable, "-m", "pip", "--python", venv, "install", *arguments, timeout=900)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_install(source, tmp_path):
    if source == "wheel":
        shell(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=ROOT)
        (target,) = tmp_path.glob("topomap_hw-*.whl")
    else:
        shutil.copytree(ROOT / "topomap", (repository := tmp_path / "repository") / "topomap")
        for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
            shutil.copy(ROOT / name, repository)
        git = ("git", "-C", repository, "-c", "user.name=test", "-c", "user.email=test@localhost")
        for step in (("init",), ("add", "."), ("commit", "--no-gpg-sign", "-m", "Test")):
            shell(*git, *step)
        target = f"git+{repository.as_uri()}"
    install(tmp_path / "venv", "--no-compile", target)
    assert list(tmp_path.glob("venv/lib/*/site-packages/topomap/py.typed"))

    def topomap(*arguments):
        return shell(tmp_path / "venv/bin/topomap", *arguments, cwd="/").stdout

    assert "opencl0d0" in topomap("devices") and "mlx5_7" in topomap("devices", "--from", SERVER)
    assert topomap("run", "--workers", 1, "--", "printenv", "LOCAL_RANK") == "0\n"


@pytest.mark.slow
def test_run_and_pin_need_no_dependencies(tmp_path):
    shell(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=ROOT)
    install(tmp_path / "venv", "--no-deps", *tmp_path.glob("*.whl"))
    run, python = (tmp_path / "venv/bin/topomap", "run"), tmp_path / "venv/bin/python"
    code = (
        "import sys, topomap; print(topomap.pin('all').applied, '_topomap_follow' in sys.modules)"
    )
    assert shell(*run, "--follow", "--", python, "-c", code, cwd="/").stdout == "True True\n"
    every = ("--pick", 2, "--per-gpu", "--nic", "--omp", "--memory", "bind", "--isolate")
    assert "rank 1" in shell(*run, "--dry-run", "--from", SERVER, *every, cwd="/").stdout
    refused = shell(run[0], "show", "--format", "graphml", cwd="/", check=False)
    assert refused.returncode == 2
    assert refused.stderr == "topomap: show needs the Python package networkx: install it\n"


def test_the_run_script_never_asks_for_a_password(tmp_path):
    """As a user who is not root, lacks PoCL, and whose sudo wants a password."""
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    (programs := tmp_path / ".venv" / "bin").mkdir(parents=True)
    (tmp_path / "pyproject.toml").touch()
    scripts = {"sudo": '[ "$1" = -n ] || echo Password:; exit 1', "topomap": "echo ran"}
    for name, text in (scripts | dict.fromkeys(("python", "dpkg-query", "apt-get"), "")).items():
        (programs / name).write_text(f"#!/bin/sh\n{text}\n")
        (programs / name).chmod(0o755)
    user = ("unshare", "--map-user=1000") * (os.geteuid() == 0)
    if shell(*user, "true", check=False).returncode:
        pytest.skip("needs a user namespace")
    result = shell(*user, tmp_path / "scripts/topomap", env={"PATH": f"{programs}:/usr/bin:/bin"})
    assert result.stdout == "ran\n" and "Password" not in result.stderr
    assert "going on without" in result.stderr
