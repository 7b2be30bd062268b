"""Who gets shared cores, which those are, and what the commands say of them."""

import pytest

import topomap
from tests.decision.jobs import RUN, Followed, Program
from tests.decision.ranks import server, tasks
from tests.helpers import SERVER, assert_disjoint, load_once, public_file
from topomap import CpuSet
from topomap.testing import build

NODE_0_FOR_GPU_1 = "0-14,16-46,48-62,128-142,144-174,176-190"
HALF = "built/gpus-on-half-the-nodes.tar.gz"


def by_follow(machine, rank, size):
    job = Followed(Program(machine))
    return job.selects(rank, process=job.rank(rank, size))


def by_pin(machine, rank, size):
    return Program(machine).rank(rank, size).bind()


def by_run(machine, rank, size):
    return Program(machine).rank(rank, size).bind(**RUN)


every_route = pytest.mark.parametrize("route", [by_follow, by_pin, by_run])


def summary(process):
    return process.cpus, process.placement.threads, process.placement.shared


@every_route
def test_torchruns_ranks_share_their_node_less_the_other_home_cores(route):
    rank = route(server(), 1, 8)
    assert summary(rank) == (NODE_0_FOR_GPU_1, 16, True)
    assert rank.env.get("OMP_NUM_THREADS") == (None if route is by_follow else "16")


def test_a_lone_followed_script_has_a_thread_for_each_core():
    script = Followed(Program(server())).selects(1, by_multiprocessing=False)
    assert summary(script) == (NODE_0_FOR_GPU_1, 61, True)


def test_ranks_that_all_have_local_rank_0():
    job = Followed(Program(server()))
    for gpu in range(4):
        rank = job.selects(gpu, process=job.rank(0, 4).child(CUDA_VISIBLE_DEVICES=str(gpu)))
        assert (len(rank.placement.cpus), *summary(rank)[1:]) == (122, 16, True)
        assert 16 * gpu + 15 in rank.placement.cpus


@every_route
def test_spare_cores_are_shared_too(route):
    machine = load_once(public_file(HALF))
    ranks = [route(machine, rank, 8).placement for rank in range(8)]
    assert CpuSet().union(*(rank.cpus for rank in ranks)) == machine.cpus
    assert {(rank.threads, rank.fit) for rank in ranks} == {(16, "package")}


@pytest.mark.parametrize("withheld", [False, True])
@pytest.mark.parametrize(("size", "threads"), [(8, 16), (2, 32)])
def test_tasks_that_are_each_shown_one_gpu(size, threads, withheld):
    task = tasks(server(), range(size), withheld=withheld)[1]
    assert summary(task) == (NODE_0_FOR_GPU_1, threads, True)


def test_where_only_its_own_gpu_has_a_slice_all_the_ranks_count():
    task = tasks(server(["numa:0"]), [0, 1, 4, 5], withheld=True)[1]
    assert summary(task) == ("0-63,128-191", 16, True)


def test_the_follower_of_such_a_task_keeps_its_placement():
    env = {"SLURM_LOCALID": "1", "SLURM_STEP_TASKS_PER_NODE": "8", "CUDA_VISIBLE_DEVICES": "1"}
    job = Followed(Program(load_once(SERVER), env))
    assert summary(job.selects(1, by_multiprocessing=False)) == (NODE_0_FOR_GPU_1, 16, True)


@every_route
def test_a_lopsided_cpuset_leaves_no_rank_fewer_cores_than_the_plan(route):
    machine = topomap.load(SERVER, allowed_cpus="63-127,191-255")
    for planned in topomap.plan(machine):
        assert planned.cpus <= route(machine, planned.rank, 8).placement.cpus


@every_route
def test_gpus_with_near_cores_to_themselves_share_nothing(route):
    machine = build(packages=4, cores_per_node=8, gpus=4, opencl=False).load()
    assert route(machine, 2, 4).placement[:8] == topomap.plan(machine)[2][:8]


@pytest.mark.parametrize(("cores", "expected"), [(8, "0-6"), (7, "0-6"), (6, "0-5")])
def test_home_cores_need_four_cores_in_every_slice(cores, expected):
    machine = build(packages=1, cores_per_node=cores, threads_per_core=1, gpus=2).load()
    assert by_pin(machine, 0, 2).cpus == expected


@pytest.mark.parametrize("asked", [{"slice": True}, {"cores_per_worker": 16}, {"omp": True}])
def test_asking_for_own_cores(asked):
    own = ("16-31,144-159", 16, False)
    assert summary(Program(server()).rank(1, 8).bind(**asked)) == own
    assert summary(Program(server()).rank(6, 8).bind(near="cuda:1", **asked)) == own
    assert summary(tasks(server(), range(8), **asked)[1]) == own
    if "omp" not in asked:
        assert summary(Followed(Program(server()), **asked).selects(1)) == own


def test_a_followed_worker_that_topomap_started_keeps_its_own_cores():
    parent = Program(server())
    binding = parent.decide(follow=True, role="workers", size=2, exports_ranks=True, **RUN)
    worker = Followed.selects(parent.started(binding.bindings[1]), 1)
    assert summary(worker) == ("32-63,160-191", 32, False)


