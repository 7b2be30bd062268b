"""`diff`: groups machines that are alike, and says how each group differs from the largest."""

import os
import signal
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from topomap.discovery.load import load
from topomap.discovery.machine import Machine
from topomap.health.compare import compare
from topomap.health.grouping import Groups
from topomap.health.profile import Profile, profile
from topomap.model.errors import FormatError, TopomapError

Subject = str | os.PathLike[str] | Machine
_NOT_RECORDINGS = (".json", ".md", ".txt", ".log", ".err", ".tsv", ".csv", ".tmp")


class Difference(NamedTuple):
    what: str
    expected: str
    found: str
    is_fault: bool = True  # hardware is lost or degraded, or the layout has changed
    devices: tuple[str, ...] = ()  # the affected GPUs and NICs, by their names in the norm


class Group(NamedTuple):
    machines: tuple[str, ...]
    differences: tuple[Difference, ...]  # from the first group


class Unreadable(NamedTuple):
    machine: str
    error: str


class Diff(NamedTuple):
    groups: tuple[Group, ...]  # the largest first; of equals, the one that was given first
    unreadable: tuple[Unreadable, ...]


def diff(
    *machines: Subject | Iterable[Subject], progress: Callable[[int, int], object] | None = None
) -> Diff:
    """Compare machines, files that `load` reads, and folders of those. One alone, with this one.

    `progress` is called with how many have been read, and how many there are.
    """
    given = [
        m
        for each in machines
        for m in ([each] if isinstance(each, str | os.PathLike | Machine) else each)
    ]
    if not given:
        raise FormatError("there is no machine to compare")
    subjects = [subject for each in given for subject in _expand(each)]
    if len(subjects) == 1:
        subjects.append(load(opencl=False))
    names = [_name(subject, number) for number, subject in enumerate(subjects)]
    # Only one profile of each sort is kept.
    sorts: dict[int, Groups] = {}
    unreadable = []
    for number, result in enumerate(_profiles(subjects)):
        if isinstance(result, str):
            unreadable.append(Unreadable(names[number], result))
        else:
            sort = hash(repr((result.layout, result.parts, result.links)))
            sorts.setdefault(sort, Groups()).add(result, [number])
        if progress:
            progress(number + 1, len(subjects))
    found = [each for sort in sorts.values() for each in sort.found]
    if any(one.kinds for one, _ in found):  # Machines without PCI devices would be like any other.
        cause = "cannot check it against the others, since it recorded no PCI device"
        blind = sorted(number for one, members in found if not one.kinds for number in members)
        unreadable += [Unreadable(names[number], cause) for number in blind]
        found = [(one, members) for one, members in found if one.kinds]
    # A machine that recorded less may be like several groups, and joins the largest.
    joined = Groups()
    for one, members in sorted(found, key=_order):
        joined.add(one, members)
    groups = sorted(joined.found, key=_order)
    return Diff(
        tuple(
            Group(tuple(names[n] for n in sorted(members)), _differences(groups[0][0], one))
            for one, members in groups
        ),
        tuple(unreadable),
    )


def _order(group: tuple[Profile, list[int]]) -> tuple[int, int]:
    return -len(group[1]), min(group[1])


def _differences(norm: Profile, other: Profile) -> tuple[Difference, ...]:
    return tuple(
        Difference(*change[:4], tuple(norm.names[address] for address in change.cards))
        for change in compare(norm, other)
    )


def _name(subject: str | Machine, number: int) -> str:
    if isinstance(subject, str):
        return subject
    return "this machine" if subject.is_live else f"machine {number}"


def _expand(subject: Subject) -> Sequence[str | Machine]:
    if isinstance(subject, Machine):
        return [subject]
    path = os.fspath(subject)
    try:
        names = sorted(os.listdir(path))
    except OSError:  # the path is a file, or else `load` will report the error
        return [path]
    if "sys" in names:
        return [path]
    names = [n for n in names if not n.startswith(".") and not n.lower().endswith(_NOT_RECORDINGS)]
    paths = [os.path.join(path, name) for name in names if not Path(path, name).is_fifo()]
    if not paths:
        raise FormatError(f"the folder {path} holds no recording")
    return paths


def _profiles(subjects: Sequence[str | Machine]) -> Iterator[Profile | str]:
    paths = [subject for subject in subjects if isinstance(subject, str)]
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else 1
    if (workers := min(cores, len(paths) // 4)) < 2:
        yield from map(_read, subjects)
        return
    from concurrent.futures import ProcessPoolExecutor
    from multiprocessing import get_context

    # Unlike spawn, fork does not run the caller's script again.
    pool = ProcessPoolExecutor(
        workers, get_context("fork"), signal.signal, (signal.SIGINT, signal.SIG_IGN)
    )
    try:
        results = pool.map(_read, paths)
        yield from (next(results) if isinstance(s, str) else _read(s) for s in subjects)
    finally:
        pool.shutdown(cancel_futures=True)


def _read(subject: str | Machine) -> Profile | str:
    try:
        return profile(load(subject) if isinstance(subject, str) else subject)
    except TopomapError as error:
        return str(error)
