"""A job on picked GPUs: `run --pick` and `claim`."""

import contextlib
import math
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Unpack

from topomap.binding import apply as applying
from topomap.binding.commit import Commit, warn
from topomap.binding.prepare import load_for_binding, prepare
from topomap.decision.decide import check_pick
from topomap.decision.request import Decision, Request
from topomap.discovery.holders import claims, computing
from topomap.discovery.machine import Machine
from topomap.model.arguments import plain
from topomap.model.errors import Notices, PlanError, TopomapError, listing
from topomap.placement.options import Options, Policy, with_defaults
from topomap.placement.picking import choices, pick, pick_warnings
from topomap.placement.values import Placement
from topomap.sysfs.process import has_own_proc, open_files


@contextlib.contextmanager
def picked_job(
    machine: Machine,
    request: Request,
    notices: Notices,
    wait: float | None,
    say: Callable[[str], None],
    **how: Any,
) -> Iterator[Decision]:
    """`prepare` for picked GPUs, which are held within the block. With no `wait`, it only looks."""
    check_pick(machine, request)
    if request.rebind:
        machine = Machine(machine.source._replace(cpus=machine.source.cgroup_cpus))
    with contextlib.ExitStack() as stack:
        if wait is None or not machine.is_live:
            picked = pick(machine, request.options, computing(machine, notices) | claims(machine))
        else:
            from topomap.launch.claims import claimed  # It needs fcntl, which Windows lacks.

            if wait:
                _check_possible(machine, request, notices, how)
            picked = stack.enter_context(claimed(machine, request.options, wait, notices, say))
        notices.extend(pick_warnings(machine))
        yield prepare(machine, request._replace(picked=picked), notices, **how)


def _check_possible(
    machine: Machine, request: Request, notices: Notices, how: Mapping[str, Any]
) -> None:
    """It is no use to wait if the request would fail whichever GPUs came free."""
    errors = []
    for picked in choices(machine, request.options):
        try:
            prepare(machine, request._replace(picked=picked), notices, **how)
            return
        except TopomapError as error:
            errors.append(error)
    raise errors[0]


@contextlib.contextmanager
def claim(
    count: int,
    *,
    wait: bool | float = False,
    memory: Policy | None = None,
    strict: bool = False,
    **options: Unpack[Options],
) -> Iterator[Placement]:
    """Claim the best `count` free GPUs, hide the others, and bind this process to their slices.

    All that ends with the block. `wait` is True, or seconds. With too few free, this raises
    PlanError. It takes the keywords of `plan`, and `memory` and `strict` as `pin` does.
    """
    request = Request(
        options=with_defaults({**options, "pick": count}, "claim"),
        memory=memory,
        stated=frozenset(options),
    )
    if not isinstance(wait := plain(wait), int | float) or not wait >= 0 or count is None:
        raise PlanError(
            f"claim takes a count, and True or seconds for wait, not {count!r} and {wait!r}"
        )
    machine, notices = load_for_binding()
    applying.APPLIER.check(machine)
    nodes = {f"/dev/{unit.node}" for vendor in machine.inventory.vendors for unit in vendor.units}
    if machine.is_live and has_own_proc() and (opened := sorted(nodes & open_files("self"))):
        message = f"this process has opened {listing(opened, 2)}, so its GPU runtime has started"
        notices.add("not-isolated", f"{message} and will not see the claim; claim first")
    seconds = math.inf if wait is True else wait
    with (
        _only_claim(),
        picked_job(machine, request, notices, seconds, _say, strict=strict) as decision,
        Commit(decision.bindings[0], strict, is_block=True) as commit,
    ):
        warn(Notices(decision.warnings, commit.warnings), 4)
        yield commit.placement


_CLAIMS: dict[int, object] = {}  # the open one, by process, since a fork copies this


@contextlib.contextmanager
def _only_claim() -> Iterator[None]:
    if _CLAIMS.setdefault(os.getpid(), token := object()) is not token:
        raise PlanError("this process has a claim open, and one mask and one set of visible GPUs")
    try:
        yield
    finally:
        _CLAIMS.pop(os.getpid(), None)


def _say(message: str) -> None:
    print(f"topomap: {message}", file=sys.stderr, flush=True)
