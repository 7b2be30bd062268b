"""What goes into a plan, and what comes out."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypedDict

from topomap.model.address import PciAddress
from topomap.model.cpuset import CpuSet
from topomap.model.device import Device
from topomap.model.errors import PlanError
from topomap.model.machine import Machine

WORKER_LIMIT = 65536


class PlanOptions(TypedDict, total=False):
    """The planner's keywords, which `plan` describes."""

    devices: str | Device | Sequence[str | Device] | None
    gpus_per_worker: int
    cores_per_worker: int | None
    smt: bool
    reserve: CpuSet | str | Iterable[int] | None
    p_cores: bool
    slice: bool
    isolated: bool
    nic: bool


class Options(NamedTuple):
    """`PlanOptions`, with the defaults filled in."""

    devices: str | Device | Sequence[str | Device] | None = None
    gpus_per_worker: int = 1
    cores_per_worker: int | None = None
    smt: bool = True
    reserve: CpuSet | str | Iterable[int] | None = None
    p_cores: bool = False
    slice: bool = False
    isolated: bool = False
    nic: bool = False


class Placement(NamedTuple):
    """One worker's share of a machine."""

    rank: int
    devices: tuple[str, ...]
    pci: tuple[PciAddress, ...]
    cpus: CpuSet
    memory_nodes: tuple[int, ...]
    threads: int  # one for each core, within its share of any CPU quota
    fit: str  # local | remote | unknown
    shared: bool  # whether another worker may run on one of its physical cores
    nic: str | None
    reason: str
    device_indices: tuple[int, ...] = ()  # the N of each device's cuda:N or hip:N
    applied: bool = False

    def as_json(self) -> dict[str, object]:
        return self._asdict() | {
            "pci": [str(address) for address in self.pci],
            "cpus": str(self.cpus),
        }


class Plan(tuple[Placement, ...]):
    """The placements, by rank."""

    machine: Machine

    def __reduce__(self) -> tuple[type, tuple[list[Placement]]]:
        return tuple, (list(self),)  # the machine stays behind


def check_count(what: str, count: object) -> None:
    if count is not None and not (isinstance(count, int) and 1 <= count <= WORKER_LIMIT):
        raise PlanError(f"{what} must be a whole number from 1 to {WORKER_LIMIT}, not {count!r}")
