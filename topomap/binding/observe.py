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
from topomap.environ import state
from topomap.environ.launchers import Launcher, read_rank
from topomap.environ.openmp import openmp_binds
from topomap.model.cpuset import CpuSet
from topomap.model.errors import BindError, ParseError
from topomap.placement.values import Placement
from topomap.sysfs.own_mask import current_cpus, process_cpus
from topomap.sysfs.process import (
    children_by_parent,
    has_own_proc,
    initial_environment,
    openmp_libraries,
    parent_of,
)


def current_placement() -> Placement | None:
    """What topomap gave this thread; or else its process, or the worker that that is a child of."""
    if own := applying.APPLIER.of_thread():
        return own
    held, env = state.read_state(os.environ), os.environ
    # Other GPUs make another worker, as under Ray, except in the process itself or in a share.
    is_ours = held.pid == os.getpid() or any(enclosure.is_share for enclosure in held.enclosures)
    return held.placement if held.same_rank(env) and (is_ours or held.same_gpus(env)) else None


class KernelBinding(NamedTuple):
    """What the kernel says of a thread."""

    cpus: CpuSet
    last_cpu: int
    policy: str | None  # None for the default, and where the kernel does not say
    memory_nodes: tuple[int, ...]  # the policy's


def current_binding() -> KernelBinding:
    """The calling thread's CPUs and memory policy, whoever set them."""
    import ctypes

    if noted := applying.APPLIER.noted_binding():
        return KernelBinding(*noted)
    if sys.platform != "linux":
        raise BindError(f"binding needs Linux, and this is {sys.platform}")
    return KernelBinding(current_cpus(), ctypes.CDLL(None).sched_getcpu(), *kernel_policy())


def observe(machine: Machine, *, before_start: bool = False, siblings: bool = False) -> Observation:
    """For a recording, the process that it describes: nothing of this host counts."""
    if not machine.is_live:
        # The mask is taken to be the one that topomap last applied, if the variables name one.
        enclosures, found = state.read_state(machine.env).enclosures, machine.allowed_cpus
        mask = (
            enclosures[0].cpus
            if enclosures and enclosures[0].cpus <= machine.source.cgroup_cpus
            else found
        )
        seen = Observation(machine.env, mask, found, os.getpid(), before_start)
        is_x86_64 = _recorded_on_x86(machine)
        return seen._replace(by_multiprocessing=_by_multiprocessing(), is_x86_64=is_x86_64)
    # The process may have been bound since the machine was loaded.
    ours = {*state.VARIABLES, *state.read_state(os.environ).exported}
    env = {name: value for name, value in machine.env.items() if name not in ours}
    env |= {name: os.environ[name] for name in ours if name in os.environ}
    mask, found = process_cpus(), machine.allowed_cpus
    if before := _before_openmp(mask) if openmp_binds(env) else None:
        mask, found = before, starting_cpus(before, env, lambda: machine.source.cgroup_cpus)
    seen = Observation(env, mask, found, os.getpid(), before_start)
    seen = seen._replace(sees_threads=has_own_proc(), openmp_shrank=bool(before))
    if sys.platform == "linux":
        seen = seen._replace(is_x86_64=os.uname().machine == "x86_64")
    if "--memory" in env.get("TOPOMAP_OPTIONS", "").lower():
        seen = seen._replace(has_policy=policy_in_force() is not None)
    return _with_launcher(seen._replace(by_multiprocessing=_by_multiprocessing()), siblings)


def _recorded_on_x86(machine: Machine) -> bool:
    """Only x86 has these fields in /proc/cpuinfo. A recording without that file counts as x86."""
    text = machine.source.files.about("other").get("proc/cpuinfo", str)
    return not text or bool(re.search(r"^(vendor_id|cpu family|flags)\s*:", text, re.MULTILINE))


def _by_multiprocessing() -> bool:
    module = sys.modules.get("multiprocessing.process")
    return bool(module and module.parent_process())


def _with_launcher(seen: Observation, siblings: bool) -> Observation:
    """The launcher is the nearest ancestor that is not, as a wrapper is, in this rank."""
    try:
        me = read_rank(seen.env)
    except ParseError:  # the decision reports it
        me = None
    if not me or not me.launcher:
        return seen
    pid = os.getppid()
    for _ in range(64):
        theirs = initial_environment(pid) if has_own_proc() else None
        if theirs is None or theirs.get(me.launcher.rank_variable, "").strip() != str(me.rank):
            break
        pid = parent_of(pid) or pid
    masks = _rank_masks(pid, me.launcher) if siblings else {}
    return seen._replace(launcher_mask=_mask_of(pid), launcher_env=theirs, sibling_masks=masks)


def _rank_masks(parent: int, launcher: Launcher) -> dict[int, CpuSet]:
    """The masks that a launcher gave those of its ranks that are running."""
    masks = {}
    for pid in children_by_parent().get(parent, ()):
        mask, env = _mask_of(pid), initial_environment(pid) or {}
        with contextlib.suppress(KeyError, ValueError):
            # Under `run`, it may since have been narrowed.
            found = CpuSet(env[FOUND_CPUS]) if env.get(APPLIED_CPUS) == str(mask) else mask
            if found:
                masks[int(env[launcher.rank_variable])] = found
    return masks


def _mask_of(pid: int) -> CpuSet | None:
    try:
        return CpuSet(os.sched_getaffinity(pid))
    except (OSError, AttributeError):  # it is gone, or this is not Linux
        return None


def _before_openmp(mask: CpuSet) -> CpuSet | None:
    """The mask that OpenMP found, if it has since shrunk this thread to one of its places."""
    places: list[CpuSet] = []
    with contextlib.suppress(OSError, AttributeError):
        for path in openmp_libraries():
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
