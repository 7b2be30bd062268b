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
    situation: Situation, placement: Placement, hides_gpus: bool, notices: Notices
) -> dict[str, str]:
    """Return the variable for a worker whose devices were named in OpenCL's terms."""
    platforms = list_platforms(situation.machine)
    devices = [
        device for device in map(situation.machine.device, placement.devices) if device.opencl
    ]
    if not devices:
        return {}
    names = listing([device.name for device in devices], 3)
    candidates = _by_preference(situation, platforms)
    platform = next((one for one in candidates if set(devices) <= set(one.devices)), None)
    if not platform:
        notices.add(
            "opencl-unset",
            f"{PYOPENCL_CTX} is not set: no single OpenCL platform offers {names}; `topomap info` "
            "shows what each offers",
        )
        return {}

    name = max(platform.name.split(":"), key=len).strip()  # A colon would end the name.
    namesakes = [other for other in platforms if name.lower() in other.name.lower()]
    positions = [platform.devices.index(device) for device in devices]
    cause = None
    if (
        any(other.devices != platform.devices for other in namesakes)
        or not name
        or name.isdecimal()
    ):
        cause = f"pyopencl cannot tell the platform {quoted(name)} from another by its name"
    elif hides_gpus and platform.vendor and len(placement.device_indices) == len(devices):
        positions = list(placement.device_indices)
    elif hides_gpus and any(device.pci for device in devices):
        cause = f"it is not known what {quoted(name)} lists once the other GPUs are hidden"
    if cause:
        way_out = "open topomap.cl_device() instead"
        notices.add("opencl-unset", f"{PYOPENCL_CTX} is not set for {names}: {cause}; {way_out}")
        return {}

    env = situation.env
    if "PYOPENCL_TEST" in env.variables:
        effect = f"makes pyopencl ignore {PYOPENCL_CTX}, which names the worker's device"
        notices.add("variable-conflict", f"PYOPENCL_TEST {effect}; unset it")
    if env.may_set(PYOPENCL_CTX):
        return {PYOPENCL_CTX: f"{name}:{','.join(map(str, positions))}"}
    users = env.variables[PYOPENCL_CTX]
    if _opened_by(users, platforms) != (list(platform.devices), positions):
        effect = f"makes pyopencl open another device than the worker's {names}"
        notices.add("variable-conflict", f"{PYOPENCL_CTX}={quoted(users)} {effect}; unset it")
    return {}


def _by_preference(situation: Situation, platforms: Sequence[Platform]) -> list[Platform]:
    """Return the platforms that the selectors name, then that of opencl:all, and then the rest."""
    numbers = re.findall(r"opencl([0-9]{1,4})d", " ".join(situation.named.opencl).lower())
    named = [platforms[int(number)] for number in numbers if int(number) < len(platforms)]
    main = main_platform(situation.machine)
    return [*named, main, *platforms] if main else [*named, *platforms]


def _opened_by(value: str, platforms: Sequence[Platform]) -> tuple[list[Device], list[int]] | None:
    """Read a value as pyopencl does. Returns its platform's devices, and the chosen positions."""
    first, _, rest = value.partition(":")
    if re.fullmatch(r"\s*[0-9]{0,4}\s*", first):
        chosen = platforms[int(first.strip() or 0) :][:1]
    else:
        chosen = [platform for platform in platforms if first.lower() in platform.name.lower()][-1:]
    if not chosen:
        return None
    names = [answer.name.lower() for answer in chosen[0].answers]
    positions = []
    for word in rest.split(","):
        if re.fullmatch(r"\s*[0-9]{0,4}\s*", word):
            positions.append(int(word.strip() or 0))
        else:
            positions += [n for n, name in enumerate(names) if word.lower() in name][:1]
    return list(chosen[0].devices), positions
