"""A made-up vendor and a made-up launcher, each added by one registration."""

import pytest

from tests.helpers import PCI, numbered
from topomap.environ.launchers import LAUNCHERS, Launcher
from topomap.model.drivers import Numbering
from topomap.testing import build
from topomap.vendors import VENDORS
from topomap.vendors.base import Isolation, Vendor
from topomap.vendors.lists import joined, read_list

VARIABLE = "ACME_DEVICES"


class Acme(Vendor):
    """Its runtime counts from the highest address down, and its variable lists letters."""

    name, pci_id, runtime, device_lists = "Acme", 0xAC3E, "acme", (VARIABLE,)

    def letters(self):
        return dict(zip("abcd", reversed(self.usable(self.units)), strict=False))

    def number(self):
        value = self.env.get(VARIABLE, joined(self.letters()))
        result = read_list(value, self.letters().get, repeats="stop")
        return Numbering(self.units, result.slots, self.limit(VARIABLE), result.warnings(VARIABLE))

    def isolate(self, slots):
        letters = {unit.slot: letter for letter, unit in self.letters().items()}
        return Isolation({VARIABLE: joined(letters[slot] for slot in slots)}, slots)


@pytest.fixture
def built():
    machine = build(cores_per_node=4, threads_per_core=1)
    for n in range(4):
        for name, value in {"class": "0x030200", "vendor": "0xac3e", "numa_node": n // 2}.items():
            machine.set(f"{PCI}/0000:0{n + 1}:00.0/{name}", value)
    VENDORS.append(Acme)
    LAUNCHERS.append(Launcher("acmerun", "ACME_RANK", "ACME_SIZE", "acmerun --free"))
    yield machine
    VENDORS.pop()
    LAUNCHERS.pop()


def test_selectors_and_numbering(built, cli, refused, tmp_path):
    source = ("--from", built.write(tmp_path / "m"))
    assert numbered(built.load()) == list("3210")
    assert cli("cpus", "ACME:0", *source).out == "4-7\n"
    assert f"{VARIABLE}=d leaves acme:0" in refused(
        "cpus", "acme:1", *source, "--env", f"{VARIABLE}=d"
    )


def test_a_rank_is_placed_and_isolated(built, cli, tmp_path):
    env = ("--env", "ACME_RANK=2", "--env", "ACME_SIZE=4")
    run = ("run", "--dry-run", "--json", "--isolate", "--from", built.write(tmp_path / "m"))
    (worker,) = cli(*run, *env).json["workers"]
    assert (worker["devices"], worker["cpus"], worker["env"][VARIABLE]) == (["gpu:1"], "0-1", "c")
    assert numbered(built.load(env=worker["env"])) == ["1"]


@pytest.mark.parametrize(
    ("value", "severities"), [("a", []), ("a,z", ["error"]), ("", ["warning"])]
)
def test_doctor_checks_its_variable_in_a_recording(built, cli, tmp_path, value, severities):
    source = ("--from", built.write(tmp_path / "m"), "--env", f"{VARIABLE}={value}")
    cli("record", tmp_path / "r.tar.gz", *source)
    findings = cli("doctor", "--json", "--from", tmp_path / "r.tar.gz", status=None).json[
        "findings"
    ]
    assert [f["severity"] for f in findings if VARIABLE in f["evidence"]] == severities
