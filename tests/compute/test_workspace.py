"""Real kernels, on PoCL."""

import json
import os
import re
import sys

import numpy
import pyopencl as cl
import pytest

import topomap
from tests.compute.kernels import DOUBLE, doubled
from tests.helpers import TOPOMAP, python, shell
from topomap import Workspace


def test_a_kernel_from_a_file(tmp_path):
    (tmp_path / "factor.h").write_text("#define FACTOR 2\n")
    source = '\ufeff#include "factor.h"\r\n' + DOUBLE.replace("2", "FACTOR")
    (tmp_path / "k.cl").write_text(source)
    with Workspace("opencl:cpu", save_sources=tmp_path / "saved") as space:
        space.build_file(tmp_path / "k.cl")
        assert doubled(space, space.queue)
    assert ["twice" in path.read_text() for path in (tmp_path / "saved").iterdir()] == [True]


@pytest.mark.parametrize("size", [1, 127, 129, 5_000_003])
def test_fill(size):
    with Workspace("opencl:cpu") as space:
        buffer, host = space.buffer(size), space.host_array(size)
        space.fill(buffer, 0xA7)
        cl.enqueue_copy(space.queue, host, buffer)
    assert host.shape == (size,) and (host == 0xA7).all()


def test_errors_carry_opencls_names():
    with Workspace("opencl:cpu") as space:
        with pytest.raises(topomap.BuildError) as failure:
            space.build("kernel void k() { first_typo; second_typo; }")
        assert "first_typo" in failure.value.log and "second_typo" in str(failure.value)
        assert failure.value.name == "CL_BUILD_PROGRAM_FAILURE"
        with pytest.raises(topomap.OpenCLError, match="CL_INVALID_BUFFER_SIZE"):
            space.buffer(0)
        space.build(DOUBLE)
        with pytest.raises(topomap.OpenCLError, match=r"CL_INVALID_KERNEL_NAME.*twice"):
            space.kernel("thrice")


def test_everything_is_finished_and_released_after_an_exception(two_cores):
    with pytest.raises(KeyError), Workspace("opencl:cpu", pin=True) as space:
        assert space.placement.applied
        space.build(DOUBLE)
        buffer = space.buffer(1 << 24)
        event = space.kernel("twice")(space.queue, (1 << 22,), None, buffer)
        raise KeyError
    assert event.command_execution_status == cl.command_execution_status.COMPLETE
    assert topomap.current_placement() is None
    with pytest.raises(cl.LogicError, match="double-unref"):
        buffer.release()
    with pytest.raises(topomap.OpenCLError, match="closed"):
        space.buffer(1)


TWO_DEVICES = """
import json, topomap
from tests.compute.kernels import DOUBLE, doubled
with topomap.Workspace() as space:
    space.build(DOUBLE)
    print(json.dumps([doubled(space, queue) for queue in space.queues]))
"""


def test_two_devices_in_one_context_from_the_environment():
    # PoCL calls this driver "pthread" up to version 3, and "cpu" after.
    name = "pthread" if "pthread" in topomap.load().device("opencl:cpu").model else "cpu"
    env = {"POCL_DEVICES": f"{name} {name}"}
    assert python(TWO_DEVICES, env=env | {"TOPOMAP_DEVICE": "opencl0d0,opencl0d1"}) == [True, True]
    with pytest.raises(AssertionError, match=r"name a device.*opencl0d0 .*opencl0d1 "):
        python(TWO_DEVICES, env=env)


def test_devices_of_different_platforms(beside_pocl):
    env = beside_pocl | {"TEST_ICD": "x"}
    with pytest.raises(AssertionError, match="different platforms"):
        python(TWO_DEVICES, env=env | {"TOPOMAP_DEVICE": "opencl0d0,opencl:cpu"})


@pytest.mark.parametrize(("by", "method"), [(1, "equally"), ([1], "counts"), ("NUMA", "equally")])
def test_sub_devices(two_cores, by, method):
    parts = topomap.subdevices("opencl:cpu", by)
    assert {(part.method, part.cpus) for part in parts} == {(method, None)}  # PoCL does not say
    assert topomap.locate(parts[-1].cl_device).kind == "cpu"
    context = cl.Context([parts[0].cl_device])
    for thing in (parts[0], context, cl.CommandQueue(context)):
        assert topomap.locate(thing) == topomap.locate(parts[0].cl_device)
    with Workspace(parts[-1]) as space:
        space.build(DOUBLE)
        assert doubled(space, space.queue)


