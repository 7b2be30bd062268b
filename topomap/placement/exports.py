"""Plans and machines in the forms that Slurm, Open MPI and numactl take."""

from collections.abc import Iterable

from topomap.model.cpuset import CpuSet
from topomap.model.device import Device
from topomap.model.errors import PlanError
from topomap.model.machine import Machine
from topomap.model.parts import NVIDIA
from topomap.model.reader import Slot
from topomap.placement.values import Plan


def slurm_option(plan: Plan) -> str:
    return "--cpu-bind=mask_cpu:" + ",".join(worker.cpus.to_taskset() for worker in plan)


def numactl_lines(plan: Plan, memory: str | None) -> str:
    lines = []
    for worker in plan:
        line = f"numactl --physcpubind={worker.cpus}"
        if memory and worker.memory_nodes:
            preferred = "preferred-many" if len(worker.memory_nodes) > 1 else "preferred"
            flag = {"bind": "membind", "preferred": preferred}.get(memory, memory)
            line += f" --{flag}={CpuSet(worker.memory_nodes)}"
        lines.append(line)
    return "\n".join(lines)


def rankfile(plan: Plan) -> str:
    """Open MPI counts whole cores, in hwloc's order, leaving out those that a cgroup forbids."""
    machine = plan.machine
    if any(worker.shared for worker in plan):
        raise PlanError("a rankfile gives out whole cores, and there are more workers than cores")
    cores = logical_cores(machine, machine.reader.hardware.cgroup.cpus or machine.cpus)
    if any(core & w.cpus and not core <= w.cpus for w in plan for core in cores):
        machine.reader.notices.add(
            "whole-cores", "a rankfile gives out whole cores, so ranks also get the other threads"
        )
    return "\n".join(f"rank {w.rank}=localhost slot={_numbers(cores, w.cpus)}" for w in plan)


def gres_conf(machine: Machine) -> str:
    """Slurm wants logical cores, and whole sockets of them."""
    cores = logical_cores(machine, machine.cpus)
    catalog = machine.reader.quick_catalog
    lines = []
    # MIG instances need several files each, which only Slurm's own detection can list.
    gpus = [
        machine.device(d.parent) if d.parent and catalog.runtime == "cuda" else d
        for d in catalog.fleet
    ]
    for position, gpu in enumerate(dict.fromkeys(gpus)):
        line = f"Name=gpu File=/dev/{_device_file(machine, gpu, position)}"
        if gpu.locality != "unknown":
            sockets = gpu.cpus.union(*(p for p in machine.packages if p & gpu.cpus))
            line += f" Cores={_numbers(cores, sockets)}"
        lines.append(line)
    return "\n".join(lines) or "# no GPU"


def _device_file(machine: Machine, gpu: Device, position: int) -> str:
    assert gpu.pci is not None
    hardware = machine.reader.hardware
    slot = Slot(gpu.pci, int(gpu.name.rpartition(".")[2]) if gpu.parent else None)
    for unit in (*hardware.nvidia.units, *hardware.amd.units):
        if unit.slot == slot and unit.node:
            return unit.node
    is_nvidia = hardware.pci_device(gpu.pci).vendor_id == NVIDIA
    for entry in () if is_nvidia or gpu.parent else hardware.kernel_names:
        if entry.address == gpu.pci and entry.name.startswith("renderD"):
            return f"dri/{entry.name}"
    machine.reader.notices.add(
        "device-file-guessed", "device files are not known, so File= assumes PCI order; check it"
    )
    return f"nvidia{position}" if is_nvidia else f"dri/renderD{128 + position}"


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
