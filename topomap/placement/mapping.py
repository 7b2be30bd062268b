"""Which devices each worker gets."""

from collections.abc import Sequence
from itertools import groupby, pairwise
from typing import Any, Literal

from topomap.discovery.machine import Machine
from topomap.discovery.selectors.forms import split
from topomap.model.arguments import Selector, is_selector
from topomap.model.cpuset import CpuSet
from topomap.model.device import Device
from topomap.model.errors import PlanError
from topomap.placement.options import Options, check_count

Gpus = tuple[Device, ...]  # one worker's devices
Each = int | Literal["auto"]  # how many each worker gets


def selectors_in(devices: Selector | Sequence[Selector]) -> list[Selector]:
    given: Any = [devices] if is_selector(devices) else devices
    return [item for each in given for item in (split(each) if isinstance(each, str) else [each])]


def chosen_devices(machine: Machine, options: Options) -> Gpus:
    if options["devices"] is None:
        return machine.catalog.visible
    if not (selectors := selectors_in(options["devices"])):
        raise PlanError("the list of devices is empty")
    return tuple(device for each in selectors for device in machine.select(each))


def assign_gpus(
    machine: Machine, devices: Gpus, workers: int | None, each: Each, order: str = "cyclic"
) -> list[Gpus]:
    """Each worker's devices. `order` is a word of `--map`; by default, no device is left idle."""
    check_count("the number of workers", workers)
    groups = gpu_groups(machine, devices, workers, each)
    count = workers or len(groups)
    if each == "auto" or order != "cyclic":
        return [groups[rank * len(groups) // count] for rank in range(count)]
    ring = range(each if devices else 0)
    return [tuple(devices[(r * each + n) % len(devices)] for n in ring) for r in range(count)]


def needs_size(options: Options) -> bool:
    """Whether a rank's devices depend on how many ranks there are."""
    return options["gpus_per_worker"] == "auto" or options["map"] != "cyclic"


def gpu_groups(machine: Machine, devices: Gpus, workers: int | None, each: Each) -> list[Gpus]:
    """The runs of consecutive devices that workers can have."""
    if each == "auto":
        levels = (machine.packages, [node.cpus for node in machine.numa_nodes])
        return _runs(devices, min(workers or len(devices), len(devices)) or 1, levels)
    check_count("GPUs per worker", each)
    if each > max(len(devices), 1):
        raise PlanError(f"a worker cannot have {each} GPUs: {len(devices)} may be used")
    return [devices[n : n + each] for n in range(0, max(len(devices), 1) - each + 1, each)]


def _runs(devices: Gpus, count: int, levels: Sequence[Sequence[CpuSet]]) -> list[Gpus]:
    """`count` runs of devices. Unequal ones end where a package or a node does."""
    if len(devices) % count and levels:
        home = {d: [not group.isdisjoint(d.cpus) for group in levels[0]] for d in devices}
        places = [tuple(run) for _, run in groupby(devices, home.__getitem__)]
        if len(places) < count:
            counts = [1] * len(places)
            for _ in range(count - len(places)):  # to where each worker has the most
                counts[max(range(len(places)), key=lambda n: len(places[n]) / counts[n])] += 1
            pairs = zip(places, counts, strict=True)
            return [run for place, n in pairs for run in _runs(place, n, levels[1:])]
        if len(places) == count or len(levels) == 1:
            return _joined(places, count)
        return _runs(devices, count, levels[1:])
    return _joined([(device,) for device in devices], count)


def _joined(parts: Sequence[Gpus], count: int) -> list[Gpus]:
    """`count` runs of parts. The first runs get any extra part, as in mpibind."""
    size, extra = divmod(len(parts), count)
    starts = (n * size + min(n, extra) for n in range(count + 1))
    return [sum(parts[start:stop], ()) for start, stop in pairwise(starts)]
