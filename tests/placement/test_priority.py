"""`--priority-cores`, on built Xeons."""

import pytest

import topomap
from tests.decision.jobs import Program
from tests.helpers import CPU
from topomap.health.doctor import report
from topomap.testing import build


def xeon(model="6776P", rating=46, cores=64):
    built = build(gpus=2, cores_per_node=cores, opencl=False)
    built.set("proc/cpuinfo", f"processor\t: 0\nmodel name\t: Intel(R) Xeon(R) {model}")
    return built.set(f"{CPU}/cpu0/acpi_cppc/highest_perf", str(rating))


def planned(machine, **options):
    plan = topomap.plan(machine, priority_cores=True, smt=False, **options)
    return str(plan[0].cpus), [each.code for each in plan.warnings]


MODELS = {
    "a 6776P": (("6776P", 46, 64), "0-1,16-17,32-33,48-49"),
    "a 6962P": (("6962P", 44, 72), "0-1,18-19,36-37,54-55"),
    "turned off": (("6776P", 39, 64), None),
    "another model's rating": (("6776P", 44, 64), None),
    "an unknown model": (("6767P", 46, 64), None),
}


@pytest.mark.parametrize(("shape", "cpus"), MODELS.values(), ids=MODELS)
def test_they_are_known_by_the_model(shape, cpus, tmp_path):
    topomap.record(tmp_path / "r", xeon(*shape).load())
    machine = topomap.load(tmp_path / "r")
    assert planned(machine) == ((cpus, []) if cpus else ("0-63", ["no-priority-cores"]))
    assert [f.code for f in report(machine)[0] if "trial" in f.fix] == ["priority-cores"] * bool(
        cpus
    )
    assert len(topomap.plan(machine, p_cores=True)[0].cpus) == 2 * shape[2]


def test_another_numbering_of_cpus_gets_no_guess():
    built = xeon()
    for cpus in ("0-1", "128-129"):  # as where a core's threads have consecutive numbers
        for cpu in topomap.CpuSet(cpus):
            built.remove(f"{CPU}/cpu{cpu}/topology").set(
                f"{CPU}/cpu{cpu}/topology/core_cpus_list", cpus
            )
    assert "no-priority-cores" in planned(built.load())[1]


def test_a_rank_is_told_how_they_are_known():
    rank = Program(xeon().load()).rank(1, 2).bind(priority_cores=True)
    assert (rank.placement.threads, list(rank.warnings)) == (8, [])
    assert rank.placement.reason.endswith("known by the processor's model, Xeon 6776P")
    assert planned(xeon().load(allowed_cpus="2-9,66-73")) == ("2-9", ["no-priority-cores"])


def test_a_package_without_any_keeps_its_workers_near():
    plan = topomap.plan(xeon().load(allowed_cpus="0-63,66-79"), priority_cores=True)
    assert [str(each.cpus) for each in plan] == ["0-1,16-17,32-33,48-49", "66-79"]
    assert [each.code for each in plan.warnings] == ["no-priority-cores"]


def test_an_override_file_names_them(tmp_path):
    (file := tmp_path / "o.toml").write_text('Priority-Cores = "3,5,70"')
    topomap.record(tmp_path / "r", machine := xeon().load(locality=file))
    assert planned(machine) == planned(topomap.load(tmp_path / "r")) == ("3,5", [])
    assert str(topomap.plan(machine, priority_cores=True)[1].cpus) == "70,198"
    file.write_text('[devices]\npriority_cores = "3"')
    with pytest.raises(topomap.FormatError, match="must come before"):
        xeon().load(locality=file)
