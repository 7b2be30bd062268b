"""`diff` and `doctor --expect`."""

import json
import os
import random
import shutil
import subprocess

import pytest

import topomap
from tests.health.fleet import (
    FAULTS,
    GPU,
    NIC,
    ROOT_PORT,
    SWITCH,
    off_the_bus,
    server,
    with_device,
    with_nvlinks,
    without,
)
from tests.helpers import (
    CPU,
    NODE,
    PCI,
    SERVER,
    TOPOMAP,
    hwloc_xml,
    load_once,
    public,
    sampled,
    shell,
)
from tests.network.servers import Server
from topomap.testing import build


def lines(good, other):
    groups = topomap.diff(good.load(), other.load()).groups
    return [d[:4] for group in groups for d in group.differences]


def twin(rng):
    """It differs only as healthy machines do."""
    built = server(withheld=rng.sample(range(4), rng.randint(0, 2)))
    built.set(
        f"{NODE}/node0/meminfo", f"Node 0 MemTotal: {(256 << 20) - rng.randrange(2 << 20)} kB"
    )
    built.set(f"{PCI}/{GPU}/current_link_speed", rng.choice(["2.5 GT/s PCIe", "32.0 GT/s PCIe"]))
    built.set(f"{PCI}/{NIC}/aer_dev_fatal", f"TOTAL_ERR_FATAL {rng.randrange(3)}")
    if rng.random() < 0.3:
        built.remove(f"{PCI}/{ROOT_PORT}/config").set(
            f"{PCI}/{GPU}/power/runtime_status", "suspended"
        )
    return built.load(allowed_cpus=rng.choice(["0-3", "0-15"]), env={"CUDA_VISIBLE_DEVICES": "1"})


def test_ten_odd_nodes_among_100(cli, tmp_path):
    rng = random.Random(0)
    odd = dict(zip(rng.sample(range(100), 10), FAULTS, strict=True))
    (fleet := tmp_path / "fleet").mkdir()
    for number in range(20):
        topomap.record(tmp_path / f"twin{number}", twin(rng))
    for number in range(100):
        if number in odd:
            topomap.record(fleet / f"n{number}", FAULTS[odd[number]]().load())
        else:
            shutil.copy(tmp_path / f"twin{number % 20}", fleet / f"n{number}")
    (fleet / "README.md").write_text("not a recording")
    norm, *others = cli("diff", fleet, "--json", status=1).json["groups"]
    assert (len(norm["machines"]), norm["differences"]) == (90, [])
    assert {
        tuple(g["machines"]): [tuple(d.values()) for d in g["differences"]] for g in others
    } == {(str(fleet / f"n{number}"),): [line] for number, line in odd.items()}


@pytest.mark.parametrize("line", FAULTS, ids=lambda line: line[0])
def test_expect(line, cli, tmp_path):
    topomap.record(good := tmp_path / "good", server().load())
    bad, is_fault = FAULTS[line]().write(tmp_path / "bad.tar.gz"), "ACS" not in line[0]
    found = cli("doctor", "--json", "--from", bad, "--expect", good, status=int(is_fault)).json
    (finding,) = (each for each in found["findings"] if each["code"] == "unexpected")
    assert finding["severity"] == ("error" if is_fault else "info")
    assert finding["evidence"].endswith(f": {line[2]}; expected {line[1]}")


def test_a_rolling_upgrade_drains_nothing():
    (line,) = lines(server(), server().set("sys/module/nvidia/version", "590.2"))
    assert line == (
        f"{GPU}, 0000:14:00.0, 0000:23:00.0 and 1 more driver version",
        "580.1",
        "590.2",
        False,
    )
    domain = f"{PCI}/{GPU}/iommu_group/type"
    assert not lines(server().set(domain, "DMA"), server().set(domain, "DMA-FQ"))
    plain, split = Server(1).add("pf"), Server(1).add("pf").add("vf", physical="pf")
    assert lines(plain.built, split.built) == [("0101:01:00.0 virtual functions", "0", "1", False)]
    up, down = (Server(1).rails().add("storage", up=state).built for state in (True, False))
    assert lines(up, down) == [("0102:01:00.0 port 1 state", "up", "down", False)]
    spare = Server(1).rails().add("storage").built.remove("sys/class/infiniband/storage")
    assert lines(up, spare) == [("0102:01:00.0 RDMA device", "present", "missing", False)]


