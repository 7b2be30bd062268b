"""What a binding leaves in the environment counts only while it still holds."""

import contextlib
import json
import os

import pytest

import topomap
from topomap import CpuSet
from topomap.discovery.source import starting_cpus
from topomap.testing import build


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
        recorded = state["holders"][0]["cpus"], os.environ["TOPOMAP_APPLIED_CPUS"]
        assert placement.cpus == topomap.current_placement().cpus == first
        assert recorded == (str(first), str(first))
