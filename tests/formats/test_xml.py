import re
from xml.etree import ElementTree

import pytest

import topomap
from tests.helpers import (
    AMD_SERVER,
    SERVER,
    VM,
    codes,
    hwloc,
    hwloc_xml,
    load_once,
    public,
    public_file,
    sampled,
    shell,
)
from topomap.exports.launchers import logical_cores

MACHINE = '<topology><object type="Machine" cpuset="0x1">{}</object></topology>'
GPU = '<object type="PCIDev" pci_busid="{}:00:00.0" pci_type="0302 [10de:2330]"/>'
OURS = [pytest.param(path, id=path.name) for path in (SERVER, AMD_SERVER, VM)]


@pytest.mark.parametrize("path", [*OURS, *sampled(public("sysfs*/*", "hwloc-xml/*"))])
def test_hwloc_loads_our_xml_and_agrees(path, tmp_path):
    machine = load_once(path)
    (file := tmp_path / "ours.xml").write_text(hwloc_xml(machine))
    checked = {"HWLOC_DEBUG_CHECK": "1", "HWLOC_XML_VERBOSE": "1"}
    lstopo = hwloc("lstopo-no-graphics", "--disallowed", "-i", file, "--of", "console", env=checked)
    assert lstopo.stderr == "" or "non-16bit domain" in lstopo.stderr  # hwloc skips those
    for gpu in machine.gpus:
        calc = hwloc("hwloc-calc", "--disallowed", "-i", file, f"pci={gpu.pci}")
        assert topomap.CpuSet.from_mask(calc.stdout) == gpu.cpus

    again = topomap.load(file)
    for part in ("cpus", "allowed_cpus", "cores"):
        assert getattr(again, part) == getattr(machine, part)
    assert [node[:2] for node in again.numa_nodes] == [node[:2] for node in machine.numa_nodes]
    assert [(p.address, p.cpus) for p in again.pci] == [(p.address, p.cpus) for p in machine.pci]
    assert [w.cpus for w in topomap.plan(again)] == [w.cpus for w in topomap.plan(machine)]


@pytest.mark.parametrize(
    "name", ["16em64t-4s2c2t", "96em64t-4no4pa3ca2co", "8em64t-2s2ca2c", "memorysidecaches"]
)
def test_logical_cores_are_hwlocs(name, tmp_path):
    source = public_file(f"sysfs/{name}.tar.bz2")
    shell("tar", "xf", source, "--strip-components=1", cwd=tmp_path)
    listing = hwloc("lstopo-no-graphics", "-i", tmp_path, "--only", "core", "--cpuset-only").stdout
    machine = load_once(source)
    assert logical_cores(machine, machine.cpus) == list(
        map(topomap.CpuSet.from_mask, listing.split())
    )


def test_runtime_names_in_files():
    machine = load_once(public_file("hwloc-xml/turin-4gpu-nvml.xml"))
    assert machine.device("opencl0d1") == machine.device("cuda:1") == machine.gpus[1]
    assert machine.device("GPU-46f77619").name == "gpu:0"
    misplaced = load_once(public_file("hwloc-xml/g5.48xl-topo.xml"))
    assert (len(misplaced.gpus), misplaced.device("opencl0d2").pci) == (8, None)
    assert set(codes(misplaced)) == {"opencl-unmatched", "locality-unknown"}


def test_recorded_numbers_count_only_if_every_gpu_has_one(tmp_path):
    text = hwloc_xml(load_once(SERVER)).replace('"cuda0"', '"cuda9"')
    (file := tmp_path / "m.xml").write_text(text)
    assert topomap.load(file).device("cuda:0").name == "gpu:1"
    file.write_text(text.replace('"cuda3"', '"other"'))
    assert topomap.load(file).device("cuda:0").name == "gpu:0"


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("UTF-8", "UTF-16").encode("utf-16"),
        lambda text: ("\n " + text).replace("\n", "\r\n").encode(),
        lambda text: re.sub(r"(<object)", r"<!-- note -->\1", text).encode(),
    ],
)
def test_files_as_they_are_saved(save, tmp_path, cli):
    text = hwloc_xml(load_once(VM))
    (tmp_path / "clean").write_text(text)
    (tmp_path / "saved").write_bytes(save(text))
    clean, saved = (cli("show", "--json", "--from", tmp_path / name) for name in ("clean", "saved"))
    assert clean == saved


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('<!DOCTYPE t [<!ENTITY a "b">]><topology>&a;</topology>', "entity"),
        ("<a>" * 100_000, "depth"),
        ("<a>" + "<b/>" * 300_000, "elements"),
        ("<a>" + " " * (33 << 20), "32 MiB"),
        ("<topology><object", "truncated"),
        ('<?xml version="1.0" encoding="x"?><a/>', "not well-formed"),
        ("<html/>", "not hwloc's"),
        ("<system/>", "--locality"),
        ('<topology version="4.0"><object/></topology>', "format '4.0'"),
        ('<topology><object type="Machine"/></topology>', "cpuset"),
        ('<topology><object type="Machine" cpuset="0x0"/></topology>', "needs CPUs"),
        (MACHINE.format('<object type="NUMANode" os_index="9999"/>'), "4096 NUMA nodes"),
        (MACHINE.format("".join(map(GPU.format, range(3000)))), "limit of 2048"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_xml(text, cause, tmp_path, refused):
    (tmp_path / "bad.xml").write_text(text)
    assert cause in refused("show", "--from", tmp_path / "bad.xml")


def test_nccl_xml_carries_locality_to_a_machine_that_hides_it(cli, tmp_path):
    from topomap.testing import build

    shape = {"gpus": 4, "cores_per_node": 4}
    text = cli("show", "--format", "nccl-xml", "--from", build(**shape).write(tmp_path / "m")).out
    assert text.startswith("<system") and "\t" not in text
    switch = ElementTree.fromstring(text).find("cpu[@numaid='1']/pci")
    assert [pci.get("class") for pci in switch] == ["0x030200", "0x030200", "0x020700"]
    (tmp_path / "topo.xml").write_text(text)
    hidden = build(**shape, hide_locality=True).load(locality=tmp_path / "topo.xml")
    assert [gpu.numa_nodes for gpu in hidden.gpus] == [(0,), (0,), (1,), (1,)]


def test_a_file_past_the_gpu_limit_is_refused_as_such(tmp_path, refused):
    gpu = '<object type="PCIDev" pci_busid="{:x}:01:00.0" pci_type="0302 [10de:2330]"/>'
    gpus = "".join(map(gpu.format, range(2049)))
    (tmp_path / "m.xml").write_text(
        f'<topology><object type="Machine" cpuset="0x1">{gpus}</object></topology>'
    )
    assert "m.xml: 2049 GPUs" in refused("devices", "--from", tmp_path / "m.xml")
