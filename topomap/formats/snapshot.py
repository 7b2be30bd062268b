"""Copies a fixed list of paths out of a tree, leaving behind what identifies the machine.

The list goes beyond what is read today, so that hwloc and later releases find what they need.
"""

import errno
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Mapping

from topomap.formats.pseudonyms import Pseudonyms
from topomap.model.address import as_address
from topomap.sysfs import cgroup, network, pci
from topomap.sysfs.access import DeviceFiles
from topomap.sysfs.cpus import CPU
from topomap.sysfs.files import Files
from topomap.sysfs.health import ACS_FILE, IOMMU_GROUPS, Health
from topomap.sysfs.names import CLASSES
from topomap.sysfs.numa import NODE
from topomap.sysfs.tree import MemoryTree
from topomap.vendors import VENDORS

# In a folder's name, "#" stands for any number and "*" for any name.
_FILES = {
    CPU: "online offline present possible isolated nohz_full",
    f"{CPU}/cpu0": "acpi_cppc/highest_perf",
    f"{CPU}/cpu#": "online cpu_capacity cpufreq/base_frequency cpufreq/cpuinfo_max_freq",
    f"{CPU}/cpu#/topology": "physical_package_id core_id "
    "die_cpus die_cpus_list cluster_cpus cluster_cpus_list "
    "thread_siblings thread_siblings_list core_cpus core_cpus_list "
    "core_siblings core_siblings_list package_cpus package_cpus_list",
    f"{CPU}/cpu#/cache/index#": "level type size coherency_line_size "
    "shared_cpu_map shared_cpu_list",
    "sys/devices": "cpu_core/cpus cpu_atom/cpus cpu_lowpower/cpus",
    NODE: "online possible has_cpu has_memory has_normal_memory",
    f"{NODE}/node#": "cpulist cpumap distance meminfo",
    f"{NODE}/node#/hugepages/*": "nr_hugepages",
    f"{NODE}/node#/access#/initiators": "read_bandwidth read_latency write_bandwidth write_latency",
    "proc": "meminfo sys/kernel/numa_balancing",
}
_FOLDERS = (
    f"{CPU}/cpu#",
    f"{CPU}/cpu#/topology",
    f"{NODE}/node#",
    f"{NODE}/node#/access#/initiators/node#",
    IOMMU_GROUPS,
)
_PCI_FILES = (
    "class vendor device subsystem_vendor subsystem_device revision irq driver_override "
    "local_cpus local_cpulist numa_node max_link_speed power/runtime_status "
    "aer_dev_correctable aer_dev_nonfatal aer_dev_fatal iommu_group/type removable "
) + " ".join(vendor.recorded_attributes for vendor in VENDORS)
_WAKING_FILES = " ".join((*pci.WAKING_ATTRIBUTES, *(v.waking_attributes for v in VENDORS)))
_NAME_FILES = {"": "operstate speed node_type ibdev fw_ver", "ports/#": "state rate link_layer"}
# Only these lines are kept: others hold serial numbers on some machines.
_LINES = {"proc/cpuinfo": r"(processor|vendor_id|cpu family|model|model name)\s*:|$"}


