"""`TOPOMAP_OPTIONS`: a site's defaults, for whatever the caller leaves unsaid."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

from topomap.decision.request import PER_WORKER, POLICIES, Request
from topomap.discovery.machine import Machine
from topomap.model.cpuset import CpuSet
from topomap.model.errors import Notices, ParseError, PlanError, SelectorError, quoted
from topomap.placement.options import OPTIONS, Option, check_count
from topomap.placement.usable import reserved_cpus

T = TypeVar("T")
VARIABLE = "TOPOMAP_OPTIONS"
_UNMET = (ParseError, PlanError, SelectorError)

# These would break a program that does not expect them.
_NEVER = ("devices", "pick", "map", "gpus_per_worker", "omp")
_TAKEN = {name: option for name, option in OPTIONS.items() if name not in _NEVER} | {
    "memory": Option(None, "--memory POLICY", "", POLICIES),
    "rebind": Option(False, "--rebind", ""),
}
_KEYWORDS = {option.flag.partition(" ")[0]: name for name, option in _TAKEN.items()}
# These two both set the threads of a core, so giving one overrides a default for the other.
_RIVALS = {"smt": "threads_per_core", "threads_per_core": "smt"}


class Default(NamedTuple):
    value: Any
    text: str  # as a flag


def read_defaults(text: str) -> tuple[dict[str, Default], list[str]]:
    """The defaults by keyword, and what is wrong with the rest. Of two, the later counts."""
    defaults: dict[str, Default] = {}
    faults = []
    try:
        for flag, value in _flags(text):
            try:
                name, default = _default(flag, value)
            except _UNMET as error:
                faults.append(str(error))
            else:
                defaults.pop(_RIVALS.get(name, name), None)
                defaults[name] = default
    except ValueError as error:  # an open quote
        faults.append(f"{quoted(text)} cannot be read: {str(error).lower()}")
    return defaults, faults


def _flags(text: str) -> Iterator[tuple[str, str | None]]:
    """Each flag, with all the words up to the next as its value."""
    import shlex

    groups: list[list[str]] = []
    for word in shlex.split(text.removeprefix("\ufeff")):
        if word.startswith("--") or not groups:
            groups.append(word.split("=", 1))
        else:
            groups[-1].append(word)
    return ((flag.lower(), " ".join(words).strip() if words else None) for flag, *words in groups)


def _default(flag: str, value: str | None) -> tuple[str, Default]:
    if not (name := _KEYWORDS.get(flag)):
        raise ParseError(f"{quoted(flag)} is not one of its options: {', '.join(_KEYWORDS)}")
    default, usage, _, words = _TAKEN[name]
    if (" " in usage) != (value is not None):
        raise ParseError(f"{flag} takes {'a' if value is None else 'no'} value")
    if value is None:
        return name, Default(not default, flag)
    result: Any = value
    if words and (result := value.lower()) not in words:
        raise ParseError(f"{flag} takes {' or '.join(words)}, not {quoted(value)}")
    if usage.endswith(" N"):
        check_count(flag, result := int(value) if re.fullmatch("[0-9]{1,9}", value) else value)
    return name, Default(result, f"{flag} {value!r}" if " " in value else f"{flag} {value}")


def with_site_defaults(
    machine: Machine,
    env: Mapping[str, str],
    found: CpuSet,
    request: Request,
    attempt: Callable[[Request], T],
    notices: Notices,
) -> T:
    """The result of `attempt` for the request with as many of the defaults as can be met.

    `found` is the mask that topomap first found, in this process or an ancestor.
    """
    if request.role == "follower":
        request, defaults = _from_job(request)
    elif text := env.get(VARIABLE, ""):
        site, faults = read_defaults(text)
        request, defaults = _unsaid(request, site)
        for fault in faults:
            notices.add("variable-ignored", f"part of {VARIABLE} is ignored: {fault}")
    else:
        return attempt(request._replace(stated=frozenset()))

    def filled(chosen: Mapping[str, Default]) -> Request:
        values = {name: default.value for name, default in chosen.items()}
        if "reserve" in values:
            # Reckoned from a share, "1/l3" would take another core at each level of a job.
            options = request.with_values(values).options
            is_rebound = request.rebind or "rebind" in values
            allowed = (
                machine.source.cgroup_cpus if is_rebound else found & machine.source.cgroup_cpus
            )
            values["reserve"] = reserved_cpus(machine, allowed or found, options)
        return request.with_values(values)._replace(defaults={k: d.text for k, d in chosen.items()})

    try:
        return attempt(filled(defaults))
    except _UNMET:
        result = attempt(request)  # If this raises too, the fault is the caller's.
    met: dict[str, Default] = {}
    for name, default in defaults.items():
        try:
            result = attempt(filled(met | {name: default}))
            met[name] = default
        except _UNMET as error:
            notices.add("variable-ignored", f"{default.text}, of {VARIABLE}, is ignored: {error}")
    return result


def _values(request: Request) -> dict[str, Any]:
    return {**request.options, "memory": request.memory, "rebind": request.rebind}


def _from_job(request: Request) -> tuple[Request, dict[str, Default]]:
    """Split a follower's request into what its job's caller gave, and the site's defaults.

    The job has already applied the defaults that concern it as a whole. Those for one worker are
    taken out again, since a follower may have to pass over them, or find that they cannot be met.
    """
    assert request.job
    values = _values(request)
    defaults = {
        name: Default(values[name], flag)
        for name, flag in request.job.defaults.items()
        if name in (*PER_WORKER, "memory") and name in _TAKEN
    }
    return request.with_values({name: _TAKEN[name].default for name in defaults}), defaults


def _unsaid(request: Request, site: Mapping[str, Default]) -> tuple[Request, dict[str, Default]]:
    """The request as its caller made it, and the defaults that the caller has not overridden."""
    values = _values(request)
    said = {name for name, option in _TAKEN.items() if values[name] != option.default}
    said |= request.stated
    said |= {_RIVALS[name] for name in said if name in _RIVALS}
    if "memory" in said and not values["memory"]:  # --memory-nodes would bring a policy back.
        said.add("memory_nodes")
    if "nic" in said and not values["nic"]:
        said.add("nics")
    unsaid = {name: default for name, default in site.items() if name not in said}
    return request._replace(stated=frozenset(said & site.keys())), unsaid
