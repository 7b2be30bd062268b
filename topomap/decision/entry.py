"""The way into the decision: the site's defaults first, then a followed job or a plain request."""

from topomap.decision.decide import decide
from topomap.decision.defaults import with_site_defaults
from topomap.decision.request import Decision, Hook, Observation, Request
from topomap.discovery.machine import Machine
from topomap.environ.ownership import Environment, is_disabled
from topomap.model.errors import Notices


def decide_here(
    machine: Machine, seen: Observation, request: Request, hook: Hook | None = None
) -> Decision:
    """With `hook`, it is for a job that is to be followed."""

    def attempt(filled: Request) -> Decision:
        if not hook:
            return decide(machine, seen, filled)
        from topomap.decision.following import decide_job

        return decide_job(machine, seen, filled, hook)

    env, ignored = Environment(seen.env), Notices()
    if seen.has_policy and not env.state.has_policy:  # The user set it, as with numactl.
        request = request._replace(stated=request.stated | {"memory", "memory_nodes"})
    found = env.first_found(seen.found)
    decision = with_site_defaults(machine, seen.env, found, request, attempt, ignored)
    if is_disabled(seen.env):
        return decision
    return decision._replace(warnings=Notices(ignored, decision.warnings))
