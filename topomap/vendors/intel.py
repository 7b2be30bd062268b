"""Intel's GPUs, and Level Zero, as compute-runtime's execution_environment.cpp numbers them.

A card may have several tiles, which are its partitions. Under the hierarchies FLAT and COMBINED
each tile is a device, and the mask counts tiles across cards. Under COMPOSITE each card is a
device, and the mask's entries are CARD or CARD.TILE.
"""

import re
from collections.abc import Iterator, Mapping, Sequence

from topomap.model.address import PciAddress
from topomap.model.device import Device
from topomap.model.drivers import Driver, Match, Numbering, Slot, Unit
from topomap.model.errors import Notice, Notices, quoted
from topomap.model.hardware import HWLOC_COPROCESSOR, OsDevice
from topomap.model.lazy import cached_property
from topomap.model.opencl import ClPlatform
from topomap.model.parts import PciDevice
from topomap.sysfs.pci import PCI
from topomap.vendors.base import Isolation, Vendor
from topomap.vendors.lists import NO_DEVICE, c_integer, joined
from topomap.vendors.sycl import SELECTOR, selected

_MASK = "ZE_AFFINITY_MASK"
_HIERARCHY = "ZE_FLAT_DEVICE_HIERARCHY"
_PCI_ORDER = "ZE_ENABLE_PCI_ID_DEVICE_ORDER"
# The high bytes of device ids: Data Center GPU Max, and the other discrete families.
_MAX = 0x0B
_DISCRETE = (0x49, 0x4F, 0x56, 0x67, 0xE2)
_MAX_1100 = (0x0BD9, 0x0BDA, 0x0BDB, 0x0B6E)  # the one model of Max with a single tile


