"""TOPOMAP_OPTIONS, on a built server with four cores of two threads for each of eight GPUs."""

import pytest

import topomap
from tests.decision.jobs import RUN, Followed, Program
from tests.helpers import SERVER
from topomap.testing import build, stand_in

MACHINE = build(gpus=8, opencl=False)
SITE = "--reserve 1/numa --no-smt"


def site(text=SITE, **env):
    return Program(MACHINE.load(env={"TOPOMAP_OPTIONS": text, **env}))


def messages(process):
    return [warning.message for warning in process.warnings]


def test_every_route_applies_them():
    with stand_in(site().machine):
        assert str(topomap.plan(topomap.load())[0].cpus) == "1-4"
        with topomap.pinned(rank=0, size=8) as placement:
            assert str(placement.cpus) == "1-4"
        with topomap.claim(1) as placement:
            assert str(placement.cpus) == "1-3"
        with topomap.WorkerPool(2, mp_context="fork") as pool:
            assert str(pool.placements[0].cpus) == "1-8"
    assert Followed(site()).selects(0).cpus == "1-15"


@pytest.mark.parametrize(
    "text",
    [
        "--reserve=1/numa --no-smt",
        "\ufeff  --RESERVE '1/NUMA'\r\n--No-Smt\r\n",
        "--reserve core:0,16 --threads-per-core 2 --no-smt",
        "--reserve core:0-1,16 ~core:1 --threads-per-core=1",
    ],
)
def test_ways_to_write_them(text):
    rank = site(text).task(0, 8).bind()
    assert (rank.cpus, messages(rank)) == ("1-4", [])


@pytest.mark.parametrize(
    ("given", "cpus"),
    [
        ({"reserve": "0-1"}, "2-5"),
        ({"reserve": None}, "0-3"),
        ({"smt": True}, "1-4,33-36"),
        ({"threads_per_core": 2}, "1-4,33-36"),
    ],
)
def test_the_caller_wins(given, cpus):
    rank = site().task(0, 8).bind(**given)
    assert (rank.cpus, messages(rank)) == (cpus, [])


def test_the_caller_can_turn_nics_off():
    assert "TOPOMAP_NIC" in site("--nics mlx5").rank(0, 8).bind().env
    assert "TOPOMAP_NIC" not in site("--nics mlx5").rank(0, 8).bind(nic=False).env


def test_twice_equals_once():
    once = site().task(1, 8).bind()
    assert site().bind(**RUN).task(1, 8).bind(**RUN).bind(near="gpu:1").cpus == once.cpus == "5-8"
    task = site(CUDA_VISIBLE_DEVICES="1").bind(slice=True, **RUN)
    assert task.child().bind(rank=0, size=1).child().bind(slice=True).cpus == task.cpus == "5-8"
    assert Followed(task).selects(1).cpus == "5-8"


def test_a_helper_keeps_its_ranks_placement_unless_the_defaults_have_changed():
    rank = site("--no-smt --memory bind").rank(1, 8).bind(threads_per_core=2, memory="interleave")
    helper = rank.child().bind()
    assert (helper.placement, helper.binding.memory) == (rank.placement, None)
    assert rank.child(TOPOMAP_OPTIONS="--cores-per-worker 1").bind().cpus == "4,36"


@pytest.mark.parametrize("env", [{}, {"SLURM_LOCALID": "0", "SLURM_STEP_TASKS_PER_NODE": "1"}])
def test_per_worker_options_pass_over_a_process_that_starts_workers(env):
    job = site("--cores-per-worker 2 --memory bind --reserve core:0", **env).bind(**RUN)
    assert (job.cpus, job.binding.memory, messages(job)) == ("1-31,33-63", None, [])
    rank = job.rank(0, 8).bind()
    assert (rank.cpus, rank.binding.memory) == ("1-2,33-34", "bind")


def test_so_they_do_over_a_launchers_only_rank():
    lone = site("--cores-per-worker 2", MPI_LOCALRANKID="0", MPI_LOCALNRANKS="1").bind(**RUN)
    assert lone.cpus == "0-15,32-47"


