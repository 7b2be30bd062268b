"""Installed outside the checkout, from a wheel and from a git URL."""

import shutil
import sys

import pytest

from tests.helpers import ROOT, SERVER, shell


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
    shell(sys.executable, "-m", "venv", tmp_path / "venv")
    shell(tmp_path / "venv/bin/pip", "install", "--no-compile", target, timeout=900)
    assert list(tmp_path.glob("venv/lib/*/site-packages/topomap/py.typed"))

    def topomap(*arguments):
        return shell(tmp_path / "venv/bin/topomap", *arguments, cwd="/").stdout

    assert "opencl0d0" in topomap("devices") and "mlx5_7" in topomap("devices", "--from", SERVER)
    assert topomap("run", "--workers", 1, "--", "printenv", "LOCAL_RANK") == "0\n"
