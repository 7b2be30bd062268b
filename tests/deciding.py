"""The way into the decision, for tests that change no process."""

from functools import partial

from topomap.binding.observe import observe
from topomap.decision.defaults import decide_with_defaults
from topomap.decision.entries.follower import decide_for_follower, follower_request
from topomap.decision.entries.job import decide_for_job
from topomap.decision.entries.process import decide_for_process
from topomap.decision.entries.thread import decide_for_thread
from topomap.decision.entries.workers import decide_for_workers
from topomap.decision.request import Hook, request_for
from topomap.placement.options import OPTIONS

ENTRIES = {
    "process": decide_for_process,
    "thread": decide_for_thread,
    "workers": decide_for_workers,
}


def decided(machine, observed=None, follow=False, role="process", **fields):
    """The decision for a process on a machine. `observed` changes what is seen of the process.

    The keywords are options, or else fields of the request. A follower takes `job` and `near`.
    """
    process = observe(machine, before_start=fields.pop("before_start", False))
    if role == "follower":
        request = follower_request(fields["job"], fields["near"])
        entry = partial(decide_for_follower, job=fields["job"])
    else:
        options = {name: fields.pop(name) for name in OPTIONS.keys() & fields}
        fields["hides_gpus"] = fields.pop("isolate", False)
        request = request_for(options, "decided", takes_rebind=True)._replace(**fields)
        entry = ENTRIES[role]
    if follow:
        entry = partial(decide_for_job, hook=Hook("hook"), starts_workers=role == "workers")
    return decide_with_defaults(entry, machine, process._replace(**observed or {}), request)
