"""Decides which other workers use the same CPUs as this process.

Each rule here is a row of the manual's table "Under a launcher". A rule returns a layout, or None
if it does not fit. Each module in `entries/` tries the rules that concern it.
"""

import math
from collections.abc import Callable

from topomap.decision.deals import (
    assigned,
    by_masks,
    by_turns,
    default_deal,
    fits_an_even_deal,
    gpus_per_rank,
    groups_of,
    is_in_order,
)
from topomap.decision.peers import KnownPeers, Layout, UnknownPeers, only
from topomap.decision.situation import Situation
from topomap.environ.launchers import Rank
from topomap.model.errors import PlanError
from topomap.placement.mapping import Gpus, assign_gpus
from topomap.placement.options import Trait, asks


def unless_uncertain(situation: Situation, lay_out: Callable[[Situation], Layout]) -> Layout:
    """Return the layout, with `why_not_pinned` set if the GPUs or the rank are uncertain."""
    if situation.named.unmatched_count:  # There is nothing to plan for.
        return Layout(gpus=(), peers=UnknownPeers(), why_not_pinned=situation.doubt)
    # The plan is made even so, since a wrong request is an error whatever else is amiss.
    layout = lay_out(situation)
    return layout._replace(why_not_pinned=situation.doubt) if situation.doubt else layout


def as_process(situation: Situation) -> Layout:
    """Return the layout by the first rule that fits a plain process."""
    if not situation.rank:
        return without_rank(situation)
    return (
        only_task(situation)
        or left_to_launcher(situation)
        or chose_gpus(situation)
        or other_target(situation)
        or one_of_ranks(situation)
    )


def without_rank(situation: Situation) -> Layout:
    """The process is a whole job. It runs near what it names, or else near all its GPUs."""
    per_worker = situation.gpus_per_worker
    scope = situation.scope
    gpus = situation.near
    if not gpus:
        gpus = situation.devices if per_worker == 1 else assigned(situation, 1, per_worker)[0]
    if not (gpus or scope.share or asks(situation.options, Trait.ASKS_FOR_BINDING)):
        return Layout(gpus=(), peers=only(()), why_not_pinned="no GPU is visible")
    # As under Ray, the GPUs that it cannot see may have workers on the same cores.
    chose_gpus_or_slice = situation.near or situation.is_listed or scope.sliced
    shared = len(gpus) == 1 and not chose_gpus_or_slice and situation.has_unseen_gpus
    count = sum(device.name.startswith("gpu:") for device in gpus) or len(gpus)
    is_one_worker = per_worker == "auto" or count <= per_worker or situation.options["omp"]
    peers = only(gpus, situation.slices(gpus))
    return Layout(gpus=gpus, peers=peers, shared=shared, may_start_workers=not is_one_worker)


def only_task(situation: Situation) -> Layout | None:
    """A scheduler's only task on this machine probably starts workers, as `srun torchrun` does."""
    local = _rank(situation)
    starts_launchers = local.launcher is not None and local.launcher.starts_launchers
    if situation.near or local.size != 1 or not starts_launchers:
        return None
    if situation.options["omp"] or situation.gpus_per_worker == "auto":
        return None  # These options say that it is one worker.
    layout = left_to_launcher(situation) or one_of_ranks(situation)
    if not situation.request.hides_gpus and len(situation.devices) > len(layout.gpus):
        # It is placed as a whole job, but the device variables name only one rank's GPUs.
        layout = without_rank(situation)._replace(announced=layout.gpus)
    return layout._replace(may_start_workers=True)


def left_to_launcher(situation: Situation) -> Layout | None:
    """Try the three rules for a rank that cannot work out the plan of its whole job."""
    return shown_own_gpus(situation) or size_unknown(situation) or bound_by_launcher(situation)


def shown_own_gpus(situation: Situation) -> Layout | None:
    """The rank sees only its own GPUs."""
    if not situation.own_gpus:
        return None
    local = _rank(situation)
    gpus = situation.near or situation.own_gpus
    if not local.bound and set(gpus) <= set(situation.own_gpus):
        return _peers_by_gpu_position(situation, gpus)
    masks_fit = len(situation.scope.cpus) * (local.size or 0) <= len(situation.machine.cpus)
    return _peers_unknown(situation, gpus, shared=not (local.bound and masks_fit))


