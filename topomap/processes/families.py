"""Tells workers from their helpers, and from the servers that started them."""

import os
from collections.abc import Callable, Mapping
from functools import cache

from topomap.model.cpuset import CpuSet
from topomap.processes.ancestry import ancestors
from topomap.processes.usage import Use


class Families:
    """How some processes are related, given the GPUs that each of them uses.

    A process's *elders* are those of its ancestors that are among the given processes.
    `has_more_open` is `Usage.has_more_open`.
    """

    def __init__(self, uses: Mapping[int, Use], has_more_open: Callable[[int, int], bool]) -> None:
        self.uses = dict(uses)
        self.elders = cache(self._elders)
        self.worker_of = cache(self._worker_of)
        self._has_more_open = has_more_open
        self._mask = cache(_mask)
        self.uses |= self._front_ends()

    def _front_ends(self) -> dict[int, Use]:
        """Return each front end, with the GPUs of all its workers as its use.

        A front end may open one GPU, and then start workers with fewer CPUs for that GPU and for
        others. Without this, the worker on that GPU would pass for the front end's helper.
        """
        narrower_uses: dict[int, set[Use]] = {}  # For each elder, of descendants with fewer CPUs.
        for pid, use in self.uses.items():
            if not use.devices or not use.certain:
                continue
            for elder in self.elders(pid):
                if self._mask(pid) < self._mask(elder):
                    narrower_uses.setdefault(elder, set()).add(use)
        front_ends = {}
        for elder, below in narrower_uses.items():
            if self.uses[elder] in below and len(below) > 1:
                gpus = {device for use in below for device in use.devices}
                front_ends[elder] = Use(tuple(sorted(gpus, key=lambda gpu: str(gpu.pci))))
        return front_ends

    def _elders(self, pid: int) -> tuple[int, ...]:
        """Return a process's elders, nearest first."""
        for ancestor in ancestors(pid):
            if ancestor in self.uses:
                return (ancestor, *self.elders(ancestor))
        return ()

    def _worker_of(self, pid: int) -> int:
        """Return the worker that a process helps, or the process itself if it is no helper.

        A helper, such as a data loader, has no GPU of its own: it has none open, or only those
        that its worker left open.
        """
        use = self.uses[pid]
        for elder in self.elders(pid):
            elder_use = self.uses[elder]
            if not elder_use.devices:
                continue
            if not use.certain:
                if self._has_inherited_gpus(pid, elder) and self._mask(pid) & self._mask(elder):
                    return self.worker_of(elder)
            elif not use.devices:
                return self.worker_of(elder) if elder_use.certain else pid
            elif use.devices == elder_use.devices:
                return self.worker_of(elder)
        return pid

    def _has_inherited_gpus(self, pid: int, elder: int) -> bool:
        """Return whether a process may use all its elder's GPUs, and has opened none for itself."""
        may_use_all = set(self.uses[elder].devices) <= set(self.uses[pid].devices)
        return may_use_all and not self._has_more_open(pid, elder)

    def servers_of(self, pid: int) -> set[int]:
        """Return the elders that have a process's GPUs open, and other GPUs too."""
        gpus = set(self.uses[pid].devices)
        return {elder for elder in self.elders(pid) if gpus < set(self.uses[elder].devices)}


def _mask(pid: int) -> CpuSet:
    """Return the CPUs that a process's main thread may run on, or none if the process has ended."""
    try:
        return CpuSet(os.sched_getaffinity(pid))
    except OSError:
        return CpuSet()
