"""What topomap needs to know of a maker of GPUs."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import ClassVar, NamedTuple

from topomap.model.address import PciAddress
from topomap.model.device import Device
from topomap.model.drivers import Answer, Driver, Match, Numbering, Slot, Unit
from topomap.model.errors import Notice, Notices
from topomap.model.hardware import Hardware, HwlocGpus, OsDevice
from topomap.model.lazy import cached_property
from topomap.model.links import Hop
from topomap.model.opencl import ClPlatform
from topomap.model.parts import PciDevice, PeerLink, as_size
from topomap.sysfs.access import DeviceFiles
from topomap.sysfs.files import Files


class Evidence(NamedTuple):
    """What a vendor may look at."""

    hardware: Hardware
    gpus: Sequence[PciDevice]  # every maker's on the PCI bus, in address order
    files: Files  # an empty tree, for an hwloc file
    hwloc: HwlocGpus  # empty, for sysfs
    env: Mapping[str, str]
    live: bool
    ask: Callable[..., Answer | None]  # `Drivers.ask`
    recorded: Sequence[Answer]
    withheld: frozenset[Slot] | None  # as a recording noted it


class Isolation(NamedTuple):
    """Variables that leave only some devices visible, and those devices in their new order."""

    variables: dict[str, str]
    order: Sequence[Slot]


class GpuUser(NamedTuple):
    """A process that a driver lists as having work on a GPU."""

    pid: int  # perhaps as the host numbers it, and not as this container does
    gpu: PciAddress
    computes: bool = True  # False for a display server, and for an MPS server itself.


class Vendor(ABC):
    """One vendor's GPUs on one machine.

    A subclass must give the first four attributes, `number` and `isolate`. The rest is optional.
    """

    name: ClassVar[str]
    pci_id: ClassVar[int]
    runtime: ClassVar[str]  # the prefix of its selectors: "cuda", for cuda:0
    device_lists: ClassVar[tuple[str, ...]]  # the variables that list its runtime's devices
    other_variables: ClassVar[tuple[str, ...]] = ()  # others that bear on its numbers
    mask_variables: ClassVar[Mapping[str, str]] = {}  # These keep its runtime in the CPU mask.

    torch_type: ClassVar[str | None] = None  # what a torch.device calls its GPUs
    opencl_library: ClassVar[str | None] = None
    opencl_folders: ClassVar[tuple[str, ...]] = ()  # unusual folders that may hold that library
    opencl_platform: ClassVar[str | None] = None  # matches the name of its own driver's platform
    opencl_package: ClassVar[str] = "its maker's OpenCL driver"  # what to install
    opencl_query: ClassVar[str | None] = None  # its own extension for a device's address
    hwloc_prefixes: ClassVar[tuple[str, ...]] = ()  # of hwloc's names for its GPUs
    hwloc_memory: ClassVar[tuple[str, ...]] = ()  # hwloc's notes of their memory, in KiB
    nccl_attribute: ClassVar[str | None] = None  # marks its GPUs in a dump; a later vendor's wins
    gres_flag: ClassVar[str | None] = None  # has Slurm set only this vendor's variable
    bridge_ids: ClassVar[tuple[int, ...]] = ()  # the makers of the switches on its own cards
    common_files: ClassVar[tuple[str, ...]] = ()  # the files under /dev that all its GPUs need
    kernel_drivers: ClassVar[tuple[str, ...]] = ()  # the drivers that its runtime can work with
    partitions_have_files: ClassVar[bool] = False  # one device file each
    # What `answer` can be asked, with the JSON shape of the answer if recordings keep it.
    questions: ClassVar[Mapping[str, object]] = {}
    # What recordings keep, as patterns of formats/snapshot.py.
    recorded_files: ClassVar[Mapping[str, str]] = {}
    recorded_lines: ClassVar[Mapping[str, str]] = {}
    recorded_attributes: ClassVar[str] = ""  # of a PCI device
    waking_attributes: ClassVar[str] = ""  # the same, but read only if the device is awake
    recorded_folders: ClassVar[tuple[str, ...]] = ()

    def __init__(self, evidence: Evidence) -> None:
        self.evidence = evidence
        self.env = evidence.env
        self.gpus = [gpu for gpu in evidence.gpus if gpu.vendor_id == self.pci_id]

    @abstractmethod
    def number(self) -> Numbering:
        """Return the devices that the runtime offers, reading the variables as it would."""

    @abstractmethod
    def isolate(self, slots: Sequence[Slot]) -> Isolation | None:
        """Return the variables that hide all but these devices, or None if that would be a guess.

        Callers never pass a device that the variables already hide.
        """

    def isolate_numbers(self, numbers: Sequence[int]) -> dict[str, str] | None:
        """Return the variables that hide all but the runtime's devices with these numbers.

        Unlike `isolate`, this need not know which GPUs they are. Returns None if it cannot be done.
        """
        return None

    @property
    def runs_jobs(self) -> bool:
        """Whether this vendor has a GPU that makes its runtime the one that jobs here use."""
        return bool(self.usable(self.numbering.units))

    def read_driver(self) -> Driver:
        """Return the GPUs and partitions that the kernel driver's files list."""
        return Driver()

    def read_hwloc(self, names: Sequence[OsDevice]) -> Driver:
        """Return the GPUs and partitions that an hwloc file lists, given its names for them."""
        return Driver()

    def is_driven(self, address: PciAddress) -> bool | None:
        """Return whether the compute driver has this GPU, whoever may use it. None if unknown."""
        driver = self.evidence.hardware.driver(address)
        if driver is None or not self.kernel_drivers:
            return None
        return driver in self.kernel_drivers

    @staticmethod
    def rests_link(files: Files, address: PciAddress, hop: Hop) -> bool:
        """Return whether a GPU may have narrowed its link only to save power."""
        return False

    def find_withheld(self, dev: DeviceFiles) -> Iterator[Slot]:
        """Yield the devices that this process evidently may not use.

        By default these are the GPUs whose files in /dev/dri are denied, and those that have no
        driver or have VFIO's.
        """
        for gpu in self.gpus:
            nodes = self._render_nodes(gpu.address)
            denied = nodes and all(dev.denies(node, "dri") for node in nodes)
            if denied or self.evidence.hardware.driver(gpu.address) in ("", "vfio-pci"):
                yield Slot(gpu.address)

    def device_file(self, slot: Slot) -> str | None:
        """Return the file under /dev that stands for a GPU, or None if that is not known."""
        from_driver = [unit.node for unit in self.driver.units if unit.slot == slot and unit.node]
        render_nodes = self._render_nodes(slot.address) if slot.partition is None else []
        return next(iter(from_driver or render_nodes), None)

    @staticmethod
    def usual_device_file(position: int) -> str:
        """Return the likely file under /dev for the GPU at this position in PCI order."""
        return f"dri/renderD{128 + position}"

    def container_flags(
        self, devices: Sequence[Device], engine: str, notices: Notices
    ) -> list[str]:
        """Return the flags that give these GPUs to a container. `engine` is docker or podman."""
        return self.device_flags((device.slot for device in devices if device.slot), notices)

    def device_flags(self, slots: Iterable[Slot], notices: Notices) -> list[str]:
        """Return a `--device` flag for each GPU's file, and warn where the file is a guess."""
        flags = []
        for slot in slots:
            if slot.partition is not None and not self.device_file(slot):
                notices.add("left-out", "a container gets whole GPUs, with all their partitions")
                slot = Slot(slot.address)
            file = self.device_file(slot)
            if not file:
                position = [gpu.address for gpu in self.gpus].index(slot.address)
                file = self.usual_device_file(position)
                message = "device files are not known, so --device assumes PCI order; check it"
                notices.add("device-file-guessed", message)
            flags.append(f"--device=/dev/{file}")
        return list(dict.fromkeys(flags))

    @staticmethod
    def classify(device: PciDevice, usual: str | None) -> str | None:
        """Return "gpu", "accelerator" or None for a device whose PCI class suggests `usual`."""
        return usual

    @staticmethod
    def memory_nodes(files: Files) -> Collection[int]:
        """Return the ids of the NUMA nodes that are the memory of this vendor's GPUs."""
        return ()

    @staticmethod
    def answer(question: str) -> object:
        """Return what the vendor's libraries say to one of `questions`. This runs in a child."""
        raise KeyError(question)

    @property
    def opencl_visible(self) -> Sequence[Slot]:
        """The devices that the variables leave to the vendor's OpenCL driver, in its order."""
        return self.numbering.visible

    @property
    def hidden_from_opencl(self) -> Collection[Slot]:
        """The devices that the runtime offers, but that the user has hidden from OpenCL."""
        return ()

    def is_integrated(self, address: PciAddress) -> bool:
        """Return whether a GPU is known to be part of the processor."""
        return False

    @property
    def job_devices(self) -> Sequence[Slot]:
        """The visible devices that jobs use by default, as PyTorch lists and numbers them.

        Integrated GPUs count only where there is no other.
        """
        visible = self.numbering.visible
        return [slot for slot in visible if not self.is_integrated(slot.address)] or visible

    def left_out(self) -> Iterable[PciDevice]:
        """Return the GPUs that have the kernel's driver, but that its compute part passed over."""
        return ()

    def refine_opencl(
        self, platform: ClPlatform, matches: Mapping[str, Match], env: Mapping[str, str]
    ) -> Mapping[str, Match]:
        """Return better matches than addresses alone gave, for some of a platform's devices.

        `matches` and the result are by OpenCL name. `env` is what the platform was listed under.
        """
        return {}

    def read_memory(self, slot: Slot) -> int | None:
        """Return the bytes of memory that the driver gives for a GPU or a partition, or None."""
        return None

    def peer_links(self, notices: Notices) -> Iterable[PeerLink]:
        """Return the direct links between this vendor's GPUs, such as NVLinks."""
        return ()

    @property
    def knows_links(self) -> bool:
        """Whether GPUs that `peer_links` does not join are known to have no direct link."""
        return False

    @property
    def why_no_links(self) -> str | None:
        """A message for when the GPUs may have direct links that nothing tells of, or else None."""
        return None

    def users(self, notices: Notices) -> Sequence[GpuUser] | None:
        """Return the processes that have work on the GPUs, or None if the driver does not say."""
        return None

    def hwloc_names(self, device: Device) -> Iterable[tuple[str, int, OsDevice]]:
        """Return hwloc's subtype, type and name for each of its names for a GPU or partition."""
        return ()

    def ask_for_recording(self) -> None:  # noqa: B027
        """Ask the drivers whatever a replay may need, beyond what `number` has asked."""

    @cached_property
    def driver(self) -> Driver:
        """The GPUs and partitions as an hwloc file lists them, or else as the kernel does."""
        own = {gpu.address for gpu in self.gpus}
        names = [
            name
            for name in self.evidence.hwloc.names
            if name.prefix in self.hwloc_prefixes and name.address in own
        ]
        return self.read_hwloc(names) if names else self.read_driver()

    @cached_property
    def units(self) -> list[Unit]:
        """The driver's units, and then a unit for each GPU that the driver does not list."""
        listed = {unit.slot.address for unit in self.driver.units}
        others = (Unit(Slot(gpu.address)) for gpu in self.gpus if gpu.address not in listed)
        return [*self.driver.units, *others]

    @cached_property
    def withheld(self) -> frozenset[Slot]:
        """The devices that this process may not use, whatever the variables say."""
        if self.evidence.withheld is not None:
            return self.evidence.withheld
        if not self.units:
            return frozenset()
        return frozenset(self.find_withheld(DeviceFiles(self.evidence.files)))

    @cached_property
    def numbering(self) -> Numbering:
        return self.number()

    def warnings(self, good: Collection[str] = ()) -> Iterator[Notice]:
        """Yield the numbering's warnings, except about variables that have a `good` value."""
        for variable, warning in self.numbering.warnings.items():
            if self.env[variable] not in good:
                yield warning
        if self.numbering.doubt:
            yield Notice("numbering-uncertain", self.numbering.doubt)

    def memory_bytes(self, slot: Slot) -> int | None:
        """Return the size of a GPU's or a partition's memory, or None if that is not known."""
        return as_size(self._hwloc_memory_bytes(slot) or self.read_memory(slot))

    def _hwloc_memory_bytes(self, slot: Slot) -> int:
        """Return the size of memory that an hwloc file notes for a device, or 0."""
        outer: list[int] = []  # for names such as ze0
        nested: list[int] = []  # for names such as ze0.1
        for name in self.evidence.hwloc.names:
            if name.address != slot.address:
                continue
            notes = (name.info.get(key, "").removesuffix("KiB") for key in self.hwloc_memory)
            size = sum(int(note) << 10 for note in notes if re.fullmatch("[0-9]{1,15}", note))
            if size and name.part is None:
                outer.append(size)
            elif size:
                nested.append(size)
        if slot.partition is None:
            return sum(outer)
        # Without nested names, several names on one device are its partitions.
        partitions = nested
        if not nested and len(outer) > 1:
            partitions = outer
        return partitions[slot.partition] if slot.partition < len(partitions) else 0

    def numbers_of(self, slot: Slot) -> list[int]:
        """Return the runtime's numbers for a device, such as [1] for cuda:1, or [] if hidden."""
        return [self._numbers[slot]] if slot in self._numbers else []

    @cached_property
    def _numbers(self) -> dict[Slot, int]:
        return {slot: number for number, slot in enumerate(self.numbering.visible)}

    def usable(self, units: Iterable[Unit]) -> list[Unit]:
        """Return the units that are not withheld, either by themselves or with their whole GPU."""
        return [unit for unit in units if not {unit.slot, Slot(unit.slot.address)} & self.withheld]

    def limit(self, *variables: str) -> str:
        """Return `Numbering.limit` for a numbering that goes by these variables.

        That is the start of a sentence, such as "CUDA_VISIBLE_DEVICES=2,3 leaves".
        """
        if not self.units:
            return f"this machine has no {self.name} GPU, so there is"
        causes = [f"{name}={self.env[name]}" for name in variables if name in self.env]
        if len(self.usable(self.units)) < len(self.units):
            causes.insert(0, "what this process may open")
        return f"{', with '.join(causes)} leaves" if causes else "this machine has"

    def _render_nodes(self, address: PciAddress) -> list[str]:
        """Return a GPU's files such as dri/renderD128."""
        return [
            f"dri/{entry.name}"
            for entry in self.evidence.hardware.kernel_names
            if entry.address == address and entry.name.startswith("renderD")
        ]
