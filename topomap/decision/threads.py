"""How many threads a worker should run, and which libraries have to be told.

Most libraries size their pools by the CPUs of the mask, and need no variable. A variable can also
do harm: joblib and torchrun limit their own workers' threads only if OMP_NUM_THREADS is not set.
So a count is exported only where the mask would mislead.
"""

import re
from collections.abc import Iterator, Mapping, Sequence

from topomap.decision.layout import is_share
from topomap.decision.request import Binding
from topomap.decision.situation import Layout, Situation
from topomap.model.errors import Notice, quoted
from topomap.model.thread_libraries import MKL_THREADS, OMP_THREADS, POCL, thread_counts
from topomap.placement.planner import slice_owners
from topomap.placement.quota import quota_part, slices_fraction
from topomap.placement.values import Placement

TOPOMAP_THREADS = "TOPOMAP_THREADS"
_POCL_THREADS = POCL.variables[0]  # Every release of PoCL reads this name.
COUNT_NAMES = (TOPOMAP_THREADS, OMP_THREADS, MKL_THREADS, _POCL_THREADS)
# These start their ranks with OMP_NUM_THREADS=1, which any count of topomap's would override.
_TORCH_LAUNCHERS = r"(^|[\s/])(torchrun|torch\.distributed\.(run|launch)|accelerate launch)(\s|$)"


def part_of_quota(case: Situation, layout: Layout) -> int | None:
    """Return the threads that each worker's part of the CPU quota allows, if there is a quota."""
    machine, scope = case.machine, case.scope
    if not machine.cpu_quota:
        return None
    listed = len(layout.workers) or 1
    ranks = case.rank.size if case.rank else None
    if not ranks and not case.is_alone and layout.gpus:  # There may be a worker for each GPU.
        ranks = max(case.job_gpus // len(layout.gpus), listed)
    fraction = 1 / (ranks or listed)
    if scope.sliced:  # Other jobs use the other GPUs' slices, and draw on the same quota.
        workers = layout.workers or [layout.gpus]
        in_share = scope.gpus if scope.share else ()
        owners = in_share or slice_owners(machine, machine.cpus, workers)
        fraction = min(fraction, slices_fraction(owners, workers) / listed)
    return quota_part(scope.quota or machine.cpu_quota, fraction)


def is_one_of_several(case: Situation, layout: Layout) -> bool:
    """Whether the worker has peers or a slice, or runs inside a worker that has."""
    return is_share(case, layout) or case.scope.share is not None


def mask_misleads(placement: Placement, among_others: bool, quota: int | None) -> bool:
    """Whether a thread for each CPU of the mask would be more than the worker's fair part."""
    exceeds_quota = quota is not None and len(placement.cpus) > quota
    return exceeds_quota or (placement.shared and among_others)


def count_variables(
    case: Situation, layout: Layout, placement: Placement, *, misleads: bool, sets_places: bool
) -> dict[str, str]:
    """Return the thread counts to export to one worker. Those that the user set are left out.

    `sets_places` says that `--omp` gives OpenMP a place for each core, which needs as many threads.
    """
    # vLLM stops choosing a count for its workers if it finds one, so a followed job gets none.
    if layout.is_launcher or case.is_followed:
        return {}
    env, names = case.env, []
    is_narrowed = not layout.cause and placement.cpus < case.machine.cpus
    limits_itself = bool(re.search(_TORCH_LAUNCHERS, " ".join(case.seen.command)))
    if env.may_set(OMP_THREADS) and env.may_set(MKL_THREADS) and not limits_itself:
        if sets_places or (misleads and is_one_of_several(case, layout)):
            names.append(OMP_THREADS)
        elif misleads or (is_narrowed and not case.seen.is_x86_64):
            # Off x86-64, PyTorch ignores the mask. It obeys this variable even without MKL.
            names.append(MKL_THREADS)
    if (misleads or is_narrowed) and all(map(env.may_set, POCL.variables)):
        names.append(_POCL_THREADS)  # PoCL ignores the mask.
    return dict.fromkeys(names, str(placement.threads))


def command_line_count(case: Situation, layout: Layout, placement: Placement) -> dict[str, str]:
    """Return TOPOMAP_THREADS for a single worker. Command lines rely on it, pinned or not."""
    env = case.env
    is_new = case.seen.before_start and not case.is_followed and env.may_set(TOPOMAP_THREADS)
    if layout.is_launcher or not (is_new or TOPOMAP_THREADS in env.ours):
        return {}
    return {TOPOMAP_THREADS: str(placement.threads)}


def lowered_counts(case: Situation, placement: Placement, misleads: bool) -> dict[str, str]:
    """Return a lower value for each count that a framework exported and that is too large."""
    most = placement.threads if misleads else len(placement.cpus)
    too_large = (name for name, count in case.env.frameworks.items() if count > most)
    return dict.fromkeys(too_large, str(placement.threads))


def count_conflicts(users: Mapping[str, str], bindings: Sequence[Binding]) -> Iterator[Notice]:
    """Warn of each count of the user's that exceeds a worker's CPUs, or its part of a quota."""
    limits = [(len(each.placement.cpus), "has CPUs") for each in bindings if each.binds]
    limits += [(each.quota, "has room for in the CPU quota") for each in bindings if each.quota]
    if not limits:
        return
    most, what = min(limits)
    for name, count in thread_counts(users).items():
        if count > most:
            effect = f"is more threads than the worker {what} ({most})"
            yield Notice(
                "variable-conflict", f"{name}={quoted(users[name])} {effect}; lower or unset it"
            )
