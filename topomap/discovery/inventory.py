"""Lists the GPUs and accelerators, and gives each one identity under all its names."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from topomap.discovery.drivers import Drivers
from topomap.discovery.source import Source
from topomap.model.address import PciAddress
from topomap.model.device import Device, Labels, OpenCLName
from topomap.model.drivers import Match, Slot
from topomap.model.errors import Notice, Notices, listing, printable
from topomap.model.lazy import cached_property
from topomap.model.parts import Nearby, PciDevice, PeerLink, nearby, nodes_of
from topomap.vendors import VENDORS
from topomap.vendors.accelerators import CLASSES, MODELS
from topomap.vendors.base import Evidence, Vendor
from topomap.vendors.classes import check_gpu_count, classify, may_compute

if TYPE_CHECKING:
    from topomap.model.opencl import ClDevice


class Catalog(NamedTuple):
    """A machine's devices as one process sees them."""

    devices: tuple[Device, ...]
    vendor: Vendor | None  # whose runtime jobs here use; None if every GPU counts
    candidates: tuple[Device, ...]  # its GPUs and partitions that a worker can have, in PCI order
    visible: tuple[Device, ...]  # the visible ones, in the runtime's order
    warnings: Notices
    vendors: Sequence[Vendor]  # those whose variables decide `visible`


