"""NCCL's topology files: the one that topomap writes, and those of clouds."""

from xml.etree import ElementTree

import pytest

import topomap
from tests.helpers import PCI, codes
from tests.network.servers import Server
from topomap.exports import export
from topomap.testing import build


def written(machine):
    text, warnings = export("nccl-xml", machine)
    root = ElementTree.fromstring(text)
    return root, {pci.get("busid"): pci for pci in root.iter("pci")}, [w.code for w in warnings]


def test_virtual_functions_are_left_out_where_their_physical_one_is_present():
    server = Server(1).add("pf").add("vf", physical="pf")
    assert str(server.addresses["vf"]) not in written(server.load())[1]
    server.built.remove(f"{PCI}/{server.addresses['pf']}")
    assert str(server.addresses["vf"]) in written(server.load())[1]


def test_it_leaves_nccl_room_and_keeps_what_matters():
    server = Server(8)
    for number in range(300):
        server.add(f"eth{number}", "Ethernet")
    root, devices, warnings = written(server.rails().load())
    nics = sum(pci.get("class").startswith("0x02") for pci in devices.values())
    assert 200 < len(list(root.iter())) + 2 * nics < 256 - 18 and warnings == ["left-out"]
    rails = (server.addresses[f"rail{n}"] for n in range(8))
    assert set(map(str, (*(gpu.pci for gpu in server.bare.gpus), *rails))) <= set(devices)


def test_no_value_is_too_long_for_its_parser():
    root = written(build(cores_per_node=256, gpus=2).load())[0]
    assert max(len(value) for element in root.iter() for value in element.attrib.values()) < 255


def test_a_link_is_as_slow_as_its_slower_end():
    built = build(gpus=1)
    gpu, port = built.load().bus.upstream(built.load().gpus[0].pci)[:2]
    built.set(f"{PCI}/{port.address}/max_link_speed", "8.0 GT/s PCIe")
    built.set(f"{PCI}/{port.address}/max_link_width", "8")
    pci = written(built.load())[1][str(gpu.address)]
    assert (pci.get("link_speed"), pci.get("link_width")) == ("8.0 GT/s PCIe", "8")


@pytest.mark.parametrize("hidden", [True, False])
@pytest.mark.parametrize("way", ["variable", "default", "configuration", "locality"])
def test_a_clouds_switches_pair_nics_with_gpus(way, hidden, tmp_path):
    server = Server([0, 0], domain_per_gpu=True, hide_locality=hidden).add("a").add("b")
    switch = '<pci busid="ffff:ff:01.0"><pci busid="{}"/><pci busid="{}"/></pci>'
    pairs = zip(server.bare.gpus, "ba", strict=True)
    switches = "".join(switch.format(gpu.pci, server.addresses[nic]) for gpu, nic in pairs)
    text = f'<system version="1"><cpu numaid="0">{switches}</cpu></system>'
    (file := tmp_path / "topo.xml").write_text(text)
    assert [worker.nic for worker in topomap.plan(server.load(), nic=True)] == ["a", "b"]
    if way == "default":
        server.built.set("var/run/nvidia-topologyd/virtualTopology.xml", text)
    if way == "configuration":
        server.built.set("opt/topo.xml", text).set("etc/nccl.conf", "NCCL_TOPO_FILE=/opt/topo.xml")
    env = {"NCCL_TOPO_FILE": str(file)} if way == "variable" else {}
    machine = server.built.load(env=env, locality=file if way == "locality" else None)
    topomap.record(tmp_path / "r.tar.gz", machine)
    for each in (machine, topomap.load(tmp_path / "r.tar.gz")):
        plan = topomap.plan(each, nic=True)
        assert [(w.nic, w.fit) for w in plan] == [("b", "local"), ("a", "local")]
        assert not codes(each)


def test_a_configured_file_that_is_missing_costs_a_warning():
    built = build(gpus=1, hide_locality=True).set("etc/nccl.conf", "NCCL_TOPO_FILE=/none.xml")
    assert "override-unreadable" in codes(built.load())
