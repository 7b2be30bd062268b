"""What files say of a machine that its firmware does not: an override file, and NCCL's."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple

from topomap.discovery.source import Source
from topomap.model.address import PciAddress
from topomap.model.cpuset import CpuSet
from topomap.model.device import Device
from topomap.model.errors import FormatError, Notices
from topomap.model.lazy import cached_property

if TYPE_CHECKING:
    from topomap.discovery.settings import Setting


class Stated(NamedTuple):
    cpus: Mapping[PciAddress, CpuSet] = {}
    switches: Mapping[PciAddress, tuple[int, ...]] = {}  # above each device, nearest first
    priority: CpuSet = CpuSet()  # CPUs of the cores that run faster


class Hints:
    def __init__(self, source: Source, selector: Callable[[], Callable[[str], Device]]) -> None:
        """`selector` gives the function that looks names up on the machine without any file."""
        self._source, self._selector = source, selector
        self.warnings, self.nccl_warnings = Notices(), Notices()
        self.given = Stated(source.overrides, source.switches, source.priority)
        if source.locality:
            self.given = self._read(source.locality, None, self.warnings)

    @cached_property
    def settings(self) -> "dict[str, Setting]":
        from topomap.discovery.settings import read_settings

        return read_settings(self._source)

    @cached_property
    def nccl(self) -> Stated:
        from topomap.discovery.settings import topology_file

        try:
            found = topology_file(self._source, self.settings)
            return self._read(*found, self.nccl_warnings) if found else Stated()
        except FormatError as error:  # nobody asked us to read it, so it must not stop us
            self.nccl_warnings.add("override-unreadable", f"NCCL_TOPO_FILE is ignored: {error}")
            return Stated()

    @property
    def switches(self) -> Mapping[PciAddress, tuple[int, ...]]:
        return self.given.switches or self.nccl.switches

    def _read(self, path: str, data: bytes | None, notices: Notices) -> Stated:
        from topomap.discovery.locality import apply_overrides
        from topomap.formats.overrides import read_overrides

        entries, priority = read_overrides(path, data)
        if priority and priority.isdisjoint(self._source.hardware.online):
            notices.add("override-missing", f"{path} names CPUs {priority}, not on this machine")
        return Stated(
            apply_overrides(path, entries, self._selector(), self._source.hardware, notices),
            {PciAddress(entry.selector): entry.switches for entry in entries if entry.switches},
            priority,
        )
