"""Whether a worker gets cores of its own, or shares those near its GPU with its neighbours.

Own cores suit ranks that all do the same work. In training, one rank often prepares data, evaluates
or saves while the others wait, and then needs their cores. So topomap gives own cores only where it
deals out the GPUs itself, or is asked to. The manual has this as the table "Own and shared cores".
"""

from topomap.decision.peers import Layout, UnknownPeers
from topomap.decision.situation import Situation
from topomap.placement.mapping import Gpus
from topomap.placement.planner import is_jobs_own
from topomap.placement.values import Cores


def with_cores(
    situation: Situation, layout: Layout, *, has_peers: bool, is_only_worker: bool
) -> Layout:
    """Return the layout with the way in which the process comes by its cores.

    `has_peers` says that there may be workers to share cores with. `is_only_worker` says that the
    process is the only worker of a job whose cpuset is its own.
    """
    if layout.why_not_pinned or not are_gpus(situation.near):
        return layout
    local = situation.rank
    scope = situation.scope
    if local and local.bound:
        return layout
    may_share = (
        has_peers
        and not layout.may_start_workers
        and bool(layout.gpus)
        and are_gpus((*layout.gpus, *situation.devices))
    )
    asks_for_less = situation.asks_for_own_cores or scope.sliced or scope.share is not None
    keeps_cpuset = is_only_worker and not asks_for_less
    chose_gpus = bool(situation.near or situation.own_gpus)

    cores: Cores = "own"
    if scope.started_worker or scope.sharing or keeps_cpuset:
        cores = "all"
    elif may_share and not situation.asks_for_own_cores:
        cores = "shared" if chose_gpus or _shares_when_dealt(situation, layout) else "own"
    return layout._replace(
        cores=cores, may_share=may_share and chose_gpus, keeps_cpuset=keeps_cpuset
    )


def _shares_when_dealt(situation: Situation, layout: Layout) -> bool:
    """Whether a rank shares cores even though topomap has dealt it its GPU."""
    launcher = situation.rank.launcher if situation.rank else None
    is_beyond_the_plan = isinstance(layout.peers, UnknownPeers)
    return launcher is not None and (launcher.starts_training or is_beyond_the_plan)


def has_cpuset_to_itself(situation: Situation, layout: Layout) -> bool:
    """Whether a process that names no device is the only worker in its job's own cpuset."""
    gpus = layout.gpus
    per_worker = situation.options["gpus_per_worker"]
    if not gpus or situation.request.near or situation.is_listed or not situation.is_alone:
        return False
    is_one_worker = per_worker == "auto" or len(gpus) <= per_worker
    has_every_slice = set(situation.slice_owners(gpus)) <= set(gpus)
    is_own = is_jobs_own(situation.machine, situation.scope.cpus, gpus)
    return is_one_worker and has_every_slice and is_own


def are_gpus(devices: Gpus) -> bool:
    """Whether all the devices are GPUs or accelerators on the PCI bus."""
    return all(device.kind in ("gpu", "accelerator") and device.pci for device in devices)
