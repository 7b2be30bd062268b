"""The variables that tell a worker, and its libraries, about its placement."""

from collections.abc import Collection, Mapping, Sequence

from topomap.decision import threads
from topomap.decision.allot import Allotment
from topomap.decision.enclosures import computing_devices
from topomap.decision.hiding import hide_other_gpus
from topomap.decision.request import Binding
from topomap.decision.situation import Situation
from topomap.environ import frameworks
from topomap.environ.frameworks import OPEN_MPI_UNBOUND, SGLANG_NUMA, TENSORRT_LLM
from topomap.environ.openmp import OPENMP_PLACES, openmp_variables
from topomap.environ.ownership import is_disabled
from topomap.environ.state import FOLLOW, PLACEMENT, PYOPENCL_CTX
from topomap.model.errors import Notices
from topomap.placement.options import policy_of
from topomap.placement.planner import describe
from topomap.placement.values import Placement
from topomap.vendors import VENDORS

Changes = dict[str, str | None]  # None unsets a variable.

# What topomap exported for an earlier placement goes, unless it is set again.
_PER_PLACEMENT = (
    *threads.COUNT_NAMES,
    PYOPENCL_CTX,
    *(name for vendor in VENDORS for name in vendor.mask_variables),
    *OPENMP_PLACES,
    *frameworks.SWITCHES,
    *OPEN_MPI_UNBOUND,
)
_PER_GPU = ("TOPOMAP_NIC", "UCX_NET_DEVICES")  # These go only if the worker gets other GPUs.


def with_variables(
    situation: Situation,
    allotment: Allotment,
    binding: Binding,
    warnings: Notices,
    *,
    adds_switches: bool,
    renews_places: bool = True,
) -> Binding:
    """Return a worker's binding with its variables.

    `adds_switches` says that programs are yet to start which read frameworks' switches. Otherwise
    topomap only keeps its own earlier values up to date. `renews_places` says the same of the
    places that an outer `--omp` has set, which are otherwise removed.
    """
    env = situation.env
    placement, hiding = hide_other_gpus(situation, binding.placement, warnings)
    binding = binding._replace(placement=placement)
    announced = _announced(situation, allotment, placement)
    changes = hiding | _device_variables(
        situation, placement if allotment.why_not_pinned else announced
    )
    context = _opencl_context(situation, placement, announced, bool(hiding), warnings)
    if is_disabled(env.variables):  # The worker gets only what it needs in order to run.
        assert binding.unbound
        needed = threads.command_line_count(situation, allotment, binding.unbound.threads) | context
        return binding._replace(variables=changes | needed, exported=env.ours | needed)

    new: dict[str, str] = {}
    if binding.binds:
        new |= _switches(situation, allotment, placement, adds_switches)
        new |= _openmp_places(situation, allotment, placement, renews_places, warnings)
    new |= threads.count_variables(situation, allotment, binding, sets_places="OMP_PLACES" in new)
    new |= threads.command_line_count(situation, allotment, placement.threads) | context
    stale = _stale_names(situation, placement) if binding.binds else ()
    settings, exported = replaced(env.ours, stale, new)
    changes |= settings
    if binding.binds:
        changes |= threads.lowered_counts(situation, binding)
    return binding._replace(variables=changes, exported=exported)


def ending_following(situation: Situation, binding: Binding) -> Binding:
    """Return the binding of a worker that leaves its followed job, so that no hook moves it."""
    if not binding.binds or not situation.env.job:
        return binding
    return binding._replace(variables=binding.variables | {FOLLOW: None})


def replaced(
    ours: Mapping[str, str], stale: Collection[str], new: Mapping[str, str]
) -> tuple[Changes, dict[str, str]]:
    """Put `new` in place of topomap's stale values. Returns the changes, and all its exports."""
    removed: Changes = {name: None for name in ours if name in stale}
    kept = {name: value for name, value in ours.items() if name not in stale}
    return {**removed, **new}, {**kept, **new}


def switches_left_on(situation: Situation, allotment: Allotment) -> Sequence[str]:
    """Return the switches of the frameworks that may go on binding their own workers."""
    is_whole_job = allotment.may_start_workers and not threads.is_one_of_several(
        situation, allotment
    )
    has_one_gpu = len(allotment.placement.devices) == 1
    if is_whole_job and not has_one_gpu and not situation.is_followed:
        return frameworks.ON_BY_DEFAULT  # Here it is the framework that places the workers.
    left_on = []
    if situation.is_followed and not policy_of(situation.options):
        left_on.append(SGLANG_NUMA)  # If the hook cannot load, its binding is better than none.
    if _open_mpi_will_bind(situation):
        left_on.append(TENSORRT_LLM)  # Only its clearing would get its workers off one core.
    return left_on


