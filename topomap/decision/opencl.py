"""PYOPENCL_CTX, by which `pyopencl.create_some_context()` opens a worker's own devices.

pyopencl reads it as PLATFORM:DEVICE,DEVICE. It takes the last platform whose name contains the
first part, whatever the case, and the devices by their positions in that platform.
"""

import re
from collections.abc import Sequence

from topomap.decision.situation import Situation
from topomap.discovery.platforms import Platform, list_platforms, main_platform
from topomap.environ.state import PYOPENCL_CTX
from topomap.model.device import Device
from topomap.model.errors import Notices, listing, quoted
from topomap.placement.values import Placement


def context_variable(
    case: Situation, placement: Placement, is_isolated: bool, notices: Notices
) -> dict[str, str]:
    """Return the variable for a worker whose devices were named in OpenCL's terms."""
    platforms = list_platforms(case.machine)
    devices = [d for d in map(case.machine.device, placement.devices) if d.opencl]
    if not devices:
        return {}
    names = listing([device.name for device in devices], 3)
    offering = [each for each in _named_platforms(case, platforms) if {*devices} <= {*each.devices}]
    if not offering:
        notices.add("opencl-unset", f"{PYOPENCL_CTX} is not set: no one platform offers {names}")
        return {}
    platform = offering[0]
    name = max(platform.name.split(":"), key=len).strip()
    rivals = [each for each in platforms if name.lower() in each.name.lower()]
    positions = [platform.devices.index(device) for device in devices]
    cause = None
    if any(each.devices != platform.devices for each in rivals) or not name or name.isdecimal():
        cause = f"pyopencl cannot tell the platform {quoted(name)} from another by its name"
    elif is_isolated and platform.vendor and len(placement.device_indices) == len(devices):
        positions = list(placement.device_indices)
    elif is_isolated and any(device.pci for device in devices):
        cause = f"it is not known what {quoted(name)} lists once the other GPUs are hidden"
    if cause:
        way_out = "open topomap.cl_device() instead"
        notices.add("opencl-unset", f"{PYOPENCL_CTX} is not set for {names}: {cause}; {way_out}")
        return {}
    value = f"{name}:{','.join(map(str, positions))}"
    if "PYOPENCL_TEST" in case.env.variables:
        effect = f"has pyopencl ignore {PYOPENCL_CTX}, and so the worker's device"
        notices.add("variable-conflict", f"PYOPENCL_TEST {effect}; unset it")
    if case.env.may_set(PYOPENCL_CTX):
        return {PYOPENCL_CTX: value}
    users = case.env.variables[PYOPENCL_CTX]
    is_same = _opened_by(users, platforms) == (list(platform.devices), positions)
    if not is_same:
        effect = f"has pyopencl open another device than the worker's {names}"
        notices.add("variable-conflict", f"{PYOPENCL_CTX}={quoted(users)} {effect}; unset it")
    return {}


def _named_platforms(case: Situation, platforms: Sequence[Platform]) -> list[Platform]:
    """The platforms to choose from: those that the selectors name, and then all the others."""
    numbers = re.findall(r"opencl([0-9]{1,4})d", " ".join(case.named.opencl).lower())
    named = [platforms[int(number)] for number in numbers if int(number) < len(platforms)]
    return [*named, *filter(None, [main_platform(case.machine)]), *platforms]


def _opened_by(value: str, platforms: Sequence[Platform]) -> tuple[list[Device], list[int]] | None:
    """Read a value as pyopencl does. Returns its platform's devices, and the chosen positions."""
    first, _, rest = value.partition(":")
    if re.fullmatch(r"\s*[0-9]{0,4}\s*", first):
        chosen = platforms[int(first.strip() or 0) :][:1]
    else:
        chosen = [each for each in platforms if first.lower() in each.name.lower()][-1:]
    if not chosen:
        return None
    names, positions = [answer.name.lower() for answer in chosen[0].answers], []
    for word in rest.split(","):
        if re.fullmatch(r"\s*[0-9]{0,4}\s*", word):
            positions.append(int(word.strip() or 0))
        else:
            positions += [n for n, name in enumerate(names) if word.lower() in name][:1]
    return list(chosen[0].devices), positions
