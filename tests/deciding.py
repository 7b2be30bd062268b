"""The way into the decision, for tests that change no process."""

from topomap.binding.observe import observe
from topomap.decision.entry import decide_here
from topomap.decision.request import Hook, Request
from topomap.placement.options import OPTIONS, with_defaults


def decided(machine, observed=None, follow=False, **request):
    """The decision for a process on a machine. `observed` changes what is seen of the process."""
    given = {name: request.pop(name) for name in OPTIONS.keys() & request}
    seen = observe(machine, before_start=request.pop("before_start", False))
    request = Request(options=with_defaults(given, ""), **{"stated": frozenset(given)} | request)
    return decide_here(
        machine, seen._replace(**observed or {}), request, Hook("hook") if follow else None
    )
