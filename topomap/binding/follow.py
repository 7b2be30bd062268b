"""`follow`: each process takes the share of the GPU that it selects, which hook/ notices."""

import os
import sys
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any, Unpack

from topomap.binding import apply as applying
from topomap.binding.apply import apply, raise_warnings
from topomap.binding.observe import load_for_binding, observe
from topomap.binding.pin import warn
from topomap.binding.targets import selectors_for
from topomap.binding.undo import lock
from topomap.decision.decide import decide, is_disabled
from topomap.decision.job import Job
from topomap.decision.launchers import launcher_variables
from topomap.decision.request import Decision, Observation, Request
from topomap.decision.state import FOLLOW
from topomap.discovery.machine import Machine
from topomap.model.errors import Notices, PlanError, SelectorError, printable
from topomap.placement.options import DEFAULTS, Options, Policy, with_defaults

_HOOK = os.path.join(os.path.dirname(os.path.abspath(__file__)), "hook")
_FOR_WORKERS = ("gpus_per_worker", "cores_per_worker", "smt", "threads_per_core", "memory_nodes")
_FOR_BOTH = ("widen", "nic", "nics")


def follow(
    *, memory: Policy | None = None, strict: bool = False, **options: Unpack[Options]
) -> None:
    """From now on, pin this process and its descendants as they select GPUs through PyTorch.

    Takes the keywords of `plan`, and `memory` and `strict` as `pin` does. Within a job that
    another process already follows, as when a worker runs the script again, the job's terms stay.
    """
    request = Request(options=with_defaults(options, "follow"), memory=memory)
    job = Job.decode(os.environ[FOLLOW]) if os.environ.get(FOLLOW) else None
    if not job or (job.pid == os.getpid() and request != Request()):
        machine, notices = load_for_binding()
        with lock:
            ((binding,), warnings), _ = decide_job(machine, observe(machine), request)
            notices.extend(warnings)
            if strict:
                raise_warnings(notices)
            notices.extend(apply(binding, applying.APPLIER)[1])
        warn(notices, 3)
    from topomap.binding.hook import _topomap_follow

    sys.modules.get("_topomap_follow", _topomap_follow).install()


def decide_job(machine: Machine, state: Observation, request: Request) -> tuple[Decision, Job]:
    """The binding of the job as a whole, with the variables that bring the hook in."""
    if (options := request.options)["omp"]:
        raise PlanError("--follow sets no OpenMP variables, so it cannot take --omp")
    given: dict[str, Any] = dict(options)
    defaults: dict[str, Any] = dict(DEFAULTS)
    whole = with_defaults(given | {name: defaults[name] for name in _FOR_WORKERS}, "follow")
    request = request._replace(follows=True)
    single = request._replace(options=whole, memory=None, starts_workers=False, size=None)
    decision = decide(machine, state, single)
    (binding,) = decision.bindings
    cpus, names = binding.placement.cpus, binding.placement.devices
    gpus = [name for name in names if name.startswith("gpu:")]
    own = {name: _plain(given[name]) for name in (*_FOR_WORKERS, *_FOR_BOTH)}
    own |= {"isolated": True, "reserve": options["reserve"] and str(state.found - cpus)}
    # Ranks that see the same GPUs and CPUs are its workers, as those of an inner launcher are.
    is_rank = binding.holder and binding.holder.rank
    job = Job(
        cpus,
        tuple(gpus or (gpu.name for gpu in machine.catalog.visible)),
        with_defaults(own, "follow"),
        request.memory,
        launcher_variables(state.env) if is_rank else {},
        tuple(warning.code for warning in decision.warnings),
        state.pid,
    )
    # A wrong request must fail now, and not in every worker.
    trial = Request(job.gpus[:1] or None, job.options, memory=job.memory, job=job)
    decide(machine, state, trial if job.gpus else trial._replace(job=None))
    if request.starts_workers:
        decision = decide(machine, state, request)
    if is_disabled(state.env):
        return decision, job
    paths = state.env.get("PYTHONPATH", "")
    paths = paths if paths.split(":")[0] == _HOOK else ":".join(filter(None, (_HOOK, paths)))
    hook = {FOLLOW: job.encode(), "PYTHONPATH": paths}
    bindings = [each._replace(variables=each.variables | hook) for each in decision.bindings]
    return decision._replace(bindings=bindings), job


def _plain(value: object) -> object:
    """As JSON can hold it."""
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else value


def on_select(kind: str, device: Any, selected: list[str]) -> list[str]:
    """Pin this process near `device` and the GPUs in `selected`. Returns what to warn of.

    `kind` is the module of torch that `device` was given to.
    """
    if isinstance(device, str):  # as in "cuda:1"
        kind, _, number = device.partition(":")
        device = int(number) if number.isdecimal() else None
    elif hasattr(device, "type"):
        kind, device = device.type, device.index
    if device is None or device < 0 or kind == "cpu":  # it selects nothing
        return []
    job, (machine, _) = Job.decode(os.environ[FOLLOW]), load_for_binding()
    target = device if kind == "accelerator" else SimpleNamespace(type=kind, index=device)
    (selector,) = map(str, selectors_for(machine, target))
    try:
        gpu = machine.device(selector)
        if doubt := (vendor := machine.inventory.vendor_of(gpu)) and vendor.numbering.doubt:
            raise SelectorError(doubt)
    except SelectorError as error:
        told = "numbering-uncertain" in job.warned
        return [] if told else [printable(f"this process is not pinned: {error}")]
    if gpu.name in selected:
        return []
    selected.append(gpu.name)
    request = Request(tuple(selected), job.options, memory=job.memory, job=job)
    with lock:
        (binding,), warnings = decide(machine, observe(machine), request)
        notices = Notices(warnings, apply(binding, applying.APPLIER)[1])
    return [printable(each.message) for each in notices if each.code not in job.warned]
