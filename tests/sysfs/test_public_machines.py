"""The public recordings, against what hwloc says of them."""

import json
from pathlib import Path

import pytest

import topomap
from tests.helpers import codes, load_once, public, public_file
from tests.placement.guarantees import check_guarantees


@pytest.mark.parametrize("path", public("sysfs/*", "hwloc-xml/*"))
def test_agrees_with_hwloc(path, cli):
    expected = json.loads(Path(f"{path}.expected.json").read_text())
    shown = cli("show", "--json", "--from", path).json
    cpus = {device["address"]: device["cpus"] for device in shown["pci"]}
    vendors = {device["address"]: device["vendor"] for device in shown["pci"]}
    gpus = [str(gpu.pci) for gpu in load_once(path).gpus]
    found = {
        "cpus": shown["cpus"],
        "numa_node_ids": [node["id"] for node in shown["numa_nodes"]],
        "packages": [package["cpus"] for package in shown["packages"]],
        "cores": [core["cpus"] for core in shown["cores"]],
        "l3": [cache["cpus"] for cache in shown["caches"] if cache["level"] == 3],
        "pci_cpus": {address: cpus.get(address) for address in expected.get("pci_cpus", ())},
        "nvidia_amd_gpus": [gpu for gpu in gpus if vendors[gpu] in ("10de", "1002")],
    }
    assert {key: found[key] for key in expected} == expected


@pytest.mark.parametrize("path", public("sysfs*/*", "hwloc-xml/*"))
def test_gets_plans_that_keep_the_guarantees(path):
    for workers in (None, 3, 40):
        check_guarantees(topomap.plan(load_once(path), workers))


@pytest.mark.parametrize("path", public("sysfs-broken-firmware/*"))
def test_broken_firmware_loads_with_a_warning(path):
    assert "firmware-conflict" in codes(load_once(path))


@pytest.mark.parametrize(
    ("name", "cpus", "nodes"),
    [
        ("16amd64-8n2c-cpusets", "0-3,5-6,12-15", (1, 2, 3, 4)),
        ("16amd64-4n4c-cgroup-distance-merge", "0-3", (2, 3)),
        ("32amd64-4s2n4c-cgroup2", "0-5", (0, 1, 2, 3, 4, 5)),
    ],
)
def test_cgroups(name, cpus, nodes):
    machine = load_once(public_file(f"sysfs/{name}.tar.bz2"))
    assert (str(machine.allowed_cpus), machine.allowed_nodes) == (cpus, nodes)


@pytest.mark.parametrize(
    ("name", "cpus"),
    [("20em64t-hybrid-1p6c2t+2ca4co1t", "12-19"), ("nvidia-dgx-gb10", "0-4,10-14")],
)
def test_e_cores(name, cpus):
    assert str(load_once(public_file(f"sysfs/{name}.tar.bz2")).efficiency_cpus) == cpus


def test_gpu_memory_and_sparse_distances():
    machine = load_once(public_file("sysfs/nvidiagpunumanodes.tar.bz2"))
    assert [node.id for node in machine.numa_nodes if node.memory_kind == "gpu"] == [
        *range(250, 256)
    ]
    assert machine.numa_nodes[0].distances[8] == 40
    assert len(machine.gpus) == 6
