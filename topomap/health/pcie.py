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
_LOWEST_SPEED = 2.5  # In GT/s.

T = TypeVar("T")
Route = tuple[Card, ...]  # A GPU alone; or a GPU, and a GPU or NIC that it exchanges data with.


def check_paths(machine: Machine) -> Iterator[Finding | Unchecked]:
    """Yield what is wrong on the PCIe paths of the GPUs and of their NICs."""
    paths = _Paths(machine)
    if not paths.gpus:
        return
    yield from paths.check_links()
    yield from paths.check_slots()
    yield from paths.check_errors()
    yield from paths.check_rdma_ports()
    yield from paths.check_peer_traffic()


def error_counts(machine: Machine) -> dict[PciAddress, dict[str, int]]:
    """Return the PCIe error counters, by kind, on the paths of the GPUs and their NICs.

    A port or a card that has no counters is left out.
    """
    addresses = _Paths(machine).routes_through
    counts = {address: machine.health.errors(address) for address in addresses}
    return {address: kinds for address, kinds in counts.items() if kinds}


def is_virtual(machine: Machine) -> bool:
    """Return whether the machine is a VM, by its processor's flags or by its PCI devices."""
    return machine.health.has_hypervisor or any(
        pci.vendor_id in _VIRTUAL_VENDORS or (pci.vendor_id, pci.device_id) in _VIRTUAL_CHIPSETS
        for pci in machine.pci
    )


def idling_links(machine: Machine) -> set[PciAddress]:
    """Return the lower ends of the links that an idle GPU slows: its own, and any in its card."""
    ends = set()
    for gpu in machine.gpus:
        if not gpu.pci:
            continue
        vendor = machine.inventory.vendor_of(gpu)
        own_bridge_ids = vendor.bridge_ids if vendor else ()
        for depth, hop in enumerate(machine.bus.hops(gpu.pci)):
            if depth and machine.bus.device(hop.lower).vendor_id not in own_bridge_ids:
                break
            ends.add(hop.lower)
    return ends


def is_down(machine: Machine, address: PciAddress) -> bool:
    """Return whether a device has fallen off the bus, so that its link gives no answer.

    The link of an integrated GPU or a virtual function is silent too, but they have none to lose.
    """
    link = machine.hardware.link(address)
    parent = machine.bus.device(address).parent
    if not link.silent or machine.hardware.physical_function(address):
        return False
    return bool(link.max_speed or (parent and machine.hardware.link(parent).max_speed))


def _finding(*, code: str, severity: str, what: str, routes: Iterable[Route], fix: str) -> Finding:
    """Return a finding that affects the cards on `routes`, and names any that `what` does not."""
    cards = tuple(dict.fromkeys(itertools.chain(*routes)))
    others = [card for card in cards if str(card) not in what]
    evidence = f"{what}; it affects {listed(others, 8)}" if others else what
    return Finding(code=code, severity=severity, evidence=evidence, fix=fix, cards=cards)


