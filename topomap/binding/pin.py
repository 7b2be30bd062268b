"""`pin` and `pinned`."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Unpack

from topomap.binding import apply as applying
from topomap.binding.apply import apply, raise_warnings
from topomap.binding.observe import load_for_binding, observe
from topomap.binding.undo import Undo, lock
from topomap.decision.decide import decide
from topomap.decision.request import Request
from topomap.discovery.machine import Machine
from topomap.model.device import Device
from topomap.model.errors import (
    BindError,
    Notice,
    Notices,
    PlanError,
    TopomapWarning,
)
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
    machine     a live machine that is already loaded

    The result's `applied` says whether the process was bound.
    """
    placement, undo = _pin("pin", device, dict(options), 3)
    undo.forget()
    return placement


@contextlib.contextmanager
def pinned(device: Target | None = None, **options: Unpack[PinOptions]) -> Iterator[Placement]:
    """As `pin`, but masks, memory policy and variables are put back on leaving the block."""
    placement, undo = _pin("pinned", device, dict(options), 4)
    try:
        yield placement
    finally:
        undo()


def _pin(
    caller: str, device: Target | None, given: dict[str, Any], depth: int
) -> tuple[Placement, Undo]:
    machine, strict = given.pop("machine", None), given.pop("strict", False)
    request, applier = _request(caller, given), applying.APPLIER
    with lock, contextlib.ExitStack() as on_failure:
        machine, notices = (machine, Notices()) if machine else load_for_binding()
        if isinstance(device, str | Device | None):
            request = request._replace(near=device)
        else:
            from topomap.binding.targets import selectors_for

            request = request._replace(near=selectors_for(machine, device) or None)
        seen = observe(machine, siblings=request.options["map"] == "closest")
        (binding,), warnings = decide(machine, seen, request)
        notices.extend(warnings)
        try:
            applier.check(machine)
        except BindError as error:
            if not machine.is_live:
                raise
            notices = Notices([Notice("bind-failed", str(error))])
            binding = binding._replace(binds=False, memory=None)
        if strict:
            raise_warnings(notices)
        on_failure.callback(undo := Undo(binding, applier))
        placement, failures = apply(binding, applier)
        if strict:
            raise_warnings(failures)
        warn(Notices(notices, failures), depth + 1)
        on_failure.pop_all()
    return placement, undo


def warn(notices: Notices, depth: int) -> None:
    for notice in notices:
        warnings.warn(notice.message, TopomapWarning, stacklevel=depth)


def _request(caller: str, given: dict[str, Any]) -> Request:
    rank, size, workers = (given.pop(name, None) for name in ("rank", "size", "workers"))
    memory, rebind = given.pop("memory", None), given.pop("rebind", False)
    if None not in (size, workers) and size != workers:
        raise PlanError(f"size={size} and workers={workers} disagree")
    size = workers if size is None else size
    check_count("size", size)
    if rank is not None and not (isinstance(rank, int) and 0 <= rank < (size or rank + 1)):
        raise PlanError(f"rank must be from 0 to {size - 1 if size else 'size - 1'}, not {rank!r}")
    return Request(None, with_defaults(given, caller), rank, size, memory=memory, rebind=rebind)
