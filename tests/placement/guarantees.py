"""The eight guarantees of a plan, checked without the planner's own code."""

import itertools
from collections import Counter

import networkx

import topomap
from topomap import CpuSet


def check_guarantees(plan):
    machine = plan.machine
    usable = machine.allowed_cpus - machine.isolated_cpus or machine.allowed_cpus
    cores = [core & usable for core in machine.cores if core & usable]
    seats = cores if len(plan) <= len(cores) else [CpuSet([cpu]) for cpu in usable]
    held = [[seat for seat in seats if seat & worker.cpus] for worker in plan]

    # 1 and 2
    for worker, own in zip(plan, held, strict=True):
        assert own and CpuSet().union(*own) == worker.cpus <= usable
        others = CpuSet().union(*(other.cpus for other in plan if other is not worker))
        assert worker.shared == any(core & worker.cpus and core & others for core in cores)
    load = Counter(seat for own in held for seat in own)
    if len(plan) > len(seats):
        assert len(load) == len(seats) and max(load.values()) - min(load.values()) <= 1
    else:
        assert max(load.values()) == 1
        check_pools(plan, seats, held, usable)
    for worker in plan:
        check_memory(machine, worker)
    # 8
    assert topomap.plan(machine, len(plan)) == plan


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
        return gpu.cpus, True
    start, stop = index * len(nodes) // count, (index + 1) * len(nodes) // count
    return CpuSet().union(*nodes[start : max(stop, start + 1)]), False


def check_pools(plan, seats, held, usable):
    machine = plan.machine
    wishes = [wanted(plan, worker, usable) for worker in plan]
    pools = [frozenset(seat for seat in seats if seat & cpus) for cpus, _ in wishes]

    def can_seat(ranks):
        graph = networkx.Graph((rank, seat) for rank in ranks for seat in pools[rank])
        graph.add_nodes_from(ranks)
        return len(networkx.bipartite.maximum_matching(graph, ranks)) == 2 * len(ranks)

    # 3 and 6
    kept = []
    for rank in sorted(range(len(plan)), key=lambda rank: not wishes[rank][1]):
        if len(pools[rank]) >= len(plan) or can_seat([*kept, rank]):
            kept.append(rank)
    for rank, worker in enumerate(plan):
        if wishes[rank][1]:
            assert worker.fit == ("local" if rank in kept else "remote")
        else:
            assert worker.fit == "unknown"
        if rank not in kept:
            home = [node.cpus for node in machine.numa_nodes if node.cpus & worker.cpus]
            home = home or [machine.cpus - CpuSet().union(*(n.cpus for n in machine.numa_nodes))]
            assert len(home) == 1
            pools[rank] = frozenset(seat for seat in seats if seat & home[0])

    # 4
    owner = {seat: rank for rank, own in enumerate(held) for seat in own}
    for rank, pool in enumerate(pools):
        assert set(held[rank]) <= pool
        assert all(len(held[owner[seat]]) < len(held[rank]) + 2 for seat in pool)

    # 5
    l3 = [cache.cpus for cache in machine.caches if cache.level == 3]

    def order(seat):
        core = next(core for core in machine.cores if core & seat)
        groups = ([node.cpus for node in machine.numa_nodes], l3)
        places = [next((n for n, cpus in enumerate(g) if cpus & seat), -1) for g in groups]
        return *places, core.first, seat.first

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
