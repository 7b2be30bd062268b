"""Where does the worker go? Cases from the field, and the planner's options."""

import gc
import pickle
import shutil

import pytest

import topomap
from tests.helpers import CPU, NODE, PCI, SERVER, assert_disjoint, codes, load_once, public_file
from topomap import CpuSet
from topomap.placement.cores import Preference, divide
from topomap.placement.planner import Planner
from topomap.testing import build


def cpus(plan):
    return [str(worker.cpus) for worker in plan]


def test_turin():
    plan = topomap.plan(load_once(public_file("hwloc-xml/turin-4gpu-nvml.xml")), nic=True)
    assert cpus(plan) == ["16-31,144-159", "32-47,160-175", "96-111,224-239", "112-127,240-255"]
    assert [worker.nic for worker in plan] == ["mlx5_4", "mlx5_5"] * 2  # the other two are down


def test_tioga():
    plan = topomap.plan(load_once(public_file("hwloc-xml/eas-tioga.xml")), nic=True)
    assert [worker.cpus.first for worker in plan] == [48, 56, 16, 24, 0, 8, 32, 40]
    assert all(worker.nic.startswith("hsi") for worker in plan)


def test_partitions_get_a_worker_each():
    plan = topomap.plan(load_once(public_file("hwloc-xml/tuo.CPX.xml")))
    assert (len(plan), len({worker.pci for worker in plan})) == (24, 4)
    assert {(worker.threads, worker.fit) for worker in plan} == {(4, "local")}


@pytest.mark.parametrize(("name", "path"), [("p5.48xl", "PIX"), ("p4d.24xl", "PHB")])
def test_each_gpu_gets_its_own_rdma_nic(name, path, cli):
    source = ("--json", "--from", public_file(f"hwloc-xml/{name}-topo.xml"))
    paths = cli("matrix", *source).json["paths"]
    for worker in cli("plan", *source).json["workers"]:
        assert worker["nic"].startswith("rdmap")
        assert paths[worker["devices"][0]][worker["nic"]] == path


def test_nics_are_balanced_and_rdma_wins_ties():
    built = build(gpus=4, gpus_per_switch=4, packages=1, nics_per_switch=3)
    built.remove("sys/class/infiniband/mlx5_0")
    nics = [worker.nic for worker in topomap.plan(built.load(), nic=True)]
    assert nics == ["mlx5_1", "mlx5_1", "mlx5_2", "mlx5_2"]


