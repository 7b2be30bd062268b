"""Opens a machine: this one, a folder, an archive or an hwloc file."""

import os
from collections.abc import Callable, Mapping
from typing import NamedTuple

from topomap.model.address import PciAddress
from topomap.model.cpuset import CpuSet
from topomap.model.drivers import Answer, HostSetup, Slot
from topomap.model.errors import FormatError, ParseError
from topomap.model.hardware import Hardware, HwlocGpus
from topomap.sysfs.cgroup import read_status
from topomap.sysfs.files import Files
from topomap.sysfs.hardware import SysfsHardware
from topomap.sysfs.own_mask import process_cpus
from topomap.sysfs.tree import Folder, LiveRoot, MemoryTree, Tree
from topomap.vendors import gpu_memory_nodes

FILE_LIMIT = 64 << 20
EXAMPLE = "example"  # stands for a built server that comes with the package
# Tells a recording whose sys/ and proc/ were copied without the manifest from any other copy.
RECORDING_MARK = "proc/topomap-recording"

# Binding exports the mask that it found and the one that it applied.
FOUND_CPUS, APPLIED_CPUS = "TOPOMAP_FOUND_CPUS", "TOPOMAP_APPLIED_CPUS"


class Source(NamedTuple):
    """All that a `Machine` is made from."""

    hardware: Hardware
    files: Files  # an empty tree, for an hwloc file
    # The process that looks at the machine. None means that no limit is known.
    env: Mapping[str, str] = {}
    cpus: CpuSet | None = None
    nodes: frozenset[int] | None = None
    live: bool = False
    # What a file holds in place of live drivers and device files.
    origin: str = "converted"
    answers: tuple[Answer, ...] = ()
    overrides: Mapping[PciAddress, CpuSet] = {}
    switches: Mapping[PciAddress, tuple[int, ...]] = {}
    priority: CpuSet = CpuSet()
    setup: HostSetup = HostSetup()
    withheld: frozenset[Slot] | None = None
    hwloc: HwlocGpus = HwlocGpus()
    whole_switches: bool = False  # one PCI device stands for a switch and all its ports
    # The arguments of `load`.
    locality: str | None = None
    opencl: bool = True
    driver_timeout: float = 10.0

    @property
    def cgroup_cpus(self) -> CpuSet:
        """The online CPUs of the cgroup, whatever the mask."""
        return self.hardware.online & (self.hardware.cgroup.cpus or self.hardware.online)


def starting_cpus(
    mask: CpuSet, env: Mapping[str, str], cgroup: Callable[[], CpuSet | None]
) -> CpuSet:
    """The CPUs that plans start from: `mask` or, if topomap applied that, the one it found."""
    if env.get(APPLIED_CPUS) != str(mask):
        return mask
    try:
        found = CpuSet(env.get(FOUND_CPUS, ""))
    except ParseError:
        return mask
    # The variables may have travelled here from another cgroup, or another machine.
    return mask | found & (cgroup() or found)


def open_live() -> Source:
    files, env, mask = Files(LiveRoot()), dict(os.environ), process_cpus()
    hardware = SysfsHardware(files, gpu_memory_nodes, running_on=mask)
    cpus = starting_cpus(mask, env, lambda: hardware.cgroup.cpus)
    nodes = read_status(files.about("cpus"))[1]
    return Source(hardware, files, env, cpus, nodes, live=True, origin="live")


def open_path(path: str) -> Source:
    if os.path.isdir(path):
        return open_tree(Folder(_machine_folder(path)), path)
    from topomap.formats.files import read_file

    if path.strip().lower() == EXAMPLE and not os.path.lexists(path):
        import pkgutil

        data = pkgutil.get_data("topomap", "example.tar.gz") or b""
    else:
        data = read_file(path, FILE_LIMIT)
    from topomap.formats.safexml import is_xml

    if is_xml(data):
        return _open_xml(data, path)
    from topomap.formats.archive import is_archive, read_archive

    if is_archive(data):
        return open_tree(read_archive(data, path), path)
    what = (
        "empty"
        if not data
        else "not a tar archive (gzip, bzip2, xz or plain) or XML from hwloc or NCCL"
    )
    raise FormatError(f"{path} is {what}")


def _machine_folder(path: str) -> str:
    """The folder that holds sys/: `path`, or the only one at some depth below it that does."""
    level = [path]
    try:
        for _ in range(8):
            if roots := [f for f in level if os.path.lexists(os.path.join(f, "sys"))]:
                return roots[0] if len(roots) == 1 else path
            # A tree that branches out is some other folder, and is not searched.
            entries = (entry for folder in level if len(level) < 4 for entry in os.scandir(folder))
            level = [entry.path for entry in entries if entry.is_dir(follow_symlinks=False)]
    except OSError as error:
        raise FormatError(f"cannot read {path}: {error.strerror}") from None
    return path


def open_tree(tree: Tree, name: str) -> Source:
    files = Files(tree)
    try:
        return _open_recording(files) if files.exists("topomap.json") else _open_copy(files)
    except FormatError as error:
        raise FormatError(f"{name}: {error}") from None


def _open_copy(files: Files) -> Source:
    hardware = SysfsHardware(files, gpu_memory_nodes)
    if files.exists(RECORDING_MARK):
        message = "this recording has lost its topomap.json, and with it what its job could see"
        files.about("cpus").notices.add("manifest-missing", message)
    cpus, nodes = read_status(files.about("cpus"))
    return Source(hardware, files, {}, cpus or hardware.cgroup.cpus, nodes or hardware.cgroup.nodes)


def _open_recording(files: Files) -> Source:
    from topomap.formats.manifest import MANIFEST, decode_manifest

    try:
        manifest = decode_manifest(files.tree.read(MANIFEST))
    except OSError as error:
        raise FormatError(f"cannot read its {MANIFEST}: {error.strerror}") from None
    files.tree.unreadable.update(manifest.unreadable)
    return Source(
        SysfsHardware(files, gpu_memory_nodes),
        files,
        {**manifest.env, **manifest.nic_env},
        manifest.allowed_cpus,
        manifest.allowed_nodes,
        origin=manifest.origin,
        answers=manifest.answers,
        overrides=manifest.overrides,
        switches=manifest.switches,
        priority=manifest.priority,
        setup=manifest.setup,
        withheld=manifest.withheld,
    )


def _open_xml(data: bytes, path: str) -> Source:
    from topomap.formats.hwloc_read import read_hwloc
    from topomap.formats.safexml import parse_xml

    root, files = parse_xml(data, path), Files(MemoryTree())
    try:
        if root.tag == "system":
            from topomap.formats.nccl_dump import read_dump

            dump = read_dump(root, files.about("cpus").notices)
            return Source(dump, files, {}, None, None, hwloc=dump.gpus, whole_switches=True)
        hardware = read_hwloc(root, files.about("gpus").notices)
    except FormatError as error:
        raise FormatError(f"{path}: {error}") from None
    allowed = hardware.allowed_cpus, hardware.allowed_nodes
    return Source(hardware, files, {}, *allowed, answers=hardware.answers, hwloc=hardware.gpus)
