"""Intel's GPUs, and Level Zero, as compute-runtime's execution_environment.cpp numbers them.

A card may have several tiles, which are its partitions. Under the hierarchies FLAT and COMBINED
each tile is a device, and the mask counts tiles across cards. Under COMPOSITE each card is a
device, and the mask's entries are CARD or CARD.TILE.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from topomap.model.address import PciAddress
from topomap.model.device import Device
from topomap.model.drivers import Driver, Match, Numbering, Slot, Unit
from topomap.model.errors import Notice, Notices, quoted
from topomap.model.hardware import HWLOC_COPROCESSOR, OsDevice
from topomap.model.lazy import cached_property
from topomap.model.parts import PciDevice
from topomap.sysfs.pci import PCI
from topomap.vendors.base import Isolation, Vendor
from topomap.vendors.lists import NO_DEVICE, c_integer, joined
from topomap.vendors.sycl import SELECTOR, selected

if TYPE_CHECKING:
    from topomap.model.opencl import ClPlatform

_MASK, _HIERARCHY = "ZE_AFFINITY_MASK", "ZE_FLAT_DEVICE_HIERARCHY"
_PCI_ORDER = "ZE_ENABLE_PCI_ID_DEVICE_ORDER"
# The high bytes of device ids: Data Center GPU Max, and the other discrete families.
_MAX, _DISCRETE = 0x0B, (0x49, 0x4F, 0x56, 0x67, 0xE2)
_MAX_1100 = (0x0BD9, 0x0BDA, 0x0BDB, 0x0B6E)  # the one model of Max with a single tile


class Intel(Vendor):
    name, pci_id, runtime = "Intel", 0x8086, "ze"
    torch_type = "xpu"
    bridge_ids, kernel_drivers = (0x8086,), ("i915", "xe")
    device_lists, other_variables = (_MASK,), (_HIERARCHY, _PCI_ORDER, SELECTOR)
    opencl_library, gres_flag = "libigdrcl.so", "intel_gpu_env"
    opencl_platform = r"Intel\(R\) OpenCL (HD )?Graphics"
    opencl_package = "Intel's compute runtime (intel-opencl-icd)"
    opencl_folders = ("/usr/lib*/intel-opencl", "/usr/lib/*-linux-gnu/intel-opencl")
    hwloc_prefixes, hwloc_memory = ("ze",), ("LevelZeroHBMSize", "LevelZeroDDRSize")
    recorded_folders = (f"{PCI}/*/tile#", "sys/class/drm/card#/gt/gt#")

    @staticmethod
    def classify(device: PciDevice, usual: str | None) -> str | None:
        # Its co-processors are the crypto and queue engines inside every recent Xeon.
        return None if device.class_id == 0x0B40 else usual

    @property
    def runs_jobs(self) -> bool:
        return any(not _is_integrated(gpu) for gpu in self._cards(self.env))

    def is_integrated(self, address: PciAddress) -> bool:
        return any(gpu.address == address and _is_integrated(gpu) for gpu in self.gpus)

    def read_driver(self) -> Driver:
        return _driver({gpu.address: self._count_tiles(gpu) for gpu in self.gpus})

    def _count_tiles(self, gpu: PciDevice) -> int:
        """0 if that is not recorded."""
        files = self.evidence.files
        if tiles := files.numbered(f"{PCI}/{gpu.address}", "tile"):  # the xe driver
            return len(tiles)
        # i915 lists GTs. On other families a second one is the media engine, and no tile.
        names = self.evidence.hardware.kernel_names if _is_max(gpu) else ()
        folders = (f"sys/class/drm/{n.name}/gt" for n in names if n.address == gpu.address)
        return sum(len(files.numbered(folder, "gt")) for folder in folders)

    def read_hwloc(self, names: Sequence[OsDevice]) -> Driver:
        """A card's tiles are ze0.0 and ze0.1 or, in a flat hierarchy, ze0 and ze1."""

        def tiles(address: PciAddress) -> int:
            own = [name for name in names if name.address == address]
            return sum(name.part is not None for name in own) or len(own)

        return _driver({gpu.address: tiles(gpu.address) for gpu in self.gpus})

    def _cards(self, env: Mapping[str, str]) -> list[PciDevice]:
        """The cards that may be opened, in Level Zero's order."""
        cards = [gpu for gpu in self.gpus if Slot(gpu.address) not in self.withheld]
        by_address = _PCI_ORDER in env and c_integer(env[_PCI_ORDER])
        return cards if by_address else sorted(cards, key=_is_integrated)

    @cached_property
    def _tiles(self) -> dict[PciAddress, list[Slot]]:
        """Each card's tiles. A card with only one stands for it."""
        tiles: dict[PciAddress, list[Slot]] = {}
        for unit in self.units:
            tiles.setdefault(unit.slot.address, []).append(unit.slot)
        return tiles

    def _is_flat(self, env: Mapping[str, str]) -> bool:
        if env.get(_HIERARCHY) in ("FLAT", "COMBINED", "COMPOSITE"):  # in capitals only
            return env[_HIERARCHY] != "COMPOSITE"
        # An hwloc file shows the hierarchy that it was made under.
        nested = any(n.prefix == "ze" and n.part is not None for n in self.evidence.hwloc.names)
        return not nested and any(map(_is_max, self._cards(env)))

    def _entries(self, env: Mapping[str, str]) -> dict[tuple[int, ...], list[Slot]]:
        """The tiles that each valid entry of the mask stands for."""
        cards = [self._tiles[card.address] for card in self._cards(env)]
        if self._is_flat(env):
            return {(n,): [tile] for n, tile in enumerate(t for tiles in cards for t in tiles)}
        whole: dict[tuple[int, ...], list[Slot]] = {(n,): tiles for n, tiles in enumerate(cards)}
        return whole | {(n, m): [t] for n, tiles in enumerate(cards) for m, t in enumerate(tiles)}

    def _read_mask(self, env: Mapping[str, str]) -> tuple[list[Slot], list[str]]:
        """The devices, and the entries that name none. The mask filters, but does not reorder."""
        value, entries, bad = env.get(_MASK, ""), self._entries(env), []
        shown = {tile for tiles in entries.values() for tile in tiles}
        if value not in ("", "default"):
            shown = set()
            for entry in value.removesuffix(",").split(","):
                numbers = [c_integer(part) for part in entry.removesuffix(".").split(".")]
                if numbers[0] is None:  # Level Zero cannot start
                    return [], [entry]
                if None in numbers or not (tiles := entries.get(tuple(n or 0 for n in numbers))):
                    bad.append(entry)
                else:
                    shown.update(tiles)
        devices, flat = [], self._is_flat(env)
        for card in self._cards(env):
            tiles = [tile for tile in self._tiles[card.address] if tile in shown]
            devices += tiles if flat or len(tiles) < 2 else [Slot(card.address)]
        return devices, bad

    def number(self) -> Numbering:
        limit = self.limit(_MASK, _HIERARCHY, SELECTOR)
        if not self.units:
            return Numbering([], [], limit)
        (devices, bad), flat = self._read_mask(self.env), self._is_flat(self.env)
        kept = selected(value := self.env.get(SELECTOR, ""), len(devices))
        visible = devices if kept is None else [devices[number] for number in kept]
        numbering = Numbering(self.units, visible, limit, offers_whole_gpus=not flat)
        unread = (
            f"topomap reads only whole devices of level_zero, and not {SELECTOR}={quoted(value)}"
        )
        if cause := unread if kept is None else self._why_uncertain():
            return numbering._replace(doubt=f"ze:N is uncertain: {cause}")
        if devices and not visible and self.runs_jobs:
            message = f"{SELECTOR}={quoted(value)} leaves none of Level Zero's {len(devices)}"
            return numbering._replace(warnings={SELECTOR: Notice("visibility", message)})
        if not bad or bad[0] in NO_DEVICE:
            return numbering
        hint = f"; CARD.TILE needs {_HIERARCHY}=COMPOSITE" if flat and "." in bad[0] else ""
        message = (
            f"{_MASK} has {quoted(bad[0])}, which to Level Zero is no device, so it sees "
            f"{len(devices) or 'none'} of them{hint}"
        )
        code = "entry-skipped" if devices else "visibility"
        return numbering._replace(warnings={_MASK: Notice(code, message)})

    def _why_uncertain(self) -> str | None:
        cards, counted = self._cards(self.env), {unit.slot.address for unit in self.driver.units}
        tiled = [card for card in cards if _is_max(card) and card.device_id not in _MAX_1100]
        if self._is_flat(self.env) and any(card.address not in counted for card in tiled):
            return f"the GPUs' tiles are not recorded; set {_HIERARCHY}=COMPOSITE to count cards"
        if tiled and not all(map(_is_max, cards)) and _HIERARCHY not in self.env:
            return f"these GPUs default to different hierarchies; set {_HIERARCHY}"
        return None

    def numbers_of(self, slot: Slot) -> list[int]:
        """A card has the numbers of its tiles, or a tile the number of its card."""
        related = {
            slot,
            Slot(slot.address),
            *(self._tiles[slot.address] * (slot.partition is None)),
        }
        return sorted(self._numbers[each] for each in related if each in self._numbers)

    def isolate(self, slots: Sequence[Slot]) -> Isolation | None:
        is_numbered = re.search("[0-9]", self.env.get(SELECTOR, ""))
        if self.numbering.doubt or (is_numbered and not all(map(self.numbers_of, slots))):
            return None
        entries = self._entries(self.env).items()
        wanted = [
            [slot] if slot.partition is not None else self._tiles[slot.address] for slot in slots
        ]
        keys = sorted(next(key for key, tiles in entries if tiles == each) for each in wanted)
        variables = {_MASK: joined(".".join(map(str, key)) for key in keys)}
        if is_numbered:  # It would count within the new mask.
            variables[SELECTOR] = "level_zero:gpu"
        return Isolation(variables, self._read_mask({**self.env, **variables})[0])

    def container_flags(
        self, devices: Sequence[Device], engine: str, notices: Notices
    ) -> list[str]:
        """A container gets whole cards, and Level Zero counts only their tiles."""
        slots = {device.slot for device in devices if device.slot}
        cards = sorted({slot.address for slot in slots})
        flags = self.device_flags(map(Slot, cards), notices)
        tiles = [tile for card in cards for tile in self._tiles[card]]
        own = [n for n, tile in enumerate(tiles) if {tile, Slot(tile.address)} & slots]
        mask = [f"--env={_HIERARCHY}=FLAT", f"--env={_MASK}={joined(own)}"]
        return flags + mask * (len(own) < len(tiles))

    def refine_opencl(
        self, platform: "ClPlatform", matches: Mapping[str, Match], env: Mapping[str, str]
    ) -> Mapping[str, Match]:
        """Its OpenCL lists the same devices, and a tile answers with its card's address."""
        found = {d.selector: matches[d.selector] for d in platform.devices}
        devices = self._read_mask(env)[0] if self.units else []
        if [match.slot for match in found.values()] != [Slot(slot.address) for slot in devices]:
            return {}
        return {name: found[name]._replace(slot=s) for name, s in zip(found, devices, strict=True)}

    def hwloc_names(self, device: Device) -> Iterator[tuple[str, int, OsDevice]]:
        flat, entries = self._is_flat(self.env), self._entries(self.env)
        for key, tiles in () if self.numbering.doubt else entries.items():
            # A card of one tile has no name for that tile.
            if flat or len(key) == 1 or tiles[0].partition is not None:
                slot = tiles[0] if len(tiles) == 1 else Slot(tiles[0].address)
                if slot == device.slot:
                    name = OsDevice("ze", key[0], device.pci, {}, *key[1:])
                    yield "LevelZero", HWLOC_COPROCESSOR, name


def _driver(tiles: Mapping[PciAddress, int]) -> Driver:
    slots = (Slot(a, n if count > 1 else None) for a, count in tiles.items() for n in range(count))
    return Driver(tuple(map(Unit, slots)))


def _is_max(gpu: PciDevice) -> bool:
    return (gpu.device_id or 0) >> 8 == _MAX


def _is_integrated(gpu: PciDevice) -> bool:
    """Integrated GPUs are at 00:02, though a VM can put a discrete one there."""
    discrete = (gpu.device_id or 0) >> 8 in (_MAX, *_DISCRETE)
    return (gpu.address.bus, gpu.address.device) == (0, 2) and not discrete
