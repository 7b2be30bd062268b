"""json-keys.txt, to which the manual links, lists every key that the commands print."""

import json
import os
from pathlib import Path

import topomap
from tests.helpers import FIXTURES, SERVER
from topomap.cli import watch


def keys(value, path):
    if isinstance(value, list):
        for item in value:
            yield from keys(item, f"{path}[]")
    elif isinstance(value, dict) and not path.endswith(("paths", "distances", "memory", "env")):
        for key, item in value.items():
            yield f"{path}.{key}"
            yield from keys(item, f"{path}.{key}")


def json_keys(cli, tmp_path):
    server, me = ("--from", SERVER), (os.getpid(), "--no-opencl")
    for command in (
        ("devices", "--from", FIXTURES / "built-vm-hidden-locality.tar.gz"),
        *((name, *server) for name in ("show", "matrix", "plan")),
        ("cpus", "gpu:0", *server),
        ("run", "--dry-run", *server),
        ("doctor", "--allowed-cpus", "0", *server),
        ("diff", SERVER, FIXTURES / "built-amd-4domain.tar.gz", tmp_path / "none"),
        ("info", "--from", FIXTURES / "recorded-nvidia-h200.tar.gz"),
        ("record", tmp_path / "r.tar.gz", *server),
        ("trial", "--json", "--rounds", 2, "--", "true"),
        ("ps", *me),
        ("pin", *me, "--near", "machine"),
        ("bench", "opencl:cpu", "--size", 1, "--rounds", 1),
    ):
        document = cli(*command, "--json", status=None).json
        assert document["schema"] == 1
        warnings = document["warnings"] if command[0] == "devices" else []
        yield from keys(document | {"warnings": warnings}, command[0])
    event = topomap.Event("added", "cpu", "cpu:0", None, topomap.CpuSet("0"), ())
    yield from keys(json.loads(watch._json(event)), "watch")


def test_the_list_has_every_key_and_no_other(cli, tmp_path):
    listed = Path(__file__).with_name("json-keys.txt").read_text().splitlines()
    assert set(json_keys(cli, tmp_path)) == set(listed)