class Inventory:
    def __init__(
        self, source: Source, drivers: Drivers, pci_device: Callable[[PciAddress], PciDevice]
    ) -> None:
        """`pci_device` gives a device with any override applied."""
        self._source, self._drivers, self._pci_device = source, drivers, pci_device
        hardware, files = source.hardware, source.files.about("gpus")
        on_bus = sorted(a for a, code in hardware.pci_classes.items() if may_compute(code))
        check_gpu_count(len(on_bus))
        self._kinds = {address: classify(hardware.pci_device(address)) for address in on_bus}
        gpus = [hardware.pci_device(a) for a in on_bus if self._kinds[a] == "gpu"]
        recorded = source.answers, source.withheld
        evidence = Evidence(
            hardware, gpus, files, source.hwloc, source.env, source.live, drivers.ask, *recorded
        )
        self.vendors = [vendor(evidence) for vendor in VENDORS]
        check_gpu_count(max(len(vendor.units) for vendor in self.vendors))
        self._units = {u.slot: u for vendor in self.vendors for u in vendor.numbering.units}
        self.owners = {u.slot.address: v for v in self.vendors for u in v.numbering.units}
        self._kinds |= dict.fromkeys(self.owners, "gpu")  # whatever a GPU driver lists is a GPU
        self._withheld = frozenset[Slot]().union(*(vendor.withheld for vendor in self.vendors))
        for address in on_bus:
            if hardware.pci_device(address).vendor_id is None and address not in self.owners:
                files.notices.add("missing-attribute", f"{address} may be a GPU, but has no vendor")
        self.opencl_warnings = Notices()

    @cached_property
    def quick(self) -> Catalog:
        """The devices, loading OpenCL only if `gpu:N` depends on what its drivers claim."""
        # Finding disguised accelerators reads a hundred of a Xeon's devices. GPU jobs skip that.
        return self._catalog(self._quick_matches, () if self.owners else self._disguised)

    @cached_property
    def with_accelerators(self) -> Catalog:
        """`quick`, with the accelerators that only their ids reveal."""
        is_same = not self.owners or not self._disguised
        return self.quick if is_same else self._catalog(self._quick_matches, self._disguised)

    @cached_property
    def full(self) -> Catalog:
        from topomap.discovery.opencl_matches import check_variables

        check_variables(self._matches, self._drivers, self._source.env, self.opencl_warnings)
        return self._catalog(self._matches, self._disguised)

    @property
    def _quick_matches(self) -> Mapping[str, Match]:
        at_hand = any(answer.question == "opencl" for answer in self._source.answers)
        if not at_hand and "vga" not in self._kinds.values():
            return {}
        # A live machine would not ask, and so would miss a GPU that only OpenCL knows as one.
        on_bus = self._source.hardware.pci_classes
        return {
            name: match
            for name, match in self._matches.items()
            if not match.slot
            or match.slot.address not in on_bus
            or self._kinds.get(match.slot.address)
        }

    @cached_property
    def _disguised(self) -> list[PciAddress]:
        hardware = self._source.hardware
        found = []
        for address in sorted(a for a, code in hardware.pci_classes.items() if code in CLASSES):
            vendor, model = hardware.ids(address)
            found += [address] * (model in MODELS.get(vendor or 0, ()))
        check_gpu_count(len(found))
        return found

    def vendor_of(self, device: Device) -> Vendor | None:
        return self.owners.get(device.pci) if device.pci else None

    @cached_property
    def peer_links(self) -> tuple[PeerLink, ...]:
        notices = self._source.files.notices
        return tuple(link for vendor in self.vendors for link in vendor.peer_links(notices))

    @property
    def numbering_warnings(self) -> Iterator[Notice]:
        """Where runtimes are given the same value, as by Slurm, the one in use judges it."""
        used, env = self.quick.vendor, self._source.env
        judged = [env[name] for name in (used.device_lists if used else ()) if name in env]
        for vendor in self.vendors:
            yield from vendor.warnings(() if vendor is used else judged)

    @cached_property
    def _cl_devices(self) -> "dict[str, ClDevice]":
        return {d.selector: d for platform in self._drivers.platforms for d in platform.devices}

    @cached_property
    def _matches(self) -> dict[str, Match]:
        """Where each OpenCL device is. On a live machine this asks the drivers."""
        from topomap.discovery.opencl_matches import match_devices
        from topomap.probe.resolver import Existing

        queries = {address: vendor.opencl_query for address, vendor in self.owners.items()}
        existing = Existing(
            self._source.hardware.pci_classes,
            {address: queries.get(address) for address, kind in self._kinds.items() if kind},
            self._withheld,
            {unit.uuid[4:].lower(): slot for slot, unit in self._units.items() if unit.uuid},
        )
        return match_devices(self._drivers, existing, self.vendors, self.opencl_warnings)

    def _catalog(self, matches: Mapping[str, Match], disguised: Sequence[PciAddress]) -> Catalog:
        """The devices, with those that `matches` adds. Each reads its labels on first use."""
        devices = dict(self._devices(matches, disguised))
        warnings = Notices()
        unknown = [d.name for d in devices.values() if d.locality == "unknown" and not d.parent]
        if unknown := [name for name in unknown if not name.startswith("opencl")]:
            warnings.add(
                "locality-unknown",
                f"firmware does not say which CPUs are near {listing(unknown, 3)}; "
                "give an override file with --locality (`topomap bench` may suggest one)",
            )
        vendor = next((vendor for vendor in self.vendors if vendor.runs_jobs), None)
        gpus = [slot for slot, device in devices.items() if device.name.startswith("gpu:")]
        gpus = [slot for slot in gpus if not vendor or self.owners.get(slot.address) is vendor]
        split = {slot.address for slot in gpus if slot.partition is not None}
        order = candidates = [s for s in gpus if s.partition is not None or s.address not in split]
        if vendor:  # partitions that only OpenCL reports take their GPU's place
            extra: dict[Slot, list[Slot]] = {}
            for slot in (slot for slot in candidates if slot not in self._units):
                extra.setdefault(Slot(slot.address), []).append(slot)
            order = [part for slot in vendor.job_devices for part in extra.get(slot, [slot])]
            unused = set(vendor.numbering.visible).difference(vendor.job_devices)
            candidates = [slot for slot in candidates if slot not in unused]
        loose = [self._loose(name, match) for name, match in matches.items() if not match.slot]
        return Catalog(
            (*devices.values(), *loose),
            vendor,
            tuple(devices[slot] for slot in candidates),
            tuple(devices[slot] for slot in order if devices[slot].visible),
            warnings,
            [vendor] if vendor else self.vendors,
        )

    def _is_withheld(self, slot: Slot) -> bool:
        if slot in self._withheld or Slot(slot.address) in self._withheld:
            return True
        parts = [Slot(slot.address, n) for n in self._partitions.get(slot.address, ())]
        return slot.partition is None and bool(parts) and self._withheld.issuperset(parts)

    @cached_property
    def _partitions(self) -> dict[PciAddress, list[int]]:
        return _by_gpu(self._units)

    def _names(
        self, matches: Mapping[str, Match], disguised: Sequence[PciAddress]
    ) -> Iterator[tuple[PciAddress, str, str]]:
        """Each whole device's address, name and kind, in the order that they are listed."""
        claims: dict[PciAddress, ClDevice] = {}
        for name, match in matches.items():
            if match.slot:
                claims.setdefault(match.slot.address, self._cl_devices[name])
        kinds = {a: kind for a, kind in self._kinds.items() if kind in ("gpu", "accelerator")}
        kinds |= {a: "gpu" for a, kind in self._kinds.items() if kind == "vga" and a in claims}
        # What only a driver vouches for comes last, so that other numbers do not depend on it.
        kinds = dict(sorted(kinds.items())) | dict.fromkeys(disguised, "accelerator")
        late = sorted(address for address in claims if address not in kinds)
        kinds |= {address: claims[address].kind for address in late}
        off_bus = [a for a in late if a not in self._source.hardware.pci_classes]
        for wanted, prefix in (("gpu", "gpu"), ("accelerator", "accel")):
            addresses = (a for a, kind in kinds.items() if kind == wanted and a not in off_bus)
            yield from ((a, f"{prefix}:{n}", wanted) for n, a in enumerate(addresses))
        yield from ((a, claims[a].selector, claims[a].kind) for a in off_bus)

    def _devices(
        self, matches: Mapping[str, Match], disguised: Sequence[PciAddress]
    ) -> Iterator[tuple[Slot, Device]]:
        shown = {
            slot: f"{vendor.runtime}:{index}"
            for vendor in self.vendors
            for index, slot in enumerate(vendor.numbering.visible)
        }
        parts = _by_gpu({*self._units, *(match.slot for match in matches.values() if match.slot)})
        in_sight = {slot.address for slot in shown}
        for address, name, kind in self._names(matches, disguised):
            place = self._pci_device(address).nearby
            owner = self.owners.get(address)
            visible = not owner or address in in_sight
            all_shown = bool(owner and owner.numbering.offers_whole_gpus) and Slot(address) in shown
            for part in (None, *sorted(parts.get(address, ()))):
                slot = Slot(address, part)
                is_listed_part = part is not None and slot in self._units
                # A driver may list only the partitions of a split GPU, each with the GPU's UUID.
                unit = self._units.get(slot) or self._units.get(Slot(address, part or 0))
                device = Device(
                    name if part is None else f"{name}.{part}",
                    kind,
                    address,
                    place,
                    partial(self._labels, slot),
                    partial(self._memory, slot),
                    visible=all_shown or slot in shown if is_listed_part else visible,
                    withheld=self._is_withheld(slot),
                    runtime_name=shown.get(slot),
                    uuid=printable(unit.uuid) if unit and unit.uuid else None,
                    parent=None if part is None else name,
                )
                yield slot, device

    @cached_property
    def _opencl_names(self) -> dict[Slot | None, list[OpenCLName]]:
        names: dict[Slot | None, list[OpenCLName]] = {}
        for name, match in self._matches.items():
            names.setdefault(match.slot, []).append(OpenCLName(name, match.resolved_by))
        return names

    def _labels(self, slot: Slot) -> Labels:
        from topomap.discovery.models import model_name

        hardware, opencl = self._source.hardware, self._opencl_names.get(slot, [])
        on_bus = hardware.kernel_names if slot.partition is None else ()
        names = [each.name for each in on_bus if each.address == slot.address]
        unit = self._units.get(Slot(slot.address))
        model = (unit and unit.model) or model_name(
            self._pci_device(slot.address),
            recorded=hardware.model(slot.address),
            opencl=self._cl_devices[opencl[0].name].name if opencl else None,
            live=self._source.live,
        )
        return Labels(tuple(opencl), tuple(names), model)

    def _memory(self, slot: Slot) -> int | None:
        """OpenCL comes last, since a driver may offer only part of the memory."""
        if (vendor := self.owners.get(slot.address)) and (size := vendor.memory_bytes(slot)):
            return size
        devices = (self._cl_devices[each.name] for each in self._opencl_names.get(slot, ()))
        return next(filter(None, (device.memory_bytes for device in devices)), None)

    def _loose(self, name: str, match: Match) -> Device:
        """An OpenCL device that matches no PCI device."""
        hardware, device = self._source.hardware, self._cl_devices[name]
        place = nearby(None, hardware.online, hardware.nodes)
        if device.kind == "cpu" and place.locality == "unknown":
            place = Nearby(place.cpus, nodes_of(place.cpus, hardware.nodes), "firmware")
        labels = Labels((OpenCLName(name, None, match.candidates),), model=device.name or None)
        memory = None if device.kind == "cpu" else device.memory_bytes
        return Device(name, device.kind, None, place, labels, memory)


def _by_gpu(slots: Iterable[Slot]) -> dict[PciAddress, list[int]]:
    """The numbers of each GPU's partitions."""
    numbers: dict[PciAddress, list[int]] = {}
    for address, partition in slots:
        if partition is not None:
            numbers.setdefault(address, []).append(partition)
    return numbers
