"""The CPUs, memory nodes and CPU time that a process is allowed, under cgroup v1 and v2."""

from typing import NamedTuple

from topomap.model.cpuset import CpuSet
from topomap.model.hardware import Cgroup
from topomap.sysfs.files import Files, cpu_list, fields

# v2, then v1, then v1 mounted without prefixes.
CPU_FILES = ("cpuset.cpus.effective", "cpuset.effective_cpus", "cpuset.cpus", "cpus")
NODE_FILES = ("cpuset.mems.effective", "cpuset.effective_mems", "cpuset.mems", "mems")
QUOTA_FILES = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")


class Mount(NamedTuple):
    path: str
    kind: str
    options: list[str]


class Hierarchy(NamedTuple):
    """Where one controller is mounted, and a process's group in it."""

    mount: Mount
    group: list[str]

    @property
    def folders(self) -> list[str]:
        """The group and its ancestors, innermost first.

        A container may have its own group mounted as the root, so some may not exist.
        """
        depths = range(len(self.group), -1, -1)
        return ["/".join([self.mount.path, *self.group[:depth]]) for depth in depths]


def read_mounts(files: Files) -> list[Mount]:
    rows = (line.split() for line in (files.get("proc/mounts", str) or "").splitlines())
    return [Mount(row[1].strip("/"), row[2], row[3].split(",")) for row in rows if len(row) > 3]


def read_hierarchies(
    files: Files, process: str = "self", controllers: tuple[str, ...] = ("cpuset", "cpu")
) -> dict[str, Hierarchy]:
    """The hierarchy of each controller that is mounted."""
    groups = {}
    for line in (files.get(f"proc/{process}/cgroup", str) or "").splitlines():
        if len(parts := line.split(":", 2)) == 3:
            groups.update(dict.fromkeys(parts[1].split(","), parts[2]))
    if not groups and (path := files.get(f"proc/{process}/cpuset", str)):
        groups = {"cpuset": path, "": path}
    if not groups:
        return {}
    mounts = read_mounts(files)
    unified = [mount for mount in mounts if mount.kind == "cgroup2"]
    found = {}
    for controller in controllers:
        # A hybrid host lists a v2 group while the controller stays on v1.
        legacy = [
            mount
            for mount in mounts
            if mount.kind == controller or (mount.kind == "cgroup" and controller in mount.options)
        ]
        path = groups.get(controller, groups.get(""))
        if not mounts:  # a copy without proc/mounts: assume the usual places
            usual = f"sys/fs/cgroup/{controller}" if controller in groups else "sys/fs/cgroup"
            legacy = [Mount(usual, "cgroup" if controller in groups else "cgroup2", [controller])]
        if path is not None and (legacy or unified):
            parts = [part for part in path.split("/") if part not in ("", ".", "..")]
            found[controller] = Hierarchy((legacy or unified)[0], parts[:64])
    return found


def read_cgroup(files: Files, process: str = "self") -> Cgroup:
    hierarchies = read_hierarchies(files, process)
    cpuset, cpu = (hierarchies[c].folders if c in hierarchies else [] for c in ("cpuset", "cpu"))
    nodes = _inherited(files, cpuset, NODE_FILES)
    quotas = (_quota(files, folder) for folder in cpu)
    return Cgroup(
        _inherited(files, cpuset, CPU_FILES),
        frozenset(nodes) if nodes else None,
        min(filter(None, quotas), default=None),  # a parent's quota binds its children
    )


def read_throttling(files: Files, process: str) -> dict[str, tuple[int, int]]:
    """For each of its cgroups that has a quota: the periods so far, and the throttled ones."""

    def parse(text: str) -> tuple[int, int]:
        counts = {row[0]: row[-1] for row in map(str.split, text.splitlines()) if row}
        return int(counts.get("nr_periods", 0)), int(counts.get("nr_throttled", 0))

    cpu = read_hierarchies(files, process).get("cpu")
    limited = (folder for folder in (cpu.folders if cpu else ()) if _quota(files, folder))
    return {folder: files.get(f"{folder}/cpu.stat", parse) or (0, 0) for folder in limited}


def free_tasks(files: Files) -> int | None:
    """How many more threads and processes this process's cgroups allow, if they set a limit."""
    pids = read_hierarchies(files, controllers=("pids",)).get("pids")
    if not pids:
        return None
    room = []
    for folder in pids.folders:
        limit = (files.get(f"{folder}/pids.max", str) or "").strip()
        if limit.isdecimal():  # Otherwise it is "max".
            room.append(max(int(limit) - (files.get(f"{folder}/pids.current", int) or 0), 0))
    return min(room, default=None)


def read_status(files: Files) -> tuple[CpuSet | None, frozenset[int] | None]:
    """The affinity and the allowed memory nodes in /proc/self/status."""

    def parse(text: str) -> tuple[CpuSet | None, frozenset[int] | None]:
        status = fields(text)
        cpus, nodes = (CpuSet(status.get(f"{key}_allowed_list", "")) for key in ("Cpus", "Mems"))
        return cpus or None, frozenset(nodes) or None

    return files.get("proc/self/status", parse) or (None, None)


def _inherited(files: Files, folders: list[str], names: tuple[str, ...]) -> CpuSet | None:
    values = (files.get(f"{folder}/{name}", cpu_list) for folder in folders for name in names)
    return next(filter(None, values), None)


def _quota(files: Files, folder: str) -> float | None:
    if quota := files.get(f"{folder}/cpu.max", _cpu_max):
        return quota
    time = files.get(f"{folder}/cpu.cfs_quota_us", int) or -1
    return _ratio(time, files.get(f"{folder}/cpu.cfs_period_us", int) or 0) if time > 0 else None


def _cpu_max(text: str) -> float | None:
    time, period = text.split()
    return None if time == "max" else _ratio(int(time), int(period))


def _ratio(time: int, period: int) -> float | None:
    return time / period if 0 < time < 1 << 62 and period > 0 else None
