"""Accelerators that are no GPUs."""

import pytest

import topomap
from tests.health.fleet import with_device
from tests.helpers import public_file
from topomap.testing import build


def test_trainium():
    machine = topomap.load(public_file("sites/trn1.32xl-topo.xml"))
    assert [d.name for d in machine.select("accel:all")] == [f"accel:{n}" for n in range(16)]


@pytest.mark.parametrize("gpus", [0, 2])
def test_they_come_after_those_that_their_class_reveals(gpus):
    built = build(gpus=gpus, other_devices=4, opencl=False)
    with_device(built, "0000:01:00.0", 0xFF0000, vendor="0x1ae0", device="0x0027")
    with_device(built, "0000:02:00.0", 0x088000, vendor="0x1d0f", device="0x7364")
    with_device(built, "0000:03:00.0", 0x088000, vendor="0x1d0f", device="0x8250")
    machine = with_device(built, "0000:04:00.0", 0x120000).load()
    assert [machine.device(f"accel:{n}").pci.bus for n in range(3)] == [4, 1, 2]
    assert [d.pci.bus for d in machine.devices if d.kind == "accelerator"] == [4, 1, 2]
    assert len(machine.select("accel:all")) == 3


def test_each_has_a_slice():
    machine = topomap.load(public_file("built/ascend.tar.gz"))
    slices = [str(topomap.plan(machine, slice=True, devices=f"accel:{n}")[0].cpus) for n in (2, 3)]
    assert slices == ["48-59", "60-71"]


def test_another_makers_accelerator_takes_no_slice():
    built = with_device(build(gpus=0, threads_per_core=1), "0000:01:00.0", 0x120000)
    machine = with_device(built, "0000:02:00.0", 0x0B4000, vendor="0x177d").load()
    assert topomap.plan(machine, slice=True, devices="accel:0")[0].cpus == machine.cpus_near(
        "numa:0"
    )
