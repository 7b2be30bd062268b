"""The cores, and the threads of each, that a plan may use."""

import re
from itertools import islice

from topomap.discovery.machine import Machine
from topomap.discovery.selectors.expressions import cpu_set
from topomap.model.cpuset import CpuSet
from topomap.model.errors import PlanError, quoted
from topomap.placement.cores import ordered_cores
from topomap.placement.options import Options, check_count


def usable_cores(
    machine: Machine, allowed: CpuSet, options: Options, isolated: bool = False
) -> list[CpuSet]:
    if not allowed:
        raise PlanError(f"none of the online CPUs ({machine.cpus}) is allowed")
    check_count("threads per core", threads := options["threads_per_core"])
    if not options["smt"] and (threads := threads or 1) > 1:
        raise PlanError(f"--no-smt and --threads-per-core {threads} disagree")
    if not (usable := _unreserved(machine, allowed, options, isolated)):
        raise PlanError(f"none of the allowed CPUs ({allowed}) belongs to a P core")
    if options["reserve"] is not None:
        reserved = reserved_cpus(machine, usable, options, isolated)
        if threads == 1:  # Each thread gets a whole core, so a reserved CPU's sibling stays idle.
            reserved = reserved.union(*(core for core in machine.cores if core & reserved))
        if not (usable := usable - reserved):
            raise PlanError(
                f"reserving {options['reserve']} leaves none of the allowed CPUs ({allowed})"
            )
    cores = ordered_cores(machine, usable)
    return [CpuSet(islice(core, threads)) for core in cores] if threads else cores


def _unreserved(machine: Machine, allowed: CpuSet, options: Options, isolated: bool) -> CpuSet:
    """The CPUs that may be used, before any are reserved."""
    if not (isolated or options["isolated"]):
        allowed = allowed - machine.isolated_cpus or allowed
    if options["priority_cores"]:
        from topomap.placement.priority import priority_cores

        # A package that has none keeps its others, so that its GPUs' workers stay near.
        fast = allowed & priority_cores(machine).cpus
        packages = (each for each in machine.packages or [allowed] if each & fast)
        allowed = allowed - CpuSet().union(*packages) | fast
    return allowed - machine.efficiency_cpus if options["p_cores"] else allowed


def reserved_cpus(
    machine: Machine, allowed: CpuSet, options: Options, isolated: bool = False
) -> CpuSet:
    """What `--reserve` names, where it counts among `allowed`."""
    if isinstance(given := options["reserve"], int):
        raise PlanError(f"reserve={given} is ambiguous: write '{given}' or '{given}/l3'")
    if not (match := re.fullmatch(r"\s*(\d{1,6})\s*/\s*(\w+)\s*", str(given).lower())):
        return cpu_set(machine, given or ())
    nodes = [node.cpus for node in machine.numa_nodes]
    # Where a machine has none of a level, its nodes stand in.
    levels = {
        "l3": machine.hardware.l3 or nodes,
        "numa": nodes,
        "package": machine.packages or nodes,
    }
    if match[2] not in levels:
        raise PlanError(f"cores are reserved by l3, numa or package, not by {quoted(match[2])}")
    cores = ordered_cores(machine, _unreserved(machine, allowed, options, isolated))
    inside = ([core for core in cores if not core.isdisjoint(group)] for group in levels[match[2]])
    return CpuSet().union(*(core for members in inside for core in members[: int(match[1])]))
