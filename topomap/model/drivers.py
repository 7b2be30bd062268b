"""What GPU drivers and runtimes say."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from topomap.model.address import PciAddress
from topomap.model.errors import Notice


class Slot(NamedTuple):
    """Where a GPU is: its PCI address and, for a part of one, the partition's number."""

    address: PciAddress
    partition: int | None = None


class Unit(NamedTuple):
    """A GPU or a partition, as its kernel driver lists it."""

    slot: Slot
    uuid: str | None = None
    model: str | None = None
    node: str | None = None  # its device file, under /dev
    instance: str | None = None  # the driver's own id for it


class Driver(NamedTuple):
    """All that one vendor's kernel driver lists."""

    units: tuple[Unit, ...] = ()
    ordered: bool = False  # whether `units` is in the runtime's order
    doubt: str | None = None  # why the list may be incomplete


class Numbering(NamedTuple):
    """How one runtime numbers its vendor's GPUs in this process."""

    units: Sequence[Unit]  # visible or not
    visible: Sequence[Slot]  # device 0 first
    limit: str  # why no more are visible; it completes "... leaves cuda:0 and cuda:1"
    warnings: Mapping[str, Notice] = {}  # by the variable that each is about
    doubt: str | None = None  # why `visible` is only a guess
    only_order_in_doubt: bool = False
    offers_whole_gpus: bool = False  # One device of the runtime covers all a GPU's partitions.


class Match(NamedTuple):
    """Where an OpenCL device is and which query said so, or else the places where it may be."""

    slot: Slot | None = None
    resolved_by: str | None = None
    candidates: tuple[PciAddress, ...] = ()


class Answer(NamedTuple):
    """What a driver's library said, as JSON."""

    question: str  # "opencl", or one of a vendor's `questions`
    env: Mapping[str, str]  # the visibility variables that it was asked under
    data: Any = None
    error: str | None = None
    crashed: bool = False  # the error is that the driver crashed or hung


class HostSetup(NamedTuple):
    """How the machine's software is set up, where that bears on placement."""

    opencl_installed: tuple[str, ...] = ()  # vendors' OpenCL libraries, by file name
    opencl_registered: tuple[str, ...] = ()  # the libraries in the loader's folder of .icd files
    opencl_named: tuple[str, ...] = ()  # the libraries that only the loader's variables name
    memory_policy_error: str | None = None  # why a kernel that has policies refuses them
    # The GPUs' files under /dev that their permissions close to the user, each with its group.
    closed_files: Mapping[str, str] = {}
