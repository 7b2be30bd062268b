"""Looks at this process: its mask, its variables, its launcher, and what OpenMP did to it."""

import contextlib
import os
import re
import sys
from collections.abc import Iterator
from typing import NamedTuple

from topomap.binding import apply as applying
from topomap.binding.memory import kernel_policy, policy_in_force
from topomap.decision.request import Observation
from topomap.discovery.machine import Machine
from topomap.discovery.source import APPLIED_CPUS, FOUND_CPUS, starting_cpus
from topomap.environ import site_defaults, state
from topomap.environ.frameworks import OPEN_MPI_FILES
from topomap.environ.launchers import Launcher, read_rank
from topomap.environ.openmp import openmp_binds
from topomap.model.cpuset import CpuSet
from topomap.model.errors import BindError, ParseError
from topomap.placement.values import Placement
from topomap.sysfs.files import Files
from topomap.sysfs.own_mask import current_cpus, process_cpus
from topomap.sysfs.process import (
    ancestors,
    children_by_parent,
    has_own_proc,
    initial_environment,
    openmp_libraries,
)
from topomap.sysfs.tree import LiveRoot


def current_placement() -> Placement | None:
    """Return the placement that topomap gave this thread, its process, or the worker above that.

    Returns None if there is none. In a data loader or a pool's task:

        gpu = topomap.current_placement().device_indices[0]
    """
    if own := applying.APPLIER.of_thread():
        return own
    saved = state.read_state(os.environ)
    # A child that sees other GPUs is another worker, as under Ray, unless it is inside a share.
    is_confined = saved.pid == os.getpid() or any(outer.is_share for outer in saved.enclosures)
    if saved.same_rank(os.environ) and (is_confined or saved.same_gpus(os.environ)):
        return saved.placement
    return None


class KernelBinding(NamedTuple):
    """What the kernel says of a thread."""

    cpus: CpuSet
    last_cpu: int
    policy: str | None  # None for the default, and where the kernel does not say
    memory_nodes: tuple[int, ...]  # the policy's


def current_binding() -> KernelBinding:
    """Return the calling thread's CPUs and memory policy, whoever set them.

    For example, to see what a launcher has done:

        print(topomap.current_binding().cpus)
    """
    import ctypes  # A plain `run` does not need it.

    if noted := applying.APPLIER.noted_binding():
        return KernelBinding(*noted)
    if sys.platform != "linux":
        raise BindError(f"binding needs Linux, and this is {sys.platform}")
    policy, nodes = kernel_policy()
    last_cpu = ctypes.CDLL(None).sched_getcpu()
    return KernelBinding(cpus=current_cpus(), last_cpu=last_cpu, policy=policy, memory_nodes=nodes)


def observe(machine: Machine, *, before_start: bool = False, siblings: bool = False) -> Observation:
    """Return what the decision needs to know of this process, or of a recording's.

    `siblings` also looks up the masks of the launcher's other ranks, which takes time.
    """
    if not machine.is_live:
        return _observe_recording(machine, before_start)
    # The process may have been bound since the machine was loaded.
    ours = {*state.VARIABLES, *state.read_state(os.environ).exported}
    env = {name: value for name, value in machine.env.items() if name not in ours}
    env |= {name: os.environ[name] for name in ours if name in os.environ}

    mask = process_cpus()
    found = machine.allowed_cpus
    before_openmp = _mask_before_openmp(mask) if openmp_binds(env) else None
    if before_openmp:
        mask = before_openmp
        found = starting_cpus(mask, env, lambda: machine.source.cgroup_cpus)
    may_default_policy = "--memory" in env.get(site_defaults.VARIABLE, "").lower()
    process = Observation(
        env=env,
        mask=mask,
        found=found,
        pid=os.getpid(),
        before_start=before_start,
        open_mpi_settings=_open_mpi_settings(),
        sees_threads=has_own_proc(),
        openmp_shrank=bool(before_openmp),
        is_x86_64=sys.platform != "linux" or os.uname().machine == "x86_64",
        has_policy=may_default_policy and policy_in_force() is not None,
        by_multiprocessing=_by_multiprocessing(),
    )
    return _with_launcher(process, siblings)


