"""Checks the PCIe paths of GPUs and of their NICs, and what GPUDirect needs of them."""

import itertools
from collections.abc import Iterable, Iterator

from topomap.decision.plan import network_of
from topomap.discovery.machine import Machine
from topomap.health.findings import NOT_RECORDED, Finding, Unchecked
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

Route = tuple[str, ...]  # a GPU; or a GPU, and a GPU or NIC that it exchanges data with


def check_paths(machine: Machine) -> Iterator[Finding | Unchecked]:
    paths = _Paths(machine)
    for check in (paths.links, paths.slots, paths.errors, paths.ports, paths.peer_traffic):
        yield from check() if paths.gpus else ()


def is_virtual(machine: Machine) -> bool:
    return machine.health.has_hypervisor or any(
        pci.vendor_id in _VIRTUAL_VENDORS or (pci.vendor_id, pci.device_id) in _VIRTUAL_CHIPSETS
        for pci in machine.pci
    )


def idling_links(machine: Machine) -> set[PciAddress]:
    """The lower ends of the links that an idle GPU slows: its own, and those inside its card."""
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
    own = machine.bus.hops(address)[0]
    has_link = own.below.max_speed or own.above.max_speed
    return own.below.silent and bool(has_link) and not machine.hardware.physical_function(address)


def _finding(code: str, severity: str, what: str, routes: Iterable[Route], fix: str) -> Finding:
    routes = list(dict.fromkeys(routes))
    affected = listing([" with ".join(route) for route in routes], 8)
    names = tuple(dict.fromkeys(itertools.chain(*routes)))
    return Finding(code, severity, f"{what}; it affects {affected}", fix, names)


