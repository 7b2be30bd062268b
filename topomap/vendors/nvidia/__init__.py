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
from topomap.vendors.nvidia import cuda, procfs

_VISIBLE, _ORDER = "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"
# CUDA looks for an MPS daemon in the folder that this variable names, or else at this socket.
_MPS_FOLDER, _MPS_SOCKET = "CUDA_MPS_PIPE_DIRECTORY", "tmp/nvidia-mps/control"


class Nvidia(Vendor):
    name, pci_id, runtime = "NVIDIA", 0x10DE, "cuda"
    torch_type, nccl_attribute = "cuda", "sm"
    device_lists, other_variables = (_VISIBLE,), (_ORDER, _MPS_FOLDER)
    opencl_library, opencl_query = "libnvidia-opencl.so.1", "nv"
    opencl_platform = "NVIDIA CUDA"
    opencl_package = "the OpenCL part of NVIDIA's driver (in a container, its compute capability)"
    opencl_folders = ("/usr/local/nvidia/lib64",)
    kernel_drivers = ("nvidia",)
    hwloc_prefixes, hwloc_memory = ("cuda", "nvml"), ("CUDAGlobalMemorySize",)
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
    _asked_cuda = False  # because sysfs could not say what an index means

    @cached_property
    def _information(self) -> dict[PciAddress, dict[str, str]]:
        return procfs.read_information(self.evidence.files)

    def read_driver(self) -> Driver:
        files = self.evidence.files
        driver = procfs.read_driver(files, self._information)
        gpus = [unit for unit in driver.units if unit.slot.partition is None]
        has_minors = gpus and all(unit.node for unit in gpus)
        if (
            self.gpus
            and not has_minors
            and 0 < len(files.numbered("dev", "nvidia")) < len(self.gpus)
        ):
            return driver._replace(doubt="only some GPUs have device files, and procfs lacks which")
        return driver

    def read_hwloc(self, names: Sequence[OsDevice]) -> Driver:
        gpus = [gpu.address for gpu in self.gpus]
        uuids = {n.address: n.info.get("NVIDIAUUID") for n in names if n.prefix == "nvml"}
        order = [n.address for n in names if n.prefix == "cuda" and n.address]
        ordered = sorted(order) == gpus
        units = (
            Unit(Slot(address), uuids.get(address)) for address in (order if ordered else gpus)
        )
        return Driver(tuple(units), ordered)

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
        for unit in (unit for unit in self.units if unit.slot.partition is None):
            if information := self._information.get(unit.slot.address):
                denied = unit.node and dev.denies(unit.node, "nvidia")
                if denied or information.get("GPU Excluded") == "Yes":
                    yield unit.slot
            # A container's procfs lists only its own GPUs. CUDA cannot use nouveau's or VFIO's.
            elif unit not in self.driver.units and (
                self.driver.units
                or self.evidence.hardware.driver(unit.slot.address) not in (None, "nvidia")
            ):
                yield unit.slot

    def number(self) -> Numbering:
        value, order = self.env.get(_VISIBLE), self.env.get(_ORDER)
        limit, units = self.limit(_VISIBLE), self.units
        if not units and not self._has_gpus_off_the_bus():
            return Numbering([], [], limit)
        if order == "PCI_BUS_ID" or not self.driver.ordered:
            units = sorted(units, key=lambda unit: unit.slot.address)
        if order not in (None, "FASTEST_FIRST", "PCI_BUS_ID"):
            bad = f"{_ORDER}={quoted(order)} is not PCI_BUS_ID or FASTEST_FIRST, so CUDA"
            warning = Notice("visibility", f"{bad} will not start")
            return Numbering(units, [], f"{bad} offers", {_ORDER: warning})
        if any(unit.instance for unit in units) or "MIG-" in (value or ""):
            units = cuda.with_mig_uuids(units, self.evidence.ask("nvml"))
        gpus = [unit for unit in self.usable(units) if unit.slot.partition is None]
        instances = [unit for unit in self.usable(units) if unit.slot.partition is not None]
        result = cuda.read_visible(value, gpus, instances)
        guess = Numbering(units, result.slots, limit)
        if self._may_use_mps and value != "" and not instances:
            return self._ask_cuda(guess, "an MPS daemon may renumber or split the GPUs")
        if cause := self._why_sysfs_cannot_say(result, gpus, instances):
            named = not result.bad_entry and set(result.units) <= set(instances)
            if value is None and instances and all(unit.uuid for unit in instances):
                split, named = {Slot(unit.slot.address) for unit in instances}, True
                guess = guess._replace(
                    visible=[u.slot for u in self.usable(units) if u.slot not in split]
                )
            return self._ask_cuda(guess._replace(only_order_in_doubt=named), cause)
        by_speed = order != "PCI_BUS_ID" and not self.driver.ordered
        if result.units and by_speed and not cuda.names_uuids(value) and self._differ(gpus):
            if not (fastest := self._fastest_first(gpus)):
                cause = "the GPUs differ and CUDA puts the fastest first"
                guess = guess._replace(only_order_in_doubt=len(result.units) == len(gpus))
                return self._ask_cuda(guess, cause, f"; set {_ORDER}=PCI_BUS_ID")
            result = cuda.read_visible(value, fastest, [])
        return Numbering(units, result.slots, limit, result.warnings(_VISIBLE))

    @property
    def _may_use_mps(self) -> bool:
        return bool(self.env.get(_MPS_FOLDER)) or self.evidence.files.exists(_MPS_SOCKET)

    def _has_gpus_off_the_bus(self) -> bool:
        """gVisor and WSL pass GPUs through without a PCI bus."""
        signs = ("dev/nvidiactl", "usr/lib/wsl/lib/libcuda.so.1")
        if self.evidence.live and any(map(self.evidence.files.exists, signs)):
            return True
        return any(answer.question == "cuda" and answer.data for answer in self.evidence.recorded)

    def _why_sysfs_cannot_say(
        self, result: Filtered, gpus: list[Unit], instances: list[Unit]
    ) -> str | None:
        value = self.env.get(_VISIBLE)
        if not self.units:
            return "sysfs does not list NVIDIA's GPUs"
        if self.driver.doubt and value != "":
            return self.driver.doubt
        if instances and result.units and (len(result.units) > 1 or result.units[0] in gpus):
            # How CUDA lists MIG instances has changed from driver to driver.
            split = {unit.slot.address for unit in instances}
            if not cuda.names_uuids(value) or any(s.address in split for s in result.slots):
                return "MIG is on"
        elif cuda.names_uuids(value) and result.bad_entry:
            if "MIG-" in result.bad_entry:
                return "sysfs does not list MIG ids"
            if not all(unit.uuid for unit in gpus):
                return "the GPUs' UUIDs are not known"
        return None

    def _differ(self, gpus: list[Unit]) -> bool:
        ids = {self.evidence.hardware.pci_device(unit.slot.address).device_id for unit in gpus}
        return len(ids) > 1 or len({unit.model for unit in gpus if unit.model}) > 1

    def _fastest_first(self, gpus: list[Unit]) -> list[Unit]:
        answer = self.evidence.ask("cuda", {k: v for k, v in self.env.items() if k != _VISIBLE})
        order = [as_address(d["pci"]) for d in answer.data] if answer and not answer.error else []
        return [unit for address in order for unit in gpus if unit.slot.address == address]

    def _ask_cuda(self, guess: Numbering, cause: str, advice: str = "") -> Numbering:
        answer, self._asked_cuda = self.evidence.ask("cuda", self.env), True
        if answer and not answer.error:
            return Numbering(*cuda.as_cuda_lists(guess.units, answer), guess.limit)
        failure = f" could not be asked ({answer.error})" if answer else "'s answer is not recorded"
        return guess._replace(doubt=f"cuda:N is uncertain: {cause}, and CUDA{failure}{advice}")

    def isolate(self, slots: Sequence[Slot]) -> Isolation | None:
        numbering, entries = self.numbering, []
        value = self.env.get(_VISIBLE)
        if numbering.doubt and value and not numbering.only_order_in_doubt:
            return None  # the user's list may not include the GPU that we take it to
        uuids = {unit.slot: unit.uuid for unit in numbering.units}
        for slot in slots:
            # The parts into which MPS splits a GPU can be named only by their numbers.
            is_mps_part = slot.partition is not None and slot not in {u.slot for u in self.units}
            by_uuid = self._asked_cuda and not (is_mps_part and self._may_use_mps)
            if (by_uuid or slot not in numbering.visible) and (uuid := uuids.get(slot)):
                entries.append(uuid)
            elif numbering.doubt or slot not in numbering.visible:
                return None
            else:
                entries.append(entry_for(numbering.visible.index(slot), value))
        return Isolation({_VISIBLE: joined(entries)}, slots)

    def isolate_numbers(self, numbers: Sequence[int]) -> dict[str, str] | None:
        value = self.env.get(_VISIBLE)  # the user's own entries are no guess
        return {_VISIBLE: joined(entry_for(n, value) for n in numbers)} if value else None

    def device_file(self, slot: Slot) -> str | None:
        return next((unit.node for unit in self.driver.units if unit.slot == slot), None)

    @staticmethod
    def usual_device_file(position: int) -> str:
        return f"nvidia{position}"

    @staticmethod
    def answer(question: str) -> object:
        from topomap.vendors.nvidia.libraries import QUESTIONS

        return QUESTIONS[question]()

    def ask_for_recording(self) -> None:
        self.evidence.ask("nvml")

    def read_memory(self, slot: Slot) -> int | None:
        answer = self.evidence.ask("nvml")
        gpus = answer.data if answer and not answer.error else ()
        instance = next((unit.instance for unit in self.units if unit.slot == slot), None)
        for gpu in (gpu for gpu in gpus if as_address(gpu["pci"]) == slot.address):
            own = [mig for mig in gpu["mig"] if mig["instance"] == instance]
            for entry in [gpu] if slot.partition is None else own:
                return as_size(entry.get("memory"))  # Recordings of release 0.2.0 lack it.
        return None

    def peer_links(self, notices: Notices) -> Iterable[PeerLink]:
        from topomap.vendors.nvidia import nvlink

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
        return bool(len(self.gpus) > 1 and (nvml := self.evidence.ask("nvml")) and not nvml.error)

    @property
    def why_no_links(self) -> str | None:
        from topomap.vendors.nvidia.nvlink import may_have_links

        if self.knows_links or sum(map(may_have_links, self.gpus)) < 2 or self.evidence.ask("nvml"):
            return None  # where NVML fails, `peer_links` says why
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
        """By UUID or else, as NVML counts, in PCI order."""
        order = [gpu.address for gpu in self.gpus]
        names = [
            device.uuid or f"{order.index(slot.address)}:{slot.partition}".removesuffix(":None")
            for device in devices
            if (slot := device.slot)
        ]
        if engine == "podman":
            return [f"--device=nvidia.com/gpu={name}" for name in names]
        # Docker reads the value as a line of CSV.
        listed = f"device={','.join(names)}"
        return ["--gpus", f'"{listed}"' if len(names) > 1 else listed]

    def hwloc_names(self, device: Device) -> Iterator[tuple[str, int, OsDevice]]:
        model = {"GPUModel": device.model or ""}
        if device.slot in (visible := self.numbering.visible):
            name = OsDevice("cuda", visible.index(device.slot), device.pci, model)
            yield "CUDA", HWLOC_COPROCESSOR, name
        gpus = [Slot(gpu.address) for gpu in self.gpus]
        if device.slot in gpus:
            info = {**model, "NVIDIAUUID": device.uuid or ""}
            yield "NVML", HWLOC_GPU, OsDevice("nvml", gpus.index(device.slot), device.pci, info)
