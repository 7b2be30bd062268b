"""What each launcher tells a rank about itself, through its variables."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from topomap.model.cpuset import CpuSet
from topomap.model.errors import ParseError, quoted
from topomap.placement.options import WORKER_LIMIT

Env = Mapping[str, str]


class Launcher:
    """A plain launcher is one row of `LAUNCHERS`. An odd one overrides a method or two."""

    copies_rank = False  # job scripts copy another launcher's rank into its variable
    assigns_gpus = False  # it may give each rank its own GPUs, whatever its own process sees
    starts_launchers = False  # its only rank on a machine is likely to start workers of its own
    starts_training = False  # its ranks take turns at work on the CPU, so they share cores
    job_variables: tuple[str, ...] = ()  # they tell its ranks from those of an outer one

    def __init__(
        self,
        name: str,
        rank_variable: str,
        size_variables: str = "",
        unbind: str = "",
        world: str = "",
    ) -> None:
        """`unbind` is how a user turns its binding off.

        `size_variables` and `world` are names, divided by spaces, of which the first that is set
        counts. They give the number of ranks on this machine, and the rank in the whole job.
        """
        self.name = name
        self.rank_variable = rank_variable
        self.unbind = unbind
        self.world_variables = world.split()
        self._size_variables = size_variables.split()

    def variables(self, env: Env) -> dict[str, str]:
        """Return the variables that say which of this launcher's ranks a process is."""
        names = (self.rank_variable, *self._size_variables, *self.job_variables)
        if self.rank_variable not in env:
            return {}
        return {name: env[name] for name in names if name in env}

    def started(self, env: Env) -> bool:
        """Whether this process is one of its ranks. Scripts say "not distributed" with -1."""
        return env.get(self.rank_variable, "").strip() not in ("", "-1")

    def size(self, env: Env) -> int | None:
        """Return the number of ranks on this machine, if the launcher says."""
        return next((_number(env, name) for name in self._size_variables if env.get(name)), None)

    def likely_size(self, env: Env) -> int | None:
        """Return a guess at the size, for options that cannot work without one."""
        return None

    def says_bound(self, env: Env) -> bool:
        """Whether it says that it gave this rank a mask of its own."""
        return False

    def masks(self, env: Env) -> list[CpuSet]:
        """Return the masks that the launcher says it gave its ranks, in their order."""
        return []

    def gpus_per_rank(self, env: Env) -> int | None:
        """Return how many GPUs the launcher was asked to give each rank."""
        return None

    def gpus_here(self, env: Env) -> int | None:
        """Return how many GPUs the ranks on this machine have between them."""
        return None

    def imitator(self, env: Env) -> str | None:
        """Return the name of a framework that has set the variable, and chooses GPUs its way."""
        return None


class Torchrun(Launcher):
    copies_rank = starts_training = True
    job_variables = ("TORCHELASTIC_RUN_ID",)

    def imitator(self, env: Env) -> str | None:
        return "Lightning" if "NODE_RANK" in env and self.size(env) is None else None


class Horovod(Launcher):
    starts_training = True


class OpenMpi(Launcher):
    def says_bound(self, env: Env) -> bool:
        return env.get("OMPI_MCA_orte_bound_at_launch") == "1"


class Hydra(Launcher):
    def started(self, env: Env) -> bool:
        """A Flux that Hydra started passes Hydra's variables on, but replaces those of PMI."""
        is_flux_task = (
            "FLUX_TASK_LOCAL_ID" in env
            and env.get("PMI_RANK") == env.get("FLUX_TASK_RANK")
            and env.get("PMI_SIZE") == env.get("FLUX_JOB_SIZE")
        )
        return super().started(env) and not is_flux_task


class IntelMpi(Hydra):
    def started(self, env: Env) -> bool:
        return super().started(env) and any(name.startswith("I_MPI_") for name in env)


class Pals(Launcher):
    def started(self, env: Env) -> bool:
        """On a Cray, srun sets these variables too, and gives JOB.STEP where PALS has a UUID."""
        is_slurms_rank = env.get(self.rank_variable) == env.get(_SLURM.rank_variable)
        looks_like_pals = "PALS_LOCAL_SIZE" in env or "-" in env.get("PALS_APID", "")
        by_srun = _SLURM.started(env) and is_slurms_rank and not looks_like_pals
        return super().started(env) and not by_srun


