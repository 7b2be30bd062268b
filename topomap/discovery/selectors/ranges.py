"""Selectors that name several things: `core:0-3`, `gpu:all`, `numa:1.core:0-1`."""

import re
from collections.abc import Iterable, Sequence

from topomap.discovery.selectors.names import REGIONS, NoMatch, counted_groups, numbered, runtimes
from topomap.discovery.topology import Topology
from topomap.model.device import Device
from topomap.model.errors import quoted

_NO_END = 1 << 30
_WORDS = {"all": range(_NO_END), "even": range(0, _NO_END, 2), "odd": range(1, _NO_END, 2)}


def expand(machine: Topology, selector: str) -> list[Device]:
    """Return all that a selector with a range names, such as `core:0-3` or `gpu:all.1`."""
    first, *inner = re.sub(r"\s", "", selector).split(".")
    kind, _, indices = first.partition(":")
    by_number = _every(machine, kind)
    ranges, ends = parse_indices(indices)
    if not by_number and not ends:
        ends = [0]
    for end in ends:
        by_number[end] = numbered(machine, kind, end)  # If it is missing, the error says why.
    if kind == "numa":  # A node without CPUs would only repeat its neighbour's CPUs.
        with_cpus = {node.id for node in machine.numa_nodes if node.cpus}
        wanted = [number for number in by_number if any(number in span for span in ranges)]
        kept = with_cpus.intersection(wanted) or wanted
        by_number = {number: by_number[number] for number in kept}
    found = [by_number[number] for span in ranges for number in sorted(by_number) if number in span]
    return within(machine, found, inner)


def within(machine: Topology, found: list[Device], steps: Sequence[str]) -> list[Device]:
    """Return what steps such as `l3:0` and then `core:1` name within some devices."""
    for step in steps:
        kind, _, indices = step.partition(":")
        if indices:
            found = _within(machine, found, kind, indices)
        else:  # Bare numbers count partitions.
            found = _within(machine, found, "partition", kind)
    if not found:
        raise NoMatch("the range is empty")
    return found


def parse_indices(text: str) -> tuple[list[range], list[int]]:
    """Return the ranges in a list, and the numbers that are written out, which must exist.

    >>> parse_indices("0-3,8")
    ([range(0, 4), range(8, 9)], [0, 3, 8, 8])
    """
    ranges: list[range] = []
    ends: list[int] = []
    for item in text.split(","):
        if match := re.fullmatch(r"([0-9]{1,9})(-([0-9]{0,9}))?", item):
            first = match[1]
            last = match[3] if match[2] else first  # It is empty in a range such as "4-".
            ranges.append(range(int(first), int(last) + 1 if last else _NO_END))
            ends += map(int, filter(None, (first, last)))
            if not ranges[-1]:
                raise NoMatch(f"the range {item} runs backwards")
        elif item in _WORDS:
            ranges.append(_WORDS[item])
        else:
            raise NoMatch(f"{quoted(item)} is not a number, a range such as 0-3, or 'all'")
    return ranges, ends


def _every(machine: Topology, kind: str) -> dict[int, Device]:
    """Return all the devices or regions of a kind, by number."""
    if kind in REGIONS:
        nodes = [node.id for node in machine.numa_nodes]
        by_kernel: dict[str, Iterable[int]] = {"cpu": machine.cpus, "numa": nodes}
        numbers = by_kernel.get(kind) or range(len(counted_groups(machine, kind)))
        return {number: numbered(machine, kind, number) for number in numbers}
    if kind not in ("gpu", "accel", *runtimes()):
        raise NoMatch(f"{quoted(kind)} is not one of gpu, {', '.join(REGIONS)}")
    catalog = machine.inventory.with_accelerators if kind == "accel" else machine.catalog
    names = ((name, d) for d in catalog.devices for name in (d.name, d.runtime_name))
    matches = ((re.fullmatch(f"{kind}:([0-9]+)", name or ""), device) for name, device in names)
    return dict(sorted((int(match[1]), device) for match, device in matches if match))


def _within(machine: Topology, parents: Sequence[Device], kind: str, indices: str) -> list[Device]:
    """Return the parts of a kind with these indices, counted from 0 in each parent, as in hwloc."""
    if kind == "partition":
        groups = [[d for d in machine.catalog.devices if d.parent == p.name] for p in parents]
    else:
        groups = _overlapping(machine, parents, kind)
    ranges, ends = parse_indices(indices)
    most = max(map(len, groups), default=0)
    if max(ends, default=0) >= most:
        where = parents[0].name if len(parents) == 1 else "each"
        raise NoMatch(f"there are at most {most} of {quoted(kind)} within {where}")
    found = []
    for group in groups:
        for span in ranges:
            found += group[span.start : span.stop : span.step]
    return list(dict.fromkeys(found))


def _overlapping(machine: Topology, parents: Sequence[Device], kind: str) -> list[list[Device]]:
    """Return, for each parent, the parts of a kind that share a CPU with it."""
    members = [device for device in _every(machine, kind).values() if device.locality != "unknown"]
    if kind == "cpu":  # CPUs are counted core by core.
        members.sort(key=lambda device: machine.core_numbers[device.cpus.first])
    elif kind == "numa":
        with_cpus = {f"numa:{node.id}" for node in machine.numa_nodes if node.cpus}
        members = [device for device in members if device.name in with_cpus]
    positions_of_cpu: dict[int, list[int]] = {}
    for position, member in enumerate(members):
        for cpu in member.cpus:
            positions_of_cpu.setdefault(cpu, []).append(position)
    groups = []
    for parent in parents:
        positions = {position for cpu in parent.cpus for position in positions_of_cpu.get(cpu, ())}
        groups.append([members[position] for position in sorted(positions)])
    return groups
