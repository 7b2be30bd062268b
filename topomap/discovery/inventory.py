"""Lists the GPUs and accelerators, and gives each one identity under all its names."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from topomap.discovery.drivers import Drivers
from topomap.discovery.models import model_name
from topomap.discovery.source import Source
from topomap.model.address import PciAddress
from topomap.model.device import Device, Labels, OpenCLName
from topomap.model.drivers import Match, Slot
from topomap.model.errors import Notice, Notices, listing, printable
from topomap.model.lazy import cached_property
from topomap.model.opencl import ClDevice
from topomap.model.parts import Nearby, PciDevice, PeerLink, nearby, nodes_of
from topomap.vendors import VENDORS
from topomap.vendors.accelerators import CLASSES, MODELS
from topomap.vendors.base import Evidence, Vendor
from topomap.vendors.classes import check_gpu_count, classify, may_compute


class Catalog(NamedTuple):
    """A machine's devices as one process sees them."""

    devices: tuple[Device, ...]
    vendor: Vendor | None  # whose runtime jobs here use; None if every GPU counts
    candidates: tuple[Device, ...]  # its GPUs and partitions that a worker can have, in PCI order
    visible: tuple[Device, ...]  # the visible candidates, in the runtime's order
    warnings: Notices
    vendors: Sequence[Vendor]  # the vendors whose variables decide `visible`


