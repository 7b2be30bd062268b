"""AMD's GPUs, and ROCm.

ROCR_VISIBLE_DEVICES filters first. HIP's variables and OpenCL's each count within what it leaves.
"""

import errno
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import ClassVar

from topomap.model.address import PciAddress
from topomap.model.device import Device
from topomap.model.drivers import Driver, Match, Numbering, Slot, Unit
from topomap.model.errors import Notices
from topomap.model.hardware import HWLOC_GPU, OsDevice
from topomap.model.lazy import cached_property
from topomap.model.links import Hop
from topomap.model.opencl import ClPlatform
from topomap.model.parts import PciDevice, PeerLink
from topomap.sysfs.access import DeviceFiles
from topomap.sysfs.files import Files, natural
from topomap.sysfs.pci import PCI, is_asleep
from topomap.vendors.amd import xgmi
from topomap.vendors.amd.kfd import NODES, Kfd
from topomap.vendors.base import GpuUser, Isolation, Vendor
from topomap.vendors.lists import Filtered, entry_for, joined, read_list, unit_at

_ROCR = "ROCR_VISIBLE_DEVICES"
_HIP = "HIP_VISIBLE_DEVICES"
_CUDA = "CUDA_VISIBLE_DEVICES"
_OPENCL = "GPU_DEVICE_ORDINAL"
# These chips are servers' management displays, and not GPUs.
_ES1000 = (0x515E, 0x5969)  # device ids
_RAGE = (0x47, 0x4C, 0x4D, 0x50, 0x52, 0x53, 0x54)  # the high bytes of device ids

_PROCESSES = "sys/class/kfd/kfd/proc"


