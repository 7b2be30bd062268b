"""Prepares a decision: loads the machine, observes the process, decides, and checks the result."""

from collections.abc import Sequence
from typing import Any

from topomap.binding import apply as applying
from topomap.binding.commit import raise_faults
from topomap.binding.log import append
from topomap.binding.observe import observe
from topomap.decision.defaults import Entry, decide_with_defaults
from topomap.decision.request import Decision, Request
from topomap.discovery.load import load
from topomap.discovery.machine import Machine
from topomap.environ.ownership import is_disabled
from topomap.model.errors import BindError, FormatError, Notice, Notices, ParseError


def load_for_binding(**options: Any) -> tuple[Machine, Notices]:
    """Return `load`'s machine, and warnings. A bad TOPOMAP_ variable must not cost the job."""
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
    *,
    entry: Entry,
    notices: Notices,
    before_start: bool = False,
    command: Sequence[str] = (),
    strict: bool = False,
    dry_run: bool = False,
) -> Decision:
    """Return an entry's decision for this process. Nothing is changed.

    The decision's warnings begin with `notices`. `before_start` says that the program to be placed
    has yet to start, and `command` is that program.
    """
    obstacle = None if dry_run else _why_nothing_binds(machine)
    wants_siblings = request.options["map"] == "closest"
    process = observe(machine, before_start=before_start, siblings=wants_siblings)
    decision = decide_with_defaults(entry, machine, process._replace(command=command), request)
    warnings = Notices(notices, decision.warnings)
    if obstacle:  # The job goes on, unpinned.
        decision = decision.only_variables()
        warnings = Notices([obstacle])
    # A failure that every new worker would meet is found here, so that it costs only one warning.
    if decision.starts_workers and machine.is_live and not _policy_works(decision, warnings):
        decision = decision.without_policy()
    if decision.starts_workers and not dry_run:
        append("", warnings)
    if strict:
        raise_faults(warnings)
    return decision._replace(warnings=warnings)


def _why_nothing_binds(machine: Machine) -> Notice | None:
    """Return a warning if this system cannot bind. Binding to a recording is an error."""
    try:
        applying.APPLIER.check(machine)
    except BindError as error:
        if not machine.is_live:
            raise
        return Notice("bind-failed", str(error))
    return None


def _policy_works(decision: Decision, warnings: Notices) -> bool:
    """Try the first worker's memory policy in this process, and put the old one back."""
    first = decision.bindings[0]
    applier = applying.APPLIER
    if not first.memory:
        return True
    restore = applier.save_policy()
    accepted = applier.set_policy(first.memory, first.placement, warnings)
    restore()
    return accepted
