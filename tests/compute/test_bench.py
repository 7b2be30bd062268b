import random

import pytest

import topomap
from tests.helpers import SERVER, VM, load_once
from topomap.compute.bench import METRICS, Result, judge
from topomap.views.bench import bench_text, suggestion


def simulated(speeds, noise, seed=0, rounds=5):
    rng = random.Random(seed)
    return {
        node: {m: [rng.gauss(speed, speed * noise) for _ in range(rounds)] for m in METRICS}
        for node, speed in enumerate(speeds)
    }


def test_it_measures_pocl(cli):
    (device,) = cli("bench", "opencl:cpu", "--size", 1, "--rounds", 2, "--json").json["devices"]
    for metric in METRICS:
        figures = device["nodes"][0][metric]
        assert 0 < figures["min"] <= figures["median"] <= figures["max"]
    assert device["verdict"] in ("one-node", "cannot-tell")


@pytest.mark.parametrize(
    ("path", "speeds", "noise", "verdict"),
    [
        pytest.param(VM, [35, 50], 0.01, ("suggests", 1), id="one node is faster"),
        pytest.param(VM, [49, 50], 0.001, ("cannot-tell", None), id="too small a gap"),
        pytest.param(VM, [45, 50], 0.15, ("cannot-tell", None), id="too much noise"),
        pytest.param(VM, [35, 50, 50], 0.01, ("cannot-tell", None), id="two nodes tie"),
        pytest.param(SERVER, [50, 35], 0.01, ("agrees", 0), id="as the firmware says"),
        pytest.param(SERVER, [35, 50], 0.01, ("contradicts", 1), id="against the firmware"),
    ],
)
def test_verdicts_on_simulated_timings(path, speeds, noise, verdict):
    assert judge(load_once(path).gpus[0], simulated(speeds, noise)) == verdict


def test_noise_alone_suggests_nothing():
    gpu = load_once(VM).gpus[0]
    for seed in range(300):
        assert judge(gpu, simulated([50, 50], 0.1, seed)) == ("cannot-tell", None)
    assert judge(gpu, simulated([35, 50], 0, rounds=2))[0] == "cannot-tell"
    assert judge(gpu, simulated([35, 50], 0), everywhere=False)[0] == "cannot-tell"


def test_the_suggestion_is_a_working_override(tmp_path):
    gpu, samples = load_once(VM).gpus[0], simulated([35, 50], 0.01)
    results = [Result(gpu, samples, 63.0, *judge(gpu, samples))]
    assert suggestion(results).strip() in bench_text(results)
    (tmp_path / "o.toml").write_text(suggestion(results))
    assert topomap.load(VM, locality=tmp_path / "o.toml").gpus[0].numa_nodes == (1,)
