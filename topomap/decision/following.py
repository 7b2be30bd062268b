"""`--follow`: the binding of a job as a whole, and what its processes are told of it."""

import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from topomap.decision.allot import allot, planner_for
from topomap.decision.decide import decide
from topomap.decision.isolation import isolated
from topomap.decision.layout import lay_out
from topomap.decision.named import find_named
from topomap.decision.request import PER_WORKER, Decision, Hook, Observation, Request
from topomap.decision.situation import find_situation
from topomap.discovery.machine import Machine
from topomap.environ.launchers import launcher_variables
from topomap.environ.ownership import Environment, is_disabled
from topomap.environ.state import FOLLOW, THREADPOOLCTL, Job
from topomap.model.arguments import plain
from topomap.model.errors import Notices, PlanError
from topomap.placement.options import with_defaults
from topomap.placement.values import Placement

_FOR_BOTH = ("widen", "nic", "nics")  # The other options apply only to the job.


def decide_job(machine: Machine, seen: Observation, request: Request, hook: Hook) -> Decision:
    """As `decide`, with the variables that bring in the hook."""
    if request.options["omp"]:
        raise PlanError("--follow pins a worker after OpenMP has loaded, so it cannot take --omp")
    given: dict[str, Any] = dict(request.options)
    own = with_defaults({k: v for k, v in given.items() if k not in PER_WORKER}, "follow")
    memory = request.memory or ("preferred" if given["memory_nodes"] is not None else None)
    whole = Request("job", request.near, own, None, None, memory, request.rebind, request.isolate)
    decision = decide(
        machine, seen, whole._replace(picked=request.picked, defaults=request.defaults)
    )
    job = _job(machine, seen, request, decision)
    # A wrong request must fail now, and not in every worker.
    as_worker = seen._replace(by_multiprocessing=True, found=seen.found | job.cpus)
    trial = follower(job, job.gpus[:1])
    decide(machine, as_worker, trial if job.gpus else trial._replace(role="process", job=None))
    if request.role == "workers":
        decision = decide(machine, seen, request._replace(job=job))
    decision = decision._replace(defaults=tuple(request.defaults.values()), options=request.options)
    if not is_disabled(seen.env):
        if os.pathsep in hook.folder:
            decision.warnings.add(
                "bind-failed",
                "--follow pins nothing on selecting a GPU: PYTHONPATH cannot hold "
                f"{hook.folder}; install topomap in a path without a colon",
            )
            return decision
        paths = seen.env.get("PYTHONPATH", "")
        if paths.split(":")[0] != hook.folder:
            paths = ":".join(filter(None, (hook.folder, paths)))
        library = {THREADPOOLCTL: hook.threadpoolctl} if hook.threadpoolctl else {}
        for binding in decision.bindings:
            binding.variables.update({FOLLOW: job.encode(), "PYTHONPATH": paths, **library})
    started = [each.placement for each in decision.bindings if request.role == "workers"]
    return decision._replace(
        shares=lambda: list(_shares(machine, as_worker, request, job, started))
    )


def follower(job: Job, selected: Iterable[str]) -> Request:
    """The request of a process that has selected some GPUs."""
    return Request("follower", tuple(selected) or None, job.options, memory=job.memory, job=job)


def _job(machine: Machine, seen: Observation, request: Request, decision: Decision) -> Job:
    (binding,) = decision.bindings
    cpus, names = binding.placement.cpus, binding.placement.devices
    gpus = [name for name in names if name.startswith("gpu:")]
    given: dict[str, Any] = dict(request.options)
    options = {name: _for_json(given[name]) for name in (*PER_WORKER, *_FOR_BOTH)}
    # The job's CPUs lack the reserved ones already, and "1/l3" would take more from its workers.
    options |= {"isolated": True, "reserve": given["reserve"] and str(binding.found - cpus)}
    # Workers that topomap starts have cores of their own, whichever GPUs they go on to select.
    options["slice"] = given["slice"] or request.role == "workers"
    is_rank = binding.enclosure and binding.enclosure.rank
    return Job(
        cpus=cpus,
        gpus=tuple(gpus or (gpu.name for gpu in machine.catalog.visible)),
        quota=binding.quota,
        options=with_defaults(options, "follow"),
        memory=request.memory,
        launcher=launcher_variables(seen.env) if is_rank else {},
        warned=tuple(warning.code for warning in decision.warnings),
        pid=seen.pid,
        defaults=request.defaults,
        sharing=binding.enclosure.sharing if binding.enclosure else None,
    )


def _for_json(value: Any) -> object:
    is_list = isinstance(value, Iterable) and not isinstance(value, str)
    return list(map(plain, value)) if is_list else value


def _shares(
    machine: Machine, seen: Observation, request: Request, job: Job, started: Sequence[Placement]
) -> Iterator[Placement]:
    """What a worker would get on selecting each GPU. Those that topomap `started` keep theirs."""
    dealt = {name: worker for worker in reversed(started) for name in worker.devices}
    first = find_situation(machine, seen, follower(job, job.gpus[:1]), Environment(seen.env))
    planner = planner_for(first)
    for gpu in job.gpus:  # A follower's scope and rank do not depend on its GPU.
        if gpu in dealt:
            yield dealt[gpu]
            continue
        own = follower(job, [gpu])
        case = first._replace(request=own, named=find_named(machine, own))
        (placement,) = allot(case, lay_out(case), planner)
        case = case._replace(request=Request(picked=request.picked))
        yield isolated(case, placement, Notices())[0]
