"""Which GPUs a process uses."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from topomap.discovery.load import load
from topomap.discovery.machine import Machine
from topomap.environ.state import FOLLOW, PLACEMENT, read_state
from topomap.model.address import PciAddress, as_address
from topomap.model.device import Device
from topomap.model.errors import Notices
from topomap.model.lazy import cached_property
from topomap.processes.ancestry import ancestors
from topomap.sysfs.process import has_hosts_pids, initial_environment, open_files, state_files_of
from topomap.vendors import visibility_variables
from topomap.vendors.base import GpuUser

_Addresses = set[PciAddress | None]
_DEVICE_FOLDERS = {"drm": "/dev/dri", "accel": "/dev/accel"}  # By the kind of kernel name.


class Use(NamedTuple):
    """The GPUs that one process uses."""

    devices: tuple[Device, ...] = ()
    certain: bool = True  # If False, the process uses some of the devices, but which is not known.

    @property
    def is_unclear(self) -> bool:
        """Whether the process's GPU is in doubt, and the candidates are near different CPUs."""
        return not self.certain and len({device.cpus for device in self.devices}) > 1


class Usage:
    """Finds processes' GPUs from their open files, the drivers' lists and their variables."""

    def __init__(self, machine: Machine, notices: Notices) -> None:
        self._vendors = machine.inventory.vendors
        self._notices = notices
        self._visible_under = cache(_visible_under)
        self._gpus = {gpu.pci: gpu for gpu in machine.catalog.devices if gpu.pci and not gpu.parent}
        self._device_files = _device_files(machine)

    def of(self, pid: int) -> Use:
        """Return the GPUs that a process uses. Raises OSError if it is gone or may not be read."""
        opened = self._opened(pid)
        if len(opened) <= 1:
            return Use(self._gpus_at(opened))
        # A runtime opens every GPU that it can, so ask the drivers which ones have work.
        if working := opened & self._working.get(pid, set()):
            return Use(self._gpus_at(working))
        possible = (opened & self._by_environment(pid)) or opened
        return Use(self._gpus_at(possible), certain=len(possible) == 1)

    def has_more_open(self, pid: int, elder: int) -> bool:
        """Return whether a process has opened GPUs beyond those that its ancestor has open."""
        try:
            return self._opened(elder) < self._opened(pid)
        except OSError:  # One of the two processes has ended.
            return False

    def _opened(self, pid: int) -> _Addresses:
        """Return the GPUs whose device files a process has open."""
        return {self._device_files.get(path) for path in open_files(pid)} & set(self._gpus)

    @cached_property
    def _working(self) -> dict[int, _Addresses]:
        """For each process, the GPUs on which the drivers say that it has work."""
        working: dict[int, _Addresses] = {}
        for vendor in self._vendors:
            users = vendor.users(self._notices) if vendor.units else None
            if not users:
                continue
            if not self._has_our_pids(users):
                message = f"{vendor.name}'s driver gives the process ids of another namespace, so"
                self._notices.add(
                    "pids-foreign",
                    f"{message} topomap cannot match them to processes here; run it outside the "
                    "container",
                )
                continue
            for user in users:
                working.setdefault(user.pid, set()).add(user.gpu)
        return working

    def _has_our_pids(self, users: Sequence[GpuUser]) -> bool:
        """Return whether a driver's list of users numbers processes as this namespace does.

        Some drivers give a container the host's process ids. If the ids are the container's own,
        each listed process has its GPU open.
        """

        def has_gpu_open(user: GpuUser) -> bool:
            try:
                return user.gpu in self._opened(user.pid)
            except OSError as error:
                return isinstance(error, PermissionError)

        reachable = {address for address, gpu in self._gpus.items() if not gpu.withheld}
        return has_hosts_pids() or all(has_gpu_open(u) for u in users if u.gpu in reachable)

    def _gpus_at(self, addresses: _Addresses) -> tuple[Device, ...]:
        return tuple(gpu for address, gpu in self._gpus.items() if address in addresses)

    def _by_environment(self, pid: int) -> _Addresses:
        """Return the GPUs that a process's placement or its variables point to."""
        env = initial_environment(pid) or {}
        saved = _saved_state(pid)
        placement = read_state(saved).placement
        placed: _Addresses = set(placement.pci if placement else ())
        if _is_outdated(env, saved):
            return placed
        # Under --follow, a process starts with its parent's value, and chooses for itself later.
        assigned = None if FOLLOW in env else env.get("TOPOMAP_DEVICE")
        if assigned and (saved or not _parent_was_pinned_anew(pid, env)):
            return set(map(as_address, assigned.split(",")))
        variables = tuple((name, env.get(name)) for name in visibility_variables())
        visible = self._visible_under(variables)
        return (placed & visible) or visible or placed


def _device_files(machine: Machine) -> dict[str, PciAddress | None]:
    """Return the address of the GPU or accelerator behind each file in /dev."""
    files: dict[str, PciAddress | None] = {}
    for entry in machine.hardware.kernel_names:
        if entry.kind in _DEVICE_FOLDERS:
            files[f"{_DEVICE_FOLDERS[entry.kind]}/{entry.name}"] = entry.address
    for vendor in machine.inventory.vendors:
        for unit in vendor.units:
            if unit.node:
                files[f"/dev/{unit.node}"] = unit.slot.address
    return files


def environment_of(pid: int) -> dict[str, str]:
    """Return the variables that a process started with, but with its present topomap state.

    If the process has wiped its variables, those that the state keeps are filled in.
    """
    saved = _saved_state(pid)
    return {**read_state(saved).worker, **(initial_environment(pid) or {}), **saved}


def _saved_state(pid: int) -> dict[str, str]:
    """Return a pinned process's state file as the variable that holds the same text, or {}."""
    for text in state_files_of(pid):
        saved = {PLACEMENT: text}
        if read_state(saved).placement:
            return saved
    return {}


def _is_outdated(env: dict[str, str], saved: dict[str, str]) -> bool:
    """Return whether a process's first variables differ from its state file.

    They do if the process has been pinned anew since it started, or has wiped its variables.
    """
    return bool(saved) and saved[PLACEMENT] != env.get(PLACEMENT)


def _parent_was_pinned_anew(pid: int, env: dict[str, str]) -> bool:
    """Return whether `env` is the parent's first variables, and those are out of date.

    A fork shows its parent's first variables, even if the parent has been pinned anew since.
    """
    parent = next(ancestors(pid), 0)
    return initial_environment(parent) == env and _is_outdated(env, _saved_state(parent))


def _visible_under(variables: tuple[tuple[str, str | None], ...]) -> _Addresses:
    """Return the GPUs that these visibility variables leave, or none if that is in doubt."""
    machine = load(env=dict(variables), opencl=False)
    if any(vendor.numbering.doubt for vendor in machine.inventory.vendors):
        return set()
    return {device.pci for device in machine.catalog.visible}
