"""Random machines, with masks and variables, for the seeded tests."""

from tests.helpers import CPU, NODE, PCI
from topomap import CpuSet
from topomap.testing import build


def generate(rng):
    """Return a machine of any shape, with offline CPUs, a cpuset and perhaps hidden GPUs."""
    packages, per_package, l3 = rng.randint(1, 2), rng.randint(1, 3), rng.randint(1, 2)
    nodes = packages * per_package
    built = build(
        packages=packages,
        nodes_per_package=per_package,
        cores_per_node=l3 * rng.choice([1, 2, 3, 6]),
        threads_per_core=rng.choice([1, 2, 4]),
        l3_per_node=l3,
        gpus=rng.randint(0, 7),
        hide_locality=True,
        opencl=False,
    ).remove("topomap.json")
    plain = built.load()
    regions = [plain.cpus, *plain.packages, *plain.hardware.l3]
    regions += [node.cpus for node in plain.numa_nodes] * 2
    for gpu in plain.gpus:
        # Firmware puts it near its node, a package or one L3, or does not say.
        cpus = rng.choice(regions)
        built.set(f"{PCI}/{gpu.pci}/local_cpulist", str(cpus))
        built.set(f"{PCI}/{gpu.pci}/local_cpus", cpus.to_mask())

    def some(share):
        return CpuSet(cpu for cpu in plain.cpus if rng.random() < share)

    online = some(rng.choice([1, 1, 0.8])) or plain.cpus
    built.set(f"{CPU}/online", str(online)).set(f"{CPU}/isolated", str(some(rng.choice([0, 0.2]))))
    with_memory = rng.sample(range(nodes), rng.randint(1, nodes))
    for node in set(range(nodes)) - set(with_memory):
        built.set(f"{NODE}/node{node}/meminfo", f"Node {node} MemTotal: 0 kB")
    mems = CpuSet([with_memory[0], *rng.sample(range(nodes), rng.randint(0, nodes))])
    built.set("proc/self/status", f"Mems_allowed_list:\t{mems}")
    visible = rng.sample(range(len(plain.gpus)), rng.randint(0, len(plain.gpus)))
    env = {"CUDA_VISIBLE_DEVICES": ",".join(map(str, visible))} if rng.random() < 0.3 else {}
    # Some cpusets are lopsided, as those that starve a job are.
    allowed = (
        some(rng.choice([1, 0.7, 0.3])) if rng.random() < 0.6 else rng.choice(regions) | some(0.1)
    )
    return built.load(allowed_cpus=allowed & online or online, env=env)
