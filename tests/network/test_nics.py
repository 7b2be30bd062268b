"""Which NICs each worker gets, and what NCCL, UCX and libfabric are told."""

import random
from collections import Counter

import pytest

import topomap
from tests.deciding import decided
from tests.decision.jobs import RUN, Program
from tests.helpers import NODE, hwloc_xml, public_file, sampled, shell
from tests.network.servers import IDS, Server, b200, dgx_h100
from topomap.testing import build
from topomap.testing.processors import link

NCCL, UCX = "NCCL_IB_HCA", "UCX_NET_DEVICES"
RAILS = [f"rail{n}" for n in range(8)]


def chosen(machine, **options):
    return [",".join(worker.nics) for worker in topomap.plan(machine, nic=True, **options)]


def exported(machine, **request):
    """Each worker's variables, and the warnings' codes."""
    bindings, warnings, *_ = decided(machine, **{"nic": True, "role": "workers"} | request)
    prefixes = ("NCCL_", "UCX_", "FI_", "TOPOMAP_NIC")
    values = [{k: v for k, v in b.variables.items() if k.startswith(prefixes)} for b in bindings]
    return values, [warning.code for warning in warnings]


@pytest.mark.parametrize(
    ("name", "ports", "listed"),
    [
        pytest.param(
            "built/port-down.tar.gz",
            "mlx5_0:1 mlx5_0:1 mlx5_2:1 mlx5_3:1",
            "=mlx5_0,mlx5_2,mlx5_3",
            id="a port is down",
        ),
        pytest.param("built/second-port.tar.gz", "mlx5_0:2", "=mlx5_0:2", id="a second port"),
        pytest.param(
            "built/slow-side-network.tar.gz",
            "mlx5_0:1 mlx5_0:1",
            "=mlx5_0",
            id="a slow side network",
        ),
        pytest.param("built/bond.tar.gz", "bond0", None, id="a bond"),
        pytest.param("sites/ipa20.xml", "mlx5_0:1 " * 4, "=mlx5_0", id="one NIC for four GPUs"),
        pytest.param(
            "hwloc-xml/arm64-ulna-hwloc1.xml",
            "mlx5_0:1 mlx5_3:1",
            "=mlx5_0,mlx5_3",
            id="hwloc's format 1",
        ),
    ],
)
def test_public_machines_and_their_copies(name, ports, listed, tmp_path):
    machine, copy = topomap.load(public_file(name)), tmp_path / "copy"
    if name.endswith(".xml"):
        copy.write_text(hwloc_xml(machine))
    else:
        topomap.record(copy, machine)
    for each in (machine, topomap.load(copy)):
        workers, _ = exported(each)
        assert [(w[UCX], w.get(NCCL)) for w in workers] == [(p, listed) for p in ports.split()]
        assert not any("NCCL_SOCKET_IFNAME" in worker for worker in workers)


@pytest.mark.parametrize("server", [dgx_h100, b200])
def test_only_the_gpus_own_rails(server):
    workers, warnings = exported(server().load())
    listed = "=" + ",".join(RAILS)
    assert workers == [{"TOPOMAP_NIC": r, NCCL: listed, UCX: f"{r}:1"} for r in RAILS]
    assert not warnings
    (job,), _ = exported(server().load(), role="process")
    assert job["TOPOMAP_NIC"] == ",".join(RAILS)


def test_a_dead_rail_does_not_let_storage_in():
    plan = topomap.plan(dgx_h100(down=[3]).load(), nic=True)
    assert {worker.nics for worker in plan} == {(rail,) for rail in RAILS if rail != "rail3"}
    assert plan[3].nic in RAILS[:3] and plan[3].reason.endswith("rail3 is nearer, but down")


def test_efa_gives_each_gpu_four_and_the_node_one_list():
    workers, _ = exported(topomap.load(public_file("hwloc-xml/p5.48xl-topo.xml")))
    own = [worker.pop("TOPOMAP_NIC").split(",") for worker in workers]
    assert [len(names) for names in own] == [4] * 8
    assert workers == [{"FI_EFA_IFACE": ",".join(name for names in own for name in names)}] * 8


