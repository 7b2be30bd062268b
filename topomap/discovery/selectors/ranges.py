"""Selectors that name several things: `core:0-3`, `gpu:all`, `numa:1.core:0-1`."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from topomap.discovery.selectors.names import REGIONS, NoMatch, counted_groups, numbered, runtimes
from topomap.model.cpuset import CpuSet
from topomap.model.device import Device
from topomap.model.errors import quoted

if TYPE_CHECKING:
    from topomap.discovery.machine import Machine

_WORDS = {"all": range(1 << 30), "even": range(0, 1 << 30, 2), "odd": range(1, 1 << 30, 2)}


def expand(machine: Machine, selector: str) -> list[Device]:
    first, *inner = re.sub(r"\s", "", selector).split(".")
    kind, _, indices = first.partition(":")
    every = _every(machine, kind)
    ranges, ends = parse_indices(indices)
    for end in ends if every else ends or [0]:
        every[end] = numbered(machine, kind, end)  # this says why, if there is none
    if kind == "numa":  # a node without CPUs would only repeat its neighbour's
        hosts = {node.id for node in machine.numa_nodes if node.cpus}
        wanted = [n for n in every if any(n in each for each in ranges)]
        every = {n: every[n] for n in hosts.intersection(wanted) or wanted}
    found = [every[n] for each in ranges for n in sorted(every) if n in each]
    return within(machine, found, inner)


def within(machine: Machine, found: list[Device], steps: Sequence[str]) -> list[Device]:
    """Return what steps such as `l3:0` and then `core:1` name within some devices."""
    for step in steps:
        kind, _, indices = step.partition(":")
        found = _within(machine, found, *((kind, indices) if indices else ("partition", kind)))
    if not found:
        raise NoMatch("the range is empty")
    return found


def parse_indices(text: str) -> tuple[list[range], list[int]]:
    """The ranges, and the numbers that are written out, which must exist.

    >>> parse_indices("0-3,8")
    ([range(0, 4), range(8, 9)], [0, 3, 8, 8])
    """
    ranges: list[range] = []
    ends: list[int] = []
    for item in text.split(","):
        if match := re.fullmatch(r"([0-9]{1,9})(-([0-9]{0,9}))?", item):
            first, last = match[1], match[3] if match[2] else match[1]
            ranges.append(range(int(first), int(last) + 1 if last else 1 << 30))
            ends += map(int, filter(None, (first, last)))
            if not ranges[-1]:
                raise NoMatch(f"the range {item} runs backwards")
        elif item in _WORDS:
            ranges.append(_WORDS[item])
        else:
            raise NoMatch(f"{quoted(item)} is not a number, a range such as 0-3, or 'all'")
    return ranges, ends


def _every(machine: Machine, kind: str) -> dict[int, Device]:
    """All of a kind, by number."""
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


def _within(machine: Machine, parents: Sequence[Device], kind: str, indices: str) -> list[Device]:
    """Counted from 0 among those that overlap each parent, as in hwloc."""
    if kind == "partition":
        groups = [[d for d in machine.catalog.devices if d.parent == p.name] for p in parents]
    else:
        members = [d for d in _every(machine, kind).values() if d.locality != "unknown"]
        if kind == "cpu":  # core by core
            members.sort(key=lambda device: machine.core_numbers[device.cpus.first])
        elif kind == "numa":
            hosts = {f"numa:{node.id}" for node in machine.numa_nodes if node.cpus}
            members = [device for device in members if device.name in hosts]
        holders: dict[int, list[int]] = {}
        for position, member in enumerate(members):
            for cpu in member.cpus:
                holders.setdefault(cpu, []).append(position)
        inside = (CpuSet(n for cpu in p.cpus for n in holders.get(cpu, ())) for p in parents)
        groups = [[members[position] for position in positions] for positions in inside]
    ranges, ends = parse_indices(indices)
    if max(ends, default=0) >= (most := max(map(len, groups), default=0)):
        where = parents[0].name if len(parents) == 1 else "each"
        raise NoMatch(f"there are at most {most} of {quoted(kind)} within {where}")
    found = (d for group in groups for r in ranges for d in group[r.start : r.stop : r.step])
    return list(dict.fromkeys(found))
