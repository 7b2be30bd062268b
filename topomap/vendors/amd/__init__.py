"""AMD's GPUs, and ROCm.

ROCR_VISIBLE_DEVICES filters first. HIP's variables and OpenCL's each count within what it leaves.
"""

import errno
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar

from topomap.model.address import PciAddress
from topomap.model.device import Device
from topomap.model.drivers import Driver, Match, Numbering, Slot, Unit
from topomap.model.errors import Notices
from topomap.model.hardware import HWLOC_GPU, OsDevice
from topomap.model.lazy import cached_property
from topomap.model.parts import PciDevice, PeerLink
from topomap.sysfs.access import DeviceFiles
from topomap.sysfs.files import Files, natural
from topomap.sysfs.pci import PCI, is_asleep
from topomap.vendors.amd.kfd import NODES, Kfd
from topomap.vendors.base import GpuUser, Isolation, Vendor
from topomap.vendors.lists import Filtered, entry_for, joined, read_list, unit_at

if TYPE_CHECKING:
    from topomap.model.links import Hop
    from topomap.model.opencl import ClPlatform

_ROCR, _HIP, _CUDA = "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"
_OPENCL = "GPU_DEVICE_ORDINAL"
# Management displays: two device ids, and the high bytes of the Rage chips'.
_ES1000, _RAGE = (0x515E, 0x5969), (0x47, 0x4C, 0x4D, 0x50, 0x52, 0x53, 0x54)

_PROCESSES = "sys/class/kfd/kfd/proc"