@pytest.mark.parametrize("by", [0, 10**6, [], "l9"])
def test_impossible_partitions(by):
    with pytest.raises(topomap.PlanError):
        topomap.subdevices(by=by)


def test_info_agrees_with_clinfo():
    env = {"POCL_MEMORY_LIMIT": "1"}  # else PoCL's figure follows the free memory
    platforms = json.loads(shell(TOPOMAP, "info", "--json", env=env).stdout)["platforms"]
    raw = shell(
        "clinfo",
        "--raw",
        env=env | {"OCL_ICD_VENDORS": os.environ.get("OCL_ICD_VENDORS", "/etc/OpenCL/vendors")},
    ).stdout
    blocks = re.split(r"^\[\w+/\d+\]\s+(?=CL_DEVICE_NAME )", raw, flags=re.MULTILINE)[1:]
    devices = [device for platform in platforms for device in platform["devices"]]
    assert len(blocks) == len(devices) > 0
    for block, device in zip(blocks, devices, strict=True):
        theirs = dict(re.findall(r"\b(CL_\w+) +(.*)", block)[::-1])
        theirs["CL_DEVICE_QUEUE_PROPERTIES"] = (
            theirs.get("CL_DEVICE_QUEUE_PROPERTIES") or theirs["CL_DEVICE_QUEUE_ON_HOST_PROPERTIES"]
        )
        # clinfo leaves out what it thinks cannot apply, and names a few otherwise.
        common = {name: value for name, value in device["properties"].items() if name in theirs}
        assert len(common) >= 85
        for name, value in common.items():
            if isinstance(value, bool):
                value = f"CL_{str(value).upper()}"
            words = map(str, value) if isinstance(value, list) else str(value).split()
            expected = (
                hex(value) if name.endswith(("VENDOR_ID", "NUMERIC_VERSION")) else " ".join(words)
            )
            found = " ".join(theirs.get(name, "").replace("CL_NONE", "").split())
            if name.endswith(("DOUBLE_FP_CONFIG", "HALF_FP_CONFIG")):  # clinfo hides this bit
                expected = expected.removesuffix(" CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT")
            expected = expected.replace("CL_NONE", "")
            assert found.replace(" | ", " ") == expected.replace(" | ", " "), name


def test_info_prints_packed_numbers_in_hex(cli):
    text = cli("info", "opencl:cpu", "--verbose").out
    assert re.search(r"CL_DEVICE_NUMERIC_VERSION = 0xc0\w{4}\n", text)
    assert re.search(r"CL_DEVICE_MAX_COMPUTE_UNITS = [1-9]\d*\n", text)


def test_a_refused_property_is_absent(drivers):
    env = {"OCL_ICD_VENDORS": str(drivers / "libtesticd.so"), "TEST_ICD": "x"}
    assert re.search(r"Compute units +absent", shell(TOPOMAP, "info", "--verbose", env=env).stdout)
    (platform,) = json.loads(shell(TOPOMAP, "info", "--json", env=env).stdout)["platforms"]
    assert "CL_DEVICE_MAX_COMPUTE_UNITS" not in platform["devices"][0]["properties"]


def test_a_fraction_is_no_byte_and_an_array_is_copied_in_c_order():
    array = numpy.asfortranarray(numpy.arange(6, dtype=numpy.uint8).reshape(2, 3))
    with topomap.Workspace("opencl:cpu") as space:
        buffer, host = space.buffer(array), space.host_array(6)
        with pytest.raises(ValueError, match="whole number"):
            space.fill(buffer, 1.5)
        cl.enqueue_copy(space.queue, host, buffer)
    assert list(host) == list(range(6))


def test_a_context_with_two_devices_cannot_be_located():
    code = "import pyopencl as cl, topomap; topomap.locate(cl.Context(dev_type=cl.device_type.CPU))"
    result = shell(sys.executable, "-c", code, env={"POCL_DEVICES": "basic pthread"}, check=False)
    assert "the context has 2 devices" in result.stderr
