"""Finds what is wrong with a machine. Where evidence is missing, it says so, and finds nothing."""

from collections.abc import Callable, Iterable, Iterator

from topomap.decision.plan import plan
from topomap.discovery.machine import Machine
from topomap.health.findings import NOT_RECORDED, SEVERITIES, Finding, Unchecked, cards_for, listed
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
    return sorted_report(each for check in CHECKS for each in check(machine))


def sorted_report(results: Iterable[Finding | Unchecked]) -> Report:
    results = dict.fromkeys(results)
    findings = [each for each in results if isinstance(each, Finding)]
    findings.sort(key=lambda finding: SEVERITIES.index(finding.severity))
    return findings, [each for each in results if isinstance(each, Unchecked)]


def _each_gpu(check: Callable[[Machine, Device], Iterator[Finding]]) -> Check:
    return lambda machine: (found for gpu in _on_bus(machine) for found in check(machine, gpu))


def _on_bus(machine: Machine) -> list[Device]:
    return [gpu for gpu in machine.gpus if gpu.pci in machine.hardware.pci_classes]


def _locality(machine: Machine) -> Iterator[Finding]:
    hidden = cards_for(gpu for gpu in _on_bus(machine) if gpu.locality == "unknown")
    nodes = sum(bool(node.cpus) for node in machine.numa_nodes)
    if hidden and nodes > 1:
        yield Finding(
            "locality-hidden",
            "warning",
            f"there are {nodes} NUMA nodes, but firmware gives none for {listed(hidden)}",
            "give your cloud's NCCL topology file, or what `topomap bench` suggests, to --locality",
            hidden,
        )


def _numa_balancing(machine: Machine) -> Iterator[Finding | Unchecked]:
    if sum(bool(node.cpus) for node in machine.numa_nodes) < 2 or not machine.gpus:
        return
    if machine.health.numa_balancing:
        cards = cards_for(machine.gpus)
        evidence = f"the kernel moves pages between nodes, which stalls {listed(cards)}"
        yield Finding("numa-balancing", "info", evidence, "sysctl kernel.numa_balancing=0", cards)
    elif machine.health.numa_balancing is None and not machine.is_live:
        yield Unchecked("numa-balancing", NOT_RECORDED)


def _priority_cores(machine: Machine) -> Iterator[Finding]:
    cpus, source = priority_cores(machine)
    if cpus:
        evidence = f"CPUs {cpus} belong to priority cores, which run faster ({source})"
        fix = "see whether they help: topomap trial --try=--priority-cores -- topomap run ..."
        yield Finding("priority-cores", "info", evidence, fix)


_FIXES = {
    "firmware-conflict": ("warning", "update the firmware; until then, use --locality"),
    "override-conflict": ("warning", "correct the override file, unless firmware is what is wrong"),
    "override-missing": ("warning", "use the override file that was made for this kind of machine"),
    "visibility": ("error", "correct the variable; `topomap devices` shows what is visible"),
    "opencl-ambiguous": ("info", "name the device by its PCI address or gpu:N"),
}


def _from_warnings(machine: Machine) -> Iterator[Finding]:
    _ = machine.devices
    for code, (severity, fix) in _FIXES.items():
        if messages := [notice.message for notice in machine.warnings if notice.code == code]:
            more = f"; and {len(messages) - 2} or more like them" if len(messages) > 2 else ""
            yield Finding(code, severity, "; ".join(messages[:2]) + more, fix)


