"""Reads selectors, and lists of them: which form each has, and so what it names."""

import re
from collections.abc import Iterable, Iterator

from topomap.discovery.platforms import opencl_all
from topomap.discovery.selectors.names import (
    REGIONS,
    NoMatch,
    by_address,
    by_kernel_name,
    by_opencl_name,
    by_root,
    by_uuid,
    numbered,
    region,
    runtimes,
)
from topomap.discovery.selectors.ranges import expand, within
from topomap.discovery.topology import Topology
from topomap.model.address import as_address
from topomap.model.arguments import Selector, as_text
from topomap.model.cpuset import CpuSet
from topomap.model.device import Device
from topomap.model.errors import (
    AmbiguousSelectorError,
    Notice,
    ParseError,
    SelectorError,
    quoted,
)

_NUMBERED = r"([a-z][a-z0-9]*)\s*:\s*([0-9]{1,9})(?:\.([0-9]{1,9}))?"
_CPU_LIST = r"[0-9][0-9\s,-]*(?::[0-9]+(?:/[0-9]+)?(?:,[0-9\s,:/-]*)?)?"
_HWLOC_WORDS = {"numanode:": "numa:", "node:": "numa:", "socket:": "package:", "cache:": ":"}
_MASK = r"0x[0-9a-fx,\s]*"


def select(machine: Topology, selectors: Selector, *, cpu_lists: bool = False) -> list[Device]:
    """Return all that a comma-separated list of selectors names, in its order.

    With `cpu_lists`, a bare CPU list such as 0-7 is accepted too.
    """
    if isinstance(selectors, Device):
        return [selectors]
    if not isinstance(selectors, str):  # An object is one thing, even if it is several CPUs.
        return targets(machine, as_text(selectors))
    found: list[Device] = []
    for selector in split(selectors) or [selectors]:
        try:
            found += _select(machine, selector.strip(), cpu_lists)
        except AmbiguousSelectorError as cause:
            raise AmbiguousSelectorError(f"{quoted(selector)} is ambiguous: {cause}") from None
        except NoMatch as cause:
            raise SelectorError(f"no device {quoted(selector)}: {cause}") from None
    return found


def targets(machine: Topology, selector: Selector) -> list[Device]:
    """Return the things that a selector asks to be near.

    These are what `select` returns, but regions, such as the four of core:0-3, become one.
    """
    found = list(dict.fromkeys(select(machine, selector, cpu_lists=True)))
    if len(found) == 1 or any(d.kind != "region" or d.locality == "unknown" for d in found):
        return found
    cpus = CpuSet().union(*(device.cpus for device in found))
    kinds = [device.name.partition(":")[0] for device in found]
    numbers = [device.name.partition(":")[2] for device in found]
    if len(set(kinds)) == 1 and kinds[0] in REGIONS:
        return [region(machine, f"{kinds[0]}:{CpuSet(','.join(numbers))}", cpus)]
    return [region(machine, f"cpu:{cpus}", cpus)]


def split(selectors: str) -> list[str]:
    """Split a comma-separated list into selectors. Bare numbers continue the selector before.

    >>> split("gpu:0,2-3, eth0,,0-7,16"), split("0x1,,0x0")
    (['gpu:0,2-3', ' eth0', '0-7,16'], ['0x1,,0x0'])
    """
    if re.fullmatch(_MASK, selectors.strip().lower()):
        return [selectors]
    items: list[list[str]] = []
    for part in filter(str.strip, selectors.split(",")):
        is_number = re.fullmatch(_CPU_LIST, part.strip())
        previous = items[-1][-1] if items else ""
        follows_number = re.fullmatch(r"[0-9\s/-]+", previous.rpartition(":")[2])
        if is_number and follows_number:
            items[-1].append(part)
        else:
            items.append([part])
    return [",".join(parts) for parts in items]


def runtime_named(selector: Selector) -> str:
    """Return "cuda" for a selector such as cuda:1, or "" if it uses no runtime's numbers."""
    if not isinstance(selector, str):
        return ""
    match = re.match(r"\s*([a-z]+)\s*:\s*(\d|all|odd|even)", selector.lower())
    return match[1] if match and match[1] in runtimes() else ""