def _open_mpi_will_bind(situation: Situation) -> bool:
    """Whether Open MPI would bind the workers that this process starts, whatever is exported."""
    users = situation.env.users
    process = situation.process
    if "OMPI_COMM_WORLD_SIZE" in users:  # mpirun is running, and has read its settings.
        # Its only rank probably spawns the workers, which get the default binding.
        is_only_rank = users["OMPI_COMM_WORLD_SIZE"] == "1"
        return is_only_rank and users.get("OMPI_MCA_rmaps_base_inherit") != "1"
    return frameworks.asks_open_mpi_to_bind(users, process.command, process.open_mpi_settings)


def _announced(situation: Situation, allotment: Allotment, placement: Placement) -> Placement:
    """Return the placement with the devices that the worker is to be told are its own."""
    if not allotment.announced:
        return placement
    return describe(situation.machine, [allotment.announced], [placement.cpus])[0]


def _device_variables(situation: Situation, placement: Placement) -> Changes:
    changes: Changes = {
        "TOPOMAP_DEVICE": ",".join(map(str, placement.pci)) or None,
        "TOPOMAP_DEVICE_INDEX": ",".join(map(str, placement.device_indices)) or None,
    }
    # An earlier placement's values go. A value that the user set stays, if there is no new one.
    had_placement = PLACEMENT in situation.process.env
    return {name: value for name, value in changes.items() if value or had_placement}


def _opencl_context(
    situation: Situation,
    placement: Placement,
    announced: Placement,
    hides_gpus: bool,
    warnings: Notices,
) -> dict[str, str]:
    """Return PYOPENCL_CTX, if the worker's devices are named in OpenCL's terms, or were before."""
    if situation.named.opencl:
        from topomap.decision.opencl import context_variable  # A plain `run` needs no OpenCL.

        return context_variable(situation, announced, hides_gpus, warnings)
    before = situation.env.state.placement
    ours = situation.env.ours
    if not before or hides_gpus or PYOPENCL_CTX not in ours:
        return {}
    has_same_devices = computing_devices(placement.devices) in ((), before.devices)
    return {PYOPENCL_CTX: ours[PYOPENCL_CTX]} if has_same_devices else {}


def _switches(
    situation: Situation, allotment: Allotment, placement: Placement, adds: bool
) -> dict[str, str]:
    """Return the values that keep frameworks, Open MPI and GPU runtimes from binding anew."""
    env = situation.env
    left_on = switches_left_on(situation, allotment)
    wanted = {name: "0" for name in frameworks.ON_BY_DEFAULT if name not in left_on}
    if TENSORRT_LLM in wanted:
        wanted |= OPEN_MPI_UNBOUND
    if situation.is_followed or not allotment.may_start_workers:
        wanted |= _runtime_variables(situation, placement)
    return {
        name: value
        for name, value in wanted.items()
        if name in env.ours or (adds and env.may_set(name))
    }


def _runtime_variables(situation: Situation, placement: Placement) -> dict[str, str]:
    """Return what keeps its GPUs' runtimes within its mask. A worker with none may use any GPU."""
    machine = situation.machine
    gpus = [gpu for gpu in machine.gpus if not gpu.withheld]
    own = [gpu for gpu in gpus if gpu.pci in placement.pci]
    variables: dict[str, str] = {}
    for gpu in own or gpus:
        if vendor := machine.inventory.vendor_of(gpu):
            variables |= vendor.mask_variables
    return variables


def _openmp_places(
    situation: Situation,
    allotment: Allotment,
    placement: Placement,
    renews: bool,
    warnings: Notices,
) -> dict[str, str]:
    """Return the variables of `--omp`, if that is given here or was given to an outer `run`."""
    is_asked = situation.options["omp"]
    is_inherited = renews and not allotment.may_start_workers and "OMP_PLACES" in situation.env.ours
    if not is_asked and not is_inherited:
        return {}
    # Threads that are bound to cores which other ranks use too would all start on the same one.
    if placement.shared and allotment.has_peers:
        if is_asked:
            way_out = "leave the choice of GPUs to topomap"
            if situation.own_gpus:
                way_out = "have the launcher assign the GPUs in rank order"
            message = "--omp binds no threads, since other ranks may have the same cores"
            warnings.add("omp-unset", f"{message}; {way_out}, or start fewer ranks")
        return {}
    values = openmp_variables(situation.machine, placement)
    return {name: values[name] for name in OPENMP_PLACES}


def _stale_names(situation: Situation, placement: Placement) -> tuple[str, ...]:
    """Return the variables that topomap may have exported, and that a new placement outdates."""
    before = situation.env.state.placement
    has_other_gpus = before is not None and not set(placement.pci) <= set(before.pci)
    return (*_PER_PLACEMENT, *_PER_GPU) if has_other_gpus else _PER_PLACEMENT
