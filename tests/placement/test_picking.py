"""The interconnect, NCCL's dumps, and which GPUs `--pick` chooses."""

import itertools
import random

import pytest

import topomap
from tests.helpers import PCI, SERVER, assert_disjoint, codes, load_once, public, public_file
from topomap.discovery.holders import GpuHolder
from topomap.placement.options import DEFAULTS
from topomap.placement.picking import pick
from topomap.placement.subsets import Subsets
from topomap.testing import build, stand_in

KINDS = ["SYS", "?", "NODE", "PHB", "PXB", "PIX"]


def picked(machine, count, **options):
    names = (w.devices[0].partition(".")[0] for w in topomap.plan(machine, pick=count, **options))
    return sorted({int(name[4:]) for name in names})


def by_brute_force(free, count, weight, nodes):
    def total(gpus):
        weights = [weight(*pair) for pair in itertools.combinations(gpus, 2)]
        return tuple(map(sum, zip(*weights, strict=True)))

    def score(gpus):
        weakest = min((weight(*pair) for pair in itertools.combinations(gpus, 2)), default=0)
        left = [gpu for gpu in free if gpu not in gpus]
        return weakest, total(gpus), -len(set().union(*map(nodes, gpus))), total(left)

    return list(max(itertools.combinations(free, count), key=score))  # the first of equals