class Inventory:
    """Asks each vendor for its GPUs, and makes catalogues of the devices.

    `quick`, `with_accelerators` and `full` list ever more devices, at an ever higher cost.
    `owners` has the vendor whose driver lists each GPU.
    """

    def __init__(
        self, source: Source, drivers: Drivers, pci_device: Callable[[PciAddress], PciDevice]
    ) -> None:
        """`pci_device` returns a device with any override applied."""
        self._source = source
        self._drivers = drivers
        self._pci_device = pci_device
        hardware = source.hardware
        files = source.files.about("gpus")
        on_bus = sorted(a for a, code in hardware.pci_classes.items() if may_compute(code))
        check_gpu_count(len(on_bus))
        self._kinds = {address: classify(hardware.pci_device(address)) for address in on_bus}
        evidence = Evidence(
            hardware=hardware,
            gpus=[hardware.pci_device(a) for a in on_bus if self._kinds[a] == "gpu"],
            files=files,
            hwloc=source.hwloc,
            env=source.env,
            live=source.live,
            ask=drivers.ask,
            recorded=source.answers,
            withheld=source.withheld,
        )
        self.vendors = [vendor(evidence) for vendor in VENDORS]
        check_gpu_count(max(len(vendor.units) for vendor in self.vendors))
        listed = [(vendor, unit) for vendor in self.vendors for unit in vendor.numbering.units]
        self._units = {unit.slot: unit for _, unit in listed}
        self.owners = {unit.slot.address: vendor for vendor, unit in listed}
        self._kinds |= dict.fromkeys(self.owners, "gpu")  # Whatever a GPU driver lists is a GPU.
        self._withheld = frozenset[Slot]().union(*(vendor.withheld for vendor in self.vendors))
        for address in on_bus:
            if hardware.pci_device(address).vendor_id is None and address not in self.owners:
                files.notices.add(
                    "missing-attribute",
                    f"{address} may be a GPU, but its PCI vendor id cannot be read",
                )
        self.opencl_warnings = Notices()

    @cached_property
    def quick(self) -> Catalog:
        """The catalogue that loads OpenCL only if `gpu:N` depends on what its drivers report."""
        # Finding disguised accelerators reads a hundred of a Xeon's devices. GPU jobs skip that.
        return self._catalog(self._quick_matches, () if self.owners else self._disguised)

    @cached_property
    def with_accelerators(self) -> Catalog:
        """The `quick` catalogue, with the accelerators that only their ids reveal."""
        is_same = not self.owners or not self._disguised
        return self.quick if is_same else self._catalog(self._quick_matches, self._disguised)

    @cached_property
    def full(self) -> Catalog:
        """The catalogue of all devices, including those that only OpenCL knows."""
        from topomap.discovery.opencl_matches import check_variables  # Not for a plain `run`.

        check_variables(self._matches, self._drivers, self._source.env, self.opencl_warnings)
        return self._catalog(self._matches, self._disguised)

    @property
    def _quick_matches(self) -> Mapping[str, Match]:
        """The OpenCL matches that `quick` goes by.

        There are none unless OpenCL's answer is at hand, or is needed to tell whether a display
        adapter is a GPU.
        """
        at_hand = any(answer.question == "opencl" for answer in self._source.answers)
        if not at_hand and "vga" not in self._kinds.values():
            return {}
        # Leave out a PCI device that only OpenCL knows as a GPU. A live machine would not ask
        # OpenCL, and so would miss that device too.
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
        """The accelerators whose PCI class does not show what they are, though their ids do."""
        hardware = self._source.hardware
        found = []
        for address in sorted(a for a, code in hardware.pci_classes.items() if code in CLASSES):
            vendor, model = hardware.ids(address)
            if model in MODELS.get(vendor or 0, ()):
                found.append(address)
        check_gpu_count(len(found))
        return found

    def vendor_of(self, device: Device) -> Vendor | None:
        """Return the vendor whose driver lists a device, if any does."""
        return self.owners.get(device.pci) if device.pci else None

    @cached_property
    def peer_links(self) -> tuple[PeerLink, ...]:
        """The direct links between GPUs, such as NVLink and xGMI."""
        notices = self._source.files.notices
        return tuple(link for vendor in self.vendors for link in vendor.peer_links(notices))

    @property
    def numbering_warnings(self) -> Iterator[Notice]:
        """The vendors' warnings about their visibility variables.

        Slurm gives several runtimes the same value. Only the runtime in use judges such a value.
        """
        in_use = self.quick.vendor
        env = self._source.env
        judged = []
        if in_use:
            judged = [env[name] for name in in_use.device_lists if name in env]
        for vendor in self.vendors:
            yield from vendor.warnings(() if vendor is in_use else judged)

    @cached_property
    def _cl_devices(self) -> dict[str, ClDevice]:
        return {d.selector: d for platform in self._drivers.platforms for d in platform.devices}

    @cached_property
    def _matches(self) -> dict[str, Match]:
        """Where each OpenCL device is. On a live machine this asks the drivers."""
        # A plain `run` does not use OpenCL, so it does not load these modules.
        from topomap.discovery.opencl_matches import match_devices
        from topomap.probe.resolver import Existing

        queries = {address: vendor.opencl_query for address, vendor in self.owners.items()}
        existing = Existing(
            classes=self._source.hardware.pci_classes,
            compute={a: queries.get(a) for a, kind in self._kinds.items() if kind},
            withheld=self._withheld,
            uuids={unit.uuid[4:].lower(): slot for slot, unit in self._units.items() if unit.uuid},
        )
        return match_devices(self._drivers, existing, self.vendors, self.opencl_warnings)

    def _catalog(self, matches: Mapping[str, Match], disguised: Sequence[PciAddress]) -> Catalog:
        """Return the catalogue of the drivers' devices, with those of `matches` and `disguised`."""
        devices = dict(self._devices(matches, disguised))
        vendor = next((vendor for vendor in self.vendors if vendor.runs_jobs), None)
        candidates = self._candidates(devices, vendor)
        order = candidates
        if vendor:
            order = self._runtime_order(vendor, candidates)
            unused = set(vendor.numbering.visible).difference(vendor.job_devices)
            candidates = [slot for slot in candidates if slot not in unused]
        loose = [self._loose(name, match) for name, match in matches.items() if not match.slot]
        return Catalog(
            devices=(*devices.values(), *loose),
            vendor=vendor,
            candidates=tuple(devices[slot] for slot in candidates),
            visible=tuple(devices[slot] for slot in order if devices[slot].visible),
            warnings=_locality_warnings(devices.values()),
            vendors=[vendor] if vendor else self.vendors,
        )

    def _candidates(self, devices: Mapping[Slot, Device], vendor: Vendor | None) -> list[Slot]:
        """Return a vendor's GPUs, or all GPUs, with a split GPU's partitions in its place."""
        gpus = [slot for slot, device in devices.items() if device.name.startswith("gpu:")]
        if vendor:
            gpus = [slot for slot in gpus if self.owners.get(slot.address) is vendor]
        split = {slot.address for slot in gpus if slot.partition is not None}
        return [slot for slot in gpus if slot.partition is not None or slot.address not in split]

    def _runtime_order(self, vendor: Vendor, candidates: Sequence[Slot]) -> list[Slot]:
        """Return a job's devices. Partitions that only OpenCL reports take their GPU's place."""
        only_in_opencl: dict[Slot, list[Slot]] = {}
        for slot in candidates:
            if slot not in self._units:
                only_in_opencl.setdefault(Slot(slot.address), []).append(slot)
        return [part for slot in vendor.job_devices for part in only_in_opencl.get(slot, [slot])]

    def _is_withheld(self, slot: Slot) -> bool:
        """Say whether a device is withheld: itself, through its GPU, or in all its partitions."""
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
        """Yield the address, name and kind of each whole device, in the catalogue's order."""
        in_opencl: dict[PciAddress, ClDevice] = {}
        for name, match in matches.items():
            if match.slot:
                in_opencl.setdefault(match.slot.address, self._cl_devices[name])
        kinds = {}
        for address, kind in sorted(self._kinds.items()):
            if kind in ("gpu", "accelerator"):
                kinds[address] = kind
            elif kind == "vga" and address in in_opencl:
                kinds[address] = "gpu"
        kinds |= dict.fromkeys(disguised, "accelerator")
        # What only OpenCL vouches for comes last, so that other numbers do not depend on it.
        late = sorted(address for address in in_opencl if address not in kinds)
        kinds |= {address: in_opencl[address].kind for address in late}
        off_bus = [address for address in late if address not in self._source.hardware.pci_classes]
        for wanted, prefix in (("gpu", "gpu"), ("accelerator", "accel")):
            addresses = [a for a, kind in kinds.items() if kind == wanted and a not in off_bus]
            for number, address in enumerate(addresses):
                yield address, f"{prefix}:{number}", wanted
        for address in off_bus:
            yield address, in_opencl[address].selector, in_opencl[address].kind

    def _devices(
        self, matches: Mapping[str, Match], disguised: Sequence[PciAddress]
    ) -> Iterator[tuple[Slot, Device]]:
        """Yield each whole device and then its partitions. Labels are read on first use."""
        runtime_names = {
            slot: f"{vendor.runtime}:{index}"
            for vendor in self.vendors
            for index, slot in enumerate(vendor.numbering.visible)
        }
        in_sight = {slot.address for slot in runtime_names}
        matched = [match.slot for match in matches.values() if match.slot]
        partitions = _by_gpu({*self._units, *matched})

        def is_visible(slot: Slot) -> bool:
            owner = self.owners.get(slot.address)
            if not owner:
                return True
            is_listed_partition = slot.partition is not None and slot in self._units
            if not is_listed_partition:
                return slot.address in in_sight
            if owner.numbering.offers_whole_gpus and Slot(slot.address) in runtime_names:
                return True
            return slot in runtime_names

        for address, name, kind in self._names(matches, disguised):
            place = self._pci_device(address).nearby
            for part in (None, *sorted(partitions.get(address, ()))):
                slot = Slot(address, part)
                # A driver may list only the partitions of a split GPU, each with the GPU's UUID.
                unit = self._units.get(slot) or self._units.get(Slot(address, part or 0))
                device = Device(
                    name=name if part is None else f"{name}.{part}",
                    kind=kind,
                    pci=address,
                    nearby=place,
                    labels=partial(self._labels, slot),
                    memory=partial(self._memory, slot),
                    visible=is_visible(slot),
                    withheld=self._is_withheld(slot),
                    runtime_name=runtime_names.get(slot),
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
        """Return a device's OpenCL names, kernel names and model. This asks OpenCL."""
        hardware = self._source.hardware
        opencl = self._opencl_names.get(slot, [])
        names = []
        if slot.partition is None:
            names = [entry.name for entry in hardware.kernel_names if entry.address == slot.address]
        unit = self._units.get(Slot(slot.address))
        model = (unit and unit.model) or model_name(
            self._pci_device(slot.address),
            recorded=hardware.model(slot.address),
            opencl=self._cl_devices[opencl[0].name].name if opencl else None,
            live=self._source.live,
        )
        return Labels(tuple(opencl), tuple(names), model)

    def _memory(self, slot: Slot) -> int | None:
        """Return the size of a device's memory. OpenCL comes last, as it may offer only a part."""
        vendor = self.owners.get(slot.address)
        size = vendor.memory_bytes(slot) if vendor else None
        if size:
            return size
        devices = (self._cl_devices[entry.name] for entry in self._opencl_names.get(slot, ()))
        return next((device.memory_bytes for device in devices if device.memory_bytes), None)

    def _loose(self, name: str, match: Match) -> Device:
        """Return the `Device` for an OpenCL device that matches no PCI device."""
        hardware = self._source.hardware
        device = self._cl_devices[name]
        place = nearby(None, hardware.online, hardware.nodes)
        if device.kind == "cpu" and place.locality == "unknown":
            place = Nearby(place.cpus, nodes_of(place.cpus, hardware.nodes), "firmware")
        labels = Labels((OpenCLName(name, None, match.candidates),), model=device.name or None)
        memory = None if device.kind == "cpu" else device.memory_bytes
        return Device(
            name=name, kind=device.kind, pci=None, nearby=place, labels=labels, memory=memory
        )


def _locality_warnings(devices: Iterable[Device]) -> Notices:
    """Return a warning if firmware does not say where some of these PCI devices are."""
    warnings = Notices()
    unknown = [
        device.name
        for device in devices
        if device.locality == "unknown"
        and not device.parent
        and not device.name.startswith("opencl")
    ]
    if unknown:
        warnings.add(
            "locality-unknown",
            f"firmware does not say which CPUs are near {listing(unknown, 3)}; "
            "name an override file in TOPOMAP_LOCALITY (`topomap bench` may suggest one)",
        )
    return warnings


def _by_gpu(slots: Iterable[Slot]) -> dict[PciAddress, list[int]]:
    """Return the numbers of each GPU's partitions."""
    numbers: dict[PciAddress, list[int]] = {}
    for address, partition in slots:
        if partition is not None:
            numbers.setdefault(address, []).append(partition)
    return numbers
