import json
import os
import socket
import tarfile

import pytest

import topomap
from tests.helpers import FIXTURES, PCI, SERVER, hwloc, public, sampled, shell
from topomap.formats.manifest import FORMAT
from topomap.testing import build


def contents(path):
    with tarfile.open(path) as archive:
        parts = [
            f"{m.name} {m.linkname} {m.uname}".encode()
            + (archive.extractfile(m).read() if m.isfile() else b"")
            for m in archive
        ]
    return b"\n".join(parts).decode()


def test_this_machine_replays_to_the_same_answers(cli, tmp_path):
    cli("record", tmp_path / "r.tar.gz")
    for command in ("devices", "show", "plan", "matrix", "doctor"):
        live = cli(command, "--json", status=None)
        assert cli(command, "--json", "--from", tmp_path / "r.tar.gz", status=None) == live
    assert os.listdir(tmp_path) == ["r.tar.gz"]
    if len(host := socket.gethostname()) > 5 and host != "localhost":
        assert host not in contents(tmp_path / "r.tar.gz")


@pytest.mark.parametrize("path", sampled(public("sysfs*/*")))
def test_converting_loses_nothing(path, cli, tmp_path):
    cli("record", tmp_path / "r.tar.gz", "--from", path)
    assert cli("show", "--json", "--from", tmp_path / "r.tar.gz") == cli(
        "show", "--json", "--from", path
    )


def test_hwloc_reads_it_unpacked(cli, tmp_path):
    cli("record", tmp_path / "r.tar.gz", "--from", SERVER)
    shell("tar", "xf", "r.tar.gz", cwd=tmp_path)
    for gpu in topomap.load(tmp_path).gpus[3:5]:
        calc = hwloc("hwloc-calc", "-i", tmp_path, f"pci={gpu.pci}")
        assert calc.stdout.strip() == gpu.cpus.to_hwloc()


@pytest.mark.parametrize("vendor", ["nvidia", "amd"])
def test_nothing_personal_is_kept_and_pseudonyms_are_consistent(vendor, tmp_path):
    built = build(cores_per_node=2, gpus=4, vendor=vendor, withheld=[0], opencl=False)
    built.set("proc/cmdline", "root=secret").set("proc/cpuinfo", "processor: 0\nSerial: secret")
    built.set(f"{PCI}/0000:13:00.0/serial_number", "secret")
    built.set("proc/self/cgroup", "0::/secret/job").set("sys/fs/cgroup/secret/cpu.max", "200 100")
    built.set("proc/mounts", "secret:/ /home nfs rw 0 0\nnone /sys/fs/cgroup cgroup2 rw 0 0")
    root = built.write(tmp_path / "m")
    (root / PCI / "0000:15:00.0/net/enx0c42a1b2c3d4").mkdir()
    (root / "sys/class/net/enx0c42a1b2c3d4").symlink_to(f"/{PCI}/0000:15:00.0/net/enx0c42a1b2c3d4")
    uuids = [gpu.uuid for gpu in topomap.load(root).gpus]
    variable = "CUDA_VISIBLE_DEVICES" if vendor == "nvidia" else "ROCR_VISIBLE_DEVICES"
    machine = topomap.load(root, env={variable: f"{uuids[3][:7]},{uuids[1]}", "TOKEN": "secret"})
    topomap.record(tmp_path / "r.tar.gz", machine)

    text = contents(tmp_path / "r.tar.gz")
    for secret in ("secret", "0c42a1b2c3d4", uuids[3][:7], uuids[1][4:12], str(0xA1 << 56)):
        assert secret not in text
    replay = topomap.load(tmp_path / "r.tar.gz")
    assert [gpu.runtime_name for gpu in replay.gpus] == [gpu.runtime_name for gpu in machine.gpus]
    assert (replay.gpus[0].withheld, replay.cpu_quota) == (True, 2)
    assert str(replay.device("enx" + text.partition("net/enx")[2][:12]).pci) == "0000:15:00.0"


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch, refused):
    (target := tmp_path / "r.tar.gz").write_text("old")

    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    assert "No space" in refused("record", target, "--no-opencl")
    assert (os.listdir(tmp_path), target.read_text()) == (["r.tar.gz"], "old")


def test_a_newer_format_asks_for_an_upgrade(tmp_path, refused):
    root = build(cores_per_node=1).set("topomap.json", '{"format": 99}').write(tmp_path / "m")
    assert "upgrade" in refused("devices", "--from", root)


def test_a_recording_of_each_format_version_still_opens():
    versions = set()
    for path in FIXTURES.glob("recorded-*.tar.gz"):
        with tarfile.open(path) as archive:
            versions.add(json.load(archive.extractfile("topomap.json"))["format"])
        machine = topomap.load(path)
        expected = json.loads(path.with_name(path.name.replace(".tar.gz", ".json")).read_text())
        assert {d.name: [str(d.pci), str(d.cpus), *d.aliases] for d in machine.devices} == expected
    assert versions == set(range(1, FORMAT + 1))


def test_a_crash_that_the_first_release_recorded_is_still_a_finding(cli, tmp_path):
    root = build(cores_per_node=1).write(tmp_path / "m")
    manifest = json.loads((root / "topomap.json").read_text())
    manifest["setup"]["memory_policy_error"] = "Function not implemented"
    for error, expected in (("a driver crashed (Aborted)", ["opencl-broken"]), ("no module", [])):
        manifest["answers"] = [{"question": "opencl", "env": {}, "data": None, "error": error}]
        (root / "topomap.json").write_text(json.dumps(manifest))
        findings = cli("doctor", "--json", "--from", root, status=None).json["findings"]
        assert [finding["code"] for finding in findings] == expected
