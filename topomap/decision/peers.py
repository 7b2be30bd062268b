"""The three ways in which a scope is divided, and the layout that an entry hands on."""

from collections.abc import Sequence
from typing import NamedTuple

from topomap.placement.mapping import Gpus
from topomap.placement.values import Cores


class NewWorkers(NamedTuple):
    """The workers that a process is about to start. It gets no cores itself."""

    workers: Sequence[Gpus]  # each worker's GPUs
    slices: Gpus | None = None  # the GPUs that have a slice, if each worker keeps to its GPUs'


class KnownPeers(NamedTuple):
    """The workers that divide the scope, of which this process is one."""

    workers: Sequence[Gpus]
    position: int  # this process's among them
    slices: Gpus | None = None


class UnknownPeers:
    """Others may use the scope too, but their GPUs are not known. So it is not divided."""

    workers: Sequence[Gpus] = ()
    slices: Gpus | None = None


def only(gpus: Gpus, slices: Gpus | None = None) -> KnownPeers:
    """Return a division with one worker, which gets these GPUs' cores or else their slices."""
    return KnownPeers(workers=[gpus], position=0, slices=slices)


class Layout(NamedTuple):
    """How one process comes by its cores."""

    gpus: Gpus  # this process's
    peers: KnownPeers | UnknownPeers
    shared: bool = False  # Workers that are not among its peers may get the same cores.
    may_start_workers: bool = False  # The process probably starts workers of its own.
    announced: Gpus = ()  # what the device variables name, if that is not `gpus`
    why_not_pinned: str | None = None
    cores: Cores = "own"  # For any other way, `peers` says what its own cores would be.
    may_share: bool = False  # If its own cores are too few for its count, it takes shared ones.
    keeps_cpuset: bool = False  # It gets all the cores since it is its job's only worker.
