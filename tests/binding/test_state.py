"""What a binding leaves in the environment counts only while it still holds."""

import contextlib
import json
import os

import pytest

import topomap
from tests.decision.jobs import SERVER, Followed, shell
from topomap import CpuSet
from topomap.binding.hook import _topomap_follow
from topomap.discovery.source import starting_cpus
from topomap.environ.state import read_job
from topomap.testing import build, stand_in


@pytest.mark.parametrize(
    ("applied", "found", "expected"),
    [
        ("0-3", "0-63", "0-7"),  # the variables came from a job with a larger cgroup
        ("0-3", "0-5", "0-5"),
        ("0-2", "0-7", "0-3"),  # somebody else has set the mask since
        ("0-3", "junk", "0-3"),
    ],
)
def test_the_mask_that_was_found_counts_only_within_the_cgroup(applied, found, expected):
    built = build().set("proc/self/cgroup", "0::/").set("sys/fs/cgroup/cpuset.cpus", "0-7")
    env = {"TOPOMAP_APPLIED_CPUS": applied, "TOPOMAP_FOUND_CPUS": found}
    assert starting_cpus(CpuSet("0-3"), env, lambda: built.load().source.cgroup_cpus) == CpuSet(
        expected
    )


def test_a_placement_is_stale_under_another_rank(two_cores, monkeypatch):
    with topomap.pinned(rank=0, size=1) as placement:
        assert topomap.current_placement() == placement
        monkeypatch.setenv("LOCAL_RANK", "1")
        monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
        assert topomap.current_placement() is None
        with topomap.pinned() as own:
            assert own.cpus == topomap.plan(two_cores, 2)[1].cpus


def test_a_placement_is_stale_under_another_mask(two_cores):
    first, second = topomap.plan(two_cores, 2)
    with topomap.pinned(rank=0, size=2):
        with topomap.pinned() as kept:
            assert (kept.cpus, kept.applied) == (first.cpus, True)
        os.sched_setaffinity(0, second.cpus)
        with topomap.pinned() as own:
            assert own.cpus == second.cpus


@pytest.mark.parametrize("text", ["", "[]", '{"placement": 1}', '{"placement": {}}'])
def test_a_damaged_placement_is_none(text, monkeypatch):
    monkeypatch.setenv("TOPOMAP_PLACEMENT", text)
    assert topomap.current_placement() is None


def test_the_mask_that_the_kernel_gave_is_recorded(two_cores, monkeypatch):
    first, second = (worker.cpus for worker in topomap.plan(two_cores, 2))
    set_affinity = os.sched_setaffinity
    with pytest.warns(topomap.TopomapWarning, match="the kernel gave"), contextlib.ExitStack() as s:
        with monkeypatch.context() as patch:  # as a cpuset that has just shrunk would
            patch.setattr(os, "sched_setaffinity", lambda pid, _: set_affinity(pid, first))
            placement = s.enter_context(topomap.pinned(f"cpu:{first | second}"))
        state = json.loads(os.environ["TOPOMAP_PLACEMENT"])
        recorded = state["enclosures"][0]["cpus"], os.environ["TOPOMAP_APPLIED_CPUS"]
        assert placement.cpus == topomap.current_placement().cpus == first
        assert recorded == (str(first), str(first))


def damaged(value):
    """A JSON value with each part in turn replaced by something else."""
    yield from (None, 1, -1, 10**15, "x", [], [None], {}, {"a": 1})
    if isinstance(value, dict):
        for key, part in value.items():
            yield {name: each for name, each in value.items() if name != key}
            yield from (value | {key: each} for each in damaged(part))
    elif isinstance(value, list) and value:
        yield from ([each, *value[1:]] for each in damaged(value[0]))


@pytest.mark.filterwarnings("ignore::topomap.TopomapWarning")
@pytest.mark.parametrize("name", ["TOPOMAP_PLACEMENT", "TOPOMAP_FOLLOW"])
def test_damaged_state_never_stops_a_job(name, monkeypatch):
    monkeypatch.setattr(_topomap_follow, "install", lambda: None)
    task = shell(SLURM_LOCALID="1", SLURM_STEP_TASKS_PER_NODE="2", CUDA_VISIBLE_DEVICES="2,3")
    task.env["TOPOMAP_OPTIONS"] = "--no-smt"
    sound = Followed(task, slice=True, cores_per_worker=2, nic=True).env
    machine = SERVER.load(env=sound)
    for text in ("[" * 100_000, *map(json.dumps, damaged(json.loads(sound[name])))):
        with stand_in(machine):
            for options in ({"memory": "bind"}, {"rank": 0, "size": 2}):
                os.environ[name] = text
                with topomap.pinned(**options) as placement:
                    assert placement.applied and set(placement.memory_nodes) <= {0, 1}, text
            topomap.follow()
            assert name == "TOPOMAP_PLACEMENT" or read_job(os.environ), text
