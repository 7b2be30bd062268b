"""Who has claimed a GPU, or computes on it. Looking takes no lock."""

import contextlib
import os
from collections.abc import Mapping
from itertools import pairwise
from typing import NamedTuple

from topomap.discovery.machine import Machine
from topomap.model.address import PciAddress
from topomap.model.errors import Notices, printable
from topomap.sysfs.pci import PCI
from topomap.sysfs.process import (
    arguments_of,
    children_by_parent,
    has_hosts_pids,
    name_of,
    start_of,
)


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
    """The first worker, if `pid` is the supervisor of a `topomap run`.

    A supervisor's children are, by age: any that a shell left to it, its guard (a fork), at a
    terminal its witness (a `cat`), and its workers.
    """
    by_age = sorted(children.get(pid, ()), key=lambda child: (start_of(child) or 0, child))
    arguments = arguments_of(pid) if by_age else []
    words = (os.path.basename(word).removeprefix("-m") for word in arguments)
    if ("topomap", "run") not in pairwise(words):
        return None
    guard = next((n for n, child in enumerate(by_age) if arguments_of(child) == arguments), None)
    if guard is None or not (later := by_age[guard + 1 :]):
        return None
    worker = next((child for child in later if name_of(child) != "cat"), later[0])
    return _worker_of(worker, children) or worker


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
