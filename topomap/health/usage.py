"""Which GPUs a process uses."""

import contextlib
import os
from functools import cached_property
from typing import NamedTuple

from topomap.binding.surroundings import initial_environment
from topomap.discovery.load import load
from topomap.model.address import PciAddress, as_address
from topomap.model.device import Device
from topomap.model.machine import Machine
from topomap.model.reader import VISIBILITY_VARIABLES
from topomap.sysfs.files import Files
from topomap.sysfs.tree import LiveRoot

_KFD_PROCESSES = "sys/class/kfd/kfd/proc"


class Use(NamedTuple):
    devices: tuple[Device, ...] = ()
    certain: bool = True  # False: it uses some of these


class Usage:
    def __init__(self, machine: Machine, files: Files | None = None) -> None:
        self._machine = machine
        self._files = files or Files(LiveRoot(), machine.reader.notices)
        hardware = machine.reader.hardware
        devices = machine.reader.quick_catalog.devices
        self._gpus = {d.pci: d for d in devices if d.pci and not d.parent}
        folders = {"drm": "dri", "accel": "accel"}
        self._nodes = {
            f"/dev/{folders[entry.kind]}/{entry.name}": entry.address
            for entry in hardware.kernel_names
            if entry.kind in folders
        } | {
            f"/dev/{unit.node}": unit.slot.address
            for unit in (*hardware.nvidia.units, *hardware.amd.units)
            if unit.node
        }

    def of(self, pid: int) -> Use:
        """Raises OSError if the process is gone or may not be read."""
        opened = {self._nodes.get(path) for path in _open_files(pid)} & set(self._gpus)
        if len(opened) <= 1:
            return self._use(opened)
        # CUDA and ROCm open every GPU that they can, so ask which ones have work.
        working = opened & (self._by_kfd(pid) | self._by_nvml.get(pid, set()))
        if working:
            return self._use(working)
        possible = opened & self._by_environment(pid) or opened
        return self._use(possible)._replace(certain=len(possible) == 1)

    def _use(self, addresses: set[PciAddress | None]) -> Use:
        return Use(tuple(gpu for address, gpu in self._gpus.items() if address in addresses))

    def _by_kfd(self, pid: int) -> set[PciAddress | None]:
        folder = f"{_KFD_PROCESSES}/{pid}"
        queues = self._files.numbered(f"{folder}/queues")
        busy = {self._files.get(f"{folder}/queues/{n}/gpuid", str) for n in queues}
        return {
            unit.slot.address
            for unit in self._machine.reader.hardware.amd.units
            if unit.instance
            and (unit.instance in busy or self._files.get(f"{folder}/vram_{unit.instance}", int))
        }

    @cached_property
    def _by_nvml(self) -> dict[int, set[PciAddress | None]]:
        reader = self._machine.reader
        found: dict[int, set[PciAddress | None]] = {}
        if not reader.hardware.nvidia.units:
            return found
        answer = reader.ask("nvml-processes", reader.context.env)
        if answer and answer.error:
            reader.notices.add(
                "nvml-unavailable", f"NVML cannot say who uses a GPU: {answer.error}"
            )
        for gpu in answer.data if answer and not answer.error else ():
            for pid in gpu["pids"]:
                found.setdefault(pid, set()).add(as_address(gpu["pci"]))
        return found

    def _by_environment(self, pid: int) -> set[PciAddress | None]:
        env = initial_environment(pid) or {}
        if assigned := env.get("TOPOMAP_DEVICE"):
            return set(map(as_address, assigned.split(",")))
        theirs = load(env={name: env.get(name) for name in VISIBILITY_VARIABLES}, opencl=False)
        catalog = theirs.reader.quick_catalog
        return set() if catalog.doubts else {device.pci for device in catalog.lineup}


def _open_files(pid: int) -> set[str]:
    # psutil lists only regular files.
    paths = set()
    for descriptor in os.listdir(f"/proc/{pid}/fd"):
        with contextlib.suppress(FileNotFoundError):
            paths.add(os.readlink(f"/proc/{pid}/fd/{descriptor}"))
    return paths
