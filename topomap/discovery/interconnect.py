"""The paths between GPUs and NICs. The matrix, NIC matching and `--pick` all go by these."""

import itertools
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from topomap.discovery.topology import Topology
from topomap.model.address import PciAddress
from topomap.model.errors import Notice
from topomap.model.lazy import cached_property
from topomap.model.links import path_limit
from topomap.model.parts import PciDevice, PeerLink
from topomap.model.paths import path_kind

if TYPE_CHECKING:
    import networkx

DIRECT = {"nvlink": "NVLink", "xgmi": "xGMI"}


class Path(NamedTuple):
    """The best path between two PCI devices."""

    kind: str  # NVLink, xGMI, or else as `pcie`
    links: int | None  # how many are bonded: 1 for PCIe
    bandwidth: float | None  # GB/s in one direction, at best
    pcie: str  # one of PATH_KINDS


def path_code(path: Path) -> str:
    """Return the code that `nvidia-smi topo -m` prints for a path, such as NV4 or PIX."""
    return f"NV{path.links or ''}" if path.kind == "NVLink" else path.kind.upper()


class Paths:
    """Finds the path between any two PCI devices, and remembers the way up from each."""

    def __init__(self, machine: Topology) -> None:
        self._machine = machine
        self.route = cache(machine.bus.route)
        self._hops = cache(machine.bus.hops)
        self._best_recorded = cache(self._find_best_recorded)

    def pcie_kind(self, one: PciAddress, other: PciAddress) -> str:
        """Return how far apart two devices are on PCIe, as one of `PATH_KINDS`."""
        return path_kind(self.route(one), self.route(other))

    def between(self, one: PciAddress, other: PciAddress) -> Path:
        """Return the direct link between two devices if they have one, or else the PCIe path."""
        pcie = self.pcie_kind(one, other)
        if link := self._peer_links.get(frozenset((one, other))):
            bandwidth = link.bandwidth / 1000 if link.bandwidth else None
            return Path(kind=DIRECT[link.kind], links=link.width, bandwidth=bandwidth, pcie=pcie)
        return Path(kind=pcie, links=1, bandwidth=self.pcie_bandwidth(one, other), pcie=pcie)

    def pcie_bandwidth(self, one: PciAddress, other: PciAddress) -> float | None:
        """Return the GB/s of the narrowest link below the point where two devices' routes meet."""
        ours, theirs = self._hops(one), self._hops(other)
        shared = {hop.lower for hop in ours} & {hop.lower for hop in theirs}
        if limit := path_limit(hop for hop in (*ours, *theirs) if hop.lower not in shared):
            return limit
        recorded = (self._best_recorded(_model(self.route(end)[0])) for end in (one, other))
        return min(filter(None, recorded), default=None)

    @cached_property
    def _peer_links(self) -> dict[frozenset[PciAddress], PeerLink]:
        return {link.ends: link for link in self._machine.inventory.peer_links}

    def _find_best_recorded(self, model: object) -> float | None:
        """Return the highest bandwidth that an hwloc file gives for any device of a model.

        hwloc keeps a link's speed of the moment, which an idle GPU lowers.
        """
        alike = (pci for pci in self._machine.pci if _model(pci) == model)
        speeds = (self._machine.bus.link(pci.address).recorded_bandwidth for pci in alike)
        return max(filter(None, speeds), default=None)


def _model(device: PciDevice) -> object:
    """Return a value that is equal for devices of the same model."""
    return device.vendor_id, device.device_id, device.class_id


def adapters(machine: Topology) -> dict[PciAddress, str]:
    """Return a name for each PCI network adapter: its RDMA device, or else a live interface."""
    names: dict[PciAddress, str] = {}
    for nic in sorted(machine.bus.nics, key=lambda nic: (nic.port is None, nic.up is False)):
        if not nic.members:
            names.setdefault(nic.addresses[0], nic.name)
    return dict(sorted(names.items()))


def build_interconnect(machine: Topology, paths: Paths) -> "networkx.Graph[str]":
    """Return the graph of `Machine.interconnect`."""
    import networkx  # It is slow to import.

    graph: networkx.Graph[str] = networkx.Graph()
    gpus = {gpu.name: gpu.pci for gpu in machine.gpus if gpu.pci}
    nics = {name: address for address, name in adapters(machine).items()}
    for kind, ends in (("gpu", gpus), ("nic", nics)):
        graph.add_nodes_from((name, {"kind": kind, "pci": pci}) for name, pci in ends.items())
    pairs = (
        *itertools.combinations(gpus.items(), 2),
        *itertools.product(gpus.items(), nics.items()),
    )
    for (name, address), (peer, peer_address) in pairs:
        graph.add_edge(name, peer, **paths.between(address, peer_address)._asdict())
    return graph


def link_warnings(machine: Topology) -> list[Notice]:
    """Return a warning for each vendor whose direct links between GPUs could not be read."""
    causes = (vendor.why_no_links for vendor in machine.inventory.vendors)
    return [Notice("nvlink-unknown", cause) for cause in causes if cause]
