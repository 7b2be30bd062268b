"""Puts hardware, drivers and overrides together. Live and recorded machines both come this way."""

import itertools
import sys
from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple

from topomap.discovery.inventory import Inventory
from topomap.discovery.source import Source
from topomap.model.address import PciAddress, as_address
from topomap.model.cpuset import CpuSet
from topomap.model.device import Catalog
from topomap.model.errors import FormatError, Notices
from topomap.model.opencl import ClPlatform
from topomap.model.parts import NVIDIA, PciDevice, PeerLink, nodes_of
from topomap.model.reader import Answer, HostSetup, visibility
from topomap.probe.answers import decode_platforms
from topomap.sysfs.hardware import SysfsHardware


class Settings(NamedTuple):
    locality: str | None = None
    opencl: bool = True
    driver_timeout: float = 10.0


class Discovery:
    def __init__(self, source: Source, settings: Settings) -> None:
        self.source, self.settings = source, settings
        self.hardware, self.context, self.notices = source.hardware, source.context, source.notices
        self.answers = list(source.answers)
        self._overrides = source.overrides
        if settings.locality:
            self._overrides = self._read_overrides(settings.locality)

    def ask(self, question: str, env: Mapping[str, str]) -> Answer | None:
        """A driver's answer: one that we have, or a new one if the machine is live."""
        for answer in self.answers:
            # CUDA's numbers mean nothing under other variables; the rest still says something.
            if answer.question == question and (
                question != "cuda" or answer.env == visibility(env)
            ):
                return answer
        if not self.context.live or sys.platform == "win32":
            return None
        from topomap.probe.live import ask_child

        self.answers.append(ask_child(question, env, self.settings.driver_timeout))
        return self.answers[-1]

    def with_opencl(self, answer: object) -> "Discovery":
        known = Answer("opencl", visibility(self.context.env), answer)
        source = self.source._replace(answers=(known, *self.answers))
        return Discovery(source, self.settings._replace(opencl=True))

    @cached_property
    def _opencl(self) -> Answer | None:
        return self.ask("opencl", self.context.env) if self.settings.opencl else None

    @property
    def opencl_env(self) -> Mapping[str, str]:
        return self._opencl.env if self._opencl else {}

    @cached_property
    def platforms(self) -> tuple[ClPlatform, ...]:
        answer = self._opencl
        if not answer:
            return ()
        if answer.error or not answer.data:
            cause = answer.error or "no OpenCL platform is installed and registered"
            self.notices.add("opencl-unavailable", f"there are no OpenCL names: {cause}")
            return ()
        return decode_platforms(answer.data)

    @cached_property
    def inventory(self) -> Inventory:
        # gVisor and WSL pass GPUs through without a PCI bus.
        off_bus = (
            self.context.live
            and isinstance(self.hardware, SysfsHardware)
            and not self.hardware.nvidia.units
            and any(
                map(self.hardware.files.exists, ("dev/nvidiactl", "usr/lib/wsl/lib/libcuda.so.1"))
            )
        )
        recorded = any(answer.question == "cuda" and answer.data for answer in self.source.answers)
        return Inventory(self, off_bus=off_bus or recorded)

    @cached_property
    def quick_catalog(self) -> Catalog:
        # Answers that are at hand cost nothing.
        at_hand = any(answer.question == "opencl" for answer in self.source.answers)
        inventory = self.inventory
        return inventory.catalog(inventory.matches if at_hand or inventory.needs_opencl else {})

    @cached_property
    def catalog(self) -> Catalog:
        matches = self.inventory.matches
        if any(m.slot for m in matches.values()) and self.opencl_env != visibility(
            self.context.env
        ):
            self.notices.add(
                "opencl-as-recorded",
                "OpenCL names are as recorded; other visibility variables may renumber them",
            )
        return self.inventory.catalog(matches)

    def pci_device(self, address: PciAddress) -> PciDevice:
        device = self.hardware.pci_device(address)
        cpus = self.override(device)
        if not cpus:
            return device
        nodes = nodes_of(cpus, self.hardware.nodes)
        return device._replace(cpus=cpus, numa_nodes=nodes, locality="override")

    def override(self, device: PciDevice) -> CpuSet | None:
        """The CPUs that a file gives a device, or the nearest bridge above it."""
        overrides = self._overrides
        if not overrides and device.locality == "unknown":
            overrides = self._nccl_overrides
        for _ in range(64 if overrides else 0):
            if device.address in overrides:
                return overrides[device.address] & self.hardware.online
            if not device.parent:
                break
            device = self.hardware.pci_device(device.parent)
        return None

    @cached_property
    def _nccl_overrides(self) -> Mapping[PciAddress, CpuSet]:
        path = self.context.env.get("NCCL_TOPO_FILE")
        try:
            return self._read_overrides(path) if path else {}
        except FormatError as error:  # nobody asked us to read it, so it must not stop us
            self.notices.add("override-unreadable", f"NCCL_TOPO_FILE is ignored: {error}")
            return {}

    def _read_overrides(self, path: str) -> Mapping[PciAddress, CpuSet]:
        from topomap.discovery.locality import apply_overrides

        # The file's names are looked up on the machine as it is without the file or any driver.
        context = self.context._replace(env={}, live=False)
        source = self.source._replace(context=context, notices=Notices(), overrides={})
        return apply_overrides(path, Discovery(source, Settings()), self.notices)

    @cached_property
    def peer_links(self) -> tuple[PeerLink, ...]:
        gpus = [
            device.pci for device in self.quick_catalog.devices if device.pci and not device.parent
        ]
        nvidia = [a for a in gpus if self.hardware.pci_device(a).vendor_id == NVIDIA]
        answer = self.ask("nvml", self.context.env) if len(nvidia) > 1 else None
        if answer and answer.error:
            self.notices.add("nvlink-unknown", f"NVLinks are not shown: {answer.error}")
        if not answer or answer.error:
            return self.hardware.peer_links
        far_ends = {as_address(gpu["pci"]): gpu["nvlinks"] for gpu in answer.data}
        links = []
        for a, b in itertools.combinations(nvidia, 2):
            ends = far_ends.get(a, [])
            switched = min(ends.count("switch"), far_ends.get(b, []).count("switch"))
            if count := sum(as_address(end) == b for end in ends) or switched:
                links.append(PeerLink(frozenset((a, b)), "nvlink", count))
        return (*self.hardware.peer_links, *links)

    @cached_property
    def host_setup(self) -> HostSetup:
        if not self.context.live:
            return self.source.setup
        from topomap.probe.setup import read_host_setup

        return read_host_setup(self.context.env)
