"""Isolation reads back: under the exported variables, exactly the worker's devices are visible."""

import random

import pytest

import topomap
from tests.deciding import decided
from tests.helpers import PCI, numbered, public_file
from topomap.testing import build

LISTS = {
    "nvidia": ["CUDA_VISIBLE_DEVICES"],
    "amd": ["ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"],
    "intel": ["ZE_AFFINITY_MASK"],
}


def generate(rng):
    """A machine, and variables that each narrow what those before them leave."""
    vendor, gpus = rng.choice(list(LISTS)), rng.randint(1, 5)
    built = build(
        cores_per_node=2,
        threads_per_core=1,
        gpus=gpus,
        vendor=vendor,
        partitions=rng.choice([1, 1, 2, 4] if vendor != "intel" else [1, 2]),
        withheld=rng.sample(range(gpus), rng.randint(0, gpus - 1)),
        opencl=False,
    )
    env = {}
    if vendor == "intel":
        env["ZE_FLAT_DEVICE_HIERARCHY"] = rng.choice([None, "FLAT", "COMBINED", "COMPOSITE"])
    for name in (name for name in LISTS[vendor] if rng.random() < 0.5):
        machine = built.load(env=env)
        devices = machine.catalog.visible
        chosen = rng.sample(range(len(devices)), rng.randint(1, len(devices)))
        if devices[0].uuid and (not devices[0].parent or vendor == "nvidia"):
            is_mig = bool(devices[0].parent)
            entries = [devices[n].uuid for n in chosen] if is_mig or rng.random() < 0.5 else chosen
        elif env.get("ZE_FLAT_DEVICE_HIERARCHY") == "COMPOSITE":
            entries = [f"{n}{rng.choice(['', '.0'])}" for n in chosen]
        else:
            entries = chosen
        env[name] = ",".join(map(str, entries))
    return built, env


@pytest.mark.parametrize("seed", range(300))
def test_isolation_reads_back(seed):
    rng = random.Random(seed)
    built, env = generate(rng)
    machine = built.load(env=env)
    count = len(machine.catalog.visible)
    each = (
        1 if machine.gpus[0].uuid and machine.catalog.visible[0].parent else rng.randint(1, count)
    )
    request = {"role": "workers", "size": rng.randint(1, 4), "gpus_per_worker": each}
    bindings, warnings, *_ = decided(machine, isolate=True, **request)
    assert "not-isolated" not in [warning.code for warning in warnings]
    for placement, _, variables, *_ in bindings:
        after = built.load(env=env | variables)
        runtime = after.catalog.vendor.runtime
        assert not after.warnings and len(after.catalog.visible) == each
        assert tuple(after.device(f"{runtime}:{n}").name for n in placement.device_indices) == (
            placement.devices
        )
        if runtime == "hip":  # as Ray and vLLM require
            assert after.env["HIP_VISIBLE_DEVICES"] == ",".join(map(str, range(each)))
            assert after.env.get("CUDA_VISIBLE_DEVICES") in (None, after.env["HIP_VISIBLE_DEVICES"])


def isolated(built, env=None, **request):
    bindings, warnings, *_ = decided(built.load(env=env), isolate=True, **request)
    lists = [b.variables.get("CUDA_VISIBLE_DEVICES") for b in bindings]
    return lists, [b.binds for b in bindings], "not-isolated" in [w.code for w in warnings]


def mixed():
    return build(cores_per_node=2, gpus=3, opencl=False).set(f"{PCI}/0000:13:00.0/device", "0x1eb8")


def test_where_the_order_is_uncertain_workers_get_uuids_and_can_be_pinned():
    uuids = [gpu.uuid for gpu in mixed().load().gpus]
    assert isolated(mixed(), role="workers") == (uuids, [True] * 3, False)
    assert isolated(mixed(), near="gpu:2") == (uuids[2:], [True], False)


def test_where_the_set_is_uncertain_workers_get_the_users_own_entries():
    env = {"CUDA_VISIBLE_DEVICES": "2,0"}
    assert isolated(mixed(), env, role="workers") == (["2", "0"], [False] * 2, False)


def test_nothing_is_exported_on_a_guess():
    assert isolated(mixed(), near="cuda:1") == ([None], [False], True)
    assert isolated(mixed().remove("proc/driver"), near="gpu:1") == ([None], [True], True)
    assert isolated(build(gpus=2), {"CUDA_VISIBLE_DEVICES": "0"}, near="gpu:1")[::2] == (
        [None],
        True,
    )


def test_a_gpu_that_is_named_twice_is_listed_once():
    # A repeat would stop CUDA.
    assert isolated(build(gpus=2), devices="gpu:1,cuda:1")[0] == ["1"]


@pytest.mark.parametrize(
    ("hierarchy", "near", "mask", "devices"),
    [("FLAT", "gpu:1", "2,3", ["1.0", "1.1"]), ("COMPOSITE", "gpu:1.1", "1.1", ["1.1"])],
)
def test_a_card_or_a_tile_that_is_no_device_of_its_own(hierarchy, near, mask, devices):
    built, env = (
        build(gpus=2, vendor="intel", partitions=2),
        {"ZE_FLAT_DEVICE_HIERARCHY": hierarchy},
    )
    (binding,) = decided(built.load(env=env), near=near, isolate=True).bindings
    assert binding.variables["ZE_AFFINITY_MASK"] == mask
    assert numbered(built.load(env=env | binding.variables)) == devices


def test_amd_goes_by_uuid_where_kfd_is_in_doubt():
    def exported(partitions):
        built = build(gpus=3, vendor="amd", partitions=partitions, opencl=False)
        built.set("sys/class/kfd/kfd/topology/nodes/1/properties", "junk")
        near = "gpu:2.1" if partitions > 1 else "gpu:2"
        return decided(built.load(), near=near, isolate=True).bindings[0].variables

    assert exported(1)["ROCR_VISIBLE_DEVICES"] == "GPU-a200000000000000"
    assert "ROCR_VISIBLE_DEVICES" not in exported(2)


def test_a_gpu_that_the_users_list_may_not_include_is_not_revealed():
    assert isolated(mixed(), {"CUDA_VISIBLE_DEVICES": "1"}, near="gpu:1")[::2] == ([None], True)
    machine = topomap.load(
        public_file("built/nvidia-and-radeon.tar.gz"),
        env={"HIP_VISIBLE_DEVICES": "0", "CUDA_VISIBLE_DEVICES": ""},
    )
    variables = decided(machine, near="hip:0", isolate=True).bindings[0].variables
    assert "ROCR_VISIBLE_DEVICES" in variables and "CUDA_VISIBLE_DEVICES" not in variables


@pytest.mark.parametrize("listed", [None, 1])
def test_mig_instances_that_cuda_does_not_list_go_by_uuid(listed):
    source = build(gpus=2, partitions=2).load().source
    nvml, cuda = source.answers
    answers = (nvml, cuda._replace(data=cuda.data[:listed])) if listed else (nvml,)
    machine = topomap.Machine(source._replace(answers=answers))
    instances = [device for device in machine.devices if device.parent]
    request = {"role": "workers", "devices": instances if listed else None}
    bindings = decided(machine, isolate=True, **request).bindings
    assert [b.variables["CUDA_VISIBLE_DEVICES"] for b in bindings] == [d.uuid for d in instances]
