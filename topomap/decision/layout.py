"""Who else divides the scope. `RULES` is the manual's table "Under a launcher", row for row."""

from collections.abc import Callable
from typing import Final

from topomap.decision.request import PER_WORKER
from topomap.decision.sharing import with_cores
from topomap.decision.situation import Layout, Situation
from topomap.environ.launchers import Rank
from topomap.model.errors import PlanError
from topomap.placement.closest import closest, dealt
from topomap.placement.mapping import Each, Gpus, assign_gpus, gpu_groups
from topomap.placement.options import DEFAULTS

# The options that ask for a binding even where there is no GPU.
_ABOUT_CORES: Final = (
    "cores_per_worker", "smt", "threads_per_core", "reserve", "p_cores", "priority_cores",
    "isolated", "omp",
)  # fmt: skip


Rule = Callable[[Situation], Layout | None]


def lay_out(case: Situation) -> Layout:
    return with_cores(case, _first_fit(case))


def _first_fit(case: Situation, after: Rule | None = None) -> Layout:
    rules = RULES[RULES.index(after) + 1 :] if after else RULES
    return next(layout for rule in rules if (layout := rule(case)))


def has_peers(case: Situation, layout: Layout) -> bool:
    """Whether it may be one of several workers."""
    return case.rank.size != 1 if case.rank else len(layout.workers) > 1


def is_share(case: Situation, layout: Layout) -> bool:
    """Whether the cores beside its own are others', so that its descendants must keep off them."""
    return has_peers(case, layout) or case.scope.sliced


def _uncertain(case: Situation) -> Layout | None:
    if not (cause := case.unreadable or case.named.doubt):
        return None
    if case.named.lost:  # There is nothing to plan for, but every worker must still start.
        count = case.request.size or len(case.named.devices) + case.named.lost
        return Layout((), [()] * count if case.request.role == "workers" else (), cause=cause)
    # The plan is still made, since a wrong request is an error whatever else is amiss.
    return _first_fit(case, after=_uncertain)._replace(cause=cause)


def _new_workers(case: Situation) -> Layout | None:
    if case.request.role != "workers":
        return None
    assigned = _assigned(case, case.request.size, case.each)
    return Layout((), assigned, slices=case.slices(*assigned))


def _no_launcher(case: Situation) -> Layout | None:
    return None if case.rank else _whole_job(case)


def _only_task(case: Situation) -> Layout | None:
    me = _rank(case)
    if case.near or me.size != 1 or not me.launcher or not me.launcher.starts_launchers:
        return None
    if case.options["omp"] or case.each == "auto":  # These options say that it is one worker.
        return None
    own = _first_fit(case, after=_only_task)
    if not case.request.isolate and len(case.devices) > len(own.gpus):
        own = _whole_job(case)._replace(announced=own.gpus)
    return own._replace(is_launcher=True)


def _first_of_several(case: Situation) -> Layout | None:
    """A program that is not distributed selects device 0, and may then drive every GPU."""
    request = case.request.without_defaults()
    if request.role != "follower" or _rank(case).launcher or not case.is_alone:
        return None
    visible = case.machine.catalog.visible
    gpus = tuple(gpu for gpu in visible if gpu in case.devices)
    asked = {name for name, value in request.options.items() if value != DEFAULTS.get(name)}
    if len(gpus) < 2 or case.near != visible[:1] or request.memory or asked & {*PER_WORKER}:
        return None
    return Layout(gpus, [(case.machine.device("machine"),)], 0, is_launcher=True)


def _shown_own_gpus(case: Situation) -> Layout | None:
    if not case.own_gpus:
        return None
    me, gpus = _rank(case), case.near or case.own_gpus
    if not me.bound and set(gpus) <= set(case.own_gpus):
        return _among_hidden(case, me, gpus)
    is_apart = me.bound and len(case.scope.cpus) * (me.size or 0) <= len(case.machine.cpus)
    return _among_unknown(case, gpus, shared=not is_apart)


