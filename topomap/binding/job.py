"""Decides and applies one process's placement. `pin`, `run` and the pool all come through here."""

import os
from typing import Any, NamedTuple

from topomap.binding import affinity, state
from topomap.binding.memory import check_policy, set_memory_policy
from topomap.binding.surroundings import assess, before_openmp, openmp_binds
from topomap.discovery.load import load, stand_ins
from topomap.discovery.source import current_cpus, starting_cpus
from topomap.model.cpuset import CpuSet
from topomap.model.device import Device
from topomap.model.errors import (
    BindError,
    FormatError,
    Notices,
    ParseError,
    PlanError,
    SelectorError,
)
from topomap.model.machine import Machine
from topomap.placement import variables
from topomap.placement.launchers import Rank, read_rank
from topomap.placement.share import Share, Situation, in_doubt, left_alone, own_share
from topomap.placement.values import Options, Placement
from topomap.placement.variables import Changes

# Where bindings go, in place of the kernel, while topomap.testing stands in for the machine.
noted: list[Placement] = []


class Request(NamedTuple):
    near: str | Device | None = None
    options: Options = Options()
    rank: Rank | None = None
    memory: str | None = None
    rebind: bool = False
    isolate: bool = False
    size: int | None = None  # replaces the launcher's

    def doubt(self, machine: Machine) -> str | None:
        """Why the GPU is uncertain, if the request goes by a runtime's numbers and they are."""
        named = self.near or self.options.devices
        if named is None:
            catalog = machine.reader.quick_catalog
            return catalog.doubts.get(catalog.runtime)
        runtimes = [name for name in ("cuda", "hip") if f"{name}:" in str(named).lower()]
        return machine.reader.quick_catalog.doubts.get(runtimes[0]) if runtimes else None

    def cpus_to_plan(self, machine: Machine, found: CpuSet) -> CpuSet:
        limit = machine.reader.hardware.cgroup.cpus if self.rebind else found
        return machine.cpus & (limit or machine.cpus)


class Job(NamedTuple):
    """All that is to be done to one process. It is picklable."""

    placement: Placement
    found: CpuSet
    variables: Changes
    binds: bool
    memory: str | None = None
    rehearsal: bool = False


def load_for_binding(**options: Any) -> Machine:
    """`load`, except that a bad TOPOMAP_ variable costs a warning and not the job."""
    try:
        return load(**options)
    except (FormatError, ParseError) as error:
        ignored = dict.fromkeys(("TOPOMAP_LOCALITY", "TOPOMAP_DRIVER_TIMEOUT"))
        options["env"] = ignored | (options.get("env") or {})
        machine = load(**options)
        machine.reader.notices.add("variable-ignored", f"a TOPOMAP_ variable is ignored: {error}")
        return machine


def is_disabled(machine: Machine) -> bool:
    value = machine.reader.context.env.get("TOPOMAP_DISABLE", "")
    return value.strip().lower() not in ("", "0", "false", "no", "off")


def trouble(machine: Machine) -> Notices:
    """The warnings that bear on binding: none, if that is turned off."""
    return Notices() if is_disabled(machine) else machine.reader.notices


def require_live(machine: Machine) -> None:
    if not stand_ins:
        if not machine.is_live:
            raise BindError("cannot bind to a machine that is not this one")
        affinity.require_linux()


