"""Arrays and their pages, on this host's one node. tests/guest has those on several."""

import array
import mmap
import sys

import numpy
import pytest

import topomap
from tests.helpers import shell
from topomap.model.errors import Notices
from topomap.placement.memory import nodes_near
from topomap.testing import build, stand_in

NODE = topomap.load(opencl=False).numa_nodes[0]


@pytest.mark.parametrize("shape", [5, numpy.int64(5), (2, 3), [0, 4], (), numpy.array([700, 9])])
@pytest.mark.parametrize("dtype", ["u1", complex, "M8[s]", [("a", "i2"), ("b", "f8")]])
def test_it_is_an_ordinary_zeroed_array(shape, dtype):
    made, plain = topomap.host_array(shape, dtype, near=NODE), numpy.zeros(shape, dtype)
    assert (made.shape, made.dtype, made.tobytes()) == (plain.shape, plain.dtype, plain.tobytes())
    assert made.flags.writeable and made.flags.aligned
    assert topomap.memory_location(made) == ({NODE.id: made.nbytes} if made.size else {})


def test_its_policy_ends_with_it():
    def policies():
        with open("/proc/self/numa_maps") as maps:
            return maps.read().count(" prefer")

    view = topomap.host_array(1 << 20)[5:]
    assert policies() == 1
    del view
    topomap.move_memory(numpy.ones(1 << 20), NODE)
    assert policies() == 0


@pytest.mark.parametrize(
    ("call", "error", "says"),
    [
        pytest.param(
            lambda: topomap.host_array(3, object),
            TypeError,
            "Python objects",
            id="an array of objects",
        ),
        pytest.param(
            lambda: topomap.host_array((-1, -2)), ValueError, "negative", id="a negative shape"
        ),
        pytest.param(
            lambda: topomap.host_array(2.5), TypeError, "integer", id="a fractional shape"
        ),
        pytest.param(lambda: topomap.host_array(1 << 60), MemoryError, "bytes", id="too large"),
        pytest.param(
            lambda: topomap.host_array(1, near="numa:99"),
            topomap.SelectorError,
            "NUMA nodes are",
            id="no such node",
        ),
        pytest.param(
            lambda: topomap.memory_location(numpy.ones(9)[::2]),
            ValueError,
            "not contiguous",
            id="a strided array",
        ),
        pytest.param(
            lambda: topomap.memory_location(memoryview(bytes(9))[::2]),
            ValueError,
            "not contiguous",
            id="a strided view",
        ),
        pytest.param(
            lambda: topomap.move_memory([1], NODE), TypeError, "bytes-like", id="no buffer"
        ),
    ],
)
def test_bad_arguments(call, error, says):
    with pytest.raises(error, match=says):
        call()


@pytest.mark.parametrize(
    "buffer",
    [b"x" * 9000, bytearray(b"x" * 9000), array.array("h", [1] * 4500), numpy.ones((5, 15, 15)).T],
    ids=type,
)
def test_any_contiguous_buffer(buffer):
    assert topomap.memory_location(buffer) == topomap.move_memory(buffer, NODE) == {NODE.id: 9000}


def test_only_pages_that_exist_count():
    mapping = mmap.mmap(-1, 1 << 30, mmap.MAP_PRIVATE)
    mapping.madvise(mmap.MADV_NOHUGEPAGE)
    mapping[0] = mapping[-1] = 1 + mapping[1 << 20]
    assert topomap.move_memory(mapping, NODE) == {NODE.id: 2 * mmap.PAGESIZE}
    mapping.close()  # No view of it is left.


@pytest.mark.large
def test_tensors():
    import torch

    tensor = torch.ones(2, 3, 50, 50, dtype=torch.bfloat16, requires_grad=True)
    for each in (tensor, tensor.to(memory_format=torch.channels_last), tensor.mT):
        assert topomap.move_memory(each, NODE) == {NODE.id: 30000}
    for each in (tensor[:, 1], torch.ones(1, device="meta"), torch.ones(1).expand(9)):
        with pytest.raises(ValueError, match=r"not contiguous|is on meta"):
            topomap.memory_location(each)


def test_where_the_kernels_calls_are_refused(drivers):
    code = """import topomap
array = topomap.host_array(9999); print(array.sum())
with topomap.Workspace("opencl:cpu") as space: space.host_array(9)
for call in (topomap.memory_location, lambda array: topomap.move_memory(array, "numa:0")):
    try: call(array)
    except topomap.BindError as error: print(error)"""
    result = shell(drivers / "no-mempolicy", sys.executable, "-c", code)
    assert result.stdout.startswith("0\n") and result.stdout.count("seccomp profile") == 2
    assert result.stderr.count("first touch") == 1 and "SYS_NICE" in result.stderr


SERVER = build(gpus=4, nodes_per_package=2, opencl=False)


@pytest.mark.parametrize(
    ("near", "nodes"),
    [("gpu:3", (3,)), ("package:1", (2, 3)), ("gpu:0, NUMA:2", (0, 2)), ("core:0", (0,))],
)
def test_which_nodes_are_near(near, nodes):
    assert nodes_near(SERVER.load(), [near], notices := Notices()) == nodes and not list(notices)


def test_unknown_locality_and_forbidden_nodes_are_said():
    hidden = build(gpus=2, hide_locality=True, opencl=False).load()
    assert nodes_near(hidden, ["gpu:1"], notices := Notices()) == (0, 1)
    assert [notice.code for notice in notices] == ["locality-unknown"]
    confined = topomap.Machine(SERVER.load().source._replace(nodes=frozenset([0, 2])))
    assert nodes_near(confined, ["gpu:3"], notices := Notices()) == (2,)
    assert [notice.code for notice in notices] == ["memory-policy"]


def test_a_stand_in_places_nothing():
    with stand_in(SERVER):
        topomap.move_memory(array := topomap.host_array(9999, near="gpu:3"), "gpu:2")
        assert array.shape == (9999,)
        with pytest.raises(topomap.SelectorError):
            topomap.host_array(1, near="gpu:4")


def test_odd_shapes_and_buffers():
    array = numpy.ones((64, 64), order="F")
    assert topomap.memory_location(memoryview(array)) == topomap.memory_location(array)
    with pytest.raises(TypeError):
        topomap.host_array([[1, 2], [3, 4]])
    with topomap.Workspace("opencl:cpu") as space:
        assert space.host_array((0, 3)).shape == (0, 3)
        with pytest.raises(TypeError, match="pointers"):
            space.host_array(3, object)
