"""Two ranks of one job have a core in common only if both are `shared`."""

import itertools
import random

import pytest

import topomap
from tests.decision.jobs import Followed, Program
from tests.decision.ranks import naming, selecting, server, tasks, torchrun
from tests.helpers import assert_disjoint
from tests.placement.machines import generate
from topomap import CpuSet


def assert_apart_or_shared(machine, placements):
    held = [CpuSet(core.first for core in machine.cores if core & p.cpus) for p in placements]
    for (a, ours), (b, theirs) in itertools.combinations(zip(placements, held, strict=True), 2):
        assert not ours & theirs or (a.shared and b.shared), (a, b)


def placed(ranks):
    return [rank.placement for rank in ranks]


IN_BLOCKS, IN_TURN = [rank // 2 for rank in range(16)], [*range(8)] * 2


@pytest.mark.parametrize("how", [naming, selecting])
@pytest.mark.parametrize(
    ("gpus", "cores"),
    [
        pytest.param(IN_BLOCKS, 8, id="two ranks a GPU, in blocks"),
        pytest.param(IN_TURN[::-1], 8, id="two ranks a GPU, in turn from the last"),
        pytest.param([0, 4, 1, 5, 2, 6, 3, 7], 16, id="a GPU each, in any order"),
        pytest.param([2, 3, 4, 5, 6, 7], 16, id="fewer ranks than GPUs get their slices"),
        pytest.param([*range(8), *range(4)], 8, id="an uneven deal, in turn"),
    ],
)
def test_ranks_that_choose_their_gpus_and_ask_for_slices_are_apart(how, gpus, cores):
    ranks = placed(how(server(), gpus, slice=True))
    assert_disjoint([rank.cpus for rank in ranks], len(gpus))
    assert {(rank.threads, rank.fit, rank.shared) for rank in ranks} == {(cores, "local", False)}
    assert [rank.devices for rank in ranks] == [(f"gpu:{gpu}",) for gpu in gpus]


def test_ranks_that_name_two_gpus_each_have_the_slices_of_both():
    pairs = ["0,1", "2,4", "3,5", "6,7"]
    ranks = placed(naming(server(), pairs, smt=False, slice=True))
    assert [str(rank.cpus) for rank in ranks] == ["0-31", "32-47,64-79", "48-63,80-95", "96-127"]


def test_a_rank_of_an_uneven_deal_is_shared_unless_its_gpu_fits_the_order():
    ranks = placed(naming(server(), [rank // 2 for rank in range(12)], slice=True))
    assert [rank.shared for rank in ranks[:4]] == [False, False, False, True]


@pytest.mark.parametrize("how", [naming, selecting])
def test_ranks_that_choose_part_of_a_group_are_shared(how):
    first, second, *_ = placed(how(server(), [0, 1, 2, 3], gpus_per_worker=2, slice=True))
    assert first.cpus == second.cpus and first.shared and second.shared


def test_a_count_of_cores_beyond_the_slice_gives_shared_cores_and_that_many_threads():
    ranks = placed(naming(server(), [0, 4], cores_per_worker=40, smt=False))
    assert [(len(r.cpus), r.threads, r.shared) for r in ranks] == [(61, 40, True)] * 2


def test_a_rank_with_a_gpu_that_is_not_the_jobs_is_shared():
    job = Followed(Program(server(), {"CUDA_VISIBLE_DEVICES": "0,1"}))
    assert job.selects(2, process=job.rank(1, 2)).placement.shared
    assert job.rank(1, 2).bind(near="gpu:2").placement.shared


@pytest.mark.parametrize("counted", [False, True])
@pytest.mark.parametrize("gpus", [IN_BLOCKS, IN_TURN], ids=["in blocks", "in turn"])
def test_tasks_that_are_shown_the_same_gpu_divide_its_slice(gpus, counted):
    ranks = tasks(server(), gpus, counted=counted, slice=True, omp=True)
    assert_disjoint([rank.placement.cpus for rank in ranks], 16)
    for rank, gpu in zip(ranks, gpus, strict=True):
        assert rank.placement.cpus <= server().cpus_near(f"core:{16 * gpu}-{16 * gpu + 15}")
        assert rank.env["OMP_PLACES"].count("{") == 8 and not list(rank.warnings)


def test_a_task_whose_gpu_fits_no_order_is_shared_and_binds_no_threads():
    fifth = tasks(server(), [0, 1, 2, 3] * 2 + [4, 5, 6, 7] * 2, slice=True, omp=True)[4]
    assert fifth.placement.shared and "OMP_PLACES" not in fifth.env
    assert [warning.code for warning in fifth.warnings] == ["omp-unset"]


@pytest.mark.parametrize(
    ("allowed", "gpus", "cores"),
    [
        pytest.param(["all", "~core:0"], range(8), [16, 16, 16, 15] + [16] * 4, id="Frontier"),
        pytest.param(["numa:0"], [0, 1, 4, 5], [16] * 4, id="a cpuset on one socket"),
        pytest.param(["core:0-15,64-111"], [0, 4, 5, 6], [16] * 4, id="a cpuset for four GPUs"),
        pytest.param(["core:0-15,64-79"], [3] * 8, [2] * 8, id="one GPU for the whole step"),
    ],
)
def test_tasks_that_may_open_only_their_own_gpu_divide_the_cpuset(allowed, gpus, cores):
    ranks = placed(tasks(server(allowed), gpus, withheld=True, counted=True, slice=True))
    assert_disjoint([rank.cpus for rank in ranks], len(gpus))
    assert [rank.threads for rank in ranks] == cores and not any(rank.shared for rank in ranks)


def test_flux_ranks_that_name_their_gpus_go_by_the_likely_size():
    flux = {"FLUX_JOB_NNODES": "2", "FLUX_JOB_SIZE": "32"}
    ranks = [
        Program(server())
        .child(FLUX_TASK_LOCAL_ID=str(rank), **flux)
        .bind(near=f"cuda:{gpu}", omp=True)
        for rank, gpu in enumerate(IN_BLOCKS)
    ]
    assert_disjoint([rank.placement.cpus for rank in ranks], 16)


OPTIONS = {
    "map": ["block", "closest"],
    "gpus_per_worker": [2, "auto"],
    "cores_per_worker": [1, 2],
    "smt": [False],
    "threads_per_core": [1],
    "widen": ["package"],
    "reserve": ["1/numa", "1/l3"],
    "p_cores": [True],
    "slice": [True],
    "isolated": [True],
    "omp": [True],
    "nic": [True],
    "memory": ["bind"],
    "memory_nodes": ["fast"],
    "rebind": [True],
    "isolate": [True],
}


@pytest.mark.parametrize("seed", range(400))
def test_whole_jobs(seed):
    """Any machine, cpuset and options, for each way in which ranks can come by their GPUs."""
    rng = random.Random(seed)
    while not (count := len((machine := generate(rng)).catalog.visible)):
        pass
    how = ("default", "naming", "selecting", "shown", "withheld")[seed % 5]
    options = {name: rng.choice(OPTIONS[name]) for name in rng.sample(list(OPTIONS), seed % 4)}
    order, turns = rng.sample(range(count), count), rng.choice([0, 0, 1, 2, 3])
    if how in ("shown", "withheld"):
        options |= {"slice": True} if rng.random() < 0.5 else {}
        order = sorted(order, key=lambda gpu: machine.catalog.visible[gpu].name) if turns else order
    gpus = rng.choice([order * turns, sorted(order * turns, key=order.index)])
    gpus = gpus or order[: rng.randint(1, count)]
    try:
        if how == "default":
            size = rng.randint(2, 12)
            ranks = [torchrun(machine, n, size, **options) for n in range(size)]
        elif how == "naming":
            ranks = naming(machine, gpus, **options)
        elif how == "selecting":
            ranks = selecting(machine, gpus, **{k: v for k, v in options.items() if k != "omp"})
        else:
            ranks = tasks(machine, gpus, withheld=how == "withheld", counted=True, **options)
    except topomap.PlanError:  # only these options can ask for more than there is
        assert options.keys() & {"gpus_per_worker", "cores_per_worker", "reserve"}
        return
    assert_apart_or_shared(machine, placed(ranks))
    for rank in ranks:
        assert rank.placement.cpus <= (
            machine.cpus if "rebind" in options else machine.allowed_cpus
        )
        assert not (len(ranks) > 1 and rank.placement.shared and "OMP_PLACES" in rank.env)


@pytest.mark.parametrize("seed", range(200))
def test_whole_jobs_on_shared_cores(seed):
    """A rank, or several, for every GPU. None asks for cores of its own."""
    rng = random.Random(seed)
    while (count := len((machine := generate(rng)).catalog.visible)) < 2:
        pass
    order, turns = rng.sample(range(count), count), rng.choice([1, 1, 2, 3])
    gpus = rng.choice([order * turns, sorted(order * turns, key=order.index)])
    how = (naming, selecting, tasks, None)[seed % 4]
    if how:
        ranks = placed(how(machine, gpus, **({"counted": True} if how is tasks else {})))
    else:
        ranks = placed(torchrun(machine, n, len(gpus)) for n in range(len(gpus)))
    assert_apart_or_shared(machine, ranks)

    def cores(cpus):
        return {machine.core_numbers[cpu] for cpu in cpus}

    used = cores(CpuSet().union(*(rank.cpus for rank in ranks)))
    if len(machine.catalog.candidates) != count or (
        how is tasks and machine.allowed_cpus != machine.cpus
    ):
        return  # Hidden GPUs have slices too, or each task takes the cpuset for its own.
    slices = {worker.devices: worker.cpus for worker in topomap.plan(machine, slice=True)}
    assert all(slices[rank.devices] <= rank.cpus for rank in ranks)
    widened = topomap.plan(machine, slice=True, widen="package")
    assert used >= cores(CpuSet().union(*(worker.cpus for worker in widened)))
    if all(rank.threads > 1 for rank in ranks):  # A rank has one thread even with no core for it.
        assert sum(rank.threads for rank in ranks) <= len(used)