def test_children_divide_only_their_ranks_slice():
    ranks = [by_run(server(), rank, 8) for rank in range(4)]
    children = [rank.child().bind(rank=n, size=2).placement for rank in ranks for n in range(2)]
    assert_disjoint([child.cpus for child in children], 8)
    for target in ("gpu:1", "numa:0"):
        assert summary(ranks[1].child().bind(near=target)) == (NODE_0_FOR_GPU_1, 16, True)


POD_CPUS = "52-59,164-171"


def pod(allowed):
    return Program(topomap.load(public_file("built/pod-1-gpu.tar.gz"), allowed_cpus=allowed))


def test_a_jobs_only_worker_keeps_its_cpuset():
    for worker in (pod(POD_CPUS).bind(), Followed(pod(POD_CPUS)).selects(3)):
        assert (summary(worker), list(worker.warnings)) == ((POD_CPUS, 8, False), [])


@pytest.mark.parametrize("asked", [{"near": "gpu:3"}, {"slice": True}, {"omp": True}])
def test_unless_it_asks_for_less(asked):
    assert pod(POD_CPUS).bind(**asked).cpus == "52-55,164-167"


def test_a_cpuset_with_no_near_core_is_still_warned_of():
    assert [warning.code for warning in pod("56-63").bind().warnings] == ["remote"]


def test_a_cpuset_of_nearly_the_whole_machine_is_not_the_pods_own():
    assert pod("1-223").bind(slice=True).placement.threads == 14
    assert pod("1-223").bind().placement.fit == "local"


def test_ranks_that_a_launcher_bound_to_one_socket_divide_its_threads():
    env = {"OMPI_COMM_WORLD_LOCAL_RANK": "1", "OMPI_COMM_WORLD_LOCAL_SIZE": "8"}
    env["OMPI_MCA_orte_bound_at_launch"] = "1"
    assert summary(Program(server(["numa:0"]), env).bind()) == ("0-63,128-191", 16, True)


@pytest.mark.parametrize("flags", ["", "--slice", "--cores-per-worker 20", "--workers 2"])
def test_a_followed_dry_run_shows_what_workers_get(cli, flags):
    run = ("run", "--dry-run", "--follow", "--json", "--from", SERVER, *flags.split())
    share = cli(*run).json["shares"][1]
    assert (share["cpus"], share["threads"]) == {
        "": (NODE_0_FOR_GPU_1, 16),
        "--slice": ("16-31,144-159", 16),
        "--cores-per-worker 20": (NODE_0_FOR_GPU_1, 20),
        "--workers 2": ("32-63,160-191", 32),
    }[flags]


@pytest.mark.parametrize(
    ("command", "says"),
    [
        pytest.param("plan", True, id="a plan"),
        pytest.param("run --dry-run --per-gpu", True, id="a worker per GPU"),
        pytest.param("run --dry-run --follow --slice", True, id="followed slices"),
        pytest.param(
            "run --dry-run --env MPI_LOCALRANKID=1 --env MPI_LOCALNRANKS=8", True, id="an MPI rank"
        ),
        pytest.param("plan --widen package", False, id="widened"),
        pytest.param("plan --env TOPOMAP_OPTIONS=--widen=package", False, id="widened by default"),
        pytest.param(
            "plan --allowed-cpus 16-31,48-63,80-95,112-127",
            False,
            id="the idle nodes are not allowed",
        ),
        pytest.param("run --dry-run --follow", False, id="followed on shared cores"),
        pytest.param(
            "run --dry-run --env LOCAL_RANK=1 --env LOCAL_WORLD_SIZE=8", False, id="a torchrun rank"
        ),
    ],
)
def test_idle_nodes_are_pointed_out(cli, command, says):
    assert (
        "--widen package divides" in cli(*command.split(), "--from", public_file(HALF)).err
    ) == says


def test_cores_near_another_tasks_gpu_are_not_spare():
    machine = build(packages=2, nodes_per_package=2, threads_per_core=1, gpus=4).load()
    own = topomap.Machine(machine.source._replace(cpus=machine.packages[0]))
    assert [task.cpus for task in tasks(own, [0, 1], withheld=True)] == ["0-15", "16-31"]


@pytest.mark.parametrize("asked", [{"slice": True}, {"cores_per_worker": 16}])
@pytest.mark.parametrize("target", [None, "cuda:1"])
def test_a_rank_that_pins_itself_asks_through_its_followed_job(asked, target):
    rank = Followed(Program(server()), **asked).rank(1, 8).bind(near=target)
    assert summary(rank) == ("16-31,144-159", 16, False)


def test_a_script_that_selects_device_0_is_not_remote_on_spare_cores():
    script = Followed(Program(load_once(public_file(HALF)))).selects(0, by_multiprocessing=False)
    assert (script.placement.fit, list(script.warnings)) == ("package", [])


def test_a_rank_that_may_have_been_shown_another_ranks_gpu_binds_no_threads():
    env = {"MPI_LOCALRANKID": "1", "MPI_LOCALNRANKS": "4", "CUDA_VISIBLE_DEVICES": "0"}
    rank = Program(server(), env).bind(omp=True, **RUN)
    assert rank.placement.shared and [warning.code for warning in rank.warnings] == ["omp-unset"]


@every_route
def test_trial_can_try_own_cores_through_the_sites_options(route):
    machine = topomap.load(SERVER, env={"TOPOMAP_OPTIONS": "--slice"})
    assert summary(route(machine, 1, 8)) == ("16-31,144-159", 16, False)