def test_slingshot_goes_by_its_cxi_names():
    server = Server(2).add("eth0", "Ethernet", gpu=0).add("hsn0", "Slingshot")
    server.add("hsn1", "Slingshot", node=1)
    expected = [{"TOPOMAP_NIC": f"hsn{n}", "FI_CXI_DEVICE_NAME": "cxi0,cxi1"} for n in (0, 1)]
    assert exported(server.load(NCCL_IB_HCA="mlx5"))[0] == expected
    assert chosen(server.load(FI_CXI_DEVICE_NAME="cxi1")) == ["hsn1"] * 2
    server.built.remove("dev/cxi0")
    assert exported(server.load()) == ([{"TOPOMAP_NIC": "hsn1"}] * 2, ["nic-variable-unset"])


@pytest.mark.parametrize(
    ("near", "far", "expected"),
    [
        pytest.param(
            {"kind": "Ethernet"},
            {"kind": "Omni-Path", "rate": 100},
            "far",
            id="Omni-Path over Ethernet",
        ),
        pytest.param(
            {"kind": "wireless"},
            {"kind": "Ethernet", "rate": 1},
            "far",
            id="Ethernet over wireless",
        ),
        pytest.param(
            {"kind": "RoCE"},
            {"kind": "InfiniBand", "rate": 200},
            "near",
            id="RoCE is as good as InfiniBand",
        ),
        pytest.param(
            {"kind": "RoCE", "node_type": "4: RNIC"},
            {"kind": "Ethernet"},
            "far",
            id="Ethernet over iWARP",
        ),
        pytest.param(
            {"kind": "Ethernet", "rate": 1, "model": 2},
            {"kind": "Ethernet", "rate": 100},
            "far",
            id="fast Ethernet over slow",
        ),
        pytest.param({"rate": 200, "model": 2}, {}, "near", id="a slower model"),
        pytest.param({"rate": 100}, {}, "near", id="a slower link"),
        pytest.param({"withheld": True}, {}, "far", id="the near one is withheld"),
        pytest.param(
            {"withheld": True, "interface": "ib0"},
            {"up": False},
            "ib0",
            id="only its interface is left",
        ),
        pytest.param({"up": False}, {"up": False}, "", id="both are down"),
    ],
)
def test_the_fabric_comes_before_distance(near, far, expected):
    assert chosen(Server(1).add("near", **near).add("far", node=1, **far).load()) == [expected]


def test_warnings():
    slow = Server(2).rails()
    slow.built.set("sys/class/infiniband/rail1/ports/1/rate", "100 Gb/sec (2X HDR)")
    assert (chosen(slow.load()), exported(slow.load())[1]) == (RAILS[:2], ["nic-slow"])
    dead = Server(2).rails(down=[0, 1])
    assert exported(dead.load()) == ([{}, {}], ["no-nic"])
    workers, warnings = exported(dead.add("eth0", "Ethernet").load())
    assert (workers[0][UCX], warnings) == ("eth0", ["nic-fallback"])
    dead.built.set("proc/net/route", "eth0 0000FEA9")
    assert exported(dead.load())[0][0] == {"TOPOMAP_NIC": "eth0"}
    many = Server(1)
    for number in range(70):
        many.add(f"nic{number}")
    (worker,), warnings = exported(many.load())
    assert (NCCL in worker, worker[UCX].count(":"), warnings) == (False, 64, ["nic-variable-unset"])


@pytest.mark.parametrize("distances", [True, False])
def test_the_same_socket_beats_the_other(distances):
    server = Server([3], nodes_per_package=2).add("other", node=0).add("same", node=2)
    for node in () if distances else range(4):
        server.built.remove(f"{NODE}/node{node}/distance")
    assert chosen(server.load()) == ["same"]


