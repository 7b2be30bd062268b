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
    devices: Gpus = ()  # those of `--near`, or else of `--pick` or `--devices`
    doubt: str | None = None  # why a runtime's numbers are uncertain, if the GPUs go by those
    lost: int = 0  # how many of the uncertain numbers name nothing
    opencl: tuple[str, ...] = ()  # the selectors that go by OpenCL's names


def find_named(machine: Machine, request: Request) -> Named:
    if request.picked:
        listed = selectors_in(request.options["devices"] or ())
        return Named(request.picked.devices, opencl=_opencl_names(listed))
    if (given := request.near or request.options["devices"]) is None:
        return Named(doubt=_doubt_of_visible(machine, request.isolate))
    if not (selectors := selectors_in(given)):
        if request.near:
            raise SelectorError(f"no device {given!r}: the list is empty")
        raise PlanError("the list of devices is empty")
    runtimes = set(map(runtime_named, selectors)) - {""}
    vendors = [v for v in machine.inventory.vendors if v.runtime in runtimes] if runtimes else []
    doubt = next((v.numbering.doubt for v in vendors if v.numbering.doubt), None)
    if not request.near:
        doubt = doubt or doubt_of_accelerators(machine, selectors)
    devices: list[Device] = []
    lost, find = 0, targets if request.near else select
    for selector in selectors:
        try:
            devices += find(machine, selector)
        except SelectorError:
            if not (doubt and runtime_named(selector)):
                raise
            lost += 1
    return Named(tuple(devices), doubt, lost, _opencl_names(selectors))


def doubt_of_accelerators(machine: Machine, selectors: Sequence[Selector]) -> str | None:
    """Say why dealing these selectors to ranks may give them the wrong accelerators, if it may."""
    texts = ("".join(each.lower().split()) for each in selectors if isinstance(each, str))
    return doubt_of_all(machine.env) if "accel:all" in texts else None


def _opencl_names(selectors: Sequence[Selector]) -> tuple[str, ...]:
    """The selectors that go by OpenCL's names. So does a device that has no other name."""
    names = (each.name if isinstance(each, Device) else str(each) for each in selectors)
    return tuple(name for name in names if name.strip().lower().startswith("opencl"))


def _doubt_of_visible(machine: Machine, isolate: bool) -> str | None:
    if not (vendor := machine.catalog.vendor):
        return None
    # The order does not matter to workers that each get their GPU by its UUID.
    numbering = vendor.numbering
    by_uuid = isolate and numbering.only_order_in_doubt and numbering.visible
    return None if by_uuid and vendor.isolate(by_uuid) else numbering.doubt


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
    """What one process is to be near: its GPUs first, and several sets of CPUs as one."""
    near = tuple(sorted(dict.fromkeys(devices), key=lambda device: device.kind != "gpu"))
    if len(near) > 1 and all(device.kind == "region" for device in near):
        return tuple(targets(machine, ",".join(device.name for device in near)))
    return near
