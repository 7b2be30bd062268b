"""Which GPUs the ranks of a job get, or probably have."""

import math

from topomap.decision.peers import KnownPeers, only
from topomap.decision.situation import Situation
from topomap.environ.launchers import Rank
from topomap.placement.closest import closest, dealt
from topomap.placement.mapping import Gpus, GpusPerWorker, assign_gpus, gpu_groups


def assigned(situation: Situation, workers: int | None, per_worker: GpusPerWorker) -> list[Gpus]:
    """Return the devices of each of some workers. With no number, no device is left idle."""
    order = situation.options["map"]
    return assign_gpus(situation.machine, situation.devices, workers, per_worker, order)


def default_deal(situation: Situation) -> list[Gpus]:
    """Return the devices that each rank has by default. With no size, each GPU has a rank."""
    assert situation.rank
    per_rank = gpus_per_rank(situation)
    near = situation.near
    # If this rank names several GPUs, all ranks probably name as many.
    names_several = 1 < len(near) <= len(situation.devices) and all(device.pci for device in near)
    if per_rank == 1 and names_several and not situation.selects_one_by_one:
        per_rank = len(near)
    return assigned(situation, situation.rank.size, per_rank)


def groups_of(situation: Situation) -> list[Gpus]:
    """Return the runs of consecutive devices that the ranks can have."""
    assert situation.rank
    size = situation.rank.size
    per_rank = gpus_per_rank(situation)
    return gpu_groups(situation.machine, situation.devices, size, per_rank)


def gpus_per_rank(situation: Situation) -> GpusPerWorker:
    """Return how many devices each rank has. A launcher's count holds if it accounts for all."""
    local = situation.rank
    assert local
    stated = local.launcher.gpus_per_rank(situation.machine.env) if local.launcher else None
    has_asked = situation.gpus_per_worker != 1 or situation.is_listed
    if stated and not has_asked and stated * (local.size or 0) == len(situation.devices):
        return stated
    return situation.gpus_per_worker


def by_masks(situation: Situation) -> dict[int, Gpus]:
    """Under `--map closest`, return the GPUs of this rank, and of those whose masks are known."""
    local = situation.rank
    if situation.options["map"] != "closest" or not local or not local.bound:
        return {}
    groups = groups_of(situation)
    size = max(local.size or len(groups), local.rank + 1)
    masks = {rank: mask for rank, mask in local.masks.items() if rank < size}
    return closest(situation.machine, groups, {local.rank: situation.scope.cpus} | masks, size)


def by_turns(local: Rank, gpus: Gpus, places: int, owners: Gpus) -> KnownPeers:
    """Divide the slice of some GPUs among as many ranks as an even deal gives them.

    `places` is how many ranks the job's GPUs have room for before two must share one, and `owners`
    are the GPUs that have a slice.
    """
    if not local.size:
        return only(gpus, owners)
    turns = math.ceil(local.size / places)
    turn = dealt(local.size, turns, places)[local.rank]
    return KnownPeers(workers=[gpus] * turns, position=turn, slices=owners)


def is_in_order(local: Rank, place: int, places: int) -> bool:
    """Whether each rank can have its own place, or this rank has its place by blocks or in turn."""
    if not local.size:
        return local.rank < places
    return local.size <= places or fits_an_even_deal(local, place, places)


def fits_an_even_deal(local: Rank, place: int, places: int) -> bool:
    """Whether a deal in blocks, or one in turn, would give the rank this place."""
    in_blocks = local.rank * places // (local.size or places)
    in_turn = local.rank % places
    return place in (in_blocks, in_turn)