@pytest.mark.parametrize("path", public("nccl-dumps/*", "hwloc-xml/*", "sites/*", "nccl-xml/H100*"))
def test_the_choice_is_the_best_on_public_machines(path):
    machine, rng = load_once(path), random.Random(path.name)
    offered = {device.pci for device in machine.catalog.visible}
    gpus = [n for n, gpu in enumerate(machine.gpus) if gpu.pci in offered]
    weights = {
        (int(a[4:]), int(b[4:])): (
            edge["kind"] not in KINDS,  # a direct link
            round(10 * (edge["bandwidth"] or 0)),
            KINDS.index(edge["kind"]) if edge["kind"] in KINDS else len(KINDS),
        )
        for a, b, edge in machine.interconnect.edges(data=True)
        if b.startswith("gpu:")
    }
    assert len(weights) == len(machine.gpus) * (len(machine.gpus) - 1) // 2
    for free in (gpus, sorted(rng.sample(gpus, len(gpus) * 2 // 3))):
        held = {machine.gpus[n].pci: GpuHolder("used") for n in gpus if n not in free}
        for count in (n for n in (1, 2, 3, 4, 14) if n <= len(free)):
            ours = pick(machine, DEFAULTS | {"pick": count}, held).addresses
            best = by_brute_force(
                free, count, lambda *pair: weights[pair], lambda n: machine.gpus[n].numa_nodes
            )
            assert sorted(ours) == [machine.gpus[n].pci for n in best]


@pytest.mark.parametrize("seed", range(100))
def test_the_choice_is_the_best_on_seeded_links(seed):
    rng = random.Random(seed)
    size, levels = rng.randint(1, 10), rng.choice([1, 2, 9])
    kinds = [rng.randrange(rng.choice([3, 99])) for _ in range(size)]  # of one kind, they are twins
    table = {pair: rng.randint(1, levels) for pair in itertools.product(kinds, repeat=2)}
    weights = [
        [0 if a == b else table[min(x, y), max(x, y)] for b, y in enumerate(kinds)]
        for a, x in enumerate(kinds)
    ]
    nodes, count = [rng.randrange(3) for _ in kinds], rng.randint(1, size)
    ours = Subsets(weights, [1 << node for node in nodes]).best(range(size), count)
    best = by_brute_force(range(size), count, lambda a, b: (weights[a][b], 0), lambda n: [nodes[n]])
    assert list(ours) == best


def test_many_gpus():
    machine = build(gpus=64, packages=4, gpus_per_switch=8).remove("topomap.json").load()
    assert picked(machine, 8, devices="gpu:3-") == list(range(8, 16))


@pytest.mark.parametrize(
    ("visible", "count", "expected"), [("3,4,6", 2, [4, 6]), ("0,1,2,3,5", 1, [5])]
)
def test_a_pcie_server(visible, count, expected):
    path = public_file("nccl-dumps/rtx3090-pcie.xml")
    assert picked(topomap.load(path, env={"CUDA_VISIBLE_DEVICES": visible}), count) == expected


def test_the_halves_of_a_card_come_first():
    machine = load_once(public_file("hwloc-xml/eas-tioga.xml"))
    edges = machine.interconnect["gpu:2"]
    assert (
        edges["gpu:3"]["bandwidth"] > edges["gpu:1"]["bandwidth"] and edges["gpu:3"]["links"] == 4
    )
    assert picked(machine, 2, devices="gpu:1-4") == [2, 3]


def test_one_model_if_possible_and_no_narrow_link():
    built = build(gpus=4, opencl=False)
    env, gpus = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, built.load().gpus
    mixed = built.set(f"{PCI}/{gpus[0].pci}/device", "0x20b5").load(env=env)
    assert picked(mixed, 3) == [1, 2, 3]
    assert "models differ" in topomap.plan(mixed, pick=4)[0].reason
    narrow = (
        build(gpus=4)
        .remove("topomap.json")
        .set(f"{PCI}/{gpus[1].pci}/current_link_width", "4")
        .load()
    )
    assert picked(narrow, 2) == [2, 3]


def test_picked_jobs_never_share_a_core():
    machine, jobs = build(gpus=8).load(), []
    for devices, options in (
        ("gpu:0-1", {"reserve": "0-2"}),
        ("gpu:2", {}),
        ("gpu:3-4", {"smt": False}),
    ):
        jobs += topomap.plan(machine, pick=len(machine.select(devices)), devices=devices, **options)
    assert_disjoint([job.cpus for job in jobs], 5)
    assert str(jobs[2].cpus) == "8-11,40-43"


def test_run_shows_only_the_picked_gpus(cli, refused):
    run = ("run", "--dry-run", "--from", SERVER, "--env", "CUDA_VISIBLE_DEVICES=1,4,5", "--pick")
    (job,) = cli(*run, 2, "--json").json["workers"]
    assert (job["cpus"], job["device_indices"]) == ("64-95,192-223", [0, 1])
    assert job["env"]["CUDA_VISIBLE_DEVICES"] == "4,5" and "weakest link" in job["reason"]
    workers = cli(*run, 2, "--json", "--per-gpu", "--isolate", "--nic").json["workers"]
    assert [(w["cpus"], w["env"]["CUDA_VISIBLE_DEVICES"], w["nic"]) for w in workers] == [
        ("64-79,192-207", "4", "mlx5_4"),
        ("80-95,208-223", "5", "mlx5_5"),
    ]
    shares = cli(*run, 2, "--json", "--follow", "--slice").json["shares"]
    assert [share["cpus"] for share in shares] == [worker["cpus"] for worker in workers]
    assert "3 may be used" in refused(*run, 4, status=125)
    rank = ("--env", "LOCAL_RANK=0", "--env", "LOCAL_WORLD_SIZE=2")
    assert "outside a launcher" in refused(*run, 1, *rank, status=125)
    assert "--near" in refused(*run, 1, "--near", "gpu:1", status=125)


def test_claim_under_a_stand_in():
    with stand_in(build(gpus=4, vendor="intel", partitions=2)):
        with topomap.claim(1, devices="gpu:1-3.all") as placement:
            assert placement.devices == ("gpu:1.0", "gpu:1.1")
            assert topomap.pin(rank=1, size=2).cpus < placement.cpus
        with pytest.raises(topomap.PlanError, match="claim"):
            topomap.pin(pick=1)


@pytest.mark.parametrize(
    ("name", "other", "kind", "links", "bandwidth"),
    [
        ("modal-b200-vm", "gpu:7", "NVLink", 18, 900),
        ("azure-ncv4", "gpu:1", "SYS", 1, None),  # each GPU's links lead to itself
        ("rccl-16p1h", "gpu:1", "xGMI", 4, 200),
        ("rccl-8p_940", "gpu:5", "xGMI", 1, 64),
        ("rccl-8p_pcie_2nic", "gpu:1", "PXB", 1, pytest.approx(15.75, 0.01)),
        ("rtx3090-pcie", "gpu:3", "PIX", 1, pytest.approx(31.5, 0.01)),
    ],
)
def test_dumps(name, other, kind, links, bandwidth, cli):
    machine = topomap.load(path := public_file(f"nccl-dumps/{name}.xml"))
    edge = machine.interconnect["gpu:0"][other]
    assert (edge["kind"], edge["links"], edge["bandwidth"]) == (kind, links, bandwidth)
    assert len(machine.catalog.visible) == path.read_text().count("<gpu ")
    assert codes(machine) == ["partial-dump"]
    forms = ("tree --all", "svg", "json", "graphml", "hwloc-xml", "nccl-xml", "gres")
    for command in ("devices", "plan", "matrix", *(f"show --format {form}" for form in forms)):
        assert cli(*command.split(), "--from", path).err.count("no cores or caches") == 1, command


def test_damaged_dumps(refused, tmp_path):
    good = """<system><cpu numaid="0" affinity="f"><pci busid="0000:01:00.0" class="0x030200">
        <gpu dev="0" sm="90"/></pci></cpu></system>"""
    for old, new, message in (
        ('affinity="f"', 'affinity="1' + ",0" * 512 + '"', "past the limit"),
        ("0000:01:00.0", "here", "bad value"),
        ('dev="0"', 'dev="x"', "bad value"),
        ('<gpu dev="0" sm="90"/>', "", "--locality"),
    ):
        (tmp_path / "d.xml").write_text(good.replace(old, new))
        assert message in refused("devices", "--from", tmp_path / "d.xml")


@pytest.mark.parametrize(
    ("name", "says"),
    [
        ("hwloc-xml/p4d.24xl-topo.xml", True),
        ("nccl-dumps/azure-ncv4.xml", True),
        ("hwloc-xml/g4dnmetal.xml", False),  # T4s
        ("hwloc-xml/nvidiaDGX2.xml", False),
        ("nccl-dumps/rtx3090-pcie.xml", False),
    ],
)
def test_matrix_says_when_nvlinks_are_not_known(name, says, cli):
    assert ("NVLinks" in cli("matrix", "--from", public_file(name)).err) == says


def test_among_equals_those_with_allowed_cpus_come_first():
    assert picked(build(gpus=8).load(allowed_cpus="numa:1"), 2) == [4, 5]


def test_whole_gpus_come_before_split_ones():
    built = build(gpus=3, vendor="amd", partitions=2, opencl=False)
    for node in (4, 6):  # the second partitions of gpu:1 and gpu:2
        built.remove(f"sys/class/kfd/kfd/topology/nodes/{node}")
    assert picked(built.load(), 2) == [1, 2]
    assert len(topomap.plan(built.load(), pick=1, devices="gpu:0")) == 2


def test_a_dump_of_several_hosts_with_fused_nics(tmp_path):
    host = """<cpu host_hash="{0}" numaid="0" affinity="f">
        <pci busid="0000:0{0}:00.0" class="0x030200"><gpu dev="0" sm="100"/></pci>
        <pci busid="0000:1{0}:00.0" class="0x020700">
        <nic><net name="mlx5_0+mlx5_1" port="1" speed="400000"/></nic></pci></cpu>"""
    (tmp_path / "d.xml").write_text(f"<system>{host.format(1)}{host.format(2)}</system>")
    (worker,) = topomap.plan(machine := topomap.load(tmp_path / "d.xml"), nic=True)
    assert worker.nics == ("mlx5_0", "mlx5_1") and "2 hosts" in str(machine.warnings)


def test_a_dump_from_a_vm_that_hides_locality(cli, tmp_path):
    """As NCCL wrote it on a real H200, less some attributes."""
    (dump := tmp_path / "dump.xml").write_text("""<system version="1"><cpu numaid="-1">
<pci busid="0000:00:06.0" class="0x030200" vendor="0x10de" device="0x2335" link_width="0">
<gpu dev="0" sm="90" rank="0" gdr="1"/></pci><nic><net name="eth0" port="0"/></nic>
</cpu></system>""")
    result = cli("plan", "--pick", 1, "--json", "--from", dump)
    assert result.json["workers"][0]["fit"] == "unknown" and "names no CPU" in result.err


def test_a_pick_leaves_no_doubt_about_the_numbers(cli, tmp_path):
    mixed = build(gpus=4).set("sys/bus/pci/devices/0000:13:00.0/device", "0x1eb8")
    run = ("run", "--dry-run", "--json", "--from", mixed.write(tmp_path / "m.tar.gz"))
    assert [warning["code"] for warning in cli(*run).json["warnings"]] == ["numbering-uncertain"]
    (job,) = cli(*run, "--strict", "--pick", 2).json["workers"]
    assert job["device_indices"] == [0, 1] and job["env"]["CUDA_VISIBLE_DEVICES"].count("GPU-") == 2


@pytest.mark.parametrize("indirect", [False, True])
def test_a_direct_link_comes_before_faster_pcie(indirect):
    built, kfd = build(gpus=4, vendor="amd", opencl=False), "sys/class/kfd/kfd/topology/nodes"
    for node in range(1, 5):
        for link in range(0 if indirect else 3):
            built.set(f"{kfd}/{node}/io_links/{link}/properties", "type 2")
    direct = "type 11\nnode_to 4\nmin_bandwidth 25000\nmax_bandwidth 25000"
    machine = built.set(f"{kfd}/1/io_links/2/properties", direct).load()
    assert [p.devices for p in topomap.plan(machine, pick=2)] == [("gpu:0",), ("gpu:3",)]
