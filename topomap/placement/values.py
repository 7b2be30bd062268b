"""What comes out of a plan."""

from typing import Literal, NamedTuple, Self

# The picture is drawn by `views`, a higher layer. `topomap.svg` imports it only when it is called.
import topomap
from topomap.discovery.machine import Machine
from topomap.model.address import PciAddress
from topomap.model.cpuset import CpuSet
from topomap.model.device import Device
from topomap.model.errors import Notice

# Where a worker's cores are. "package" means that some are spare cores in its GPUs' packages.
Fit = Literal["local", "package", "remote", "unknown"]
# How a worker comes by its cores:
#   own     its part of the cores near its GPUs, which others keep off
#   shared  all the cores near its GPUs, less the home cores of other GPUs
#   spare   the cores near its GPUs, and those that are near no GPU: for a followed job
#   all     all that it may use, since it has nobody to divide that with
Cores = Literal["own", "shared", "spare", "all"]


class Picked(NamedTuple):
    """The GPUs that `--pick` chose, and why."""

    devices: tuple[Device, ...]  # the whole GPUs, or the partitions of them that a worker can have
    reason: str

    @property
    def addresses(self) -> list[PciAddress]:
        """The PCI address of each whole GPU."""
        return list(dict.fromkeys(device.pci for device in self.devices if device.pci))


class Placement(NamedTuple):
    """One worker's share of a machine.

    >>> import topomap
    >>> worker = topomap.plan(topomap.load("example"))[5]
    >>> worker.devices, worker.memory_nodes, worker.fit
    (('gpu:5',), (1,), 'local')
    """

    rank: int
    devices: tuple[str, ...]
    pci: tuple[PciAddress, ...]
    cpus: CpuSet
    memory_nodes: tuple[int, ...]
    threads: int  # its own cores, or its part of those that it shares, within any CPU quota
    fit: Fit
    shared: bool  # whether another worker may run on one of its physical cores
    nic: str | None  # the first of `nics`
    reason: str
    device_indices: tuple[int, ...] = ()  # each device's number in its runtime
    applied: bool = False
    nics: tuple[str, ...] = ()

    def as_json(self) -> dict[str, object]:
        """Return the fields as a dictionary that `json.dumps` takes.

        >>> import topomap
        >>> topomap.plan(topomap.load("example"))[5].as_json()["devices"]
        ('gpu:5',)
        """
        return self._asdict() | {
            "pci": [str(address) for address in self.pci],
            "cpus": str(self.cpus),
        }


class Plan(tuple[Placement, ...]):
    """The placements of a job's workers, by rank, from `topomap.plan()`.

    >>> import topomap
    >>> plan = topomap.plan(topomap.load("example"), workers=2, gpus_per_worker=2)
    >>> [worker.devices for worker in plan]
    [('gpu:0', 'gpu:1'), ('gpu:2', 'gpu:3')]
    """

    machine: Machine
    warnings: tuple[Notice, ...] = ()  # what is wrong or uncertain about this plan
    env: tuple[dict[str, str], ...] = ()  # by rank: the variables that `omp` asks for

    def _repr_svg_(self) -> str:
        """Return the picture that a notebook shows for the plan."""
        return str(topomap.svg(self))

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __getstate__(self) -> dict[str, object]:
        """A pickled plan leaves its machine behind."""
        return {"warnings": self.warnings, "env": self.env}