def _observe_recording(machine: Machine, before_start: bool) -> Observation:
    """Describe the process that made a recording. Nothing of this host counts."""
    # The mask is taken to be the one that topomap last applied, if the variables name one.
    enclosures = state.read_state(machine.env).enclosures
    mask = machine.allowed_cpus
    if enclosures and enclosures[0].cpus <= machine.source.cgroup_cpus:
        mask = enclosures[0].cpus
    return Observation(
        env=machine.env,
        mask=mask,
        found=machine.allowed_cpus,
        pid=os.getpid(),
        before_start=before_start,
        is_x86_64=_recorded_on_x86(machine),
        by_multiprocessing=_by_multiprocessing(),
    )


def _recorded_on_x86(machine: Machine) -> bool:
    """Only x86 has these fields in /proc/cpuinfo. A recording without that file counts as x86."""
    text = machine.source.files.about("other").get("proc/cpuinfo", str)
    return not text or bool(re.search(r"^(vendor_id|cpu family|flags)\s*:", text, re.MULTILINE))


def _open_mpi_settings() -> str:
    files = Files(LiveRoot())
    paths = (os.path.expanduser(path).lstrip("/") for path in OPEN_MPI_FILES)
    return "\n".join(files.get(path, str) or "" for path in paths)


def _by_multiprocessing() -> bool:
    """Whether Python's multiprocessing has started this process."""
    module = sys.modules.get("multiprocessing.process")
    return bool(module and module.parent_process())


def _with_launcher(process: Observation, siblings: bool) -> Observation:
    """Add the mask and the variables of the launcher that started this rank, if it is one."""
    try:
        local = read_rank(process.env)
    except ParseError:  # The decision reports that.
        return process
    if not local or not local.launcher:
        return process
    pid, env = _launcher_process(local.launcher.rank_variable, local.rank)
    masks = _rank_masks(pid, local.launcher) if siblings else {}
    return process._replace(launcher_mask=_mask_of(pid), launcher_env=env, sibling_masks=masks)


def _launcher_process(variable: str, rank: int) -> tuple[int, dict[str, str] | None]:
    """Return the nearest ancestor that is no part of this rank, as a wrapper script would be.

    Its variables come with it, or None if they cannot be read.
    """
    pid = os.getppid()
    env = None
    if has_own_proc():
        for pid in ancestors(os.getpid()):
            env = initial_environment(pid)
            if env is None or env.get(variable, "").strip() != str(rank):
                break
    return pid, env


def _rank_masks(parent: int, launcher: Launcher) -> dict[int, CpuSet]:
    """Return the masks that a launcher gave those of its ranks that are running."""
    masks = {}
    for pid in children_by_parent().get(parent, ()):
        mask = _mask_of(pid)
        env = initial_environment(pid) or {}
        with contextlib.suppress(KeyError, ValueError):
            if env.get(APPLIED_CPUS) == str(mask):  # `run` has narrowed it since.
                mask = CpuSet(env[FOUND_CPUS])
            if mask:
                masks[int(env[launcher.rank_variable])] = mask
    return masks


def _mask_of(pid: int) -> CpuSet | None:
    try:
        return CpuSet(os.sched_getaffinity(pid))
    except (OSError, AttributeError):  # The process has ended, or this is not Linux.
        return None


def _mask_before_openmp(mask: CpuSet) -> CpuSet | None:
    """Return the mask that OpenMP found, if it has since bound this thread to one of its places."""
    places: list[CpuSet] = []
    with contextlib.suppress(OSError, AttributeError):
        for path in openmp_libraries():
            places += _places(path)
    found = CpuSet().union(*places)
    return found if mask in places and mask != found else None


def _places(library: str) -> Iterator[CpuSet]:
    """Yield the places of an OpenMP library that this process has loaded."""
    import ctypes

    openmp = ctypes.CDLL(library)
    for place in range(openmp.omp_get_num_places()):
        members = (ctypes.c_int * openmp.omp_get_place_num_procs(place))()
        openmp.omp_get_place_proc_ids(place, members)
        yield CpuSet(members)
