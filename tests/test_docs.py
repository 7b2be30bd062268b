"""Runs the examples in the README and docs/, and checks their links."""

import doctest
import json
import os
import re
import shlex
import sys
from pathlib import Path

import pytest

from tests.helpers import ROOT, VM, shell
from topomap.cli.main import COMMANDS, parser_of

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


# These stand in for programs that the manual names. A launcher runs its command once.
STAND_INS = {
    "mpirun": 'exec mpirun.openmpi --allow-run-as-root "$@"',
    "srun": 'while [ "$1" != topomap ]; do shift; done; exec "$@"',
    "torchrun": 'echo "[default0]:step 1, 1500.0 tok/s"',
    "vllm": "",
    "app": "",
}


def blocks_of(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def blocks(language):
    params = [
        pytest.param(text, id=f"{page.stem}-{n}")
        for page in PAGES
        for n, text in enumerate(blocks_of(page, language))
    ]
    assert params
    return params


def named_scripts():
    """The manual's Python examples whose first line gives them a file name."""
    texts = (text for page in PAGES for text in blocks_of(page, "python"))
    return {match[1]: text for text in texts if (match := re.match(r"# (\w+\.py)\n", text))}


@pytest.fixture
def run(tmp_path, two_cores):
    """Runs a command outside the checkout, in a folder with the scripts that the manual names."""
    for name, text in ({"train.py": "", "job.py": ""} | named_scripts()).items():
        (tmp_path / name).write_text(text)
    for name, text in STAND_INS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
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
    result = run("topomap", "devices", "--from", VM, "--locality", "o.toml")
    assert "from an override" in result.stdout and "o.toml" not in result.stderr


def test_recipes_that_need_a_gpu_or_a_cluster_have_real_options():
    """These stand in tables, in plain blocks, and as the JSON lists of containers."""
    lines = []
    for page in PAGES:
        lines += re.findall(r"`([^`\n]*topomap run [^`\n]*-- [^`\n]+)`", page.read_text())
        lines += "".join(blocks_of(page, "text")).splitlines()
        lists = re.findall(r'\["topomap", .*\]', page.read_text())
        lines += [shlex.join(json.loads(words)) for words in lists]
    commands = [re.search(r"topomap (\w+) ([^|#]*)", line) for line in lines]
    commands = [command for command in commands if command and command[1] in COMMANDS]
    assert len(commands) > 30
    for command in commands:
        parser_of(command[1]).parse_args(shlex.split(command[2]))


def test_the_readme_links_to_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"{page.relative_to(ROOT)})" not in readme] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (name or page.name)
        assert target.exists(), name
        titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w-]", "", t.lower().replace(" ", "-")) for t in titles]
