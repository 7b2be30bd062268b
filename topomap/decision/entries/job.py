"""The decision for a followed job as a whole: `run --follow` and `follow()`."""

import os
from collections.abc import Iterable, Mapping

from topomap.decision.entries.follower import (
    decide_for_follower,
    follower_request,
    preview_followers,
)
from topomap.decision.entries.process import decide_for_process
from topomap.decision.entries.steps import (
    bind_one,
    finish,
    lay_out_as_process,
    situation_of_process,
)
from topomap.decision.entries.workers import decide_for_workers
from topomap.decision.peers import Layout
from topomap.decision.request import Decision, Hook, Observation, Request
from topomap.decision.sharing import are_gpus
from topomap.decision.situation import Situation
from topomap.decision.variables import with_variables
from topomap.discovery.machine import Machine
from topomap.environ.launchers import launcher_variables
from topomap.environ.ownership import is_disabled
from topomap.environ.state import FOLLOW, THREADPOOLCTL, Job
from topomap.model.arguments import plain
from topomap.model.errors import PlanError
from topomap.placement.options import Trait, having, policy_of, reset, with_defaults
from topomap.placement.values import Placement


def decide_for_job(
    machine: Machine,
    process: Observation,
    request: Request,
    *,
    hook: Hook,
    starts_workers: bool = False,
) -> Decision:
    """Return the binding of a job, with the variables that have its processes follow their GPUs.

    With `starts_workers`, the bindings are those of the job's workers, which topomap starts.
    """
    if request.options["omp"]:
        raise PlanError("--follow pins a worker after OpenMP has loaded, so it cannot take --omp")
    decision = _bind_whole_job(machine, process, request)
    job = _describe_job(machine, process, request, decision, starts_workers)

    # A wrong request must fail now, and not in every worker.
    worker = process._replace(by_multiprocessing=True, found=process.found | job.cpus)
    if job.gpus:
        decide_for_follower(machine, worker, follower_request(job, job.gpus[:1]), job=job)
    else:
        decide_for_process(machine, worker, Request(options=job.options))

    if starts_workers:
        decision = decide_for_workers(machine, process, request, are_followed=True)
    variables = _hook_variables(process, job, hook, decision)
    # Only the thread counts that are set as the job starts will count as the user's.
    bindings = [
        binding._replace(variables=binding.variables | variables, job_counts=binding.counts)
        for binding in decision.bindings
    ]
    started = [binding.placement for binding in bindings] if starts_workers else []
    decision = decision._replace(
        bindings=bindings, defaults=tuple(request.defaults.values()), options=request.options
    )
    if not _fits_pythonpath(hook):  # Then no worker will follow its GPU.
        return decision
    return decision._replace(shares=lambda: _shares(machine, worker, request, job, started))


def _bind_whole_job(machine: Machine, process: Observation, request: Request) -> Decision:
    options = reset(request.options, having(Trait.PER_WORKER))
    # The job sets no memory policy itself, but has to turn off frameworks that would set another.
    options["memory"] = policy_of(request.options)
    situation, layout = _lay_out(machine, process, request._replace(options=options, size=None))
    allotment, binding, warnings = bind_one(situation, layout, policy=None)
    binding = with_variables(situation, allotment, binding, warnings, adds_switches=True)
    return finish(situation, allotment, [binding._replace(is_job=True)], warnings)


def _lay_out(machine: Machine, process: Observation, request: Request) -> tuple[Situation, Layout]:
    situation = situation_of_process(machine, process, request)
    situation = situation._replace(is_followed=True, takes_every_gpu=not request.near)
    local = situation.rank
    # Followed ranks with the same mask and GPUs are the workers of one job, and each has all of it.
    if local and local.size != 1 and not local.bound and not situation.own_gpus:
        situation = situation._replace(rank=None, is_alone=True)
    situation, layout = lay_out_as_process(situation)
    if layout.cores == "own" and _may_take_spare_cores(situation, layout):
        layout = layout._replace(cores="spare")
    return situation, layout


def _may_take_spare_cores(situation: Situation, layout: Layout) -> bool:
    """Whether the job also gets those cores of its GPUs' packages that are near no GPU."""
    is_bound = situation.rank is not None and situation.rank.bound
    is_confined = is_bound or situation.scope.sliced or not situation.is_alone
    return (
        not layout.why_not_pinned
        and not is_confined
        and bool(layout.gpus)
        and are_gpus(layout.gpus)
    )


def _describe_job(
    machine: Machine,
    process: Observation,
    request: Request,
    decision: Decision,
    starts_workers: bool,
) -> Job:
    """Return what the job's processes are told of it."""
    (binding,) = decision.bindings
    placement = binding.placement
    enclosure = binding.enclosure
    given: Mapping[str, object] = request.options
    for_workers = (*having(Trait.PER_WORKER), *having(Trait.JOB_AND_WORKER))
    options = {name: _for_json(given[name]) for name in for_workers}
    options["isolated"] = True  # The job has isolated CPUs only if it asked for them.
    # The job's CPUs lack the reserved ones already, and "1/l3" would take more from its workers.
    options["reserve"] = given["reserve"] and str(binding.found - placement.cpus)
    if starts_workers:  # Such workers have cores of their own, whichever GPUs they go on to select.
        options["slice"] = True
    gpus = [name for name in placement.devices if name.startswith("gpu:")]
    return Job(
        cpus=placement.cpus,
        gpus=tuple(gpus or (gpu.name for gpu in machine.catalog.visible)),
        quota=binding.quota,
        options=with_defaults(options, "follow"),
        launcher=launcher_variables(process.env) if enclosure and enclosure.rank else {},
        warned=tuple(warning.code for warning in decision.warnings),
        pid=process.pid,
        defaults=request.defaults,
        sharing=enclosure.sharing if enclosure else None,
    )


def _for_json(value: object) -> object:
    """Return a collection, such as a set of nodes, as a list. Other values stay as they are."""
    if isinstance(value, Iterable) and not isinstance(value, str):
        return list(map(plain, value))
    return value


def _fits_pythonpath(hook: Hook) -> bool:
    return os.pathsep not in hook.folder


def _hook_variables(
    process: Observation, job: Job, hook: Hook, decision: Decision
) -> dict[str, str]:
    """Return the variables that load the hook in every Python below. A failure is a warning."""
    if is_disabled(process.env):
        return {}
    if not _fits_pythonpath(hook):
        decision.warnings.add(
            "bind-failed",
            f"--follow cannot pin the workers: PYTHONPATH cannot hold {hook.folder}; install "
            "topomap in a path without a colon",
        )
        return {}
    paths = process.env.get("PYTHONPATH", "")
    if paths.split(":")[0] != hook.folder:
        paths = f"{hook.folder}:{paths}" if paths else hook.folder
    variables = {FOLLOW: job.encode(), "PYTHONPATH": paths}
    if hook.threadpoolctl:
        variables[THREADPOOLCTL] = hook.threadpoolctl
    return variables


def _shares(
    machine: Machine, worker: Observation, request: Request, job: Job, started: list[Placement]
) -> list[Placement]:
    """Return what a worker gets on selecting each GPU. Those that topomap `started` keep theirs."""
    by_gpu = {name: placement for placement in reversed(started) for name in placement.devices}
    others = [gpu for gpu in job.gpus if gpu not in by_gpu]
    previews = preview_followers(machine, worker, job, others, request.picked)
    by_gpu |= zip(others, previews, strict=True)
    return [by_gpu[gpu] for gpu in job.gpus]
