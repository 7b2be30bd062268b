"""The public names, arguments, flags and JSON keys. No line may ever leave surface.txt."""

import inspect
import json
import os
import typing
from pathlib import Path

import topomap
import topomap.testing
from tests.helpers import FIXTURES, SERVER
from topomap.binding.observe import KernelBinding
from topomap.binding.pin import PinOptions
from topomap.cli import watch
from topomap.cli.main import COMMANDS, parser_of
from topomap.model.device import OpenCLName
from topomap.model.errors import Notice
from topomap.model.parts import Cache, Link, NumaNode, PciDevice
from topomap.processes.trial import Trial
from topomap.processes.verdict import Arm
from topomap.testing.standin import Noted

RETURNED = (Arm, Trial, Cache, KernelBinding, Noted, Link, Notice, NumaNode, OpenCLName, PciDevice)
INTERNAL = ("as_json", "nearby", "is_bridge", "is_network", "slot")
# A machine's members from this one on serve topomap's own modules.
MACHINE = list(vars(topomap.Machine))
MACHINE_INTERNAL = MACHINE[MACHINE.index("inventory") :]


def signature(name, function):
    yield name
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.name != "self":
            place = f"{position}:" * (parameter.kind < parameter.VAR_POSITIONAL)
            yield f"{name}({place}{parameter.name})"


def python_names():
    things = {name: getattr(topomap, name) for name in topomap.__all__}
    things |= {f"testing.{n}": getattr(topomap.testing, n) for n in topomap.testing.__all__}
    for name, thing in (things | {kind.__name__: kind for kind in RETURNED}).items():
        if words := typing.get_args(thing):
            yield from (name, *(f"{name} {word}" for word in words))
            continue
        if not inspect.isclass(thing):
            yield from signature(name, thing)
            continue
        yield name
        if name in ("CpuSet", "PciAddress", "WorkerPool", "Workspace"):
            yield from signature(name, thing.__init__)
        internal = MACHINE_INTERNAL if name == "Machine" else INTERNAL
        for member in {**vars(thing), **inspect.get_annotations(thing)}:
            if not member.startswith("_") and member not in internal:
                value = getattr(thing, member, None)
                full = f"{name}.{member}"
                yield from (
                    signature(full, value)
                    if inspect.isroutine(value) and callable(value)
                    else [full]
                )
    yield from (f"pin({option})" for option in PinOptions.__annotations__)


def flags():
    for command in COMMANDS:
        for action in parser_of(command)._actions:
            for flag in action.option_strings:
                yield f"topomap {command} {flag}"
                yield from (f"topomap {command} {flag} {choice}" for choice in action.choices or ())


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
        yield from keys(document | {"warnings": warnings}, f"json {command[0]}")
    event = topomap.Event("added", "cpu", "cpu:0", None, topomap.CpuSet("0"), ())
    yield from keys(json.loads(watch._json(event)), "json watch")


def test_the_public_surface(cli, tmp_path):
    found = {*python_names(), *flags(), *json_keys(cli, tmp_path)}
    held = set(Path(__file__).with_name("surface.txt").read_text().splitlines())
    assert not held - found, "these were released, and must keep working"
    assert not found - held, "if these are meant to be public, add them to surface.txt"
