"""Tells workers from their helpers, and from the servers that started them."""

import os
from collections.abc import Callable, Iterator, Mapping
from functools import cache

from topomap.model.cpuset import CpuSet
from topomap.processes.usage import Use
from topomap.sysfs.process import parent_of


class Families:
    def __init__(self, uses: Mapping[int, Use], has_more_open: Callable[[int, int], bool]) -> None:
        self._has_more_open = has_more_open
        self.uses, self._parent, self._mask = dict(uses), cache(parent_of), cache(_mask)
        self.worker_of = cache(self._worker_of)
        # A front end may open one GPU, and start a worker with fewer CPUs for that and for others.
        narrower: dict[int, set[Use]] = {}
        for pid in (pid for pid, use in uses.items() if use.devices and use.certain):
            for elder in (e for e in self.elders(pid) if self._mask(pid) < self._mask(e)):
                narrower.setdefault(elder, set()).add(uses[pid])
        for elder, below in narrower.items():
            if uses[elder] in below and len(below) > 1:
                gpus = {device for use in below for device in use.devices}
                self.uses[elder] = Use(tuple(sorted(gpus, key=lambda gpu: str(gpu.pci))))

    def elders(self, pid: int) -> Iterator[int]:
        """Its ancestors among the processes, nearest first."""
        for _ in range(256):
            if not (pid := self._parent(pid) or 0):
                return
            if pid in self.uses:
                yield pid

    def _worker_of(self, pid: int) -> int:
        """A data loader has no GPU of its own: it has none open, or what its worker left open."""
        use = self.uses[pid]
        for elder in (elder for elder in self.elders(pid) if self.uses[elder].devices):
            theirs = self.uses[elder]
            if not use.certain:
                inherited = set(theirs.devices) <= set(use.devices)
                inherited = inherited and not self._has_more_open(pid, elder)
                if inherited and self._mask(pid) & self._mask(elder):
                    return self.worker_of(elder)
            elif not use.devices:
                return self.worker_of(elder) if theirs.certain else pid
            elif use.devices == theirs.devices:
                return self.worker_of(elder)
        return pid

    def servers_of(self, pid: int) -> set[int]:
        """Ancestors that have its GPUs open, and others too."""
        own = set(self.uses[pid].devices)
        return {elder for elder in self.elders(pid) if own < set(self.uses[elder].devices)}


def _mask(pid: int) -> CpuSet:
    try:
        return CpuSet(os.sched_getaffinity(pid))
    except OSError:  # it has ended
        return CpuSet()