class Snapshot:
    """The copy, as `tree`."""

    def __init__(self, files: Files, pseudonyms: Pseudonyms) -> None:
        self.tree = MemoryTree()
        self._files = files
        self._pseudonyms = pseudonyms
        self._copy_fixed(_FOLDERS, _FILES, _LINES)
        self._health = Health(files)
        if (
            self._health.has_hypervisor
            and (lines := self.tree.files.get("proc/cpuinfo")) is not None
        ):
            self.tree.add_file("proc/cpuinfo", lines + b"flags\t: hypervisor\n")
        self._copy_pci()
        self._copy_names()
        self._copy_network()
        self._copy_cgroups()
        for vendor in VENDORS:
            self._copy_fixed(vendor.recorded_folders, vendor.recorded_files, vendor.recorded_lines)

    def _copy_fixed(
        self, folders: Iterable[str], files: Mapping[str, str], lines: Mapping[str, str]
    ) -> None:
        for pattern in folders:
            for folder in self._expand(pattern):
                self.tree.add_folder(self.tree.resolve(folder))  # it may be below a copied link
        for pattern, names in files.items():
            self._copy_all(pattern, names)
        for pattern, wanted in lines.items():
            for path in self._expand(pattern):
                self._copy(path, keep=re.compile(wanted).match)

    def _expand(self, pattern: str, base: str = "") -> Iterator[str]:
        head, _, tail = pattern.partition("/")
        if head.endswith("#"):
            names = [f"{head[:-1]}{n}" for n in self._files.numbered(base, head[:-1])]
        else:
            names = self._files.list(base) if head == "*" else [head]
        for name in names:
            path = posixpath.join(base, name).rstrip("/")
            if tail:
                yield from self._expand(tail, path)
            elif self._files.exists(path):
                yield path

    def _copy_all(self, pattern: str, names: str, base: str = "") -> None:
        for folder in self._expand(pattern, base):
            for name in names.split():
                self._copy(f"{folder}/{name}")

    def _copy(
        self, path: str, to: str = "", keep: Callable[[str], object] = lambda _: True
    ) -> None:
        try:
            text = self._files.tree.read(path).decode(errors="replace")
        except (FileNotFoundError, NotADirectoryError):
            return
        except OSError as error:
            self.tree.add_unreadable(self._pseudonyms.text(to or path), error.errno or errno.EIO)
        else:
            kept = "".join(filter(keep, text.splitlines(keepends=True)))
            self.tree.add_file(
                self._pseudonyms.text(to or path), self._pseudonyms.text(kept).encode()
            )

    def _copy_link(self, path: str) -> str | None:
        """Copy a link to a folder, or a folder that stands in for one. Returns the real path."""
        real = self._files.resolve(path)
        if not real or not real.startswith("sys/"):
            return None
        source, target = self._pseudonyms.text(path), self._pseudonyms.text(real)
        if real != path:
            relative = posixpath.relpath(f"/{target}", f"/{posixpath.dirname(source)}")
            self.tree.add_link(source, relative)
        elif not self._files.exists(path):
            return None
        self.tree.add_folder(target)
        return real

    def _copy_pci(self) -> None:
        for name in self._files.list(pci.PCI):
            address = as_address(name)
            if not address or not (folder := self._copy_link(f"{pci.PCI}/{name}")):
                continue
            self._copy_all("", _PCI_FILES, folder)
            if not pci.is_asleep(self._files, address):
                self._copy_all("", _WAKING_FILES, folder)
            for link in ("driver", "physfn"):
                self._copy_link(f"{folder}/{link}")
            if self._files.exists(f"{folder}/iommu_group"):
                self.tree.add_folder(self._pseudonyms.text(f"{folder}/iommu_group"))
            if driver := pci.read_driver(self._files, address):
                if self._pseudonyms.text(link := f"{folder}/driver") not in self.tree.links:
                    # The source's link leads nowhere, but still names the driver.
                    self.tree.add_link(
                        self._pseudonyms.text(link), f"/sys/bus/pci/drivers/{driver}"
                    )
                self._copy(f"sys/module/{driver}/version")
            is_bridge = (self._files.get(f"{folder}/class", str) or "").startswith("0x0604")
            if is_bridge and (control := self._health.acs_control(address)) is not None:
                path = self._pseudonyms.text(f"{folder}/{ACS_FILE}")
                self.tree.add_file(path, b"0x%04x\n" % control)
            if (self._files.get(f"{folder}/class", str) or "").startswith(("0x03", "0x12")):
                for irq in self._files.numbered(f"{folder}/msi_irqs"):
                    self._copy(f"{folder}/msi_irqs/{irq}")
                for irq in pci.read_interrupts(self._files, address):
                    self._copy_all(f"proc/irq/{irq}", "effective_affinity_list smp_affinity_list")

    def _copy_names(self) -> None:
        for kind, (_, pattern) in CLASSES.items():
            for name in self._files.list(f"sys/class/{kind}"):
                if re.fullmatch(pattern, name) and pci.owner(
                    self._files, f"sys/class/{kind}/{name}"
                ):
                    self._copy_entry(f"sys/class/{kind}/{name}")

    def _copy_entry(self, path: str) -> str | None:
        if folder := self._copy_link(path):
            self._copy_link(f"{folder}/device")
            for below, names in _NAME_FILES.items():
                self._copy_all(below, names, folder)
        return folder

    def _copy_network(self) -> None:
        """Bonds and VLANs, which interfaces have an address, and which device files may be opened.

        Other virtual interfaces, which are often named after containers, stay behind.
        """
        files, dev = self._files, DeviceFiles(self._files)
        stacks = network.read_stacks(files)
        for name, below in stacks.items():
            folder = self._copy_entry(f"{network.NET}/{name}")
            for link in ("master", *(f"lower_{member}" for member in below)):
                if files.target(f"{folder}/{link}"):
                    to = self._pseudonyms.text(link.removeprefix("lower_"))
                    self.tree.add_link(self._pseudonyms.text(f"{folder}/{link}"), f"../{to}")
        if (addressed := network.read_addressed(files)) is not None:
            lines = "".join(f"{name}\t00000000\n" for name in stacks if name in addressed)
            self.tree.add_file(network.ROUTES, self._pseudonyms.text(lines).encode())
        for entries, folder in ((network.VERBS, "infiniband/"), (network.CXI, "")):
            for name in files.list(entries):
                if pci.owner(files, f"{entries}/{name}") and self._copy_entry(f"{entries}/{name}"):
                    if dev.denies(folder + name, folder[:-1] or "cxi"):
                        self.tree.add_unreadable(f"dev/{folder}{name}", errno.EACCES)
                    else:
                        self.tree.add_file(f"dev/{folder}{name}", b"")

    def _copy_cgroups(self) -> None:
        """Copy the process's cpuset and cpu groups, renamed, to their usual mount points."""
        groups: dict[str, None] = {}
        mounts: dict[str, None] = {}
        names = (*cgroup.CPU_FILES, *cgroup.NODE_FILES, *cgroup.QUOTA_FILES, "cgroup.controllers")
        for controller, hierarchy in cgroup.read_hierarchies(self._files).items():
            unified = hierarchy.mount.kind == "cgroup2"
            point = "sys/fs/cgroup" if unified else f"sys/fs/cgroup/{controller}"
            group = [self._pseudonyms.group(part) for part in hierarchy.group]
            copy = cgroup.Hierarchy(hierarchy.mount._replace(path=point), group)
            for source, target in zip(hierarchy.folders, copy.folders, strict=True):
                for name in names:
                    self._copy(f"{source}/{name}", f"{target}/{name}")
            path = "/" + "/".join(group)
            groups[f"0::{path}\n" if unified else f"1:{controller}:{path}\n"] = None
            bare = self._files.exists(f"{hierarchy.mount.path}/cpus")
            options = "cgroup2 rw" if unified else f"cgroup rw,{controller}" + ",noprefix" * bare
            mounts[f"cgroup /{point} {options} 0 0\n"] = None
            if controller == "cpuset":
                self.tree.add_file("proc/self/cpuset", f"{path}\n".encode())
        self.tree.add_file("proc/self/cgroup", "".join(groups).encode())
        self.tree.add_file("proc/mounts", "".join(mounts).encode())
