"""Jobs that are not one rank a GPU: --map, --gpus-per-worker auto, --widen, L3s and --omp."""

import itertools
import json
import random
import re
from collections import Counter

import pytest

import topomap
from tests.deciding import decided
from tests.decision.jobs import RUN, Program, shell
from tests.helpers import assert_disjoint, load_once, public_file
from tests.placement.machines import generate
from topomap import CpuSet
from topomap.testing import build

JUWELS, TUOLUMNE = "sites/topo.jwb0001.xml", "hwloc-xml/tuo.SPX.xml"


def site(name, **options):
    return topomap.load(public_file(name), **options) if options else load_once(public_file(name))


def cpus(plan):
    return [str(worker.cpus) for worker in plan]


def gpus(workers):
    return " ".join(",".join(name[4:] for name in worker.devices) for worker in workers)


def test_mpibinds_mappings():
    machine, tried = site("hwloc-xml/coral-lassen.xml"), 0
    text = public_file("mpibind/expected.coral-lassen").read_text()
    for case, masks, devices in re.findall(r'# (\{.*)\n.*\n.*\n"(.*)"\s*\n"(.*)"', text):
        case = json.loads(case)["params"]
        if case["gpu_optim"] and case["restr_set"] is None:
            # Unless told, mpibind takes one thread a core; a task with several nodes gets all.
            threads = case["smt"] or (1 if case["ntasks"] > 1 else None)
            options = {"gpus_per_worker": "auto", "widen": "package", "threads_per_core": threads}
            plan = topomap.plan(machine, case["ntasks"], map="block", **options)
            assert [w.cpus for w in plan] == [CpuSet(mask) for mask in masks.split(";")]
            assert gpus(plan) == devices.replace(";", " ")
            tried += 1
    assert tried == 8


@pytest.mark.parametrize(
    ("workers", "options", "expected"),
    [
        pytest.param(2, {}, "0 1", id="cyclic by default"),
        pytest.param(2, {"map": "block"}, "0 2", id="block"),
        pytest.param(6, {"map": " Block "}, "0 0 1 2 2 3", id="block with more workers than GPUs"),
        pytest.param(3, {"map": "closest"}, "0 1 2", id="closest"),
        pytest.param(
            4,
            {"map": "block", "gpus_per_worker": 2},
            "0,1 0,1 2,3 2,3",
            id="block with two GPUs each",
        ),
        pytest.param(
            None, {"map": "block", "gpus_per_worker": 3}, "0,1,2", id="a GPU is left over"
        ),
        pytest.param(3, {"gpus_per_worker": "auto"}, "0 1 2,3", id="auto with an uneven count"),
        pytest.param(
            8, {"gpus_per_worker": "AUTO"}, "0 0 1 1 2 2 3 3", id="auto with more workers than GPUs"
        ),
        pytest.param(None, {"gpus_per_worker": "auto"}, "0 1 2 3", id="auto with no count"),
        pytest.param(
            2,
            {"gpus_per_worker": "auto", "devices": "gpu:3,0-2"},
            "3,0 1,2",
            id="auto with devices in order",
        ),
    ],
)
def test_maps(workers, options, expected):
    assert gpus(topomap.plan(build(gpus=4).load(), workers, **options)) == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--map blok", "'blok' is not cyclic or block or closest"),
        ("--gpus-per-worker all", "not a number or auto"),
        ("--gpus-per-worker 0", "above 0"),
        ("--widen numa", "'numa' is not package"),
        ("--no-smt --threads-per-core 2", "disagree"),
        ("--reserve 1/core", "l3, numa or package"),
        ("--reserve core:999", "the last is core:"),
    ],
)
def test_bad_options(flags, message, refused):
    assert message in refused("plan", *flags.split())


@pytest.mark.parametrize("options", [{"map": None}, {"widen": True}, {"gpus_per_worker": "2x"}])
def test_bad_keywords(options):
    with pytest.raises(topomap.PlanError, match="takes"):
        topomap.plan(build().load(), **options)


@pytest.mark.parametrize(
    ("reserve", "idle"),
    [
        ("1/numa", "0,4,8,12"),
        ("2 / Package", "0-1,8-9"),
        ("0x3", "0-1"),
        ("l3:odd", "4-7,12-15"),
        ("socket:1 ~9-15 3", "3,8"),
    ],
)
def test_reserve(reserve, idle):
    machine = build(nodes_per_package=2, cores_per_node=4, threads_per_core=1).load()
    assert str(machine.cpus - topomap.plan(machine, reserve=reserve)[0].cpus) == idle