def selector_warnings(machine: Topology, devices: Iterable[Device]) -> Iterator[Notice]:
    """Yield a warning for each named device whose CPUs are a guess, or stand in for others."""
    for device in devices:
        if device.kind == "pci" and device.locality == "unknown":
            message = (
                f"firmware does not say where {device.pci} is; name an override file in "
                "TOPOMAP_LOCALITY"
            )
            yield Notice("locality-unknown", message)
        elif not device.cpus:
            message = f"no online CPU is near {device.name}, so the nearest online CPUs are used"
            yield Notice("no-near-cpus", message)
        elif any(device.name == f"numa:{n.id}" and not n.cpus for n in machine.numa_nodes):
            message = f"{device.name} has no CPUs, so the CPUs nearest to it are used"
            yield Notice("node-without-cpus", message)


def _select(machine: Topology, text: str, cpu_lists: bool) -> list[Device]:
    """Return what one selector names. Its form decides how it is looked up."""
    key = text.lower()
    for theirs, ours in _HWLOC_WORDS.items():
        key = key.replace(theirs, ours)
    if address := as_address(key):
        return [by_address(machine, address, has_domain=key.count(":") == 2)]
    # Any name may be followed by parts to count within it, as in mlx5_0.core:0.
    if inner := re.search(rf"\.\s*({'|'.join(REGIONS)})\s*:", key):
        dot = inner.start()
        outer = key[:dot] if ":" in key[:dot] else text[:dot]  # A kernel name keeps its capitals.
        steps = re.sub(r"\s", "", key[dot + 1 :]).split(".")
        return within(machine, _select(machine, outer, cpu_lists), steps)
    if re.fullmatch(r"opencl\s*:\s*all", key):
        # If there is no device, `by_opencl_name` raises an error that says why.
        return opencl_all(machine) or [by_opencl_name(machine, key)]
    if key.startswith("opencl"):
        return [by_opencl_name(machine, key)]
    if key.startswith(("gpu-", "mig-")):
        return [by_uuid(machine, key)]
    if re.fullmatch(f"{_CPU_LIST}|{_MASK}", key):
        return [_by_cpus(machine, key, cpu_lists)]
    if key in ("machine", "all"):
        return [region(machine, "machine", machine.cpus)]
    if key.startswith("pci") and ":" in key:
        return [by_root(machine, key)]
    prefix = key.partition(":")[0].strip()
    if ":" in key and prefix in ("gpu", "accel", *runtimes(), *REGIONS):
        if match := re.fullmatch(_NUMBERED, key):
            return [numbered(machine, prefix, int(match[2]), match[3])]
        return expand(machine, key)
    if re.fullmatch(r"[a-z][a-z0-9]*\s*:[0-9\s.,-]+", key):
        kinds = ", ".join(("gpu", *runtimes(), "accel", *REGIONS))
        raise NoMatch(f"numbered names start with {kinds}")
    return [by_kernel_name(machine, text)]


def _by_cpus(machine: Topology, text: str, cpu_lists: bool) -> Device:
    """Return the region that a CPU mask names or, with `cpu_lists`, a bare CPU list."""
    # Bare numbers that could all be GPUs' are what people write in CUDA_VISIBLE_DEVICES.
    bare = [word.strip() for word in text.split(",")]
    like_gpus = text.isdecimal() or all(
        word.isdecimal() and len(word) < 9 and int(word) < len(machine.gpus) for word in bare
    )
    if not text.startswith("0x") and (like_gpus or not cpu_lists):
        names = ", ".join(f"{name}:{text}" for name in runtimes())
        raise AmbiguousSelectorError(f"write {names} or gpu:{text}, or else cpu:{text}")
    try:
        cpus = machine.cpus & (CpuSet.from_mask(text) if text.startswith("0x") else CpuSet(text))
    except ParseError as error:
        raise NoMatch(error) from None
    if not cpus:
        raise NoMatch(f"the online CPUs are {machine.cpus}")
    return region(machine, f"cpu:{cpus}", cpus)
