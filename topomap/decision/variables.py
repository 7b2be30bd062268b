"""The variables that tell a worker, and its libraries, about its placement."""

from collections.abc import Mapping

from topomap.decision.layout import has_peers, is_share
from topomap.decision.request import Request
from topomap.decision.situation import Layout, Situation
from topomap.decision.threads import COUNT_NAMES
from topomap.environ.openmp import (
    FRAMEWORKS,
    OPEN_MPI_UNBOUND,
    OPENMP_PLACES,
    SGLANG_NUMA,
    TENSORRT_LLM,
    asks_open_mpi_to_bind,
    open_mpi_binds_spawned,
    openmp_variables,
)
from topomap.environ.state import FOLLOW, PLACEMENT, PYOPENCL_CTX
from topomap.model.errors import Notices
from topomap.model.network import NIC_VARIABLES
from topomap.placement.mapping import Gpus
from topomap.placement.planner import describe
from topomap.placement.values import Placement
from topomap.vendors import VENDORS

Changes = dict[str, str | None]  # None unsets a variable

NIC_NAMES = ("TOPOMAP_NIC", *NIC_VARIABLES)
_OF_RUNTIMES = tuple(name for vendor in VENDORS for name in vendor.mask_variables)
# What topomap exported for an earlier placement goes, unless it is set again.
_PER_PLACEMENT = (
    *COUNT_NAMES,
    PYOPENCL_CTX,
    *_OF_RUNTIMES,
    *OPENMP_PLACES,
    *FRAMEWORKS,
    *OPEN_MPI_UNBOUND,
)
_PER_GPU = ("TOPOMAP_NIC", "UCX_NET_DEVICES")


def device_variables(case: Situation, placement: Placement, announced: Gpus) -> Changes:
    if announced:
        placement = describe(case.machine, [announced], [placement.cpus])[0]
    changes: Changes = {
        "TOPOMAP_DEVICE": ",".join(map(str, placement.pci)) or None,
        "TOPOMAP_DEVICE_INDEX": ",".join(map(str, placement.device_indices)) or None,
    }
    # An earlier placement's values go. A value that the user set stays, if there is no new one.
    had_placement = PLACEMENT in case.seen.env
    return {name: value for name, value in changes.items() if value or had_placement}


def opencl_context(
    case: Situation, layout: Layout, placement: Placement, is_isolated: bool, notices: Notices
) -> dict[str, str]:
    """Return PYOPENCL_CTX, if the worker's devices were named in OpenCL's terms."""
    before, ours = case.env.state.placement, case.env.ours
    if not case.named.opencl:  # The value stays unless the worker is given other devices.
        devices = tuple(n for n in placement.devices if n.startswith(("gpu:", "accel:", "opencl")))
        keeps = before and devices in ((), before.devices) and not is_isolated
        return {PYOPENCL_CTX: ours[PYOPENCL_CTX]} if keeps and PYOPENCL_CTX in ours else {}
    if case.request.role == "thread":
        return {}
    from topomap.decision.opencl import context_variable

    if layout.announced:
        placement = describe(case.machine, [layout.announced], [placement.cpus])[0]
    return context_variable(case, placement, is_isolated, notices)


def end_following(case: Situation) -> Changes:
    """An explicit target ends following, so the hook cannot undo it. So do `run`'s options."""
    request = case.request.without_defaults()
    is_explicit = case.named.devices or (case.seen.before_start and request != Request())
    return {FOLLOW: None} if case.env.job and is_explicit and not case.is_followed else {}


def switches_left_on(case: Situation, layout: Layout, placement: Placement) -> list[str]:
    """Of the frameworks that bind their workers unless told not to, those that may go on."""
    # Around a whole job with several GPUs, it is the framework that places the workers.
    is_one = is_share(case, layout) or not layout.is_launcher or len(placement.devices) == 1
    if not (is_one or case.scope.share or case.is_followed):
        return [name for name in FRAMEWORKS if FRAMEWORKS[name]]
    left_on = []
    if case.is_followed and not case.request.memory:
        left_on.append(SGLANG_NUMA)  # If the hook cannot load, its binding is better than none.
    if open_mpi_binds_spawned(case.env.users):
        left_on.append(TENSORRT_LLM)  # Only its clearing would get those workers off one core.
    return left_on


def library_variables(
    case: Situation, layout: Layout, placement: Placement, notices: Notices
) -> dict[str, str]:
    """OpenMP's places, and the switches of frameworks and runtimes that would bind anew."""
    env = case.env
    left_on = switches_left_on(case, layout, placement)
    wanted = {name: "0" for name in FRAMEWORKS if FRAMEWORKS[name] and name not in left_on}
    if TENSORRT_LLM in wanted and not asks_open_mpi_to_bind(env.users, case.seen.command):
        wanted |= OPEN_MPI_UNBOUND
    if case.is_followed or not layout.is_launcher:
        wanted |= _runtime_variables(case, placement)
    # In a program that is running, topomap only keeps its own earlier values up to date.
    adds = case.seen.before_start or case.request.role == "job"
    values = {k: v for k, v in wanted.items() if k in env.ours or (adds and env.may_set(k))}
    return values | _openmp(case, layout, placement, notices)


def _runtime_variables(case: Situation, placement: Placement) -> dict[str, str]:
    """Return what keeps its GPUs' runtimes within its mask. A worker with none may use any GPU."""
    gpus = [gpu for gpu in case.machine.gpus if not gpu.withheld]
    own = [gpu for gpu in gpus if gpu.pci in placement.pci]
    variables: dict[str, str] = {}
    for gpu in own or gpus:
        if vendor := case.machine.inventory.vendor_of(gpu):
            variables |= vendor.mask_variables
    return variables


def _openmp(
    case: Situation, layout: Layout, placement: Placement, notices: Notices
) -> dict[str, str]:
    is_worker = not layout.is_launcher and case.request.role != "follower"
    if not case.options["omp"] and not (is_worker and "OMP_PLACES" in case.env.ours):
        return {}
    # Threads that are bound to cores which other ranks use too would all start on the same one.
    if placement.shared and has_peers(case, layout):
        if case.options["omp"]:
            way_out = "leave the choice of GPUs to topomap"
            if case.own_gpus:
                way_out = "have the launcher deal the GPUs in order"
            message = "--omp binds no threads, since other ranks may have the same cores; "
            message += f"{way_out}, or start fewer ranks"
            notices.add("omp-unset", message)
        return {}
    values = openmp_variables(case.machine, placement)
    return {name: values[name] for name in OPENMP_PLACES}


def stale_names(case: Situation, placement: Placement) -> tuple[str, ...]:
    before = case.env.state.placement
    has_moved = before and not set(placement.pci) <= set(before.pci)
    return (*_PER_PLACEMENT, *(_PER_GPU if has_moved else ()))


def replaced(
    ours: Mapping[str, str], stale: tuple[str, ...], new: Mapping[str, str]
) -> tuple[Changes, dict[str, str]]:
    """The changes that put `new` in place of topomap's stale values, and all that is then its."""
    kept = {name: value for name, value in ours.items() if name not in stale}
    return {**dict.fromkeys(name for name in ours if name in stale), **new}, {**kept, **new}
