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
from topomap.sysfs.process import (
    has_hosts_pids,
    initial_environment,
    open_files,
    parent_of,
    state_files_of,
)
from topomap.vendors import visibility_variables
from topomap.vendors.base import GpuUser


class Use(NamedTuple):
    devices: tuple[Device, ...] = ()
    certain: bool = True  # False: it uses some of these

    @property
    def is_unclear(self) -> bool:
        """Whether it matters which of them it uses."""
        return not self.certain and len({device.cpus for device in self.devices}) > 1


class Usage:
    def __init__(self, machine: Machine, notices: Notices) -> None:
        self._vendors, self._notices = machine.inventory.vendors, notices
        self._visible_under = cache(_visible_under)
        self._gpus = {d.pci: d for d in machine.catalog.devices if d.pci and not d.parent}
        folders = {"drm": "dri", "accel": "accel"}
        self._nodes = {
            f"/dev/{folders[entry.kind]}/{entry.name}": entry.address
            for entry in machine.hardware.kernel_names
            if entry.kind in folders
        } | {
            f"/dev/{unit.node}": unit.slot.address
            for vendor in machine.inventory.vendors
            for unit in vendor.units
            if unit.node
        }

    def of(self, pid: int) -> Use:
        """Raises OSError if the process is gone or may not be read."""
        if len(opened := self._opened(pid)) <= 1:
            return self._use(opened)
        # A runtime opens every GPU that it can, so ask which ones have work.
        if working := opened & self._working.get(pid, set()):
            return self._use(working)
        possible = opened & self._by_environment(pid) or opened
        return self._use(possible)._replace(certain=len(possible) == 1)

    def has_more_open(self, pid: int, elder: int) -> bool:
        """Whether a process has opened GPUs for itself, beyond those that its elder has open."""
        try:
            return self._opened(elder) < self._opened(pid)
        except OSError:  # One of them has ended.
            return False

    def _opened(self, pid: int) -> set[PciAddress | None]:
        return {self._nodes.get(path) for path in open_files(pid)} & set(self._gpus)

    @cached_property
    def _working(self) -> dict[int, set[PciAddress | None]]:
        working: dict[int, set[PciAddress | None]] = {}
        for vendor in self._vendors:
            users = (vendor.users(self._notices) if vendor.units else None) or ()
            if not self.are_ours(users):
                message = f"{vendor.name}'s driver gives the process ids of another namespace, so"
                self._notices.add("pids-foreign", f"{message} they are not used; run on the host")
                continue
            for user in users:
                working.setdefault(user.pid, set()).add(user.gpu)
        return working

    def are_ours(self, users: Sequence[GpuUser]) -> bool:
        """Some drivers give a container the host's numbers. Its own would all have the GPU open."""

        def has_it_open(user: GpuUser) -> bool:
            try:
                return user.gpu in self._opened(user.pid)
            except OSError as error:
                return isinstance(error, PermissionError)

        here = (u for u in users if u.gpu in self._gpus and not self._gpus[u.gpu].withheld)
        return has_hosts_pids() or all(map(has_it_open, here))

    def _use(self, addresses: set[PciAddress | None]) -> Use:
        return Use(tuple(gpu for address, gpu in self._gpus.items() if address in addresses))

    def _by_environment(self, pid: int) -> set[PciAddress | None]:
        env, record = initial_environment(pid) or {}, _record(pid)
        placement = read_state(record).placement
        recorded: set[PciAddress | None] = set(placement.pci if placement else ())
        if _replaces(record, env):
            return recorded
        # Under --follow, a process starts with its parent's value, and chooses for itself later.
        assigned = None if FOLLOW in env else env.get("TOPOMAP_DEVICE")
        if assigned and (record or not _parent_has_left(pid, env)):
            return set(map(as_address, assigned.split(",")))
        shown = self._visible_under(tuple((name, env.get(name)) for name in visibility_variables()))
        return recorded & shown or shown or recorded


def environment_of(pid: int) -> dict[str, str]:
    """A process's first variables, with its present state and what that keeps of any wiped ones."""
    record = _record(pid)
    return {**read_state(record).worker, **(initial_environment(pid) or {}), **record}


def _record(pid: int) -> dict[str, str]:
    """The state that a pinned process keeps open, as the variable that holds it."""
    records = ({PLACEMENT: text} for text in state_files_of(pid))
    return next((record for record in records if read_state(record).placement), {})


def _replaces(record: dict[str, str], env: dict[str, str]) -> bool:
    """Whether the process has been pinned anew since it started, or has wiped its variables."""
    return bool(record) and record[PLACEMENT] != env.get(PLACEMENT)


def _parent_has_left(pid: int, env: dict[str, str]) -> bool:
    """A fork shows its parent's first variables, even if the parent has been pinned anew since."""
    parent = parent_of(pid) or 0
    return initial_environment(parent) == env and _replaces(_record(parent), env)


def _visible_under(variables: tuple[tuple[str, str | None], ...]) -> set[PciAddress | None]:
    theirs = load(env=dict(variables), opencl=False)
    certain = not any(vendor.numbering.doubt for vendor in theirs.inventory.vendors)
    return {device.pci for device in theirs.catalog.visible if certain}
