"""The facts that `diff` compares, in one table."""

from enum import Enum, auto
from typing import NamedTuple


class Fault(Enum):
    """When a change is a fault. Worse is a lower number, or any text but "up" and "present"."""

    NEVER = auto()
    ALWAYS = auto()
    WORSE = auto()
    WORSE_ON_USED_PORT = auto()
    WORSE_ON_USED_RDMA_ADAPTER = auto()
    ON_MAIN_DEVICE = auto()  # Any change on a GPU, a NIC or a drive.
    UNBOUND = auto()  # A GPU, an accelerator or a NIC in use has no driver that the host can use.


class Fact(NamedTuple):
    """A row of the table, and the key of a value in a profile."""

    label: str
    fault: Fault
    unit: str = ""
    is_setting: bool = False  # A setting changes on many devices at once, which share one line.
    is_cpu_count: bool = False  # CPU counts change together, so the first stands for the rest.
    explains: tuple["Fact", ...] = ()  # These follow from a change of this fact, and get no line.
    port: int | None = None

    def at(self, port: int | None) -> "Fact":
        """Return this fact for one RDMA port, or with None, for an adapter's only interface."""
        return self._replace(port=port)

    def __str__(self) -> str:
        return self.label.format(port=f"port {self.port}" if self.port else "interface")

    def __repr__(self) -> str:
        """Return only the label, because `diff` hashes the repr of every profile."""
        return f"<{self}>"


Facts = dict[Fact, str | float]  # A fact that was not recorded is left out.

# The machine's layout
NODE_CPUS = Fact("CPUs of the NUMA nodes", Fault.ALWAYS)
BARE_NODES = Fact("NUMA nodes without CPUs", Fault.ALWAYS, explains=(NODE_CPUS,))
NODES = Fact("NUMA nodes", Fault.ALWAYS, explains=(BARE_NODES, NODE_CPUS))
ONLINE_CPUS = Fact("online CPUs", Fault.ALWAYS, is_cpu_count=True, explains=(NODE_CPUS,))
SMT = Fact("SMT, threads a core", Fault.ALWAYS, is_cpu_count=True, explains=(NODE_CPUS,))
CORES = Fact("cores", Fault.ALWAYS, is_cpu_count=True, explains=(NODE_CPUS,))
PACKAGES = Fact(
    "packages", Fault.ALWAYS, is_cpu_count=True, explains=(NODES, BARE_NODES, NODE_CPUS)
)
CACHES = Fact("largest caches", Fault.NEVER)
PROCESSOR = Fact("processor", Fault.NEVER)

# A network adapter
RDMA_DEVICE = Fact("RDMA device", Fault.WORSE_ON_USED_RDMA_ADAPTER)
FIRMWARE = Fact("firmware", Fault.NEVER, is_setting=True)
PORT_TYPE = Fact("{port} type", Fault.WORSE_ON_USED_PORT)
PORT_STATE = Fact("{port} state", Fault.WORSE_ON_USED_PORT)
PORT_RATE = Fact("{port} rate", Fault.WORSE_ON_USED_PORT, unit=" Gb/s")

# A PCI device
GPU_ACCESS = Fact("access to the GPU", Fault.WORSE)
NUMA_NODE = Fact("NUMA node", Fault.ON_MAIN_DEVICE, is_setting=True)
IOMMU = Fact("IOMMU", Fault.NEVER, is_setting=True)
ACS = Fact("ACS redirection", Fault.NEVER, is_setting=True)
VIRTUAL_FUNCTIONS = Fact("virtual functions", Fault.NEVER, is_setting=True)
DRIVER_VERSION = Fact("driver version", Fault.NEVER, is_setting=True)
DRIVER = Fact("driver", Fault.UNBOUND, is_setting=True, explains=(DRIVER_VERSION, RDMA_DEVICE))
COMPUTE_DRIVER = Fact(
    "compute driver", Fault.WORSE, is_setting=True, explains=(DRIVER, DRIVER_VERSION)
)

# A PCIe link
LINK_WIDTH = Fact("link width", Fault.WORSE)
LINK_SPEED = Fact("link speed", Fault.WORSE, unit=" GT/s")
BEST_LINK_SPEED = Fact("best link speed", Fault.WORSE, unit=" GT/s")
LINK_BANDWIDTH = Fact("link bandwidth", Fault.WORSE, unit=" GB/s")
LINK = Fact(
    "link",
    Fault.WORSE,
    explains=(
        BEST_LINK_SPEED,
        COMPUTE_DRIVER,
        DRIVER,
        DRIVER_VERSION,
        RDMA_DEVICE,
        PORT_STATE.at(1),
    ),
)
