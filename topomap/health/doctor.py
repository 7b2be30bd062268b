"""Finds what is wrong with a machine. Where evidence is missing, it says so, and finds nothing."""

from collections.abc import Callable, Iterable, Iterator

from topomap.decision.plan import plan
from topomap.discovery.machine import Machine
from topomap.health.findings import (
    NOT_RECORDED,
    SEVERITIES,
    Card,
    Finding,
    Unchecked,
    cards_for,
    listed,
)
from topomap.health.opencl import check_opencl
from topomap.health.pcie import check_paths
from topomap.model.cpuset import CpuSet
from topomap.model.device import Device
from topomap.model.errors import listing
from topomap.placement.priority import priority_cores
from topomap.vendors.lists import NO_DEVICE

Report = tuple[list[Finding], list[Unchecked]]
Check = Callable[[Machine], Iterator[Finding | Unchecked]]


def report(machine: Machine) -> Report:
    """Run every check, and return the findings and the checks that could not be made."""
    return sorted_report(result for check in CHECKS for result in check(machine))


def sorted_report(results: Iterable[Finding | Unchecked]) -> Report:
    """Return the results as a report: without repeats, and with the worst findings first."""
    results = dict.fromkeys(results)
    findings = [result for result in results if isinstance(result, Finding)]
    findings.sort(key=lambda finding: SEVERITIES.index(finding.severity))
    return findings, [result for result in results if isinstance(result, Unchecked)]


def _gpus_on_bus(machine: Machine) -> list[Device]:
    """Return the GPUs that are listed as PCI devices, and not only by a driver."""
    return [gpu for gpu in machine.gpus if gpu.pci in machine.hardware.pci_classes]


def _count_nodes_with_cpus(machine: Machine) -> int:
    return sum(bool(node.cpus) for node in machine.numa_nodes)


def _locality(machine: Machine) -> Iterator[Finding]:
    """Find GPUs for which firmware names no NUMA node, although there are several."""
    cards = cards_for(gpu for gpu in _gpus_on_bus(machine) if gpu.locality == "unknown")
    nodes = _count_nodes_with_cpus(machine)
    if cards and nodes > 1:
        yield Finding(
            code="locality-hidden",
            severity="warning",
            evidence=f"there are {nodes} NUMA nodes, but firmware gives none for {listed(cards)}",
            fix="pass --locality a file that says where they are: your cloud's NCCL topology, or "
            "the override that `topomap bench` suggests",
            cards=cards,
        )


def _numa_balancing(machine: Machine) -> Iterator[Finding | Unchecked]:
    """Find out whether the kernel moves pages between the nodes of a machine with GPUs."""
    if _count_nodes_with_cpus(machine) < 2 or not machine.gpus:
        return
    if machine.health.numa_balancing:
        cards = cards_for(machine.gpus)
        yield Finding(
            code="numa-balancing",
            severity="info",
            evidence=f"the kernel moves pages between nodes, which stalls {listed(cards)}",
            fix="sysctl kernel.numa_balancing=0",
            cards=cards,
        )
    elif machine.health.numa_balancing is None and not machine.is_live:
        yield Unchecked("numa-balancing", NOT_RECORDED)


def _priority_cores(machine: Machine) -> Iterator[Finding]:
    """Point out the cores that run faster than the others."""
    cpus, source = priority_cores(machine)
    if cpus:
        yield Finding(
            code="priority-cores",
            severity="info",
            evidence=f"CPUs {cpus} belong to priority cores, which run faster ({source})",
            fix="see whether they help: topomap trial --try=--priority-cores -- topomap run ...",
        )


# The severity and the fix for each of the machine's warnings that is also a finding.
_FIXES = {
    "firmware-conflict": ("warning", "update the firmware; until then, use --locality"),
    "override-conflict": ("warning", "correct the override file, unless firmware is what is wrong"),
    "override-missing": ("warning", "use the override file that was made for this kind of machine"),
    "visibility": ("error", "correct the variable; `topomap devices` shows what is visible"),
    "opencl-ambiguous": ("info", "name the device by its PCI address or gpu:N"),
}


def _from_warnings(machine: Machine) -> Iterator[Finding]:
    """Turn the warnings that came up while the machine was read into findings."""
    _ = machine.devices  # Some warnings come up only when the devices are listed.
    for code, (severity, fix) in _FIXES.items():
        messages = [notice.message for notice in machine.warnings if notice.code == code]
        if not messages:
            continue
        evidence = "; ".join(messages[:2])
        if len(messages) > 2:
            evidence += f"; and {len(messages) - 2} or more like them"
        yield Finding(code=code, severity=severity, evidence=evidence, fix=fix)


def _drivers_and_nodes(machine: Machine) -> Iterator[Finding]:
    """Check that each GPU has a kernel driver, and has memory and interrupts on its own node."""
    for gpu in _gpus_on_bus(machine):
        (card,) = cards_for([gpu])
        if machine.hardware.driver(card.address) == "":
            yield Finding(
                code="no-driver",
                severity="error",
                evidence=f"no kernel driver is bound to {card}",
                fix="install or load its driver; dmesg may say why",
                cards=(card,),
            )
        if gpu.locality != "unknown" and gpu.cpus:
            yield from _node_of(machine, gpu, card)


