"""Which pages `pin PID --migrate` asks the kernel to move."""

import os

from tests.helpers import NODE
from topomap.processes import move
from topomap.testing import build, stand_in


def test_gpu_memory_stays_where_it_is(cli, monkeypatch):
    built = build(gpus=2, opencl=False)
    for node in (2, 3):  # neither has CPUs, and only the first is a GPU's
        built.set(f"{NODE}/node{node}/cpulist", "")
        built.set(f"{NODE}/node{node}/meminfo", f"Node {node} MemTotal: 1048576 kB")
    built.set(f"proc/driver/nvidia/gpus/{built.load().gpus[0].pci}/numa_status", "Node: 2")
    kinds = [node.memory_kind for node in built.load().numa_nodes]
    assert kinds == ["ordinary", "ordinary", "gpu", "special"]

    calls = []

    def migrate_pages(pid, sources, targets):
        calls.append((pid, set(sources), set(targets)))
        return 0

    monkeypatch.setattr(move, "migrate_pages", migrate_pages)
    monkeypatch.setattr(move, "bind_process", lambda pid, cpus: cpus)
    with stand_in(built):
        cli("pin", os.getpid(), "--near", "gpu:0", "--migrate")
    assert calls == [(os.getpid(), {1, 3}, {0})]
