"""Who has claimed a GPU, or computes on it. Looking takes no lock."""

import contextlib
import os
import re
from collections.abc import Mapping
from typing import NamedTuple

from topomap.discovery.topology import Topology
from topomap.model.address import PciAddress
from topomap.model.errors import Notices, printable
from topomap.sysfs.pci import PCI
from topomap.sysfs.process import GUARD_NAME, children_by_parent, has_hosts_pids, name_of


class GpuHolder(NamedTuple):
    """A process that has claimed a GPU or uses it, as far as the process can be seen."""

    how: str  # claimed | used
    pid: int | None = None
    user: str | None = None
    command: str | None = None

    def __str__(self) -> str:
        known = ", ".join(filter(None, (self.user, self.command)))
        who = f"process {self.pid}" if self.pid else "a process that cannot be seen"
        return f"{self.how} by {who}" + (f" ({known})" if known else "")


def claim_path(address: PciAddress) -> str:
    """Return the folder that is locked to claim a GPU. Every user may open it."""
    return f"/{PCI}/{address}"


def claims(machine: Topology) -> dict[PciAddress, GpuHolder]:
    """Return who has claimed each GPU that is claimed. A recording has no claims."""
    if not machine.is_live:
        return {}
    locks = _file_locks()
    pids = {}
    for gpu in machine.gpus:
        if gpu.pci and locks:
            with contextlib.suppress(OSError, KeyError):
                folder = os.stat(claim_path(gpu.pci))
                device = f"{os.major(folder.st_dev):02x}:{os.minor(folder.st_dev):02x}"
                pids[gpu.pci] = locks[f"{device}:{folder.st_ino}"]
    children = children_by_parent() if pids else {}
    return {gpu: _holder("claimed", pid, _worker_of(pid, children)) for gpu, pid in pids.items()}


def _file_locks() -> dict[str, int]:
    """Return the process that has each `flock`, by the file's MAJOR:MINOR:INODE."""
    with contextlib.suppress(OSError), open("/proc/locks") as file:
        return {row[5]: int(row[4]) for row in map(str.split, file) if row[1] == "FLOCK"}
    return {}


def _worker_of(pid: int, children: Mapping[int | None, list[int]]) -> int | None:
    """Return the first worker of a supervisor, looking through nested supervisors, or None."""
    for child in children.get(pid, ()):
        named = re.fullmatch(rf"{GUARD_NAME}([0-9]+)", name_of(child) or "")
        if named and (worker := int(named[1])) in children[pid]:
            return _worker_of(worker, children) or worker
    return None


def computing(machine: Topology, notices: Notices) -> dict[PciAddress, GpuHolder]:
    """Return who computes on each busy GPU, as the driver said when `machine` first asked it."""
    if not machine.is_live:
        return {}
    vendor = machine.catalog.vendor
    causes = Notices()
    users = vendor.users(causes) if vendor else None
    if users is None:
        cause = next((notice.message for notice in causes), "the GPUs' driver does not say")
        notices.add(
            "busy-unknown",
            f"the picked GPUs may be in use, since topomap cannot see who uses them: {cause}",
        )
        return {}
    # In a container the pids may be the host's, and so name the wrong processes.
    return {
        user.gpu: _holder("used", user.pid) if has_hosts_pids() else GpuHolder("used", user.pid)
        for user in users
        if user.computes
    }


def _holder(how: str, pid: int, worker: int | None = None) -> GpuHolder:
    """Describe a process as a holder. The command is that of its `worker`, if it has one."""
    import pwd  # Windows does not have it.

    try:
        owner = os.stat(f"/proc/{pid}").st_uid
    except OSError:
        return GpuHolder(how, pid if pid > 0 else None)
    name = name_of(worker) if worker else None
    name = name or name_of(pid)
    try:
        user = printable(pwd.getpwuid(owner).pw_name)
    except KeyError:
        user = str(owner)
    return GpuHolder(how=how, pid=pid, user=user, command=name and printable(name))
