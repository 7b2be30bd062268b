"""The ranks of a whole job, for each way in which they can come by their GPUs."""

import topomap
from tests.decision.jobs import RUN, Followed, Program
from tests.helpers import SERVER, load_once
from topomap.model.drivers import Slot


def server(allowed=None):
    """Return the 8-GPU server, where a job may use the CPUs near the `allowed` selectors."""
    machine = load_once(SERVER)
    return topomap.Machine(machine.source._replace(cpus=machine.cpus_near(*allowed or ["all"])))


def torchrun(machine, rank, size, **request):
    """Return one of torchrun's ranks, after `run` has bound it."""
    return Program(machine).rank(rank, size).bind({"launcher_env": machine.env}, **RUN, **request)


def naming(machine, gpus, **options):
    """Return ranks that each name their GPU with --near."""
    return [
        torchrun(machine, rank, len(gpus), near=f"cuda:{gpu}", **options)
        for rank, gpu in enumerate(gpus)
    ]


def selecting(machine, gpus, **options):
    """Return the ranks of a followed job, after each has selected its GPU."""
    job = Followed(Program(machine), **options)
    names = [machine.catalog.visible[gpu].name[4:] for gpu in gpus]
    return [job.selects(gpu, process=job.rank(n, len(gpus))) for n, gpu in enumerate(names)]


def tasks(machine, gpus, *, withheld=False, counted=False, **options):
    """Slurm's tasks, each shown one GPU by its variable, or by what its cgroup lets it open."""
    ranks, visible = [], machine.catalog.visible
    for rank, gpu in enumerate(gpus):
        env = {"SLURM_LOCALID": str(rank), "SLURM_STEP_TASKS_PER_NODE": str(len(gpus))}
        env |= {"SLURM_GPUS_ON_NODE": str(len(set(gpus)))} if counted else {}
        env["CUDA_VISIBLE_DEVICES"] = "0" if withheld else visible[gpu].name[4:]
        others = frozenset(Slot(g.pci) for g in machine.gpus if withheld and g != visible[gpu])
        own = topomap.Machine(machine.source._replace(env=env, withheld=others))
        ranks.append(Program(own).bind(**RUN, **options))
    return ranks
