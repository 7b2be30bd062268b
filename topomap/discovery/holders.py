"""Who has claimed a GPU, or computes on it. Looking takes no lock."""

import contextlib
import os
import re
from collections.abc import Mapping
from typing import NamedTuple

from topomap.discovery.machine import Machine
from topomap.model.address import PciAddress
from topomap.model.errors import Notices, printable
from topomap.sysfs.pci import PCI
from topomap.sysfs.process import GUARD_NAME, children_by_parent, has_hosts_pids, name_of


class GpuHolder(NamedTuple):
    how: str  # claimed | used
    pid: int | None = None
    user: str | None = None
    command: str | None = None

    def __str__(self) -> str:
        known = ", ".join(filter(None, (self.user, self.command)))
        who = f"process {self.pid}" if self.pid else "a process that cannot be seen"
        return f"{self.how} by {who}" + (f" ({known})" if known else "")


def claim_path(address: PciAddress) -> str:
    """A claim is a lock on this folder, which every user may open."""
    return f"/{PCI}/{address}"


def claims(machine: Machine) -> dict[PciAddress, GpuHolder]:
    """None on a recording."""
    if not machine.is_live:
        return {}
    locks, pids = {}, {}
    with contextlib.suppress(OSError), open("/proc/locks") as file:
        locks = {row[5]: int(row[4]) for row in map(str.split, file) if row[1] == "FLOCK"}
    for address in (gpu.pci for gpu in machine.gpus if gpu.pci and locks):
        with contextlib.suppress(OSError, KeyError):
            folder = os.stat(claim_path(address))
            device = f"{os.major(folder.st_dev):02x}:{os.minor(folder.st_dev):02x}"
            pids[address] = locks[f"{device}:{folder.st_ino}"]
    children = children_by_parent() if pids else {}
    return {gpu: _holder("claimed", pid, _worker_of(pid, children)) for gpu, pid in pids.items()}


def _worker_of(pid: int, children: Mapping[int | None, list[int]]) -> int | None:
    """Return the first worker, if `pid` is a supervisor. That may be a supervisor in its turn."""
    for child in children.get(pid, ()):
        named = re.fullmatch(rf"{GUARD_NAME}([0-9]+)", name_of(child) or "")
        if named and (worker := int(named[1])) in children[pid]:
            return _worker_of(worker, children) or worker
    return None


def computing(machine: Machine, notices: Notices) -> dict[PciAddress, GpuHolder]:
    """As the driver said when `machine` first asked it."""
    if not machine.is_live:
        return {}
    vendor, causes = machine.catalog.vendor, Notices()
    if (users := vendor.users(causes) if vendor else None) is None:
        cause = next((each.message for each in causes), "their driver does not say")
        notices.add("busy-unknown", f"unclaimed GPUs count as free, but may be in use: {cause}")
    # In a container the numbers may be the host's, and so name the wrong processes.
    return {
        user.gpu: _holder("used", user.pid) if has_hosts_pids() else GpuHolder("used", user.pid)
        for user in users or ()
        if user.computes
    }


def _holder(how: str, pid: int, worker: int | None = None) -> GpuHolder:
    import pwd

    try:
        owner = os.stat(f"/proc/{pid}").st_uid
    except OSError:
        return GpuHolder(how, max(pid, 0) or None)
    name = (name_of(worker) if worker else None) or name_of(pid)
    command = name and printable(name)
    try:
        return GpuHolder(how, pid, printable(pwd.getpwuid(owner).pw_name), command)
    except KeyError:
        return GpuHolder(how, pid, str(owner), command)
