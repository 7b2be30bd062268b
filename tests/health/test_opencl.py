"""Why does OpenCL not see my GPU? The drivers are real, and the machines built."""

import json
import os
from types import SimpleNamespace

import pytest

import topomap
from tests.decision.platforms import CPU, device, offering
from tests.helpers import CPU as CPU_FOLDER
from tests.helpers import TOPOMAP, on_built, public_file, shell, two_gpus
from topomap.health.doctor import report
from topomap.model.drivers import HostSetup
from topomap.probe import setup
from topomap.testing import build


def doctor(*words, env, prefix=()):
    result = shell(*prefix, TOPOMAP, "doctor", "--json", *words, env=env, check=False)
    findings = json.loads(result.stdout)["findings"]
    return {each["code"]: each for each in findings if each["code"].startswith("opencl")}


def codes(machine):
    return {finding.code: finding for finding in report(machine)[0]}


def register(env, name, library):
    with open(f"{env['OCL_ICD_VENDORS']}/{name}", "w") as file:
        file.write(f"{library}\n")


def test_a_library_that_cannot_load(beside_pocl, tmp_path):
    (tmp_path / "libshort.so").write_text("not a library")
    register(beside_pocl, "odd.icd", tmp_path / "libshort.so")
    found = doctor(env=beside_pocl)["opencl-unloadable"]
    assert found["severity"] == "info"
    assert "odd.icd" in found["evidence"] and "file too short" in found["evidence"]
    assert "opencl-unloadable" not in doctor("--no-opencl", env=beside_pocl)
    shell(TOPOMAP, "record", recording := tmp_path / "m.tar.gz", env=beside_pocl)
    evidence = doctor("--from", recording, env={})["opencl-unloadable"]["evidence"]
    assert "odd.icd" in evidence and str(tmp_path) not in evidence


def test_it_is_a_warning_if_a_usable_gpu_is_left_without_opencl(beside_pocl, tmp_path):
    register(beside_pocl, "amdocl64.icd", "/nowhere/libamdocl64.so")
    found = doctor(env=beside_pocl, prefix=on_built(two_gpus(), tmp_path))
    assert found["opencl-unloadable"]["severity"] == "warning" and "opencl-missing" not in found


@pytest.mark.parametrize("fault", ["crash", pytest.param("hang", marks=pytest.mark.slow)])
def test_the_driver_that_fails_is_named(beside_pocl, fault):
    found = doctor("--driver-timeout", 8, env=beside_pocl | {"TEST_ICD": fault})
    evidence = found["opencl-broken"]["evidence"]
    assert "a.icd" in evidence and "pocl.icd" not in evidence


@pytest.mark.parametrize(
    ("mode", "groups", "closed"), [(0o660, [], True), (0o660, [7], False), (0o666, [], False)]
)
def test_only_permissions_count_as_closing_a_file(monkeypatch, mode, groups, closed):
    """The file cannot be opened in any of these cases. In the last two a cgroup must be why."""
    status = SimpleNamespace(st_mode=mode, st_uid=0, st_gid=7)
    user = {"geteuid": lambda: 1000, "getegid": lambda: 1000, "getgroups": lambda: groups}
    calls = {"stat": lambda path: status, "access": lambda path, mode: False}
    monkeypatch.setattr(setup, "os", SimpleNamespace(**vars(os) | user | calls))
    monkeypatch.setattr(setup.glob, "glob", lambda pattern: ["/dev/kfd"] * (pattern == "/dev/kfd"))
    assert [file for file, _ in setup._closed_files()] == ["kfd"] * closed


def test_a_closed_file_and_the_group_to_join(tmp_path):
    source = two_gpus().load().source._replace(setup=HostSetup(closed_files={"kfd": "render"}))
    topomap.record(tmp_path / "m.tar.gz", topomap.Machine(source))
    found = codes(topomap.load(tmp_path / "m.tar.gz"))["device-permission"]
    assert found.severity == "info" and "/dev/kfd" in found.evidence and "render" in found.fix


def test_a_card_that_amds_compute_driver_left_out():
    found = codes(topomap.load(public_file("built/card-skipped-by-kfd.tar.gz")))["compute-skipped"]
    assert (found.severity, found.devices) == ("warning", ("gpu:2",))
    assert "atomics" in found.evidence


def test_a_gpu_that_no_driver_offers():
    built = build(gpus=2, vendor="intel", opencl=False)
    machine = offering(("PoCL", CPU), ("Built", device(built.load().gpus[0].pci)), built=built)
    found = codes(machine)["opencl-missing"]
    assert (found.severity, found.devices) == ("info", ("gpu:1",)) and "intel-opencl" in found.fix
    assert "opencl-missing" not in codes(built.load())  # OpenCL was not asked.


def test_a_tunnels_nominal_link_is_no_bottleneck(tmp_path):
    topomap.record(tmp_path / "m.tar.gz", topomap.load(public_file("built/usb4-enclosure.tar.gz")))
    assert "link-bottleneck" not in codes(topomap.load(tmp_path / "m.tar.gz"))


def test_diff_sees_another_processor_and_other_caches(cli, tmp_path):
    def saved(model, size):
        built = build(packages=1, cores_per_node=2).set("proc/cpuinfo", f"model name\t: {model}")
        for cpu in range(4):
            built.set(f"{CPU_FOLDER}/cpu{cpu}/cache/index3/size", size)
        return built.write(tmp_path / f"{model}.tar.gz")

    shown = cli("diff", saved("Old", "1024K"), saved("New", "2048K"), status=None).out
    assert "processor" in shown and "L3 2048 KiB" in shown


def test_gpus_that_a_driver_offers_without_an_address_are_not_missing():
    machine = offering(("Clover", device(), device()), built=build(gpus=2, vendor="amd"))
    assert "opencl-missing" not in codes(machine)
