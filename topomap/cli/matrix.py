"""Show the path between each GPU and each other GPU and NIC, in the terms of
`nvidia-smi topo -m`, and the distances between NUMA nodes.

examples:
  topomap matrix
  topomap matrix --json --from example
"""

import argparse

from topomap.cli.common import add_machine_arguments, finish, load_machine
from topomap.cli.parser import Parser
from topomap.discovery.interconnect import link_warnings
from topomap.discovery.warnings import warnings_so_far
from topomap.views.documents import locality_document
from topomap.views.matrix import build_matrix, matrix_text


def add_arguments(parser: Parser) -> None:
    add_machine_arguments(parser)


def main(args: argparse.Namespace) -> int:
    machine = load_machine(args)
    matrix = build_matrix(machine)
    document = {
        "gpus": [{"name": gpu.name, **locality_document(gpu)} for gpu in matrix.gpus],
        "nics": [{"name": name, "pci": address} for name, address in matrix.nics.items()],
        "paths": matrix.paths,
        "pcie_paths": matrix.pcie_paths,
        "numa_distances": matrix.distances,
    }
    return finish(
        document if args.json else matrix_text(matrix),
        warnings_so_far(machine),
        link_warnings(machine),
    )
