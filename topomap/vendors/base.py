"""What topomap needs to know of a maker of GPUs."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from topomap.model.address import PciAddress
from topomap.model.device import Device
from topomap.model.drivers import Answer, Driver, Match, Numbering, Slot, Unit
from topomap.model.errors import Notice, Notices
from topomap.model.hardware import Hardware, HwlocGpus, OsDevice
from topomap.model.lazy import cached_property
from topomap.model.parts import PciDevice, PeerLink, as_size
from topomap.sysfs.access import DeviceFiles
from topomap.sysfs.files import Files

if TYPE_CHECKING:
    from topomap.model.links import Hop
    from topomap.model.opencl import ClPlatform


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
    pid: int  # perhaps as the host numbers it, and not as this container does
    gpu: PciAddress
    computes: bool = True  # unlike a display server, or an MPS server as such


class Vendor(ABC):
    """One vendor's GPUs on one machine.

    A subclass must give the first four attributes, `number` and `isolate`. The rest is optional.
    """

    name: ClassVar[str]
    pci_id: ClassVar[int]
    runtime: ClassVar[str]  # the prefix of its selectors: "cuda", for cuda:0
    device_lists: ClassVar[tuple[str, ...]]  # the variables that list its runtime's devices
    other_variables: ClassVar[tuple[str, ...]] = ()  # others that bear on its numbers
    mask_variables: ClassVar[Mapping[str, str]] = {}  # They keep its runtime within the mask.

    torch_type: ClassVar[str | None] = None  # what a torch.device calls its GPUs
    opencl_library: ClassVar[str | None] = None
    opencl_folders: ClassVar[tuple[str, ...]] = ()  # where that may be, beyond the usual ones
    opencl_platform: ClassVar[str | None] = None  # matches the name of its own driver's platform
    opencl_package: ClassVar[str] = "its maker's OpenCL driver"  # what to install
    opencl_query: ClassVar[str | None] = None  # its own extension for a device's address
    hwloc_prefixes: ClassVar[tuple[str, ...]] = ()  # of hwloc's names for its GPUs
    hwloc_memory: ClassVar[tuple[str, ...]] = ()  # hwloc's notes of their memory, in KiB
    nccl_attribute: ClassVar[str | None] = None  # marks its GPUs in a dump; a later vendor's wins
    gres_flag: ClassVar[str | None] = None  # has Slurm set only this vendor's variable
    bridge_ids: ClassVar[tuple[int, ...]] = ()  # the makers of the switches on its own cards
    common_files: ClassVar[tuple[str, ...]] = ()  # under /dev: those that all its GPUs need
    kernel_drivers: ClassVar[tuple[str, ...]] = ()  # those that its runtime can work with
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
        self.evidence, self.env = evidence, evidence.env
        self.gpus = [gpu for gpu in evidence.gpus if gpu.vendor_id == self.pci_id]

    @abstractmethod
    def number(self) -> Numbering:
        """Read the variables as the runtime would."""

    @abstractmethod
    def isolate(self, slots: Sequence[Slot]) -> Isolation | None:
        """Write the variables that leave only these devices. None if that would be a guess.

        None of them is one that the variables hide now.
        """

    def isolate_numbers(self, numbers: Sequence[int]) -> dict[str, str] | None:
        """The same for the runtime's devices with these numbers, whichever GPUs they are."""
        return None

    @property
    def runs_jobs(self) -> bool:
        """Whether it has a GPU that makes its runtime the one that jobs here use."""
        return bool(self.usable(self.numbering.units))

    def read_driver(self) -> Driver:
        """What the kernel driver's files list."""
        return Driver()

    def read_hwloc(self, names: Sequence[OsDevice]) -> Driver:
        """The same, from hwloc's names for this vendor's GPUs."""
        return Driver()

    def is_driven(self, address: PciAddress) -> bool | None:
        """Whether the compute driver has this GPU, whoever may use it. None if nothing shows."""
        driver = self.evidence.hardware.driver(address)
        return driver in self.kernel_drivers if driver is not None and self.kernel_drivers else None

    @staticmethod
    def rests_link(files: Files, address: PciAddress, hop: "Hop") -> bool:
        """Whether a GPU may have narrowed its link only to save power."""
        return False

    def find_withheld(self, dev: DeviceFiles) -> Iterator[Slot]:
        """What there is evidence that this process may not use: by default, going by /dev/dri."""
        for gpu in self.gpus:
            nodes = self._render_nodes(gpu.address)
            denied = nodes and all(dev.denies(node, "dri") for node in nodes)
            if denied or self.evidence.hardware.driver(gpu.address) in ("", "vfio-pci"):
                yield Slot(gpu.address)

    def device_file(self, slot: Slot) -> str | None:
        """The file under /dev that stands for a GPU, if that is known."""
        known = [unit.node for unit in self.driver.units if unit.slot == slot and unit.node]
        whole = self._render_nodes(slot.address) if slot.partition is None else []
        return next(iter(known or whole), None)

    @staticmethod
    def usual_device_file(position: int) -> str:
        return f"dri/renderD{128 + position}"

    def container_flags(
        self, devices: Sequence[Device], engine: str, notices: Notices
    ) -> list[str]:
        """What gives these GPUs to a container of "docker" or "podman"."""
        return self.device_flags((device.slot for device in devices if device.slot), notices)

    def device_flags(self, slots: Iterable[Slot], notices: Notices) -> list[str]:
        flags = []
        for slot in slots:
            if slot.partition is not None and not self.device_file(slot):
                notices.add("left-out", "a container gets whole GPUs, with all their partitions")
                slot = Slot(slot.address)
            if not (file := self.device_file(slot)):
                position = [gpu.address for gpu in self.gpus].index(slot.address)
                file = self.usual_device_file(position)
                message = "device files are not known, so --device assumes PCI order; check it"
                notices.add("device-file-guessed", message)
            flags.append(f"--device=/dev/{file}")
        return list(dict.fromkeys(flags))

    @staticmethod
    def classify(device: PciDevice, usual: str | None) -> str | None:
        """Correct the kind that a device's PCI class suggests: "gpu", "accelerator" or None."""
        return usual

    @staticmethod
    def memory_nodes(files: Files) -> Collection[int]:
        """The NUMA nodes that are its GPUs' memory."""
        return ()

    @staticmethod
    def answer(question: str) -> object:
        """Ask its libraries one of `questions`. This runs in a child process."""
        raise KeyError(question)

    @property
    def opencl_visible(self) -> Sequence[Slot]:
        """The devices that the variables leave to its own OpenCL driver, in that one's order."""
        return self.numbering.visible

    @property
    def hidden_from_opencl(self) -> Collection[Slot]:
        """The devices that its runtime offers, but that the user has hidden from OpenCL."""
        return ()

    def is_integrated(self, address: PciAddress) -> bool:
        """Whether a GPU is known to be part of the processor."""
        return False

    @property
    def job_devices(self) -> Sequence[Slot]:
        """The visible devices that jobs use by default, as PyTorch lists and numbers them.

        Integrated GPUs count only where there is no other.
        """
        visible = self.numbering.visible
        return [slot for slot in visible if not self.is_integrated(slot.address)] or visible

    def left_out(self) -> Iterable[PciDevice]:
        """The GPUs that have the kernel's driver, but that its compute part has passed over."""
        return ()

    def refine_opencl(
        self, platform: "ClPlatform", matches: Mapping[str, Match], env: Mapping[str, str]
    ) -> Mapping[str, Match]:
        """Better matches than addresses alone give, for a platform listed under `env`."""
        return {}

    def read_memory(self, slot: Slot) -> int | None:
        """The size of a GPU's or a partition's memory, as its driver gives it."""
        return None

    def peer_links(self, notices: Notices) -> Iterable[PeerLink]:
        return ()

    @property
    def knows_links(self) -> bool:
        """Whether GPUs that `peer_links` does not join are known to have no direct link."""
        return False

    @property
    def why_no_links(self) -> str | None:
        """What to say if its GPUs may have direct links that nothing here tells of."""
        return None

    def users(self, notices: Notices) -> Sequence[GpuUser] | None:
        """The processes that have work on its GPUs. None if the driver does not say."""
        return None

    def hwloc_names(self, device: Device) -> Iterable[tuple[str, int, OsDevice]]:
        """What hwloc would call a GPU or partition: each name after its subtype and type."""
        return ()

    def ask_for_recording(self) -> None:  # noqa: B027
        """Put the questions that a replay may need, beyond those that `number` put."""

    @cached_property
    def driver(self) -> Driver:
        own = {gpu.address for gpu in self.gpus}
        names = [n for n in self.evidence.hwloc.names if n.prefix in self.hwloc_prefixes]
        names = [name for name in names if name.address in own]
        return self.read_hwloc(names) if names else self.read_driver()

    @cached_property
    def units(self) -> list[Unit]:
        """The driver's units, and then one for each GPU that it does not list."""
        listed = {unit.slot.address for unit in self.driver.units}
        others = (Unit(Slot(gpu.address)) for gpu in self.gpus if gpu.address not in listed)
        return [*self.driver.units, *others]

    @cached_property
    def withheld(self) -> frozenset[Slot]:
        if self.evidence.withheld is not None:
            return self.evidence.withheld
        return frozenset(self.find_withheld(DeviceFiles(self.evidence.files)) if self.units else ())

    @cached_property
    def numbering(self) -> Numbering:
        return self.number()

    def warnings(self, good: Collection[str] = ()) -> Iterator[Notice]:
        """What is wrong with its numbering, leaving out variables that have a `good` value."""
        yield from (w for name, w in self.numbering.warnings.items() if self.env[name] not in good)
        if self.numbering.doubt:
            yield Notice("numbering-uncertain", self.numbering.doubt)

    def memory_bytes(self, slot: Slot) -> int | None:
        """Several of hwloc's names on one device are its partitions, unless they are nested."""
        whole: list[int] = []
        nested: list[int] = []
        for name in (name for name in self.evidence.hwloc.names if name.address == slot.address):
            notes = (name.info.get(key, "").removesuffix("KiB") for key in self.hwloc_memory)
            if size := sum(int(note) << 10 for note in notes if re.fullmatch("[0-9]{1,15}", note)):
                (whole if name.part is None else nested).append(size)
        parts = nested or (whole if len(whole) > 1 else [])
        sizes = whole if slot.partition is None else parts[slot.partition :][:1]
        return as_size(sum(sizes) or self.read_memory(slot))

    def numbers_of(self, slot: Slot) -> list[int]:
        return [self._numbers[slot]] if slot in self._numbers else []

    @cached_property
    def _numbers(self) -> dict[Slot, int]:
        return {slot: number for number, slot in enumerate(self.numbering.visible)}

    def usable(self, units: Iterable[Unit]) -> list[Unit]:
        return [u for u in units if not {u.slot, Slot(u.slot.address)} & self.withheld]

    def limit(self, *variables: str) -> str:
        """The `limit` of a numbering that goes by these variables."""
        if not self.units:
            return f"this machine has no {self.name} GPU, so there is"
        causes = [f"{name}={self.env[name]}" for name in variables if name in self.env]
        if len(self.usable(self.units)) < len(self.units):
            causes.insert(0, "what this process may open")
        return f"{', with '.join(causes)} leaves" if causes else "this machine has"

    def _render_nodes(self, address: PciAddress) -> list[str]:
        names = (n.name for n in self.evidence.hardware.kernel_names if n.address == address)
        return [f"dri/{name}" for name in names if name.startswith("renderD")]
