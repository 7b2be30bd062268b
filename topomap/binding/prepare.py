"""Prepares a decision: loads the machine, observes the process, decides, and checks the result."""

import os
from collections.abc import Sequence
from typing import Any

from topomap.binding import apply as applying
from topomap.binding.commit import raise_faults
from topomap.binding.log import append
from topomap.binding.observe import observe
from topomap.decision.entry import decide_here
from topomap.decision.request import Decision, Hook, Request
from topomap.discovery.load import load
from topomap.discovery.machine import Machine
from topomap.environ.ownership import is_disabled
from topomap.model.errors import BindError, FormatError, Notice, Notices, ParseError


def load_for_binding(**options: Any) -> tuple[Machine, Notices]:
    """`load`, except that a bad TOPOMAP_ variable costs a warning and not the job."""
    notices = Notices()
    try:
        return load(**options), notices
    except (FormatError, ParseError) as error:
        ignored = dict.fromkeys(("TOPOMAP_LOCALITY", "TOPOMAP_DRIVER_TIMEOUT"))
        options["env"] = ignored | (options.get("env") or {})
        machine = load(**options)
        if not is_disabled(machine.env):
            notices.add("variable-ignored", f"a TOPOMAP_ variable is ignored: {error}")
        return machine, notices


def prepare(
    machine: Machine,
    request: Request,
    notices: Notices,
    *,
    before_start: bool = False,
    command: Sequence[str] = (),
    follow: bool = False,
    strict: bool = False,
    dry_run: bool = False,
) -> Decision:
    """The decision for this process. Its warnings begin with `notices`. Nothing is changed."""
    obstacle = None
    try:
        if not dry_run:
            applying.APPLIER.check(machine)
    except BindError as error:
        if not machine.is_live:
            raise
        obstacle = Notice("bind-failed", str(error))  # The job goes on, unpinned.
    seen = observe(machine, before_start=before_start, siblings=request.options["map"] == "closest")
    seen = seen._replace(command=command)
    decision = decide_here(machine, seen, request, _hook() if follow else None)
    warnings = Notices(notices, decision.warnings)
    if obstacle:
        decision, warnings = decision.only_variables(), Notices([obstacle])
    elif request.role == "workers" and machine.is_live and not _policy_works(decision, warnings):
        decision = decision.without_policy()
    if request.role == "workers" and not dry_run:  # If the log fails, that is one warning too.
        append("", warnings)
    if strict:
        raise_faults(warnings)
    return decision._replace(warnings=warnings)


def _policy_works(decision: Decision, warnings: Notices) -> bool:
    """Tries the workers' memory policy here, so that a refusal is one warning and not one each."""
    first, applier = decision.bindings[0], applying.APPLIER
    if not first.memory:
        return True
    restore = applier.save_policy()
    accepted = applier.set_policy(first.memory, first.placement, warnings)
    restore()
    return accepted


def _hook() -> Hook:
    from topomap.binding.pool_controls import find_threadpoolctl

    return Hook(
        os.path.join(os.path.dirname(os.path.abspath(__file__)), "hook"), find_threadpoolctl()
    )
