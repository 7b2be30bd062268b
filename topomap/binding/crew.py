"""The jobs of workers that topomap starts itself."""

from topomap.binding.job import Job, Request, prepare
from topomap.binding.memory import policy_restorer, set_memory_policy
from topomap.binding.surroundings import before_openmp
from topomap.discovery.source import current_cpus, starting_cpus
from topomap.model.errors import BindError
from topomap.model.machine import Machine
from topomap.placement.planner import form_teams, place
from topomap.placement.share import Share, in_doubt


def plan_jobs(machine: Machine, workers: int | None, request: Request) -> list[Job]:
    options = request.options
    if request.near:
        options = options._replace(devices=request.near)
    found = machine.allowed_cpus
    if machine.is_live and (mask := before_openmp(current_cpus())):
        found = starting_cpus(mask, machine.reader.context.env, machine.reader.hardware)
    allowed = request.cpus_to_plan(machine, found)
    doubt = request.doubt(machine)
    jobs = []
    for placement in place(machine, form_teams(machine, workers, options), options, allowed):
        share = in_doubt(machine, placement, found, doubt) if doubt else Share(placement)
        jobs.append(prepare(machine, share, request, found, set_threads=True))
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
