"""OpenCL's raw answers."""

from collections.abc import Mapping
from typing import NamedTuple

from topomap.model.parts import as_size

Property = bool | int | str | list[int] | list[str]


class ClDevice(NamedTuple):
    """What an OpenCL driver says of one device."""

    selector: str  # opencl0d1
    name: str
    kind: str  # gpu | accelerator | cpu
    # Where the driver says it is. A query that was refused is absent.
    #   khr, hwloc: domain, bus, device, function
    #   amd: bus, device, function      nv: bus, slot and, if known, domain
    bus: Mapping[str, list[int]]
    uuid: str | None
    properties: Mapping[str, Property]

    @property
    def memory_bytes(self) -> int | None:
        return as_size(self.properties.get("CL_DEVICE_GLOBAL_MEM_SIZE"))


class ClPlatform(NamedTuple):
    """One OpenCL driver's platform, with its devices."""

    name: str
    vendor: str
    version: str
    devices: tuple[ClDevice, ...]
