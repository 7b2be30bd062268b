"""Settings of OpenMP and of frameworks: those that fit a placement, and those that undo it."""

import contextlib
import re
from collections.abc import Collection, Iterator, Mapping, Sequence

from topomap.discovery.machine import Machine
from topomap.model.cpuset import CpuSet
from topomap.model.errors import Notice, ParseError, quoted
from topomap.placement.cores import ordered_cores
from topomap.placement.values import Placement

OPENMP_PLACES = ("OMP_PLACES", "OMP_PROC_BIND")
_OPENMP_BINDING = (*OPENMP_PLACES, "GOMP_CPU_AFFINITY", "KMP_AFFINITY")
TENSORRT_LLM = "TLLM_NUMA_AWARE_WORKER_AFFINITY"  # Unless it is 0, any narrow mask is cleared.
SGLANG_NUMA = "SGLANG_AUTO_NUMA_BIND"  # It keeps within the mask, but sets a memory policy.
# The switch of each framework that binds its own workers, and whether it acts when unset.
FRAMEWORKS = {
    TENSORRT_LLM: True,
    SGLANG_NUMA: True,
    "SGLANG_SET_CPU_AFFINITY": False,
    "ACCELERATE_CPU_AFFINITY": False,
}
# By default, Open MPI binds what it starts to a core or a socket, whatever mask it was given.
OPEN_MPI_UNBOUND = {
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "OMPI_MCA_rmaps_base_inherit": "1",  # so that this also holds for MPI_Comm_spawn
    "PRTE_MCA_hwloc_default_binding_policy": "none",  # for Open MPI 5
}
# These ask for a binding too, but the variables above would silently override them.
_OPEN_MPI_MAPPINGS = (
    "OMPI_MCA_rmaps_base_mapping_policy",
    "OMPI_MCA_rmaps_base_cpus_per_proc",
    "OMPI_MCA_orte_rankfile",
    "PRTE_MCA_rmaps_default_mapping_policy",
)
_OPEN_MPI_FLAGS = (
    r"(^|\s)--?(rankfile|rf|cpus-per-(proc|rank)|n?persocket)[\s=]"
    r"|--?map-?by[\s=]\S*(pe=|pe-list|rankfile|hwthread|core|cache|socket|package|numa)"
)


def asks_open_mpi_to_bind(users: Mapping[str, str], command: Sequence[str]) -> bool:
    """Whether the user's variables, or flags in the command, choose Open MPI's binding."""
    policies = (users.get(name, "") for name in OPEN_MPI_UNBOUND if name.endswith("policy"))
    if any(policy.strip().lower() not in ("", "none") for policy in policies):
        return True
    if any(users.get(name) for name in _OPEN_MPI_MAPPINGS):
        return True
    return bool(re.search(_OPEN_MPI_FLAGS, " ".join(command), re.IGNORECASE))


def open_mpi_binds_spawned(users: Mapping[str, str]) -> bool:
    """Whether this is the only rank of an mpirun that will bind the workers that it spawns."""
    passes_policy_on = users.get("OMPI_MCA_rmaps_base_inherit") == "1"
    return users.get("OMPI_COMM_WORLD_SIZE") == "1" and not passes_policy_on


def openmp_binds(env: Mapping[str, str]) -> bool:
    return any(env.get(name, "").strip().lower() not in ("", "false") for name in _OPENMP_BINDING)


def listed_cpus(env: Mapping[str, str]) -> CpuSet:
    """The CPUs that OpenMP's variables name by number."""
    cpus = CpuSet()
    for name, read in _CPU_LISTS.items():
        with contextlib.suppress(ParseError):
            cpus |= read(env.get(name, ""))
    return cpus


def openmp_variables(machine: Machine, placement: Placement) -> dict[str, str]:
    """A place for each core. With fewer threads than places, "spread" still uses every L3."""
    cores = ordered_cores(machine, placement.cpus)
    places = ",".join("{" + ",".join(map(str, core)) + "}" for core in cores)
    threads = str(placement.threads)
    return {"OMP_NUM_THREADS": threads, "OMP_PLACES": places, "OMP_PROC_BIND": "spread"}


