"""`pin` and `pinned`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Unpack

from topomap.binding.commit import Commit, lock, warn
from topomap.binding.prepare import load_for_binding, prepare
from topomap.binding.targets import selectors_for
from topomap.decision.entries.process import decide_for_process
from topomap.decision.entries.thread import decide_for_thread
from topomap.decision.request import request_for
from topomap.discovery.machine import Machine
from topomap.model.arguments import plain
from topomap.model.errors import Notices, PlanError
from topomap.placement.options import Options, Trait, check_count, having
from topomap.placement.values import Placement

if TYPE_CHECKING:
    from topomap.binding.targets import Target


class PinOptions(Options, total=False):
    rank: int | None
    size: int | None
    workers: int | None
    strict: bool
    thread: bool
    machine: Machine | None


def pin(device: Target | None = None, **options: Unpack[PinOptions]) -> Placement:
    """Move every thread of this process near its GPU, or near `device`.

    Returns the placement, whose `applied` says whether the process was bound:

        placement = topomap.pin()  # this rank's GPU
        torch.cuda.set_device(placement.device_indices[0])

    `device` is a selector or several, a number or a torch.device for the runtime's device of
    that number, or anything that `locate` takes.

    Takes the keywords of `plan`, and:

    rank, size  this worker's place among those on the machine, in place of the launcher's
    memory      "preferred", "bind" or "interleave", for the calling thread
    rebind      plan from the cgroup's CPUs, ignoring the mask that the launcher gave
    strict      raise BindError in place of each TopomapWarning
    thread      bind only the calling thread, within the process's CPUs, and export nothing
    machine     a live machine that is already loaded
    """
    commit, notices = _pin("pin", device, dict(options), is_block=False)
    with commit:  # A warning that the program has made an error undoes the binding.
        warn(notices, 3)
        return commit.keep().placement


@contextlib.contextmanager
def pinned(device: Target | None = None, **options: Unpack[PinOptions]) -> Iterator[Placement]:
    """Pin as `pin` does, and put masks, memory policy and variables back after the block.

    Yields the placement:

        with topomap.pinned("cuda:1") as placement:
            batch = load_batch()
    """
    commit, notices = _pin("pinned", device, dict(options), is_block=True)
    with commit:
        warn(notices, 4)
        yield commit.placement


def _pin(
    caller: str, device: Target | None, keywords: dict[str, Any], *, is_block: bool
) -> tuple[Commit, Notices]:
    """Decide and bind. Returns the commit, which is yet to be kept or undone, and warnings."""
    machine = keywords.pop("machine", None)
    strict = keywords.pop("strict", False)
    is_thread = keywords.pop("thread", False)
    rank, size = _pop_rank_and_size(keywords)
    request = request_for(keywords, caller, takes_rebind=True)._replace(rank=rank, size=size)
    if is_thread:
        if request.options["omp"]:
            raise PlanError("thread=True exports no variables, so it cannot take omp=True")
        request = request._replace(
            stated=request.stated.union(having(Trait.NO_DEFAULT_FOR_THREADS))
        )
    with lock:
        machine, notices = (machine, Notices()) if machine else load_for_binding()
        near = device if isinstance(device, str | None) else selectors_for(machine, device) or None
        entry = decide_for_thread if is_thread else decide_for_process
        decision = prepare(
            machine, request._replace(near=near), entry=entry, notices=notices, strict=strict
        )
        commit = Commit(decision.bindings[0], strict, is_block=is_block)
    return commit, Notices(decision.warnings, commit.warnings)


def _pop_rank_and_size(keywords: dict[str, Any]) -> tuple[int | None, int | None]:
    """Take `rank`, `size` and its other name `workers` out of the keywords, and check them."""
    rank, size, workers = (plain(keywords.pop(name, None)) for name in ("rank", "size", "workers"))
    if size is None:
        size = workers
    elif workers not in (None, size):
        raise PlanError(f"size={size} and workers={workers} disagree")
    check_count("size", size)
    is_valid = isinstance(rank, int) and rank >= 0 and (size is None or rank < size)
    if rank is not None and not is_valid:
        raise PlanError(f"rank must be from 0 to {size - 1 if size else 'size - 1'}, not {rank!r}")
    return rank, size