class Amd(Vendor):
    name = "AMD"
    pci_id = 0x1002
    runtime = "hip"
    device_lists = (_ROCR, _HIP, _CUDA)
    other_variables = (_OPENCL,)
    torch_type = "cuda"
    nccl_attribute = "gcn"
    # Without this variable, the runtime's helper threads take every CPU.
    mask_variables: ClassVar[Mapping[str, str]] = {"HSA_OVERRIDE_CPU_AFFINITY_DEBUG": "0"}
    opencl_library = "libamdocl64.so"
    opencl_query = "amd"
    opencl_platform = "AMD Accelerated Parallel Processing"
    opencl_package = "ROCm's OpenCL runtime, or Mesa's rusticl"
    common_files = ("kfd",)
    opencl_folders = ("/opt/rocm*/lib",)
    bridge_ids = (0x1002, 0x1022)
    kernel_drivers = ("amdgpu",)
    gres_flag = "amd_gpu_env"
    hwloc_prefixes = ("rsmi",)
    hwloc_memory = ("RSMIVRAMSize",)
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
        # The MI300 is a GPU, though its PCI class says accelerator.
        return "gpu" if device.class_id >> 8 == 0x12 else usual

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
        """Return a unit for each name. Several names on one device are its partitions."""
        entries = [(name.address, name.info.get("AMDUUID", "")) for name in names if name.address]
        if unnamed := {gpu.address for gpu in self.gpus} - {name.address for name in names}:
            entries += [(address, "") for address in unnamed]
            entries.sort(key=lambda entry: entry[0])
        addresses = [address for address, _ in entries]
        units = []
        for position, (address, digits) in enumerate(entries):
            is_split = addresses.count(address) > 1
            partition = addresses[:position].count(address) if is_split else None
            uuid = f"GPU-{digits:0>16}" if digits.strip("0") else None
            units.append(Unit(Slot(address, partition), uuid))
        return Driver(tuple(units), ordered=True)

    def is_driven(self, address: PciAddress) -> bool | None:
        if any(unit.slot.address == address for unit in self._kfd.driver.units):
            return True
        is_bound = super().is_driven(address)
        if is_bound is False:
            return False
        # That KFD does not list the GPU is evidence only if all of KFD's list could be read.
        is_listing_whole = not self._kfd.refuses and not self.driver.doubt
        return False if is_listing_whole and (is_bound or self._kfd.present) else None

    @staticmethod
    def rests_link(files: Files, address: PciAddress, hop: Hop) -> bool:
        """Return whether a GPU's link is slow or narrow while the GPU is asleep or mostly idle.

        amdgpu's lower power levels slow the link and may narrow it, down to a single lane.
        """
        has_clock_levels = files.exists(f"{PCI}/{address}/pp_dpm_sclk")
        has_pcie_levels = files.exists(f"{PCI}/{address}/pp_dpm_pcie")
        if has_clock_levels and not has_pcie_levels:  # An MI300 is like this.
            return False
        is_low = hop.below.width == 1 or (hop.below.speed or 0) < (hop.possible_speed or 0)
        if not is_low:
            return False
        if is_asleep(files, address):
            return True
        quiet = (errno.EPERM, errno.EBUSY, errno.EINVAL, errno.EOPNOTSUPP)
        return (files.get(f"{PCI}/{address}/gpu_busy_percent", natural, quiet) or 0) < 50

    def find_withheld(self, dev: DeviceFiles) -> Iterator[Slot]:
        if not self.driver.ordered:  # There is no KFD.
            yield from super().find_withheld(dev)
        elif not self.driver.doubt:  # ROCm cannot use a GPU that KFD does not list.
            listed = {unit.slot for unit in self.driver.units}
            yield from {unit.slot for unit in self.units} - listed
        for unit in self.units:
            if unit.node and dev.denies(unit.node, "dri", "kfd"):
                yield unit.slot

    def number(self) -> Numbering:
        variable = _HIP if _HIP in self.env else _CUDA
        limit = self.limit(_ROCR, variable)
        if not self.units:
            return Numbering([], [], limit)
        outer = _read_rocr(self.env.get(_ROCR), self.usable(self.units))
        inner = _read_clr(self.env.get(variable), outer.units)
        warnings = outer.warnings(_ROCR) | inner.warnings(variable, "HIP")
        doubt = self.driver.doubt and f"hip:N is uncertain: {self.driver.doubt}"
        return Numbering(
            units=self.units, visible=inner.slots, limit=limit, warnings=warnings, doubt=doubt
        )

    def isolate(self, slots: Sequence[Slot]) -> Isolation | None:
        narrowed = self._rocr_value_for(slots)
        if narrowed is None:
            return None
        # Ray refuses ROCR's variable without HIP's, and vLLM a CUDA one that differs from HIP's.
        inner = [_HIP, *(name for name in (_CUDA, _OPENCL) if name in self.env)]
        if self.env.get(_CUDA) == "" and len(self.gpus) < len(self.evidence.gpus):
            inner.remove(_CUDA)  # The empty value is there to hide another vendor's GPUs.
        variables = {_ROCR: narrowed, **dict.fromkeys(inner, joined(range(len(slots))))}
        if hidden := self.hidden_from_opencl:
            shown = (number for number, slot in enumerate(slots) if slot not in hidden)
            variables[_OPENCL] = joined(shown)
        return Isolation(variables, slots)

    def _rocr_value_for(self, slots: Sequence[Slot]) -> str | None:
        """Return the ROCR_VISIBLE_DEVICES that leaves exactly these devices, if there is one."""
        value = self.env.get(_ROCR)
        usable = self.usable(self.units)
        outer = _read_rocr(value, usable).units
        units = [unit for slot in slots for unit in outer if unit.slot == slot]
        if not units:
            return None
        if self.numbering.doubt:
            narrowed = joined(unit.uuid for unit in units)
        else:
            narrowed = joined(entry_for(outer.index(unit), value) for unit in units)
        # The value is read back as a check, since partitions share their GPU's UUID.
        return narrowed if _read_rocr(narrowed, usable).slots == list(slots) else None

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
        self, platform: ClPlatform, matches: Mapping[str, Match], env: Mapping[str, str]
    ) -> Mapping[str, Match]:
        """Return matches for the devices that fit several addresses, and for first partitions."""
        by_order = self._by_kfd_order(platform, env)
        slots = [unit.slot for unit in self.units]
        slots += [match.slot for match in matches.values() if match.slot]
        own = {unit.slot.address for unit in self.units}
        split = {slot.address for slot in slots if slot.partition is not None} & own
        refined = {}
        for device in platform.devices:
            name = device.selector
            slot, resolved_by, candidates = matches[name]
            if candidates and name in by_order:
                refined[name] = Match(by_order[name], "kfd")
            elif slot and slot.address in split and resolved_by != "hwloc":
                # Function 0 of a split GPU is its first partition. hwloc's files do not say which.
                refined[name] = Match(Slot(slot.address, slot.partition or 0), resolved_by)
        return refined

    def _by_kfd_order(self, platform: ClPlatform, env: Mapping[str, str]) -> dict[str, Slot]:
        """Return each OpenCL device's slot by KFD's order, or {} unless every bus agrees with that.

        AMD's OpenCL query gives no PCI domain, but KFD does.
        """
        listed = [] if self.driver.doubt else self.usable(self.driver.units)
        order = _read_clr(env.get(_OPENCL), _read_rocr(env.get(_ROCR), listed).units).slots
        answered = {
            device.selector: device.bus["amd"][:2]
            for device in platform.devices
            if "amd" in device.bus
        }
        expected = [[slot.address.bus, slot.address.device] for slot in order]
        if list(answered.values()) != expected:
            return {}
        return dict(zip(answered, order, strict=True))

    def peer_links(self, notices: Notices) -> Iterable[PeerLink]:
        own = {gpu.address for gpu in self.gpus}
        found = [link for link in xgmi.from_file(self.evidence.hwloc) if link.ends <= own]
        return found or self._kfd.peer_links

    @property
    def knows_links(self) -> bool:
        file = self.evidence.hwloc
        in_file = file.link_counts is not None or "XGMIBandwidth" in file.bandwidths
        return in_file or (self._kfd.present and not self.driver.doubt)

    def users(self, notices: Notices) -> list[GpuUser] | None:
        """Return the processes that KFD lists with a queue or with memory on a GPU."""
        files = self.evidence.files
        users = []
        for pid in files.numbered(_PROCESSES):
            folder = f"{_PROCESSES}/{pid}"
            queues = files.numbered(f"{folder}/queues")
            queue_gpus = {files.get(f"{folder}/queues/{queue}/gpuid", str) for queue in queues} - {
                None
            }
            for unit in self.driver.units:
                has_queue = unit.instance in queue_gpus
                if has_queue or (files.get(f"{folder}/vram_{unit.instance}", int) or 0) > 0:
                    users.append(GpuUser(pid, unit.slot.address))
        return users if files.exists(_PROCESSES) else None

    def container_flags(
        self, devices: Sequence[Device], engine: str, notices: Notices
    ) -> list[str]:
        return ["--device=/dev/kfd", *super().container_flags(devices, engine, notices)]

    def hwloc_names(self, device: Device) -> Iterator[tuple[str, int, OsDevice]]:
        visible = self.numbering.visible
        if device.slot in visible:
            info = {"GPUModel": device.model or "", "AMDUUID": (device.uuid or "")[len("GPU-") :]}
            number = visible.index(device.slot)
            name = OsDevice(prefix="rsmi", number=number, address=device.pci, info=info)
            yield "RSMI", HWLOC_GPU, name


