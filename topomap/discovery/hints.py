"""What files say of a machine that its firmware does not: an override file, and NCCL's."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from topomap.discovery.settings import Setting, read_settings, topology_file
from topomap.discovery.source import Source
from topomap.model.address import PciAddress
from topomap.model.cpuset import CpuSet
from topomap.model.device import Device
from topomap.model.errors import FormatError, Notices
from topomap.model.lazy import cached_property

# Returns a function that looks a name up on the machine as it is without any override file.
MakeFinder = Callable[[], Callable[[str], Device]]


class Stated(NamedTuple):
    """What one file states about a machine."""

    cpus: Mapping[PciAddress, CpuSet] = {}  # near each device
    switches: Mapping[PciAddress, tuple[int, ...]] = {}  # above each device, nearest first
    priority: CpuSet = CpuSet()  # CPUs of the cores that run faster


class Hints:
    """The statements of the files. `given` has those of the override file, or of the recording."""

    def __init__(self, source: Source, make_finder: MakeFinder) -> None:
        self._source = source
        self._make_finder = make_finder
        self.warnings = Notices()
        self.nccl_warnings = Notices()
        self.given = Stated(source.overrides, source.switches, source.priority)
        if source.locality:
            self.given = self._read(source.locality, None, self.warnings)

    @cached_property
    def settings(self) -> dict[str, Setting]:
        """The variables that the configuration files of NCCL, UCX and libfabric set."""
        return read_settings(self._source)

    @cached_property
    def nccl(self) -> Stated:
        """What NCCL's topology file states, if there is such a file."""
        try:
            found = topology_file(self._source, self.settings)
            return self._read(*found, self.nccl_warnings) if found else Stated()
        except FormatError as error:  # Nobody asked us to read this file, so it must not stop us.
            self.nccl_warnings.add("override-unreadable", f"NCCL_TOPO_FILE is ignored: {error}")
            return Stated()

    @property
    def switches(self) -> Mapping[PciAddress, tuple[int, ...]]:
        """The PCIe switches that a file puts above each device. The override file wins."""
        return self.given.switches or self.nccl.switches

    def _read(self, path: str, data: bytes | None, notices: Notices) -> Stated:
        """Return what the file at `path` states. `data` is its content, if that was read before."""
        # These modules import tomllib and xml.
        from topomap.discovery.locality import apply_overrides
        from topomap.formats.overrides import read_overrides

        hardware = self._source.hardware
        entries, priority = read_overrides(path, data)
        if priority and priority.isdisjoint(hardware.online):
            notices.add(
                "override-missing",
                f"{path} names CPUs {priority}, which this machine does not have",
            )
        cpus = apply_overrides(path, entries, self._make_finder(), hardware, notices)
        switches = {
            PciAddress(entry.selector): entry.switches for entry in entries if entry.switches
        }
        return Stated(cpus, switches, priority)
