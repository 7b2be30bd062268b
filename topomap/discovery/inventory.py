"""Lists the GPUs and accelerators, and gives each one identity under all its names."""

from collections.abc import Iterator, Mapping
from functools import cached_property, partial

from topomap.discovery.models import model_name
from topomap.discovery.numbering import Numberer, Numbering
from topomap.model.address import PciAddress
from topomap.model.device import Catalog, Device, Identity, Labels, OpenCLName
from topomap.model.errors import printable
from topomap.model.gpus import check_gpu_count, classify, may_compute
from topomap.model.opencl import ClDevice
from topomap.model.parts import AMD, INTEL, NVIDIA, Nearby, PciDevice, nearby, nodes_of
from topomap.model.reader import Match, Reader, Slot
from topomap.model.selectors import listing


class Inventory:
    def __init__(self, reader: Reader, *, off_bus: bool) -> None:
        self._reader = reader
        hardware = reader.hardware
        on_bus = {address for address, code in hardware.pci_classes.items() if may_compute(code)}
        check_gpu_count(max(len(on_bus), len(hardware.nvidia.units), len(hardware.amd.units)))
        self._kinds = {a: classify(hardware.pci_device(a)) for a in on_bus}
        self._vendors = {a: hardware.pci_device(a).vendor_id for a in on_bus}
        for address, vendor in self._vendors.items():
            if vendor is None and address not in {u.slot.address for u in hardware.amd.units}:
                reader.notices.add(
                    "missing-attribute", f"{address} may be a GPU, but has no vendor"
                )
        self._adopt(NVIDIA, (unit.slot for unit in hardware.nvidia.units))
        self._adopt(AMD, (unit.slot for unit in hardware.amd.units))

        self.withheld = hardware.withheld([*self._of(NVIDIA), *self._of(AMD), *self._of(INTEL)])
        self._numberer = Numberer(reader.context.env, self.withheld, reader.ask, reader.notices)
        self._runtimes = {
            "cuda": self._numberer.cuda(self._of(NVIDIA), hardware.nvidia, off_bus=off_bus),
            "hip": self._numberer.hip(self._of(AMD), hardware.amd),
            "other": self._numberer.level_zero(self._of(INTEL)),
        }
        self._adopt(NVIDIA, (unit.slot for unit in self._runtimes["cuda"].units))
        self._units = {u.slot: u for numbering in self._runtimes.values() for u in numbering.units}

    def _adopt(self, vendor: int, slots: Iterator[Slot]) -> None:
        """Whatever a GPU driver lists is a GPU."""
        for address, _ in slots:
            self._kinds[address], self._vendors[address] = "gpu", vendor

    def _of(self, vendor: int) -> list[PciDevice]:
        gpus = (
            a for a, kind in self._kinds.items() if kind == "gpu" and self._vendors[a] == vendor
        )
        return [
            self._reader.hardware.pci_device(a)._replace(vendor_id=vendor) for a in sorted(gpus)
        ]

    @property
    def needs_opencl(self) -> bool:
        """Whether `gpu:N` depends on what a compute driver claims."""
        return "vga" in self._kinds.values()

    @cached_property
    def _cl_devices(self) -> dict[str, ClDevice]:
        return {d.selector: d for platform in self._reader.platforms for d in platform.devices}

    @cached_property
    def matches(self) -> dict[str, Match]:
        """Where each OpenCL device is. On a live machine this asks the drivers."""
        if not self._cl_devices:
            return {}
        from topomap.discovery.matching import match_devices
        from topomap.probe.resolver import Evidence

        hardware = self._reader.hardware
        evidence = Evidence(
            hardware.pci_classes,
            {address: self._vendors[address] for address, kind in self._kinds.items() if kind},
            self.withheld,
            {u.uuid[4:].lower(): u.slot for u in self._runtimes["cuda"].units if u.uuid},
            self._numberer.rocm_opencl(hardware.amd, self._reader.opencl_env),
        )
        return match_devices(self._reader, evidence, self._units)

    def catalog(self, matches: Mapping[str, Match]) -> Catalog:
        """The devices, with those that `matches` adds. Each reads its labels on first use."""
        identities = dict(self._identities(matches))
        devices = {
            slot: Device(identity, partial(self._labels, slot))
            for slot, identity in identities.items()
        }
        unknown = [d.name for d in devices.values() if d.locality == "unknown" and not d.parent]
        if unknown := [name for name in unknown if not name.startswith("opencl")]:
            self._reader.notices.add(
                "locality-unknown",
                f"firmware does not say which CPUs are near {listing(unknown, 3)}; "
                "give an override file with --locality (`topomap bench` may suggest one)",
            )
        loose = [self._loose(name, m) for name, m in matches.items() if not m.slot]
        runtime = self._main_runtime()
        own = {unit.slot.address for unit in self._runtimes[runtime].units}
        units = [
            slot
            for slot, device in devices.items()
            if device.name.startswith("gpu:") and (runtime == "other" or slot.address in own)
        ]
        split = {slot.address for slot in units if slot.partition is not None}
        fleet = [slot for slot in units if slot.partition is not None or slot.address not in split]
        order = fleet if runtime == "other" else self._runtimes[runtime].visible
        if runtime == "hip":  # partitions that only OpenCL reports take their GPU's place
            order = [part for slot in order for part in fleet if slot in (part, Slot(part.address))]
        return Catalog(
            (*devices.values(), *loose),
            tuple(devices[slot] for slot in fleet),
            tuple(devices[slot] for slot in order if devices[slot].visible),
            runtime,
            {name: numbering.limit for name, numbering in self._runtimes.items()},
            {
                name: numbering.doubt
                for name, numbering in self._runtimes.items()
                if numbering.doubt
            },
        )

    def _main_runtime(self) -> str:
        def usable(numbering: Numbering) -> bool:
            return any(not self._is_withheld(unit.slot) for unit in numbering.units)

        return next((name for name in ("cuda", "hip") if usable(self._runtimes[name])), "other")

    def _is_withheld(self, slot: Slot) -> bool:
        if slot in self.withheld or Slot(slot.address) in self.withheld:
            return True
        parts = [s for s in self._units if s.address == slot.address and s.partition is not None]
        return slot.partition is None and bool(parts) and self.withheld.issuperset(parts)

    def _names(self, matches: Mapping[str, Match]) -> Iterator[tuple[PciAddress, str, str]]:
        """Each whole device's address, name and kind, in the order that they are listed."""
        claims: dict[PciAddress, ClDevice] = {}
        for name, match in matches.items():
            if match.slot:
                claims.setdefault(match.slot.address, self._cl_devices[name])
        kinds = {a: kind for a, kind in self._kinds.items() if kind in ("gpu", "accelerator")}
        kinds |= {a: "gpu" for a, kind in self._kinds.items() if kind == "vga" and a in claims}
        # What only a driver vouches for comes last, so that other numbers do not depend on it.
        late = sorted(address for address in claims if address not in kinds)
        kinds = dict(sorted(kinds.items())) | {address: claims[address].kind for address in late}
        off_bus = [a for a in late if a not in self._reader.hardware.pci_classes]
        for wanted, prefix in (("gpu", "gpu"), ("accelerator", "accel")):
            addresses = (a for a, kind in kinds.items() if kind == wanted and a not in off_bus)
            yield from ((a, f"{prefix}:{n}", wanted) for n, a in enumerate(addresses))
        yield from ((a, claims[a].selector, claims[a].kind) for a in off_bus)

    def _identities(self, matches: Mapping[str, Match]) -> Iterator[tuple[Slot, Identity]]:
        runtime_names = {
            slot: f"{runtime}:{index}"
            for runtime in ("cuda", "hip")
            for index, slot in enumerate(self._runtimes[runtime].visible)
        }
        shown = {*runtime_names, *self._runtimes["other"].visible}
        slots = {*self._units, *(match.slot for match in matches.values() if match.slot)}
        for address, name, kind in self._names(matches):
            place = self._reader.pci_device(address).nearby
            numbered = any(slot.address == address for slot in self._units)
            visible = not numbered or any(slot.address == address for slot in shown)
            parts = sorted(p for a, p in slots if a == address and p is not None)
            for part in (None, *parts):
                slot = Slot(address, part)
                # KFD lists only the partitions of a split GPU, and they carry its UUID.
                unit = self._units.get(slot) or self._units.get(Slot(address, part or 0))
                yield (
                    slot,
                    Identity(
                        name if part is None else f"{name}.{part}",
                        kind,
                        address,
                        place,
                        visible=slot in shown
                        if part is not None and slot in self._units
                        else visible,
                        withheld=self._is_withheld(slot),
                        runtime_name=runtime_names.get(slot),
                        uuid=printable(unit.uuid) if unit and unit.uuid else None,
                        parent=None if part is None else name,
                    ),
                )

    def _labels(self, slot: Slot) -> Labels:
        matches = self.matches
        hardware = self._reader.hardware
        opencl = [OpenCLName(name, m.resolved_by) for name, m in matches.items() if m.slot == slot]
        names = [n.name for n in hardware.kernel_names if n.address == slot.address]
        unit = self._units.get(Slot(slot.address))
        model = (unit and unit.model) or model_name(
            hardware.pci_device(slot.address),
            recorded=hardware.model(slot.address),
            opencl=self._cl_devices[opencl[0].name].name if opencl else None,
            live=self._reader.context.live,
        )
        return Labels(tuple(opencl), () if slot.partition is not None else tuple(names), model)

    def _loose(self, name: str, match: Match) -> Device:
        """An OpenCL device that matches no PCI device."""
        hardware, device = self._reader.hardware, self._cl_devices[name]
        place = nearby(None, hardware.online, hardware.nodes)
        if device.kind == "cpu" and place.locality == "unknown":
            place = Nearby(place.cpus, nodes_of(place.cpus, hardware.nodes), "firmware")
        labels = Labels((OpenCLName(name, None, match.candidates),), model=device.name or None)
        return Device(Identity(name, device.kind, None, place), labels)
