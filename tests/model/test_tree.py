"""`machine.tree`, and the dies, clusters, L2s and sizes in it, with hwloc as the reference."""

import io
import pickle
import random
import re
from xml.etree import ElementTree

import networkx
import pytest

import topomap
from tests.helpers import (
    CPU,
    PCI,
    SERVER,
    hwloc,
    hwloc_xml,
    load_once,
    public,
    public_file,
    sampled,
    shell,
)
from topomap import CpuSet
from topomap.testing import build

KINDS = {"Die": "die", "L2Cache": "l2", "L3Cache": "l3"}
# Where hwloc nests PCI devices otherwise, only CPUs are compared.
PCI_DIFFERS = (
    "2pa-pcidomain32bits",  # It hangs them from one of the two packages of the only node.
    "32em64t-2n8c2t-pci-normalio",  # One address is there twice.
    "linux-amd64-61797caf",  # Without configuration space, it finds no bridges.
    "linux-amd64-accel-nvidia",  # The same.
    "master.internal",  # It reads only local_cpus, which this copy lacks.
    "nvml-4gpu",  # They hang from a package whose CPUs the file leaves out.
)


def hwlocs(path, tmp_path):
    """hwloc's own objects, each with its ancestors, outermost first."""
    if path.suffix == ".xml":
        text = path.read_text()
    else:
        shell("tar", "xf", path, "--no-same-owner", "-C", tmp_path)
        root = min(tmp_path.glob("**/sys/devices"), key=lambda each: len(each.parts)).parents[1]
        (root / "proc").mkdir(exist_ok=True)
        command = ("lstopo-no-graphics", "-i", root, "--disallowed", "--whole-io", "--of", "xml")
        text = hwloc(*command, env={"HWLOC_HIDE_ERRORS": "2"}).stdout

    def walk(element, above):
        yield (chain := (*above, element))
        for child in element.findall("object"):
            yield from walk(child, chain)

    return list(walk(ElementTree.fromstring(text).find("object"), ()))


def kind_of(element):
    name = element.get("type")
    if name == "Cache":  # format 1
        name = f"L{element.get('depth')}{'i' * (element.get('cache_type') == '2')}Cache"
    return KINDS.get("Die" if element.get("subtype") == "Die" else name)


@pytest.mark.parametrize("path", sampled(public("sysfs/*", "hwloc-xml/*", "sites/*")))
def test_it_is_hwlocs(path, tmp_path):
    machine, chains = load_once(path), hwlocs(path, tmp_path)
    tree = machine.tree

    def cpus(element):
        return CpuSet.from_mask(element.get("cpuset")) & machine.cpus

    theirs = {
        (kind, str(cpus(each)), int(each.get("cache_linesize", 0)) or None)
        for *_, each in chains
        if (kind := kind_of(each)) and cpus(each)
    }
    facts = [each for each in tree.nodes.values() if each["kind"] in KINDS.values()]
    assert {(each["kind"], each["cpus"], each.get("line_bytes")) for each in facts} == theirs

    leaves = {c[-1].get("pci_busid"): c for c in chains if c[-1].get("type") == "PCIDev"}
    leaves = {} if path.name.startswith(PCI_DIFFERS) else leaves
    leaves |= {f"cpu:{c[-1].get('os_index')}": c for c in chains if c[-1].get("type") == "PU"}
    # hwloc's groups of nodes, and its L1s that several cores share, are no parts of ours.
    ours = {each["cpus"] for each in tree.nodes.values() if each["kind"] not in ("root", "pci")}
    rng, names, compared = random.Random(path.name), sorted(leaves.keys() & tree), 0
    for a, b in (rng.choices(names, k=2) for _ in range(60)):
        common = [x for x, y in zip(leaves[a], leaves[b], strict=False) if x is y]
        found = lowest_common(tree, a, b)
        if address := common[-1].get("pci_busid"):
            assert found == address
        elif common[-1].get("type") == "Bridge":
            assert tree.nodes[found]["kind"] == "root"
        elif (wanted := str(cpus(common[-1]))) in ours:
            assert tree.nodes[found]["cpus"] == wanted, (a, b, found)
        else:
            continue
        compared += 1
    assert compared > 10


def lowest_common(tree, a, b):
    paths = (networkx.shortest_path(tree, "machine", each) for each in (a, b))
    return [x for x, y in zip(*paths, strict=False) if x == y][-1]


@pytest.mark.parametrize(
    "path", sampled(public("sysfs*/*", "hwloc-xml/*", "nccl-dumps/*", "built/*"))
)
def test_it_is_a_tree_of_selectors_that_can_be_written(path):
    machine = load_once(path)
    tree = machine.tree
    assert networkx.is_arborescence(tree) and not tree.pred["machine"]
    assert {name for name in machine.graph if not name.startswith(("l3", "package"))} <= set(tree)
    assert all(
        machine.graph.nodes[n]["kind"] == tree.nodes[n]["kind"] for n in machine.graph if n in tree
    )
    for name in random.Random(0).sample(sorted(tree), min(len(tree), 15)):
        assert tree.nodes[name]["cpus"] in (str(machine.device(name).cpus), "")
    networkx.write_graphml(tree, file := io.BytesIO())
    read = networkx.parse_graphml(file.getvalue()).nodes  # networkx 3.2 drops empty text.
    assert {name: {"cpus": ""} | facts for name, facts in read.items()} == dict(tree.nodes)


def path_to(machine, name):
    return networkx.shortest_path(machine.tree, "machine", name)[1:]


