"""Pinning never leaves a job worse off without saying so, and never calls a far GPU local."""

import pytest

import topomap
from tests.deciding import decided
from tests.helpers import CPU, NODE, PCI, SERVER, codes, hwloc_xml, public_file
from topomap import CpuSet
from topomap.health.doctor import report
from topomap.testing import build

FAR = {"CUDA_VISIBLE_DEVICES": "4,5,6,7"}
SMALL = build(threads_per_core=1, gpus=8, opencl=False)
SLURM = {"SLURM_LOCALID": "1", "SLURM_STEP_TASKS_PER_NODE": "4", "SLURM_STEP_ID": "0"}


def one(machine, **request):
    (binding,), warnings, *_ = decided(machine, **request)
    return binding, [warning.code for warning in warnings]


def test_one_near_core_does_not_starve_the_job(cli):
    machine = topomap.load(SERVER, allowed_cpus="0-64", env=FAR)
    job, warnings = one(machine)
    assert (str(job.placement.cpus), job.placement.fit, warnings) == ("0-64", "remote", ["remote"])
    assert [worker.threads for worker in topomap.plan(machine)] == [17, 16, 16, 16]
    assert [(f.code, f.severity) for f in report(machine)[0]] == [("cpuset-tight", "info")]
    assert len(list(decided(machine, role="workers").warnings)) == 1


def test_a_rank_that_sees_only_its_own_gpu_has_a_floor_too():
    machine = topomap.load(SERVER, allowed_cpus="0-64", env=SLURM | {"CUDA_VISIBLE_DEVICES": "5"})
    assert one(machine)[0].placement.threads >= 8


@pytest.mark.parametrize(("allowed", "fit"), [("0-72", "remote"), ("0-95", "local")])
def test_such_ranks_share_a_pool_that_holds_all_their_floors(allowed, fit):
    machine = topomap.load(SERVER, allowed_cpus=allowed, env=SLURM | {"CUDA_VISIBLE_DEVICES": "5"})
    assert one(machine)[0].placement.fit == fit


def test_a_near_gpu_does_not_make_a_far_one_local():
    job, warnings = one(topomap.load(SERVER, allowed_cpus="0-63"))
    assert (job.placement.fit, warnings) == ("remote", ["remote"])
    assert one(topomap.load(SERVER), cores_per_worker=1)[0].placement.fit == "local"


@pytest.mark.parametrize(
    ("env", "warns"),
    [
        ({"KMP_AFFINITY": "norespect,compact"}, True),
        ({"GOMP_CPU_AFFINITY": "0", "OMP_PROC_BIND": "false"}, False),
        ({"TLLM_NUMA_AWARE_WORKER_AFFINITY": "1"}, False),
        ({"TLLM_NUMA_AWARE_WORKER_AFFINITY": "1", "CUDA_VISIBLE_DEVICES": "4"}, True),
    ],
)
def test_settings_around_a_whole_job(env, warns):
    assert one(topomap.load(SERVER, env=FAR | env))[1] == ["variable-conflict"] * warns


@pytest.mark.parametrize(("gpus", "value"), [("4", "0"), ("4,5", None)])
def test_the_only_task_places_its_framework_if_it_has_one_gpu(gpus, value):
    env = {"SLURM_LOCALID": "0", "SLURM_STEP_TASKS_PER_NODE": "1", "CUDA_VISIBLE_DEVICES": gpus}
    task = one(topomap.load(SERVER, env=env), before_start=True)[0]
    assert task.variables.get("TLLM_NUMA_AWARE_WORKER_AFFINITY") == value


def test_a_slice_has_the_floor_of_every_gpu_that_gets_one():
    machine = topomap.load(SERVER, allowed_cpus="0-64,128-192", env={"CUDA_VISIBLE_DEVICES": "4"})
    assert topomap.plan(machine, slice=True)[0].threads >= 65 // 8 // 2


@pytest.mark.parametrize(("near", "fit"), [(32, "local"), (31, "remote")])
def test_the_floor_is_half(near, fit):
    machine = topomap.load(SERVER, allowed_cpus=f"0-{63 + near}", env=FAR)
    assert one(machine)[0].placement.fit == fit


