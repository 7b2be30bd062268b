"""`pin` and `pinned`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Unpack

from topomap.binding.commit import Commit, lock, warn
from topomap.binding.prepare import load_for_binding, prepare
from topomap.binding.targets import selectors_for
from topomap.decision.request import Request
from topomap.discovery.machine import Machine
from topomap.model.arguments import plain
from topomap.model.errors import Notices, PlanError
from topomap.placement.options import Options, Policy, check_count, with_defaults
from topomap.placement.values import Placement

if TYPE_CHECKING:
    from topomap.binding.targets import Target


class PinOptions(Options, total=False):
    rank: int | None
    size: int | None
    workers: int | None
    memory: Policy | None
    rebind: bool
    strict: bool
    thread: bool
    machine: Machine | None


def pin(device: Target | None = None, **options: Unpack[PinOptions]) -> Placement:
    """Move every thread of this process near its GPU, or near `device`.

    That is a selector or several, a number or a torch.device for the runtime's device of that
    number, or anything that `locate` takes.

    Takes the keywords of `plan`, and:

    rank, size  this worker's place among those on the machine, in place of the launcher's
    memory      "preferred", "bind" or "interleave", for the calling thread
    rebind      plan from the cgroup's CPUs, ignoring the mask that the launcher gave
    strict      raise BindError in place of each TopomapWarning
    thread      bind only the calling thread, within the process's CPUs, and export nothing
    machine     a live machine that is already loaded

    The result's `applied` says whether the process was bound.
    """
    commit, notices = _pin("pin", device, dict(options))
    with commit:  # A warning that the program has made an error undoes the binding.
        warn(notices, 3)
        return commit.keep().placement


@contextlib.contextmanager
def pinned(device: Target | None = None, **options: Unpack[PinOptions]) -> Iterator[Placement]:
    """As `pin`, but masks, memory policy and variables are put back on leaving the block."""
    commit, notices = _pin("pinned", device, dict(options))
    with commit:
        warn(notices, 4)
        yield commit.placement


def _pin(caller: str, device: Target | None, given: dict[str, Any]) -> tuple[Commit, Notices]:
    machine, strict = given.pop("machine", None), given.pop("strict", False)
    request = _request(caller, given)
    with lock:
        machine, notices = (machine, Notices()) if machine else load_for_binding()
        is_plain = isinstance(device, str | None)
        near: Any = device if is_plain else selectors_for(machine, device) or None
        decision = prepare(machine, request._replace(near=near), notices, strict=strict)
        commit = Commit(decision.bindings[0], strict, is_block=caller == "pinned")
    return commit, Notices(decision.warnings, commit.warnings)


def _request(caller: str, given: dict[str, Any]) -> Request:
    rank, size, workers = (plain(given.pop(name, None)) for name in ("rank", "size", "workers"))
    thread, stated = given.pop("thread", False), frozenset(given)
    if thread and given.get("omp"):
        raise PlanError("thread=True exports no variables, so it cannot take omp=True")
    if thread:  # A site's count of cores, and its NICs, are for whole workers.
        stated |= {"cores_per_worker", "nic"}
    memory, rebind = given.pop("memory", None), given.pop("rebind", False)
    if None not in (size, workers) and size != workers:
        raise PlanError(f"size={size} and workers={workers} disagree")
    size = workers if size is None else size
    check_count("size", size)
    if rank is not None and not (isinstance(rank, int) and 0 <= rank < (size or rank + 1)):
        raise PlanError(f"rank must be from 0 to {size - 1 if size else 'size - 1'}, not {rank!r}")
    return Request(
        "thread" if thread else "process",
        None,
        with_defaults(given, caller),
        rank,
        size,
        memory,
        rebind,
        stated=stated,
    )
