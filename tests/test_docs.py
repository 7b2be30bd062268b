"""Runs the examples in the README and docs/, and checks their links."""

import doctest
import os
import re
import sys
from pathlib import Path

import pytest

from tests.helpers import ROOT, shell

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(language):
    params = []
    for page in PAGES:
        found = re.findall(
            rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL
        )
        params += [pytest.param(text, id=f"{page.stem}-{n}") for n, text in enumerate(found)]
    assert params
    return params


@pytest.fixture
def run(tmp_path, two_cores):
    """Runs a command where fixtures/, examples/ and stand-ins for train.py and torchrun are."""
    for name in ("fixtures", "examples"):
        (tmp_path / name).symlink_to(ROOT / name)
    (tmp_path / "train.py").write_text("")
    (tmp_path / "mpirun").write_text('#!/bin/sh\nexec mpirun.openmpi --allow-run-as-root "$@"\n')
    (tmp_path / "torchrun").write_text('#!/bin/sh\necho "[default0]:step 1, 1500.0 tok/s"\n')
    for name in ("mpirun", "torchrun"):
        (tmp_path / name).chmod(0o755)
    path = os.pathsep.join((str(tmp_path), str(Path(sys.executable).parent), os.environ["PATH"]))
    return lambda *command, **options: shell(*command, cwd=tmp_path, env={"PATH": path}, **options)


def matches(expected, actual):
    return doctest.OutputChecker().check_output(expected, actual, doctest.ELLIPSIS)


@pytest.mark.parametrize("text", blocks("console"))
def test_transcripts(text, run):
    for step in re.split(r"^\$ ", text.replace("\\\n", ""), flags=re.MULTILINE)[1:]:
        command, _, expected = step.partition("\n")
        actual = run("bash", "-c", f"({command}) 2>&1", check=False).stdout
        assert matches(expected, actual), actual


@pytest.mark.parametrize("text", blocks("sh"))
def test_recipes(text, run):
    run("bash", "-ec", text)


@pytest.mark.parametrize("text", blocks("python"))
def test_python(text, run, tmp_path):
    (tmp_path / "example.py").write_text(text)
    run(sys.executable, *(("-m", "pytest") if "def test_" in text else ()), "example.py")


@pytest.mark.parametrize("text", blocks("toml"))
def test_override_files(text, run, tmp_path):
    (tmp_path / "o.toml").write_text(text)
    source = "fixtures/sysfs/built-vm-hidden-locality.tar.gz"
    result = run("topomap", "devices", "--from", source, "--locality", "o.toml")
    assert "from an override" in result.stdout and "o.toml" not in result.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (name or page.name)
        assert target.exists(), name
        titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w-]", "", t.lower().replace(" ", "-")) for t in titles]