def conflicts(
    env: Mapping[str, str], workers: Sequence[CpuSet], left_on: Collection[str], sets_places: bool
) -> Iterator[Notice]:
    """One warning for each of the user's variables that works against any worker's CPUs.

    `left_on` are the switches of frameworks whose own binding does no harm here.
    """

    def warning(name: str, effect: str, advice: str = "unset it") -> Notice:
        return Notice("variable-conflict", f"{name}={quoted(env[name])} {effect}; {advice}")

    if not workers:
        return
    if "norespect" in env.get("KMP_AFFINITY", "").lower():
        yield warning("KMP_AFFINITY", "has OpenMP ignore the worker's mask", "leave out norespect")
    for name in ("KMP_AFFINITY", "GOMP_CPU_AFFINITY") if sets_places else ():
        if env.get(name):
            yield warning(name, "overrides --omp in Intel's and LLVM's OpenMP")
    is_off = env.get("OMP_PROC_BIND", "").strip().lower() == "false"
    for name in ["KMP_AFFINITY"] if is_off else _CPU_LISTS:
        with contextlib.suppress(ParseError):  # OpenMP will reject it too
            listed = _CPU_LISTS[name](env.get(name, ""))
            if own := next((cpus for cpus in workers if not listed <= cpus), None):
                yield warning(name, f"lists CPUs {listed - own}, outside the worker's ({own})")
    if env.get("POCL_AFFINITY", "").startswith("1"):
        yield warning("POCL_AFFINITY", "has PoCL bind its threads from CPU 0 up, whatever the mask")
    for name in FRAMEWORKS:
        is_on = env.get(name, "").strip().lower() in ("1", "true", "t", "yes", "y", "on")
        if is_on and name not in left_on:
            yield warning(name, "has a framework bind its workers anew", "set it to 0")


def _gomp_cpus(value: str) -> CpuSet:
    """
    >>> _gomp_cpus("0 3 1-2 4-8:2")
    CpuSet('0-4,6,8')
    """
    return CpuSet(",".join(value.split()))


def _kmp_cpus(value: str) -> CpuSet:
    """
    >>> _kmp_cpus("granularity=fine,proclist=[3,0-1,{8,9}],explicit"), _kmp_cpus("compact,1,0")
    (CpuSet('0-1,3,8-9'), CpuSet(''))
    """
    listed = re.search(r"proclist\s*=\s*\[(.*?)\]", value, re.IGNORECASE)
    return CpuSet(re.sub(r"[{}\s]", "", listed[1]) if listed else "")


def _places_cpus(value: str) -> CpuSet:
    """A place, or a CPU within one, may be followed by :COUNT and :STRIDE. "!" excludes.

    >>> _places_cpus("{0:2}:2:8, {20,22,!22}, 30"), _places_cpus("cores(4)")
    (CpuSet('0-1,8-9,20,30'), CpuSet(''))
    """
    cpus, value = CpuSet(), re.sub(r"\s", "", value)
    item = r"(!?)(?:\{([^{}]*)\}|([0-9]{1,5}))(?::([0-9]{1,4})(?::([+-]?[0-9]{1,4}))?)?"
    for excluded, place, cpu, count, stride in re.findall(
        item, "" if value[:1].isalpha() else value
    ):
        first = _places_cpus(place) if place else CpuSet(cpu)
        steps = range(min(int(count or 1), 16384 // max(len(first), 1)))
        found = CpuSet(n + step * int(stride or 1) for n in first for step in steps)
        cpus = cpus - found if excluded else cpus | found
    return cpus


_CPU_LISTS = {
    "GOMP_CPU_AFFINITY": _gomp_cpus,
    "KMP_AFFINITY": _kmp_cpus,
    "OMP_PLACES": _places_cpus,
}
