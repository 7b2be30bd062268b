"""A job on picked GPUs: `run --pick` and `claim`."""

import contextlib
import math
import os
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple, Unpack

from topomap.binding import apply as applying
from topomap.binding.apply import apply, raise_warnings
from topomap.binding.observe import load_for_binding, observe
from topomap.binding.pin import warn
from topomap.binding.undo import Undo, lock
from topomap.decision import variables
from topomap.decision.decide import decide
from topomap.decision.launchers import read_rank
from topomap.decision.request import Decision, Observation, Request
from topomap.decision.share import Share
from topomap.discovery.holders import claims, computing
from topomap.discovery.machine import Machine
from topomap.model.errors import BindError, Notices, PlanError, listing
from topomap.placement.options import Options, Policy, with_defaults
from topomap.placement.picking import Picked, pick, pick_warnings
from topomap.placement.planner import describe, slices_of
from topomap.placement.usable import usable_cores
from topomap.placement.values import Placement
from topomap.sysfs.process import has_own_proc, open_files


class PickedJob(NamedTuple):
    """What to decide from, as if the job had been started with only those GPUs and their cores."""

    machine: Machine
    state: Observation
    request: Request
    variables: variables.Changes  # they hide the other GPUs
    reason: str

    def complete(self, decision: Decision) -> Decision:
        first, *rest = (
            b._replace(variables=self.variables | b.variables) for b in decision.bindings
        )
        placement = first.placement._replace(reason=f"{first.placement.reason}; {self.reason}")
        return decision._replace(bindings=[first._replace(placement=placement), *rest])


@contextlib.contextmanager
def picked_job(
    machine: Machine,
    request: Request,
    notices: Notices,
    wait: float | None,
    say: Callable[[str], None],
) -> Iterator[PickedJob]:
    """Holds the claim within the block. With None for `wait`, it only looks."""
    if request.near:
        raise PlanError("--pick chooses the GPUs, so it cannot take --near; --devices narrows it")
    if (me := read_rank(machine.env)) and me.launcher and me.size != 1:
        raise PlanError(
            f"--pick goes outside a launcher, and this is one of {me.launcher.name}'s ranks: "
            "write topomap run --pick N -- LAUNCHER ..."
        )
    usable_cores(machine, machine.allowed_cpus, request.options)  # a wrong option need not wait
    if request.rebind:
        machine = Machine(machine.source._replace(cpus=machine.source.cgroup_cpus))
    with contextlib.ExitStack() as stack:
        if wait is None or not machine.is_live:
            picked = pick(machine, request.options, computing(machine, notices) | claims(machine))
        else:
            from topomap.binding.claims import claimed

            picked = stack.enter_context(claimed(machine, request.options, wait, notices, say))
        notices.extend(pick_warnings(machine))
        yield _job(machine, request, picked, notices)


def _job(machine: Machine, request: Request, picked: Picked, notices: Notices) -> PickedJob:
    cpus, failures = slices_of(machine, picked.devices, request.options), Notices()
    share = Share(describe(machine, [picked.devices], [cpus])[0])
    changes = variables.isolate(machine, share, failures)[1]
    if machine.catalog.vendor and not changes:  # it would use GPUs that others have claimed
        raise BindError("; ".join(failure.message for failure in failures))
    notices.extend(failures)
    state, hiding = observe(machine), {k: v for k, v in changes.items() if v is not None}
    answers = tuple(machine.drivers.answers)
    inside = Machine(machine.source._replace(env={**machine.env, **hiding}, answers=answers))
    gpus = tuple(inside.device(device.name) for device in picked.devices)
    options = request.options | {"pick": None, "devices": gpus, "slice": True}
    return PickedJob(
        inside,
        state._replace(env={**state.env, **hiding}, found=cpus),
        request._replace(options=options, picked=gpus, rebind=False),
        changes,
        picked.reason,
    )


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
    request = Request(options=with_defaults({**options, "pick": count}, "claim"), memory=memory)
    if not isinstance(wait, int | float) or not wait >= 0 or count is None:
        raise PlanError(
            f"claim takes a count, and True or seconds for wait, not {count!r} and {wait!r}"
        )
    (machine, notices), applier = load_for_binding(), applying.APPLIER
    applier.check(machine)
    seconds = math.inf if wait is True else wait
    with _only_claim(), picked_job(machine, request, notices, seconds, _say) as job:
        (binding,), warnings = job.complete(decide(job.machine, job.state, job.request))
        notices.extend(warnings)
        if binding.holder:  # a pin() within the block divides it, and does not replace it
            binding = binding._replace(holder=binding.holder._replace(pinned_by=None))
        nodes = {
            f"/dev/{unit.node}" for vendor in machine.inventory.vendors for unit in vendor.units
        }
        if machine.is_live and has_own_proc() and (opened := sorted(nodes & open_files("self"))):
            message = (
                f"this process has opened {listing(opened, 2)}, so its GPU runtime has started"
            )
            notices.add("not-isolated", f"{message} and will not see the claim; claim first")
        if strict:
            raise_warnings(notices)
        with lock:
            undo = Undo(binding, applier)
        try:
            with lock:
                placement, failures = apply(binding, applier)
            if strict:
                raise_warnings(failures)
            warn(Notices(notices, failures), 4)
            yield placement
        finally:
            undo()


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