def test_hidden_locality_is_said_once_and_spread():
    machine = build(gpus=8, hide_locality=True).load()
    plan = topomap.plan(machine)
    assert [(w.fit, w.memory_nodes) for w in plan] == [("unknown", (n // 4,)) for n in range(8)]
    assert codes(machine) == ["locality-unknown"]


def test_a_cpuset_on_one_socket():
    plan = topomap.plan(build(cores_per_node=28, gpus=8).load(allowed_cpus="0-15,56-71"))
    assert [(w.threads, w.fit) for w in plan] == [(2, "local")] * 4 + [(2, "remote")] * 4


def test_gpu_memory_is_never_host_memory():
    built = build(gpus=2).set(f"{NODE}/node0/meminfo", "Node 0 MemTotal: 0 kB")
    for node in (2, 10):
        built.set(f"{NODE}/node{node}/meminfo", f"Node {node} MemTotal: 99 kB")
    built.set(f"{NODE}/node0/distance", "10 40 11 80").set(f"{NODE}/node1/distance", "40 10 80 11")
    built.set("proc/driver/nvidia/gpus/0000:13:00.0/numa_status", "Node: 2")
    assert [worker.memory_nodes for worker in topomap.plan(built.load())] == [(1,), (1,)]


def test_a_node_without_memory_uses_all_the_nearest():
    built = build(packages=1, nodes_per_package=4, cores_per_node=2, gpus=[0])
    for node in (0, 3):
        built.set(f"{NODE}/node{node}/meminfo", f"Node {node} MemTotal: 0 kB")
    (worker,) = topomap.plan(built.load())
    assert (str(worker.cpus), worker.memory_nodes) == ("0-1,8-9", (1, 2))


def test_nodes_decide_where_packages_disagree():
    built = build(cores_per_node=64, threads_per_core=1, gpus=2, hide_locality=True)
    for node, (text, bus) in enumerate((("0-31,64-95", "13"), ("32-63,96-127", "23"))):
        built.set(f"{NODE}/node{node}/cpulist", text)
        built.set(f"{PCI}/0000:{bus}:00.0/numa_node", str(node))
    machine = built.load()
    assert cpus(topomap.plan(machine)) == ["0-31,64-95", "32-63,96-127"]
    assert [notice.code for notice in topomap.plan(machine).warnings] == ["firmware-conflict"]


@pytest.mark.parametrize("listed", [True, False])
def test_favoured_cores_are_not_the_only_p_cores(listed):
    built = build(packages=1, cores_per_node=16, threads_per_core=1)
    for cpu in range(16):
        built.set(f"{CPU}/cpu{cpu}/cpu_capacity", str(1024 if cpu < 2 else 990 if cpu < 8 else 600))
    if listed:
        built.set("sys/devices/cpu_atom/cpus", "8-15")
    assert cpus(topomap.plan(built.load(), p_cores=True)) == ["0-7"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        pytest.param({"smt": False}, ["0-7", "8-15"], id="no SMT"),
        pytest.param({"cores_per_worker": 2}, ["0-1,16-17", "8-9,24-25"], id="a count of cores"),
        pytest.param({"reserve": "0,16"}, ["1-7,17-23", "8-15,24-31"], id="reserved CPUs"),
        pytest.param(
            {"reserve": " 1/L3", "smt": False},
            ["1-3,5-7", "9-11,13-15"],
            id="a reserved core for each L3",
        ),
        pytest.param({"gpus_per_worker": 2}, ["0-31"], id="two GPUs for a worker"),
        pytest.param(
            {"devices": "gpu:1, cuda:0", "smt": False}, ["8-15", "0-7"], id="devices in order"
        ),
        pytest.param(
            {"devices": ["l3:1"], "workers": 2, "smt": False},
            ["4-5", "6-7"],
            id="an L3 as the device",
        ),
        pytest.param(
            {"devices": "gpu:1", "cores_per_worker": 10, "smt": False},
            ["0-1,8-15"],
            id="more cores than its share",
        ),
    ],
)
def test_options(options, expected):
    machine = build(cores_per_node=8, l3_per_node=2, gpus=2).load()
    assert cpus(topomap.plan(machine, **options)) == expected


@pytest.mark.parametrize(
    "options",
    [
        {"cores_per_worker": 999},
        {"workers": 0},
        {"workers": 10**9},
        {"gpus_per_worker": 9},
        {"reserve": "0-255"},
        {"reserve": 2},
        {"devices": []},
    ],
)
def test_impossible_requests(options):
    with pytest.raises(topomap.PlanError):
        topomap.plan(load_once(SERVER), **options)


def test_isolated_cpus_only_on_request_or_when_nothing_else_is_allowed():
    built = build(packages=1, cores_per_node=4, threads_per_core=1).set(f"{CPU}/isolated", "2-3")
    assert cpus(topomap.plan(built.load())) == ["0-1"]
    assert cpus(topomap.plan(built.load(), isolated=True)) == ["0-3"]
    assert cpus(topomap.plan(built.load(allowed_cpus="2-3"))) == ["2-3"]


@pytest.mark.parametrize("allowed", ["0-63", "1-63"])
def test_slices_of_separate_jobs_do_not_collide(allowed):
    built = build(gpus=8)
    jobs = [
        built.load(allowed_cpus=allowed, env={"CUDA_VISIBLE_DEVICES": str(n)}) for n in range(8)
    ]
    slices = [topomap.plan(job, slice=True)[0].cpus for job in jobs]
    assert_disjoint(slices, 8)
    assert slices == [worker.cpus for worker in topomap.plan(built.load(allowed_cpus=allowed))]


@pytest.mark.parametrize("withheld", [range(2, 8), ()])
def test_a_slice_keeps_all_of_a_jobs_own_cpuset(withheld):
    job = build(gpus=8, withheld=withheld).load(
        allowed_cpus="0-7", env={"CUDA_VISIBLE_DEVICES": "0,1"}
    )
    assert cpus(topomap.plan(job, slice=True)) == ["0-3", "4-7"]


def test_containers_without_a_cpuset_slice_the_whole_machine():
    job = build(gpus=8, withheld=set(range(8)) - {5}).load()
    assert topomap.plan(job, slice=True)[0].cpus == CpuSet("20-23,52-55")


def test_plans_pickle():
    plan = topomap.plan(load_once(SERVER))
    assert pickle.loads(pickle.dumps(plan)) == plan


@pytest.mark.parametrize(("allowed", "expected"), [("0-15", "0-15"), ("0-16", "0-3")])
def test_a_cpuset_of_half_the_machine_is_the_jobs_own_and_a_larger_one_is_not(allowed, expected):
    built = build(gpus=[0, 0, 0, 0], threads_per_core=1)
    job = built.load(allowed_cpus=allowed, env={"CUDA_VISIBLE_DEVICES": "0"})
    assert cpus(topomap.plan(job, slice=True)) == [expected]


def test_machines_pickle_before_and_after_use():
    machine = build(cores_per_node=2, gpus=2).load()
    fresh = pickle.dumps(machine)
    plan = topomap.plan(machine, nic=True)
    for data in (fresh, pickle.dumps(machine)):
        assert topomap.plan(pickle.loads(data), nic=True) == plan


def test_a_planner_answers_each_question_for_itself():
    machine = build(cores_per_node=2, gpus=2).load()
    planner = Planner(machine, machine.cpus)
    for gpu in (*machine.gpus, machine.gpus[1]):
        assert planner.place([(gpu,)])[0].cpus == gpu.cpus


def test_a_thread_is_not_near_for_its_sibling_being_so():
    """With more workers than cores, each thread counts for itself."""
    machine = build(packages=1, cores_per_node=1).load()
    wanted = [Preference(CpuSet([cpu]), True) for cpu in (1, 0)]
    assert divide(machine, list(machine.cores), wanted) == [{1}, {0}]


def test_a_pickled_machine_has_no_descriptor(tmp_path):
    folder = build(cores_per_node=2, gpus=2).write(tmp_path / "m")
    data = pickle.dumps(topomap.load(folder))
    gc.collect()  # The first machine closes its descriptor.
    assert topomap.plan(pickle.loads(data)) == topomap.plan(topomap.load(folder))


def test_a_pickled_machine_needs_no_file_that_it_has_read(tmp_path):
    (override := tmp_path / "o.toml").write_text('[devices]\n"gpu:0" = { cpus = "1" }')
    folder = build(cores_per_node=2, gpus=2).write(tmp_path / "m")
    plan = topomap.plan(machine := topomap.load(folder, locality=override))
    data = pickle.dumps(machine)
    shutil.rmtree(tmp_path)
    assert topomap.plan(pickle.loads(data)) == plan and plan[0].cpus == {1, 5}