def test_one_cause_is_one_line():
    below = [pci.address for pci in server().load().pci if pci.root == "pci0000:10"]
    gone = without(server(), *below[1:]).remove("sys/class/infiniband/mlx5_0")
    what = f"{SWITCH} PCI bridge, with GPU {GPU}, GPU 0000:14:00.0 and NIC {NIC}"
    assert lines(server(), gone) == [(what, "present", "missing", True)]
    assert lines(gone, server()) == [(what, "absent", "added", True)]
    ((what, *rest),) = lines(server(), server(hide_locality=True))
    assert what.endswith("more NUMA node") and rest == ["0 and 1", "unknown", True]
    one_cpu_less = server().set(f"{CPU}/online", "0-14")
    assert lines(server(), one_cpu_less) == [("online CPUs", "16", "15", True)]
    dimm = server().set(f"{NODE}/node1/meminfo", f"Node 1 MemTotal: {240 << 20} kB")
    assert lines(server(), dimm) == [("memory of NUMA node 1", "256 GiB", "240 GiB", True)]
    other_model = server().set(f"{PCI}/{GPU}/device", "0x20b5")
    assert lines(server(), other_model) == [(f"{GPU} GPU model", "10de:2330", "10de:20b5", True)]


def test_a_link_that_is_down_stands_for_all_behind_it():
    bad = with_nvlinks(off_the_bus(server(), SWITCH, GPU, NIC), {0: 0})
    assert lines(server(), bad) == [(f"{SWITCH} link", "up", "down", True)]
    bad = with_nvlinks(off_the_bus(server(), GPU), {0: 0}).remove(f"{PCI}/{GPU}/driver")
    assert lines(server(), bad) == [(f"{GPU} link", "up", "down", True)]


def test_an_adapter_that_is_on_the_bus_but_of_no_use():
    def nameless(*numbers):
        built = server()
        for n in numbers:
            built.remove(f"sys/class/infiniband/mlx5_{n}").remove(f"sys/class/net/ib{n}")
        return built

    assert lines(server(), nameless(0)) == [(f"{NIC} RDMA device", "present", "missing", True)]
    unbound = nameless(0).remove(f"{PCI}/{NIC}/driver")
    assert lines(server(), unbound) == [(f"{NIC} driver", "mlx5_core", "none", True)]
    assert not lines(server(), nameless(0, 1))  # as in a network namespace
    layer = "sys/class/infiniband/mlx5_0/ports/1/link_layer"
    assert lines(server().set(layer, "InfiniBand"), server().set(layer, "Ethernet")) == [
        (f"{NIC} port 1 type", "InfiniBand", "RoCE", True)
    ]
    swapped = FAULTS[f"{NIC} link width", "16", "4"]().set(f"{PCI}/{NIC}/device", "0x1017")
    assert [(line[0], line[3]) for line in lines(server(), swapped)] == [
        (f"{NIC} NIC model", False),
        (f"{NIC} link width", True),
    ]


def test_each_gpu_has_its_own_count_of_nvlinks():
    assert lines(server(), with_nvlinks(server(), {0: 17, 3: 2})) == [
        ("0000:24:00.0 NVLink links", "18", "2", True),
        (f"{GPU} NVLink links", "18", "17", True),
    ]
    everywhere = with_nvlinks(server(), dict.fromkeys(range(4), 14))
    assert lines(server(), everywhere) == [("all GPUs' NVLink links", "18", "14", True)]
    assert not lines(server(), with_nvlinks(server(partitions=2), {0: 0}))  # MIG


@pytest.mark.parametrize(
    ("code", "parent", "is_fault"),
    [
        (0x120000, None, True),
        (0x068000, None, True),
        (0x010700, "0000:80:01.0", True),
        (0x088000, None, False),
    ],
    ids=["accelerator", "NVSwitch", "card", "chipset"],
)
def test_other_lost_hardware(code, parent, is_fault):
    bad, good = (with_device(server(), "0000:80:01.0", 0x060400) for _ in range(2))
    ((_, *rest),) = lines(with_device(good, "0000:81:00.0", code, parent), bad)
    assert rest == ["present", "missing", is_fault]


def test_bus_numbers():
    def with_nics(*slots):
        built = server()
        for bus, slot in enumerate(slots, 0x81):
            with_device(built, port := f"0000:80:0{slot}.0", 0x060400)
            with_device(built, f"0000:{bus:x}:00.0", 0x020000, port)
        return built

    ((what, *_),) = lines(with_nics(1, 2, 3), with_nics(2, 3))
    assert what == "0000:80:01.0 PCI bridge, with NIC 0000:81:00.0"

    metal = [with_device(server(), f"{d}:00:02.0", 0x020000) for d in ("7870", "c4d1", "0a0a")]
    assert lines(*metal[:2])[0][0] == "address of NIC"
    vms = [built.set("proc/cpuinfo", "flags : hypervisor").load() for built in metal]
    assert len(topomap.diff(vms).groups) == 1


def test_a_small_share_of_a_large_node():
    sizes = (f"Node 0 MemTotal: {size << 20} kB" for size in (1536, 1533, 1504))
    full, alike, less = (server().set(f"{NODE}/node0/meminfo", size) for size in sizes)
    assert not lines(full, alike) and lines(full, less)[0][1:] == ("1536 GiB", "1504 GiB", True)


