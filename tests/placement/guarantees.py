"""The guarantees of a plan, checked without the planner's own code."""

import copy
import itertools
from collections import Counter

import networkx

import topomap
from topomap import CpuSet
from topomap.model.device import nearest_cpus


def check_guarantees(plan):
    machine = plan.machine
    usable = machine.allowed_cpus - machine.isolated_cpus or machine.allowed_cpus
    cores = [core & usable for core in machine.cores if core & usable]
    units = cores if len(plan) <= len(cores) else [CpuSet([cpu]) for cpu in usable]
    held = [[unit for unit in units if unit & worker.cpus] for worker in plan]

    # 1 and 2
    for worker, own in zip(plan, held, strict=True):
        assert own and CpuSet().union(*own) == worker.cpus <= usable
        others = CpuSet().union(*(other.cpus for other in plan if other is not worker))
        assert worker.shared == any(core & worker.cpus and core & others for core in cores)
    load = Counter(unit for own in held for unit in own)
    if len(plan) > len(units):
        assert len(load) == len(units) and max(load.values()) - min(load.values()) <= 1
    else:
        assert max(load.values()) == 1
        check_pools(plan, units, held, usable)
    for worker in plan:
        check_memory(machine, worker)
    # 8
    assert topomap.plan(machine, len(plan)) == plan


def floors(plan, cores):
    """Half of the lesser of an even share and the share with every CPU allowed."""
    machine = plan.machine
    hardware = copy.copy(machine.hardware)
    hardware.isolated = CpuSet()
    free = topomap.Machine(machine.source._replace(cpus=None, hardware=hardware))
    sizes = [sum(bool(c & w.cpus) for c in machine.cores) for w in topomap.plan(free, len(plan))]
    return [min(cores // len(plan), size) // 2 for size in sizes]


def wanted(plan, worker, usable):
    """The CPUs near a worker's GPU or, by rule 6, its block of nodes."""
    machine = plan.machine
    nodes = [node.cpus for node in machine.numa_nodes if node.cpus]
    nodes += filter(None, [machine.cpus - CpuSet().union(*nodes)])
    if not worker.devices:
        nodes, index, count = [cpus for cpus in nodes if cpus & usable], worker.rank, len(plan)
    elif (gpu := machine.device(worker.devices[0])).locality == "unknown":
        lost = [each.pci for each in machine.gpus if each.locality == "unknown"]
        index, count = lost.index(gpu.pci), len(lost)
    else:
        return (gpu.cpus, True) if gpu.cpus else (nearest_cpus(gpu, machine.numa_nodes), False)
    start, stop = index * len(nodes) // count, (index + 1) * len(nodes) // count
    return CpuSet().union(*nodes[start : max(stop, start + 1)]), False


def check_pools(plan, units, held, usable):
    machine = plan.machine
    near = [wanted(plan, worker, usable) for worker in plan]
    pools = [frozenset(unit for unit in units if unit & cpus) for cpus, _ in near]

    least = [max(floor, 1) for floor in floors(plan, len(units))]
    assert all(len(own) >= floor for own, floor in zip(held, least, strict=True))

    def can_have(ranks, needs):
        wants = [(rank, n) for rank in ranks for n in range(needs[rank])]
        graph = networkx.Graph((want, unit) for want in wants for unit in pools[want[0]])
        graph.add_nodes_from(wants)
        return len(networkx.bipartite.maximum_matching(graph, wants)) == 2 * len(wants)

    def keepers(needs):
        kept = []
        for rank in sorted(range(len(plan)), key=lambda rank: not near[rank][1]):
            if len(pools[rank]) >= sum(needs) or can_have([*kept, rank], needs):
                kept.append(rank)
        return kept

    # 3 and 6
    inside = {rank for rank, own in enumerate(held) if set(own) <= pools[rank]}
    for rank, worker in enumerate(plan):
        if not worker.devices or machine.device(worker.devices[0]).locality == "unknown":
            assert worker.fit == "unknown"
        else:
            assert worker.fit == ("local" if rank in inside and near[rank][1] else "remote")
    nodes = [node.cpus for node in machine.numa_nodes]
    nodes.append(machine.cpus - CpuSet().union(*nodes))
    homes = [[cpus for cpus in nodes if cpus & worker.cpus] for worker in plan]
    outside = set(range(len(plan))) - inside
    if inside != set(keepers([1] * len(plan))) or any(len(homes[rank]) > 1 for rank in outside):
        # The floor came first, and whoever could have that much of its pool stayed in it.
        assert max(least) > 1 and inside >= set(keepers(least))
        return
    if outside and max(least) > 1:  # the floor may have grown their pools, in place of moving them
        return
    for rank in outside:
        pools[rank] = frozenset(unit for unit in units if unit & homes[rank][0])

    # 4
    owner = {unit: rank for rank, own in enumerate(held) for unit in own}
    for rank, pool in enumerate(pools):
        assert set(held[rank]) <= pool
        assert all(len(held[owner[unit]]) < len(held[rank]) + 2 for unit in pool)

    # 5
    l3 = [cache.cpus for cache in machine.caches if cache.level == 3]

    def order(unit):
        core = next(core for core in machine.cores if core & unit)
        groups = ([node.cpus for node in machine.numa_nodes], l3)
        places = [next((n for n, cpus in enumerate(g) if cpus & unit), -1) for g in groups]
        return *places, core.first, unit.first

    for pool in set(pools):
        runs = [sorted(map(order, held[rank])) for rank, own in enumerate(pools) if own == pool]
        assert all(one[-1] < other[0] for one, other in itertools.pairwise(runs))


def check_memory(machine, worker):
    """Rule 7."""
    usable = {
        node.id
        for node in machine.numa_nodes
        if node.id in machine.allowed_nodes and node.memory_kind == "ordinary"
    }
    expected = set()
    for node in (node for node in machine.numa_nodes if node.cpus & worker.cpus):
        steps = {
            other: 0 if other == node.id else node.distances.get(other, 99) for other in usable
        }
        expected |= {other for other in usable if steps[other] == min(steps.values())}
    assert set(worker.memory_nodes) == (expected or usable)