def test_widening_on_juwels():
    plain, wide = (topomap.plan(site(JUWELS), smt=False, widen=how) for how in (None, "package"))
    assert cpus(wide) == ["12-23", "0-11", "36-47", "24-35"]
    assert all(a.cpus < b.cpus and b.fit == "package" for a, b in zip(plain, wide, strict=True))
    assert wide[0].memory_nodes == (2, 3) and wide[0].threads == 12
    assert not list(decided(site(JUWELS), role="workers", widen="package", size=48).warnings)
    eight = topomap.plan(site(JUWELS), smt=False, widen="package", cores_per_worker=8)
    assert cpus(eight) == ["12-13,18-23", "0-1,6-11", "36-37,42-47", "24-25,30-35"]
    assert cpus(topomap.plan(site(JUWELS), devices="numa:1", smt=False, widen="package")) == [
        "6-11"
    ]


def test_ranks_that_see_one_gpu_widen_into_their_own_part():
    for rank, expected in enumerate(topomap.plan(site(JUWELS), widen="package")):
        alone = {"CUDA_VISIBLE_DEVICES": str(rank), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
        task = {"SLURM_LOCALID": str(rank), "SLURM_STEP_TASKS_PER_NODE": "4"}
        for env in (alone | task, alone):
            (binding,), warnings, *_ = decided(site(JUWELS, env=env), widen="package", slice=True)
            assert (binding.placement.cpus, list(warnings)) == (expected.cpus, [])


def test_the_nearest_idle_cores_come_first():
    built = build(
        packages=1, nodes_per_package=4, cores_per_node=2, threads_per_core=1, gpus=[0, 1]
    )
    built.set("sys/devices/system/node/node0/distance", "10 11 12 11")
    assert cpus(topomap.plan(built.load(), widen="package")) == ["0-1,6-7", "2-5"]


@pytest.mark.parametrize(
    ("workers", "each", "first"),
    [
        (12, 6, "0-5 8-13 16-21"),
        (16, 6, "0-5 6-11 12-17 18-23"),  # packing three would spread the fourth over three
        (20, 3, "0-2 3-5 8-10 11-13 16-18"),
        (8, 12, "0-11 12-23"),
    ],
)
def test_a_worker_keeps_to_few_l3s(workers, each, first):
    plan = topomap.plan(site(TUOLUMNE), workers, cores_per_worker=each, smt=False)
    assert cpus(plan[::4]) == first.split()


def bound(machine, masks, *, siblings=False, **options):
    """The ranks of an Open MPI job with these masks."""
    ranks, known = [], dict(enumerate(masks)) if siblings else {}
    for rank, mask in enumerate(masks):
        env = {"OMPI_COMM_WORLD_LOCAL_RANK": str(rank), "OMPI_MCA_orte_bound_at_launch": "1"}
        env["OMPI_COMM_WORLD_LOCAL_SIZE"] = str(len(masks))
        seen = {"mask": mask, "found": mask, "sibling_masks": known}
        ranks.append(Program(machine, env).bind(seen, map="closest", **options))
    return ranks


@pytest.mark.parametrize("siblings", [False, True])
@pytest.mark.parametrize("size", [2, 4, 6, 8, 10, 16])
@pytest.mark.parametrize("to", ["socket", "core"])
@pytest.mark.parametrize("deal", ["blocks", "turn"])
def test_closest_spreads_ranks_over_their_near_gpus(deal, to, size, siblings):
    machine = build(gpus=8, threads_per_core=1, opencl=False).load()
    places = [divmod(r, size // 2) if deal == "blocks" else (r % 2, r // 2) for r in range(size)]
    masks = [machine.packages[s] if to == "socket" else CpuSet([16 * s + n]) for s, n in places]
    ranks = [rank.placement for rank in bound(machine, masks, siblings=siblings)]
    assert [(rank.cpus, rank.fit) for rank in ranks] == [(mask, "local") for mask in masks]
    load = Counter(rank.devices for rank in ranks)
    assert (len(load), max(load.values())) == (min(size, 8), -(-size // 8))


def test_closest_evens_out_any_deal_whose_masks_are_known():
    machine = build(gpus=4, threads_per_core=1, opencl=False).load()
    masks = [machine.packages[n] for n in (0, 1, 1, 0)]
    assert len({rank.placement.devices for rank in bound(machine, masks, siblings=True)}) == 4
    listed = {"SLURM_CPU_BIND_LIST": "0xffff,0xffff0000*2", "SLURM_STEP_TASKS_PER_NODE": "4"}
    ranks = [
        Program(machine, listed | {"SLURM_LOCALID": str(n)}).bind({"found": mask}, map="closest")
        for n, mask in enumerate(masks)
    ]
    assert len({rank.placement.devices for rank in ranks}) == 4


def test_closest_takes_the_nearest_where_none_is_near():
    machine = site(JUWELS)
    ranks = bound(machine, [node.cpus for node in machine.numa_nodes])
    assert gpus(rank.placement for rank in ranks) == "0 1 1 0 2 3 3 2"


def test_closest_says_when_the_binding_leaves_gpus_idle():
    machine = build(gpus=2, threads_per_core=1, opencl=False).load()
    for rank in bound(machine, [CpuSet("0-3"), CpuSet("4-7")], siblings=True):
        assert [warning.code for warning in rank.warnings] == ["gpu-shared"]
    pairs = bound(build(gpus=4).load(), [CpuSet("16-19"), CpuSet("0-3")], gpus_per_worker="auto")
    assert gpus(rank.placement for rank in pairs) == "2,3 0,1"


def test_a_rank_without_a_gpu():
    ranks = [shell().rank(n, 10).bind(devices="cuda:all,numa:all", **RUN) for n in range(10)]
    assert_disjoint([rank.placement.cpus for rank in ranks], 10)
    assert [rank.env.get("TOPOMAP_DEVICE_INDEX") for rank in ranks] == [*"01234567", None, None]


def test_omp():
    job = Program(build(gpus=8, cores_per_node=8).load(env={"OMP_PLACES": "{99}"}))
    rank = job.rank(1, 8).bind(omp=True, **RUN)
    assert (rank.env["OMP_PLACES"], rank.env["OMP_NUM_THREADS"]) == ("{2,18},{3,19}", "2")
    assert rank.env["OMP_PROC_BIND"] == "spread" and not list(rank.warnings)
    assert rank.child().bind(rank=1, size=2).env["OMP_PLACES"] == "{3,19}"
    assert job.child().bind(omp=True).env["OMP_NUM_THREADS"] == "16"
    users = job.child(OMP_NUM_THREADS="1", KMP_AFFINITY="compact").bind(omp=True, **RUN)
    assert users.env["OMP_NUM_THREADS"] == "1" and "overrides --omp" in str(list(users.warnings))
    wider = Program(job.machine).bind(omp=True, near="numa:0", **RUN).child().bind(smt=False, **RUN)
    assert "OMP_PROC_BIND" not in wider.env


def test_omp_does_not_pile_the_threads_of_several_ranks_on_one_core():
    rank = shell(CUDA_VISIBLE_DEVICES="5").rank(1, 16).bind(omp=True, **RUN)
    assert "OMP_PROC_BIND" not in rank.env and [w.code for w in rank.warnings] == ["omp-unset"]


def test_plan_formats(cli, tmp_path):
    file = build(gpus=2, cores_per_node=2).write(tmp_path / "m.tar.gz")
    assert (
        cli("plan", "--from", file, "--format", "pals").out == "--cpu-bind=list:0-1,4-5:2-3,6-7\n"
    )
    options = ("plan", "--from", file, "--omp")
    assert cli(*options, "--json").json["workers"][1]["env"]["OMP_PLACES"] == "{2,6},{3,7}"
    for form in ("table", "numactl"):
        assert "'OMP_PLACES={2,6},{3,7}'" in cli(*options, "--format", form).out
    assert "only CPUs" in cli(*options, "--format", "slurm").err


@pytest.mark.parametrize("seed", range(200))
def test_the_guarantees_hold_under_the_options(seed):
    machine = generate(rng := random.Random(seed))
    size, threads = rng.randint(1, 9), rng.choice([None, 1, 2])
    options = {"map": rng.choice(["cyclic", "block", "closest"]), "threads_per_core": threads}
    options |= {"gpus_per_worker": rng.choice([1, "auto"]), "isolated": True}
    cores = [core & machine.allowed_cpus for core in machine.cores if core & machine.allowed_cpus]
    plain = topomap.plan(machine, size, **options)
    wide = topomap.plan(machine, size, widen="package", **options)
    for plan in (plain, wide):
        assert all(worker.cpus and worker.cpus <= machine.allowed_cpus for worker in plan)
        assert all(len(w.cpus & core) <= (threads or 4) for w in plan for core in cores)
        if size <= len(cores):
            assert all(sum(bool(w.cpus & core) for w in plan) < 2 for core in cores)
    if options["gpus_per_worker"] == "auto":
        assert {name for w in plain for name in w.devices} == {
            d.name for d in machine.catalog.visible
        }
    used = CpuSet().union(*(worker.cpus for worker in wide))
    for before, after in zip(plain, wide, strict=True):
        assert before.cpus <= after.cpus and before.devices == after.devices
        if before.fit == "local":
            near = CpuSet().union(*(machine.device(name).cpus for name in after.devices))
            package = CpuSet().union(*(cpus for cpus in machine.packages if cpus & near))
            assert after.cpus <= package and after.fit in ("local", "package")
            assert all(core & used for core in cores if core <= package)
    if machine.catalog.visible and size > 1:  # ranks that decide alone
        for rank, worker in enumerate(wide):
            (alone,), *_ = decided(machine, rank=rank, size=size, widen="package", **options)
            assert alone.placement == worker
    each = rng.randint(2, 4)
    for widen in (None, "package") if size * each <= len(cores) else ():
        counted = topomap.plan(machine, size, cores_per_worker=each, widen=widen, **options)
        assert {sum(bool(core & w.cpus) for core in cores) for w in counted} == {each}
        assert all(a.cpus.isdisjoint(b.cpus) for a, b in itertools.combinations(counted, 2))


@pytest.mark.parametrize(
    ("shape", "workers", "expected"),
    [
        ({"gpus": 8}, 3, "0,1 2,3 4,5,6,7"),
        ({"gpus": 8}, 5, "0,1 2 3 4,5 6,7"),
        ({"gpus": 8, "packages": 1, "nodes_per_package": 4}, 3, "0,1,2,3 4,5 6,7"),
        ({"gpus": 4, "packages": 4}, 3, "0,1 2 3"),
        ({"gpus": 7, "hide_locality": True}, 2, "0,1,2,3 4,5,6"),
    ],
)
def test_unequal_runs_keep_to_their_packages_and_nodes(shape, workers, expected):
    assert gpus(topomap.plan(build(**shape).load(), workers, gpus_per_worker="auto")) == expected


def test_closest_with_cores_dealt_to_sockets_in_turn():
    machine = build(gpus=8, nodes_per_package=2, cores_per_node=2, threads_per_core=1).load()
    ranks = bound(machine, [CpuSet([4 * (rank % 2) + rank // 2]) for rank in range(8)])
    assert len({rank.placement.devices for rank in ranks}) == 8


def test_omp_in_a_bound_rank_that_sees_only_its_gpu():
    seen = {"mask": CpuSet("0-3"), "found": CpuSet("0-3"), "launcher_mask": CpuSet("0-31")}
    rank = shell(CUDA_VISIBLE_DEVICES="1").rank(1, 8).bind(seen, omp=True, **RUN)
    assert rank.env["OMP_PLACES"] == "{0},{1},{2},{3}"


@pytest.mark.parametrize(("tasks", "devices", "codes"), [(4, 4, []), (5, 1, ["size-unknown"])])
def test_flux_on_several_nodes(tasks, devices, codes):
    flux = shell(FLUX_JOB_SIZE=str(tasks), FLUX_JOB_NNODES="2", FLUX_TASK_LOCAL_ID="1")
    rank = flux.bind(gpus_per_worker="auto")
    assert (len(rank.placement.devices), [w.code for w in rank.warnings]) == (devices, codes)


def test_closest_ignores_a_core_that_strays_into_the_next_socket():
    ranks = bound(build(gpus=2, threads_per_core=1).load(), [CpuSet("15-19"), CpuSet("0-4")])
    assert gpus(rank.placement for rank in ranks) == "1 0"