def test_balance_is_over_gpus_and_not_ranks():
    machine = build(gpus=4, gpus_per_switch=2, nics_per_switch=4).load()
    assert chosen(machine)[:2] == ["mlx5_0,mlx5_1", "mlx5_2,mlx5_3"]
    assert chosen(machine, workers=3, devices="gpu:1") == ["mlx5_2,mlx5_3"] * 3
    assert chosen(machine, devices="numa:1") == [",".join(f"mlx5_{n}" for n in range(4, 8))]


def test_virtual_functions_give_way_to_their_physical_one():
    server = Server(1).add("pf").add("vf", physical="pf")
    assert (chosen(server.load()), chosen(server.load(), nics="vf")) == (["pf"], ["vf"])


@pytest.mark.parametrize(
    ("name", "value", "left"),
    [
        pytest.param(NCCL, "^mlx5_0", "1 10", id="NCCL excludes"),
        pytest.param(NCCL, "mlx5_1", "1 10", id="NCCL by prefix"),
        pytest.param(NCCL, "=mlx5_1", "1", id="NCCL exactly"),
        pytest.param(NCCL, "^=mlx5_1", "0 10", id="NCCL excludes exactly"),
        pytest.param(NCCL, "mlx5_0:2,,mlx5_10:1:0", "10", id="NCCL with ports"),
        pytest.param(NCCL, "", "0 1 10", id="NCCL empty"),
        pytest.param(UCX, "mlx5_1:1", "1", id="UCX with a port"),
        pytest.param(UCX, "mlx5_1,mlx5_0:2", "1", id="UCX with a missing port"),
        pytest.param(UCX, "^mlx5_1:1", "0 10", id="UCX excludes"),
        pytest.param(UCX, "mlx5_[1-10]:1", "1 10", id="UCX with a range"),
        pytest.param(UCX, "all", "0 1 10", id="UCX all"),
    ],
)
def test_a_users_value_is_kept_and_obeyed(name, value, left):
    server = Server(1).add("mlx5_0").add("mlx5_1").add("mlx5_10")
    (worker,), _ = exported(server.load(**{name: value}))
    assert worker["TOPOMAP_NIC"].replace("mlx5_", "").split(",") == left.split()
    assert {NCCL, UCX} - set(worker) == {name}


def test_keeping_nccl_from_infiniband_does_not_keep_ucx_from_it():
    machine = Server(1).add("mlx5_0").add("eth0", "Ethernet").load(NCCL_IB_HCA="^mlx5")
    assert exported(machine) == ([{"TOPOMAP_NIC": "eth0"}], ["nic-fallback"])


def test_ranks_with_a_ucx_device_each_get_no_list():
    machine = dgx_h100().load(LOCAL_RANK="1", LOCAL_WORLD_SIZE="8", UCX_NET_DEVICES="rail1:1")
    workers, warnings = exported(machine, role="process")
    assert (workers, warnings) == ([{"TOPOMAP_NIC": "rail1"}], ["nic-variable-unset"])


@pytest.mark.parametrize(
    ("patterns", "left"),
    [
        pytest.param("mlx5_1", "mlx5_1", id="a name"),
        pytest.param(" MLX5_1* , ", "mlx5_1,mlx5_10", id="a wildcard, with spaces"),
        pytest.param(["ib0", "mlx5_10:1"], "mlx5_0,mlx5_10", id="an interface and a port"),
        pytest.param("^mlx5_0,mlx5_1", "mlx5_10", id="two excluded"),
        pytest.param("^mlx5", "eth0", id="a prefix excluded"),
        pytest.param("0104:01:00.0", "eth0", id="an address"),
    ],
)
def test_nics_patterns(patterns, left):
    server = Server(1).add("mlx5_0", interface="ib0").add("mlx5_1").add("mlx5_10")
    server.add("eth0", "Ethernet").built.set("proc/net/route", "Iface Destination\neth0 00000000")
    assert exported(server.load(), nic=False, nics=patterns)[0][0]["TOPOMAP_NIC"] == left


