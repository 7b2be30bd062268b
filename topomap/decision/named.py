"""The devices that a request names, and whether their numbers can be trusted."""

from collections.abc import Sequence
from typing import NamedTuple

from topomap.decision.request import Request
from topomap.discovery.machine import Machine
from topomap.discovery.selectors.forms import runtime_named, select, targets
from topomap.model.arguments import Selector
from topomap.model.device import Device
from topomap.model.errors import PlanError, SelectorError
from topomap.placement.mapping import Gpus, selectors_in
from topomap.vendors.accelerators import doubt_of_all


class Named(NamedTuple):
    """What a request's selectors stand for."""

    devices: Gpus = ()  # those of `--near`, or else of `--pick` or `--devices`
    doubt: str | None = None  # why a runtime's numbers are uncertain, if the GPUs go by those
    unmatched_count: int = 0  # how many of the uncertain numbers name nothing
    opencl: tuple[str, ...] = ()  # the selectors that go by OpenCL's names


def find_named(machine: Machine, request: Request) -> Named:
    """Look up the request's selectors. One that names nothing is an error, unless in doubt."""
    if request.picked:
        listed = selectors_in(request.options["devices"] or ())
        return Named(devices=request.picked.devices, opencl=_opencl_names(listed))
    if request.options["pick"] is not None:
        raise PlanError("picked GPUs must be claimed: use `with topomap.claim(N):` around this")
    given = request.near or request.options["devices"]
    if given is None:
        return Named(doubt=_doubt_of_visible(machine, request.hides_gpus))
    selectors = selectors_in(given)
    if not selectors and request.near:
        raise SelectorError(f"no device {given!r}: the list is empty")
    if not selectors:
        raise PlanError("the list of devices is empty")

    doubt = _doubt_of_runtimes(machine, selectors)
    if not request.near:
        doubt = doubt or doubt_of_accelerators(machine, selectors)
    find = targets if request.near else select
    devices: list[Device] = []
    lost = 0
    for selector in selectors:
        try:
            devices += find(machine, selector)
        except SelectorError:
            if not (doubt and runtime_named(selector)):
                raise
            lost += 1
    return Named(
        devices=tuple(devices), doubt=doubt, unmatched_count=lost, opencl=_opencl_names(selectors)
    )


def _doubt_of_runtimes(machine: Machine, selectors: Sequence[Selector]) -> str | None:
    """Say why a selector such as cuda:1 may mean another GPU than it seems to, if one may."""
    runtimes = set(map(runtime_named, selectors)) - {""}
    if not runtimes:  # Then the GPUs need not be read.
        return None
    vendors = (vendor for vendor in machine.inventory.vendors if vendor.runtime in runtimes)
    return next(filter(None, (vendor.numbering.doubt for vendor in vendors)), None)


def doubt_of_accelerators(machine: Machine, selectors: Sequence[Selector]) -> str | None:
    """Say why dealing these selectors to ranks may give them the wrong accelerators, if it may."""
    texts = ("".join(text.lower().split()) for text in selectors if isinstance(text, str))
    return doubt_of_all(machine.env) if "accel:all" in texts else None


def is_all_of_a_runtime(given: Selector | Sequence[Selector]) -> bool:
    """Whether this is cuda:all, opencl:all or the like, which means whatever a process sees."""
    selectors = selectors_in(given)
    if len(selectors) != 1 or not str(selectors[0]).strip().lower().endswith(":all"):
        return False
    return bool(runtime_named(selectors[0]) or _opencl_names(selectors))


def _opencl_names(selectors: Sequence[Selector]) -> tuple[str, ...]:
    """Return the selectors that go by OpenCL's names, as does a device that has no other name."""
    names = (given.name if isinstance(given, Device) else str(given) for given in selectors)
    return tuple(name for name in names if name.strip().lower().startswith("opencl"))


def _doubt_of_visible(machine: Machine, hides_gpus: bool) -> str | None:
    """Say why the order of the visible GPUs is uncertain, if it is and that matters."""
    vendor = machine.catalog.vendor
    if not vendor:
        return None
    numbering = vendor.numbering
    # The order does not matter to workers that are each shown one GPU by its UUID.
    may_use_uuids = hides_gpus and numbering.only_order_in_doubt and numbering.visible
    if may_use_uuids and vendor.isolate(numbering.visible):
        return None
    return numbering.doubt


def for_each_gpu(machine: Machine, request: Request) -> Request:
    """Return a request for a worker on each GPU, with those that only OpenCL knows, as a Mali.

    OpenCL is asked only if sysfs shows no GPU, and the request names no device.
    """
    options = request.options
    if machine.gpus or request.near or options["devices"] is not None or options["pick"]:
        return request
    has_gpu = any(device.kind == "gpu" for device in machine.devices)
    return request.with_values({"devices": "opencl:all"}) if has_gpu else request


def one_target(machine: Machine, devices: Gpus) -> Gpus:
    """Return what one process is to be near: its GPUs first, and several sets of CPUs as one."""
    near = tuple(sorted(dict.fromkeys(devices), key=lambda device: device.kind != "gpu"))
    if len(near) > 1 and all(device.kind == "region" for device in near):
        return tuple(targets(machine, ",".join(device.name for device in near)))
    return near
