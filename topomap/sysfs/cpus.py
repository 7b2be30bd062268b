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
    """Return the online CPUs.

    `running_on` is a live process's affinity. Those CPUs are online whatever sysfs says.
    """
    online = files.get(f"{CPU}/online", _machine_cpus)
    # LXCFS renumbers this file from 0, so it can leave out CPUs that we are running on.
    if not online or not running_on <= online:
        online = _online_by_folders(files)
    if not online and running_on:
        files.notices.add("no-sysfs", "/sys lists no CPUs, so this machine's topology is unknown")
    if not online | running_on:
        raise FormatError(f"it does not describe a machine: {CPU} lists no online CPU")
    return online | running_on


def _online_by_folders(files: Files) -> CpuSet:
    """Return the online CPUs, going by each CPU's own folder."""
    present = files.numbered(CPU, "cpu")
    if present and present[-1] >= MACHINE_CPU_LIMIT:
        raise FormatError(f"cpu{present[-1]} is past the limit of {MACHINE_CPU_LIMIT} CPUs")
    up = [cpu for cpu in present if files.get(f"{CPU}/cpu{cpu}/online", str) != "0"]
    # An offline CPU loses its topology folder.
    with_topology = [cpu for cpu in up if files.exists(f"{CPU}/cpu{cpu}/topology")]
    return CpuSet(with_topology or up)


def _machine_cpus(text: str) -> CpuSet:
    """Parse a list of all a machine's CPUs, which cannot be empty or past the limit."""
    cpus = CpuSet(text)
    if not cpus or max(cpus) >= MACHINE_CPU_LIMIT:
        raise ValueError(text)
    return cpus


def read_present(files: Files) -> CpuSet:
    """Return the CPUs that are fitted. The file `offline` is no guide: it counts empty sockets."""
    listed = files.get(f"{CPU}/present", _machine_cpus)
    return listed or CpuSet(n for n in files.numbered(CPU, "cpu") if n < MACHINE_CPU_LIMIT)


def read_isolated(files: Files) -> CpuSet:
    """Return the CPUs that `isolcpus` keeps from the scheduler."""
    return files.get(f"{CPU}/isolated", cpu_list) or CpuSet()


def read_cores(files: Files, online: CpuSet) -> tuple[CpuSet, ...]:
    """Return the CPUs of each core. A CPU whose core is not recorded counts as a core by itself."""
    cores = _topology_groups(files, online, _CORE, "core")
    alone = online - CpuSet().union(*cores)
    if not alone:
        return cores
    return tuple(sorted([*cores, *(CpuSet([cpu]) for cpu in alone)], key=lambda core: core.first))


def read_packages(files: Files, online: CpuSet) -> tuple[CpuSet, ...]:
    """Return the CPUs of each package."""
    return _topology_groups(files, online, _PACKAGE, "package")


def read_level(files: Files, online: CpuSet, level: str) -> tuple[CpuSet, ...]:
    """Return the CPUs of each "die" or each "cluster", as `level` says."""
    groups = _topology_groups(files, online, (f"{level}_cpus_list", f"{level}_cpus"), level)
    # Where a processor has no such level, the kernel lists each CPU as a group by itself.
    return tuple(group for group in groups if len(group) > 1)


def _topology_groups(
    files: Files, online: CpuSet, names: tuple[str, ...], what: str
) -> tuple[CpuSet, ...]:
    """Return the groups that the CPUs' topology folders give, under the first usable name."""

    def group_of(cpu: int) -> CpuSet | None:
        return files.cpus(f"{CPU}/cpu{cpu}/topology", *names)

    return _groups(files, online, group_of, what)


