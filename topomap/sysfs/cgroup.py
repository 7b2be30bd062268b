"""The CPUs, memory nodes and CPU time that a process is allowed, under cgroup v1 and v2."""

from typing import NamedTuple

from topomap.model.cpuset import CpuSet
from topomap.model.hardware import Cgroup
from topomap.sysfs.files import Files, cpu_list, fields

# The names under cgroup v2, then under v1, then under v1 mounted without prefixes.
CPU_FILES = ("cpuset.cpus.effective", "cpuset.effective_cpus", "cpuset.cpus", "cpus")
NODE_FILES = ("cpuset.mems.effective", "cpuset.effective_mems", "cpuset.mems", "mems")
QUOTA_FILES = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")


class Mount(NamedTuple):
    """One line of /proc/mounts. The path has no leading slash."""

    path: str
    kind: str
    options: list[str]


class Hierarchy(NamedTuple):
    """Where one controller is mounted, and a process's group in it."""

    mount: Mount
    group: list[str]

    @property
    def folders(self) -> list[str]:
        """The folders of the group and its ancestors, innermost first.

        A container may have its own group mounted as the root, so some folders may not exist.
        """
        depths = range(len(self.group), -1, -1)
        return ["/".join([self.mount.path, *self.group[:depth]]) for depth in depths]


def read_mounts(files: Files) -> list[Mount]:
    rows = (line.split() for line in (files.get("proc/mounts", str) or "").splitlines())
    return [Mount(row[1].strip("/"), row[2], row[3].split(",")) for row in rows if len(row) > 3]


def read_hierarchies(
    files: Files, process: str = "self", controllers: tuple[str, ...] = ("cpuset", "cpu")
) -> dict[str, Hierarchy]:
    """Return a process's hierarchy for each of these controllers that is mounted."""
    groups = _read_groups(files, process)
    if not groups:
        return {}
    mounts = read_mounts(files)
    hierarchies = {}
    for controller in controllers:
        if mounts:
            mount = _mount_of(controller, mounts)
        else:  # This is a copy without proc/mounts.
            mount = _usual_mount(controller, is_v1=controller in groups)
        path = groups.get(controller, groups.get(""))
        if path is not None and mount:
            parts = [part for part in path.split("/") if part not in ("", ".", "..")]
            hierarchies[controller] = Hierarchy(mount, parts[:64])
    return hierarchies


def _read_groups(files: Files, process: str) -> dict[str, str]:
    """Return the path of a process's group for each v1 controller, and for v2 under the key ""."""
    groups = {}
    for line in (files.get(f"proc/{process}/cgroup", str) or "").splitlines():
        parts = line.split(":", 2)
        if len(parts) == 3:
            _, controllers, group = parts
            groups.update(dict.fromkeys(controllers.split(","), group))
    if not groups and (path := files.get(f"proc/{process}/cpuset", str)):
        groups = {"cpuset": path, "": path}
    return groups


def _mount_of(controller: str, mounts: list[Mount]) -> Mount | None:
    """Return where a controller is mounted.

    v1 comes first, because a hybrid host lists a v2 group while the controller stays on v1.
    """
    for mount in mounts:
        if mount.kind == controller or (mount.kind == "cgroup" and controller in mount.options):
            return mount
    return next((mount for mount in mounts if mount.kind == "cgroup2"), None)


def _usual_mount(controller: str, *, is_v1: bool) -> Mount:
    if is_v1:
        return Mount(f"sys/fs/cgroup/{controller}", "cgroup", [controller])
    return Mount("sys/fs/cgroup", "cgroup2", [controller])


def read_cgroup(files: Files, process: str = "self") -> Cgroup:
    """Return the CPUs, memory nodes and CPU quota that a process's cgroups allow."""
    hierarchies = read_hierarchies(files, process)
    cpuset_folders = hierarchies["cpuset"].folders if "cpuset" in hierarchies else []
    quota_folders = hierarchies["cpu"].folders if "cpu" in hierarchies else []
    nodes = _inherited(files, cpuset_folders, NODE_FILES)
    cpus = _inherited(files, cpuset_folders, CPU_FILES)
    quotas = (_quota(files, folder) for folder in quota_folders)
    least_quota = min(filter(None, quotas), default=None)  # A parent's quota binds its children.
    return Cgroup(cpus=cpus, nodes=frozenset(nodes) if nodes else None, quota=least_quota)


def read_throttling(files: Files, process: str) -> dict[str, tuple[int, int]]:
    """Return the periods so far and the throttled periods, for each cgroup that has a quota."""

    def parse(text: str) -> tuple[int, int]:
        counts = {row[0]: row[-1] for row in map(str.split, text.splitlines()) if row}
        return int(counts.get("nr_periods", 0)), int(counts.get("nr_throttled", 0))

    cpu = read_hierarchies(files, process).get("cpu")
    if not cpu:
        return {}
    limited = (folder for folder in cpu.folders if _quota(files, folder))
    return {folder: files.get(f"{folder}/cpu.stat", parse) or (0, 0) for folder in limited}


def free_tasks(files: Files) -> int | None:
    """Return how many more threads and processes this process's cgroups allow, or None for any."""
    pids = read_hierarchies(files, controllers=("pids",)).get("pids")
    if not pids:
        return None
    room = []
    for folder in pids.folders:
        limit = (files.get(f"{folder}/pids.max", str) or "").strip()
        if limit.isdecimal():  # Otherwise it is "max".
            current = files.get(f"{folder}/pids.current", int) or 0
            room.append(max(int(limit) - current, 0))
    return min(room, default=None)


def read_status(files: Files) -> tuple[CpuSet | None, frozenset[int] | None]:
    """Return the affinity and the allowed memory nodes that /proc/self/status gives."""

    def parse(text: str) -> tuple[CpuSet | None, frozenset[int] | None]:
        status = fields(text)
        cpus = CpuSet(status.get("Cpus_allowed_list", ""))
        nodes = CpuSet(status.get("Mems_allowed_list", ""))
        return cpus or None, frozenset(nodes) or None

    return files.get("proc/self/status", parse) or (None, None)


def _inherited(files: Files, folders: list[str], names: tuple[str, ...]) -> CpuSet | None:
    """Return the first list that is not empty under any of `names`, from the innermost folder."""
    values = (files.get(f"{folder}/{name}", cpu_list) for folder in folders for name in names)
    return next(filter(None, values), None)


def _quota(files: Files, folder: str) -> float | None:
    """Return one cgroup's quota in CPUs' worth of time, or None if it has no quota."""
    if quota := files.get(f"{folder}/cpu.max", _cpu_max):
        return quota
    time = files.get(f"{folder}/cpu.cfs_quota_us", int) or -1
    if time <= 0:
        return None
    return _ratio(time, files.get(f"{folder}/cpu.cfs_period_us", int) or 0)


def _cpu_max(text: str) -> float | None:
    """Parse cgroup v2's quota, such as "200000 100000" or "max 100000"."""
    time, period = text.split()
    return None if time == "max" else _ratio(int(time), int(period))


def _ratio(time: int, period: int) -> float | None:
    return time / period if 0 < time < 1 << 62 and period > 0 else None
