"""Plans and machines in the forms that Slurm, PALS, Open MPI and numactl take."""

import shlex
from collections.abc import Iterable

from topomap.discovery.machine import Machine
from topomap.model.cpuset import CpuSet
from topomap.model.device import Device
from topomap.model.errors import Notices, PlanError
from topomap.placement.values import Plan
from topomap.vendors.base import Vendor


def slurm_option(plan: Plan, memory: str | None, notices: Notices) -> str:
    """Return the `--cpu-bind` option for `srun`, with a mask for each worker."""
    _warn_that_only_cpus_fit(plan, memory, notices)
    return "--cpu-bind=mask_cpu:" + ",".join(worker.cpus.to_taskset() for worker in plan)


def pals_option(plan: Plan, memory: str | None, notices: Notices) -> str:
    """Return the `--cpu-bind` option for PALS's `mpiexec`, with a list for each worker."""
    _warn_that_only_cpus_fit(plan, memory, notices)
    return "--cpu-bind=list:" + ":".join(str(worker.cpus) for worker in plan)


def _warn_that_only_cpus_fit(plan: Plan, memory: str | None, notices: Notices) -> None:
    if memory:
        notices.add(
            "left-out", "this format holds only CPUs; for a memory policy, use `topomap run`"
        )
    if any(plan.env):
        message = (
            "this format holds only CPUs; for --omp, export OMP_PLACES=cores and "
            "OMP_PROC_BIND=spread"
        )
        notices.add("left-out", message)


def numactl_lines(plan: Plan, memory: str | None, notices: Notices) -> str:
    """Return a `numactl` command for each worker, to put in front of the worker's own."""
    lines = []
    for worker in plan:
        line = f"numactl --physcpubind={worker.cpus}"
        if memory and worker.memory_nodes:
            preferred = "preferred-many" if len(worker.memory_nodes) > 1 else "preferred"
            flag = {"bind": "membind", "preferred": preferred}.get(memory, memory)
            line += f" --{flag}={CpuSet(worker.memory_nodes)}"
        env = plan.env[worker.rank] if plan.env else {}
        if env:
            assignments = shlex.join(f"{name}={value}" for name, value in env.items())
            line = f"env {assignments} {line}"
        lines.append(line)
    return "\n".join(lines)


def rankfile(plan: Plan, memory: str | None, notices: Notices) -> str:
    """Return a rankfile for Open MPI.

    Open MPI counts whole cores, in hwloc's order, leaving out those that a cgroup forbids.
    """
    machine = plan.machine
    _warn_that_only_cpus_fit(plan, memory, notices)
    if any(worker.shared for worker in plan):
        raise PlanError("a rankfile gives out whole cores, and there are more workers than cores")
    cores = logical_cores(machine, machine.source.cgroup_cpus)
    if any(core & worker.cpus and not core <= worker.cpus for worker in plan for core in cores):
        notices.add(
            "whole-cores", "a rankfile gives out whole cores, so ranks also get the other threads"
        )
    return "\n".join(
        f"rank {worker.rank}=localhost slot={_numbers(cores, worker.cpus)}" for worker in plan
    )


def gres_conf(machine: Machine, notices: Notices) -> str:
    """Return the lines of Slurm's gres.conf.

    Slurm wants a device file for each GPU, and its near cores as logical cores in whole sockets.
    """
    cores = logical_cores(machine, machine.cpus)
    lines = []
    for position, gpu in enumerate(_gpus_with_device_files(machine)):
        vendor = machine.inventory.vendor_of(gpu)
        file = vendor.device_file(gpu.slot) if vendor and gpu.slot else None
        if not file:
            file = (vendor or Vendor).usual_device_file(position)
            message = "device files are not known, so File= assumes PCI order; check it"
            notices.add("device-file-guessed", message)
        line = f"Name=gpu File=/dev/{file}"
        if gpu.locality != "unknown" and gpu.cpus:
            sockets = [package for package in machine.packages if package & gpu.cpus]
            line += f" Cores={_numbers(cores, gpu.cpus.union(*sockets))}"
        if vendor and vendor.gres_flag:
            line += f" Flags={vendor.gres_flag}"
        lines.append(line)
    return "\n".join(lines) or "# no GPU"


def _gpus_with_device_files(machine: Machine) -> list[Device]:
    """Return the GPUs. Partitions take their GPU's place only if each has a device file."""
    vendor = machine.catalog.vendor
    candidates = machine.catalog.candidates
    if vendor and vendor.partitions_have_files:
        return list(candidates)
    whole = (machine.device(gpu.parent) if gpu.parent else gpu for gpu in candidates)
    return list(dict.fromkeys(whole))


def logical_cores(machine: Machine, within: CpuSet) -> list[CpuSet]:
    """Return the cores among the CPUs `within`, in the order of lstopo's `Core L#`.

    That order is depth first, with the lowest CPU first at each level.
    """
    caches = (cache.cpus for cache in machine.caches if cache.level > 1)
    groups = {*machine.packages, *(node.cpus for node in machine.numa_nodes), *caches}
    firsts: dict[int, list[int]] = {}  # the lowest CPU of each group around a CPU, outermost first
    for group in sorted(filter(None, groups), key=len, reverse=True):
        for cpu in group:
            firsts.setdefault(cpu, []).append(group.first)
    cores = sorted(machine.cores, key=lambda core: [*firsts.get(core.first, ()), core.first])
    return [core & within for core in cores if core & within]


def _numbers(cores: Iterable[CpuSet], cpus: CpuSet) -> CpuSet:
    """Return the positions of the cores that have any of these CPUs."""
    return CpuSet(number for number, core in enumerate(cores) if not core.isdisjoint(cpus))