MEMORY_LOSSES = {  # a node's size in GiB, its loss in kB, and whether that is a difference
    "a small node may lose 128 MiB": (2, 128 << 10, False),
    "a small node may lose no more than 128 MiB": (2, (128 << 10) + 1, True),
    "a node may lose 2.5%": (40, 1 << 20, False),
    "a node may lose no more than 2.5%": (40, (1 << 20) + 1, True),
    "a large node may lose 12 GiB": (1024, 12 << 20, False),
    "a large node may lose no more than 12 GiB": (1024, (12 << 20) + 1, True),
}


@pytest.mark.parametrize(("size", "loss", "differs"), MEMORY_LOSSES.values(), ids=MEMORY_LOSSES)
def test_the_tolerance_for_memory(size, loss, differs):
    full, less = (
        server().set(f"{NODE}/node0/meminfo", f"Node 0 MemTotal: {total} kB")
        for total in (size << 20, (size << 20) - loss)
    )
    found = [(what, is_fault) for what, _, _, is_fault in lines(full, less)]
    assert found == ([("memory of NUMA node 0", True)] if differs else [])


def test_expect_says_what_it_could_not_compare(cli, tmp_path):
    def unchecked(built):
        bad = built.write(tmp_path / "bad.tar.gz")
        found = cli("doctor", "--json", "--from", bad, "--expect", good).json["unchecked"]
        return "".join(each["reason"] for each in found if each["code"] == "unexpected")

    good = server().write(tmp_path / "good.tar.gz")
    assert not unchecked(server())
    assert "direct links (gpu:0, gpu:1" in unchecked(with_nvlinks(server(), None))
    assert "access to the GPU (gpu:2)" in unchecked(server(withheld=[2]))
    assert "link width (gpu:0)" in unchecked(server().set(f"{PCI}/{GPU}/current_link_width", "0"))


def test_odd_folders(cli, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert "holds no recording" in cli("diff", tmp_path, status=2).err


def test_a_card_in_another_slot():
    one, other = Server(1).add("nic"), Server(1)
    other.count = 1
    assert lines(one.built, other.add("nic", node=1).built) == [
        ("address of NIC", "0101:01:00.0", "0102:01:00.0", True)
    ]


def test_one_that_recorded_less_joins_the_largest_and_hides_no_difference():
    narrow = FAULTS[f"{NIC} link width", "16", "4"]().load()
    less = server().remove(f"{PCI}/{NIC}/current_link_width").load()
    groups = topomap.diff([narrow, less, server().load(), server().load()]).groups
    assert [group.machines for group in groups] == [
        ("machine 1", "machine 2", "machine 3"),
        ("machine 0",),
    ]
    assert len(topomap.diff(less, less, narrow, server().load()).groups) == 2


@pytest.mark.parametrize(
    "path", sampled(public("sysfs/*", "hwloc-xml/*", "sites/*", "nccl-dumps/*"))
)
def test_a_machine_is_like_its_copies(path, tmp_path):
    machine = load_once(path)
    (tmp_path / "copy.xml").write_text(hwloc_xml(machine))
    if path.suffix != ".xml":
        topomap.record(tmp_path / "copy.tar.gz", machine)
    (group,), unreadable = topomap.diff(machine, tmp_path)
    assert len(group.machines) > 1 and not unreadable


def test_the_command(cli, tmp_path):
    (tmp_path / "empty").write_text("")
    result = cli("diff", SERVER, tmp_path / "empty", SERVER, tmp_path / "none", status=2)
    assert result.out == "All 2 machines are alike.\n" and result.err.count("\n") == 2
    with (tmp_path / "here").open("wb") as file:
        subprocess.run([TOPOMAP, "record", "-", "--no-opencl"], stdout=file, check=True)
    groups = json.loads(shell(TOPOMAP, "diff", tmp_path / "here", "--json").stdout)["groups"]
    assert groups == [{"machines": [str(tmp_path / "here"), "this machine"], "differences": []}]
    good, bad = (
        b.write(tmp_path / f"{n}.tar.gz") for n, b in enumerate((server(), without(server(), GPU)))
    )
    assert f"  {GPU} GPU (gpu:0): missing; expected present" in cli("diff", good, bad, status=1).out


def test_a_machine_that_recorded_no_pci_device_cannot_be_checked(cli, tmp_path):
    whole, blind = (build(cores_per_node=2, gpus=2, opencl=False) for _ in range(2))
    blind.remove("sys/bus/pci")
    whole, blind = whole.write(tmp_path / "whole"), blind.write(tmp_path / "blind")
    result = cli("diff", whole, blind, whole, status=2)
    assert f"{blind}: cannot check" in result.err and "All 2 machines are alike" in result.out
    assert "alike" in cli("diff", blind, blind).out
    for machine, good in ((whole, blind), (blind, whole)):
        assert "cannot check" in cli("doctor", "--from", machine, "--expect", good, status=2).err
