"""Warnings about what a process is about to get, or was given before topomap came."""

from collections.abc import Iterator, Sequence

from topomap.decision.deals import by_masks
from topomap.decision.situation import Situation
from topomap.discovery.machine import Machine
from topomap.discovery.warnings import warnings_for
from topomap.environ.launchers import Launcher
from topomap.environ.openmp import openmp_binds
from topomap.model.cpuset import CpuSet
from topomap.model.errors import Notice, Notices, listing
from topomap.placement.mapping import Gpus, needs_size
from topomap.placement.values import Placement


def device_warnings(machine: Machine, named: Gpus | None) -> Notices:
    """Return the warnings that bear on a plan for some devices, by default the visible GPUs."""
    warnings = warnings_for(machine, named)
    if named is None and not machine.catalog.visible:
        names = [device.name for device in machine.catalog.devices if device.kind == "accelerator"]
        if names:
            warnings.add(
                "accelerators-unplanned",
                f"topomap plans only for GPUs by default, and not for {listing(names, 3)}; to "
                f"place workers near those, list them, as in --devices {','.join(names[:2])}",
            )
    return warnings


def check_machine(situation: Situation, *, sets_policy: bool) -> Iterator[Notice]:
    """Yield the warnings about the machine and the variables that the decision rests on."""
    named = situation.named
    if named.doubt and named.unmatched_count:
        yield Notice("numbering-uncertain", named.doubt)
        return
    moot = set()
    if sets_policy:  # Then a node is named for its memory, whether or not it has CPUs.
        moot.add("node-without-cpus")
    if situation.request.picked:  # --pick replaces the variables that these warnings are about.
        moot |= {"numbering-uncertain", "visibility", "entry-skipped"}
    warnings = device_warnings(situation.machine, named.devices or None)
    if named.doubt:
        warnings.add("numbering-uncertain", named.doubt)
    yield from (notice for notice in warnings if notice.code not in moot)
    if situation.launcher_error:
        yield Notice("launcher-unreadable", f"nothing is pinned: {situation.launcher_error}")


def check_process(situation: Situation, placement: Placement) -> Iterator[Notice]:
    """Yield the warnings about what OpenMP or a launcher has done to the process."""
    if situation.launcher_error or situation.named.unmatched_count:
        return
    yield from _bound_by_openmp(situation)
    yield from _poorly_bound(situation, placement)
    yield from _rank_unreliable(situation)
    yield from _shared_gpu_beside_idle_one(situation)


def _bound_by_openmp(situation: Situation) -> Iterator[Notice]:
    if situation.process.openmp_shrank:
        yield Notice(
            "openmp-bound",
            "OpenMP had already bound this thread, and its other threads stay on the CPUs that "
            "it chose; call pin() before OpenMP loads, or use `topomap run`",
        )
    local = situation.rank
    cpus = situation.scope.cpus
    is_crowded = local is not None and not local.bound and len(cpus) < (local.size or 1)
    if is_crowded and openmp_binds(situation.process.env):
        yield Notice(
            "openmp-bound",
            f"all ranks inherited CPUs {cpus}, probably because OpenMP bound their "
            "launcher; use --rebind, or set OMP_PROC_BIND only in the ranks",
        )


def _poorly_bound(situation: Situation, placement: Placement) -> Iterator[Notice]:
    """Warn if the launcher has bound the rank far from its GPU, or to one core."""
    launcher = _binding_launcher(situation)
    scope = situation.scope
    if not launcher:
        return
    if placement.fit == "remote":
        poor = f"CPUs {scope.follower_mask or scope.cpus}, far from {placement.devices[0]}"
    elif any(placement.cpus <= core for core in situation.machine.cores):
        poor = f"one core (CPUs {placement.cpus})"
    else:
        return
    ways_out = [f"start it with `{launcher.unbind}`"] if launcher.unbind else []
    is_follower = bool(scope.follower_mask)
    if not is_follower:  # A follower has no command line on which to pass --rebind.
        ways_out.append("use --rebind")
    message = f"the launcher bound this rank to {poor}; {', or '.join(ways_out)}"
    yield Notice("launcher-bound", message)


def _binding_launcher(situation: Situation) -> Launcher | None:
    """Return the launcher that gave this rank, or this follower, a mask of its own."""
    local = situation.rank
    if not local or not local.launcher:
        return None
    has_narrowed_follower = situation.scope.follower_mask and local.launcher.unbind
    return local.launcher if local.bound or has_narrowed_follower else None


def _rank_unreliable(situation: Situation) -> Iterator[Notice]:
    """Warn if a GPU is chosen by a rank that a framework, and no launcher, has set."""
    if situation.near or situation.is_followed or situation.env.job:
        return
    launcher = situation.rank.launcher if situation.rank else None
    if launcher and (name := launcher.imitator(situation.process.env)):
        yield Notice(
            "rank-unreliable",
            f"this looks like a rank of {name}, so it may be pinned near the wrong GPU: a rank's "
            "number there need not be its GPU's, and rank 0 is not told its number; use "
            "topomap.follow(), or `topomap run --follow`",
        )


def _shared_gpu_beside_idle_one(situation: Situation) -> Iterator[Notice]:
    """Warn if --map or `auto` may give two ranks one GPU while another is idle."""
    local = situation.rank
    if situation.near or not local or not local.launcher:
        return
    chosen = by_masks(situation)
    if local.size is None and needs_size(situation.options) and not chosen:
        message = f"{local.launcher.name} does not say how many ranks are on this machine"
        yield Notice(
            "size-unknown",
            f"{message}, so --map and --gpus-per-worker auto assume one rank for each GPU",
        )
    if len(chosen) != local.size:  # Judge only if every rank's GPUs are known.
        return
    own = chosen[local.rank]
    used = {gpu for gpus in chosen.values() for gpu in gpus}
    idle = [gpu.name for gpu in situation.devices if gpu not in used]
    if idle and list(chosen.values()).count(own) > 1:
        yield Notice(
            "gpu-shared",
            f"ranks share {own[0].name}, and none is bound near {listing(idle, 3)}; "
            "have the launcher spread them, or use --rebind",
        )


def check_remote(
    situation: Situation, planned: Sequence[Placement], by_default: Sequence[Placement]
) -> Iterator[Notice]:
    """Warn of workers that are far from their GPUs, unless the user's options asked for that.

    An option such as --cores-per-worker can ask for more cores than are near. `by_default` are
    the placements recomputed without such options, and a worker must be far in both.
    """
    if _binding_launcher(situation):  # Then the warning about the launcher says more.
        return
    scope = situation.scope
    if scope.follower_mask:
        yield Notice(
            "remote",
            f"something else has bound this process to CPUs {scope.follower_mask}, far from "
            f"{planned[0].devices[0]}; turn off the binding of whatever started it",
        )
        return
    pairs = zip(planned, by_default, strict=True)
    if far := [worker for worker, otherwise in pairs if worker.fit == otherwise.fit == "remote"]:
        names = listing(list(dict.fromkeys(name for worker in far for name in worker.devices)), 4)
        cpus = CpuSet().union(*(worker.cpus for worker in far))
        yield Notice(
            "remote",
            f"the allowed CPUs ({scope.cpus}) include too few near {names}, so distant ones are "
            f"used (CPUs {cpus}); `topomap devices` shows which CPUs to ask your scheduler or "
            "container for",
        )
