"""Reads a process's local rank, and the number of ranks on its machine, from its launcher."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from topomap.model.cpuset import CpuSet
from topomap.model.errors import ParseError, quoted
from topomap.placement.values import WORKER_LIMIT


class Launcher(NamedTuple):
    name: str
    rank_variable: str
    size_variables: tuple[str, ...]
    unbind_flag: str


_PALS = ("PALS_LOCAL_SIZE", "PMI_LOCAL_SIZE")
# Innermost first: a launcher that another one started inherits that one's variables.
LAUNCHERS = (
    # DeepSpeed's launcher calls the size LOCAL_SIZE.
    Launcher("torchrun", "LOCAL_RANK", ("LOCAL_WORLD_SIZE", "LOCAL_SIZE"), ""),
    Launcher(
        "Open MPI",
        "OMPI_COMM_WORLD_LOCAL_RANK",
        ("OMPI_COMM_WORLD_LOCAL_SIZE",),
        "mpirun --bind-to none",
    ),
    Launcher("MPICH", "MPI_LOCALRANKID", ("MPI_LOCALNRANKS",), "mpiexec -bind-to none"),
    Launcher(
        "MVAPICH",
        "MV2_COMM_WORLD_LOCAL_RANK",
        ("MV2_COMM_WORLD_LOCAL_SIZE",),
        "MV2_ENABLE_AFFINITY=0",
    ),
    Launcher("Cray PALS", "PALS_LOCAL_RANKID", _PALS, "mpiexec --cpu-bind none"),
    Launcher("Cray PALS", "PMI_LOCAL_RANK", _PALS, "mpiexec --cpu-bind none"),
    Launcher("Flux", "FLUX_TASK_LOCAL_ID", (), "flux run -o cpu-affinity=off"),
    Launcher("Slurm", "SLURM_LOCALID", (), "srun --cpu-bind=none"),
)
_SLURM_SPECIAL_STEPS = 0xFFFFFFF0  # the batch script, and salloc's interactive shell


class Rank(NamedTuple):
    rank: int
    size: int | None  # None where the launcher does not say
    launcher: Launcher | None = None  # None where the caller gave the rank


def read_rank(env: Mapping[str, str]) -> Rank | None:
    """Rank and size, both from one launcher."""
    ranks = _ranks(env)
    first = next(ranks, None)
    if first and first.size is None and first.launcher == LAUNCHERS[0]:
        # Job scripts copy a launcher's rank into LOCAL_RANK; that launcher knows the size.
        first = next((other for other in ranks if other.rank == first.rank), first)
    return first


def _ranks(env: Mapping[str, str]) -> Iterator[Rank]:
    for launcher in LAUNCHERS:
        # LOCAL_RANK=-1 is how training scripts say "not distributed".
        if env.get(launcher.rank_variable, "").strip() in ("", "-1"):
            continue
        if launcher.name == "Slurm":
            if (size := _slurm_size(env)) is None:
                continue
        elif launcher.name == "Flux":
            size = _number(env, "FLUX_JOB_SIZE") if env.get("FLUX_JOB_NNODES") == "1" else None
        else:
            size = next(
                (_number(env, name) for name in launcher.size_variables if env.get(name)), None
            )
        rank = _number(env, launcher.rank_variable)
        if size is not None and rank >= size:
            raise ParseError(
                f"{launcher.rank_variable}={rank}, but {launcher.name} started {size} here"
            )
        yield Rank(rank, size, launcher)


def _number(env: Mapping[str, str], name: str) -> int:
    text = env.get(name, "").strip()
    if not re.fullmatch(r"[0-9]{1,6}", text) or int(text) > WORKER_LIMIT:
        raise ParseError(f"{name}={quoted(text)} is not a number from 0 to {WORKER_LIMIT}")
    return int(text)


def _slurm_size(env: Mapping[str, str]) -> int | None:
    """This node's entry in a list such as `2(x3),1`, or None outside a step."""
    counts, step = env.get("SLURM_STEP_TASKS_PER_NODE"), env.get("SLURM_STEP_ID", "0")
    if not counts or not step.isdecimal() or int(step) >= _SLURM_SPECIAL_STEPS:
        return None
    node = _number(env, "SLURM_NODEID") if "SLURM_NODEID" in env else 0
    for item in counts.split(","):
        if not (match := re.fullmatch(r"\s*(\d{1,4})(?:\(x(\d{1,9})\))?\s*", item)):
            break
        node -= int(match[2] or 1)
        if node < 0:
            return int(match[1])
    raise ParseError(f"SLURM_STEP_TASKS_PER_NODE={quoted(counts)} has no entry for this node")


def marked_as_bound(launcher: Launcher, env: Mapping[str, str]) -> bool:
    """Whether the launcher says that it gave this rank a mask of its own."""
    if launcher.name == "Slurm":
        return len(slurm_masks(env)) > 1
    return launcher.name == "Open MPI" and env.get("OMPI_MCA_orte_bound_at_launch") == "1"


def slurm_masks(env: Mapping[str, str]) -> set[CpuSet]:
    """The different masks of a step's tasks. Slurm often gives them all the same one."""
    listed = env.get("SLURM_CPU_BIND_LIST") or env.get("SLURM_CPU_BIND", "").partition(":")[2]
    entries = (entry.partition("*")[0] for entry in listed.split(","))
    return {CpuSet.from_mask(entry) for entry in entries if entry.strip()}
