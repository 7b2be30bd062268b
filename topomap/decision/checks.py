"""Warnings about what a process is about to get, or was given before topomap came."""

from collections.abc import Callable, Iterator, Sequence

from topomap.decision.allot import allot
from topomap.decision.layout import by_masks, lay_out
from topomap.decision.plan import plan_warnings
from topomap.decision.situation import Layout, Situation, find_situation
from topomap.environ.launchers import Launcher
from topomap.environ.openmp import openmp_binds
from topomap.model.cpuset import CpuSet
from topomap.model.errors import Notice, listing
from topomap.placement.mapping import needs_size
from topomap.placement.values import Placement

Planned = Sequence[Placement]
Check = Callable[[Situation, Layout, Planned], Iterator[Notice]]


def check(case: Situation, layout: Layout, planned: Planned) -> Iterator[Notice]:
    if case.named.doubt and case.named.lost:
        yield Notice("numbering-uncertain", case.named.doubt)
        return
    for each in (_machine, _unreadable) if case.unreadable else CHECKS:
        yield from each(case, layout, planned)


def _machine(case: Situation, layout: Layout, planned: Planned) -> Iterator[Notice]:
    # With a memory policy, a node is named for its memory, whether or not it has CPUs.
    moot = ["node-without-cpus"] if case.policy else []
    if case.request.picked:  # A pick replaces the variables that these warnings are about.
        moot += ["numbering-uncertain", "visibility", "entry-skipped"]
    found = plan_warnings(case.machine, case.named.devices or None)
    if case.named.doubt:
        found.add("numbering-uncertain", case.named.doubt)
    yield from (notice for notice in found if notice.code not in moot)


def _unreadable(case: Situation, layout: Layout, planned: Planned) -> Iterator[Notice]:
    yield Notice("launcher-unreadable", f"nothing is pinned: {case.unreadable}")


def _openmp_bound(case: Situation, layout: Layout, planned: Planned) -> Iterator[Notice]:
    me, cpus = case.rank, case.scope.cpus
    if case.seen.openmp_shrank and case.request.role != "workers":
        yield Notice(
            "openmp-bound",
            "OpenMP had already bound this thread, and keeps the places that it chose for its own; "
            "call pin() before OpenMP loads, or use `topomap run`",
        )
    if me and not me.bound and openmp_binds(case.seen.env) and len(cpus) < (me.size or 1):
        yield Notice(
            "openmp-bound",
            f"all ranks inherited CPUs {cpus}, probably because OpenMP bound their "
            "launcher; use --rebind, or set OMP_PROC_BIND only in the ranks",
        )


def _launcher_bound(case: Situation, layout: Layout, planned: Planned) -> Iterator[Notice]:
    if not (launcher := _binding_launcher(case)):
        return
    placement = planned[0]
    if placement.fit == "remote":
        poor = f"CPUs {case.scope.narrowed or case.scope.cpus}, far from {placement.devices[0]}"
    elif any(placement.cpus <= core for core in case.machine.cores):
        poor = f"one core (CPUs {placement.cpus})"
    else:
        return
    ways_out = [f"start it with `{launcher.unbind}`"] if launcher.unbind else []
    if not case.scope.narrowed:  # A follower has no options of its own.
        ways_out.append("use --rebind")
    message = f"the launcher bound this rank to {poor}; {', or '.join(ways_out)}"
    yield Notice("launcher-bound", message)


def _binding_launcher(case: Situation) -> Launcher | None:
    """Return the launcher that gave this rank, or this follower, a mask of its own."""
    rank = case.rank
    if not rank or not rank.launcher:
        return None
    has_narrowed_follower = case.scope.narrowed and rank.launcher.unbind
    return rank.launcher if rank.bound or has_narrowed_follower else None