@pytest.mark.parametrize(
    ("allowed", "options", "status"),
    [
        pytest.param("0-15", "", 125, id="only far CPUs"),
        pytest.param("0-15", "--per-gpu", 125, id="only far CPUs, per GPU"),
        pytest.param("0-15", "--cores-per-worker 2", 125, id="only far CPUs, and a count"),
        pytest.param("0-255", "--cores-per-worker 70", 0, id="more cores than are near"),
        pytest.param("0-255", "--reserve 64-127,192-255", 0, id="the near cores are reserved"),
        pytest.param("0-125", "", 0, id="near cores are allowed"),
    ],
)
def test_strict_fails_on_a_remote_placement_that_no_option_asked_for(cli, allowed, options, status):
    source = ("--from", SERVER, "--allowed-cpus", allowed, "--env", "CUDA_VISIBLE_DEVICES=4,5,6,7")
    result = cli("run", "--dry-run", "--strict", *source, *options.split(), status=status)
    assert ("distant ones are used" in result.err) == bool(status)


@pytest.mark.parametrize(
    ("request_", "expected"),
    [
        ({"near": "cpu:5", "rank": 1, "size": 8}, ["5"]),
        ({"near": "cpu:133", "smt": False}, ["133"]),
        ({"near": "core:5", "role": "workers", "size": 3}, ["5", "5", "133"]),
        ({"devices": "cpu:5,l3:0", "role": "workers", "smt": False}, ["5", "0-4,6-7"]),
    ],
)
def test_a_set_of_cpus_is_never_left(request_, expected):
    bindings, warnings, *_ = decided(topomap.load(SERVER), **request_)
    assert ([str(b.placement.cpus) for b in bindings], list(warnings)) == (expected, [])


def test_a_set_of_cpus_overrides_the_floor_unless_none_is_allowed():
    assert (
        str(one(topomap.load(SERVER, allowed_cpus="0-64"), near="numa:1")[0].placement.cpus) == "64"
    )
    assert one(topomap.load(SERVER, allowed_cpus="0-63"), near="numa:1")[1] == ["remote"]
    with pytest.raises(topomap.PlanError):
        topomap.plan(topomap.load(SERVER), devices="core:0", cores_per_worker=2)


def test_without_smt_a_reserved_cpu_reserves_its_core():
    machine = build(packages=1, cores_per_node=2).load()
    assert topomap.plan(machine, reserve=iter([0]), smt=False)[0].cpus == CpuSet("1")
    assert topomap.plan(machine, reserve="0")[0].cpus == CpuSet("1-3")


def test_an_iterator_serves_every_use():
    job, _ = one(SMALL.load(env=SLURM | {"CUDA_VISIBLE_DEVICES": "0"}), reserve=iter([0, 1]))
    assert str(job.placement.cpus) == "2-15"


def test_a_steps_only_task_is_near_all_its_gpus():
    machine = SMALL.load(env={"SLURM_LOCALID": "0", "SLURM_STEP_TASKS_PER_NODE": "1"})
    task, _ = one(machine, before_start=True)
    assert (str(task.placement.cpus), task.placement.fit) == ("0-31", "local")
    assert task.variables == {"TOPOMAP_DEVICE": "0000:13:00.0", "TOPOMAP_DEVICE_INDEX": "0"}
    assert str(one(machine, isolate=True)[0].placement.cpus) == "0-15"
    assert one(machine, near="gpu:7", before_start=True)[0].variables["TOPOMAP_THREADS"] == "16"