def decide(machine: Machine, request: Request, *, set_threads: bool) -> Job:
    """This process's job. Trouble goes to the machine's notices; a wrong request raises."""
    notices, env = machine.reader.notices, machine.reader.context.env
    mask = allowed = machine.allowed_cpus
    shrunk = None
    if machine.is_live:
        mask = current_cpus()
        if shrunk := before_openmp(mask):
            mask, allowed = shrunk, starting_cpus(shrunk, env, machine.reader.hardware)

    kept = state.current_placement() if machine.is_live else None
    if kept and kept.applied and kept.cpus == mask and request._replace(memory=None) == Request():
        return Job(kept, allowed, {}, not shrunk, check_policy(request.memory))
    if shrunk:
        notices.add(
            "openmp-bound",
            "OpenMP had already bound this thread, and keeps the places that it chose for its own; "
            "call pin() before OpenMP loads, or use `topomap run`",
        )

    try:
        rank = request.rank or read_rank(env)
        if request.size and (rank or request.size > 1):
            if not rank or rank.rank >= request.size:
                raise PlanError(f"a size of {request.size} needs a rank below it; give rank=")
            rank = rank._replace(size=request.size)
        where = assess(machine, rank, mask, allowed)
    except ParseError as error:
        notices.add("launcher-unreadable", f"nothing is pinned: {error}")
        _share(machine, request, Situation(allowed))  # a wrong request is still an error
        share = left_alone(machine, request.options, Situation(allowed), str(error))
    else:
        if request.rebind:
            where = where._replace(allowed=request.cpus_to_plan(machine, allowed), bound=False)
        share = _share(machine, request, where)
        if openmp_binds() and not where.bound and rank and len(where.allowed) < (rank.size or 1):
            notices.add(
                "openmp-bound",
                f"all ranks inherited CPUs {where.allowed}, probably because OpenMP bound their "
                "launcher; use --rebind, or set OMP_PROC_BIND only in the ranks",
            )
    return prepare(machine, share, request, allowed, set_threads=set_threads)


def _share(machine: Machine, request: Request, where: Situation) -> Share:
    doubt = request.doubt(machine)
    try:
        near = machine.device(request.near) if isinstance(request.near, str) else request.near
        share = own_share(machine, near, request.options, where)
    except SelectorError:
        if not doubt:
            raise
        return left_alone(machine, request.options, where, doubt)
    return in_doubt(machine, share.placement, where.allowed, doubt) if doubt else share


def prepare(
    machine: Machine, share: Share, request: Request, found: CpuSet, *, set_threads: bool
) -> Job:
    placement, binds = share.placement, share.changes and not is_disabled(machine)
    memory = check_policy(request.memory)
    changes = variables.isolation_variables(machine, placement) if request.isolate else {}
    if changes:
        placement = placement._replace(device_indices=tuple(range(len(placement.devices))))
    changes |= variables.device_variables(machine, placement)
    if request.options.nic:
        changes |= variables.nic_variables(machine, placement)
    if binds and set_threads and share.single:
        changes |= variables.thread_variables(machine, placement)
    if is_disabled(machine):
        placement, memory = placement._replace(reason="not pinned: TOPOMAP_DISABLE is set"), None
    return Job(placement, found, changes, binds, memory, rehearsal=bool(stand_ins))


def carry_out(job: Job, notices: Notices) -> Placement:
    """Bind this process and export its variables. Trouble goes to `notices`."""
    placement = job.placement
    if job.binds and job.rehearsal:
        placement = placement._replace(applied=True)
        noted.append(placement)
    elif job.binds:
        placement = _bind(placement, notices)
    if job.memory and not job.rehearsal:
        try:
            set_memory_policy(job.memory, placement.memory_nodes)
        except BindError as error:
            notices.add("memory-policy", str(error))
    state.change_environment(job.variables)
    state.change_environment(state.state_variables(placement, job.found))
    return placement


def _bind(placement: Placement, notices: Notices) -> Placement:
    try:
        actual = affinity.bind_process(os.getpid(), placement.cpus)
    except OSError as error:
        notices.add("bind-failed", f"could not bind to CPUs {placement.cpus}: {error.strerror}")
        return placement._replace(applied=False)
    if actual != placement.cpus:
        notices.add(
            "bind-narrowed", f"asked for CPUs {placement.cpus}, but the kernel gave {actual}"
        )
    return placement._replace(cpus=actual, applied=True)


def insist(notices: Notices) -> None:
    """What `strict` means: trouble that would be a warning is an error."""
    if messages := [notice.message for notice in notices]:
        raise BindError("; ".join(messages))