class _Paths:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self.gpus = {
            g.name: g.pci for g in machine.gpus if g.pci and g.pci in machine.hardware.pci_classes
        }
        self._network, self._is_bare = network_of(machine), not is_virtual(machine)
        self._nics = [
            (name, nic, address)
            for name, gpu in self.gpus.items()
            for nic in self._network.of_gpu(gpu)
            for address in nic.addresses
        ]
        self._absent = "not shown here" if machine.is_live else NOT_RECORDED
        self._users: dict[Hop, list[Route]] = {}
        for name, address in self.gpus.items():
            for hop in machine.bus.hops(address):
                self._users.setdefault(hop, []).append((name,))
        of_gpus = set(self._users)
        # A VM makes up the figures of a NIC's link.
        for name, nic, address in self._nics if self._is_bare else ():
            for hop in (hop for hop in machine.bus.hops(address) if hop not in of_gpus):
                self._users.setdefault(hop, []).append((name, nic.name))

    def links(self) -> Iterator[Finding | Unchecked]:
        idling = idling_links(self._machine)
        ends: dict[PciAddress, list[Route]] = {
            address: [(name,)] for name, address in self.gpus.items()
        }
        for name, nic, address in self._nics if self._is_bare else ():
            ends.setdefault(address, []).append((name, nic.name))
        down = {a: routes for a, routes in ends.items() if is_down(self._machine, a)}
        for address, routes in down.items():
            what = f"{address} has fallen off the bus: its link reads Unknown and x63"
            fix = "look for its errors in dmesg, and power-cycle the machine"
            yield _finding("link-down", "error", what, routes, fix)
        gone = {routes[0][-1] for routes in down.values()}
        unread: list[str] = []
        for hop, routes in self._users.items():
            link, name = hop.below, f"the link from {hop.lower} to {hop.upper}"
            if not (link.width and link.max_width and hop.above.max_width):
                unread += [r[-1] for r in routes if hop.upper and r[-1] not in gone]
            elif link.width < (hop.possible_width or 0):
                what = f"{name} runs at x{link.width}, though both ends allow x{hop.possible_width}"
                severity = "info" if self._is_ample(hop) else "error"
                yield _finding("link-narrow", severity, what, routes, _RESEAT)
            best = hop.possible_speed if link.max_speed and hop.above.max_speed else None
            if link.speed and best and link.speed < best and hop.lower not in idling:
                what = f"{name} runs at {link.speed:g} GT/s, though both ends allow {best:g}"
                fix = "check the slot's speed in firmware, then reseat the card or its cable"
                yield _finding("link-slow", "info", what, routes, fix)
        unread += [n for n, a in self.gpus.items() if not self._machine.bus.hops(a)[0].upper]
        if unread:
            names = listing(list(dict.fromkeys(unread)), 3)
            yield Unchecked("link-narrow", f"an end is asleep or gives no width, for {names}")

    def _is_ample(self, hop: Hop) -> bool:
        """Boards give a slow Ethernet chip fewer lanes than it could take, and lose nothing."""
        own = [nic for _, nic, address in self._nics if address == hop.lower]
        rates = [nic.rate for nic in own if nic.rate and nic.kind not in HPC]
        return len(rates) == len(own) > 0 and 8 * (hop.below.bandwidth or 0) >= 2 * max(rates)

    def slots(self) -> Iterator[Finding]:
        for name, address in self.gpus.items():
            own, *upstream = self._machine.bus.hops(address)
            for hop in upstream:
                if own.capacity and hop.capacity and hop.capacity < 0.9 * own.capacity:
                    evidence = (
                        f"the link of {name} allows {own.capacity:.0f} GB/s, but the one above "
                        f"{hop.lower} only {hop.capacity:.0f} GB/s"
                    )
                    fix = "move the GPU, or its switch, to a faster slot"
                    yield Finding("link-bottleneck", "warning", evidence, fix, (name,))
            best = pcie_bandwidth(own.below.max_speed, own.below.max_width)
            if best and own.capacity and own.capacity < 0.9 * best:
                slot = f"its slot allows {own.capacity:.0f} GB/s"
                evidence = f"{name} can do {best:.0f} GB/s, but {slot}"
                fix = "use a faster slot, if the machine has one"
                yield Finding("slot-limited", "info", evidence, fix, (name,))

    def errors(self) -> Iterator[Finding | Unchecked]:
        """Either end of a link may count them."""
        ends: dict[PciAddress, list[Route]] = {}
        for hop, routes in self._users.items():
            for address in filter(None, (hop.lower, hop.upper)):
                ends.setdefault(address, []).extend(routes)
        counts = {address: self._machine.health.errors(address) for address in ends}
        for address, kinds in counts.items():
            if found := [f"{count} {kind}" for kind, count in (kinds or {}).items() if count]:
                what = f"{address} has counted {listing(found)} PCIe error(s) since boot"
                fix = "if the counts grow, look in dmesg, and reseat or replace the card"
                yield _finding("pcie-errors", "info", what, ends[address], fix)
        if not any(counts.values()):
            yield Unchecked("pcie-errors", self._absent)

    def ports(self) -> Iterator[Finding | Unchecked]:
        adapters = [nic for nic in self._machine.bus.nics if nic.kind in HPC and nic.is_named]
        dead: dict[str, list[Route]] = {}
        for name, gpu in self.gpus.items() if adapters else ():
            far = {nic: self._network.distance(gpu, nic.addresses[0]) for nic in adapters}
            least = min(far.values())
            nearest = [nic for nic in adapters if far[nic] == least]
            if all(nic.up is False for nic in nearest):
                for nic in nearest:
                    dead.setdefault(nic.name, []).append((name, nic.name))
            elif not any(nic.up for nic in nearest):
                yield Unchecked("rdma-port-down", self._absent)
        for name, routes in dead.items():
            what = f"{name}, the nearest adapter, has no active port"
            fix = "check its cable, its switch port and the subnet manager, unless it is unused"
            yield _finding("rdma-port-down", "info", what, routes, fix)

    def peer_traffic(self) -> Iterator[Finding | Unchecked]:
        """A VM needs both ACS and translation."""
        machine, pairs = self._machine, dict[Route, tuple[PciAddress, PciAddress]]()
        if not self._is_bare:
            return
        linked = {link.ends for link in machine.inventory.peer_links}
        for (one, a), (other, b) in itertools.combinations(self.gpus.items(), 2):
            if frozenset((a, b)) not in linked:
                pairs[one, other] = a, b
        pairs |= {(n, nic.name): (self.gpus[n], a) for n, nic, a in self._nics if nic.kind in HPC}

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
            yield _finding("iommu-translated", "info", what, affected, "boot with iommu=pt")
        if None in domains.values():
            yield Unchecked("iommu-translated", self._absent)