class Amd(Vendor):
    name, pci_id, runtime = "AMD", 0x1002, "hip"
    torch_type, nccl_attribute = "cuda", "gcn"
    device_lists, other_variables = (_ROCR, _HIP, _CUDA), (_OPENCL,)
    # Otherwise the runtime's helper threads take every CPU.
    mask_variables: ClassVar[Mapping[str, str]] = {"HSA_OVERRIDE_CPU_AFFINITY_DEBUG": "0"}
    opencl_library, opencl_query = "libamdocl64.so", "amd"
    opencl_platform = "AMD Accelerated Parallel Processing"
    opencl_package = "ROCm's OpenCL runtime, or Mesa's rusticl"
    common_files = ("kfd",)
    opencl_folders = ("/opt/rocm*/lib",)
    bridge_ids, kernel_drivers = (0x1002, 0x1022), ("amdgpu",)
    gres_flag = "amd_gpu_env"
    hwloc_prefixes, hwloc_memory = ("rsmi",), ("RSMIVRAMSize",)
    partitions_have_files = True
    recorded_files: ClassVar[Mapping[str, str]] = {
        f"{NODES}/#": "properties gpu_id name",
        **{f"{NODES}/#/{kind}/#": "properties" for kind in ("io_links", "p2p_links", "mem_banks")},
    }
    recorded_attributes = "mem_info_vram_total"
    waking_attributes = "gpu_busy_percent pp_dpm_sclk pp_dpm_pcie"
    recorded_folders = (f"{NODES}/#",)

    @staticmethod
    def classify(device: PciDevice, usual: str | None) -> str | None:
        model = device.device_id or 0
        if device.class_id == 0x0300 and (model in _ES1000 or model >> 8 in _RAGE):
            return None
        return "gpu" if device.class_id >> 8 == 0x12 else usual  # as the MI300 is

    @cached_property
    def _kfd(self) -> Kfd:
        return Kfd(self.evidence.files, self.evidence.hardware.pci_classes)

    def read_driver(self) -> Driver:
        return self._kfd.driver

    def read_memory(self, slot: Slot) -> int | None:
        path = f"{PCI}/{slot.address}/mem_info_vram_total"
        whole = self.evidence.files.get(path, natural) if slot.partition is None else None
        return whole or self._kfd.memory_bytes(slot)

    def read_hwloc(self, names: Sequence[OsDevice]) -> Driver:
        """Several names on one device are its partitions."""
        entries = [(name.address, name.info.get("AMDUUID", "")) for name in names if name.address]
        if unnamed := {gpu.address for gpu in self.gpus} - {name.address for name in names}:
            entries = sorted([*entries, *((a, "") for a in unnamed)], key=lambda entry: entry[0])
        addresses = [address for address, _ in entries]
        units = []
        for position, (address, uuid) in enumerate(entries):
            part = addresses[:position].count(address) if addresses.count(address) > 1 else None
            units.append(Unit(Slot(address, part), f"GPU-{uuid:0>16}" if uuid.strip("0") else None))
        return Driver(tuple(units), ordered=True)

    def is_driven(self, address: PciAddress) -> bool | None:
        if any(unit.slot.address == address for unit in self._kfd.driver.units):
            return True
        if (is_bound := super().is_driven(address)) is False:
            return False
        is_listing_whole = not self._kfd.refuses and not self.driver.doubt
        return False if is_listing_whole and (is_bound or self._kfd.present) else None

    @staticmethod
    def rests_link(files: Files, address: PciAddress, hop: "Hop") -> bool:
        """amdgpu's lower power levels slow the link and may narrow it, down to a single lane."""
        has = {name: files.exists(f"{PCI}/{address}/pp_dpm_{name}") for name in ("sclk", "pcie")}
        if has["sclk"] and not has["pcie"]:  # It has power levels but none for PCIe, as an MI300.
            return False
        is_low = hop.below.width == 1 or (hop.below.speed or 0) < (hop.possible_speed or 0)
        if not is_low or is_asleep(files, address):
            return is_low
        quiet = (errno.EPERM, errno.EBUSY, errno.EINVAL, errno.EOPNOTSUPP)
        return (files.get(f"{PCI}/{address}/gpu_busy_percent", natural, quiet) or 0) < 50

    def find_withheld(self, dev: DeviceFiles) -> Iterator[Slot]:
        if not self.driver.ordered:  # there is no KFD
            yield from super().find_withheld(dev)
        elif not self.driver.doubt:
            yield from {unit.slot for unit in self.units} - {u.slot for u in self.driver.units}
        yield from (u.slot for u in self.units if u.node and dev.denies(u.node, "dri", "kfd"))

    def number(self) -> Numbering:
        variable = _HIP if _HIP in self.env else _CUDA
        limit = self.limit(_ROCR, variable)
        if not self.units:
            return Numbering([], [], limit)
        outer = _read_rocr(self.env.get(_ROCR), self.usable(self.units))
        inner = _read_clr(self.env.get(variable), outer.units)
        warnings = outer.warnings(_ROCR) | inner.warnings(variable, "HIP")
        doubt = self.driver.doubt and f"hip:N is uncertain: {self.driver.doubt}"
        return Numbering(self.units, inner.slots, limit, warnings, doubt)

    def isolate(self, slots: Sequence[Slot]) -> Isolation | None:
        value, usable = self.env.get(_ROCR), self.usable(self.units)
        outer = _read_rocr(value, usable).units
        if not (units := [u for slot in slots for u in outer if u.slot == slot]):
            return None
        entries = [entry_for(outer.index(unit), value) for unit in units]
        narrowed = joined((u.uuid for u in units) if self.numbering.doubt else entries)
        if _read_rocr(narrowed, usable).slots != list(slots):  # partitions share their GPU's UUID
            return None
        # Ray refuses ROCR's variable without HIP's, and vLLM a CUDA one that differs from HIP's.
        inner = [_HIP, *(name for name in (_CUDA, _OPENCL) if name in self.env)]
        if self.env.get(_CUDA) == "" and len(self.gpus) < len(self.evidence.gpus):
            inner.remove(_CUDA)  # it is there to hide another vendor's GPUs
        variables = {_ROCR: narrowed, **dict.fromkeys(inner, joined(range(len(slots))))}
        if hidden := self.hidden_from_opencl:
            variables[_OPENCL] = joined(n for n, slot in enumerate(slots) if slot not in hidden)
        return Isolation(variables, slots)

    @cached_property
    def opencl_visible(self) -> Sequence[Slot]:
        outer = _read_rocr(self.env.get(_ROCR), self.usable(self.units)).units
        return _read_clr(self.env.get(_OPENCL), outer).slots

    @cached_property
    def hidden_from_opencl(self) -> Collection[Slot]:
        # Slurm gives every variable the same value. That filters twice, which nobody means.
        if self.env.get(_OPENCL) in (None, self.env.get(_ROCR)):
            return ()
        return set(self.numbering.visible) - set(self.opencl_visible)

    def left_out(self) -> Iterable[PciDevice]:
        driver = self.evidence.hardware.driver
        driven = (gpu for gpu in self.gpus if driver(gpu.address) in ("amdgpu", None))
        return [gpu for gpu in driven if self._kfd.present and self.is_driven(gpu.address) is False]

    def refine_opencl(
        self, platform: "ClPlatform", matches: Mapping[str, Match], env: Mapping[str, str]
    ) -> Mapping[str, Match]:
        by_order, refined = self._by_kfd_order(platform, env), {}
        slots = [
            *(unit.slot for unit in self.units),
            *filter(None, (m.slot for m in matches.values())),
        ]
        own = {unit.slot.address for unit in self.units}
        split = {slot.address for slot in slots if slot.partition is not None} & own
        for name in (device.selector for device in platform.devices):
            slot, resolved_by, candidates = matches[name]
            if candidates and name in by_order:
                refined[name] = Match(by_order[name], "kfd")
            elif slot and slot.address in split and resolved_by != "hwloc":
                # Function 0 of a split GPU is its first partition. hwloc's files do not say which.
                refined[name] = Match(Slot(slot.address, slot.partition or 0), resolved_by)
        return refined

    def _by_kfd_order(self, platform: "ClPlatform", env: Mapping[str, str]) -> dict[str, Slot]:
        """AMD's query has no PCI domain. KFD's order has, if the counts and every bus agree."""
        listed = [] if self.driver.doubt else self.usable(self.driver.units)
        order = _read_clr(env.get(_OPENCL), _read_rocr(env.get(_ROCR), listed).units).slots
        buses = {d.selector: d.bus["amd"][:2] for d in platform.devices if "amd" in d.bus}
        agree = list(buses.values()) == [[s.address.bus, s.address.device] for s in order]
        return dict(zip(buses, order, strict=True)) if agree else {}

    def peer_links(self, notices: Notices) -> Iterable[PeerLink]:
        from topomap.vendors.amd import xgmi

        own = {gpu.address for gpu in self.gpus}
        found = [link for link in xgmi.from_file(self.evidence.hwloc) if link.ends <= own]
        return found or self._kfd.peer_links

    @property
    def knows_links(self) -> bool:
        file = self.evidence.hwloc
        in_file = file.link_counts is not None or "XGMIBandwidth" in file.bandwidths
        return in_file or (self._kfd.present and not self.driver.doubt)

    def users(self, notices: Notices) -> list[GpuUser] | None:
        files, users = self.evidence.files, []
        for pid in files.numbered(_PROCESSES):
            queues = files.numbered(f"{_PROCESSES}/{pid}/queues")
            busy = {files.get(f"{_PROCESSES}/{pid}/queues/{n}/gpuid", str) for n in queues}
            users += [
                GpuUser(pid, unit.slot.address)
                for unit in self.driver.units
                if unit.instance in busy - {None}
                or (files.get(f"{_PROCESSES}/{pid}/vram_{unit.instance}", int) or 0) > 0
            ]
        return users if files.exists(_PROCESSES) else None

    def container_flags(
        self, devices: Sequence[Device], engine: str, notices: Notices
    ) -> list[str]:
        return ["--device=/dev/kfd", *super().container_flags(devices, engine, notices)]

    def hwloc_names(self, device: Device) -> Iterator[tuple[str, int, OsDevice]]:
        if device.slot in (visible := self.numbering.visible):
            info = {"GPUModel": device.model or "", "AMDUUID": (device.uuid or "")[4:]}
            yield "RSMI", HWLOC_GPU, OsDevice("rsmi", visible.index(device.slot), device.pci, info)


