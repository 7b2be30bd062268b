"""`--priority-cores`: which cores run faster than the rest, and how that is known."""

from collections.abc import Sequence
from typing import NamedTuple

from topomap.discovery.machine import Machine
from topomap.model.cpuset import CpuSet
from topomap.model.errors import Notices
from topomap.placement.values import Placement
from topomap.vendors.xeon import read_priority


class Priority(NamedTuple):
    cpus: CpuSet
    source: str


def priority_cores(machine: Machine) -> Priority:
    if stated := machine.hints.given.priority:
        cores = (core for core in machine.cores if not core.isdisjoint(stated))
        return Priority(CpuSet().union(*cores), "named in the override file")
    cpus, model = read_priority(machine.source.files.about("cpus"), machine.hardware)
    return Priority(cpus, f"known by the processor's model, {model}")


def explained(
    machine: Machine, placements: Sequence[Placement], notices: Notices
) -> list[Placement]:
    """The placements with the source in their reasons, and advice if the option did nothing."""
    cpus, source = priority_cores(machine)
    if not all(each.cpus <= cpus for each in placements):
        cause = "nothing: topomap knows of none here; an override file can name them"
        cause = f"nothing in a package where none of CPUs {cpus} may be used" if cpus else cause
        notices.add("no-priority-cores", f"--priority-cores changes {cause}")
    return [
        each._replace(reason=f"{each.reason}; priority cores, {source}")
        if each.cpus <= cpus
        else each
        for each in placements
    ]