def _node_of(machine: Machine, gpu: Device, card: Card) -> Iterator[Finding]:
    """Check that a GPU's NUMA node has memory, and gets the GPU's interrupts."""
    nodes = [node for node in machine.numa_nodes if node.id in gpu.numa_nodes]
    if nodes and all(node.memory_kind == "none" for node in nodes):
        yield Finding(
            code="node-without-memory",
            severity="warning",
            evidence=f"{card} is on NUMA node {nodes[0].id}, which has no memory",
            fix="install memory in that node's slots, or set fewer NUMA nodes per socket in "
            "firmware",
            cards=(card,),
        )
    home = gpu.cpus.union(*(node.cpus for node in nodes))
    interrupts = machine.hardware.interrupt_cpus(card.address)
    far = {irq: cpus for irq, cpus in interrupts.items() if not cpus & home}
    if far:
        irqs = listing([str(irq) for irq in far], 4)
        far_cpus = CpuSet().union(*far.values())
        yield Finding(
            code="interrupts-far",
            severity="warning",
            evidence=f"interrupt(s) {irqs} of {card} go to CPUs {far_cpus}, on another node",
            fix=f"write {gpu.cpus} to /proc/irq/N/smp_affinity_list, or configure irqbalance",
            cards=(card,),
        )


def _how_to_get_cpus(gpus: list[Device]) -> str:
    """Return the fix for GPUs that have too few allowed CPUs near them."""
    near = CpuSet().union(*(gpu.cpus for gpu in gpus))
    if not near:
        nodes = CpuSet(node for gpu in gpus for node in gpu.numa_nodes)
        return f"bring the CPUs of numa:{nodes} online, or into the container"
    ways = "docker --cpuset-cpus or srun --gres-flags=enforce-binding"
    return f"ask for CPUs among {near}, as with {ways}"


def _cpuset(machine: Machine) -> Iterator[Finding]:
    """Find visible GPUs that have no allowed CPU near them, or else too few."""
    allowed = machine.allowed_cpus
    cut_off = [gpu for gpu in machine.gpus if gpu.visible and gpu.cpus.isdisjoint(allowed)]
    if cut_off:
        cards = cards_for(cut_off)
        yield Finding(
            code="cpuset-far",
            severity="warning",
            evidence=f"no allowed CPU ({allowed}) is near {listed(cards)}",
            fix=_how_to_get_cpus(cut_off),
            cards=cards,
        )
    elif allowed != machine.cpus and machine.catalog.visible:
        gpus = machine.catalog.visible
        # Try both a worker for each GPU, and one worker for them all.
        workers = (*plan(machine), *plan(machine, devices=gpus, gpus_per_worker=len(gpus)))
        far = {name for worker in workers if worker.fit == "remote" for name in worker.devices}
        if short := [gpu for gpu in gpus if gpu.name in far]:
            cards = cards_for(short)
            yield Finding(
                code="cpuset-tight",
                severity="info",
                evidence=f"too few allowed CPUs ({allowed}) are near {listed(cards)}, "
                "so far ones are used",
                fix=_how_to_get_cpus(short),
                cards=cards,
            )


def _cpu_quota(machine: Machine) -> Iterator[Finding]:
    """Find a CPU quota that is smaller than the allowed CPUs."""
    quota = machine.cpu_quota
    cpu_count = len(machine.allowed_cpus)
    if quota and quota < cpu_count:
        yield Finding(
            code="cpu-quota",
            severity="info",
            evidence=f"the job may run on {cpu_count} CPUs, but has a CPU quota of {quota:g}",
            fix=f"keep the number of busy threads to {max(1, int(quota))}",
        )


def _memory_policy(machine: Machine) -> Iterator[Finding]:
    """Find out whether the kernel refuses to set a memory policy, as it may in a container."""
    if refusal := machine.drivers.host_setup.memory_policy_error:
        yield Finding(
            code="memory-policy-refused",
            severity="warning" if len(machine.numa_nodes) > 1 else "info",
            evidence=f"set_mempolicy is refused ({refusal}), so --memory has no effect",
            fix="add SYS_NICE to the container; without it, memory still follows the CPUs",
        )


def _variables(machine: Machine) -> Iterator[Finding]:
    """Find visibility variables that name GPUs where there are none, or that hide them all."""
    for vendor in machine.inventory.vendors:
        for name in vendor.device_lists:
            if name not in machine.env:
                continue
            # Slurm sets every vendor's variable, so another's matters only where there is no GPU.
            asks_for_none = machine.env[name].partition(",")[0] in ("", *NO_DEVICE)
            if not machine.gpus and not asks_for_none:
                yield Finding(
                    code="visibility",
                    severity="warning",
                    evidence=f"{name} is set, but this machine has no GPU",
                    fix="unset it, or ask for a GPU node",
                )
            elif vendor.units and asks_for_none and not any(gpu.visible for gpu in machine.gpus):
                yield Finding(
                    code="visibility",
                    severity="warning",
                    evidence=f"{name}={machine.env[name]!r} leaves no GPU visible",
                    fix="unset it, unless that is meant",
                )


CHECKS: list[Check] = [
    _locality,
    _from_warnings,
    check_paths,
    _numa_balancing,
    _priority_cores,
    _drivers_and_nodes,
    _cpuset,
    _cpu_quota,
    _memory_policy,
    _variables,
    check_opencl,
]