class Flux(Launcher):
    def size(self, env: Env) -> int | None:
        nodes = env.get("FLUX_JOB_NNODES")
        if nodes and nodes == env.get("FLUX_JOB_SIZE"):
            return 1
        return _number(env, "FLUX_JOB_SIZE") if nodes == "1" else None

    def likely_size(self, env: Env) -> int | None:
        tasks, nodes = (env.get(f"FLUX_JOB_{name}", "") for name in ("SIZE", "NNODES"))
        if not all(re.fullmatch("[1-9][0-9]{0,8}", count) for count in (tasks, nodes)):
            return None
        per_node, rest = divmod(int(tasks), int(nodes))
        fits = _number(env, self.rank_variable) < per_node <= WORKER_LIMIT
        return per_node if fits and not rest else None


class Slurm(Launcher):
    assigns_gpus = starts_launchers = True
    job_variables = ("SLURM_STEP_ID",)
    _SPECIAL_STEPS = 0xFFFFFFF0  # from here up: the batch script, and salloc's interactive shell

    def started(self, env: Env) -> bool:
        step = env.get("SLURM_STEP_ID", "0")
        in_step = step.isdecimal() and int(step) < self._SPECIAL_STEPS
        return super().started(env) and in_step and bool(env.get("SLURM_STEP_TASKS_PER_NODE"))

    def size(self, env: Env) -> int:
        """Return this node's entry in a list such as `2(x3),1`."""
        counts = env["SLURM_STEP_TASKS_PER_NODE"]
        node = _number(env, "SLURM_NODEID") if "SLURM_NODEID" in env else 0
        for item in counts.split(","):
            if not (match := re.fullmatch(r"\s*(\d{1,4})(?:\(x(\d{1,9})\))?\s*", item)):
                break
            node -= int(match[2] or 1)
            if node < 0:
                return int(match[1])
        raise ParseError(f"SLURM_STEP_TASKS_PER_NODE={quoted(counts)} has no entry for this node")

    def says_bound(self, env: Env) -> bool:
        return len(set(self.masks(env))) > 1  # it often gives all its tasks the same one

    def masks(self, env: Env) -> list[CpuSet]:
        listed = env.get("SLURM_CPU_BIND_LIST") or env.get("SLURM_CPU_BIND", "").partition(":")[2]
        masks = []
        for entry in filter(str.strip, listed.split(",")):
            mask, _, times = entry.partition("*")  # "0xff*4" is the same mask four times.
            masks += [CpuSet.from_mask(mask)] * (int(times[:4]) if times.isdecimal() else 1)
        return masks

    def gpus_per_rank(self, env: Env) -> int | None:
        """Read `cpu=4,gres/gpu:a100=2` or, up to Slurm 23.02, `a100:2`."""
        tres = re.findall(
            r"gres[/:]gpu(?::[^,=]+?)?[:=]([0-9]{1,6})(?=,|$)", env.get("SLURM_TRES_PER_TASK", "")
        )
        older = re.findall(r"(?:^|[,:=])([0-9]{1,6})(?=,|$)", env.get("SLURM_GPUS_PER_TASK", ""))
        return sum(map(int, tres or older)) or None

    def gpus_here(self, env: Env) -> int | None:
        """Return the number of the step's GPUs, however they are bound to its tasks."""
        count = env.get("SLURM_GPUS_ON_NODE", "").strip()
        return int(count) if re.fullmatch("[1-9][0-9]{0,5}", count) else None


def _mvapich(prefix: str) -> Launcher:
    """MVAPICH2's variables start with MV2, and those of later releases with MVP."""
    world = f"{prefix}_COMM_WORLD"
    return Launcher(
        "MVAPICH",
        f"{world}_LOCAL_RANK",
        size_variables=f"{world}_LOCAL_SIZE",
        unbind=f"{prefix}_ENABLE_AFFINITY=0",
        world=f"{world}_RANK",
    )


def _hydra(kind: type[Hydra], name: str, unbind: str) -> Launcher:
    return kind(
        name,
        "MPI_LOCALRANKID",
        size_variables="MPI_LOCALNRANKS",
        unbind=unbind,
        world="PMI_RANK PMI_ID",
    )


def _pals(rank_variable: str, world: str) -> Launcher:
    return Pals(
        "Cray PALS",
        rank_variable,
        size_variables="PALS_LOCAL_SIZE PMI_LOCAL_SIZE",
        unbind="mpiexec --cpu-bind none",
        world=world,
    )


