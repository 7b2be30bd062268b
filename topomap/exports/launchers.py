"""Plans and machines in the forms that Slurm, PALS, Open MPI and numactl take."""

import shlex
from collections.abc import Iterable

from topomap.discovery.machine import Machine
from topomap.model.cpuset import CpuSet
from topomap.model.errors import Notices, PlanError
from topomap.placement.values import Plan
from topomap.vendors.base import Vendor


def slurm_option(plan: Plan, memory: str | None, notices: Notices) -> str:
    _only_cpus(plan, memory, notices)
    return "--cpu-bind=mask_cpu:" + ",".join(worker.cpus.to_taskset() for worker in plan)


def pals_option(plan: Plan, memory: str | None, notices: Notices) -> str:
    _only_cpus(plan, memory, notices)
    return "--cpu-bind=list:" + ":".join(str(worker.cpus) for worker in plan)


def _only_cpus(plan: Plan, memory: str | None, notices: Notices) -> None:
    if memory:
        notices.add("left-out", "this format holds only CPUs; for a memory policy, use `run`")
    if any(plan.env):
        message = "this format holds only CPUs; export OMP_PLACES=cores and OMP_PROC_BIND=spread"
        notices.add("left-out", message)


def numactl_lines(plan: Plan, memory: str | None, notices: Notices) -> str:
    lines = []
    for worker in plan:
        line = f"numactl --physcpubind={worker.cpus}"
        if memory and worker.memory_nodes:
            preferred = "preferred-many" if len(worker.memory_nodes) > 1 else "preferred"
            flag = {"bind": "membind", "preferred": preferred}.get(memory, memory)
            line += f" --{flag}={CpuSet(worker.memory_nodes)}"
        env = plan.env[worker.rank] if plan.env else {}
        lines.append(shlex.join(["env", *map("=".join, env.items())]) + f" {line}" if env else line)
    return "\n".join(lines)


def rankfile(plan: Plan, memory: str | None, notices: Notices) -> str:
    """Open MPI counts whole cores, in hwloc's order, leaving out those that a cgroup forbids."""
    machine = plan.machine
    _only_cpus(plan, memory, notices)
    if any(worker.shared for worker in plan):
        raise PlanError("a rankfile gives out whole cores, and there are more workers than cores")
    cores = logical_cores(machine, machine.source.cgroup_cpus)
    if any(core & w.cpus and not core <= w.cpus for w in plan for core in cores):
        notices.add(
            "whole-cores", "a rankfile gives out whole cores, so ranks also get the other threads"
        )
    return "\n".join(f"rank {w.rank}=localhost slot={_numbers(cores, w.cpus)}" for w in plan)


def gres_conf(machine: Machine, notices: Notices) -> str:
    """Slurm wants a device file for each GPU, and logical cores in whole sockets."""
    cores, main = logical_cores(machine, machine.cpus), machine.catalog.vendor
    by_partition = main and main.partitions_have_files
    gpus = (
        machine.device(gpu.parent) if gpu.parent and not by_partition else gpu
        for gpu in machine.catalog.candidates
    )
    lines = []
    for position, gpu in enumerate(dict.fromkeys(gpus)):
        vendor = machine.inventory.vendor_of(gpu)
        if not (file := vendor and gpu.slot and vendor.device_file(gpu.slot)):
            file = (vendor or Vendor).usual_device_file(position)
            message = "device files are not known, so File= assumes PCI order; check it"
            notices.add("device-file-guessed", message)
        line = f"Name=gpu File=/dev/{file}"
        if gpu.locality != "unknown" and gpu.cpus:
            sockets = gpu.cpus.union(*(p for p in machine.packages if p & gpu.cpus))
            line += f" Cores={_numbers(cores, sockets)}"
        if vendor and vendor.gres_flag:
            line += f" Flags={vendor.gres_flag}"
        lines.append(line)
    return "\n".join(lines) or "# no GPU"


def logical_cores(machine: Machine, within: CpuSet) -> list[CpuSet]:
    """The cores in the order of lstopo's `Core L#`: depth first, lowest CPU first at each level."""
    caches = (cache.cpus for cache in machine.caches if cache.level > 1)
    groups = {*machine.packages, *(node.cpus for node in machine.numa_nodes), *caches}
    firsts: dict[int, list[int]] = {}
    for group in sorted(filter(None, groups), key=len, reverse=True):
        for cpu in group:
            firsts.setdefault(cpu, []).append(group.first)
    cores = sorted(machine.cores, key=lambda core: [*firsts.get(core.first, ()), core.first])
    return [core & within for core in cores if core & within]


def _numbers(cores: Iterable[CpuSet], cpus: CpuSet) -> CpuSet:
    return CpuSet(number for number, core in enumerate(cores) if not core.isdisjoint(cpus))
