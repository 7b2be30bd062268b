"""`--priority-cores`: which cores run faster than the rest, and how that is known."""

from collections.abc import Sequence
from typing import NamedTuple

from topomap.discovery.machine import Machine
from topomap.model.cpuset import CpuSet
from topomap.model.errors import Notices
from topomap.placement.values import Placement
from topomap.vendors.xeon import read_priority


class Priority(NamedTuple):
    """The CPUs of the cores that run faster, and a phrase that says how that is known."""

    cpus: CpuSet
    source: str


def priority_cores(machine: Machine) -> Priority:
    """Return the cores that an override file names, or else that the processor's model has."""
    if stated := machine.hints.given.priority:
        cores = (core for core in machine.cores if not core.isdisjoint(stated))
        return Priority(CpuSet().union(*cores), "named in the override file")
    cpus, model = read_priority(machine.source.files.about("cpus"), machine.hardware)
    return Priority(cpus, f"known by the processor's model, {model}")


def explained(
    machine: Machine, placements: Sequence[Placement], notices: Notices
) -> list[Placement]:
    """Return the placements, with priority cores named in the reasons of those that have them.

    Add advice to `notices` if any worker has other cores.
    """
    cpus, source = priority_cores(machine)
    if not all(worker.cpus <= cpus for worker in placements):
        if cpus:
            cause = f"nothing in a package where none of CPUs {cpus} may be used"
        else:
            cause = (
                "nothing: topomap knows of no priority cores on this machine; an override file "
                "can name them"
            )
        notices.add("no-priority-cores", f"--priority-cores changes {cause}")
    result = []
    for worker in placements:
        if worker.cpus <= cpus:
            worker = worker._replace(reason=f"{worker.reason}; priority cores, {source}")
        result.append(worker)
    return result