class Intel(Vendor):
    name = "Intel"
    pci_id = 0x8086
    runtime = "ze"
    device_lists = (_MASK,)
    other_variables = (_HIERARCHY, _PCI_ORDER, SELECTOR)
    torch_type = "xpu"
    bridge_ids = (0x8086,)
    kernel_drivers = ("i915", "xe")
    gres_flag = "intel_gpu_env"
    opencl_library = "libigdrcl.so"
    opencl_platform = r"Intel\(R\) OpenCL (HD )?Graphics"
    opencl_package = "Intel's compute runtime (intel-opencl-icd)"
    opencl_folders = ("/usr/lib*/intel-opencl", "/usr/lib/*-linux-gnu/intel-opencl")
    hwloc_prefixes = ("ze",)
    hwloc_memory = ("LevelZeroHBMSize", "LevelZeroDDRSize")
    recorded_folders = (f"{PCI}/*/tile#", "sys/class/drm/card#/gt/gt#")

    @staticmethod
    def classify(device: PciDevice, usual: str | None) -> str | None:
        # Intel's co-processors are the crypto and queue engines inside every recent Xeon.
        return None if device.class_id == 0x0B40 else usual

    @property
    def runs_jobs(self) -> bool:
        return any(not _is_integrated(gpu) for gpu in self._cards(self.env))

    def is_integrated(self, address: PciAddress) -> bool:
        return any(gpu.address == address and _is_integrated(gpu) for gpu in self.gpus)

    def read_driver(self) -> Driver:
        return _driver({gpu.address: self._count_tiles(gpu) for gpu in self.gpus})

    def _count_tiles(self, gpu: PciDevice) -> int:
        """Return how many tiles a card has, or 0 if that is not recorded."""
        files = self.evidence.files
        if tiles := files.numbered(f"{PCI}/{gpu.address}", "tile"):  # The xe driver lists these.
            return len(tiles)
        # i915 lists GTs. Except on a Max, a second GT is the media engine, and not a tile.
        if not _is_max(gpu):
            return 0
        return sum(
            len(files.numbered(f"sys/class/drm/{entry.name}/gt", "gt"))
            for entry in self.evidence.hardware.kernel_names
            if entry.address == gpu.address
        )

    def read_hwloc(self, names: Sequence[OsDevice]) -> Driver:
        """Return each card's tiles, which are ze0.0 and ze0.1 or, if flat, ze0 and ze1."""

        def tiles(address: PciAddress) -> int:
            own = [name for name in names if name.address == address]
            return sum(name.part is not None for name in own) or len(own)

        return _driver({gpu.address: tiles(gpu.address) for gpu in self.gpus})

    def _cards(self, env: Mapping[str, str]) -> list[PciDevice]:
        """Return the cards that may be opened, in Level Zero's order: integrated ones last."""
        cards = [gpu for gpu in self.gpus if Slot(gpu.address) not in self.withheld]
        by_address = _PCI_ORDER in env and c_integer(env[_PCI_ORDER])
        return cards if by_address else sorted(cards, key=_is_integrated)

    @cached_property
    def _tiles(self) -> dict[PciAddress, list[Slot]]:
        """Each card's tiles. Where a card has only one, the card's own slot stands for it."""
        tiles: dict[PciAddress, list[Slot]] = {}
        for unit in self.units:
            tiles.setdefault(unit.slot.address, []).append(unit.slot)
        return tiles

    def _is_flat(self, env: Mapping[str, str]) -> bool:
        """Return whether each tile is a device of its own, as under FLAT and COMBINED."""
        if env.get(_HIERARCHY) in ("FLAT", "COMBINED", "COMPOSITE"):  # in capitals only
            return env[_HIERARCHY] != "COMPOSITE"
        # An hwloc file shows the hierarchy that it was made under.
        names = self.evidence.hwloc.names
        nested = any(name.prefix == "ze" and name.part is not None for name in names)
        return not nested and any(map(_is_max, self._cards(env)))

    def _entries(self, env: Mapping[str, str]) -> dict[tuple[int, ...], list[Slot]]:
        """Return the tiles that each valid entry of the mask stands for, by keys such as (1, 0)."""
        cards = [self._tiles[card.address] for card in self._cards(env)]
        if self._is_flat(env):
            all_tiles = [tile for tiles in cards for tile in tiles]
            return {(number,): [tile] for number, tile in enumerate(all_tiles)}
        entries: dict[tuple[int, ...], list[Slot]] = {}
        for card_number, tiles in enumerate(cards):
            entries[(card_number,)] = tiles
        for card_number, tiles in enumerate(cards):
            for tile_number, tile in enumerate(tiles):
                entries[card_number, tile_number] = [tile]
        return entries

    def _read_mask(self, env: Mapping[str, str]) -> tuple[list[Slot], list[str]]:
        """Return the devices that the mask leaves, and the mask's entries that name no device.

        The mask filters, but does not reorder.
        """
        shown, bad_entries = _shown_tiles(env.get(_MASK, ""), self._entries(env))
        is_flat = self._is_flat(env)
        devices = []
        for card in self._cards(env):
            tiles = [tile for tile in self._tiles[card.address] if tile in shown]
            if is_flat or len(tiles) < 2:
                devices += tiles
            else:
                devices.append(Slot(card.address))
        return devices, bad_entries

    def number(self) -> Numbering:
        limit = self.limit(_MASK, _HIERARCHY, SELECTOR)
        if not self.units:
            return Numbering([], [], limit)
        devices, bad_entries = self._read_mask(self.env)
        is_flat = self._is_flat(self.env)
        selector = self.env.get(SELECTOR, "")
        kept = selected(selector, len(devices))
        cause: str | None
        if kept is None:
            visible = devices
            cause = (
                "topomap reads only whole devices of level_zero, "
                f"and not {SELECTOR}={quoted(selector)}"
            )
        else:
            visible = [devices[number] for number in kept]
            cause = self._why_uncertain()
        numbering = Numbering(
            units=self.units, visible=visible, limit=limit, offers_whole_gpus=not is_flat
        )
        if cause:
            return numbering._replace(doubt=f"ze:N is uncertain: {cause}")
        if devices and not visible and self.runs_jobs:
            message = f"{SELECTOR}={quoted(selector)} leaves none of Level Zero's {len(devices)}"
            return numbering._replace(warnings={SELECTOR: Notice("visibility", message)})
        if bad_entries and bad_entries[0] not in NO_DEVICE:
            warning = _bad_entry_warning(bad_entries[0], len(devices), is_flat=is_flat)
            return numbering._replace(warnings={_MASK: warning})
        return numbering

    def _why_uncertain(self) -> str | None:
        """Return why Level Zero's numbers cannot be worked out, or None if they can."""
        cards = self._cards(self.env)
        counted = {unit.slot.address for unit in self.driver.units}
        tiled = [card for card in cards if _is_max(card) and card.device_id not in _MAX_1100]
        if self._is_flat(self.env) and any(card.address not in counted for card in tiled):
            return f"the GPUs' tiles are not recorded; set {_HIERARCHY}=COMPOSITE to count cards"
        if tiled and not all(map(_is_max, cards)) and _HIERARCHY not in self.env:
            return f"these GPUs default to different hierarchies; set {_HIERARCHY}"
        return None

    def numbers_of(self, slot: Slot) -> list[int]:
        """Return a device's numbers. A card has its tiles' numbers, and a tile has its card's."""
        related = {slot, Slot(slot.address)}
        tiles = self._tiles[slot.address]
        if slot.partition is None:
            related.update(tiles)
        return sorted(self._numbers[device] for device in related if device in self._numbers)

    def isolate(self, slots: Sequence[Slot]) -> Isolation | None:
        selector_has_numbers = re.search("[0-9]", self.env.get(SELECTOR, ""))
        if self.numbering.doubt:
            return None
        if selector_has_numbers and not all(map(self.numbers_of, slots)):
            return None
        entries = self._entries(self.env)
        keys = []
        for slot in slots:
            wanted = self._tiles[slot.address] if slot.partition is None else [slot]
            keys.append(next(key for key, tiles in entries.items() if tiles == wanted))
        variables = {_MASK: joined(".".join(map(str, key)) for key in sorted(keys))}
        if selector_has_numbers:  # Those numbers would count within the new mask.
            variables[SELECTOR] = "level_zero:gpu"
        order, _ = self._read_mask({**self.env, **variables})
        return Isolation(variables, order)

    def container_flags(
        self, devices: Sequence[Device], engine: str, notices: Notices
    ) -> list[str]:
        """Return flags for whole cards, with a mask if only some of their tiles are wanted.

        In the container, Level Zero counts only the tiles of these cards.
        """
        slots = {device.slot for device in devices if device.slot}
        cards = sorted({slot.address for slot in slots})
        flags = self.device_flags(map(Slot, cards), notices)
        tiles = [tile for card in cards for tile in self._tiles[card]]
        wanted = [number for number, tile in enumerate(tiles) if {tile, Slot(tile.address)} & slots]
        if len(wanted) < len(tiles):
            flags += [f"--env={_HIERARCHY}=FLAT", f"--env={_MASK}={joined(wanted)}"]
        return flags

    def refine_opencl(
        self, platform: ClPlatform, matches: Mapping[str, Match], env: Mapping[str, str]
    ) -> Mapping[str, Match]:
        """Return which tile each OpenCL device is, although a tile gives only its card's address.

        Intel's OpenCL lists the same devices as Level Zero, so they are paired in order if all
        the cards agree.
        """
        found = {device.selector: matches[device.selector] for device in platform.devices}
        slots = self._read_mask(env)[0] if self.units else []
        if [match.slot for match in found.values()] != [Slot(slot.address) for slot in slots]:
            return {}
        return {
            name: found[name]._replace(slot=slot) for name, slot in zip(found, slots, strict=True)
        }

    def hwloc_names(self, device: Device) -> Iterator[tuple[str, int, OsDevice]]:
        entries = self._entries(self.env)
        if self.numbering.doubt:
            return
        for key, tiles in entries.items():
            part = key[1] if len(key) > 1 else None
            if part is not None and tiles[0].partition is None:
                continue  # A card of one tile has no name for that tile.
            slot = tiles[0] if len(tiles) == 1 else Slot(tiles[0].address)
            if slot == device.slot:
                name = OsDevice(prefix="ze", number=key[0], address=device.pci, info={}, part=part)
                yield "LevelZero", HWLOC_COPROCESSOR, name


