"""Fills in a site's defaults for whatever the caller leaves unsaid, as far as they can be met."""

from collections.abc import Callable, Mapping
from typing import TypeVar

from topomap.decision.request import Decision, Observation, Request
from topomap.discovery.machine import Machine
from topomap.environ.ownership import Environment, is_disabled
from topomap.environ.site_defaults import VARIABLE, Default, read_defaults
from topomap.model.cpuset import CpuSet
from topomap.model.errors import Notices, ParseError, PlanError, SelectorError
from topomap.placement.options import OPTIONS, reset
from topomap.placement.usable import reserved_cpus

T = TypeVar("T")
Entry = Callable[[Machine, Observation, Request], Decision]  # one of the functions in entries/
_UNMET = (ParseError, PlanError, SelectorError)


def decide_with_defaults(
    entry: Entry, machine: Machine, process: Observation, request: Request
) -> Decision:
    """Call an entry with the site's defaults filled in. One that cannot be met costs a warning."""
    env = Environment(process.env)
    if process.has_policy and not env.state.has_policy:  # The user set it, as with numactl.
        request = request._replace(stated=request.stated | {"memory", "memory_nodes"})
    ignored = Notices()
    decision = with_site_defaults(
        machine,
        env,
        request,
        attempt=lambda filled: entry(machine, process, filled),
        found=process.found,
        notices=ignored,
    )
    if is_disabled(process.env):
        return decision
    return decision._replace(warnings=Notices(ignored, decision.warnings))


def with_site_defaults(
    machine: Machine,
    env: Environment,
    request: Request,
    *,
    attempt: Callable[[Request], T],
    found: CpuSet,
    notices: Notices,
) -> T:
    """Return the result of `attempt` for the request, with as many defaults as can be met.

    `found` is the mask that the process plans from.
    """
    if request.job_defaults is not None:
        request, defaults = _take_out(request, request.job_defaults)
    else:
        site, faults = read_defaults(env.variables.get(VARIABLE, ""))
        request, defaults = _unsaid(request, site)
        for fault in faults:
            notices.add("variable-ignored", f"part of {VARIABLE} is ignored: {fault}")
    if not defaults:
        return attempt(request)

    first_found = env.first_found(found)
    try:
        return attempt(_filled(machine, first_found, request, defaults))
    except _UNMET:
        result = attempt(request)  # If this raises too, the fault is the caller's.
    met: dict[str, Default] = {}
    for keyword, default in defaults.items():
        try:
            result = attempt(_filled(machine, first_found, request, met | {keyword: default}))
            met[keyword] = default
        except _UNMET as error:
            notices.add("variable-ignored", f"{default.text} in {VARIABLE} is ignored: {error}")
    return result


def _filled(
    machine: Machine, first_found: CpuSet, request: Request, defaults: Mapping[str, Default]
) -> Request:
    """Return the request with some defaults in it."""
    request = request.with_values({name: default.value for name, default in defaults.items()})
    if "reserve" in defaults:
        # The reserved CPUs are counted from the mask first found. Counted from a worker's share,
        # "1/l3" would take another core at each level of a job.
        allowed = machine.source.cgroup_cpus
        if not request.options["rebind"]:
            allowed &= first_found
        reserved = reserved_cpus(machine, allowed or first_found, request.options)
        request = request.with_values({"reserve": reserved})
    return request._replace(defaults={name: default.text for name, default in defaults.items()})


def _take_out(request: Request, flags: Mapping[str, str]) -> tuple[Request, dict[str, Default]]:
    """Split a request into what its caller gave, and the options that these flags have set."""
    values: Mapping[str, object] = request.options
    defaults = {keyword: Default(values[keyword], flag) for keyword, flag in flags.items()}
    return request._replace(options=reset(request.options, defaults)), defaults


def _unsaid(request: Request, site: Mapping[str, Default]) -> tuple[Request, dict[str, Default]]:
    """Return the request, and the site's defaults that its caller has not overridden.

    The request's `stated` then holds only the options that do override a default.
    """
    values: Mapping[str, object] = request.options
    overridden = set()
    for keyword, option in OPTIONS.items():
        if keyword in request.stated or values[keyword] != option.default:
            overridden.add(keyword)
            if option.rival:
                overridden.add(option.rival)
            if option.turns_off and not values[keyword]:
                overridden.add(option.turns_off)
    unsaid = {keyword: default for keyword, default in site.items() if keyword not in overridden}
    return request._replace(stated=frozenset(overridden & site.keys())), unsaid
