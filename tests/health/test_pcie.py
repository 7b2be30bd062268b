"""The checks of PCIe paths and GPUDirect, on a built machine that triggers each."""

import re
import shutil
import tarfile

import pytest

import topomap
from tests.health.fleet import (
    GPU,
    NIC,
    PORT,
    ROOT_PORT,
    SWITCH,
    config,
    server,
    with_acs,
    with_device,
)
from tests.helpers import PCI, SERVER, shell
from topomap.health.doctor import report
from topomap.sysfs.tree import MemoryTree

SILENT = {f"{GPU}/current_link_speed": "Unknown", f"{GPU}/current_link_width": "63"}
IN_A_VM = {"/proc/cpuinfo": "processor : 0\nflags : fpu hypervisor avx"}
PAIRS = ("gpu:0", "mlx5_0", "gpu:1")


def changed(files, built=None):
    built = built or server()
    for path, text in files.items():
        built.set(path if path[0] == "/" else f"{PCI}/{path}", text)
    return built


def found(machine):
    findings, unchecked = report(machine)
    return [(f.code, f.severity, f.devices) for f in findings], [each.code for each in unchecked]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        pytest.param({}, None, id="healthy"),
        pytest.param(
            {f"{NIC}/current_link_width": "4"},
            ("link-narrow", "error", PAIRS),
            id="a NIC's narrow link",
        ),
        pytest.param(
            {f"{NIC}/current_link_width": "4"} | IN_A_VM, None, id="a narrow link in a VM"
        ),
        pytest.param(
            {f"{SWITCH}/current_link_width": "4"},
            ("link-narrow", "error", ("gpu:0", "gpu:1")),
            id="a switch's narrow link",
        ),
        pytest.param(SILENT, ("link-down", "error", ("gpu:0",)), id="a silent GPU"),
        pytest.param(
            {k.replace(GPU, NIC): v for k, v in SILENT.items()},
            ("link-down", "error", PAIRS),
            id="a silent NIC",
        ),
        pytest.param({f"{GPU}/current_link_speed": "2.5 GT/s"}, None, id="an idle GPU's slow link"),
        pytest.param(
            {f"{NIC}/current_link_speed": "8.0 GT/s"},
            ("link-slow", "info", PAIRS),
            id="a NIC's slow link",
        ),
        pytest.param(
            {f"{SWITCH}/current_link_speed": "2.5 GT/s"},
            ("link-slow", "info", ("gpu:0", "gpu:1")),
            id="a switch's slow link",
        ),
        pytest.param(
            {f"{PORT}/aer_dev_nonfatal": "TOTAL_ERR_NONFATAL 3"},
            ("pcie-errors", "info", ("gpu:0",)),
            id="errors on a port",
        ),
        pytest.param(
            {"/sys/class/infiniband/mlx5_0/ports/1/state": "1: DOWN"},
            ("rdma-port-down", "info", PAIRS),
            id="an RDMA port is down",
        ),
        pytest.param(
            {f"{NIC}/iommu_group/type": "DMA-FQ"},
            ("iommu-translated", "info", PAIRS),
            id="the IOMMU translates",
        ),
        pytest.param({f"{NIC}/iommu_group/type": "DMA"} | IN_A_VM, None, id="the IOMMU in a VM"),
        pytest.param(
            {f"{PORT}/acs_control": "0x0004"},
            ("acs-redirect", "info", ("gpu:0", "mlx5_0")),
            id="ACS on a switch",
        ),
        pytest.param({f"{ROOT_PORT}/acs_control": "0x001d"}, None, id="ACS on a root port"),
        pytest.param(
            {"/proc/sys/kernel/numa_balancing": "2"}, None, id="balancing only between tiers"
        ),
        pytest.param(
            {"/proc/sys/kernel/numa_balancing": "1"},
            ("numa-balancing", "info", ("gpu:0", "gpu:1", "gpu:2", "gpu:3")),
            id="NUMA balancing",
        ),
    ],
)
def test_findings_and_their_recordings(files, expected, tmp_path):
    topomap.record(tmp_path / "r", machine := changed(files).load())
    assert (
        found(machine)
        == found(topomap.load(tmp_path / "r"))
        == ([expected] if expected else [], [])
    )


