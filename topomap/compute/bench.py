"""Measures each device from each NUMA node, and says what that shows about its locality."""

import json
import statistics
import subprocess
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from topomap.discovery.machine import Machine
from topomap.model.cpuset import CpuSet
from topomap.model.device import Device
from topomap.model.errors import OpenCLError, SelectorError
from topomap.model.links import path_limit
from topomap.placement.memory import memory_nodes
from topomap.probe.live import child_command

LOCKED = ("to_device_locked", "to_host_locked")  # The copies with page-locked memory.
METRICS = (*LOCKED, "to_device_ordinary", "to_host_ordinary", "launch_us")
_LEAST_LEAD = 0.05
_LEAST_ROUNDS = 3
_PROCESS_SECONDS = 300

# For each node and metric, there is one value a round.
Samples = Mapping[int, Mapping[str, Sequence[float]]]


class Result(NamedTuple):
    """The timings of one device, and what they say of its locality."""

    device: Device
    samples: Samples
    link_limit: float | None  # What the device's PCIe path allows, in GB/s.
    verdict: str  # agrees | contradicts | suggests | cannot-tell | one-node
    fastest_node: int | None


def run_bench(
    machine: Machine,
    selectors: Sequence[str],
    size: int,
    rounds: int,
    progress: Callable[[int, int], None],
) -> list[Result]:
    """Time copies of `size` bytes between each device and each node, and return the results.

    `progress` is called with how many measurements are done, and how many there are.
    """
    devices = _devices(machine, selectors)
    allowed = {node.id: node.cpus & machine.allowed_cpus for node in machine.numa_nodes}
    nodes = {node: cpus for node, cpus in allowed.items() if cpus}
    samples: dict[Device, dict[int, dict[str, list[float]]]] = {
        device: {node: {metric: [] for metric in METRICS} for node in nodes} for device in devices
    }
    # Nodes take turns within each round, so that drift over time is not taken for locality.
    runs = [(device, node) for device in devices for _ in range(rounds) for node in nodes]
    for done, (device, node) in enumerate(runs):
        progress(done, len(runs))
        for metric, value in _measure(machine, device, node, nodes[node], size).items():
            samples[device][node][metric].append(value)
    progress(len(runs), len(runs))

    everywhere = all(node.id in nodes for node in machine.numa_nodes if node.cpus)
    results = []
    for device in devices:
        verdict, fastest_node = judge(device, samples[device], everywhere)
        result = Result(
            device=device,
            samples=samples[device],
            link_limit=path_limit(machine.bus.hops(device.pci)),
            verdict=verdict,
            fastest_node=fastest_node,
        )
        results.append(result)
    return results


def _devices(machine: Machine, selectors: Sequence[str]) -> list[Device]:
    """Return the selected devices, or else OpenCL's, with CPUs only as a last resort."""
    offered = [device for device in machine.devices if device.opencl]
    devices = [machine.device(selector) for selector in selectors]
    for device in devices:
        if not device.opencl:
            raise SelectorError(f"no OpenCL driver offers {device.name}; try `topomap doctor`")
    if not offered:
        raise SelectorError("there is no OpenCL device to measure; try `topomap doctor`")
    if devices:
        return list(dict.fromkeys(devices))
    return [device for device in offered if device.kind != "cpu"] or offered


def _measure(
    machine: Machine, device: Device, node: int, cpus: CpuSet, size: int
) -> dict[str, float]:
    """Return one value of each metric, measured in a fresh process that is bound to `cpus`."""
    memory = CpuSet(memory_nodes(machine, cpus))
    arguments = (device.opencl[0].name, f"numa:{node}", cpus, memory, size)
    command = child_command("topomap.compute.transfer", *arguments)
    env = machine.env
    try:
        child = subprocess.run(command, env=env, capture_output=True, timeout=_PROCESS_SECONDS)
        reply = json.loads(child.stdout)
    except subprocess.TimeoutExpired:
        reply = {"error": f"it did not finish in {_PROCESS_SECONDS} s"}
    except ValueError:
        reply = {"error": f"the process ended with status {child.returncode}"}
    if "error" in reply:
        raise OpenCLError(f"cannot measure {device.name} from numa:{node}: {reply['error']}")
    return dict(reply["data"])


def judge(device: Device, samples: Samples, everywhere: bool = True) -> tuple[str, int | None]:
    """Return a verdict on the device's claimed locality, and the fastest node if that is clear.

    `everywhere` says that every node with CPUs was measured.
    """
    if len(samples) == 1 and everywhere:
        return "one-node", None
    leaders = {
        _clear_leader({node: values[metric] for node, values in samples.items()})
        for metric in LOCKED
    }
    leaders.discard(None)
    if len(leaders) != 1 or device.kind == "cpu":
        return "cannot-tell", None
    fastest = leaders.pop()
    if device.locality == "unknown":  # A node that was not measured might be faster still.
        return ("suggests", fastest) if everywhere else ("cannot-tell", None)
    if fastest in device.numa_nodes:
        return "agrees", fastest
    claim_was_measured = any(node in samples for node in device.numa_nodes)
    return ("contradicts", fastest) if claim_was_measured else ("cannot-tell", None)


def _clear_leader(values: Mapping[int, Sequence[float]]) -> int | None:
    """Return the node whose worst round beats the others' best by 5% and by more than the noise."""
    if len(values) < 2 or min(map(len, values.values())) < _LEAST_ROUNDS:
        return None
    leader = max(values, key=lambda node: statistics.median(values[node]))
    best_of_others = max(max(rounds) for node, rounds in values.items() if node != leader)
    noise = max(max(rounds) - min(rounds) for rounds in values.values())
    lead = min(values[leader]) - best_of_others
    return leader if lead > max(_LEAST_LEAD * best_of_others, noise) else None
