"""The cores, and the threads of each, that a plan may use."""

import re
from itertools import islice

from topomap.discovery.machine import Machine
from topomap.discovery.selectors.expressions import cpu_set
from topomap.model.cpuset import CpuSet
from topomap.model.errors import PlanError, quoted
from topomap.placement.cores import ordered_cores
from topomap.placement.options import Options, check_count
from topomap.placement.priority import priority_cores


def usable_cores(
    machine: Machine, allowed: CpuSet, options: Options, isolated: bool = False
) -> list[CpuSet]:
    """Return the usable threads of each core that the options leave among the allowed CPUs.

    With `isolated`, the CPUs of `isolcpus` are usable whatever the options say.
    """
    if not allowed:
        raise PlanError(f"none of the online CPUs ({machine.cpus}) is allowed")
    threads = _threads_per_core(options)
    usable = _before_reserving(machine, allowed, options, isolated)
    if not usable:
        raise PlanError(f"none of the allowed CPUs ({allowed}) belongs to a P core")
    if options["reserve"] is not None:
        reserved = reserved_cpus(machine, usable, options, isolated)
        if threads == 1:  # Each thread gets a whole core, so a reserved CPU's sibling stays idle.
            reserved = reserved.union(*(core for core in machine.cores if core & reserved))
        usable -= reserved
        if not usable:
            raise PlanError(
                f"reserving {options['reserve']} leaves none of the allowed CPUs ({allowed})"
            )
    cores = ordered_cores(machine, usable)
    return [CpuSet(islice(core, threads)) for core in cores] if threads else cores


def _threads_per_core(options: Options) -> int | None:
    """Return how many threads of each core may be used, or None for all of them."""
    threads = options["threads_per_core"]
    check_count("threads per core", threads)
    if options["smt"]:
        return threads
    if threads and threads > 1:
        raise PlanError(f"--no-smt and --threads-per-core {threads} disagree")
    return 1


def _before_reserving(
    machine: Machine, allowed: CpuSet, options: Options, isolated: bool
) -> CpuSet:
    """Return the CPUs that may be used, before any are reserved."""
    if not (isolated or options["isolated"]):
        allowed = (allowed - machine.isolated_cpus) or allowed
    if options["priority_cores"]:
        # A package without priority cores keeps all its cores, so that its GPUs' workers stay near.
        fast = allowed & priority_cores(machine).cpus
        packages = machine.packages or [allowed]
        with_fast_cores = CpuSet().union(*(package for package in packages if package & fast))
        allowed = (allowed - with_fast_cores) | fast
    return allowed - machine.efficiency_cpus if options["p_cores"] else allowed


def reserved_cpus(
    machine: Machine, allowed: CpuSet, options: Options, isolated: bool = False
) -> CpuSet:
    """Return the CPUs that `--reserve` names. A count, as in `1/l3`, is taken from `allowed`."""
    given = options["reserve"]
    if isinstance(given, int):
        raise PlanError(
            f"reserve={given} is ambiguous: write '{given}' for CPU {given}, or '{given}/l3' for "
            "that many cores of each L3"
        )
    match = re.fullmatch(r"\s*(\d{1,6})\s*/\s*(\w+)\s*", str(given).lower())
    if not match:
        return cpu_set(machine, given or ())
    count = int(match[1])
    level = match[2]
    nodes = [node.cpus for node in machine.numa_nodes]
    # Where a machine has none of a level, its nodes stand in.
    levels = {
        "l3": machine.hardware.l3 or nodes,
        "numa": nodes,
        "package": machine.packages or nodes,
    }
    if level not in levels:
        raise PlanError(f"cores are reserved by l3, numa or package, not by {quoted(level)}")
    cores = ordered_cores(machine, _before_reserving(machine, allowed, options, isolated))
    reserved = []
    for group in levels[level]:
        members = [core for core in cores if not core.isdisjoint(group)]
        reserved += members[:count]
    return CpuSet().union(*reserved)
