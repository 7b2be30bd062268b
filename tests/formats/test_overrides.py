import pytest

import topomap
from tests.helpers import VM, codes, public, public_file
from topomap.formats.overrides import read_overrides
from topomap.testing import build

NCCL = """<system version="1">
  <cpu numaid="0" affinity="{}"><pci busid="0000:13:00.0"/></cpu>
  <cpu numaid="1" affinity="{}"><pci busid="0000:23:00.0"/></cpu>
</system>"""


def small(hidden=True):
    return build(cores_per_node=4, threads_per_core=1, gpus=2, hide_locality=hidden)


@pytest.fixture
def save(tmp_path):
    def write(text):
        (tmp_path / "override").write_bytes(text.encode())
        return str(tmp_path / "override")

    return write


@pytest.mark.parametrize(
    "text",
    [
        '[devices]\n"0000:13:00.0" = { node = 0 }\n"gpu:1" = { cpus = "4-7" }',
        '\ufeff# note\r\n[Devices]\r\n"13:00.0".Node = "0"\r\n" GPU:1 " = {CPUS = [4,5,6,7]}\r\n',
        'format = 1\n[devices]\n"10:01.0" = { node = [0] }\n"20:01.0" = { node = 1 }',
        NCCL.format("0f", "000000f0"),
        "\ufeff<!-- note -->\r\n" + NCCL.format("", ""),
    ],
)
def test_forms(text, save):
    for machine in (
        small().load(locality=save(text)),
        small().load(env={"TOPOMAP_LOCALITY": save(text)}),
    ):
        found = [(str(gpu.cpus), gpu.numa_nodes, gpu.locality) for gpu in machine.gpus]
        assert found == [("0-3", (0,), "override"), ("4-7", (1,), "override")]
        assert not machine.warnings


def test_nccl_topo_file_is_used_only_where_sysfs_does_not_know(save):
    env = {"NCCL_TOPO_FILE": save(NCCL.format("03", "30"))}
    assert str(small().load(env=env).gpus[1].cpus) == "4-5"
    assert small(hidden=False).load(env=env).gpus[1].locality == "firmware"
    assert "override-unreadable" in codes(small().load(env={"NCCL_TOPO_FILE": "/missing"}))


def test_swapped_masks_contradict_sysfs(save):
    machine = small().load(locality=save(NCCL.format("f0", "0f")))
    assert set(codes(machine)) == {"override-conflict"} and str(machine.gpus[0].cpus) == "0-3"


@pytest.mark.parametrize(
    ("line", "warnings", "cpus"),
    [
        ('"gpu:0" = { cpus = "0-1" }', [], "0-1"),
        ('"gpu:0" = { node = 1 }', ["override-conflict"], "4-7"),
        ('"0000:99:00.0" = { node = 1 }', ["override-missing"], "0-3"),
        ('"gpu:0" = { node = 7 }', ["override-missing"], "0-3"),
    ],
)
def test_against_firmware(save, line, warnings, cpus):
    machine = small(hidden=False).load(locality=save(f"[devices]\n{line}"))
    assert (codes(machine), str(machine.gpus[0].cpus)) == (warnings, cpus)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        pytest.param("", "names no devices", id="empty"),
        pytest.param("gpu:0 = 1", "not TOML", id="not TOML"),
        pytest.param('[devices]\n"gpu:0" = 1', "node = 1", id="no table"),
        pytest.param('[devices]\n"gpu:0" = { numa = 1 }', "unknown key", id="an unknown key"),
        pytest.param(
            '[devices]\n"gpu:0" = { node = 1, cpus = "1" }', "either", id="both a node and CPUs"
        ),
        pytest.param('[devices]\n"gpu:0" = { node = -1 }', "'-1'", id="a negative node"),
        pytest.param(
            '[devices]\n"cuda:0" = { node = 1 }',
            "changes with the environment",
            id="a runtime's number",
        ),
        pytest.param('[devices]\n"02:00.0" = { node = 1 }', "add the domain", id="no PCI domain"),
        pytest.param(
            '[devices]\n"gpu:0" = { node = 1 }\n"card0" = { node = 0 }',
            "two places",
            id="one device twice",
        ),
        pytest.param("format = 2", "format 1", id="a later format"),
        pytest.param("<topology/>", "not an NCCL topology", id="other XML"),
    ],
)
def test_bad_files(save, refused, text, cause):
    assert cause in refused("devices", "--from", VM, "--locality", save(text))


@pytest.mark.parametrize("path", public("nccl-xml/*"))
def test_the_clouds_files_read(path):
    overrides, _ = read_overrides(str(path))
    assert len(overrides) >= 9 and not [o for o in overrides if o.selector.startswith("ffff")]


def test_aws_file_recovers_g5():
    files = (public_file(f"{kind}-xml/g5.48xl-topo.xml") for kind in ("hwloc", "nccl"))
    machine = topomap.load(next(files), locality=next(files))
    assert [gpu.numa_nodes for gpu in machine.gpus] == [(0,)] * 4 + [(1,)] * 4


def test_a_recording_keeps_its_overrides(save, tmp_path):
    topomap.record(
        tmp_path / "r.tar.gz", small().load(env={"NCCL_TOPO_FILE": save(NCCL.format("", ""))})
    )
    assert topomap.load(tmp_path / "r.tar.gz").gpus[1].numa_nodes == (1,)


def test_a_root_complex_stands_for_its_devices(tmp_path):
    (tmp_path / "o.toml").write_text('[devices]\n"PCI0000:10" = {node = 1}\n"gpu:1" = {node = 0}')
    machine = build(gpus=4, hide_locality=True).load(locality=tmp_path / "o.toml")
    assert [gpu.numa_nodes for gpu in machine.gpus] == [(1,), (0,), (), ()]
    assert [warning.code for warning in machine.warnings] == ["locality-unknown"]