def _read_rocr(value: str | None, units: Sequence[Unit]) -> Filtered:
    """Return the units that ROCR_VISIBLE_DEVICES leaves, given its value or None if it is unset.

    This follows ROCR-Runtime's amd_filter_device.cpp, which trims entries and ignores their case.
    """

    def find(entry: str) -> Unit | None:
        entry = entry.strip().upper()
        if re.fullmatch(r"\+?\d{1,18}", entry, re.ASCII):
            return unit_at(units, int(entry))
        found = [unit for unit in units if (unit.uuid or "").upper().startswith(entry)]
        return found[0] if len(found) == 1 and len(entry) > len("GPU-") else None

    return Filtered(list(units)) if value is None else read_list(value, find, repeats="stop")


def _read_clr(value: str | None, units: Sequence[Unit]) -> Filtered:
    """Return the units that HIP's or OpenCL's variable leaves, given its value or None if unset.

    This follows rocdevice.cpp in clr, which serves both runtimes and takes entries as typed.
    """

    def find(entry: str) -> Unit | None:
        if re.fullmatch(r"0|[1-9]\d{0,17}", entry, re.ASCII):
            return unit_at(units, int(entry))
        fits = (unit for unit in units if (unit.uuid or "").startswith(entry))
        return next(fits, None) if entry.startswith("GPU-") else None

    if value is None:
        return Filtered(list(units))
    # clr's flags.cpp drops a pair of quotes, and turns an empty value into one that names nothing.
    return read_list(re.sub(r'^ *"(.+)" *$', r"\1", value), find, repeats="skip")