def _driver_and_node(machine: Machine, gpu: Device) -> Iterator[Finding]:
    (card,) = cards = cards_for([gpu])
    if machine.hardware.driver(card.address) == "":
        fix = "install or load its driver; dmesg may say why"
        yield Finding("no-driver", "error", f"no kernel driver is bound to {card}", fix, cards)
    if gpu.locality == "unknown" or not gpu.cpus:
        return
    nodes = [node for node in machine.numa_nodes if node.id in gpu.numa_nodes]
    if nodes and all(node.memory_kind == "none" for node in nodes):
        yield Finding(
            "node-without-memory",
            "warning",
            f"{card} is on NUMA node {nodes[0].id}, which has no memory",
            "fit memory to that node's channels, or choose fewer nodes a socket in firmware",
            cards,
        )
    home = gpu.cpus.union(*(node.cpus for node in nodes))
    far = {
        irq: cpus
        for irq, cpus in machine.hardware.interrupt_cpus(card.address).items()
        if not cpus & home
    }
    if far:
        yield Finding(
            "interrupts-far",
            "warning",
            f"interrupt(s) {listing([str(irq) for irq in far], 4)} of {card} go to CPUs "
            f"{CpuSet().union(*far.values())}, on another node",
            f"write {gpu.cpus} to /proc/irq/N/smp_affinity_list, or configure irqbalance",
            cards,
        )


def _ask_for_cpus(gpus: list[Device]) -> str:
    if not (near := CpuSet().union(*(gpu.cpus for gpu in gpus))):
        nodes = CpuSet(node for gpu in gpus for node in gpu.numa_nodes)
        return f"bring the CPUs of numa:{nodes} online, or into the container"
    ways = "docker --cpuset-cpus or srun --gres-flags=enforce-binding"
    return f"ask for CPUs among {near}, as with {ways}"


def _process_limits(machine: Machine) -> Iterator[Finding]:
    allowed = machine.allowed_cpus
    if cut_off := [gpu for gpu in machine.gpus if gpu.visible and gpu.cpus.isdisjoint(allowed)]:
        yield Finding(
            "cpuset-far",
            "warning",
            f"no allowed CPU ({allowed}) is near {listed(cards_for(cut_off))}",
            _ask_for_cpus(cut_off),
            cards_for(cut_off),
        )
    elif allowed != machine.cpus and machine.catalog.visible:
        gpus = machine.catalog.visible
        workers = (*plan(machine), *plan(machine, devices=gpus, gpus_per_worker=len(gpus)))
        far = {name for worker in workers if worker.fit == "remote" for name in worker.devices}
        if short := [gpu for gpu in gpus if gpu.name in far]:
            names = listed(cards := cards_for(short))
            evidence = f"too few allowed CPUs ({allowed}) are near {names}, so far ones are used"
            yield Finding("cpuset-tight", "info", evidence, _ask_for_cpus(short), cards)
    if (quota := machine.cpu_quota) and quota < len(allowed):
        evidence = f"a cgroup allows {quota:g} CPUs' worth of time on {len(allowed)} CPUs"
        yield Finding(
            "cpu-quota", "info", evidence, f"run at most {max(1, int(quota))} busy threads"
        )
    if refusal := machine.drivers.host_setup.memory_policy_error:
        yield Finding(
            "memory-policy-refused",
            "warning" if len(machine.numa_nodes) > 1 else "info",
            f"set_mempolicy is refused ({refusal}), so --memory has no effect",
            "add SYS_NICE to the container; without it, memory still follows the CPUs",
        )


def _variables(machine: Machine) -> Iterator[Finding]:
    for vendor in machine.inventory.vendors:
        for name in (name for name in vendor.device_lists if name in machine.env):
            # Slurm sets every vendor's variable, so another's matters only where there is no GPU.
            asks_for_none = machine.env[name].partition(",")[0] in ("", *NO_DEVICE)
            if not machine.gpus and not asks_for_none:
                evidence = f"{name} is set, but this machine has no GPU"
                yield Finding("visibility", "warning", evidence, "unset it, or ask for a GPU node")
            elif vendor.units and asks_for_none and not any(gpu.visible for gpu in machine.gpus):
                evidence = f"{name}={machine.env[name]!r} leaves no GPU visible"
                yield Finding("visibility", "warning", evidence, "unset it, unless that is meant")


CHECKS: list[Check] = [
    _locality,
    _from_warnings,
    check_paths,
    _numa_balancing,
    _priority_cores,
    _each_gpu(_driver_and_node),
    _process_limits,
    _variables,
    check_opencl,
]
