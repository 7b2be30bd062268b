"""Copies a fixed list of paths out of a tree, leaving behind what identifies the machine.

The list goes beyond what is read today, so that hwloc and later releases find what they need.
"""

import errno
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Mapping

from topomap.formats.pseudonyms import Pseudonyms
from topomap.model.address import PciAddress, as_address
from topomap.sysfs import cgroup, network, pci
from topomap.sysfs.access import DeviceFiles
from topomap.sysfs.cpus import CPU
from topomap.sysfs.files import Files
from topomap.sysfs.health import ACS_FILE, IOMMU_GROUPS, Health
from topomap.sysfs.names import CLASSES
from topomap.sysfs.numa import NODE
from topomap.sysfs.tree import MemoryTree
from topomap.vendors import VENDORS

# The files to copy, by a pattern for their folder. In a pattern, "#" stands for any number and "*"
# for any name.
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
# These folders are kept even if they are empty.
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
# Reading these files of a PCI device would wake it.
_WAKING_FILES = " ".join(
    (*pci.WAKING_ATTRIBUTES, *(vendor.waking_attributes for vendor in VENDORS))
)
# The files of each entry in /sys/class, by a pattern for their folder within the entry.
_NAME_FILES = {"": "operstate speed node_type ibdev fw_ver", "ports/#": "state rate link_layer"}
# Only these lines are kept: others hold serial numbers on some machines.
_LINES = {"proc/cpuinfo": r"(processor|vendor_id|cpu family|model|model name)\s*:|$"}