def test_networkx_answers_hwlocs_questions():
    machine = load_once(SERVER)
    tree = machine.tree
    assert path_to(machine, "cpu:128") == [
        "package:0",
        "numa:0",
        "l3:0",
        "l2:0",
        "core:0",
        "cpu:128",
    ]
    *_, kind, address, gpu, opencl = path_to(machine, "opencl0d0")
    assert (address, gpu, opencl) == (str(machine.gpus[0].pci), "gpu:0", "opencl0d0")
    assert tree.nodes[networkx.lowest_common_ancestor(tree, "gpu:0", "gpu:1")]["kind"] == "bridge"
    assert networkx.lowest_common_ancestor(tree, "gpu:0", "cpu:5") == "numa:0"
    assert networkx.lowest_common_ancestor(tree, "gpu:0", "gpu:4") == "machine"
    assert tree.nodes[kind]["kind"] == "bridge"
    for write in (networkx.write_gml, networkx.write_gexf):
        write(tree, io.BytesIO())


def with_level(built, name, groups):
    for group in map(CpuSet, groups):
        for cpu in group:
            built = built.set(f"{CPU}/cpu{cpu}/{name}", str(group))
    return built


def small():
    return build(packages=1, nodes_per_package=2, cores_per_node=4, threads_per_core=1, gpus=2)


def test_an_l3_that_holds_whole_nodes_is_their_parent_and_one_that_cuts_a_node_is_left_out():
    machine = with_level(small(), "cache/index3/shared_cpu_list", ["0-7"]).load()
    assert path_to(machine, "gpu:1")[:3] == ["package:0", "l3:0", "numa:1"]
    machine = with_level(small(), "cache/index3/shared_cpu_list", ["0-1", "2-5", "6-7"]).load()
    assert [name for name in machine.tree if name.startswith("l3")] == ["l3:0", "l3:2"]


def test_dies_and_clusters(cli, tmp_path):
    built = with_level(small(), "topology/die_cpus_list", ["0-3", "4-7"])
    built = with_level(built, "topology/cluster_cpus_list", ["0-3", "4-5", "6", "7"])
    topomap.record(recording := tmp_path / "r.tar.gz", built.load())
    (xml := tmp_path / "m.xml").write_text(hwloc_xml(built.load()))
    for machine in map(topomap.load, (built.write(tmp_path / "m"), recording, xml)):
        inner = ["l3:1", "cluster:0", "l2:5", "core:5"]
        assert path_to(machine, "core:5") == ["package:0", "die:1", "numa:1", *inner]
        assert str(machine.cpus_near("die:1.l2cache:odd", "~cluster:0")) == "7"
    assert re.search("die:1.*cluster:0.*l2:4-5", cli("show", "--all", "--from", xml).out, re.DOTALL)
    assert not re.search("die|cluster|l2", cli("show", "--from", xml).out)
    assert hwloc("hwloc-calc", "-i", xml, "die:1").stdout == "0x000000f0\n"


def test_a_die_that_is_its_package_is_none(refused, tmp_path):
    path = with_level(small(), "topology/die_cpus_list", ["0-7"]).write(tmp_path / "m")
    assert "none is known" in refused("cpus", "die:0", "--from", path)


def test_partitions_and_memory_without_cpus():
    machine = build(gpus=2, vendor="amd", partitions=2).load()
    assert path_to(machine, "opencl0d3")[-3:] == ["gpu:1", "gpu:1.1", "opencl0d3"]
    machine = load_once(public_file("sysfs/fakeheteromemtiers.tar.bz2"))
    bare = [node for node in machine.numa_nodes if not node.cpus]
    assert bare and all(
        machine.device(path_to(machine, f"numa:{node.id}")[-2]).cpus == machine.cpus_near(node)
        for node in bare
    )


@pytest.mark.parametrize(
    ("file", "name", "size"),
    [
        ("hwloc-xml/eas-tioga.xml", "gpu:0", 67092480 << 10),
        ("hwloc-xml/p5.48xl-topo.xml", "gpu:7", 83024896 << 10),
        ("hwloc-xml/coral-lassen.xml", "gpu:0", 16515072 << 10),
        ("nccl-dumps/rtx3090-pcie.xml", "gpu:0", None),
    ],
)
def test_gpu_memory_in_files(file, name, size):
    gpu = load_once(public_file(file)).device(name)
    assert pickle.loads(pickle.dumps(gpu)).memory_bytes == gpu.memory_bytes == size


def test_gpu_memory_from_amds_driver(cli, tmp_path):
    built = build(gpus=2, vendor="amd", partitions=2, opencl=False)
    nodes = "sys/class/kfd/kfd/topology/nodes"
    for node in range(1, 5):
        built = built.set(
            f"{nodes}/{node}/mem_banks/0/properties", f"heap_type 1\nsize_in_bytes {1 << 30}"
        )
        built = built.set(f"{nodes}/{node}/mem_banks/1/properties", "heap_type 4\nsize_in_bytes 99")
    built = built.set(f"{PCI}/{built.load().gpus[1].pci}/mem_info_vram_total", str(3 << 30))
    topomap.record(file := tmp_path / "r.tar.gz", built.load())
    assert [each.memory_bytes >> 30 for each in topomap.load(file).devices] == [2, 1, 1, 3, 1, 1]
    assert re.search(r"(?s)gpu:1 [^G]*3\W+GiB", cli("show", "--all", "--from", file).out)