@pytest.mark.parametrize("patterns", ["", "^", "a,^b", "mlx5_9", "=rail"])
def test_bad_patterns(patterns):
    with pytest.raises(topomap.PlanError, match=r"not a list of NICs|this machine has rail0"):
        topomap.plan(Server(1).rails().load(), nics=patterns)


def test_configuration_files(tmp_path):
    server, home = Server(1).add("a").add("b").add("c"), {"HOME": str(tmp_path)}
    server.built.set("etc/nccl.conf", "#NCCL_IB_HCA=c\r\nNCCL_IB_HCA==a\r\nNCCL_IB_HCA==c\r")
    assert exported(server.load(**home))[0] == [{"TOPOMAP_NIC": "a", UCX: "a:1"}]
    (tmp_path / ".nccl.conf").write_text("\ufeffNCCL_IB_HCA=^a")
    assert chosen(server.load(**home)) == ["b,c"]
    assert chosen(server.load(**home, NCCL_CONF_FILE=str(tmp_path / "none"))) == ["a"]
    assert chosen(server.load(**home, NCCL_IB_HCA="c")) == ["c"]
    server.built.set("etc/ucx/ucx.conf", "UCX_NET_DEVICES=c:1")
    (tmp_path / "ucx.conf").write_text("UCX_NET_DEVICES=a:1\nUCX_NET_DEVICES = b:1 ; the last wins")
    topomap.record(tmp_path / "r.tar.gz", server.load(**home))
    for machine in (server.load(**home), topomap.load(tmp_path / "r.tar.gz")):
        assert exported(machine)[0] == [{"TOPOMAP_NIC": "b"}]


def test_our_own_exports_are_replaced():
    job = Program(dgx_h100().load()).bind(nic=True, **RUN)
    assert job.rank(2, 8).bind().env[UCX] == job.env[UCX]
    rank = job.rank(2, 8).bind().bind(nic=True, near="gpu:5")
    assert (rank.env[UCX], rank.env[NCCL]) == ("rail5:1", job.env[NCCL])
    assert NCCL not in job.child().bind(nics="eno3").env


def test_every_view_shows_the_same_choice(cli, tmp_path):
    file = dgx_h100(down=[3]).built.write(tmp_path / "m.tar.gz")
    devices = cli("devices", "--json", "--from", file).json["devices"]
    workers = cli("plan", "--json", "--from", file).json["workers"]
    assert [(d["nic"], d["nics"]) for d in devices] == [(w["nic"], w["nics"]) for w in workers]
    bond = topomap.load(public_file("built/bond.tar.gz"))
    marks = [topomap.svg(topomap.plan(bond, nic=nic)).count(">rank 0") for nic in (False, True)]
    assert marks[1] == marks[0] + 1


def generate(rng):
    shape = {"gpus_per_switch": rng.choice([1, 2]), "nodes_per_package": 2, "cores_per_node": 4}
    server = Server(rng.choice([1, 2, 4, 6]), **shape)
    facts, kinds = {}, rng.sample(list(IDS), rng.randint(1, 3))
    for number in range(rng.randint(1, 10)):
        kind, up, withheld = rng.choice(kinds), rng.random() > 0.2, rng.random() < 0.05
        gpu = rng.choice([None, rng.randrange(len(server.bare.gpus))])
        name, rate = f"nic{number}", rng.choice([25, 200, 400])
        server.add(name, kind, gpu=gpu, node=rng.randrange(4), rate=rate, up=up, withheld=withheld)
        withheld &= kind not in ("Ethernet", "wireless", "Slingshot")
        facts[name] = kind, up and not withheld, withheld
    return server, facts


