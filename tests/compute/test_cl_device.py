"""From a worker to its pyopencl device: two real PoCL devices, and the test driver's GPUs."""

import json
import sys

import pyopencl
import pytest

import topomap
from tests.helpers import TOPOMAP, on_built, python, shell, two_gpus
from topomap.testing import build

TWO = {"POCL_DEVICES": "pthread pthread"}
MPIRUN = ("mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", 2)
SAY = """
import os, pyopencl, topomap
def position(device):
    return device.platform.get_devices().index(device)
def say(*values):
    os.write(1, (" ".join(map(str, values)) + "\\n").encode())
"""
UNEDITED = "pyopencl.create_some_context(False).devices[0]"
WAYS = f"{UNEDITED}, topomap.cl_device(), topomap.Workspace().cl_devices[0]"


@pytest.mark.parametrize(
    "launch",
    [
        (TOPOMAP, "run", "--workers", 2, "--devices", "opencl0d0,opencl0d1", "--"),
        (*MPIRUN, TOPOMAP, "run", "--devices", "opencl:all", "--"),
    ],
    ids=["topomap's workers", "MPI"],
)
def test_each_worker_opens_its_own_device(launch):
    code = f"{SAY}say(topomap.current_placement().rank, *map(position, ({WAYS})))"
    lines = shell(*launch, sys.executable, "-c", code, env=TWO).stdout.splitlines()
    assert sorted(lines) == ["0 0 0 0", "1 1 1 1"]


def test_so_do_the_pools_workers(tmp_path):
    (script := tmp_path / "pool.py").write_text(f"""{SAY}
def positions():
    return [position(each) for each in ({WAYS})]
if __name__ == "__main__":
    with topomap.WorkerPool(devices="opencl:all", mp_context="spawn") as pool:
        print(pool.broadcast(positions))""")
    assert json.loads(shell(sys.executable, script, env=TWO).stdout) == [[0] * 3, [1] * 3]


@pytest.mark.parametrize("pin", ["", "topomap.pin()"])
def test_a_rank_with_no_device_takes_its_turn(pin):
    code = f"{SAY}{pin}\nprint([position(topomap.cl_device()), "
    code += "position(topomap.Workspace().cl_devices[0])])"
    assert python(code, env=TWO | {"LOCAL_RANK": "3", "LOCAL_WORLD_SIZE": "4"}) == [1, 1]


def test_a_workspace_does_not_guess_for_a_process_with_no_rank():
    code = f"{SAY}say(position(topomap.cl_device())); topomap.Workspace()"
    result = shell(sys.executable, "-c", code, env=TWO, check=False)
    assert result.stdout == "0\n" and "name a device" in result.stderr


def test_targets_where_opencls_order_is_the_reverse_of_pcis(tmp_path, beside_pocl):
    built = two_gpus()
    addresses = [gpu.pci for gpu in reversed(built.load().gpus)]
    answers = ";".join(f"khr=0:{a.bus}:{a.device}:0" for a in addresses)
    code = f"""{SAY}
machine = topomap.load()
targets = 0, "gpu:1", machine.gpus[0], topomap.plan(machine)[1], "opencl0d0"
say(*(position(topomap.cl_device(each)) for each in targets))
say(*(topomap.Workspace(n).devices[0].name for n in (0, 1)))
topomap.pin("gpu:1")
say(topomap.locate(topomap.cl_device()).name)"""
    command = (*on_built(built, tmp_path), sys.executable, "-c", code)
    result = shell(*command, env=beside_pocl | {"TEST_ICD": answers})
    assert result.stdout.splitlines() == ["1 0 1 0 0", "gpu:0 gpu:1", "gpu:1"]


def test_a_gpu_on_no_pci_bus(beside_pocl):
    def devices(*flags):
        run = (TOPOMAP, "run", "--dry-run", "--json", *flags)
        result = shell(*run, env=beside_pocl | {"TEST_ICD": "mali"})
        return [worker["devices"] for worker in json.loads(result.stdout)["workers"]]

    if topomap.load(opencl=False).gpus:
        pytest.skip("needs a machine with no GPU in sysfs")
    assert devices("--per-gpu") == [["opencl0d0"]]
    assert devices("--workers", 1) == devices() == [[]]


def test_start_up_code_runs_against_a_recording(topomap_machine):
    topomap_machine("example")
    before = topomap.current_binding()
    with topomap.pinned(rank=5, size=8, memory="bind") as placement:
        assert isinstance(topomap.cl_device(), pyopencl.Device)
        with topomap.Workspace() as space:
            assert [device.name for device in space.devices] == ["gpu:5"]
            space.fill(buffer := space.buffer(8), 7)
            pyopencl.enqueue_copy(space.queue, host := space.host_array(8), buffer)
        binding = topomap.current_binding()
        assert (binding.cpus, binding.policy, binding.memory_nodes) == (
            placement.cpus,
            "bind",
            (1,),
        )
    assert host.min() == 7 and topomap.current_binding() == before
    assert str(before.cpus) == "0-255"


def test_a_device_that_the_recording_lacks_is_still_an_error(topomap_machine):
    topomap_machine(build(gpus=2))
    with pytest.raises(topomap.SelectorError):
        topomap.cl_device("gpu:2")


def test_a_driver_that_refuses_a_split_into_one(monkeypatch):
    """Intel's CPU driver does."""

    def refuse(device, request):
        raise pyopencl.RuntimeError("DEVICE_PARTITION_FAILED")

    whole = topomap.cl_device("opencl:cpu")
    monkeypatch.setattr(pyopencl.Device, "create_sub_devices", refuse)
    assert [part.cl_device for part in topomap.subdevices(whole, whole.max_compute_units)] == [
        whole
    ]


@pytest.mark.parametrize(
    ("again", "env"),
    [("smt=False", {}), ("'numa:0'", {}), ("", {"TOPOMAP_DEVICE": "opencl0d0"})],
    ids=["with an option", "with a place", "under an older variable"],
)
def test_a_worker_that_pins_again_keeps_its_device(again, env):
    run = (TOPOMAP, "run", "--workers", 2, "--devices", "opencl:all", "--")
    code = f"{SAY}topomap.pin({again}); say(os.environ['LOCAL_RANK'], *map(position, ({WAYS})))"
    lines = shell(*run, sys.executable, "-c", code, env=TWO | env).stdout.splitlines()
    assert sorted(lines) == ["0 0 0 0", "1 1 1 1"]


def test_ranks_inside_a_run_keep_to_its_devices():
    run = (TOPOMAP, "run", "--near", "opencl0d1", "--", "env", "LOCAL_RANK=0", "LOCAL_WORLD_SIZE=2")
    code = f"{SAY}say(*map(position, ({WAYS})))"
    assert shell(*run, sys.executable, "-c", code, env=TWO).stdout == "1 1 1\n"


@pytest.mark.parametrize("gpus", [0, 2])
def test_a_recording_without_opencls_answers(topomap_machine, gpus):
    topomap_machine(build(gpus=gpus, opencl=False))
    assert topomap.cl_device().type
    topomap.pin(rank=1, size=2)
    assert topomap.locate(topomap.cl_device()).name == ("gpu:1" if gpus else "machine")
