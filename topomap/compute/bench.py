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

LOCKED = ("to_device_locked", "to_host_locked")
METRICS = (*LOCKED, "to_device_ordinary", "to_host_ordinary", "launch_us")
_LEAST_LEAD = 0.05
_LEAST_ROUNDS = 3
_PROCESS_SECONDS = 300

# For each node and metric, one value a round.
Samples = Mapping[int, Mapping[str, Sequence[float]]]


class Result(NamedTuple):
    device: Device
    samples: Samples
    link_limit: float | None  # GB/s
    verdict: str  # agrees | contradicts | suggests | cannot-tell | one-node
    fastest_node: int | None


def run_bench(
    machine: Machine,
    selectors: Sequence[str],
    size: int,
    rounds: int,
    progress: Callable[[int, int], None],
) -> list[Result]:
    devices = _devices(machine, selectors)
    nodes = {n.id: cpus for n in machine.numa_nodes if (cpus := n.cpus & machine.allowed_cpus)}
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
    return [
        Result(
            d, samples[d], path_limit(machine.bus.hops(d.pci)), *judge(d, samples[d], everywhere)
        )
        for d in devices
    ]


def _devices(machine: Machine, selectors: Sequence[str]) -> list[Device]:
    offered = [device for device in machine.devices if device.opencl]
    devices = [machine.device(selector) for selector in selectors]
    for device in devices:
        if not device.opencl:
            raise SelectorError(f"no OpenCL driver offers {device.name}; try `topomap doctor`")
    if not offered:
        raise SelectorError("there is no OpenCL device to measure; try `topomap doctor`")
    return list(dict.fromkeys(devices)) or [d for d in offered if d.kind != "cpu"] or offered


def _measure(
    machine: Machine, device: Device, node: int, cpus: CpuSet, size: int
) -> dict[str, float]:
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
    """What the timings say of the topology's claim. `everywhere`: every node was measured."""
    if len(samples) == 1 and everywhere:
        return "one-node", None
    leaders = {_clear_leader({n: s[metric] for n, s in samples.items()}) for metric in LOCKED}
    leaders.discard(None)
    if len(leaders) != 1 or device.kind == "cpu":
        return "cannot-tell", None
    fastest = leaders.pop()
    if device.locality == "unknown":  # a node that was not measured might be faster still
        return ("suggests", fastest) if everywhere else ("cannot-tell", None)
    if fastest in device.numa_nodes:
        return "agrees", fastest
    claimed = any(node in samples for node in device.numa_nodes)
    return ("contradicts", fastest) if claimed else ("cannot-tell", None)


def _clear_leader(values: Mapping[int, Sequence[float]]) -> int | None:
    """The node whose worst round beats all the others' best, by 5% and by more than the noise."""
    if len(values) < 2 or min(map(len, values.values())) < _LEAST_ROUNDS:
        return None
    best = max(values, key=lambda node: statistics.median(values[node]))
    rival = max(max(rounds) for node, rounds in values.items() if node != best)
    noise = max(max(rounds) - min(rounds) for rounds in values.values())
    return best if min(values[best]) - rival > max(_LEAST_LEAD * rival, noise) else None