@pytest.mark.parametrize("seed", sampled(range(100)))
def test_guarantees(seed, tmp_path):
    server, facts = generate(rng := random.Random(seed))
    gpus = len(server.bare.gpus)
    size = gpus * rng.choice([1, 2])
    workers, _ = exported(server.load(), size=size)
    own = [worker["TOPOMAP_NIC"].split(",") if worker else [] for worker in workers]
    used = {name for names in own for name in names}
    assert all(facts[name][1] for name in used)
    assert all(own) == any(usable for _, usable, _ in facts.values())
    kinds = {facts[name][0] for name in used}
    assert len(kinds) <= 1
    if kinds & {"Ethernet", "wireless"}:
        assert {kind for kind, usable, _ in facts.values() if usable} <= {"Ethernet", "wireless"}
    holders = Counter(name for names in own[:gpus] for name in names)
    assert all(len(names) == 1 or min(holders[n] for n in names) == 1 for names in own if names)
    (listed,) = {worker.get(NCCL) for worker in workers}
    verbs = {"InfiniBand", "RoCE", "Omni-Path"}
    if kinds & verbs and not any(lost and kind in verbs for kind, _, lost in facts.values()):
        assert listed[0] == "=" and set(listed[1:].split(",")) == used
    else:
        assert listed is None
    for rank, expected in enumerate(workers):
        env = {"LOCAL_RANK": str(rank), "LOCAL_WORLD_SIZE": str(size)}
        for visible in ({}, {"CUDA_VISIBLE_DEVICES": str(rank % gpus)}):
            assert exported(server.load(**env, **visible), role="process")[0] == [expected]
    if seed < 15:
        topomap.record(tmp_path / "r.tar.gz", server.load())
        assert exported(topomap.load(tmp_path / "r.tar.gz"), size=size)[0] == workers


def test_real_ucx_takes_what_is_exported():
    if shell("unshare", "-rn", "true", check=False).returncode:
        pytest.skip("needs a network namespace")
    server = Server(2).add("near0", "Ethernet").add("near1", "Ethernet", node=1)
    script = """set -e; mount -t sysfs none /sys; ip link add near0 type veth peer name near1
        for n in 0 1; do ip address add 192.0.2.1$n/28 dev near$n; ip link set near$n up; done
        timeout 20 sh -c 'while grep -qv up /sys/class/net/near?/operstate; do sleep 0.1; done'
        ucx_info -p -u t"""
    workers = exported(server.load())[0] + exported(server.load(), role="process")[0]
    for env, expected in zip(workers, (["near0"], ["near1"], ["near0", "near1"]), strict=True):
        result = shell("unshare", "-rnm", "sh", "-c", script, env=env)
        assert sorted(word[4:] for word in result.stdout.split() if word[:4] == "tcp/") == expected
        assert "WARN" not in result.stdout + result.stderr


@pytest.mark.parametrize(
    ("kind", "tls", "is_set"),
    [
        ("RoCE", "tcp,self,sm", False),
        ("RoCE", "RC,cuda", True),
        ("RoCE", "^rc,ud", False),
        ("Ethernet", "rc,sm", False),
        ("Ethernet", "^tcp", False),
        ("Ethernet", "^ib", True),
    ],
)
def test_ucx_is_never_left_without_a_transport(kind, tls, is_set):
    server = Server(1).add("a", kind)
    by_variable = exported(server.load(UCX_TLS=tls))
    server.built.set("etc/ucx/ucx.conf", f"UCX_TLS={tls}")
    for (worker,), warnings in (by_variable, exported(server.load())):
        assert (UCX in worker, warnings) == (is_set, [] if is_set else ["nic-variable-unset"])


def test_a_value_meant_for_ucx_never_narrows_nccl_unnoticed():
    machine = dgx_h100().load(UCX_NET_DEVICES="rail1:1")
    workers, warnings = exported(machine)
    assert (workers[0][NCCL], warnings) == ("=rail1", ["nic-slow"])
    # A shell loop may give each GPU's process a value of its own.
    alone = exported(machine, role="process", near="gpu:1")
    assert alone == ([{"TOPOMAP_NIC": "rail1"}], ["nic-variable-unset"])


