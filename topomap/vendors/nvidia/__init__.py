"""NVIDIA's GPUs, and CUDA."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import ClassVar

from topomap.model.address import PciAddress, as_address
from topomap.model.device import Device
from topomap.model.drivers import Answer, Driver, Numbering, Slot, Unit
from topomap.model.errors import Notice, Notices, quoted
from topomap.model.hardware import HWLOC_COPROCESSOR, HWLOC_GPU, OsDevice
from topomap.model.lazy import cached_property
from topomap.model.parts import PeerLink, as_size
from topomap.sysfs.access import DeviceFiles
from topomap.vendors.base import GpuUser, Isolation, Vendor
from topomap.vendors.lists import Filtered, entry_for, joined
from topomap.vendors.nvidia import cuda, nvlink, procfs

_VISIBLE = "CUDA_VISIBLE_DEVICES"
_ORDER = "CUDA_DEVICE_ORDER"
# CUDA looks for an MPS daemon in the folder that this variable names, or else at this socket.
_MPS_FOLDER = "CUDA_MPS_PIPE_DIRECTORY"
_MPS_SOCKET = "tmp/nvidia-mps/control"


class Nvidia(Vendor):
    name = "NVIDIA"
    pci_id = 0x10DE
    runtime = "cuda"
    device_lists = (_VISIBLE,)
    other_variables = (_ORDER, _MPS_FOLDER)
    torch_type = "cuda"
    nccl_attribute = "sm"
    opencl_library = "libnvidia-opencl.so.1"
    opencl_query = "nv"
    opencl_platform = "NVIDIA CUDA"
    opencl_package = "the OpenCL part of NVIDIA's driver (in a container, its compute capability)"
    opencl_folders = ("/usr/local/nvidia/lib64",)
    kernel_drivers = ("nvidia",)
    hwloc_prefixes = ("cuda", "nvml")
    hwloc_memory = ("CUDAGlobalMemorySize",)
    questions: ClassVar[Mapping[str, object]] = {
        "cuda": [{"pci": str, "uuid": str}],
        "nvml": [{"pci": str, "mig": [{"uuid": str, "instance": str}], "nvlinks": [str]}],
        "nvml-processes": None,
    }
    recorded_files: ClassVar[Mapping[str, str]] = {f"{procfs.GPUS}/*": "numa_status"}
    recorded_lines: ClassVar[Mapping[str, str]] = {
        f"{procfs.GPUS}/*/information": r"(Model|GPU UUID|Bus Location|Device Minor|GPU Excluded)\s*:"  # noqa: E501
    }
    recorded_folders = (
        procfs.GPUS,
        f"{procfs.GPUS}/*",
        f"{procfs.CAPABILITIES}/gpu#/mig/gi#/ci#",
        _MPS_SOCKET,
    )
    memory_nodes = staticmethod(procfs.read_memory_nodes)
    _asked_cuda = False  # `number` sets this if sysfs cannot say which GPU an index means.

    @cached_property
    def _information(self) -> dict[PciAddress, dict[str, str]]:
        return procfs.read_information(self.evidence.files)

    def read_driver(self) -> Driver:
        files = self.evidence.files
        driver = procfs.read_driver(files, self._information)
        gpus = [unit for unit in driver.units if unit.slot.partition is None]
        has_minors = gpus and all(unit.node for unit in gpus)
        if has_minors or not self.gpus:
            return driver
        if 0 < len(files.numbered("dev", "nvidia")) < len(self.gpus):
            return driver._replace(
                doubt="only some GPUs have device files, and /proc does not say which"
            )
        return driver

    def read_hwloc(self, names: Sequence[OsDevice]) -> Driver:
        """Return the GPUs in CUDA's order if the file names them all, or else in PCI order."""
        pci_order = [gpu.address for gpu in self.gpus]
        uuids = {
            name.address: name.info.get("NVIDIAUUID") for name in names if name.prefix == "nvml"
        }
        cuda_order = [name.address for name in names if name.prefix == "cuda" and name.address]
        ordered = sorted(cuda_order) == pci_order
        addresses = cuda_order if ordered else pci_order
        units = tuple(Unit(Slot(address), uuids.get(address)) for address in addresses)
        return Driver(units, ordered)

    def is_driven(self, address: PciAddress) -> bool | None:
        if super().is_driven(address) is False:
            return False
        if not self.evidence.files.exists(procfs.GPUS):
            return None
        information = self._information.get(address)
        if information is None or information.get("GPU Excluded") == "Yes":
            return False
        # procfs also lists a GPU that failed to start. NVML does not, nor one that is withheld.
        answer = None if Slot(address) in self.withheld else self.evidence.ask("nvml")
        if not answer or answer.error:
            return True
        return any(as_address(gpu["pci"]) == address for gpu in answer.data)

    def find_withheld(self, dev: DeviceFiles) -> Iterator[Slot]:
        for unit in self.units:
            if unit.slot.partition is None and self._is_withheld(unit, dev):
                yield unit.slot

    def _is_withheld(self, gpu: Unit, dev: DeviceFiles) -> bool:
        if information := self._information.get(gpu.slot.address):
            is_denied = bool(gpu.node and dev.denies(gpu.node, "nvidia"))
            return is_denied or information.get("GPU Excluded") == "Yes"
        if gpu in self.driver.units:
            return False
        if self.driver.units:  # A container's procfs lists only its own GPUs.
            return True
        # CUDA cannot use a GPU that nouveau or VFIO has.
        return self.evidence.hardware.driver(gpu.slot.address) not in (None, "nvidia")

    def number(self) -> Numbering:
        """Return CUDA's devices: from sysfs where that is certain, and otherwise by asking CUDA."""
        limit = self.limit(_VISIBLE)
        if not self.units and not self._has_gpus_off_the_bus():
            return Numbering([], [], limit)
        order = self.env.get(_ORDER)
        units = self.units
        if order == "PCI_BUS_ID" or not self.driver.ordered:
            units = sorted(units, key=lambda unit: unit.slot.address)
        if order not in (None, "FASTEST_FIRST", "PCI_BUS_ID"):
            bad = f"{_ORDER}={quoted(order)} is not PCI_BUS_ID or FASTEST_FIRST, so CUDA"
            warnings = {_ORDER: Notice("visibility", f"{bad} will not start")}
            return Numbering(units=units, visible=[], limit=f"{bad} offers", warnings=warnings)
        if any(unit.instance for unit in units) or "MIG-" in self.env.get(_VISIBLE, ""):
            units = cuda.with_mig_uuids(units, self.evidence.ask("nvml"))
        return self._number_visible(units, limit)

    def _number_visible(self, units: list[Unit], limit: str) -> Numbering:
        """Return the numbering that CUDA_VISIBLE_DEVICES makes of `units`."""
        value = self.env.get(_VISIBLE)
        usable = self.usable(units)
        gpus = [unit for unit in usable if unit.slot.partition is None]
        instances = [unit for unit in usable if unit.slot.partition is not None]
        result = cuda.read_visible(value, gpus, instances)
        guess = Numbering(units, result.slots, limit)

        if self._may_use_mps and value != "" and not instances:
            return self._ask_cuda(guess, "an MPS daemon may renumber or split the GPUs")

        if cause := self._why_sysfs_cannot_say(result, gpus, instances):
            if value is None and instances and all(unit.uuid for unit in instances):
                # Each GPU that is split gives way to its MIG instances.
                split = {Slot(unit.slot.address) for unit in instances}
                visible = [unit.slot for unit in usable if unit.slot not in split]
                guess = guess._replace(visible=visible, only_order_in_doubt=True)
            elif not result.bad_entry and set(result.units) <= set(instances):
                guess = guess._replace(only_order_in_doubt=True)
            return self._ask_cuda(guess, cause)

        by_speed = self.env.get(_ORDER) != "PCI_BUS_ID" and not self.driver.ordered
        if result.units and by_speed and not cuda.names_uuids(value) and self._differ(gpus):
            fastest = self._fastest_first(gpus)
            if not fastest:
                cause = "the GPUs differ and CUDA puts the fastest first"
                guess = guess._replace(only_order_in_doubt=len(result.units) == len(gpus))
                return self._ask_cuda(guess, cause, f"; set {_ORDER}=PCI_BUS_ID")
            result = cuda.read_visible(value, fastest, [])
        warnings = result.warnings(_VISIBLE)
        return Numbering(units=units, visible=result.slots, limit=limit, warnings=warnings)

    @property
    def _may_use_mps(self) -> bool:
        return bool(self.env.get(_MPS_FOLDER)) or self.evidence.files.exists(_MPS_SOCKET)

    def _has_gpus_off_the_bus(self) -> bool:
        """Return whether there are signs of GPUs that no PCI bus shows, as under gVisor and WSL."""
        signs = ("dev/nvidiactl", "usr/lib/wsl/lib/libcuda.so.1")
        if self.evidence.live and any(map(self.evidence.files.exists, signs)):
            return True
        return any(answer.question == "cuda" and answer.data for answer in self.evidence.recorded)

    def _why_sysfs_cannot_say(
        self, result: Filtered, gpus: list[Unit], instances: list[Unit]
    ) -> str | None:
        """Return why `result`, which was worked out from sysfs, may be wrong, or else None."""
        value = self.env.get(_VISIBLE)
        if not self.units:
            return "sysfs does not list NVIDIA's GPUs"
        if self.driver.doubt and value != "":
            return self.driver.doubt
        if instances and result.units and (len(result.units) > 1 or result.units[0] in gpus):
            # How CUDA lists MIG instances has changed from driver to driver.
            split = {unit.slot.address for unit in instances}
            if not cuda.names_uuids(value) or any(slot.address in split for slot in result.slots):
                return "MIG is on"
        elif cuda.names_uuids(value) and result.bad_entry:
            if "MIG-" in result.bad_entry:
                return "sysfs does not list MIG ids"
            if not all(unit.uuid for unit in gpus):
                return "the GPUs' UUIDs are not known"
        return None

    def _differ(self, gpus: list[Unit]) -> bool:
        """Return whether the GPUs are of more than one model."""
        ids = {self.evidence.hardware.pci_device(unit.slot.address).device_id for unit in gpus}
        return len(ids) > 1 or len({unit.model for unit in gpus if unit.model}) > 1

    def _fastest_first(self, gpus: list[Unit]) -> list[Unit]:
        """Return the GPUs in the order that CUDA gives with none hidden, or [] if it cannot say."""
        unfiltered = {name: value for name, value in self.env.items() if name != _VISIBLE}
        answer = self.evidence.ask("cuda", unfiltered)
        if not answer or answer.error:
            return []
        order = [as_address(device["pci"]) for device in answer.data]
        return [unit for address in order for unit in gpus if unit.slot.address == address]

    def _ask_cuda(self, guess: Numbering, cause: str, advice: str = "") -> Numbering:
        """Return the numbering that CUDA itself gives or, failing that, `guess` marked as in doubt.

        `cause` says why CUDA had to be asked, and `advice` ends the message of doubt.
        """
        answer = self.evidence.ask("cuda", self.env)
        self._asked_cuda = True
        if answer and not answer.error:
            units, visible = cuda.as_cuda_lists(guess.units, answer)
            return Numbering(units, visible, guess.limit)
        failure = f" could not be asked ({answer.error})" if answer else "'s answer is not recorded"
        return guess._replace(doubt=f"cuda:N is uncertain: {cause}, and CUDA{failure}{advice}")

    def isolate(self, slots: Sequence[Slot]) -> Isolation | None:
        numbering = self.numbering
        value = self.env.get(_VISIBLE)
        if numbering.doubt and value and not numbering.only_order_in_doubt:
            return None  # The user's list may not include the GPU that we take it to.
        uuids = {unit.slot: unit.uuid for unit in numbering.units}
        known_to_driver = {unit.slot for unit in self.units}
        entries = []
        for slot in slots:
            # The parts into which MPS splits a GPU can be named only by their numbers.
            is_mps_part = slot.partition is not None and slot not in known_to_driver
            prefers_uuid = self._asked_cuda and not (is_mps_part and self._may_use_mps)
            is_visible = slot in numbering.visible
            uuid = uuids.get(slot)
            if uuid and (prefers_uuid or not is_visible):
                entries.append(uuid)
            elif is_visible and not numbering.doubt:
                entries.append(entry_for(numbering.visible.index(slot), value))
            else:
                return None
        return Isolation({_VISIBLE: joined(entries)}, slots)

    def isolate_numbers(self, numbers: Sequence[int]) -> dict[str, str] | None:
        # Only the user's own entries are safe to use without knowing which GPUs they are.
        value = self.env.get(_VISIBLE)
        if not value:
            return None
        return {_VISIBLE: joined(entry_for(number, value) for number in numbers)}

    def device_file(self, slot: Slot) -> str | None:
        return next((unit.node for unit in self.driver.units if unit.slot == slot), None)

    @staticmethod
    def usual_device_file(position: int) -> str:
        return f"nvidia{position}"

    @staticmethod
    def answer(question: str) -> object:
        from topomap.vendors.nvidia.libraries import QUESTIONS  # It needs ctypes.

        return QUESTIONS[question]()

    def ask_for_recording(self) -> None:
        self.evidence.ask("nvml")

    def read_memory(self, slot: Slot) -> int | None:
        answer = self.evidence.ask("nvml")
        if not answer or answer.error:
            return None
        instance = next((unit.instance for unit in self.units if unit.slot == slot), None)
        # Recordings of release 0.2.0 lack the key "memory".
        for gpu in answer.data:
            if as_address(gpu["pci"]) != slot.address:
                continue
            if slot.partition is None:
                return as_size(gpu.get("memory"))
            for mig in gpu["mig"]:
                if mig["instance"] == instance:
                    return as_size(mig.get("memory"))
        return None

    def peer_links(self, notices: Notices) -> Iterable[PeerLink]:
        addresses = sorted({unit.slot.address for unit in self.numbering.units})
        gpus = list(map(self.evidence.hardware.pci_device, addresses))
        answer = self.evidence.ask("nvml") if len(gpus) > 1 else None
        if answer and not answer.error:
            return nvlink.from_nvml(gpus, answer)
        if answer:
            notices.add("nvlink-unknown", f"NVLinks are not shown: {answer.error}")
        if counts := self.evidence.hwloc.link_counts:
            return nvlink.from_counts(gpus, counts)
        matrix = self.evidence.hwloc.bandwidths.get("NVLinkBandwidth")
        return nvlink.from_hwloc(gpus, matrix) if matrix else ()

    @property
    def knows_links(self) -> bool:
        file = self.evidence.hwloc
        if file.link_counts is not None or "NVLinkBandwidth" in file.bandwidths:
            return True
        if len(self.gpus) < 2:
            return False
        answer = self.evidence.ask("nvml")
        return answer is not None and not answer.error

    @property
    def why_no_links(self) -> str | None:
        if self.knows_links or sum(map(nvlink.may_have_links, self.gpus)) < 2:
            return None
        if self.evidence.ask("nvml"):  # NVML has failed, and `peer_links` says why.
            return None
        return "these GPUs may have NVLinks, but the recording has no data on them"

    def users(self, notices: Notices) -> list[GpuUser] | None:
        answer: Answer | None = self.evidence.ask("nvml-processes") if self.driver.units else None
        if answer and answer.error:
            notices.add("nvml-unavailable", f"NVML cannot say who uses a GPU: {answer.error}")
        if not answer or answer.error:
            return None
        return [
            GpuUser(pid, PciAddress(gpu["pci"]), pid in gpu["computing"])
            for gpu in answer.data
            for pid in gpu["pids"]
        ]

    def container_flags(
        self, devices: Sequence[Device], engine: str, notices: Notices
    ) -> list[str]:
        """Return flags that name each GPU by its UUID or else by NVML's index, in PCI order."""
        order = [gpu.address for gpu in self.gpus]
        names = []
        for device in devices:
            slot = device.slot
            if not slot:
                continue
            if device.uuid:
                names.append(device.uuid)
            elif slot.partition is None:
                names.append(str(order.index(slot.address)))
            else:
                names.append(f"{order.index(slot.address)}:{slot.partition}")
        if engine == "podman":
            return [f"--device=nvidia.com/gpu={name}" for name in names]
        # Docker reads the value as a line of CSV.
        listed = f"device={','.join(names)}"
        return ["--gpus", f'"{listed}"' if len(names) > 1 else listed]

    def hwloc_names(self, device: Device) -> Iterator[tuple[str, int, OsDevice]]:
        model = {"GPUModel": device.model or ""}
        visible = self.numbering.visible
        if device.slot in visible:
            number = visible.index(device.slot)
            name = OsDevice(prefix="cuda", number=number, address=device.pci, info=model)
            yield "CUDA", HWLOC_COPROCESSOR, name
        gpus = [Slot(gpu.address) for gpu in self.gpus]
        if device.slot in gpus:
            number = gpus.index(device.slot)
            info = {**model, "NVIDIAUUID": device.uuid or ""}
            name = OsDevice(prefix="nvml", number=number, address=device.pci, info=info)
            yield "NVML", HWLOC_GPU, name
