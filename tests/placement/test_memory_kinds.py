"""HBM and CXL nodes: where they are shown, and when they are used."""

import pytest

import topomap
from tests.deciding import decided
from tests.helpers import NODE, hwloc_xml, public_file
from topomap.testing import build

XEON_MAX = "sites/topo.dp-intelmax01-flat.xml"


def tiered(speeds=(100_000, 400_000, 20_000)):
    """Built: node 0 has HBM (2) and CXL memory (3) beside it, and node 1 has neither."""
    built = build(gpus=2, cores_per_node=2)
    for node, row in enumerate(("10 21 13 17", "21 10 23 28", "13 23 10 28", "17 28 28 10")):
        built.set(f"{NODE}/node{node}/distance", row)
        built.set(f"{NODE}/node{node}/meminfo", f"Node {node} MemTotal: 1048576 kB")
    for node, speed in zip((0, 2, 3), speeds, strict=True):
        folder = f"{NODE}/node{node}/access1/initiators"
        built.set(f"{folder}/node0/cpulist", "").set(f"{folder}/read_bandwidth", speed)
        built.set(f"{folder}/read_latency", 100 + node)
    return built


def memory(machine, **request):
    bindings, warnings, *_ = decided(machine, **request)
    return [(b.memory, *b.placement.memory_nodes) for b in bindings], [w.code for w in warnings]


def test_each_worker_binds_its_own_hbm(tmp_path):
    machine = topomap.load(public_file(XEON_MAX))
    (tmp_path / "copy.xml").write_text(hwloc_xml(machine))
    for each in (machine, topomap.load(tmp_path / "copy.xml")):
        found = memory(each, role="workers", size=8, memory="bind", memory_nodes="fast")
        assert found == ([("bind", node) for node in range(8, 16)], [])
    assert memory(machine, near="numa:8", memory="bind") == ([("bind", 8)], [])
    assert memory(machine, near="numa:8-9", memory="bind") == ([("bind", 8, 9)], [])
    assert memory(machine, near="numa:8")[0] == [(None, 0)]
    assert topomap.plan(machine, devices="numa:9", memory="bind")[0].memory_nodes == (9,)


@pytest.mark.parametrize(
    ("speeds", "node", "warnings"),
    [
        ((100, 400, 20), 2, []),
        ((100, 200, 300), 3, []),
        ((100, 50, 20), 0, []),
        ((0, 0, 0), 0, ["memory-speed-unknown"]),
    ],
)
def test_fast_goes_by_firmwares_bandwidth(speeds, node, warnings, tmp_path):
    machine = tiered(speeds).load()
    topomap.record(tmp_path / "r.tar.gz", machine)
    (tmp_path / "r.xml").write_text(hwloc_xml(machine))
    for each in (machine, topomap.load(tmp_path / "r.tar.gz"), topomap.load(tmp_path / "r.xml")):
        found = memory(each, role="workers", memory_nodes=" Fast")
        assert found == ([("preferred", node), ("preferred", 1)], warnings)


@pytest.mark.parametrize(
    ("given", "nodes"),
    [("numa:2", (2,)), ("NUMA:0,2-3", (0, 2, 3)), ("3", (3,)), ([1, 3], (1, 3)), ("gpu:1", (1,))],
)
def test_named_nodes(given, nodes):
    assert topomap.plan(tiered().load(), memory_nodes=given)[0].memory_nodes == nodes


def test_nodes_that_cannot_be_used():
    built = tiered().set(f"{NODE}/node3/meminfo", "Node 3 MemTotal: 0 kB")
    for given, message in (("numa:3", "has no memory"), ("numa:4", "nodes are"), ("", "no device")):
        with pytest.raises(topomap.TopomapError, match=message):
            topomap.plan(built.load(), memory_nodes=given)
    machine = built.remove("topomap.json").set("proc/self/status", "Mems_allowed_list:\t0-1").load()
    assert memory(machine, near="gpu:0", memory_nodes="numa:2") == (
        [("preferred", 0)],
        ["memory-policy"],
    )
    assert memory(machine, near="gpu:0", memory_nodes="fast") == ([("preferred", 0)], [])


def test_views_put_memory_with_its_cores(cli, tmp_path):
    file = tiered().write(tmp_path / "m.tar.gz")
    tree, machine = cli("show", "--from", file).out, topomap.load(file)
    assert (
        tree.index("numa:0")
        < tree.index("numa:2  1 GiB, 390.6 GiB/s, 102 ns")
        < tree.index("numa:1")
    )
    picture = topomap.svg(machine)
    assert (
        picture.index(">numa:0<")
        < picture.index(">390.6 GiB/s, 102 ns<")
        < picture.index(">numa:1<")
    )
    assert {"core:0", "core:1"} == {n for n in machine.graph["numa:2"] if n.startswith("core")}
    node = cli("show", "--json", "--from", file).json["numa_nodes"][3]
    assert (node["near_cpus"], node["bandwidth"], node["latency"]) == ("0-1,4-5", 20_000, 103)
    assert cli("matrix", "--json", "--from", file).json["numa_distances"]["numa:1"]["numa:2"] == 23
    assert "numa:1    21  10  23  28" in cli("matrix", "--from", file).out
    lines = cli("plan", "--from", file, "--format", "numactl", "--memory-nodes", "fast").out
    assert lines.split()[2::3] == ["--preferred=2", "--preferred=1"]


def test_speeds_in_hwlocs_files():
    node = topomap.load(public_file("hwloc-xml/nvidia-gh-200.xml")).numa_nodes[0]
    assert (node.bandwidth, node.latency) == (512_000, 160)


def test_mcdram_in_hwlocs_first_format(tmp_path):
    """Built, in the layout that hwloc 1 gave a Xeon Phi."""
    node = '<object type="NUMANode" os_index="{}" cpuset="{}" local_memory="1024">{}</object>'
    fast = '<info name="Type" value="MCDRAM"/>'
    groups = (
        f'<object type="Group" cpuset="{cpus}">{node.format(n, cpus, "")}'
        f"{node.format(n + 2, '0x0', fast)}</object>"
        for n, cpus in enumerate(("0x3", "0xc"))
    )
    xml = f'<topology><object type="Machine" cpuset="0xf">{"".join(groups)}</object></topology>'
    (tmp_path / "knl.xml").write_text(xml)
    plan = topomap.plan(topomap.load(tmp_path / "knl.xml"), 2, memory_nodes="fast")
    assert [worker.memory_nodes for worker in plan] == [(2,), (3,)]