def _rank_unreliable(case: Situation, layout: Layout, planned: Planned) -> Iterator[Notice]:
    if case.near or case.is_followed or case.env.job:
        return
    if case.rank and case.rank.launcher and (name := case.rank.launcher.imitator(case.seen.env)):
        yield Notice(
            "rank-unreliable",
            f"this looks like a rank of {name}, whose number need not be its GPU's, and whose "
            "rank 0 starts without one; use topomap.follow(), or `topomap run --follow`",
        )


def _workers_in_rank(case: Situation, layout: Layout, planned: Planned) -> Iterator[Notice]:
    if case.request.role != "workers" or len(planned) == 1:
        return
    # New workers take no notice of a launcher, so look at what this process alone would get.
    itself = case.request._replace(role="process", size=None, job=None)
    task = find_situation(case.machine, case.seen, itself, case.env)
    if not (me := task.rank) or not me.launcher or (me.size or me.rank + 1) == 1:
        return
    has_own_gpus = task.own_gpus or case.named.devices or not case.devices
    own = lay_out(task)
    has_own_slice = (
        own.cores == "own" and own.slices is not None and len(own.workers) == 1 and not own.shared
    )
    if not (has_own_gpus and (me.bound or has_own_slice)):
        total = f"{me.size * len(planned)} processes" if me.size else "all of them"
        yield Notice(
            "workers-in-rank",
            f"this is one of {me.launcher.name}'s ranks, and each starts {len(planned)} workers, "
            f"so {total} compete for the same cores or GPUs; start one rank on each machine, or "
            "let the ranks be the workers",
        )


def _idle_gpus(case: Situation, layout: Layout, planned: Planned) -> Iterator[Notice]:
    if case.near or not (me := case.rank) or not me.launcher:
        return
    chosen = by_masks(case)
    if me.size is None and needs_size(case.options) and not chosen:
        message = f"{me.launcher.name} does not say how many ranks are on this machine"
        yield Notice("size-unknown", f"{message}, so --map and auto take there to be one a GPU")
    if len(chosen) == me.size and list(chosen.values()).count(own := chosen[me.rank]) > 1:
        used = {gpu for gpus in chosen.values() for gpu in gpus}
        if idle := [gpu.name for gpu in case.devices if gpu not in used]:
            yield Notice(
                "gpu-shared",
                f"ranks share {own[0].name}, and none is bound near {listing(idle, 3)}; "
                "have the launcher spread them, or use --rebind",
            )


def _remote(case: Situation, layout: Layout, planned: Planned) -> Iterator[Notice]:
    is_bound = _binding_launcher(case)  # Then the launcher's warning says more.
    if layout.cause or is_bound or all(each.fit != "remote" for each in planned):
        return
    if case.scope.narrowed:
        yield Notice(
            "remote",
            f"something else has bound this process to CPUs {case.scope.narrowed}, far from "
            f"{planned[0].devices[0]}; turn off the binding of whatever started it",
        )
        return
    # A worker that would be local but for these options is remote on request.
    usual = {"cores_per_worker": None, "reserve": None, "p_cores": False, "priority_cores": False}
    asked = {name: value for name, value in usual.items() if name not in case.request.defaults}
    # Nor is a worker misplaced just because it keeps the far cores of its job's cpuset too.
    near_only = layout._replace(cores="own") if layout.cores == "all" else layout
    unasked = allot(case._replace(request=case.request.with_values(asked)), near_only)
    if far := [a for a, b in zip(planned, unasked, strict=True) if a.fit == b.fit == "remote"]:
        names = listing(list(dict.fromkeys(name for worker in far for name in worker.devices)), 4)
        cpus = CpuSet().union(*(worker.cpus for worker in far))
        yield Notice(
            "remote",
            f"too few of the allowed CPUs ({case.scope.cpus}) are free near {names}, so far ones "
            f"are used (CPUs {cpus}); `topomap devices` shows which to ask for",
        )


CHECKS: list[Check] = [
    _machine,
    _openmp_bound,
    _launcher_bound,
    _rank_unreliable,
    _workers_in_rank,
    _idle_gpus,
    _remote,
]
