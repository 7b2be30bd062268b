"""Damage each file in turn: the result is right, warned of, or a clear error."""

import errno
import random

import pytest

import topomap
from tests.helpers import PCI, hwloc_xml, sampled
from topomap.discovery.load import from_source
from topomap.discovery.source import open_tree
from topomap.formats.archive import read_archive
from topomap.health.doctor import report
from topomap.sysfs.tree import Folder
from topomap.testing import build
from topomap.views.documents import machine_document
from topomap.views.matrix import build_matrix
from topomap.views.terminal_tree import tree_text

PARTS = 4  # Each test damages every fourth file.
GARBAGE = [b"\xff\xfe\0junk", b"-7 x\n", b"9" * 5000, b"0-99999999999\n", b"\x1b[31m: \n"]


def answer(tree):
    machine = from_source(open_tree(tree, "damaged"))
    for view in (machine_document, tree_text, hwloc_xml, report, build_matrix):
        view(machine)
    topomap.plan(machine, nic=True)
    return {(d.name, d.pci, d.runtime_name, d.cpus) for d in machine.devices}, machine.warnings


@pytest.mark.parametrize("part", sampled(range(PARTS)))
@pytest.mark.parametrize("vendor", ["nvidia", "amd"])
@pytest.mark.parametrize("damage", ["delete", "empty", "garble", "forbid"])
def test_each_file(vendor, damage, part, tmp_path):
    rng = random.Random(7)
    built = build(cores_per_node=1, gpus=2, vendor=vendor, opencl=False)
    topomap.record(tmp_path / "r.tar.gz", built.load(env={"CUDA_VISIBLE_DEVICES": "1"}))
    tree = read_archive((tmp_path / "r.tar.gz").read_bytes(), "r")
    truth, warnings = answer(tree)
    assert len(truth) == 2 and not warnings
    for number, (path, data) in enumerate(sorted(tree.files.items())):
        garbage = rng.choice(GARBAGE)
        if number % PARTS != part:
            continue
        if damage == "delete":
            tree.remove(path)
        elif damage == "forbid":
            tree.add_unreadable(path, errno.EACCES)
        else:
            tree.add_file(path, b"" if damage == "empty" else garbage)
        try:
            found, warnings = answer(tree)
            assert found == truth or warnings, path
            # Whatever is lost, no GPU is put near the other one's CPUs.
            near = {pci: cpus for _, pci, _, cpus in truth}
            assert all(near[pci] <= cpus for _, pci, _, cpus in found), path
        except topomap.FormatError as error:
            assert path == "topomap.json" and path in str(error)
        tree.unreadable.clear()
        tree.add_file(path, data)


def test_a_device_removed_in_mid_scan(tmp_path, monkeypatch):
    root = build(cores_per_node=1, gpus=2, opencl=False).write(tmp_path / "m")
    link, read = root / PCI / "0000:23:00.0", Folder.read
    folder, hidden = link.resolve(), tmp_path / "gone"
    for moment in range(0, 120, 3):
        reads = iter(range(10**6))

        def read_then_remove(self, path, moment=moment, reads=reads):
            if next(reads) == moment:
                folder.rename(hidden)
            return read(self, path)

        monkeypatch.setattr(Folder, "read", read_then_remove)
        machine = topomap.load(root)
        machine_document(machine)
        first, second = topomap.plan(machine, nic=True)
        assert str(first.cpus) == "0,2"
        assert str(second.cpus) == "1,3" or machine.warnings
        hidden.rename(folder)
