"""The picture's cores: numbered, and boxed by L3 cache and by the GPUs that they are near."""

import math
from collections.abc import Sequence

from topomap.discovery.machine import Machine
from topomap.model.cpuset import CpuSet
from topomap.model.device import Device, nearest_cpus
from topomap.model.parts import positions
from topomap.placement.values import Placement
from topomap.views.outline import gpu_list
from topomap.views.svg.colours import CORE, E_CORE, GREYED, WHITE, worker_colour
from topomap.views.svg.drawing import (
    GAP,
    Block,
    boxed,
    centred,
    evenly,
    flow,
    label,
    new_group,
    rect,
    stack,
    stroke,
    text_width,
)
from topomap.views.text import counted, numbers, size

_LEAST_WIDTH = 136  # This leaves room for the title of a box with few cores.
_MOST_COLOURS = 4  # A CPU shows no more of the workers that share it.


class Cores:
    """Draws a machine's cores, in the colours of the workers if there are any."""

    def __init__(self, machine: Machine, workers: Sequence[Placement]) -> None:
        self._machine = machine
        self._allowed = machine.allowed_cpus
        self._number_of = {core.first: number for number, core in enumerate(machine.cores)}
        self._l3_of = positions(machine.hardware.l3)
        self._l3_sizes = {c.cpus: c.size_bytes for c in machine.caches if c.level == 3}
        self._gpus_at: dict[CpuSet, list[Device]] = {}
        for gpu in machine.gpus:
            if gpu.locality != "unknown":
                self._gpus_at.setdefault(nearest_cpus(gpu, machine.numa_nodes), []).append(gpu)
        self._ranks_of: dict[int, list[int]] = {}
        for worker in workers:
            for cpu in worker.cpus:
                self._ranks_of.setdefault(cpu, []).append(worker.rank)
        # Every core is as wide as the longest text on any of them.
        texts = ["00", str(len(machine.cores) - 1)]
        texts += [_mark(self._ranks(core)) for core in machine.cores]
        self._width = math.ceil(max(text_width(text, 10) for text in texts)) + 5

    def boxes(self, cpus: CpuSet, room: float) -> list[Block]:
        """Return the cores of these CPUs in boxes no wider than `room`.

        The cores in a box have one L3 cache and are near the same GPUs, so that the box's label
        holds for each of them.
        """
        members: dict[tuple[int | None, tuple[CpuSet, ...]], list[int]] = {}
        for cpu in cpus:
            if cpu not in self._number_of:  # Only its first CPU stands for a core.
                continue
            number = self._number_of[cpu]
            places = tuple(place for place in self._gpus_at if place & self._machine.cores[number])
            members.setdefault((self._l3_of.get(cpu), places), []).append(number)
        boxes = []
        for (l3, places), cores in members.items():
            gpus = [gpu for place in places for gpu in self._gpus_at[place]]
            boxes.append(self._box(cores, l3, gpus, room))
        return boxes

    def _box(self, cores: list[int], l3: int | None, gpus: list[Device], room: float) -> Block:
        """Return a grid of cores, under a heading that names their cache and their GPUs."""
        cpus = CpuSet().union(*(self._machine.cores[number] for number in cores))
        title = counted(len(cores), "core") if l3 is None else self._l3_title(l3, cpus)
        notes = []
        if near := [gpu.name for gpu in gpus if gpu.cpus]:
            notes.append(f"near {gpu_list(near)}")
        # A GPU whose own CPUs are all offline is near none.
        if far := [gpu.name for gpu in gpus if not gpu.cpus]:
            notes.append(f"nearest to {gpu_list(far)}")
        step = self._width + 1
        per_row = evenly(len(cores), (room - 2 * GAP) / step)
        grid = flow(map(self._core, cores), per_row * step, gap=1)
        inner = max(grid.width, _LEAST_WIDTH)
        labels = [label(title, inner), *(label(note, inner, bold=True) for note in notes)]
        return boxed(stack([flow(labels, inner), grid], 2), WHITE, title, *notes, f"CPUs {cpus}")

    def _l3_title(self, l3: int, shown: CpuSet) -> str:
        whole = self._machine.hardware.l3[l3]
        title = f"l3:{l3}" if whole <= shown else f"part of l3:{l3}"
        if size_bytes := self._l3_sizes.get(whole):
            title += f" {size(size_bytes)}"
        return title

    def _ranks(self, cpus: CpuSet) -> list[int]:
        """Return the ranks that have any of these CPUs."""
        return sorted({rank for cpu in cpus for rank in self._ranks_of.get(cpu, ())})

    def _core(self, number: int) -> Block:
        """Return one core, with a stripe for each thread that is divided among its workers."""
        cpus = self._machine.cores[number]
        ranks = self._ranks(cpus)
        is_plan = bool(self._ranks_of)
        is_e_core = bool(cpus & self._machine.efficiency_cpus)
        name = f"core:{number} (E core)" if is_e_core else f"core:{number}"
        group = new_group(
            f"{name}, CPUs {cpus}",
            f"not allowed: {cpus - self._allowed}" if cpus - self._allowed else "",
            f"rank {numbers(ranks)}" if ranks else "",
        )
        width = self._width
        height = 28 if is_plan else 22
        stripe = height / len(cpus)
        for row, cpu in enumerate(cpus):
            fills = self._fills(cpu, is_e_core)
            share = width / len(fills)
            for column, fill in enumerate(fills):
                rect(group, column * share, row * stripe, share, stripe, fill, radius=0)
        notches = "".join(f"M0 {row * stripe:g}h2" for row in range(1, len(cpus)))
        stroke(group, f"M0 0h{width}v{height}H0z{notches}")
        centred(group, width / 2, 8 if is_plan else 11, str(number), 10)
        if ranks:
            centred(group, width / 2, 21, _mark(ranks), 9, bold=True)
        return Block(group, width, height)

    def _fills(self, cpu: int, is_e_core: bool) -> list[str]:
        """Return the colours of a CPU's stripe, from left to right."""
        if cpu not in self._allowed:
            return [GREYED]
        if cpu in self._ranks_of:
            return [worker_colour(rank) for rank in self._ranks_of[cpu][:_MOST_COLOURS]]
        if self._ranks_of:  # In a plan, a CPU that no worker has is blank.
            return [WHITE]
        return [E_CORE if is_e_core else CORE]


def _mark(ranks: list[int]) -> str:
    """Return the text for a core's ranks: "r3" for one, and "r3+" for several."""
    if not ranks:
        return ""
    return f"r{ranks[0]}+" if len(ranks) > 1 else f"r{ranks[0]}"
