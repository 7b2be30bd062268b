"""`load`: opens this machine, or one that a file describes."""

from __future__ import annotations

import os
from collections.abc import Mapping

from topomap.discovery.machine import Machine
from topomap.discovery.selectors.expressions import cpu_set
from topomap.discovery.source import Source, open_live, open_path
from topomap.model.arguments import NumbersOrSelectors
from topomap.model.drivers import Answer
from topomap.model.errors import ParseError, quoted
from topomap.vendors import visibility


def load(
    path: str | os.PathLike[str] | None = None,
    *,
    locality: str | os.PathLike[str] | None = None,
    allowed_cpus: NumbersOrSelectors | None = None,
    env: Mapping[str, str | None] | None = None,
    opencl: bool = True,
    driver_timeout: float | None = None,
) -> Machine:
    """Return this machine, or the one in `path`: a recording, an archive, a folder or hwloc XML.

    `locality` is an override file. `allowed_cpus` replaces the CPUs that plans may use.
    `env` changes the variables that topomap goes by, and a value of None unsets one. With `path`,
    this host's own variables do not count. `opencl=False` never loads an OpenCL driver.
    A driver gets `driver_timeout` seconds to answer.

    >>> import topomap
    >>> machine = topomap.load("example", env={"CUDA_VISIBLE_DEVICES": "6,7"})
    >>> machine.device("cuda:0").name
    'gpu:6'
    """
    source = open_live() if path is None else open_path(os.fspath(path))
    return from_source(source, locality, allowed_cpus, env, opencl, driver_timeout)


def from_source(
    source: Source,
    locality: str | os.PathLike[str] | None = None,
    allowed_cpus: NumbersOrSelectors | None = None,
    env: Mapping[str, str | None] | None = None,
    opencl: bool = True,
    driver_timeout: float | None = None,
) -> Machine:
    """Return the machine of an opened source. The other arguments are those of `load`."""
    changed = {**source.env, **(env or {})}
    variables = {name: value for name, value in changed.items() if value is not None}
    if driver_timeout is None:
        driver_timeout = _seconds(variables.get("TOPOMAP_DRIVER_TIMEOUT") or "10")
    path = os.fspath(locality or "") or source.locality or variables.get("TOPOMAP_LOCALITY")
    source = source._replace(
        env=variables, locality=path, opencl=opencl, driver_timeout=_seconds(driver_timeout)
    )
    machine = Machine(source)
    if allowed_cpus is None:
        return machine
    cpus = cpu_set(machine, allowed_cpus)
    if not cpus & machine.cpus:
        raise ParseError(f"the allowed CPUs '{cpus}' include none that is online ({machine.cpus})")
    return Machine(machine.source._replace(cpus=cpus))


def _seconds(value: str | float) -> float:
    """Return a driver timeout as a number, or raise `ParseError` if it is out of range."""
    try:
        if 0 < float(value) <= 86400:
            return float(value)
    except ValueError:
        pass
    raise ParseError(
        f"the driver timeout {quoted(str(value))} is not a number of seconds above 0 and up to "
        "86400"
    )


def with_opencl(machine: Machine, platforms: object) -> Machine:
    """Return a copy of the machine that uses an OpenCL answer which the caller already has."""
    answers = (Answer("opencl", visibility(machine.env), platforms), *machine.drivers.answers)
    return Machine(machine.source._replace(answers=answers, opencl=True))