def read_l3(files: Files, online: CpuSet) -> tuple[CpuSet, ...]:
    """Return the CPUs of each L3 cache. This reads far fewer files than `read_caches` does."""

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
    """Return every cache, in order of level and then of lowest CPU."""
    caches: dict[tuple[int, str, CpuSet], Cache] = {}
    covered: dict[int, CpuSet] = {}  # for each index, the CPUs whose cache has been read
    for cpu in online:
        for index in files.numbered(f"{CPU}/cpu{cpu}/cache", "index"):
            if cpu in covered.get(index, ()):
                continue
            if cache := _read_cache(files, cpu, index, online):
                caches.setdefault((cache.level, cache.kind, cache.cpus), cache)
                covered[index] = cache.cpus.union(covered.get(index, cache.cpus))
    return tuple(
        sorted(caches.values(), key=lambda cache: (cache.level, cache.cpus.first, cache.kind))
    )


def _read_cache(files: Files, cpu: int, index: int, online: CpuSet) -> Cache | None:
    """Return one of a CPU's caches, or None if its folder makes no sense."""
    folder = f"{CPU}/cpu{cpu}/cache/index{index}"
    level = files.get(f"{folder}/level", natural)
    # The mask is read first: old kernels list only one thread of an AMD module, but mask both.
    cpus = (_sharers(files, cpu, folder, *reversed(_SHARED)) or CpuSet()) & online
    if level is None or cpu not in cpus:
        return None
    return Cache(
        level=level,
        kind=files.get(f"{folder}/type", _cache_kind) or "unified",
        cpus=cpus,
        size_bytes=files.get(f"{folder}/size", _size),
        line_bytes=files.get(f"{folder}/coherency_line_size", natural) or None,
    )


def _sharers(files: Files, cpu: int, cache: str, *names: str) -> CpuSet | None:
    """Return the CPUs that share a cache. A cache that names none, as on Itanium, is its core's."""
    return files.cpus(cache, *names) or files.cpus(f"{CPU}/cpu{cpu}/topology", *_CORE)


def read_efficiency(files: Files, online: CpuSet, cores: Iterable[CpuSet]) -> CpuSet:
    """Return the CPUs of efficiency cores.

    Top clock speeds are no guide, since they also differ among performance cores.
    """
    units = [files.get(f"sys/devices/cpu_{kind}/cpus", cpu_list) for kind in ("atom", "lowpower")]
    if any(units):
        return CpuSet().union(*filter(None, units)) & online
    for name in ("cpu_capacity", "cpufreq/base_frequency"):
        ratings = {core: files.get(f"{CPU}/cpu{core.first}/{name}", natural) or 0 for core in cores}
        if all(ratings.values()) and (slow := slower(ratings)):
            return slow
    return CpuSet()


def slower(ratings: dict[CpuSet, int]) -> CpuSet:
    """Return the CPUs that are rated a fifth or more below the best.

    Smaller gaps come from binning within one kind of core.
    """
    best = max(ratings.values(), default=0)
    return CpuSet().union(*(cpus for cpus, rating in ratings.items() if rating <= 0.8 * best))


def _groups(
    files: Files, online: CpuSet, read: Callable[[int], CpuSet | None], what: str
) -> tuple[CpuSet, ...]:
    """Return the groups that the online CPUs fall into, calling `read` for only one CPU of each.

    A group that lacks the CPU that named it, or overlaps an earlier group, is dropped with a
    warning. `what` is the warning's word for a group.
    """
    groups = []
    unasked = online
    ungrouped = online
    while unasked:
        cpu = unasked.first
        group = read(cpu)
        if group and cpu in group:
            group &= online
            if group <= ungrouped:
                groups.append(group)
                ungrouped -= group
                unasked -= group
                continue
        if group:
            files.garbled(f"{CPU}/cpu{cpu}", f"its {what} ({group}) does not fit the others")
        unasked -= CpuSet([cpu])
    return tuple(sorted(groups, key=lambda group: group.first))


def _cache_kind(text: str) -> str:
    return {"Data": "data", "Instruction": "instruction", "Unified": "unified"}[text]


def _size(text: str) -> int:
    """Parse a size such as 32K into bytes."""
    match = re.fullmatch(r"(\d{1,12})([KMG]?)", text)
    if not match:
        raise ValueError(text)
    return int(match[1]) << {"": 0, "K": 10, "M": 20, "G": 30}[match[2]]
