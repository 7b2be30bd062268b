"""The jobs of workers that topomap starts itself."""

from topomap.binding.job import Job, Request, prepare
from topomap.binding.memory import policy_restorer, set_memory_policy
from topomap.binding.surroundings import before_openmp
from topomap.discovery.source import current_cpus
from topomap.model.errors import BindError
from topomap.model.machine import Machine
from topomap.placement.planner import form_teams, place
from topomap.placement.share import Share


def plan_jobs(machine: Machine, workers: int | None, request: Request) -> list[Job]:
    options = request.options
    if request.near:
        options = options._replace(devices=request.near)
    found = (machine.is_live and before_openmp(current_cpus())) or machine.allowed_cpus
    found |= machine.allowed_cpus
    allowed = request.cpus_to_plan(machine, found)
    doubt = request.doubt(machine)
    jobs = []
    for placement in place(machine, form_teams(machine, workers, options), options, allowed):
        if doubt:
            placement = placement._replace(pci=(), fit="unknown", reason=f"not pinned: {doubt}")
        jobs.append(prepare(machine, Share(placement, not doubt), request, found, set_threads=True))
    first = jobs[0]
    if first.memory and machine.is_live:
        # Tried here, so that a refusal is one warning and not one for each worker.
        restore = policy_restorer()
        try:
            set_memory_policy(first.memory, first.placement.memory_nodes)
        except BindError as error:
            machine.reader.notices.add("memory-policy", str(error))
            jobs = [job._replace(memory=None) for job in jobs]
        restore()
    return jobs


def with_ranks(jobs: list[Job]) -> list[Job]:
    """Add the variables that a launcher would set."""

    def ranked(job: Job) -> Job:
        ranks = {"LOCAL_RANK": str(job.placement.rank), "LOCAL_WORLD_SIZE": str(len(jobs))}
        return job._replace(variables=job.variables | ranks)

    return [ranked(job) for job in jobs]