def test_adapters_that_stand_in_for_rails_get_a_warning():
    short = Server(4).add("storage", node=1)
    for gpu in range(3):
        short.add(f"rail{gpu}", gpu=gpu)
    dead = Server(2).rails("RoCE", down=[0, 1]).add("nvswitch", rate=100)
    assert exported(short.load())[1] == exported(dead.load())[1] == ["nic-fallback"]
    assert not exported(short.load(), nics="rail,storage")[1]


def test_a_lesser_port_on_a_gpus_switch():
    server = Server(2).rails().add("management", gpu=0, rate=25, model=2)
    assert chosen(server.load()) == RAILS[:2]
    only = Server(2).add("rail0", gpu=0).add("rail1", gpu=1, rate=100, model=2)
    assert chosen(only.load()) == RAILS[:2]
    slow = Server(1).add("onboard", "RoCE", rate=1).add("fast", "Ethernet", rate=100)
    assert exported(slow.load())[1] == ["nic-slow"]


def test_what_is_not_obeyed_gets_a_warning():
    server = Server(1).add("a").add("b").add("eth0", "Ethernet")
    assert exported(server.load(), nics="eth0")[1] == ["nic-variable-unset"]
    assert exported(server.load(), nics="a,z")[1] == ["entry-skipped"]
    for line, warnings in (("NCCL_IB_HCA=a:01 # why", []), ("NCCL_IB_HCA = a", ["entry-skipped"])):
        server.built.set("etc/nccl.conf", line)
        assert exported(server.load()) == ([{"TOPOMAP_NIC": "a", UCX: "a:1"}], warnings)


def test_another_gpus_nic_is_not_kept():
    moved = Program(dgx_h100().load()).bind(nic=True, near="gpu:0").bind(near="gpu:5")
    assert {"TOPOMAP_NIC", UCX, NCCL} & set(moved.env) == {NCCL}


def test_usnic_is_plain_ethernet():
    machine = topomap.load(public_file("hwloc-xml/16intel64-manyVFs.xml"))
    assert "usnic" not in str(exported(machine)[0])


def test_firmwares_distances_come_before_packages():
    server = Server([0], packages=1, nodes_per_package=3).add("far", node=1).add("near", node=2)
    server.built.set(f"{NODE}/node0/distance", "10 16 11")
    assert chosen(server.load()) == ["near"]


def test_a_vlan_stands_for_its_interface():
    server = Server(1).add("eth0", "Ethernet")
    link(server.tree, "sys/class/net/eth0.7", "sys/devices/virtual/net/eth0.7")
    link(server.tree, "sys/devices/virtual/net/eth0.7/lower_eth0", "sys/class/net/eth0")
    assert chosen(server.load()) == ["eth0.7"]


def grace(down=()):
    server = Server(4)
    for node in (0, 1):
        for name in (f"fast{node}a", f"fast{node}b"):
            server.add(name, "RoCE", node=node, up=name not in down)
        server.add(f"front{node}", "RoCE", node=node, rate=200, model=2)
    return server


def test_another_model_at_half_the_rate():
    assert chosen(grace().load()) == ["fast0a", "fast0b", "fast1a", "fast1b"]
    assert chosen(grace(down=("fast0a", "fast0b")).load())[:2] == ["front0", "front0"]
    rail = grace().add("rail", "RoCE", gpu=0, rate=200, model=2)
    assert chosen(rail.load())[0] == "rail"


BUILT = {
    "grace-front-end": ["mlx5_0", "mlx5_1", "mlx5_3", "mlx5_4"],
    "domain-for-each-gpu": [f"ionic_{n},ionic_{n + 1}" for n in (1, 3, 5, 7)],
}


@pytest.mark.parametrize("name", BUILT)
def test_built_machines(name):
    assert chosen(topomap.load(public_file(f"built/{name}.tar.gz"))) == BUILT[name]