class _Paths:
    """The routes of a machine's GPUs and of their NICs, and the checks of what is on them."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._cards = cards_of(machine)
        on_bus = (gpu.pci for gpu in machine.gpus if gpu.pci in machine.hardware.pci_classes)
        self.gpus = [self._cards[address] for address in on_bus if address]
        self._network = network_of(machine)
        self._is_vm = is_virtual(machine)
        # Each GPU's card, with a NIC that the GPU uses and that NIC's card.
        self._nics = [
            (gpu, nic, self._cards[address])
            for gpu in self.gpus
            for nic in self._network.of_gpu(gpu.address)
            for address in nic.addresses
        ]
        self._why_unchecked = (
            "this machine's /sys does not show it" if machine.is_live else NOT_RECORDED
        )
        self._routes: list[Route] = [(gpu,) for gpu in self.gpus]
        if not self._is_vm:  # A VM makes up the figures of a NIC's link.
            self._routes += [(gpu, card) for gpu, _, card in self._nics]
        self._routes_over = self._routes_by_part(machine.bus.hops)
        self.routes_through = self._routes_by_part(
            lambda end: [device.address for device in machine.bus.upstream(end)]
        )

    def _routes_by_part(
        self, parts_above: Callable[[PciAddress], Iterable[T]]
    ) -> dict[T, list[Route]]:
        """Return the routes that pass each of the links or ports that `parts_above` lists.

        Where a GPU's own route passes, the routes to NICs are left out.
        """
        by_part: dict[T, list[Route]] = {}
        for route in self._routes:  # The GPUs' own routes come first.
            for part in parts_above(route[-1].address):
                routes = by_part.setdefault(part, [])
                if not routes or len(routes[0]) == len(route):
                    routes.append(route)
        return by_part

    def check_links(self) -> Iterator[Finding | Unchecked]:
        """Find links that are down, or narrower or slower than both their ends allow."""
        bus = self._machine.bus
        idling = idling_links(self._machine)
        cards = dict.fromkeys(route[-1] for route in self._routes)
        gone = [card for card in cards if is_down(self._machine, card.address)]
        for card in gone:
            yield _finding(
                code="link-down",
                severity="error",
                what=f"{card} has fallen off the bus: its link reads Unknown and x63",
                routes=self.routes_through[card.address],
                fix="look for its errors in dmesg, and power-cycle the machine",
            )
        card_below = {bus.hops(card.address)[0]: card for card in cards}
        unread: list[Card] = []
        for hop, routes in self._routes_over.items():
            name = f"the link of {card_below.get(hop, hop.lower)}"
            knows_widths = hop.below.width and hop.below.max_width and hop.above.max_width
            if knows_widths:
                yield from self._check_width(hop, name, routes)
            elif hop.upper:
                unread += [route[-1] for route in routes if route[-1] not in gone]
            if hop.lower not in idling:
                yield from self._check_speed(hop, name, routes)
        unread += [gpu for gpu in self.gpus if not bus.hops(gpu.address)[0].upper]
        if unread:
            names = listed(dict.fromkeys(unread), 3)
            yield Unchecked(
                "link-narrow", f"one end of the link is asleep or reports no width, for {names}"
            )
        if resting := [card for hop, card in card_below.items() if hop.is_resting]:
            reason = (
                f"{listed(resting, 3)} may have dropped lanes to save power; check again while a "
                "job is running"
            )
            yield Unchecked("link-narrow", reason)

    def _check_width(self, hop: Hop, name: str, routes: list[Route]) -> Iterator[Finding]:
        best = hop.possible_width
        if (hop.width or 0) < (best or 0):
            yield _finding(
                code="link-narrow",
                severity="info" if self._is_ample(hop) else "error",
                what=f"{name} runs at x{hop.below.width}, though both ends allow x{best}",
                routes=routes,
                fix="reseat the card or its riser, and check the slot's bifurcation in firmware",
            )

    def _check_speed(self, hop: Hop, name: str, routes: list[Route]) -> Iterator[Finding]:
        if not hop.below.max_speed or not hop.above.max_speed:
            return
        speed = hop.below.speed
        best = hop.possible_speed
        if speed and best and speed < best:
            yield _finding(
                code="link-slow",
                severity="info",
                what=f"{name} runs at {speed:g} GT/s, though both ends allow {best:g}",
                routes=routes,
                fix="check the slot's speed in firmware, then reseat the card or its cable",
            )

    def _is_ample(self, hop: Hop) -> bool:
        """Return whether a link leads to plain Ethernet, and carries twice that NIC's rate.

        Boards give a slow Ethernet chip fewer lanes than it could take, and lose nothing.
        """
        nics = [nic for _, nic, card in self._nics if card.address == hop.lower]
        rates = [nic.rate for nic in nics if nic.rate and nic.kind not in HPC]
        if not nics or len(rates) < len(nics):
            return False
        link_gigabits = 8 * (hop.below.bandwidth or 0)
        return link_gigabits >= 2 * max(rates)

    def check_slots(self) -> Iterator[Finding]:
        """Find GPUs whose slot, or a link above it, allows less than the GPU can do."""
        for gpu in self.gpus:
            own, *upstream = self._machine.bus.hops(gpu.address)
            for hop in upstream:
                # A USB4 or Thunderbolt tunnel claims the lowest speed, whatever it carries.
                is_slowest = hop.possible_speed == _LOWEST_SPEED
                if is_slowest and self._machine.health.is_removable(hop.lower):
                    continue
                if own.capacity and hop.capacity and hop.capacity < 0.9 * own.capacity:
                    yield Finding(
                        code="link-bottleneck",
                        severity="warning",
                        evidence=f"the link of {gpu} allows {own.capacity:.0f} GB/s, "
                        f"but the one above {hop.lower} only {hop.capacity:.0f} GB/s",
                        fix="move the GPU, or its switch, to a faster slot",
                        cards=(gpu,),
                    )
            best = pcie_bandwidth(own.below.max_speed, own.below.max_width)
            if best and own.capacity and own.capacity < 0.9 * best:
                yield Finding(
                    code="slot-limited",
                    severity="info",
                    evidence=f"{gpu} can do {best:.0f} GB/s, "
                    f"but its slot allows {own.capacity:.0f} GB/s",
                    fix="use a faster slot, if the machine has one",
                    cards=(gpu,),
                )

    def check_errors(self) -> Iterator[Finding | Unchecked]:
        """Find the ports and cards on the routes that have counted PCIe errors."""
        health = self._machine.health
        counters = {address: health.errors(address) or {} for address in self.routes_through}
        for address, kinds in counters.items():
            counted = {kind: count for kind, count in kinds.items() if count}
            if not counted:
                continue
            name = self._cards.get(address, address)
            numbers = listing([f"{count} {kind}" for kind, count in counted.items()])
            finding = _finding(
                code="pcie-errors",
                severity="info",
                what=f"{name} has counted {numbers} PCIe error(s) since boot",
                routes=self.routes_through[address],
                fix="if the counts grow, look in dmesg, and reseat or replace the card",
            )
            yield finding._replace(is_harmless=list(counted) == ["correctable"])
        if not any(counters.values()):
            yield Unchecked("pcie-errors", self._why_unchecked)

    def check_rdma_ports(self) -> Iterator[Finding | Unchecked]:
        """Find GPUs whose nearest RDMA adapters have no active port."""
        adapters = [nic for nic in self._machine.bus.nics if nic.kind in HPC and nic.is_named]
        if not adapters:
            return
        dead: dict[Card, list[Route]] = {}
        for gpu in self.gpus:
            distances = {
                nic: self._network.distance(gpu.address, nic.addresses[0]) for nic in adapters
            }
            least = min(distances.values())
            nearest = [nic for nic in adapters if distances[nic] == least]
            if all(nic.up is False for nic in nearest):
                for nic in nearest:
                    card = self._cards[nic.addresses[0]]
                    dead.setdefault(card, []).append((gpu, card))
            elif not any(nic.up for nic in nearest):
                yield Unchecked("rdma-port-down", self._why_unchecked)
        for card, routes in dead.items():
            yield _finding(
                code="rdma-port-down",
                severity="info",
                what=f"{card}, the nearest adapter, has no active port",
                routes=routes,
                fix="check its cable, its switch port and the subnet manager, unless it is unused",
            )

    def check_peer_traffic(self) -> Iterator[Finding | Unchecked]:
        """Find settings that send the traffic between cards through the root complex.

        A VM is not checked, since it needs both ACS and address translation.
        """
        if self._is_vm:
            return
        linked = {link.ends for link in self._machine.inventory.peer_links}
        peers = list(itertools.combinations(self.gpus, 2))
        peers += [(gpu, card) for gpu, nic, card in self._nics if nic.kind in HPC]
        over_pcie = [
            (first, second)
            for first, second in dict.fromkeys(peers)
            if frozenset((first.address, second.address)) not in linked
        ]
        yield from self._check_acs(over_pcie)
        yield from self._check_iommu(over_pcie)

    def _check_acs(self, peers: list[tuple[Card, Card]]) -> Iterator[Finding | Unchecked]:
        """Find the switch ports between peers on which ACS redirects traffic."""
        machine = self._machine

        def ports_above(card: Card) -> set[PciAddress]:
            return {port.address for port in machine.bus.upstream(card.address)[1:]}

        crossing: dict[PciAddress, list[Route]] = {}  # The routes that cross each port.
        for first, second in peers:
            if machine.paths.pcie_kind(first.address, second.address) in ("PIX", "PXB"):
                between = ports_above(first) ^ ports_above(second)
                for port in between - {first.address, second.address}:
                    crossing.setdefault(port, []).append((first, second))
        controls = {port: machine.health.acs_control(port) for port in sorted(crossing)}
        if ports := [port for port, word in controls.items() if (word or 0) & ACS_REDIRECTS]:
            names = listing([str(port) for port in ports], 4)
            yield _finding(
                code="acs-redirect",
                severity="info",
                what=f"ACS on {names} sends traffic between devices the long way, through the "
                "processor",
                routes=(route for port in ports for route in crossing[port]),
                fix="unless the machine runs VMs, turn ACS off in firmware, or with setpci",
            )
        if None in controls.values():
            reason = (
                "it needs root, and PCIe ports that are not asleep"
                if machine.is_live
                else NOT_RECORDED
            )
            yield Unchecked("acs-redirect", reason)

    def _check_iommu(self, peers: list[tuple[Card, Card]]) -> Iterator[Finding | Unchecked]:
        """Find the peers for which the IOMMU translates addresses."""
        health = self._machine.health
        domains = {card: health.iommu(card.address) for route in peers for card in route}
        translated = {card for card, kind in domains.items() if kind in ("DMA", "DMA-FQ")}
        if affected := [route for route in peers if translated.intersection(route)]:
            yield _finding(
                code="iommu-translated",
                severity="info",
                what="the IOMMU translates addresses, which sends traffic between devices the "
                "long way, through the processor",
                routes=affected,
                fix="boot with iommu.passthrough=1, unless the machine's maker advises against it",
            )
        if None in domains.values():
            yield Unchecked("iommu-translated", self._why_unchecked)
