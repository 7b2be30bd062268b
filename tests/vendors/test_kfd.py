"""Public KFD trees, grafted onto a built machine."""

import tarfile

import pytest

from tests.helpers import public_file
from topomap.testing import build
from topomap.vendors.amd.kfd import NODES


def grafted(name):
    built = build(cores_per_node=4)
    with tarfile.open(public_file(f"kfd/{name}.tar.gz")) as archive:
        for member in archive:
            if member.isfile() and "/nodes/" in member.name and "/caches/" not in member.name:
                text = archive.extractfile(member).read().decode()
                built.set(f"{NODES}/{member.name.partition('/nodes/')[2]}", text)
    return built.remove("dev").load()


@pytest.mark.parametrize(
    ("name", "gpus", "devices"),
    [("topo-mi210-xgmi-pcie", 8, 8), ("topology-parsing-mi308", 8, 32), ("topo-mi300-cpx", 8, 63)],
)
def test_gpus_and_partitions(name, gpus, devices):
    machine = grafted(name)
    assert len(machine.gpus) == gpus
    assert sum(device.runtime_name is not None for device in machine.devices) == devices


def test_hip_follows_kfd_and_not_pci_order():
    machine = grafted("topo-mi210-xgmi-pcie")
    assert [machine.device(f"hip:{n}").pci.bus for n in range(3)] == [0x63, 0x43, 0x03]
    assert len(machine.inventory.peer_links) == 12  # two hives of four


def test_partitions_are_in_the_function_bits():
    partition = grafted("topology-parsing-mi308").device("hip:9")
    assert (str(partition.pci), partition.name[-2:]) == ("0000:a4:00.0", ".1")
