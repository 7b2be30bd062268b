"""The public `Machine`: a `Topology`, with selectors, graphs, warnings and pickling on top."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, Self

# The picture is drawn by `views`, a higher layer. `topomap.svg` imports it only when it is called.
import topomap
from topomap.discovery.interconnect import Paths, build_interconnect
from topomap.discovery.selectors.expressions import evaluate
from topomap.discovery.selectors.forms import select, targets
from topomap.discovery.source import Source
from topomap.discovery.topology import Topology
from topomap.discovery.warnings import warnings_so_far
from topomap.model.address import PciAddress
from topomap.model.arguments import Selector, as_text
from topomap.model.cpuset import CpuSet
from topomap.model.device import Device
from topomap.model.errors import Notice, SelectorError, listing, quoted
from topomap.model.lazy import cached_property
from topomap.model.parts import Link

if TYPE_CHECKING:
    import networkx

    from topomap.discovery.pickling import Packed


class Machine(Topology):
    """A live or recorded machine, from `topomap.load()`. Each part is read once, on first use.

    >>> import topomap
    >>> machine = topomap.load("example")
    >>> len(machine.gpus), len(machine.packages), machine.is_live
    (8, 2, False)
    """

    def __init__(self, source: Source) -> None:
        super().__init__(source, partial(_finder_without_overrides, source))

    def device(self, selector: Selector) -> Device:
        """Return the device that a selector names, or raise `SelectorError`.

        Selectors look like `gpu:0`, `cuda:1`, `opencl0d0`, `41:00.0`, `eth0` and `numa:1`.

        >>> import topomap
        >>> topomap.load("example").device("cuda:1").name
        'gpu:1'
        """
        found = targets(self, selector)
        if len(found) > 1:
            names = listing([device.name for device in found], 3)
            raise SelectorError(f"{quoted(as_text(selector))} names {names}, where one is wanted")
        return found[0]

    def select(self, selectors: Selector) -> tuple[Device, ...]:
        """Return everything in a range or a list, such as `l3:all.core:0` or `eth0,ib0`.

        >>> import topomap
        >>> [device.name for device in topomap.load("example").select("gpu:4-5,numa:all")]
        ['gpu:4', 'gpu:5', 'numa:0', 'numa:1']
        """
        return tuple(select(self, selectors))

    def cpus_near(self, *selectors: Selector, smt: bool = True) -> CpuSet:
        """Return the CPUs near what the selectors name, whether they are allowed or not.

        `~core:0` removes CPUs, and `xnuma:1` intersects. `smt=False` keeps only the first CPU
        of each core.

        >>> import topomap
        >>> print(topomap.load("example").cpus_near("core:0-3", "~core:0", smt=False))
        1-3
        """
        cpus, _ = evaluate(self, selectors)
        if smt:
            return cpus
        return CpuSet(threads.first for core in self.cores if (threads := core & cpus))

    def devices_near(self, *selectors: Selector) -> tuple[Device, ...]:
        """Return the devices that are known to be near any of the CPUs of `cpus_near`.

        >>> import topomap
        >>> [device.name for device in topomap.load("example").devices_near("numa:1")]
        ['gpu:4', 'gpu:5', 'gpu:6', 'gpu:7']
        """
        cpus = self.cpus_near(*selectors)
        return tuple(d for d in self.devices if d.locality != "unknown" and d.cpus & cpus)

    def link(self, selector: Selector) -> Link:
        """Return a device's PCIe link as it is now. For a card, that is the link of its slot.

        A suspended device is not woken.

        >>> import topomap
        >>> topomap.load("example").link("gpu:0").width
        16
        """
        address = selector if isinstance(selector, PciAddress) else self.device(selector).pci
        if address is None:
            raise SelectorError(f"'{as_text(selector)}' is not a PCI device, so it has no link")
        return self.bus.link(address)

    @cached_property
    def graph(self) -> networkx.Graph[str]:
        """The topology as a graph. Node ids are selectors, and nodes and edges carry `kind`.

        >>> import topomap
        >>> topomap.load("example").graph.edges["gpu:0", "core:0"]
        {'kind': 'near'}
        """
        from topomap.discovery.graph import build_graph  # It imports networkx.

        return build_graph(self)

    @cached_property
    def tree(self) -> networkx.DiGraph[str]:
        """What contains what, from `machine` down. Node ids are selectors, and nodes carry `kind`.

        >>> import topomap
        >>> list(topomap.load("example").tree.successors("machine"))
        ['package:0', 'package:1']
        """
        from topomap.discovery.containment import build_tree  # It imports networkx.

        return build_tree(self)

    @cached_property
    def interconnect(self) -> networkx.Graph[str]:
        """A graph of the paths from each GPU to the other GPUs and to the NICs.

        Each edge carries `kind`, `links`, `bandwidth` and `pcie`.

        >>> import topomap
        >>> topomap.load("example").interconnect.edges["gpu:0", "gpu:7"]["pcie"]
        'SYS'
        """
        return build_interconnect(self, self.paths)

    @cached_property
    def paths(self) -> Paths:
        """The paths between PCI devices, for topomap's own modules. This is not public."""
        return Paths(self)

    @property
    def warnings(self) -> tuple[Notice, ...]:
        """What is wrong or uncertain. This reads the CPUs, nodes and PCI tree, to check them."""
        _ = self.cores, self.numa_nodes, self.pci, self.gpus
        return tuple(warnings_so_far(self))

    def _repr_svg_(self) -> str:
        """Return the picture that a notebook shows for the machine."""
        return str(topomap.svg(self))

    def __repr__(self) -> str:
        return f"<Machine, {'live' if self.is_live else 'recorded'}, CPUs {self.cpus}>"

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        from topomap.discovery.pickling import pack  # It imports tarfile.

        return _unpickle, (pack(self),)


def _unpickle(packed: Packed) -> Machine:
    from topomap.discovery.pickling import unpack  # It imports tarfile.

    return Machine(unpack(packed))


def _finder_without_overrides(source: Source) -> Callable[[str], Device]:
    """Return a function that looks a name up on the machine without any override file or driver."""
    plain = source._replace(env={"NCCL_TOPO_FILE": ""}, overrides={}, locality=None, live=False)
    return Machine(plain).device
