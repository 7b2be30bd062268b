"""/sys/devices/system/cpu: online CPUs, cores, packages, caches and kinds of core."""

import re
from collections.abc import Callable, Iterable

from topomap.model.cpuset import CpuSet
from topomap.model.errors import FormatError
from topomap.model.parts import MACHINE_CPU_LIMIT, Cache
from topomap.sysfs.files import Files, cpu_list, natural

CPU = "sys/devices/system/cpu"

# Groups come from masks, never from ids: firmware repeats those, or leaves them at -1.
_CORE = ("thread_siblings_list", "core_cpus_list", "thread_siblings", "core_cpus")
_PACKAGE = ("core_siblings_list", "package_cpus_list", "core_siblings", "package_cpus")
_SHARED = ("shared_cpu_list", "shared_cpu_map")


def read_online(files: Files, running_on: CpuSet) -> CpuSet:
    """The online CPUs. `running_on`, a live process's affinity, is online whatever sysfs says."""
    online = files.get(f"{CPU}/online", _online)
    # LXCFS renumbers this file from 0, so it can leave out CPUs that we are running on.
    if not online or not running_on <= online:
        present = files.numbered(CPU, "cpu")
        if present and present[-1] >= MACHINE_CPU_LIMIT:
            raise FormatError(f"cpu{present[-1]} is past the limit of {MACHINE_CPU_LIMIT} CPUs")
        up = [n for n in present if files.get(f"{CPU}/cpu{n}/online", str) != "0"]
        # An offline CPU loses its topology folder.
        online = CpuSet([n for n in up if files.exists(f"{CPU}/cpu{n}/topology")] or up)
    if not online and running_on:
        files.notices.add("no-sysfs", "/sys lists no CPUs, so this machine's topology is unknown")
    if not online | running_on:
        raise FormatError(f"it is no machine: {CPU} lists no online CPU")
    return online | running_on


def _online(text: str) -> CpuSet:
    cpus = CpuSet(text)
    if not cpus or max(cpus) >= MACHINE_CPU_LIMIT:
        raise ValueError(text)
    return cpus


def read_present(files: Files) -> CpuSet:
    """The CPUs that are fitted. The file `offline` also counts empty sockets."""
    listed = files.get(f"{CPU}/present", _online)
    return listed or CpuSet(n for n in files.numbered(CPU, "cpu") if n < MACHINE_CPU_LIMIT)


def read_isolated(files: Files) -> CpuSet:
    return files.get(f"{CPU}/isolated", cpu_list) or CpuSet()


def read_cores(files: Files, online: CpuSet) -> tuple[CpuSet, ...]:
    """The cores. A CPU whose core is not recorded counts as one."""
    cores = _groups(files, online, lambda n: files.cpus(f"{CPU}/cpu{n}/topology", *_CORE), "core")
    alone = online - CpuSet().union(*cores)
    if not alone:
        return cores
    return tuple(sorted([*cores, *(CpuSet([cpu]) for cpu in alone)], key=lambda core: core.first))


def read_packages(files: Files, online: CpuSet) -> tuple[CpuSet, ...]:
    return _groups(
        files, online, lambda n: files.cpus(f"{CPU}/cpu{n}/topology", *_PACKAGE), "package"
    )


def read_level(files: Files, online: CpuSet, level: str) -> tuple[CpuSet, ...]:
    """Dies or clusters. Where a processor has none, the kernel lists each CPU as one."""
    names = f"{level}_cpus_list", f"{level}_cpus"
    groups = _groups(files, online, lambda n: files.cpus(f"{CPU}/cpu{n}/topology", *names), level)
    return tuple(group for group in groups if len(group) > 1)


