"""Warnings about the user's own variables, where they work against a placement."""

from collections.abc import Collection, Iterator, Mapping, Sequence

from topomap.decision.request import Binding
from topomap.environ.frameworks import SWITCHES, is_switched_on
from topomap.environ.openmp import OPENMP_PLACES, cpus_by_variable
from topomap.model.cpuset import CpuSet
from topomap.model.errors import Notice, quoted
from topomap.model.thread_libraries import thread_counts


def check_variables(
    users: Mapping[str, str], bindings: Sequence[Binding], left_on: Collection[str]
) -> Iterator[Notice]:
    """Yield a warning for each of the user's variables that works against any worker.

    `left_on` are the switches of the frameworks whose own binding does no harm here.
    """
    sets_places = "OMP_PLACES" in bindings[0].exported
    if sets_places:  # --omp replaces the user's places.
        users = {name: value for name, value in users.items() if name not in OPENMP_PLACES}
    if masks := [binding.placement.cpus for binding in bindings if binding.binds]:
        yield from _openmp_conflicts(users, masks, sets_places)
        yield from _rebinding_conflicts(users, left_on)
    yield from _count_conflicts(users, bindings)


def _openmp_conflicts(
    users: Mapping[str, str], masks: Sequence[CpuSet], sets_places: bool
) -> Iterator[Notice]:
    if "norespect" in users.get("KMP_AFFINITY", "").lower():
        effect = "makes OpenMP ignore the worker's mask"
        yield _conflict(users, "KMP_AFFINITY", effect, "leave out norespect")
    for name in ("KMP_AFFINITY", "GOMP_CPU_AFFINITY"):
        if sets_places and users.get(name):
            yield _conflict(users, name, "overrides --omp in Intel's and LLVM's OpenMP")
    is_binding_off = users.get("OMP_PROC_BIND", "").strip().lower() == "false"
    for name, listed in cpus_by_variable(users).items():
        if is_binding_off and name != "KMP_AFFINITY":  # Only that one outranks OMP_PROC_BIND.
            continue
        if mask := next((mask for mask in masks if not listed <= mask), None):
            effect = f"lists CPUs {listed - mask}, outside the worker's ({mask})"
            yield _conflict(users, name, effect)


def _rebinding_conflicts(users: Mapping[str, str], left_on: Collection[str]) -> Iterator[Notice]:
    if users.get("POCL_AFFINITY", "").startswith("1"):
        effect = "makes PoCL bind its threads from CPU 0 up, whatever the mask"
        yield _conflict(users, "POCL_AFFINITY", effect)
    for switch in SWITCHES:
        if is_switched_on(users, switch) and switch not in left_on:
            yield _conflict(
                users,
                switch,
                "makes the framework pin its workers again, which undoes topomap's pinning",
                "set it to 0",
            )


def _count_conflicts(users: Mapping[str, str], bindings: Sequence[Binding]) -> Iterator[Notice]:
    """Warn of each thread count that exceeds a worker's CPUs, or its part of a quota."""
    limits = []
    for binding in bindings:
        if binding.binds:
            limits.append((len(binding.placement.cpus), "has CPUs"))
        if binding.quota:
            limits.append((binding.quota, "has room for in the CPU quota"))
    if not limits:
        return
    most, what = min(limits)
    for name, count in thread_counts(users).items():
        if count > most:
            effect = f"is more threads than the worker {what} ({most})"
            yield _conflict(users, name, effect, "lower or unset it")


def _conflict(users: Mapping[str, str], name: str, effect: str, advice: str = "unset it") -> Notice:
    return Notice("variable-conflict", f"{name}={quoted(users[name])} {effect}; {advice}")
