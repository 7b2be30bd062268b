"""`follow`: each process takes the share of the GPU that it selects, which hook/ notices."""

import os
import sys
from types import SimpleNamespace
from typing import Any, Unpack

from topomap.binding.commit import Commit, lock, warn
from topomap.binding.hook import _topomap_follow
from topomap.binding.log import log, signed
from topomap.binding.observe import observe
from topomap.binding.prepare import load_for_binding, prepare
from topomap.binding.targets import selectors_for
from topomap.decision.allot import not_pinned
from topomap.decision.environment import Environment
from topomap.decision.following import follower
from topomap.decision.request import Request
from topomap.decision.state import FOLLOW, Job
from topomap.model.errors import Notice, Notices, SelectorError
from topomap.placement.options import Options, Policy, with_defaults


def follow(
    *, memory: Policy | None = None, strict: bool = False, **options: Unpack[Options]
) -> None:
    """From now on, pin this process and its descendants as they select GPUs through PyTorch.

    Takes the keywords of `plan`, and `memory` and `strict` as `pin` does. Within a job that
    another process already follows, as when a worker runs the script again, the job's terms stay.
    """
    request = Request(
        options=with_defaults(options, "follow"), memory=memory, stated=frozenset(options)
    )
    job = Environment(os.environ).job
    if not job or (job.pid == os.getpid() and (options or memory)):
        machine, notices = load_for_binding()
        with lock:
            decision = prepare(machine, request, notices, follow=True, strict=strict)
            commit = Commit(decision.bindings[0], strict).keep()
        warn(Notices(decision.warnings, commit.warnings), 3)
    sys.modules.get("_topomap_follow", _topomap_follow).install()


def on_select(kind: str, device: Any, selected: list[str]) -> list[str]:
    """Pin this process near `device` and the GPUs in `selected`. Returns what to warn of.

    `kind` is the module of torch that `device` was given to.
    """
    if isinstance(device, str):  # as in "cuda:1"
        kind, _, number = device.partition(":")
        device = int(number) if number.isdecimal() else None
    elif hasattr(device, "type"):
        kind, device = device.type, device.index
    if device is None or device < 0 or kind == "cpu":  # it selects nothing
        return []
    if not (job := Environment(os.environ).job):
        return [f"this process is not pinned: {FOLLOW} is damaged"]
    machine, _ = load_for_binding()
    target = device if kind == "accelerator" else SimpleNamespace(type=kind, index=device)
    (selector,) = map(str, selectors_for(machine, target))
    try:
        gpu = machine.device(selector)
        if doubt := (vendor := machine.inventory.vendor_of(gpu)) and vendor.numbering.doubt:
            raise SelectorError(doubt)
    except SelectorError as error:
        notices = Notices([Notice("numbering-uncertain", f"this process is not pinned: {error}")])
        log(not_pinned(machine, observe(machine).mask, str(error)), notices)
        return _messages(notices, job)
    if gpu.name in selected:
        return []
    selected.append(gpu.name)
    with lock:
        decision = prepare(machine, follower(job, selected), Notices())
        notices = Notices(decision.warnings, Commit(decision.bindings[0]).keep().warnings)
    return _messages(notices, job)


def _messages(notices: Notices, job: Job) -> list[str]:
    """Those that the job has not given already, as one."""
    text = "; ".join(each.message for each in notices if each.code not in job.warned)
    return [signed(text)] if text else []
