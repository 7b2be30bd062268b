"""How many threads a worker should run, and which libraries have to be told.

Most libraries size their pools by the CPUs of the mask, and need no variable. A variable can also
do harm: joblib and torchrun limit their own workers' threads only if OMP_NUM_THREADS is not set.
So a count is exported only where the mask would mislead.
"""

import re

from topomap.decision.allot import Allotment
from topomap.decision.request import Binding
from topomap.decision.situation import Situation
from topomap.model.thread_libraries import MKL_THREADS, OMP_THREADS, POCL
from topomap.placement.values import Placement

TOPOMAP_THREADS = "TOPOMAP_THREADS"
_POCL_THREADS = POCL.variables[0]  # Every release of PoCL reads this name.
COUNT_NAMES = (TOPOMAP_THREADS, OMP_THREADS, MKL_THREADS, _POCL_THREADS)
# These start their ranks with OMP_NUM_THREADS=1, which any count of topomap's would override.
_TORCH_LAUNCHERS = r"(^|[\s/])(torchrun|torch\.distributed\.(run|launch)|accelerate launch)(\s|$)"


def is_one_of_several(situation: Situation, allotment: Allotment) -> bool:
    """Whether the worker has peers or a slice, or runs inside a worker that has."""
    return allotment.is_share or situation.scope.share is not None


def mask_overstates_threads(placement: Placement, among_others: bool, quota: int | None) -> bool:
    """Whether a thread for each CPU of the mask would be more than the worker's fair part."""
    exceeds_quota = quota is not None and len(placement.cpus) > quota
    return exceeds_quota or (placement.shared and among_others)


def count_variables(
    situation: Situation, allotment: Allotment, binding: Binding, *, sets_places: bool
) -> dict[str, str]:
    """Return the thread counts to export to one worker. Those that the user set are left out.

    `sets_places` says that `--omp` gives OpenMP a place for each core, which needs as many threads.
    """
    # vLLM stops choosing a count for its workers if it finds one, so a followed job gets none.
    if allotment.may_start_workers or situation.is_followed:
        return {}
    env = situation.env
    process = situation.process
    is_narrowed = binding.binds and binding.placement.cpus < situation.machine.cpus
    limits_itself = bool(re.search(_TORCH_LAUNCHERS, " ".join(process.command)))
    names = []
    if env.may_set(OMP_THREADS) and env.may_set(MKL_THREADS) and not limits_itself:
        crowds_others = binding.mask_overstates_threads and is_one_of_several(situation, allotment)
        if sets_places or crowds_others:
            names.append(OMP_THREADS)
        elif binding.mask_overstates_threads or (is_narrowed and not process.is_x86_64):
            # Off x86-64, PyTorch ignores the mask. It obeys this variable even without MKL.
            names.append(MKL_THREADS)
    if (binding.mask_overstates_threads or is_narrowed) and all(map(env.may_set, POCL.variables)):
        names.append(_POCL_THREADS)  # PoCL ignores the mask.
    return dict.fromkeys(names, str(binding.placement.threads))


def command_line_count(situation: Situation, allotment: Allotment, threads: int) -> dict[str, str]:
    """Return TOPOMAP_THREADS for a single worker. Command lines rely on it, pinned or not."""
    env = situation.env
    starts_command = situation.process.before_start and not situation.is_followed
    is_wanted = TOPOMAP_THREADS in env.ours or (starts_command and env.may_set(TOPOMAP_THREADS))
    return {TOPOMAP_THREADS: str(threads)} if is_wanted and not allotment.may_start_workers else {}


def lowered_counts(situation: Situation, binding: Binding) -> dict[str, str]:
    """Return a lower value for each count that a framework exported and that is too large."""
    placement = binding.placement
    most = placement.threads if binding.mask_overstates_threads else len(placement.cpus)
    too_large = (name for name, count in situation.env.frameworks.items() if count > most)
    return dict.fromkeys(too_large, str(placement.threads))