_SLURM = Slurm("Slurm", "SLURM_LOCALID", unbind="srun --cpu-bind=none", world="SLURM_PROCID")
# Innermost first: a launcher that another one started inherits that one's variables.
LAUNCHERS = [
    # DeepSpeed sets torchrun's rank, and LOCAL_SIZE.
    Torchrun("torchrun", "LOCAL_RANK", size_variables="LOCAL_WORLD_SIZE LOCAL_SIZE", world="RANK"),
    Horovod(
        "Horovod", "HOROVOD_LOCAL_RANK", size_variables="HOROVOD_LOCAL_SIZE", world="HOROVOD_RANK"
    ),
    OpenMpi(
        "Open MPI",
        "OMPI_COMM_WORLD_LOCAL_RANK",
        size_variables="OMPI_COMM_WORLD_LOCAL_SIZE",
        unbind="mpirun --bind-to none",
        world="OMPI_COMM_WORLD_RANK",
    ),
    _mvapich("MVP"),  # Its mpiexec is Hydra, and sets MPICH's variables too.
    _mvapich("MV2"),
    _hydra(IntelMpi, "Intel MPI", unbind="I_MPI_PIN=0"),
    _hydra(Hydra, "MPICH", unbind="mpiexec -bind-to none"),
    _pals("PALS_LOCAL_RANKID", world="PALS_RANKID"),
    _pals("PMI_LOCAL_RANK", world="PMI_RANK"),
    # Flux's default gives every task all the job's cores. With "off", the job may leave those.
    Flux(
        "Flux", "FLUX_TASK_LOCAL_ID", unbind="flux run -o cpu-affinity=on", world="FLUX_TASK_RANK"
    ),
    _SLURM,
]


class Rank(NamedTuple):
    """A worker's number among those on its machine, and what is known of its launcher."""

    rank: int
    size: int | None  # None where the launcher does not say
    launcher: Launcher | None = None  # None where the caller gave the rank
    bound: bool = False  # the launcher gave this rank a mask of its own
    same_gpus: bool = False  # the launcher is known to see the GPUs that this rank sees
    masks: Mapping[int, CpuSet] = {}  # those that the launcher gave its ranks, as far as known


def rank_variables() -> list[str]:
    return [launcher.rank_variable for launcher in LAUNCHERS]


def launcher_variables(env: Env) -> dict[str, str]:
    """Return every launcher's variables that say which of its ranks a process is."""
    return {k: value for launcher in LAUNCHERS for k, value in launcher.variables(env).items()}


def read_rank(env: Env, used: Env | None = None) -> Rank | None:
    """Return the process's rank among those on this machine, with the size from the same launcher.

    A launcher whose variables are those in `used` is passed over. Raises ParseError if the
    innermost launcher's variables make no sense.
    """
    ranks = _ranks(env, used or {})
    return _telling_rank(ranks, env) if ranks else None


def _telling_rank(ranks: Sequence[Rank], env: Env) -> Rank:
    """Return the innermost rank that tells this process from its neighbours."""
    inner, *outer = ranks
    launcher = inner.launcher
    assert launcher
    # A script may have copied an outer launcher's rank, but not the size.
    copied = [other for other in outer if other.rank == inner.rank]
    if inner.size is None and launcher.copies_rank and copied:
        return copied[0]
    # Each of an outer launcher's ranks may be an inner one's only rank, or be told LOCAL_RANK=0.
    several = [other for other in outer if other.size != 1]
    by_script = launcher.copies_rank and env.keys().isdisjoint(launcher.job_variables)
    is_constant = by_script and inner.size is None
    if several and inner.rank == 0 and (inner.size == 1 or is_constant):
        return _telling_rank(outer, env)
    return inner


def world_rank(env: Env) -> int | None:
    """Return the rank in the whole job, from any launcher that agrees on the local rank."""
    try:
        ranks = _ranks(env, {})
    except ParseError:
        return None
    if not ranks:
        return None
    local = _telling_rank(ranks, env)
    for other in ranks:
        if other.launcher and other.rank == local.rank and other.size in (None, local.size):
            for name in other.launcher.world_variables:
                if re.fullmatch("[0-9]{1,9}", text := env.get(name, "").strip()):
                    return int(text)
    return None


def _ranks(env: Env, used: Env) -> list[Rank]:
    """Return each launcher's rank, innermost first. Only that one has to be readable."""
    ranks: list[Rank] = []
    for launcher in LAUNCHERS:
        if not launcher.started(env) or launcher.variables(env) == launcher.variables(used):
            continue
        try:
            ranks.append(_rank_of(launcher, env))
        except ParseError:
            if not ranks:
                raise
    return ranks


def _rank_of(launcher: Launcher, env: Env) -> Rank:
    size = launcher.size(env)
    rank = _number(env, launcher.rank_variable)
    if size is not None and rank >= size:
        raise ParseError(
            f"{launcher.rank_variable}={rank}, but {launcher.name} started only {size} rank(s) on "
            "this machine"
        )
    return Rank(rank, size, launcher)


def _number(env: Env, name: str) -> int:
    text = env.get(name, "").strip()
    if not re.fullmatch(r"[0-9]{1,6}", text) or int(text) > WORKER_LIMIT:
        raise ParseError(f"{name}={quoted(text)} is not a number from 0 to {WORKER_LIMIT}")
    return int(text)