def size_unknown(situation: Situation) -> Layout | None:
    """The number of ranks is unknown, and this rank's number is too high for a GPU of its own."""
    local = _rank(situation)
    if local.size is not None or (local.rank == 0 and situation.devices):
        return None
    deal = default_deal(situation)
    if local.rank < len(deal) and any(deal):
        return None
    if not local.launcher and not situation.scope.share:
        raise PlanError(
            f"rank {local.rank} needs a size, since there are more ranks than GPUs; pass size=, "
            "the number of workers on this machine"
        )
    per_rank = gpus_per_rank(situation)
    if per_rank == "auto":
        gpus = deal[local.rank % len(deal)]
    else:
        gpus = assign_gpus(situation.machine, situation.devices, local.rank + 1, per_rank)[-1]
    return _peers_unknown(situation, _settled_gpus(situation) or gpus, shared=True)


def bound_by_launcher(situation: Situation) -> Layout | None:
    """The launcher has given this rank a mask of its own, and the rank keeps within that."""
    local = _rank(situation)
    if not local.bound:
        return None
    deal = default_deal(situation)
    gpus = _settled_gpus(situation) or by_masks(situation).get(local.rank) or deal[local.rank]
    masks_overlap = len(situation.scope.cpus) * len(deal) > len(situation.machine.cpus)
    return Layout(gpus=gpus, peers=UnknownPeers(), shared=masks_overlap)


def chose_gpus(situation: Situation) -> Layout | None:
    """One of several ranks names some of the job's GPUs. Each rank probably names as many."""
    if not situation.near or not situation.chose_job_gpus or _rank(situation).size == 1:
        return None
    return on_chosen_groups(situation, groups_per_rank=None)


def on_chosen_groups(situation: Situation, groups_per_rank: int | None) -> Layout:
    """Return the layout of a rank that has chosen among the job's GPUs, which form groups.

    The rank gets the slices of the groups that its GPUs are in, divided among the ranks that an
    even deal gives those. Every rank is taken to use `groups_per_rank` groups, or else as many
    as this rank does.
    """
    local = _rank(situation)
    chosen = situation.near
    groups = groups_of(situation)
    if left_over := situation.devices[sum(map(len, groups)) :]:
        groups.append(left_over)
    names = {gpu.name for gpu in chosen}
    numbers = [n for n, group in enumerate(groups) if any(gpu.name in names for gpu in group)]
    gpus = tuple(gpu for number in numbers for gpu in groups[number])
    groups_per_rank = groups_per_rank or len(numbers)
    # This many ranks can each have groups to themselves.
    ranks_apart = math.ceil(len(groups) / groups_per_rank)
    size = local.size or 0

    # An uneven deal can take forms that `by_turns` does not tell apart.
    is_uneven = size % ranks_apart > 0 and not is_in_order(
        local, numbers[0] // groups_per_rank, ranks_apart
    )
    # If ranks take only part of a group, more of them may use it than are counted here.
    whole = len(groups[0]) * len(numbers) if size > ranks_apart else len(gpus)
    return Layout(
        gpus=chosen if len(chosen) == len(gpus) else gpus,
        peers=by_turns(local, gpus, ranks_apart, situation.slice_owners(gpus)),
        shared=is_uneven or len(chosen) < whole,
    )


def other_target(situation: Situation) -> Layout | None:
    """The rank names something else, such as numa:0, and all the ranks divide that."""
    near = situation.near
    if not near:
        return None
    local = _rank(situation)
    deal = default_deal(situation)
    # A lone rank that names one of its own GPUs still has them all.
    has_them_all = local.size == 1 and not situation.is_followed and set(near) <= set(deal[0])
    gpus = deal[0] if has_them_all else near
    peers = KnownPeers([gpus] * len(deal), local.rank, situation.slices(gpus))
    is_stray = names_gpu_outside(situation, situation.devices)
    return Layout(gpus=gpus, peers=peers, shared=is_stray and local.size != 1)


def names_gpu_outside(situation: Situation, gpus: Gpus) -> bool:
    """Whether it names a GPU that is not among these. Their workers leave no cores for that."""
    addresses = {gpu.pci for gpu in gpus}
    named = {device.pci for device in situation.near if device.kind == "gpu"}
    return bool(addresses) and not named <= addresses