def _among_hidden(case: Situation, me: Rank, gpus: Gpus) -> Layout:
    """For a rank that sees only its own GPUs."""
    assert me.launcher
    owners, count = case.slice_owners(gpus), me.launcher.gpus_here(case.seen.env)
    each = me.launcher.gpus_per_rank(case.seen.env) or len({gpu.pci for gpu in gpus})
    # If no other GPU has a slice, the cpuset is the job's own, and the other ranks' GPUs need room
    # in it too. That is not so if this rank's GPUs are all that the job has.
    is_jobs = set(owners) <= set(gpus) and count != each
    if is_jobs and me.size:
        owners = case.machine.catalog.candidates
    own = [n for n, gpu in enumerate(owners) if gpu in gpus or gpu.parent == gpus[0].name]
    if not own or (is_jobs and not me.size):
        return Layout(gpus, [gpus], 0, owners, shared=True)
    places = min(-(-len(owners) // len(own)), -(-count // each) if count else len(owners))
    if is_jobs and me.size and _suits_any_gpu(case, min(me.size, places) * len(own)):
        # Schedulers give out GPUs and cores in the same order, so the ranks take even runs.
        return Layout(gpus, [(case.machine.device("machine"),)] * me.size, me.rank)
    # The only sign that the GPUs were dealt in blocks or in turn is that this rank has the GPU
    # which such a deal would give it.
    place = own[0] // len(own) % places
    is_sure = _in_order(me, place, places)
    # A variable that one rank was given may be all the ranks', as with `mpirun -x`. --slice says
    # that it is not, and a scheduler deals the GPUs out itself.
    if not case.scope.sliced and not me.launcher.assigns_gpus:
        is_sure = is_sure and place in (me.rank % places, me.rank * places // (me.size or places))
    return _by_turns(me, gpus, places, owners)._replace(shared=not is_sure)


def _suits_any_gpu(case: Situation, job_gpus: int) -> bool:
    """Whether slices would not fit a job's own cpuset: it has few of the GPUs, or one place."""
    cpus, gpus = case.scope.cpus, case.machine.catalog.candidates
    is_one_place = all(cpus <= gpu.cpus or cpus.isdisjoint(gpu.cpus) for gpu in gpus)
    return job_gpus < len(gpus) or is_one_place


def _by_turns(me: Rank, gpus: Gpus, places: int, owners: Gpus) -> Layout:
    """The slice of some GPUs, divided among as many ranks as an even deal gives them.

    `places` is how many ranks the job's GPUs have room for before two must share one.
    """
    if not me.size:
        return Layout(gpus, [gpus], 0, owners)
    turns = -(-me.size // places)
    return Layout(gpus, [gpus] * turns, dealt(me.size, turns, places)[me.rank], owners)


def _in_order(me: Rank, place: int, places: int) -> bool:
    """Whether each rank can have its own place, or this one has it by blocks or by turns."""
    if not me.size:
        return me.rank < places
    return me.size <= places or place in (me.rank * places // me.size, me.rank % places)


def _size_unknown(case: Situation) -> Layout | None:
    me = _rank(case)
    if me.size is not None or (me.rank == 0 and case.devices):  # Every plan has a rank 0.
        return None
    assigned = _of_ranks(case)
    if me.rank < len(assigned) and any(assigned):
        return None
    if not me.launcher and not case.scope.share:
        raise PlanError(f"rank {me.rank} needs a size: there are not that many GPUs")
    gpus = assigned[me.rank % len(assigned)]
    if (each := _each(case)) != "auto":
        gpus = assign_gpus(case.machine, case.devices, me.rank + 1, each)[-1]
    return _among_unknown(case, _chosen(case) or gpus, shared=True)


def _bound(case: Situation) -> Layout | None:
    if not (me := _rank(case)).bound:
        return None
    assigned = _of_ranks(case)
    gpus = _chosen(case) or by_masks(case).get(me.rank) or assigned[me.rank]
    return Layout(gpus, shared=len(case.scope.cpus) * len(assigned) > len(case.machine.cpus))


def _chose_gpus(case: Situation) -> Layout | None:
    me, chosen, is_follower = _rank(case), case.near, case.request.role == "follower"
    if not chosen or not case.chose_job_gpus or (me.size == 1 and not is_follower):
        return None
    groups = _groups(case)
    if left_over := case.devices[sum(map(len, groups)) :]:
        groups.append(left_over)
    names = {gpu.name for gpu in chosen}
    numbers = dict.fromkeys(n for n, group in enumerate(groups) for g in group if g.name in names)
    own = [groups[n] for n in numbers]
    gpus = sum(own, ())
    # How many groups every rank is taken to have. A follower selects its GPUs one by one, and
    # its first cores must stay its own, so it counts as having one.
    taken = 1 if is_follower else len(own)
    places, size = -(-len(groups) // taken), me.size or 0
    # Threads divide all that their process has, among the GPUs that they use.
    divides_all = case.request.role == "thread" and not case.scope.sliced
    layout = _by_turns(me, gpus, places, case.devices if divides_all else case.slice_owners(gpus))
    # An uneven deal can take forms that `dealt` does not tell apart.
    is_odd = size % places > 0 and not _in_order(me, min(numbers) // taken, places)
    # Ranks that take less than a whole group may be more than its turns.
    is_part = len(chosen) < (len(groups[0]) * len(own) if size > places else len(gpus))
    keeps_chosen = is_follower or len(chosen) == len(gpus)
    return layout._replace(gpus=chosen if keeps_chosen else gpus, shared=is_odd or is_part)


def _other_target(case: Situation) -> Layout | None:
    if not (near := case.near):
        return None
    me = _rank(case)
    # The ranks of the job's own GPUs leave no cores free for a rank with another GPU.
    addresses = {gpu.pci for gpu in case.devices}
    is_stray = any(addresses and d.kind == "gpu" and d.pci not in addresses for d in near)
    shared = is_stray and me.size != 1
    if is_stray and case.request.role == "follower":
        return Layout(near, [near], 0, case.slice_owners(near), shared)
    ranks = _of_ranks(case)
    # A lone rank that names one of its own GPUs still has them all.
    gpus = ranks[0] if me.size == 1 and not case.is_followed and {*near} <= {*ranks[0]} else near
    return Layout(gpus, [gpus] * len(ranks), me.rank, case.slices(gpus), shared)


def _one_of_ranks(case: Situation) -> Layout:
    assigned, rank = _of_ranks(case), _rank(case).rank
    return Layout(assigned[rank], assigned, rank, case.slices(*assigned))


RULES: list[Rule] = [
    _uncertain,
    _new_workers,
    _no_launcher,
    _only_task,
    _first_of_several,
    _shown_own_gpus,
    _size_unknown,
    _bound,
    _chose_gpus,
    _other_target,
    _one_of_ranks,
]


def _rank(case: Situation) -> Rank:
    assert case.rank  # The rules for a process without one come first.
    return case.rank


def _whole_job(case: Situation) -> Layout:
    gpus = case.near or (case.devices if case.each == 1 else _assigned(case, 1, case.each)[0])
    asks_for_cores = any(case.options[name] != DEFAULTS[name] for name in _ABOUT_CORES)
    if not (gpus or asks_for_cores or case.scope.share):
        return Layout((), [()], 0, cause="no GPU is visible")
    # As under Ray, the GPUs that it cannot see may have workers on the same cores.
    is_unasked = not (case.near or case.is_listed or case.scope.sliced)
    shared = len(gpus) == 1 and is_unasked and case.hides_gpus
    if case.request.role == "thread" and (own := {gpu.pci for gpu in case.scope.gpus}):
        # The process's own GPUs divide its cores, which leaves none for another GPU's thread.
        shared |= any(device.kind == "gpu" and device.pci not in own for device in case.near)
    count = sum(device.name.startswith("gpu:") for device in gpus) or len(gpus)
    is_one_worker = case.each == "auto" or count <= case.each or case.options["omp"]
    return Layout(gpus, [gpus], 0, case.slices(gpus), shared, is_launcher=not is_one_worker)


def _among_unknown(case: Situation, gpus: Gpus, *, shared: bool) -> Layout:
    """The other ranks' GPUs are not known, so they may take the same cores, or the same slice."""
    is_sliced = case.scope.sliced or case.asks_for_own_cores
    if is_sliced and gpus and not _rank(case).bound:  # A launcher's mask is its slice.
        return Layout(gpus, [gpus], 0, case.slice_owners(gpus), shared)
    return Layout(gpus, shared=shared)


def _chosen(case: Situation) -> Gpus:
    """The devices that a rank has settled on. A followed job that is bound may select any."""
    is_bound_job = case.request.role == "job" and _rank(case).bound
    return case.near or (case.devices if is_bound_job else ())


def _assigned(case: Situation, workers: int | None, each: Each) -> list[Gpus]:
    return assign_gpus(case.machine, case.devices, workers, each, case.options["map"])


def _of_ranks(case: Situation) -> list[Gpus]:
    """The devices that each rank has by default. With no size, there is a rank for each GPU."""
    each, near = _each(case), case.near
    if each == 1 and 1 < len(near) <= len(case.devices) and case.request.role != "follower":
        each = len(near) if all(device.pci for device in near) else 1  # All probably name as many.
    return _assigned(case, _rank(case).size, each)


def _groups(case: Situation) -> list[Gpus]:
    return gpu_groups(case.machine, case.devices, _rank(case).size, _each(case))


def _each(case: Situation) -> Each:
    """How many devices each rank has. A launcher's count holds if each sees the GPUs of all."""
    me = _rank(case)
    given = me.launcher.gpus_per_rank(case.machine.env) if me.launcher else None
    is_unasked = case.each == 1 and not case.is_listed
    return (
        given if given and is_unasked and given * (me.size or 0) == len(case.devices) else case.each
    )


def by_masks(case: Situation) -> dict[int, Gpus]:
    """Under `--map closest`, the GPUs of this rank, and of the others if their masks are known."""
    if case.options["map"] != "closest" or not (me := case.rank) or not me.bound:
        return {}
    groups = _groups(case)
    size = max(me.size or len(groups), me.rank + 1)
    masks = {rank: mask for rank, mask in me.masks.items() if rank < size}
    return closest(case.machine, groups, {me.rank: case.scope.cpus} | masks, size)