def _shown_tiles(
    mask: str, entries: Mapping[tuple[int, ...], list[Slot]]
) -> tuple[set[Slot], list[str]]:
    """Return the tiles that a mask names, and its bad entries, given all the valid `entries`."""
    if mask in ("", "default"):
        return {tile for tiles in entries.values() for tile in tiles}, []
    shown: set[Slot] = set()
    bad_entries = []
    for entry in mask.removesuffix(",").split(","):
        numbers = [c_integer(part) for part in entry.removesuffix(".").split(".")]
        if numbers[0] is None:  # Level Zero cannot start at all.
            return set(), [entry]
        key = tuple(number for number in numbers if number is not None)
        if None not in numbers and key in entries:
            shown.update(entries[key])
        else:
            bad_entries.append(entry)
    return shown, bad_entries


def _bad_entry_warning(entry: str, device_count: int, *, is_flat: bool) -> Notice:
    hint = f"; CARD.TILE needs {_HIERARCHY}=COMPOSITE" if is_flat and "." in entry else ""
    message = (
        f"{_MASK} has {quoted(entry)}, which names no device, so Level Zero sees "
        f"{device_count or 'none'} of the devices{hint}"
    )
    return Notice("entry-skipped" if device_count else "visibility", message)


def _driver(tile_counts: Mapping[PciAddress, int]) -> Driver:
    """Return a list with a unit for each tile. A card's only tile is not a partition."""
    units = []
    for address, count in tile_counts.items():
        for tile in range(count):
            units.append(Unit(Slot(address, tile if count > 1 else None)))
    return Driver(tuple(units))


def _is_max(gpu: PciDevice) -> bool:
    """Return whether a card is a Data Center GPU Max."""
    return (gpu.device_id or 0) >> 8 == _MAX


def _is_integrated(gpu: PciDevice) -> bool:
    """Return whether a GPU is part of the processor.

    Integrated GPUs are at 00:02, though a VM can put a discrete one there.
    """
    discrete = (gpu.device_id or 0) >> 8 in (_MAX, *_DISCRETE)
    return (gpu.address.bus, gpu.address.device) == (0, 2) and not discrete
