"""What was done to this process before we came: by its launcher, or by OpenMP."""

import contextlib
import os
import re
from collections.abc import Iterator

from topomap.model.cpuset import CpuSet
from topomap.model.machine import Machine
from topomap.model.reader import visibility
from topomap.placement.launchers import Rank, marked_as_bound, slurm_masks
from topomap.placement.share import Situation


def initial_environment(pid: int | str) -> dict[str, str] | None:
    """The variables that a process started with, if we may read them."""
    try:
        with open(f"/proc/{pid}/environ", "rb") as file:
            entries = [os.fsdecode(entry).partition("=") for entry in file.read().split(b"\0")]
    except OSError:
        return None
    return {name: value for name, _, value in entries}


def parent_of(pid: int) -> int | None:
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            return int(file.read().rpartition(b")")[2].split()[1])
    except (OSError, IndexError):
        return None


def assess(machine: Machine, me: Rank | None, mask: CpuSet, allowed: CpuSet) -> Situation:
    """`mask` is the present affinity; `allowed`, what it was before topomap changed it."""
    if not me or not me.launcher:
        return Situation(allowed, me)
    env = machine.reader.context.env
    if marked_as_bound(me.launcher, env):
        bound, found = True, None
    elif not machine.is_live:
        return Situation(allowed, me)
    else:
        pid, found = _launcher_process(me.launcher.rank_variable, me.rank)
        limit = machine.reader.hardware.cgroup.cpus or machine.cpus
        common = {limit} | (slurm_masks(env) if me.launcher.name == "Slurm" else set())
        try:
            common.add(CpuSet(os.sched_getaffinity(pid)) & limit)
        except (OSError, AttributeError):  # it is gone, or this is not Linux
            common.add(mask)
        bound = not {mask, allowed} & common
    # Slurm hands out devices task by task, whatever its daemon sees.
    same = (
        found is not None and me.launcher.name != "Slurm" and visibility(found) == visibility(env)
    )
    return Situation(allowed, me, bound, same)


def _launcher_process(variable: str, rank: int) -> tuple[int, dict[str, str] | None]:
    """The nearest ancestor that is not part of this rank, as wrapper scripts are."""
    pid = os.getppid()
    for _ in range(64):
        env = initial_environment(pid)
        if env is None or env.get(variable, "").strip() != str(rank):
            break
        pid = parent_of(pid) or pid
    return pid, env


def openmp_binds() -> bool:
    variables = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")
    return any(os.environ.get(name, "").strip().lower() not in ("", "false") for name in variables)


def before_openmp(mask: CpuSet) -> CpuSet | None:
    """The mask that OpenMP found, if it has since shrunk this thread to one of its places."""
    if not openmp_binds():
        return None
    places: list[CpuSet] = []
    with contextlib.suppress(OSError, AttributeError):
        with open("/proc/self/maps", errors="replace") as maps:
            paths = re.findall(r"/.*/lib[gi]?omp5?[-.][^/\n]*$", maps.read(), re.MULTILINE)
        for path in set(paths):
            places += _places(path)
    found = CpuSet().union(*places)
    return found if mask in places and mask != found else None


def _places(library: str) -> Iterator[CpuSet]:
    import ctypes

    openmp = ctypes.CDLL(library)
    for place in range(openmp.omp_get_num_places()):
        members = (ctypes.c_int * openmp.omp_get_place_num_procs(place))()
        openmp.omp_get_place_proc_ids(place, members)
        yield CpuSet(members)