def test_slingshot_is_known_by_its_cxi_entry():
    server = Server(1).add("hsn0", "Slingshot")
    server.built.set(f"sys/bus/pci/devices/{server.addresses['hsn0']}/vendor", "0x1590")
    assert exported(server.load())[0] == [{"TOPOMAP_NIC": "hsn0", "FI_CXI_DEVICE_NAME": "cxi0"}]


def test_the_rank_whose_rail_is_down_is_told():
    def warnings(rank, **env):
        process = Program(dgx_h100(down=[2]).load(**env)).rank(rank, 8).bind(nic=True)
        return [each.message for each in process.warnings if each.code == "nic-fallback"]

    assert [len(warnings(rank)) for rank in range(4)] == [0, 0, 1, 0]
    assert "rail2 is down" in warnings(2)[0]
    assert not warnings(5, NCCL_IB_HCA="^rail5")
    pairs = Server(4, gpus_per_switch=2).rails(down=[2]).load()
    assert exported(pairs)[1] == exported(pairs, nics="rail*")[1] == ["nic-fallback"] * 2


def test_one_domain_for_all_gpus_leaves_no_nic_idle():
    server = Server(4, packages=1)
    server.count = -0x101  # The first NIC is in the GPUs' domain.
    for name in "abcd":
        server.add(name)
    assert server.addresses["a"].domain == 0 and chosen(server.load()) == list("abcd")


@pytest.mark.parametrize(
    ("value", "is_lost"),
    [
        pytest.param("a,b\r", True, id="a carriage return"),
        pytest.param(" a", True, id="a space before"),
        pytest.param("a ", True, id="a space after"),
        pytest.param("a, b", True, id="a space after the comma"),
        pytest.param("a,b:1\r", False, id="a carriage return after a port"),
        pytest.param("a", False, id="plain"),
    ],
)
def test_nccl_does_not_trim_its_file(value, is_lost, tmp_path):
    server = Server(1).add("a").add("b")
    server.built._tree.add_file("etc/nccl.conf", f"NCCL_IB_HCA={value}\n".encode())
    topomap.record(tmp_path / "r", server.load())
    for machine in (server.load(), topomap.load(tmp_path / "r")):
        assert exported(machine)[1] == ["entry-skipped"] * is_lost
    assert exported(server.load(NCCL_IB_HCA="a"))[1] == []


def dump(tmp_path, *names, ranks=(0, 1)):
    gpus = (f'<gpu dev="{dev}" gcn="942" rank="{rank}"/>' for dev, rank in enumerate(ranks))
    nics = (f'<nic><net name="{name}" port="1" speed="200000"/></nic>' for name in names)
    devices = "".join(
        f'<pci busid="0000:{bus:02x}:00.0" class="0x0{3 if "gpu" in each else 2}0000">{each}</pci>'
        for bus, each in enumerate((*gpus, *nics), 1)
    )
    (tmp_path / "d.xml").write_text(
        f'<system><cpu numaid="0" affinity="f">{devices}</cpu></system>'
    )
    return topomap.load(tmp_path / "d.xml")


def test_the_names_in_dumps(tmp_path):
    first = exported(dump(tmp_path, "cxi0", "cxi1"))[0][0]
    assert first == {"TOPOMAP_NIC": "cxi0", "FI_CXI_DEVICE_NAME": "cxi0,cxi1"}
    assert (
        exported(dump(tmp_path, "mlx5_0", "mlx5_0_dma", "mlx5_1_dma"))[0][0][NCCL]
        == "=mlx5_0,mlx5_1"
    )


@pytest.mark.parametrize(("ranks", "is_uncertain"), [((8, 9), False), ((1, 0), True)])
def test_a_dump_whose_ranks_have_another_order(ranks, is_uncertain, tmp_path):
    codes = [each.code for each in topomap.plan(dump(tmp_path, ranks=ranks)).warnings]
    assert ("numbering-uncertain" in codes) == is_uncertain