def one_of_ranks(situation: Situation) -> Layout:
    """The ranks share a mask and see all the GPUs, so each takes its place in one plan."""
    deal = default_deal(situation)
    position = _rank(situation).rank
    return Layout(gpus=deal[position], peers=KnownPeers(deal, position, situation.slices(*deal)))


def _peers_by_gpu_position(situation: Situation, gpus: Gpus) -> Layout:
    """Return the layout of an unbound rank that sees only its own GPUs.

    How many other ranks use those GPUs is inferred from their position in the machine's list.
    """
    local = _rank(situation)
    env = situation.process.env
    launcher = local.launcher
    assert launcher
    owners = situation.slice_owners(gpus)
    job_gpus = launcher.gpus_here(env)
    per_rank = launcher.gpus_per_rank(env) or len({gpu.pci for gpu in gpus})
    # If only this rank's GPUs have slices, but the job may have others, then the cpuset is taken
    # to serve all the job's ranks.
    is_jobs_cpuset = set(owners) <= set(gpus) and job_gpus != per_rank
    if is_jobs_cpuset and local.size:
        owners = situation.machine.catalog.candidates
    own = [n for n, gpu in enumerate(owners) if gpu in gpus or gpu.parent == gpus[0].name]
    if not own or (is_jobs_cpuset and not local.size):
        return Layout(gpus=gpus, peers=only(gpus, owners), shared=True)

    ranks_apart = math.ceil(len(owners) / len(own))  # how many ranks have GPUs to themselves
    if job_gpus:
        ranks_apart = min(ranks_apart, math.ceil(job_gpus / per_rank))
    if is_jobs_cpuset and local.size:
        gpus_in_use = min(local.size, ranks_apart) * len(own)
        if _slices_do_not_fit(situation, gpus_in_use):
            # Schedulers give out GPUs and cores in the same order, so each takes the next block.
            anywhere = (situation.machine.device("machine"),)
            return Layout(gpus=gpus, peers=KnownPeers([anywhere] * local.size, local.rank))

    # The only sign that the GPUs were dealt in blocks or in turn is that this rank has the GPU
    # which such a deal would give it.
    place = own[0] // len(own) % ranks_apart
    is_sure = is_in_order(local, place, ranks_apart)
    # All the ranks may have been shown the same GPUs, as with `mpirun -x`. That is ruled out only
    # by --slice, or by a scheduler that deals the GPUs out itself.
    if not situation.scope.sliced and not launcher.assigns_gpus:
        is_sure = is_sure and fits_an_even_deal(local, place, ranks_apart)
    return Layout(gpus=gpus, peers=by_turns(local, gpus, ranks_apart, owners), shared=not is_sure)


def _slices_do_not_fit(situation: Situation, gpus_in_use: int) -> bool:
    """Whether a slice for each GPU would be a poor way to divide a job's cpuset.

    It is if some GPUs are unused, or if each GPU is near either all of the cpuset or none of it.
    """
    cpus = situation.scope.cpus
    gpus = situation.machine.catalog.candidates
    is_one_place = all(cpus <= gpu.cpus or cpus.isdisjoint(gpu.cpus) for gpu in gpus)
    return gpus_in_use < len(gpus) or is_one_place


def _peers_unknown(situation: Situation, gpus: Gpus, *, shared: bool) -> Layout:
    """Return the layout of a rank whose peers may take the same cores, or the same slice."""
    is_sliced = situation.scope.sliced or situation.asks_for_own_cores
    if is_sliced and gpus and not _rank(situation).bound:  # A launcher's mask is its slice.
        return Layout(gpus=gpus, peers=only(gpus, situation.slice_owners(gpus)), shared=shared)
    return Layout(gpus=gpus, peers=UnknownPeers(), shared=shared)


def _settled_gpus(situation: Situation) -> Gpus:
    """Return the devices that the rank has named, or none if it takes what it is dealt.

    A bound rank that may use any of the devices gets them all.
    """
    if situation.takes_every_gpu and _rank(situation).bound:
        return situation.devices
    return situation.near


def _rank(situation: Situation) -> Rank:
    assert situation.rank  # The rule for a process without one comes first.
    return situation.rank
