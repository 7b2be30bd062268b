"""Divides a cgroup's CPU quota, which limits the time that a job gets and not its CPUs."""

from collections.abc import Sequence

from topomap.discovery.machine import Machine
from topomap.placement.mapping import Gpus
from topomap.placement.values import Placement


def quota_part(quota: float | None, fraction: float) -> int | None:
    """Return how many threads a fraction of the quota keeps busy, or None if there is no quota."""
    if not quota:
        return None
    return max(1, int(quota * fraction + 1e-9))  # 49 * (1 / 49) is just below 1.


def slices_fraction(owners: Gpus, workers: Sequence[Gpus]) -> float:
    """Return the fraction of a quota that goes with the slices of these workers' GPUs.

    `owners` are all the GPUs that have a slice. Those that are withheld belong to other
    containers, which have quotas of their own.
    """
    names = {gpu.name for gpus in workers for gpu in gpus}
    owners = tuple(gpu for gpu in owners if not gpu.withheld)
    used = sum(gpu.name in names or gpu.parent in names for gpu in owners)
    return used / len(owners) if used else 1


def within_quota(machine: Machine, placement: Placement, part: int | None) -> Placement:
    """Return the placement with no more threads than its part of the quota, and the reason."""
    if part is None or part >= len(placement.cpus):
        return placement
    threads = min(placement.threads, part)
    reason = placement.reason.removesuffix(thread_clause(placement.threads))
    reason += f"{thread_clause(threads)} under a CPU quota of {machine.cpu_quota or part:g}"
    return placement._replace(threads=threads, reason=reason)


def thread_clause(threads: int) -> str:
    """Return the end of a placement's reason that gives its number of threads."""
    return "; 1 thread" if threads == 1 else f"; {threads} threads"
