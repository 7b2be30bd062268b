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
GpusPerWorker = int | Literal["auto"]  # how many devices each worker gets


def selectors_in(devices: Selector | Sequence[Selector]) -> list[Selector]:
    """Return the single selectors in a `devices` argument, which may hold comma-separated lists."""
    given: Any = [devices] if is_selector(devices) else devices
    selectors: list[Selector] = []
    for item in given:
        selectors += split(item) if isinstance(item, str) else [item]
    return selectors


def chosen_devices(machine: Machine, options: Options) -> Gpus:
    """Return the devices that `--devices` names, or by default the visible GPUs."""
    if options["devices"] is None:
        return machine.catalog.visible
    selectors = selectors_in(options["devices"])
    if not selectors:
        raise PlanError("the list of devices is empty")
    return tuple(device for selector in selectors for device in machine.select(selector))


def assign_gpus(
    machine: Machine,
    devices: Gpus,
    workers: int | None,
    per_worker: GpusPerWorker,
    order: str = "cyclic",
) -> list[Gpus]:
    """Return each worker's devices. `order` is a word of `--map`.

    If `workers` is None, there is a worker for each of the `gpu_groups`.
    """
    check_count("the number of workers", workers)
    groups = gpu_groups(machine, devices, workers, per_worker)
    count = workers or len(groups)
    if per_worker == "auto" or order != "cyclic":
        return [groups[rank * len(groups) // count] for rank in range(count)]
    if not devices:
        return [()] * count
    return [
        tuple(devices[(rank * per_worker + n) % len(devices)] for n in range(per_worker))
        for rank in range(count)
    ]


def needs_size(options: Options) -> bool:
    """Say whether a rank's devices depend on how many ranks there are."""
    return options["gpus_per_worker"] == "auto" or options["map"] != "cyclic"


def gpu_groups(
    machine: Machine, devices: Gpus, workers: int | None, per_worker: GpusPerWorker
) -> list[Gpus]:
    """Return the runs of consecutive devices that workers can have: at least one, if only empty."""
    if per_worker == "auto":
        levels = (machine.packages, [node.cpus for node in machine.numa_nodes])
        count = min(workers or len(devices), len(devices)) or 1
        return _runs(devices, count, levels)
    check_count("GPUs per worker", per_worker)
    available = max(len(devices), 1)
    if per_worker > available:
        raise PlanError(f"a worker cannot have {per_worker} GPUs: only {len(devices)} may be used")
    starts = range(0, available - per_worker + 1, per_worker)
    return [devices[start : start + per_worker] for start in starts]


def _runs(devices: Gpus, count: int, levels: Sequence[Sequence[CpuSet]]) -> list[Gpus]:
    """Cut the devices into `count` runs. Unequal runs end where a package or a node does.

    `levels` has the CPUs of each package and then of each node, or what is left of those two.
    """
    if len(devices) % count == 0 or not levels:
        return _joined([(device,) for device in devices], count)
    level, *finer = levels

    def home(device: Device) -> list[bool]:
        return [not group.isdisjoint(device.cpus) for group in level]

    places = [tuple(run) for _, run in groupby(devices, home)]
    if len(places) < count:
        workers = [1] * len(places)
        for _ in range(count - len(places)):
            # The next worker goes to the place that has the most devices for each worker.
            richest = max(range(len(places)), key=lambda n: len(places[n]) / workers[n])
            workers[richest] += 1
        pairs = zip(places, workers, strict=True)
        return [run for place, parts in pairs for run in _runs(place, parts, finer)]
    if len(places) == count or not finer:
        return _joined(places, count)
    return _runs(devices, count, finer)


def _joined(parts: Sequence[Gpus], count: int) -> list[Gpus]:
    """Join consecutive parts into `count` runs. The first get any extra part, as in mpibind."""
    size, extra = divmod(len(parts), count)
    starts = (n * size + min(n, extra) for n in range(count + 1))
    return [sum(parts[start:stop], ()) for start, stop in pairwise(starts)]