def test_they_do_not_end_following():
    assert "TOPOMAP_FOLLOW" in Followed(site()).rank(0, 8).bind(**RUN).env


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("--omp", "'--omp' is not one of"),
        ("--isolate", "'--isolate' is not one of"),
        ("--devices gpu:7", "'--devices' is not one of"),
        ("--memory fast", "takes preferred or bind"),
        ("--cores-per-worker many", "a whole number"),
        ("--cores-per-worker 99", "only 32 may be used"),
        ("--reserve", "takes a value"),
        ("--reserve all", "leaves none"),
        ("--reserve gpu:9", "no device"),
        ("--nics nosuch", "leaves no NIC"),
        ("--slice yes", "takes no value"),
    ],
)
def test_what_cannot_be_read_or_met_costs_a_warning_and_the_rest_applies(text, says):
    rank = site(f"{text} --no-smt").task(0, 8).bind()
    assert rank.cpus == "0-3" and [says in each for each in messages(rank)] == [True]
    plan = topomap.plan(site(f"{text} --no-smt").machine)
    assert plan[0].cpus == rank.placement.cpus and says in plan.warnings[0].message


def test_the_callers_own_fault_is_still_an_error():
    with pytest.raises(topomap.PlanError):
        site().rank(0, 8).bind(cores_per_worker=99)


def test_a_follower_drops_a_count_that_its_ranks_cannot_all_have():
    job = Followed(site("--cores-per-worker 4"))
    assert job.selects(0).cpus == "0-3,32-35"
    crowded = job.selects(0, process=job.rank(0, 16))
    assert crowded.placement.threads == 2 and "is ignored" in messages(crowded)[0]


def test_a_default_that_makes_a_worker_remote_is_warned_of():
    assert "distant ones" in messages(site("--reserve numa:0").rank(0, 8).bind())[0]


def test_the_commands_say_which_came_from_it(cli, monkeypatch):
    monkeypatch.setenv("TOPOMAP_OPTIONS", "--cores-per-worker 1")
    run = ("run", "--dry-run", "--per-gpu", "--from", SERVER)
    assert cli(*run, "--json").json["defaults"] == []
    site = ("--env", f"TOPOMAP_OPTIONS={SITE} --memory bind")
    assert cli(*run, *site, "--reserve", 0, "--json").json["defaults"] == [
        "--no-smt",
        "--memory bind",
    ]
    assert f"from TOPOMAP_OPTIONS: {SITE}" in cli(*run, *site).out
    plan = cli("plan", "--format", "docker", "--from", SERVER, *site)
    assert "--cpuset-cpus=1-16 --cpuset-mems=0" in plan.out and SITE in plan.err


def test_rebind_reckons_the_reserve_from_the_cgroup():
    bound = dict.fromkeys(("mask", "found"), topomap.CpuSet("8"))
    assert site(f"{SITE} --rebind").bind(bound, near="gpu:0").cpus == "1-15"


def test_a_followed_jobs_own_option_counts_even_if_the_site_has_the_same():
    def on_device_0(**options):
        job = Followed(site("--cores-per-worker 2"), **options)
        return job.selects(0, by_multiprocessing=False).cpus

    assert (on_device_0(cores_per_worker=2), on_device_0()) == ("0-1,32-33", "0-63")


def test_a_keyword_of_none_overrides_a_default():
    with stand_in(site("--memory-nodes numa:1").machine):
        machine = topomap.load()
        assert topomap.plan(machine)[0].memory_nodes == (1,)
        assert topomap.plan(machine, memory=None)[0].memory_nodes == (0,)


@pytest.mark.parametrize("text", ["--memory bind", "--memory-nodes numa:0"])
def test_a_default_does_not_narrow_a_program_that_only_selects_device_0(text):
    assert Followed(site(text)).selects(0, by_multiprocessing=False).cpus == "0-63"