def read_l3(files: Files, online: CpuSet) -> tuple[CpuSet, ...]:
    """The CPUs of each L3, for a fraction of the reads that all the caches take."""

    def shared(cpu: int) -> CpuSet | None:
        usual = f"{CPU}/cpu{cpu}/cache/index3"
        if files.get(f"{usual}/level", natural) == 3:
            return _sharers(files, cpu, usual, *_SHARED)
        for index in reversed(files.numbered(f"{CPU}/cpu{cpu}/cache", "index")):
            folder = f"{CPU}/cpu{cpu}/cache/index{index}"
            level = files.get(f"{folder}/level", natural)
            if level == 3:
                return _sharers(files, cpu, folder, *_SHARED)
            if level in (1, 2):
                break
        return None

    return _groups(files, online, shared, "L3")


def read_caches(files: Files, online: CpuSet) -> tuple[Cache, ...]:
    caches: dict[tuple[int, str, CpuSet], Cache] = {}
    seen: dict[int, CpuSet] = {}
    for cpu in online:
        for index in files.numbered(f"{CPU}/cpu{cpu}/cache", "index"):
            if cpu in seen.get(index, ()):
                continue
            folder = f"{CPU}/cpu{cpu}/cache/index{index}"
            level = files.get(f"{folder}/level", natural)
            # Old kernels list only one thread of an AMD module, whose mask has both.
            cpus = (_sharers(files, cpu, folder, *reversed(_SHARED)) or CpuSet()) & online
            if level is None or cpu not in cpus:
                continue
            kind = files.get(f"{folder}/type", _cache_kind) or "unified"
            size = files.get(f"{folder}/size", _size)
            line = files.get(f"{folder}/coherency_line_size", natural) or None
            caches.setdefault((level, kind, cpus), Cache(level, kind, cpus, size, line))
            seen[index] = cpus.union(seen.get(index, cpus))
    return tuple(sorted(caches.values(), key=lambda c: (c.level, c.cpus.first, c.kind)))


def _sharers(files: Files, cpu: int, cache: str, *names: str) -> CpuSet | None:
    """A cache that names no CPU, as on Itanium, is its core's."""
    return files.cpus(cache, *names) or files.cpus(f"{CPU}/cpu{cpu}/topology", *_CORE)


def read_efficiency(files: Files, online: CpuSet, cores: Iterable[CpuSet]) -> CpuSet:
    """The CPUs of E cores. Top clock speeds are no guide: they differ among P cores."""
    units = [files.get(f"sys/devices/cpu_{kind}/cpus", cpu_list) for kind in ("atom", "lowpower")]
    if any(units):
        return CpuSet().union(*filter(None, units)) & online
    for name in ("cpu_capacity", "cpufreq/base_frequency"):
        ratings = {core: files.get(f"{CPU}/cpu{core.first}/{name}", natural) or 0 for core in cores}
        if all(ratings.values()) and (slow := slower(ratings)):
            return slow
    return CpuSet()


def slower(ratings: dict[CpuSet, int]) -> CpuSet:
    """The CPUs rated a fifth or more below the best; smaller gaps are binning within one kind."""
    best = max(ratings.values(), default=0)
    return CpuSet().union(*(cpus for cpus, rating in ratings.items() if rating <= 0.8 * best))


def _groups(
    files: Files, online: CpuSet, read: Callable[[int], CpuSet | None], what: str
) -> tuple[CpuSet, ...]:
    """Split the CPUs into groups, asking only one CPU of each."""
    groups = []
    unasked = left = online
    while unasked:
        cpu = unasked.first
        group = read(cpu)
        if group and cpu in group and (group <= left or (group := group & online) <= left):
            groups.append(group)
            left, unasked = left - group, unasked - group
            continue
        if group:
            files.garbled(f"{CPU}/cpu{cpu}", f"its {what} ({group}) does not fit the others")
        unasked -= CpuSet([cpu])
    return tuple(sorted(groups, key=lambda group: group.first))


def _cache_kind(text: str) -> str:
    return {"Data": "data", "Instruction": "instruction", "Unified": "unified"}[text]


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d{1,12})([KMG]?)", text)
    if not match:
        raise ValueError(text)
    return int(match[1]) << {"": 0, "K": 10, "M": 20, "G": 30}[match[2]]