class Snapshot:
    """Copies a machine's files as soon as it is made. The copy is the attribute `tree`."""

    def __init__(self, files: Files, pseudonyms: Pseudonyms) -> None:
        self.tree = MemoryTree()
        self._files = files
        self._pseudonyms = pseudonyms
        self._copy_fixed(_FOLDERS, _FILES, _LINES)
        self._health = Health(files)
        self._copy_hypervisor_flag()
        self._copy_pci()
        self._copy_names()
        self._copy_network()
        self._copy_cgroups()
        for vendor in VENDORS:
            self._copy_fixed(vendor.recorded_folders, vendor.recorded_files, vendor.recorded_lines)

    def _copy_hypervisor_flag(self) -> None:
        """Add the one CPU flag that topomap reads to the copy of cpuinfo, which has no others."""
        lines = self.tree.files.get("proc/cpuinfo")
        if self._health.has_hypervisor and lines is not None:
            self.tree.add_file("proc/cpuinfo", lines + b"flags\t: hypervisor\n")

    def _copy_fixed(
        self, folders: Iterable[str], files: Mapping[str, str], lines: Mapping[str, str]
    ) -> None:
        """Copy what three tables name. They have the forms of `_FOLDERS`, `_FILES` and `_LINES`."""
        for pattern in folders:
            for folder in self._expand(pattern):
                self.tree.add_folder(self.tree.resolve(folder))  # It may be below a copied link.
        for pattern, names in files.items():
            self._copy_all(pattern, names)
        for pattern, wanted in lines.items():
            for path in self._expand(pattern):
                self._copy(path, keep=re.compile(wanted).match)

    def _expand(self, pattern: str, base: str = "") -> Iterator[str]:
        """Yield the existing paths that fit a pattern, which starts at the folder `base`."""
        head, _, tail = pattern.partition("/")
        if head.endswith("#"):
            prefix = head.removesuffix("#")
            names = [f"{prefix}{number}" for number in self._files.numbered(base, prefix)]
        elif head == "*":
            names = self._files.list(base)
        else:
            names = [head]
        for name in names:
            path = posixpath.join(base, name).rstrip("/")
            if tail:
                yield from self._expand(tail, path)
            elif self._files.exists(path):
                yield path

    def _copy_all(self, pattern: str, names: str, base: str = "") -> None:
        """Copy the files with these space-separated names from each folder that fits a pattern."""
        for folder in self._expand(pattern, base):
            for name in names.split():
                self._copy(f"{folder}/{name}")

    def _copy(
        self, path: str, to: str = "", keep: Callable[[str], object] = lambda _: True
    ) -> None:
        """Copy the lines of a file that `keep` accepts, to the same path unless `to` gives another.

        A missing file is skipped. Of an unreadable file, the copy keeps the error.
        """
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
        """Copy a link to a folder, or a folder that stands in for such a link.

        Returns the folder's real path, or None if it is missing or outside sys/.
        """
        real = self._files.resolve(path)
        if not real or not real.startswith("sys/"):
            return None
        source = self._pseudonyms.text(path)
        target = self._pseudonyms.text(real)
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
            if not address:
                continue
            if folder := self._copy_link(f"{pci.PCI}/{name}"):
                self._copy_pci_device(address, folder)

    def _copy_pci_device(self, address: PciAddress, folder: str) -> None:
        self._copy_all("", _PCI_FILES, folder)
        if not pci.is_asleep(self._files, address):
            self._copy_all("", _WAKING_FILES, folder)
        for link in ("driver", "physfn"):
            self._copy_link(f"{folder}/{link}")
        if self._files.exists(f"{folder}/iommu_group"):
            self.tree.add_folder(self._pseudonyms.text(f"{folder}/iommu_group"))
        self._copy_driver(address, folder)
        if self._class_starts_with(folder, "0x0604"):  # a bridge
            self._copy_acs(address, folder)
        if self._class_starts_with(folder, "0x03", "0x12"):  # a GPU or an accelerator
            self._copy_interrupts(address, folder)

    def _class_starts_with(self, folder: str, *prefixes: str) -> bool:
        return (self._files.get(f"{folder}/class", str) or "").startswith(prefixes)

    def _copy_driver(self, address: PciAddress, folder: str) -> None:
        """Keep the name and the version of a device's driver."""
        driver = pci.read_driver(self._files, address)
        if not driver:
            return
        link = self._pseudonyms.text(f"{folder}/driver")
        if link not in self.tree.links:  # The source's link leads nowhere, but names the driver.
            self.tree.add_link(link, f"/sys/bus/pci/drivers/{driver}")
        self._copy(f"sys/module/{driver}/version")

    def _copy_acs(self, address: PciAddress, folder: str) -> None:
        """Keep a bridge's ACS control register, without the rest of its configuration space."""
        control = self._health.acs_control(address)
        if control is not None:
            path = self._pseudonyms.text(f"{folder}/{ACS_FILE}")
            self.tree.add_file(path, b"0x%04x\n" % control)

    def _copy_interrupts(self, address: PciAddress, folder: str) -> None:
        for irq in self._files.numbered(f"{folder}/msi_irqs"):
            self._copy(f"{folder}/msi_irqs/{irq}")
        for irq in pci.read_interrupts(self._files, address):
            self._copy_all(f"proc/irq/{irq}", "effective_affinity_list smp_affinity_list")

    def _copy_names(self) -> None:
        """Copy the entries of /sys/class that name a PCI device."""
        for kind, (_, pattern) in CLASSES.items():
            for name in self._files.list(f"sys/class/{kind}"):
                path = f"sys/class/{kind}/{name}"
                if re.fullmatch(pattern, name) and pci.owner(self._files, path):
                    self._copy_entry(path)

    def _copy_entry(self, path: str) -> str | None:
        """Copy one entry of /sys/class. Returns its real path, or None if it was not copied."""
        if folder := self._copy_link(path):
            self._copy_link(f"{folder}/device")
            for below, names in _NAME_FILES.items():
                self._copy_all(below, names, folder)
        return folder

    def _copy_network(self) -> None:
        """Copy bonds and VLANs, which interfaces have an address, and the NICs' device files.

        Other virtual interfaces, which are often named after containers, stay behind.
        """
        dev = DeviceFiles(self._files)
        stacks = network.read_stacks(self._files)
        for name, stack in stacks.items():
            self._copy_interface(name, stack)
        addressed = network.read_addressed(self._files)
        if addressed is not None:
            lines = "".join(f"{name}\t00000000\n" for name in stacks if name in addressed)
            self.tree.add_file(network.ROUTES, self._pseudonyms.text(lines).encode())
        self._copy_device_files(dev, network.VERBS, folder="infiniband/", family="infiniband")
        self._copy_device_files(dev, network.CXI, folder="", family="cxi")

    def _copy_interface(self, name: str, stack: Iterable[str]) -> None:
        """Copy an interface, with its links to its master and to the interfaces below it."""
        folder = self._copy_entry(f"{network.NET}/{name}")
        for link in ("master", *(f"lower_{member}" for member in stack)):
            if self._files.target(f"{folder}/{link}"):
                to = self._pseudonyms.text(link.removeprefix("lower_"))
                self.tree.add_link(self._pseudonyms.text(f"{folder}/{link}"), f"../{to}")

    def _copy_device_files(self, dev: DeviceFiles, entries: str, folder: str, family: str) -> None:
        """Copy a class's `entries`, and whether each one's file in /dev/`folder` may be opened."""
        for name in self._files.list(entries):
            path = f"{entries}/{name}"
            if not pci.owner(self._files, path) or not self._copy_entry(path):
                continue
            if dev.denies(folder + name, family):
                self.tree.add_unreadable(f"dev/{folder}{name}", errno.EACCES)
            else:
                self.tree.add_file(f"dev/{folder}{name}", b"")

    def _copy_cgroups(self) -> None:
        """Copy the process's cpuset and cpu groups, renamed, to their usual mount points."""
        # The lines of /proc/self/cgroup and /proc/mounts. Under v2 both controllers give the same.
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
            lacks_prefixes = self._files.exists(f"{hierarchy.mount.path}/cpus")
            if unified:
                groups[f"0::{path}\n"] = None
                options = "cgroup2 rw"
            else:
                groups[f"1:{controller}:{path}\n"] = None
                options = f"cgroup rw,{controller}"
                if lacks_prefixes:
                    options += ",noprefix"
            mounts[f"cgroup /{point} {options} 0 0\n"] = None
            if controller == "cpuset":
                self.tree.add_file("proc/self/cpuset", f"{path}\n".encode())
        self.tree.add_file("proc/self/cgroup", "".join(groups).encode())
        self.tree.add_file("proc/mounts", "".join(mounts).encode())
