"""Checks the PCIe paths of GPUs and of their NICs, and what GPUDirect needs of them."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from topomap.decision.nics import network_of
from topomap.discovery.machine import Machine
from topomap.health.findings import NOT_RECORDED, Card, Finding, Unchecked, cards_of, listed
from topomap.model.address import PciAddress
from topomap.model.errors import listing
from topomap.model.links import Hop
from topomap.model.network import HPC
from topomap.model.parts import pcie_bandwidth
from topomap.sysfs.health import ACS_REDIRECTS

# virtio, QEMU, Hyper-V, VMware and Xen; and the two chipsets that QEMU and the clouds imitate.
_VIRTUAL_VENDORS = (0x1AF4, 0x1B36, 0x1414, 0x15AD, 0x5853)
_VIRTUAL_CHIPSETS = ((0x8086, 0x1237), (0x8086, 0x29C0))
_RESEAT = "reseat the card or its riser, and check the slot's bifurcation in firmware"

T = TypeVar("T")
Route = tuple[Card, ...]  # a GPU; or a GPU, and a GPU or NIC that it exchanges data with


def check_paths(machine: Machine) -> Iterator[Finding | Unchecked]:
    paths = _Paths(machine)
    for check in (paths.links, paths.slots, paths.errors, paths.ports, paths.peer_traffic):
        yield from check() if paths.gpus else ()


def error_counts(machine: Machine) -> dict[PciAddress, dict[str, int]]:
    """Those of every port and card on the paths of the GPUs and their NICs, where it has any."""
    counts = {address: machine.health.errors(address) for address in _Paths(machine).passing}
    return {address: kinds for address, kinds in counts.items() if kinds}


def is_virtual(machine: Machine) -> bool:
    return machine.health.has_hypervisor or any(
        pci.vendor_id in _VIRTUAL_VENDORS or (pci.vendor_id, pci.device_id) in _VIRTUAL_CHIPSETS
        for pci in machine.pci
    )


def idling_links(machine: Machine) -> set[PciAddress]:
    """The lower ends of the links that an idle GPU slows: its own, and any within a card."""
    ends = set()
    for gpu in (gpu for gpu in machine.gpus if gpu.pci):
        makers = vendor.bridge_ids if (vendor := machine.inventory.vendor_of(gpu)) else ()
        for depth, hop in enumerate(machine.bus.hops(gpu.pci)):
            if depth and machine.bus.device(hop.lower).vendor_id not in makers:
                break
            ends.add(hop.lower)
    return ends


def is_down(machine: Machine, address: PciAddress) -> bool:
    """An integrated GPU or a virtual function is silent too, but has no link to lose."""
    own, above = machine.hardware.link(address), machine.bus.device(address).parent
    if not own.silent or machine.hardware.physical_function(address):
        return False
    return bool(own.max_speed or (above and machine.hardware.link(above).max_speed))


def _finding(code: str, severity: str, what: str, routes: Iterable[Route], fix: str) -> Finding:
    cards = tuple(dict.fromkeys(itertools.chain(*routes)))
    others = [card for card in cards if str(card) not in what]
    evidence = f"{what}; it affects {listed(others, 8)}" if others else what
    return Finding(code, severity, evidence, fix, cards)


class _Paths:
    def __init__(self, machine: Machine) -> None:
        self._machine, self._cards = machine, cards_of(machine)
        on_bus = (gpu.pci for gpu in machine.gpus if gpu.pci in machine.hardware.pci_classes)
        self.gpus = [self._cards[address] for address in on_bus if address]
        self._network, self._is_bare = network_of(machine), not is_virtual(machine)
        self._nics = [
            (gpu, nic, self._cards[address])
            for gpu in self.gpus
            for nic in self._network.of_gpu(gpu.address)
            for address in nic.addresses
        ]
        self._absent = "not shown here" if machine.is_live else NOT_RECORDED
        self._routes: list[Route] = [(gpu,) for gpu in self.gpus]
        # A VM makes up the figures of a NIC's link.
        self._routes += [(gpu, card) for gpu, _, card in self._nics if self._is_bare]
        self._users = self._by_part(machine.bus.hops)
        self.passing = self._by_part(lambda end: [d.address for d in machine.bus.upstream(end)])

    def _by_part(self, parts_above: Callable[[PciAddress], Iterable[T]]) -> dict[T, list[Route]]:
        """The routes that pass each link or port. Where a GPU's own does, NICs' are left out."""
        users: dict[T, list[Route]] = {}
        for route in self._routes:
            for part in parts_above(route[-1].address):
                own = users.setdefault(part, [])
                if not own or len(own[0]) == len(route):
                    own.append(route)
        return users

    def _named(self, address: PciAddress) -> str:
        return str(self._cards.get(address, address))

    def links(self) -> Iterator[Finding | Unchecked]:
        bus, idling = self._machine.bus, idling_links(self._machine)
        ends = dict.fromkeys(route[-1] for route in self._routes)
        gone = [card for card in ends if is_down(self._machine, card.address)]
        for card in gone:
            what = f"{card} has fallen off the bus: its link reads Unknown and x63"
            fix = "look for its errors in dmesg, and power-cycle the machine"
            yield _finding("link-down", "error", what, self.passing[card.address], fix)
        owners = {bus.hops(card.address)[0]: card for card in ends}
        unread: list[Card] = []
        for hop, routes in self._users.items():
            link, name = hop.below, f"the link of {owners.get(hop, hop.lower)}"
            if not (link.width and link.max_width and hop.above.max_width):
                unread += [r[-1] for r in routes if hop.upper and r[-1] not in gone]
            elif (hop.width or 0) < (hop.possible_width or 0):
                what = f"{name} runs at x{link.width}, though both ends allow x{hop.possible_width}"
                severity = "info" if self._is_ample(hop) else "error"
                yield _finding("link-narrow", severity, what, routes, _RESEAT)
            best = hop.possible_speed if link.max_speed and hop.above.max_speed else None
            if link.speed and best and link.speed < best and hop.lower not in idling:
                what = f"{name} runs at {link.speed:g} GT/s, though both ends allow {best:g}"
                fix = "check the slot's speed in firmware, then reseat the card or its cable"
                yield _finding("link-slow", "info", what, routes, fix)
        unread += [gpu for gpu in self.gpus if not bus.hops(gpu.address)[0].upper]
        if unread:
            names = listed(dict.fromkeys(unread), 3)
            yield Unchecked("link-narrow", f"an end is asleep or gives no width, for {names}")
        if resting := [card for hop, card in owners.items() if hop.is_resting]:
            reason = f"{listed(resting, 3)} may have dropped lanes to save power; look under load"
            yield Unchecked("link-narrow", reason)

    def _is_ample(self, hop: Hop) -> bool:
        """Boards give a slow Ethernet chip fewer lanes than it could take, and lose nothing."""
        own = [nic for _, nic, card in self._nics if card.address == hop.lower]
        rates = [nic.rate for nic in own if nic.rate and nic.kind not in HPC]
        return len(rates) == len(own) > 0 and 8 * (hop.below.bandwidth or 0) >= 2 * max(rates)

    def slots(self) -> Iterator[Finding]:
        for gpu in self.gpus:
            own, *upstream = self._machine.bus.hops(gpu.address)
            for hop in upstream:
                # A USB4 or Thunderbolt tunnel claims the lowest speed, whatever it carries.
                if hop.possible_speed == 2.5 and self._machine.health.is_removable(hop.lower):
                    continue
                if own.capacity and hop.capacity and hop.capacity < 0.9 * own.capacity:
                    evidence = (
                        f"the link of {gpu} allows {own.capacity:.0f} GB/s, but the one above "
                        f"{hop.lower} only {hop.capacity:.0f} GB/s"
                    )
                    fix = "move the GPU, or its switch, to a faster slot"
                    yield Finding("link-bottleneck", "warning", evidence, fix, (gpu,))
            best = pcie_bandwidth(own.below.max_speed, own.below.max_width)
            if best and own.capacity and own.capacity < 0.9 * best:
                slot = f"its slot allows {own.capacity:.0f} GB/s"
                evidence = f"{gpu} can do {best:.0f} GB/s, but {slot}"
                fix = "use a faster slot, if the machine has one"
                yield Finding("slot-limited", "info", evidence, fix, (gpu,))

    def errors(self) -> Iterator[Finding | Unchecked]:
        counts = {address: self._machine.health.errors(address) or {} for address in self.passing}
        for address, kinds in counts.items():
            if found := {kind: count for kind, count in kinds.items() if count}:
                numbers = listing([f"{count} {kind}" for kind, count in found.items()])
                what = f"{self._named(address)} has counted {numbers} PCIe error(s) since boot"
                fix = "if the counts grow, look in dmesg, and reseat or replace the card"
                finding = _finding("pcie-errors", "info", what, self.passing[address], fix)
                yield finding._replace(is_harmless=list(found) == ["correctable"])
        if not any(counts.values()):
            yield Unchecked("pcie-errors", self._absent)

    def ports(self) -> Iterator[Finding | Unchecked]:
        adapters = [nic for nic in self._machine.bus.nics if nic.kind in HPC and nic.is_named]
        dead: dict[Card, list[Route]] = {}
        for gpu in self.gpus if adapters else ():
            far = {nic: self._network.distance(gpu.address, nic.addresses[0]) for nic in adapters}
            least = min(far.values())
            nearest = [nic for nic in adapters if far[nic] == least]
            if all(nic.up is False for nic in nearest):
                for card in (self._cards[nic.addresses[0]] for nic in nearest):
                    dead.setdefault(card, []).append((gpu, card))
            elif not any(nic.up for nic in nearest):
                yield Unchecked("rdma-port-down", self._absent)
        for card, routes in dead.items():
            what = f"{card}, the nearest adapter, has no active port"
            fix = "check its cable, its switch port and the subnet manager, unless it is unused"
            yield _finding("rdma-port-down", "info", what, routes, fix)

    def peer_traffic(self) -> Iterator[Finding | Unchecked]:
        """A VM needs both ACS and translation."""
        if not self._is_bare:
            return
        machine = self._machine
        linked = {link.ends for link in machine.inventory.peer_links}
        peers = (
            *itertools.combinations(self.gpus, 2),
            *((g, c) for g, n, c in self._nics if n.kind in HPC),
        )
        pairs = {
            (a, b): (a.address, b.address)
            for a, b in peers
            if frozenset((a.address, b.address)) not in linked
        }

        crossed: dict[PciAddress, list[Route]] = {}
        for route, (a, b) in pairs.items():
            if machine.paths.pcie_kind(a, b) in ("PIX", "PXB"):
                ours, theirs = (
                    {d.address for d in machine.bus.upstream(end)[1:]} for end in (a, b)
                )
                for port in (ours ^ theirs) - {a, b}:
                    crossed.setdefault(port, []).append(route)
        controls = {port: machine.health.acs_control(port) for port in sorted(crossed)}
        if ports := [port for port, word in controls.items() if (word or 0) & ACS_REDIRECTS]:
            what = f"ACS on {listing(list(map(str, ports)), 4)} sends peer traffic through the root"
            fix = "unless the machine runs VMs, turn ACS off in firmware, or with setpci"
            routes = (route for port in ports for route in crossed[port])
            yield _finding("acs-redirect", "info", what, routes, fix)
        if None in controls.values():
            reason = "it takes root, and ports that are awake" if machine.is_live else self._absent
            yield Unchecked("acs-redirect", reason)

        domains = {end: machine.health.iommu(end) for ends in pairs.values() for end in ends}
        translated = {end for end, kind in domains.items() if kind in ("DMA", "DMA-FQ")}
        if affected := [route for route, ends in pairs.items() if translated.intersection(ends)]:
            what = "the IOMMU translates addresses, which sends peer traffic through the root"
            fix = "boot with iommu.passthrough=1, unless the machine's maker advises against it"
            yield _finding("iommu-translated", "info", what, affected, fix)
        if None in domains.values():
            yield Unchecked("iommu-translated", self._absent)
