"""A job on picked GPUs: `run --pick` and `claim`."""

import contextlib
import math
import os
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Unpack

from topomap.binding import apply as applying
from topomap.binding.commit import Commit, warn
from topomap.binding.prepare import load_for_binding, prepare
from topomap.decision.entries.process import decide_for_process
from topomap.decision.request import Decision, Request, request_for
from topomap.discovery.holders import claims, computing
from topomap.discovery.machine import Machine
from topomap.environ.launchers import read_rank
from topomap.model.arguments import plain
from topomap.model.errors import Notices, PlanError, TopomapError, listing
from topomap.placement.options import Options
from topomap.placement.picking import choices, pick, pick_warnings
from topomap.placement.values import Placement
from topomap.sysfs.process import has_own_proc, open_files

Decide = Callable[[Machine, Request], Decision]


@contextlib.contextmanager
def picked_job(
    machine: Machine,
    request: Request,
    decide: Decide,
    *,
    notices: Notices,
    wait: float | None,
    say: Callable[[str], None],
) -> Iterator[Decision]:
    """Pick GPUs, hold them within the block, and yield what `decide` makes of the job.

    It waits for free GPUs for up to `wait` seconds. With None, it only looks, and claims nothing.
    """
    _check_request(machine, request)
    if request.options["rebind"]:
        machine = Machine(machine.source._replace(cpus=machine.source.cgroup_cpus))
    with contextlib.ExitStack() as stack:
        if wait is None or not machine.is_live:
            picked = pick(machine, request.options, computing(machine, notices) | claims(machine))
        else:
            from topomap.launch.claims import claimed  # It needs fcntl, which Windows lacks.

            if wait:
                _check_possible(machine, request, decide)
            picked = stack.enter_context(claimed(machine, request.options, wait, notices, say))
        notices.extend(pick_warnings(machine))
        yield decide(machine, request._replace(picked=picked))


def _check_request(machine: Machine, request: Request) -> None:
    """Raise PlanError if `--pick` cannot be used here at all."""
    if request.near:
        raise PlanError(
            "--pick chooses the GPUs, so it cannot take --near; to limit its choice, use --devices"
        )
    local = read_rank(machine.env)
    if local and local.launcher and local.size != 1:
        raise PlanError(
            f"--pick goes outside a launcher, and this is one of {local.launcher.name}'s ranks: "
            "write topomap run --pick N -- LAUNCHER ..."
        )


def _check_possible(machine: Machine, request: Request, decide: Decide) -> None:
    """Raise now, and do not wait, if the request would fail whichever GPUs came free."""
    errors = []
    for picked in choices(machine, request.options):
        try:
            decide(machine, request._replace(picked=picked))
            return
        except TopomapError as error:
            errors.append(error)
    raise errors[0]


@contextlib.contextmanager
def claim(
    count: int, *, wait: bool | float = False, strict: bool = False, **options: Unpack[Options]
) -> Iterator[Placement]:
    """Claim the best `count` free GPUs, hide the others, and bind this process to their slices.

    Yields the placement. All of that ends with the block:

        with topomap.claim(2, wait=True) as placement:
            train(placement.device_indices)

    `wait` is True, or a number of seconds. With too few GPUs free, this raises PlanError. It takes
    the keywords of `plan`, and `strict` as `pin` does.
    """
    request = request_for({**options, "pick": count}, "claim")
    wait = plain(wait)
    if not isinstance(wait, int | float) or not wait >= 0 or count is None:
        raise PlanError(
            f"claim() takes a number of GPUs, and wait=True or a number of seconds, not {count!r} "
            f"and wait={wait!r}"
        )
    machine, notices = load_for_binding()
    applying.APPLIER.check(machine)
    if opened := _open_gpus(machine):
        message = f"this process has opened {listing(opened, 2)}, so its GPU runtime has started"
        notices.add(
            "not-isolated",
            f"{message} and will not see the claim; claim first, before anything uses a GPU",
        )
    decide = partial(prepare, entry=decide_for_process, notices=notices, strict=strict)
    seconds = math.inf if wait is True else wait
    with (
        _only_claim(),
        picked_job(machine, request, decide, notices=notices, wait=seconds, say=_say) as decision,
        Commit(decision.bindings[0], strict, is_block=True) as commit,
    ):
        warn(Notices(decision.warnings, commit.warnings), 4)
        yield commit.placement


def _open_gpus(machine: Machine) -> list[str]:
    """Return the GPUs' device files that this process has open."""
    if not machine.is_live or not has_own_proc():
        return []
    files = {f"/dev/{unit.node}" for vendor in machine.inventory.vendors for unit in vendor.units}
    return sorted(files & open_files("self"))


_CLAIMS: dict[int, object] = {}  # a token for the open claim, by process, since a fork copies it


@contextlib.contextmanager
def _only_claim() -> Iterator[None]:
    """Raise PlanError if this process is already inside a claim."""
    token = object()
    if _CLAIMS.setdefault(os.getpid(), token) is not token:
        raise PlanError(
            "this process has a claim open, and can hold only one at a time; claim all the GPUs "
            "at once, or make each claim in a process of its own"
        )
    try:
        yield
    finally:
        _CLAIMS.pop(os.getpid(), None)


def _say(message: str) -> None:
    print(f"topomap: {message}", file=sys.stderr, flush=True)
