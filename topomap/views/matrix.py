"""Device-to-device paths, as `nvidia-smi topo -m` shows them."""

from typing import NamedTuple

from topomap.discovery.interconnect import adapters, path_code
from topomap.discovery.machine import Machine
from topomap.model.device import Device
from topomap.views.outline import brief
from topomap.views.text import numbers, table

_LEGEND = {
    "NV": "NV#   # bonded NVLinks",
    "XGMI": "XGMI  AMD's Infinity Fabric",
    "PIX": "PIX   at most one PCIe switch",
    "PXB": "PXB   several switches, no host bridge",
    "PHB": "PHB   through one host bridge",
    "NODE": "NODE  between host bridges of one NUMA node",
    "SYS": "SYS   between NUMA nodes",
    "?": "?     NODE or SYS: locality is unknown",
}


_Grid = dict[str, dict[str, str]]  # A code from the legend, by the names of a row and a column.


class Matrix(NamedTuple):
    """All that `topomap matrix` shows."""

    gpus: list[Device]
    nics: dict[str, str]  # The address of each NIC, by its name.
    paths: _Grid  # From each GPU to each GPU and NIC.
    pcie_paths: _Grid  # The same paths, as they would be without NVLink and xGMI.
    distances: dict[str, dict[str, int]]  # Between the NUMA nodes that have CPUs or memory.


def build_matrix(machine: Machine) -> Matrix:
    """Return the paths from a machine's GPUs to its GPUs and NICs, and its nodes' distances."""
    gpus = list(machine.gpus)
    nics = adapters(machine)
    rows = {gpu.name: gpu.pci for gpu in gpus if gpu.pci}
    columns = rows | {name: address for address, name in nics.items()}
    paths: _Grid = {row: {} for row in rows}
    pcie_paths: _Grid = {row: {} for row in rows}
    for row, start in rows.items():
        for column, end in columns.items():
            path = machine.paths.between(start, end)
            paths[row][column] = "X" if row == column else path_code(path)
            pcie_paths[row][column] = "X" if row == column else path.pcie
    return Matrix(
        gpus=gpus,
        nics={name: str(address) for address, name in nics.items()},
        paths=paths,
        pcie_paths=pcie_paths,
        distances=_distances(machine),
    )


def _distances(machine: Machine) -> dict[str, dict[str, int]]:
    nodes = [n for n in machine.numa_nodes if n.distances and (n.cpus or n.memory_kind != "none")]
    distances = {}
    for node in nodes:
        known = [other.id for other in nodes if other.id in node.distances]
        distances[f"numa:{node.id}"] = {f"numa:{other}": node.distances[other] for other in known}
    return distances


def matrix_text(matrix: Matrix) -> str:
    """Return the paths as text, followed by the distances if there are several nodes."""
    nodes = matrix.distances
    if len(nodes) < 2:
        return _paths_text(matrix)
    rows = [[name, *(row.get(other, "?") for other in nodes)] for name, row in nodes.items()]
    header = ["DISTANCE", *(name.removeprefix("numa:") for name in nodes)]
    return f"{_paths_text(matrix)}\n\n{table(header, rows)}"


def _paths_text(matrix: Matrix) -> str:
    """Return the table of paths, the table of the GPUs' places, and a legend."""
    if not matrix.gpus:
        return "No GPU found."
    names = [gpu.name for gpu in matrix.gpus]
    rows = [[name, *(matrix.paths[name][other] for other in names)] for name in names]
    nics_by_paths: dict[tuple[str, ...], list[str]] = {}  # NICs with the same paths share a row.
    for nic in matrix.nics:
        nics_by_paths.setdefault(tuple(matrix.paths[name][nic] for name in names), []).append(nic)
    rows += [[brief(nics), *codes] for codes, nics in nics_by_paths.items()]
    parts = [table(["", *names], rows), _places_table(matrix.gpus)]
    used = {cell.rstrip("0123456789") for row in rows for cell in row[1:]}
    if legend := [text for code, text in _LEGEND.items() if code in used]:
        parts.append("\n".join(legend))
    return "\n\n".join(parts)


def _places_table(gpus: list[Device]) -> str:
    """Return a table with one row for all the GPUs that have the same node and nearby CPUs."""
    names_by_place: dict[tuple[str, str], list[str]] = {}
    for gpu in gpus:
        cpus = "unknown" if gpu.locality == "unknown" else str(gpu.cpus or "offline")
        names_by_place.setdefault((numbers(gpu.numa_nodes, "?"), cpus), []).append(gpu.name)
    rows = [(" ".join(names), nodes, cpus) for (nodes, cpus), names in names_by_place.items()]
    return table(("GPU", "NODE", "NEARBY CPUS"), rows)