def _read_rocr(value: str | None, units: Sequence[Unit]) -> Filtered:
    """As ROCR-Runtime's amd_filter_device.cpp: entries are trimmed, and in any case."""

    def find(entry: str) -> Unit | None:
        entry = entry.strip().upper()
        if re.fullmatch(r"\+?\d{1,18}", entry, re.ASCII):
            return unit_at(units, int(entry))
        found = [unit for unit in units if (unit.uuid or "").upper().startswith(entry)]
        return found[0] if len(found) == 1 and len(entry) > len("GPU-") else None

    return Filtered(list(units)) if value is None else read_list(value, find, repeats="stop")


def _read_clr(value: str | None, units: Sequence[Unit]) -> Filtered:
    """As clr's rocdevice.cpp, which serves HIP and OpenCL: entries are taken as typed."""

    def find(entry: str) -> Unit | None:
        if re.fullmatch(r"0|[1-9]\d{0,17}", entry, re.ASCII):
            return unit_at(units, int(entry))
        fits = (unit for unit in units if (unit.uuid or "").startswith(entry))
        return next(fits, None) if entry.startswith("GPU-") else None

    if value is None:
        return Filtered(list(units))
    # Its flags.cpp drops a pair of quotes, and turns an empty value into one that names nothing.
    return read_list(re.sub(r'^ *"(.+)" *$', r"\1", value), find, repeats="skip")