@pytest.mark.parametrize(
    ("tres", "count"),
    [
        ("gres/gpu=2", 2),
        ("cpu=4,gres/gpu:a100=2", 2),
        ("gres/gpu:a100=1,gres/gpu:3g.20gb=1", 2),
        ("gres:gpu:2", 2),
        ("cpu=2,gres/gpumem=2", 1),
    ],
)
@pytest.mark.parametrize("visible", [{"CUDA_VISIBLE_DEVICES": "2,3"}, {}])
def test_gpus_per_task(tres, count, visible):
    task, _ = one(SMALL.load(env=SLURM | visible | {"SLURM_TRES_PER_TASK": tres}))
    assert len(task.placement.devices) == count
    assert count == 1 or task.placement.devices == ("gpu:2", "gpu:3")


CRAY = SLURM | {"PALS_LOCAL_RANKID": "1", "PMI_LOCAL_RANK": "1", "PMI_LOCAL_SIZE": "4"}
HYDRA = {"MPI_LOCALRANKID": "1", "MPI_LOCALNRANKS": "4"}


@pytest.mark.parametrize(
    ("env", "advice"),
    [
        (CRAY | {"PALS_APID": "77.0"}, "srun --cpu-bind=none"),
        (CRAY | {"PALS_APID": "8e2c-41"}, "mpiexec --cpu-bind none"),
        (CRAY | {"SLURM_LOCALID": "0"}, "mpiexec --cpu-bind none"),
        (HYDRA | {"I_MPI_HYDRA_TOPOLIB": "ipl2"}, "I_MPI_PIN=0"),
        (HYDRA, "mpiexec -bind-to none"),
    ],
)
def test_the_advice_is_for_the_launcher_that_started_the_rank(env, advice):
    (warning,) = decided(
        SMALL.load(env=env, allowed_cpus="1"), {"launcher_mask": CpuSet("0-31")}
    ).warnings
    assert advice in warning.message


@pytest.mark.parametrize(
    ("name", "harmless", "harmful"),
    [
        pytest.param("GOMP_CPU_AFFINITY", "0 1-7:2", "0 8-16", id="GCC's list"),
        pytest.param(
            "KMP_AFFINITY",
            "granularity=fine,compact,1,20",
            "explicit, proclist=[0,{1,20}]",
            id="Intel's list",
        ),
        pytest.param("OMP_PLACES", "cores(32)", "{0:2}:4:8", id="places with a stride"),
        pytest.param("OMP_PLACES", "{0:4}:4:4", "0, 16", id="places as a list"),
        pytest.param(
            "OMP_PLACES", "{5:9999:-1}", "{0:9999}:9999:9999", id="places with huge counts"
        ),
        pytest.param("OMP_NUM_THREADS", "16", " 17,2", id="too many threads"),
        pytest.param("TLLM_NUMA_AWARE_WORKER_AFFINITY", "0", "1", id="TensorRT-LLM"),
        pytest.param("SGLANG_AUTO_NUMA_BIND", "false", "True", id="SGLang's nodes"),
        pytest.param("SGLANG_SET_CPU_AFFINITY", "0", "1", id="SGLang's CPUs"),
        pytest.param("ACCELERATE_CPU_AFFINITY", "no", "yes", id="Accelerate"),
    ],
)
def test_a_variable_that_undoes_the_placement_is_named_and_kept(cli, name, harmless, harmful):
    assert one(SMALL.load(env={name: harmless}), near="gpu:0", before_start=True)[1] == []
    bindings, warnings, *_ = decided(
        SMALL.load(env={name: harmful}), role="workers", before_start=True
    )
    assert [name in warning.message for warning in warnings] == [True]
    assert all(name not in binding.variables for binding in bindings)
    assert one(SMALL.load(env={name: harmful}), near="gpu:0")[1] == ["variable-conflict"]


def test_advice_passes_strict(cli):
    run = ("run", "--dry-run", "--strict", "--from", SERVER, "--env", "OMP_NUM_THREADS=999")
    assert "OMP_NUM_THREADS" in cli(*run).err


