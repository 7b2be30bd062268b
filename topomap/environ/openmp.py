"""OpenMP's variables: whether they bind threads, and which CPUs they name."""

import contextlib
import re
from collections.abc import Mapping

from topomap.discovery.machine import Machine
from topomap.model.cpuset import CpuSet
from topomap.model.errors import ParseError
from topomap.placement.cores import ordered_cores
from topomap.placement.values import Placement

OPENMP_PLACES = ("OMP_PLACES", "OMP_PROC_BIND")  # the variables that --omp sets
OPENMP_BINDING = (*OPENMP_PLACES, "GOMP_CPU_AFFINITY", "KMP_AFFINITY")
# One item of OMP_PLACES: an optional "!", a {place} or a CPU, and an optional :COUNT and :STRIDE.
_PLACE = r"(!?)(?:\{([^{}]*)\}|([0-9]{1,5}))(?::([0-9]{1,4})(?::([+-]?[0-9]{1,4}))?)?"
_MOST_CPUS = 16384  # that one item may expand to


def openmp_binds(env: Mapping[str, str]) -> bool:
    """Whether the variables have OpenMP bind its threads, the main thread among them."""
    return any(env.get(name, "").strip().lower() not in ("", "false") for name in OPENMP_BINDING)


def cpus_by_variable(env: Mapping[str, str]) -> dict[str, CpuSet]:
    """Return the CPUs that each of OpenMP's variables names by number."""
    readers = {
        "GOMP_CPU_AFFINITY": _gomp_cpus,
        "KMP_AFFINITY": _kmp_cpus,
        "OMP_PLACES": _places_cpus,
    }
    listed = {}
    for name, read in readers.items():
        with contextlib.suppress(ParseError):  # OpenMP will reject such a value too.
            listed[name] = read(env.get(name, ""))
    return listed


def openmp_variables(machine: Machine, placement: Placement) -> dict[str, str]:
    """Return the variables that give each OpenMP thread one of the placement's cores.

    With fewer threads than cores, "spread" still uses every L3 cache.
    """
    cores = ordered_cores(machine, placement.cpus)
    places = ",".join("{" + ",".join(map(str, core)) + "}" for core in cores)
    threads = str(placement.threads)
    return {"OMP_NUM_THREADS": threads, "OMP_PLACES": places, "OMP_PROC_BIND": "spread"}


def _gomp_cpus(value: str) -> CpuSet:
    """Read GOMP_CPU_AFFINITY.

    >>> _gomp_cpus("0 3 1-2 4-8:2")
    CpuSet('0-4,6,8')
    """
    return CpuSet(",".join(value.split()))


def _kmp_cpus(value: str) -> CpuSet:
    """Read the proclist of KMP_AFFINITY.

    >>> _kmp_cpus("granularity=fine,proclist=[3,0-1,{8,9}],explicit"), _kmp_cpus("compact,1,0")
    (CpuSet('0-1,3,8-9'), CpuSet(''))
    """
    listed = re.search(r"proclist\s*=\s*\[(.*?)\]", value, re.IGNORECASE)
    return CpuSet(re.sub(r"[{}\s]", "", listed[1]) if listed else "")


def _places_cpus(value: str) -> CpuSet:
    """Read OMP_PLACES, or what stands inside the braces of one place.

    >>> _places_cpus("{0:2}:2:8, {20,22,!22}, 30"), _places_cpus("cores(4)")
    (CpuSet('0-1,8-9,20,30'), CpuSet(''))
    """
    value = re.sub(r"\s", "", value)
    cpus = CpuSet()
    if value[:1].isalpha():  # A word such as "cores" names no CPU.
        return cpus
    for excluded, place, cpu, count, stride in re.findall(_PLACE, value):
        first = _places_cpus(place) if place else CpuSet(cpu)
        steps = range(min(int(count or 1), _MOST_CPUS // max(len(first), 1)))
        found = CpuSet(number + step * int(stride or 1) for number in first for step in steps)
        cpus = cpus - found if excluded else cpus | found
    return cpus
