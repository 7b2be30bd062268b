import pickle

import networkx
import pytest

import topomap
from tests.helpers import AMD_SERVER, SERVER, VM, load_once


def test_one_identity_under_every_name():
    machine = load_once(SERVER)
    gpu = machine.device("gpu:5")
    names = ["cuda:5", " CUDA:5 ", "opencl0d5", "0000:34:00.0", "34:00.0", "00000000:34:00.0"]
    for name in [*names, "card5", gpu.uuid, gpu.uuid.upper(), gpu.uuid[:8].lower()]:
        assert machine.device(name) == gpu
    copy = pickle.loads(pickle.dumps(gpu))
    assert (copy, copy.aliases) == (gpu, ("cuda:5", "opencl0d5", "card5"))


@pytest.mark.parametrize(
    ("selector", "cpus"),
    [
        ("cpu:7", "7"),
        ("core:5", "5,133"),
        ("l3:2", "16-23,144-151"),
        ("numa:1", "64-127,192-255"),
        ("package:0", "0-63,128-191"),
        ("MLX5_4", "64-127,192-255"),
    ],
)
def test_other_selectors(selector, cpus):
    assert str(load_once(SERVER).device(selector).cpus) == cpus


@pytest.mark.parametrize(
    ("path", "selector", "cause"),
    [
        pytest.param(SERVER, "0", "cuda:0", id="a bare number"),
        pytest.param(SERVER, "gpu:8", "gpu:7", id="past the last GPU"),
        pytest.param(SERVER, "hip:0", "no AMD GPU", id="another vendor"),
        pytest.param(SERVER, "GPU-a", "more of the UUID", id="an ambiguous UUID"),
        pytest.param(SERVER, "numa:2", "0 and 1", id="past the last node"),
        pytest.param(SERVER, "core:128", "core:127", id="past the last core"),
        pytest.param(SERVER, "opencl:cpu", "opencl0d0", id="no OpenCL CPU"),
        pytest.param(SERVER, "ff:00.0", "nothing is at", id="an empty address"),
        pytest.param(SERVER, "", "selectors look like", id="empty"),
        pytest.param(AMD_SERVER, "02:00.0", "add the domain", id="no PCI domain"),
    ],
)
def test_errors_name_the_cause(path, selector, cause):
    with pytest.raises(topomap.SelectorError, match=cause):
        load_once(path).device(selector)


def test_graph_links_an_opencl_device_to_its_node_and_cores():
    machine = load_once(SERVER)
    graph = machine.graph
    wiring = graph.edge_subgraph((a, b) for a, b, k in graph.edges(data="kind") if k != "near")
    path = networkx.shortest_path(wiring, "opencl0d4", "numa:1")
    kinds = [graph.nodes[name]["kind"] for name in path]
    assert kinds == ["opencl", "pci", "bridge", "bridge", "bridge", "root", "numa"]
    near = {name for name, edge in graph["opencl0d4"].items() if edge["kind"] == "near"}
    assert near == {f"core:{n}" for n in range(64, 128)}
    assert networkx.is_connected(graph)
    assert all(machine.device(name).cpus for name in graph)


def test_graph_claims_nothing_where_locality_is_unknown():
    kinds = {kind for _, _, kind in load_once(VM).graph.edges(data="kind")}
    assert kinds == {"contains", "pci", "is"}
