"""The paths between GPUs and NICs. The matrix, NIC matching and `--pick` all go by these."""

from __future__ import annotations

import itertools
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from topomap.model.address import PciAddress
from topomap.model.errors import Notice
from topomap.model.links import path_limit
from topomap.model.parts import PciDevice
from topomap.model.paths import path_kind

if TYPE_CHECKING:
    import networkx

    from topomap.discovery.machine import Machine

DIRECT = {"nvlink": "NVLink", "xgmi": "xGMI"}


class Path(NamedTuple):
    kind: str  # NVLink, xGMI, or else as `pcie`
    links: int | None  # how many are bonded: 1 for PCIe
    bandwidth: float | None  # GB/s in one direction, at best
    pcie: str  # one of PATH_KINDS


def path_code(path: Path) -> str:
    """As `nvidia-smi topo -m` writes it."""
    return f"NV{path.links or ''}" if path.kind == "NVLink" else path.kind.upper()


class Paths:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self.route, self._hops = cache(machine.bus.route), cache(machine.bus.hops)
        self._peers = cache(lambda: {link.ends: link for link in machine.inventory.peer_links})
        self._recorded = cache(self._best_recorded)

    def pcie_kind(self, one: PciAddress, other: PciAddress) -> str:
        return path_kind(self.route(one), self.route(other))

    def between(self, one: PciAddress, other: PciAddress) -> Path:
        pcie = self.pcie_kind(one, other)
        if link := self._peers().get(frozenset((one, other))):
            bandwidth = link.bandwidth / 1000 if link.bandwidth else None
            return Path(DIRECT[link.kind], link.width, bandwidth, pcie)
        return Path(pcie, 1, self.pcie_bandwidth(one, other), pcie)

    def pcie_bandwidth(self, one: PciAddress, other: PciAddress) -> float | None:
        """That of the narrowest link below where their paths meet."""
        ours, theirs = self._hops(one), self._hops(other)
        shared = {hop.lower for hop in ours} & {hop.lower for hop in theirs}
        limit = path_limit(hop for hop in (*ours, *theirs) if hop.lower not in shared)
        recorded = (self._recorded(_model(self.route(end)[0])) for end in (one, other))
        return limit or min(filter(None, recorded), default=None)

    def _best_recorded(self, model: object) -> float | None:
        """hwloc keeps a link's speed of the moment, which an idle GPU lowers."""
        alike = (pci for pci in self._machine.pci if _model(pci) == model)
        speeds = (self._machine.link(pci.address).recorded_bandwidth for pci in alike)
        return max(filter(None, speeds), default=None)


def _model(device: PciDevice) -> object:
    return device.vendor_id, device.device_id, device.class_id


def adapters(machine: Machine) -> dict[PciAddress, str]:
    """One name for each network device on the PCI bus: its RDMA device, else a live interface."""
    names: dict[PciAddress, str] = {}
    for nic in sorted(machine.bus.nics, key=lambda nic: (nic.port is None, nic.up is False)):
        if not nic.members:
            names.setdefault(nic.addresses[0], nic.name)
    return dict(sorted(names.items()))


def build_interconnect(machine: Machine) -> networkx.Graph[str]:
    import networkx

    graph: networkx.Graph[str] = networkx.Graph()
    gpus = {gpu.name: gpu.pci for gpu in machine.gpus if gpu.pci}
    nics = {name: address for address, name in adapters(machine).items()}
    for kind, ends in (("gpu", gpus), ("nic", nics)):
        graph.add_nodes_from((name, {"kind": kind, "pci": pci}) for name, pci in ends.items())
    pairs = (
        *itertools.combinations(gpus.items(), 2),
        *itertools.product(gpus.items(), nics.items()),
    )
    for (one, a), (other, b) in pairs:
        graph.add_edge(one, other, **machine.paths.between(a, b)._asdict())
    return graph


def link_warnings(machine: Machine) -> list[Notice]:
    causes = (vendor.why_no_links for vendor in machine.inventory.vendors)
    return [Notice("nvlink-unknown", cause) for cause in causes if cause]