@pytest.mark.parametrize(
    ("request_", "turned_off"),
    [
        ({}, False),
        ({"slice": True}, True),
        ({"near": "gpu:0"}, True),
        ({"role": "workers"}, True),
    ],
)
def test_a_frameworks_rebinding_is_left_on_only_around_a_whole_job(request_, turned_off):
    variables = decided(SMALL.load(), before_start=True, **request_).bindings[0].variables
    switches = {"TLLM_NUMA_AWARE_WORKER_AFFINITY": "0", "SGLANG_AUTO_NUMA_BIND": "0"}
    assert (switches.items() <= variables.items()) == turned_off
    assert not switches.keys() & decided(SMALL.load(), **request_).bindings[0].variables.keys()


def test_masked_nodes_come_from_the_devices():
    machine = topomap.load(public_file("built/nodes-masked.tar.gz"))
    assert [
        (g.numa_nodes, w.memory_nodes)
        for g, w in zip(machine.gpus, topomap.plan(machine), strict=True)
    ] == [((0,), (0,)), ((1,), (1,))]


def test_no_policy_is_set_for_cpus_whose_node_is_hidden():
    built = build(gpus=[0]).remove(NODE)
    assert one(built.load(), memory="bind")[0].memory == "bind"
    job, warnings = one(built.load(), near="package:1", memory="bind")
    assert (job.memory, job.placement.memory_nodes) == (None, ())
    assert warnings == ["nodes-hidden", "memory-node-unknown"]
    bare = (
        build()
        .remove(NODE)
        .remove("topomap.json")
        .set("proc/self/status", "Mems_allowed_list: 0-1")
    )
    assert one(bare.load(), near="package:1", memory="bind")[0].memory is None


def socket_offline():
    built = (
        build(threads_per_core=1, gpus=2)
        .set(f"{CPU}/online", "0-15")
        .set(f"{NODE}/node1/cpulist", "")
    )
    built.set(f"{NODE}/node1/cpumap", "0")
    return built.set(f"{PCI}/0000:23:00.0/local_cpus", "0").set(
        f"{PCI}/0000:23:00.0/local_cpulist", ""
    )


@pytest.mark.parametrize(
    ("source", "nodes", "fits", "ports_down"),
    [
        (None, [0, 1], "local remote", 0),
        ("built/online-narrowed.tar.gz", [0, 1], "local remote", 0),
        ("sites/nvml-4gpu.xml", [1, 2, 6, 7], "remote remote remote remote", 2),
    ],
)
def test_a_gpu_stays_on_a_node_whose_cpus_are_gone(source, nodes, fits, ports_down, cli, tmp_path):
    path = public_file(source) if source else socket_offline().write(tmp_path / "m.tar.gz")
    (tmp_path / "m.xml").write_text(hwloc_xml(topomap.load(path)))
    for machine in map(topomap.load, (path, tmp_path / "m.xml")):
        assert [gpu.numa_nodes for gpu in machine.gpus] == [(node,) for node in nodes]
        assert [worker.fit for worker in topomap.plan(machine)] == fits.split()
    finding, *others = report(topomap.load(path))[0]
    assert (finding.code, finding.severity) == ("cpuset-far", "warning")
    assert [(f.code, f.severity) for f in others] == [("rdma-port-down", "info")] * ports_down
    assert f" numa:{topomap.CpuSet(node for node in nodes if node)} " in finding.fix
    nearest = cli("cpus", "gpu:1", "--from", path)
    assert CpuSet(nearest.out) == machine.cpus and "the nearest online CPUs" in nearest.err
    for form in ("tree", "svg", "nccl-xml", "graphml"):
        assert str(machine.gpus[1].pci) in cli("show", "--format", form, "--from", path).out
    assert "Cores=" not in cli("show", "--format", "gres", "--from", path).out.splitlines()[1]


def test_one_online_socket_does_not_make_hidden_locality_known():
    machine = (
        build(threads_per_core=1, gpus=2, hide_locality=True).set(f"{CPU}/online", "0-15").load()
    )
    assert {gpu.locality for gpu in machine.gpus} == {"unknown"}


def test_emulated_nodes_share_their_socket():
    machine = topomap.load(public_file("built/emulated-nodes.tar.gz"))
    assert ([w.memory_nodes for w in topomap.plan(machine)], codes(machine)) == (
        [(0, 1), (2, 3)],
        [],
    )