def test_what_only_looks_like_a_fault():
    integrated = SILENT | {f"{end}/max_link_speed": "Unknown" for end in (GPU, PORT)}
    assert not found(changed(integrated).load())[0]
    on_the_card = {f"{SWITCH}/vendor": "0x1002", f"{SWITCH}/current_link_speed": "2.5 GT/s"}
    assert not found(changed(on_the_card, server(vendor="amd")).load())[0]


@pytest.mark.parametrize(("speed", "severity"), [(1000, "info"), (10000, "error")])
def test_ethernet_on_one_lane(speed, severity):
    built = topomap.testing.build(gpus=1, nics_per_switch=0, opencl=False)
    with_device(built, "0000:80:01.0", 0x060400)
    with_device(built, "0000:81:00.0", 0x020000, "0000:80:01.0", current_link_width=1)
    built.set(f"{PCI}/0000:81:00.0/net/eno1/speed", str(speed))
    built._tree.add_link("sys/class/net/eno1", f"/{PCI}/0000:81:00.0/net/eno1")
    assert found(built.load())[0] == [("link-narrow", severity, ("gpu:0", "eno1"))]


def test_a_recording_keeps_the_control_word_and_not_config(tmp_path):
    topomap.record(tmp_path / "r", with_acs(server()).load())
    assert found(topomap.load(tmp_path / "r"))[0][0][0] == "acs-redirect"
    with tarfile.open(tmp_path / "r") as archive:
        assert not any(b"SERIAL" in archive.extractfile(m).read() for m in archive if m.isfile())


def test_what_cannot_be_checked_is_said(cli):
    built = server()
    built._tree.add_file(built._tree.resolve(f"{PCI}/{PORT}/config"), config(0x1D)[:64])  # not root
    assert found(built.load()) == ([], ["acs-redirect"])
    assert "Not checked: acs-redirect and 4 more." in cli("doctor", "--from", SERVER).out
    assert "rdma-port-down, acs-redirect" in cli("doctor", "--from", SERVER, "--verbose").out


def test_a_sleeping_device_is_not_woken(monkeypatch, tmp_path):
    machine = changed(
        {f"{end}/power/runtime_status": "suspended" for end in (GPU, PORT)} | SILENT
    ).load()
    paths, read = [], MemoryTree.read
    monkeypatch.setattr(
        MemoryTree, "read", lambda tree, path: paths.append(path) or read(tree, path)
    )
    assert found(machine) == ([], ["link-narrow", "acs-redirect"])
    topomap.record(tmp_path / "r", machine)
    topomap.diff(machine, machine)
    waking = rf"({GPU}|{PORT})/(config|current_link_\w+|max_link_width)$"
    assert paths and not [path for path in paths if re.search(waking, path)]


def test_show_has_the_links(cli, tmp_path):
    file = changed({f"{NIC}/current_link_width": "4"}).write(tmp_path / "m.tar.gz")
    document = cli("show", "--json", "--from", file).json
    (link,) = (pci["link"] for pci in document["pci"] if pci["address"] == NIC)
    assert (link["width"], link["max_width"], document["peer_links"][0]["links"]) == (4, 16, 18)


@pytest.fixture
def metrics(cli, tmp_path):
    built = changed({f"{NIC}/current_link_width": "4"}).remove("sys/class/infiniband/mlx5_0")
    built._tree.add_link('sys/class/infiniband/a"b\\c', f"/{PCI}/{NIC}/infiniband/mlx5_0")
    file = built.write(tmp_path / "m.tar.gz")
    return cli("doctor", "--format", "prometheus", "--from", file, status=1).out


def test_metrics(metrics):
    lines = metrics.splitlines()
    assert "topomap_healthy 0" in lines and metrics.endswith("\n")
    assert 'topomap_findings{code="link-narrow",severity="error"} 1' in lines
    assert rf'topomap_link_lanes{{device="a\"b\\c",pci="{NIC}"}} 4' in lines


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool")
def test_promtool_accepts_them(metrics):
    assert not shell("promtool", "check", "metrics", input=metrics).stderr
