"""Warnings about what a process is about to get, or was given before we came."""

from collections.abc import Iterator, Sequence

from topomap.decision.conflicts import openmp_binds
from topomap.decision.request import Binding, Observation, Request
from topomap.decision.share import by_masks
from topomap.decision.situation import Situation
from topomap.discovery.machine import Machine
from topomap.model.cpuset import CpuSet
from topomap.model.errors import Notice, listing
from topomap.placement.mapping import chosen_devices, needs_size
from topomap.placement.options import Options
from topomap.placement.values import Placement


def remote_warning(far: Sequence[Placement], allowed: CpuSet) -> Notice:
    names = listing(list(dict.fromkeys(name for worker in far for name in worker.devices)), 4)
    cpus = CpuSet().union(*(worker.cpus for worker in far))
    return Notice(
        "remote",
        f"too few of the allowed CPUs ({allowed}) are free near {names}, so far ones are used "
        f"(CPUs {cpus}); `topomap devices` shows which to ask for",
    )


def mask_warnings(
    machine: Machine, state: Observation, where: Situation, placement: Placement
) -> Iterator[Notice]:
    """What to say of a mask that OpenMP or the launcher set before we came."""
    me = where.rank
    if state.openmp_shrank:
        yield Notice(
            "openmp-bound",
            "OpenMP had already bound this thread, and keeps the places that it chose for its own; "
            "call pin() before OpenMP loads, or use `topomap run`",
        )
    if me and me.launcher and where.bound:
        if placement.fit == "remote":
            poor = f"CPUs {where.allowed}, far from {placement.devices[0]}"
        elif any(placement.cpus <= core for core in machine.cores):
            poor = f"one core (CPUs {placement.cpus})"
        else:
            return
        flag = me.launcher.unbind
        way_out = f"start it with `{flag}`, or use --rebind" if flag else "use --rebind"
        yield Notice("launcher-bound", f"the launcher bound this rank to {poor}; {way_out}")
    elif me and openmp_binds(state.env) and len(where.allowed) < (me.size or 1):
        yield Notice(
            "openmp-bound",
            f"all ranks inherited CPUs {where.allowed}, probably because OpenMP bound their "
            "launcher; use --rebind, or set OMP_PROC_BIND only in the ranks",
        )


def rank_warnings(state: Observation, where: Situation) -> Iterator[Notice]:
    if where.rank and where.rank.launcher and (name := where.rank.launcher.imitator(state.env)):
        yield Notice(
            "rank-unreliable",
            f"this looks like a rank of {name}, whose number need not be its GPU's, and whose "
            "rank 0 starts without one; use topomap.follow(), or `topomap run --follow`",
        )


def sharing_warnings(machine: Machine, options: Options, where: Situation) -> Iterator[Notice]:
    """Where a mapping may leave GPUs idle."""
    chosen, me = by_masks(machine, options, where), where.rank
    if me and me.launcher and me.size is None and needs_size(options) and not chosen:
        message = f"{me.launcher.name} does not say how many ranks are on this machine"
        yield Notice("size-unknown", f"{message}, so --map and auto take there to be one a GPU")
    if me and len(chosen) == me.size and list(chosen.values()).count(own := chosen[me.rank]) > 1:
        used = {gpu for gpus in chosen.values() for gpu in gpus}
        if idle := [gpu.name for gpu in chosen_devices(machine, options) if gpu not in used]:
            yield Notice(
                "gpu-shared",
                f"ranks share {own[0].name}, and none is bound near {listing(idle, 3)}; "
                "have the launcher spread them, or use --rebind",
            )


def binding_warnings(
    state: Observation, request: Request, bindings: Sequence[Binding]
) -> Iterator[Notice]:
    """What cannot be done as it was asked for."""
    if lost := [b.placement.cpus for b in bindings if b.memory and not b.placement.memory_nodes]:
        message = f"no memory policy is set: the node of CPUs {CpuSet().union(*lost)} is not known"
        yield Notice("memory-node-unknown", message)
    if bindings[0].binds and not state.sees_threads and not request.before_start:
        message = "/proc does not list this process, so only Python's own threads are moved"
        yield Notice("threads-unknown", f"{message}; use `topomap run`")
