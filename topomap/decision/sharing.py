"""Whether a worker gets cores of its own, or shares those near its GPU with its neighbours.

Own cores suit ranks that all do the same work. In training, one rank often prepares data, evaluates
or saves while the others wait, and then needs their cores. So topomap gives own cores only where it
deals out the GPUs itself, or is asked to. The manual has this as the table "Own and shared cores".
"""

from topomap.decision.situation import Layout, Situation
from topomap.placement.mapping import Gpus
from topomap.placement.planner import is_jobs_own
from topomap.placement.values import Cores


def with_cores(case: Situation, layout: Layout) -> Layout:
    """Return the layout with the way in which this process comes by its cores."""
    if layout.cause or case.request.role == "workers" or not _are_gpus(case.near):
        return layout
    chose_gpus = bool(case.near or case.own_gpus)
    may_share = chose_gpus and _may_share(case, layout)
    return layout._replace(cores=_cores(case, layout), may_share=may_share)


def _cores(case: Situation, layout: Layout) -> Cores:
    me, scope = case.rank, case.scope
    if me and me.bound:
        return "own"
    if scope.dealt or scope.sharing or keeps_cpuset(case, layout):
        return "all"
    if case.request.role == "job" and case.is_alone:
        return "spare" if layout.gpus and _are_gpus(layout.gpus) and not scope.sliced else "own"
    if case.asks_for_own_cores or not _may_share(case, layout):
        return "own"
    assert me
    if case.near or case.own_gpus:
        return "shared"
    # This rank takes the GPU that topomap deals it.
    if not me.launcher:
        return "own"
    is_beyond_the_plan = layout.position is None
    return "shared" if me.launcher.starts_training or is_beyond_the_plan else "own"


def _may_share(case: Situation, layout: Layout) -> bool:
    """Whether it is a rank or a follower, in a job whose workers all have GPUs."""
    me, role = case.rank, case.request.role
    if not me or me.bound or layout.is_launcher or role == "thread":
        return False
    has_peers = me.size != 1 or role == "follower"
    return has_peers and bool(layout.gpus) and _are_gpus((*layout.gpus, *case.devices))


def keeps_cpuset(case: Situation, layout: Layout) -> bool:
    """Whether it is the only worker of a job whose cpuset is its own, and asks for no less."""
    request, scope, gpus = case.request, case.scope, layout.gpus
    if not gpus or case.asks_for_own_cores or scope.sliced or scope.share:
        return False
    if request.role == "follower":  # Its job has settled how much of the cpuset to keep.
        return len(gpus) == 1 and case.devices == gpus and not case.has_known_peers
    if request.role == "thread" or request.near or case.is_listed or not case.is_alone:
        return False
    each = case.options["gpus_per_worker"]
    is_one_worker = each == "auto" or len(gpus) <= each
    has_every_slice = set(case.slice_owners(gpus)) <= set(gpus)
    return is_one_worker and has_every_slice and is_jobs_own(case.machine, scope.cpus, gpus)


def _are_gpus(devices: Gpus) -> bool:
    return all(device.kind in ("gpu", "accelerator") and device.pci for device in devices)
