"""The fixtures, used as another project would use them."""

import os

import pytest

import topomap
from tests.helpers import SERVER
from topomap import load
from topomap.testing import build, stand_in


def test_load_gives_the_chosen_machine(topomap_machine, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")  # the laptop's own
    topomap_machine(SERVER)
    assert len(topomap.plan(load())) == 8
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5")
    assert load().device("cuda:0").name == "gpu:5"


def test_bindings_are_noted_and_not_applied(topomap_machine, topomap_bindings, monkeypatch):
    before = os.sched_getaffinity(0)
    topomap_machine(build(gpus=8))
    monkeypatch.setenv("LOCAL_RANK", "5")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    placement = topomap.pin(memory="bind", slice=True)
    assert (str(placement.cpus), placement.applied) == ("20-23,52-55", True)
    assert topomap_bindings == [placement] and os.sched_getaffinity(0) == before


def test_a_pool_is_noted_too(topomap_machine, topomap_bindings):
    topomap_machine(build(gpus=2))
    with topomap.WorkerPool(mp_context="spawn") as pool:
        assert pool.broadcast(os.sched_getaffinity, 0) == [os.sched_getaffinity(0)] * 2
    assert [placement.devices for placement in topomap_bindings] == [("gpu:0",), ("gpu:1",)]


def test_the_stand_in_does_not_outlast_its_test():
    assert load().is_live


def test_a_bad_description():
    with pytest.raises(ValueError, match="nodes of GPUs"):
        build(gpus=[2])


def test_nothing_that_a_binding_exported_outlasts_the_stand_in():
    before = dict(os.environ)
    with stand_in(build(gpus=2)):
        topomap.pin(nic=True)
        assert "UCX_NET_DEVICES" in os.environ
    assert dict(os.environ) == before


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("name", "value"), [("OMP_NUM_THREADS", "640"), ("OMP_PLACES", "{999}")])
def test_the_developers_own_thread_variables_do_not_count(name, value, monkeypatch):
    monkeypatch.setenv(name, value)
    with stand_in("example"):
        assert topomap.pin(rank=5, size=8).threads == 16 and name not in os.environ
    assert os.environ[name] == value


@pytest.mark.parametrize("withheld", [["gpu:0"], [2], [-1]])
def test_only_gpus_that_exist_can_be_withheld(withheld):
    with pytest.raises(ValueError, match="of which there are 2"):
        build(gpus=2, withheld=withheld)


def test_a_reason_gives_one_thread_count():
    pod = build(gpus=4).set("proc/self/cgroup", "0::/").set("sys/fs/cgroup/cpu.max", "8000 1000")
    with stand_in(pod.load(env={"LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "4"})):
        assert topomap.pin().reason.endswith("near gpu:1; 2 threads under a CPU quota of 8")
