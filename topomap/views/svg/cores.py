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

_LEAST = 136  # room for the title of a box with few cores


class Cores:
    def __init__(self, machine: Machine, workers: Sequence[Placement]) -> None:
        self._machine, self._allowed = machine, machine.allowed_cpus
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
        marks = ["00", str(len(machine.cores) - 1), *(_mark(self._ranks(c)) for c in machine.cores)]
        self._width = math.ceil(max(text_width(mark, 10) for mark in marks)) + 5

    def boxes(self, cpus: CpuSet, room: float) -> list[Block]:
        """The cores in a box are near the same GPUs, so that its label holds for each of them."""
        members: dict[tuple[int | None, tuple[CpuSet, ...]], list[int]] = {}
        for cpu in cpus:
            if (number := self._number_of.get(cpu)) is not None:
                near = tuple(at for at in self._gpus_at if at & self._machine.cores[number])
                members.setdefault((self._l3_of.get(cpu), near), []).append(number)
        return [
            self._box(cores, l3, [gpu for at in near for gpu in self._gpus_at[at]], room)
            for (l3, near), cores in members.items()
        ]

    def _box(self, cores: list[int], l3: int | None, gpus: list[Device], room: float) -> Block:
        cpus = CpuSet().union(*(self._machine.cores[number] for number in cores))
        title = counted(len(cores), "core")
        if l3 is not None:
            whole = self._machine.hardware.l3[l3]
            amount = f" {size(self._l3_sizes[whole])}" if self._l3_sizes.get(whole) else ""
            title = f"{'part of ' * (not whole <= cpus)}l3:{l3}{amount}"
        # A GPU whose own CPUs are all offline is near none.
        near, far = [g.name for g in gpus if g.cpus], [g.name for g in gpus if not g.cpus]
        notes = [f"near {gpu_list(near)}"] if near else []
        notes += [f"nearest to {gpu_list(far)}"] if far else []
        step = self._width + 1
        grid = flow(map(self._core, cores), evenly(len(cores), (room - 2 * GAP) / step) * step, 1)
        inner = max(grid.width, _LEAST)
        heading = flow(
            [label(title, inner), *(label(note, inner, bold=True) for note in notes)], inner
        )
        return boxed(stack([heading, grid], 2), WHITE, title, *notes, f"CPUs {cpus}")

    def _ranks(self, cpus: CpuSet) -> list[int]:
        return sorted({rank for cpu in cpus for rank in self._ranks_of.get(cpu, ())})

    def _core(self, number: int) -> Block:
        cpus = self._machine.cores[number]
        ranks = self._ranks(cpus)
        is_small = bool(cpus & self._machine.efficiency_cpus)
        group = new_group(
            f"core:{number}{' (E core)' * is_small}, CPUs {cpus}",
            f"not allowed: {cpus - self._allowed}" if cpus - self._allowed else "",
            f"rank {numbers(ranks)}" if ranks else "",
        )
        plain = WHITE if self._ranks_of else E_CORE if is_small else CORE
        width, height = self._width, 28 if self._ranks_of else 22
        stripe = height / len(cpus)
        for row, cpu in enumerate(cpus):  # a stripe for each thread, divided among its workers
            fills = [worker_colour(rank) for rank in self._ranks_of.get(cpu, ())[:4]] or [plain]
            fills = fills if cpu in self._allowed else [GREYED]
            share = width / len(fills)
            for column, fill in enumerate(fills):
                rect(group, column * share, row * stripe, share, stripe, fill, r=0)
        notches = "".join(f"M0 {row * stripe:g}h2" for row in range(1, len(cpus)))
        stroke(group, f"M0 0h{width}v{height}H0z{notches}")
        centred(group, width / 2, 8 if self._ranks_of else 11, str(number), 10)
        if ranks:
            centred(group, width / 2, 21, _mark(ranks), 9, bold=True)
        return Block(group, width, height)


def _mark(ranks: list[int]) -> str:
    return f"r{ranks[0]}{'+' * (len(ranks) > 1)}" if ranks else ""
