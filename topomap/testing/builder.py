"""Builds the sysfs of a machine that does not exist."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from topomap.discovery.load import from_source
from topomap.discovery.machine import Machine
from topomap.discovery.source import open_tree
from topomap.formats.whole_files import write_file
from topomap.model.arguments import plain
from topomap.model.cpuset import CpuSet
from topomap.sysfs.tree import MemoryTree
from topomap.testing.devices import add_devices
from topomap.testing.drivers import MAKES, DeviceOptions
from topomap.testing.processors import add_processors


class BuiltMachine:
    """The files of a machine that `build` has made. Change any of them to model a quirk.

    >>> built = build(gpus=2)
    >>> [gpu.name for gpu in built.load().gpus]
    ['gpu:0', 'gpu:1']
    """

    def __init__(self, tree: MemoryTree) -> None:
        self._tree = tree

    def set(self, path: str, text: str) -> BuiltMachine:
        """Write a file, and return this built machine so that calls can be chained.

        >>> build().set("sys/devices/system/cpu/online", "0-61").load().offline_cpus
        CpuSet('62-63')
        """
        self._tree.add_file(self._tree.resolve(path.strip("/")), f"{text}\n".encode())
        return self

    def remove(self, path: str) -> BuiltMachine:
        """Remove a file, a link or a folder, and return this built machine.

        >>> build(gpus=1).remove("dev/nvidia0").load().gpus[0].withheld
        True
        """
        folder, _, name = path.strip("/").rpartition("/")
        self._tree.remove(f"{self._tree.resolve(folder)}/{name}".lstrip("/"))
        return self

    def load(
        self,
        *,
        locality: str | os.PathLike[str] | None = None,
        allowed_cpus: CpuSet | str | Iterable[int] | None = None,
        env: Mapping[str, str | None] | None = None,
    ) -> Machine:
        """Return the `Machine` that `topomap.load(path)` would, without writing to the disk.

        >>> build().load(allowed_cpus="0-3").allowed_cpus
        CpuSet('0-3')
        """
        return from_source(open_tree(self._tree, "the built machine"), locality, allowed_cpus, env)

    def write(self, path: str | os.PathLike[str]) -> Path:
        """Save the machine as a recording for --from, and return the path.

        The recording is an archive if the name ends in .tar.gz, and otherwise a new folder.

            build(gpus=8).write("server.tar.gz")
        """
        root = Path(path)
        tree = self._tree
        if root.name.endswith(".tar.gz"):
            from topomap.formats.archive import write_archive  # It brings in tarfile.

            write_file(str(root), write_archive(tree))
            return root
        for folder in sorted(tree.folders):
            (root / folder).mkdir(parents=True, exist_ok=True)
        for name, data in tree.files.items():
            (root / name).write_bytes(data)
        for name, target in tree.links.items():
            (root / name).symlink_to(target)
        return root


def build(
    *,
    packages: int = 2,
    nodes_per_package: int = 1,
    cores_per_node: int = 16,
    threads_per_core: int = 2,
    l3_per_node: int = 1,
    gpus: int | Sequence[int] = 0,
    vendor: str = "nvidia",
    gpus_per_switch: int = 2,
    nics_per_switch: int = 1,
    partitions: int = 1,
    domain_per_gpu: bool = False,
    hide_locality: bool = False,
    withheld: Iterable[int] = (),
    other_devices: int = 0,
    opencl: bool = True,
) -> BuiltMachine:
    """Return a `BuiltMachine` made from a short description.

    CPUs are numbered as on x86: the first threads of all the cores come first.

    gpus             how many, spread evenly over the nodes; or the node of each
    vendor           "nvidia", "amd" or "intel"
    partitions       of each GPU: MIG instances, AMD's partitions or Intel's tiles
    domain_per_gpu   each GPU has a PCI domain, and the same bus, as on MI300A
    hide_locality    devices have no node, as in many VMs
    withheld         the numbers of the GPUs that a container was not given
    other_devices    dull PCI functions to add
    opencl           include the answers that the vendor's OpenCL driver would give

    >>> build(gpus=8).load().device("cuda:4").cpus
    CpuSet('16-31,48-63')
    """
    counts = (packages, nodes_per_package, cores_per_node, threads_per_core, l3_per_node)
    if min(*counts, gpus_per_switch, partitions) < 1 or cores_per_node % l3_per_node:
        raise ValueError("counts start at 1, and l3_per_node must divide cores_per_node")
    vendor = vendor.strip().lower()
    if vendor not in MAKES:
        raise ValueError(f"vendor is one of {', '.join(MAKES)}, not {vendor!r}")
    tree = MemoryTree()
    nodes = add_processors(
        tree,
        packages=packages,
        nodes_per_package=nodes_per_package,
        cores_per_node=cores_per_node,
        threads_per_core=threads_per_core,
        l3_per_node=l3_per_node,
    )
    gpu_nodes = _gpu_nodes(plain(gpus), len(nodes))
    withheld = frozenset(withheld)
    if not withheld <= set(range(len(gpu_nodes))):
        raise ValueError(f"withheld takes the numbers of GPUs, of which there are {len(gpu_nodes)}")
    options = DeviceOptions(
        vendor=vendor,
        gpus_per_switch=gpus_per_switch,
        nics_per_switch=nics_per_switch,
        partitions=partitions,
        domain_per_gpu=domain_per_gpu,
        hide_locality=hide_locality,
        withheld=withheld,
        other_devices=other_devices,
        opencl=opencl,
    )
    add_devices(tree, nodes, gpu_nodes, options)
    return BuiltMachine(tree)


def _gpu_nodes(gpus: int | Sequence[int], node_count: int) -> list[int]:
    """Return the NUMA node of each GPU, from the `gpus` argument of `build`."""
    if isinstance(gpus, int):
        return [gpu * node_count // gpus for gpu in range(gpus)]
    nodes = list(gpus)
    if not set(nodes) <= set(range(node_count)):
        raise ValueError(f"the nodes of GPUs must be from 0 to {node_count - 1}")
    return nodes
