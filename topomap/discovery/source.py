"""Opens a machine: this one, a folder, an archive or an hwloc file."""

import os
from collections.abc import Callable, Mapping
from typing import NamedTuple

from topomap.formats.whole_files import read_file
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

# Binding exports the CPU mask that it found, and the mask that it applied.
FOUND_CPUS = "TOPOMAP_FOUND_CPUS"
APPLIED_CPUS = "TOPOMAP_APPLIED_CPUS"


class Source(NamedTuple):
    """All that a `Machine` is made from."""

    hardware: Hardware
    files: Files  # an empty tree, for an hwloc file
    # The variables and limits of the process that looks at the machine. None: no limit is known.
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
    """Return the CPUs that plans start from.

    That is `mask`, unless topomap itself applied it: then the mask that topomap found counts too.
    `cgroup` returns the cgroup's CPUs, and is called only in that case.
    """
    if env.get(APPLIED_CPUS) != str(mask):
        return mask
    try:
        found = CpuSet(env.get(FOUND_CPUS, ""))
    except ParseError:
        return mask
    # The variables may have travelled here from another cgroup, or another machine.
    return mask | (found & (cgroup() or found))


def open_live() -> Source:
    """Open the machine that this process runs on, with the process's variables and limits."""
    files = Files(LiveRoot())
    env = dict(os.environ)
    mask = process_cpus()
    hardware = SysfsHardware(files, gpu_memory_nodes, running_on=mask)
    cpus = starting_cpus(mask, env, lambda: hardware.cgroup.cpus)
    _, nodes = read_status(files.about("cpus"))
    return Source(
        hardware=hardware, files=files, env=env, cpus=cpus, nodes=nodes, live=True, origin="live"
    )


def open_path(path: str) -> Source:
    """Open a folder, an archive, an XML file or the built-in example. A file's content decides."""
    if os.path.isdir(path):
        return open_tree(Folder(_machine_folder(path)), path)
    data = _read_file_or_example(path)

    from topomap.formats.safexml import is_xml  # It imports xml.

    if is_xml(data):
        return _open_xml(data, path)

    from topomap.formats.archive import is_archive, read_archive  # It imports tarfile.

    if is_archive(data):
        return open_tree(read_archive(data, path), path)
    if not data:
        raise FormatError(f"{path} is empty")
    raise FormatError(
        f"{path} is not a tar archive (gzip, bzip2, xz or plain) or XML from hwloc or NCCL"
    )


def _read_file_or_example(path: str) -> bytes:
    if path.strip().lower() == EXAMPLE and not os.path.lexists(path):
        import pkgutil  # A plain `run` has no use for it.

        return pkgutil.get_data("topomap", "example.tar.gz") or b""
    return read_file(path, FILE_LIMIT)


def _machine_folder(path: str) -> str:
    """Return the folder that holds sys/: `path`, or the only such folder at some depth below it."""
    level = [path]
    try:
        for _depth in range(8):
            roots = [folder for folder in level if os.path.lexists(os.path.join(folder, "sys"))]
            if roots:
                return roots[0] if len(roots) == 1 else path
            if len(level) >= 4:  # A tree that branches out is not a copy of a machine.
                break
            entries = (entry for folder in level for entry in os.scandir(folder))
            level = [entry.path for entry in entries if entry.is_dir(follow_symlinks=False)]
    except OSError as error:
        raise FormatError(f"cannot read {path}: {error.strerror}") from None
    return path


def open_tree(tree: Tree, name: str) -> Source:
    """Open a recording, or a plain copy of /sys and /proc. Errors call the tree `name`."""
    files = Files(tree)
    try:
        return _open_recording(files) if files.exists("topomap.json") else _open_copy(files)
    except FormatError as error:
        raise FormatError(f"{name}: {error}") from None


def _open_copy(files: Files) -> Source:
    """Open a copy of /sys and /proc that has no manifest."""
    hardware = SysfsHardware(files, gpu_memory_nodes)
    if files.exists(RECORDING_MARK):
        message = "this recording has lost its topomap.json, and with it what its job could see"
        files.about("cpus").notices.add("manifest-missing", message)
    cpus, nodes = read_status(files.about("cpus"))
    return Source(
        hardware=hardware,
        files=files,
        env={},
        cpus=cpus or hardware.cgroup.cpus,
        nodes=nodes or hardware.cgroup.nodes,
    )


def _open_recording(files: Files) -> Source:
    # A plain `run` reads no recordings, so it does not load their code.
    from topomap.formats.manifest import MANIFEST, decode_manifest

    try:
        manifest = decode_manifest(files.tree.read(MANIFEST))
    except OSError as error:
        raise FormatError(f"cannot read its {MANIFEST}: {error.strerror}") from None
    files.tree.unreadable.update(manifest.unreadable)
    return Source(
        hardware=SysfsHardware(files, gpu_memory_nodes),
        files=files,
        env={**manifest.env, **manifest.nic_env},
        cpus=manifest.allowed_cpus,
        nodes=manifest.allowed_nodes,
        origin=manifest.origin,
        answers=manifest.answers,
        overrides=manifest.overrides,
        switches=manifest.switches,
        priority=manifest.priority,
        setup=manifest.setup,
        withheld=manifest.withheld,
    )


def _open_xml(data: bytes, path: str) -> Source:
    """Open hwloc's XML, or a topology that NCCL dumped."""
    # These modules import xml.
    from topomap.formats.hwloc_read import read_hwloc
    from topomap.formats.nccl_dump import read_dump
    from topomap.formats.safexml import parse_xml

    root = parse_xml(data, path)
    files = Files(MemoryTree())
    try:
        if root.tag == "system":
            dump = read_dump(root, files.about("cpus").notices)
            return Source(hardware=dump, files=files, env={}, hwloc=dump.gpus, whole_switches=True)
        hardware = read_hwloc(root, files.about("gpus").notices)
    except FormatError as error:
        raise FormatError(f"{path}: {error}") from None
    return Source(
        hardware=hardware,
        files=files,
        env={},
        cpus=hardware.allowed_cpus,
        nodes=hardware.allowed_nodes,
        answers=hardware.answers,
        hwloc=hardware.gpus,
    )
