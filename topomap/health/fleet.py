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


_PATHS_PER_WORKER = 4  # Fewer recordings than this are not worth starting a process for.
_Members = tuple[Profile, list[int]]  # A group's profile, and its machines' places in the input.


class Difference(NamedTuple):
    """One way in which a group of machines differs from the largest group, which is the norm."""

    what: str
    expected: str
    found: str
    is_fault: bool = True  # Hardware is lost or degraded, or the layout has changed.
    devices: tuple[str, ...] = ()  # The affected GPUs and NICs, by their names in the norm.


class Group(NamedTuple):
    """Machines that are alike, and how they differ from the first group."""

    machines: tuple[str, ...]
    differences: tuple[Difference, ...]


class Unreadable(NamedTuple):
    """A machine that could not be compared, and why."""

    machine: str
    error: str


class Diff(NamedTuple):
    """The result of `diff`."""

    groups: tuple[Group, ...]  # The largest comes first; of equals, the one that was given first.
    unreadable: tuple[Unreadable, ...]


def diff(
    *machines: Subject | Iterable[Subject], progress: Callable[[int, int], object] | None = None
) -> Diff:
    """Return the machines in groups that are alike, with each group's differences from the largest.

    Give machines, files that `load` reads, or folders of such files. A single one is compared with
    this machine. `progress` is called with how many have been read, and how many there are.

    >>> import topomap
    >>> from topomap.testing import build
    >>> good, odd = build().load(), build(threads_per_core=1).load()
    >>> norm, other = topomap.diff(good, odd, good).groups
    >>> other.machines, other.differences[0].what
    (('machine 1',), 'SMT, threads a core')
    """
    subjects = _subjects(machines)
    names = [_name(subject, number) for number, subject in enumerate(subjects)]
    # Machines that recorded exactly the same are gathered at once, to keep few profiles in memory.
    by_hash: dict[int, Groups] = {}
    unreadable = []
    for number, result in enumerate(_profiles(subjects)):
        if isinstance(result, str):
            unreadable.append(Unreadable(names[number], result))
        else:
            key = hash(repr((result.layout, result.parts, result.links)))
            by_hash.setdefault(key, Groups()).add(result, [number])
        if progress:
            progress(number + 1, len(subjects))

    found, without_pci = _split_off_without_pci(
        [group for groups in by_hash.values() for group in groups.found]
    )
    cause = "cannot check it against the others, since it recorded no PCI device"
    unreadable += [Unreadable(names[number], cause) for number in without_pci]

    joined = _joined(found)
    groups = []
    for group_profile, members in joined:
        norm, _ = joined[0]
        member_names = tuple(names[number] for number in sorted(members))
        groups.append(Group(member_names, _differences(norm, group_profile)))
    return Diff(tuple(groups), tuple(unreadable))


def _subjects(arguments: Iterable[Subject | Iterable[Subject]]) -> list[str | Machine]:
    """Return the machines and the paths of recordings that the arguments of `diff` stand for."""
    given: list[Subject] = []
    for argument in arguments:
        if isinstance(argument, str | os.PathLike | Machine):
            given.append(argument)
        else:
            given += argument
    if not given:
        raise FormatError("there is no machine to compare")
    subjects = [subject for argument in given for subject in _expand(argument)]
    if len(subjects) == 1:
        subjects.append(load(opencl=False))
    return subjects


def _split_off_without_pci(groups: list[_Members]) -> tuple[list[_Members], list[int]]:
    """Return the groups to compare, and the machines left out for having recorded no PCI device.

    Such a machine would be like any other. If no machine recorded any, none is left out.
    """
    with_pci = []
    without_pci = []
    for group_profile, members in groups:
        if group_profile.kinds:
            with_pci.append((group_profile, members))
        else:
            without_pci += members
    if not with_pci:
        return groups, []
    return with_pci, sorted(without_pci)


def _joined(groups: list[_Members]) -> list[_Members]:
    """Join the groups that differ only in how much they recorded, and return the largest first.

    A machine that recorded less may be like several groups, and joins the largest.
    """
    joined = Groups()
    for group_profile, members in sorted(groups, key=_largest_first):
        joined.add(group_profile, members)
    return sorted(joined.found, key=_largest_first)


def _largest_first(group: _Members) -> tuple[int, int]:
    _, members = group
    return -len(members), min(members)


def _differences(norm: Profile, other: Profile) -> tuple[Difference, ...]:
    return tuple(
        Difference(
            what=change.what,
            expected=change.expected,
            found=change.found,
            is_fault=change.is_fault,
            devices=tuple(norm.names[address] for address in change.cards),
        )
        for change in compare(norm, other)
    )


def _name(subject: str | Machine, number: int) -> str:
    if isinstance(subject, str):
        return subject
    return "this machine" if subject.is_live else f"machine {number}"


def _expand(subject: Subject) -> Sequence[str | Machine]:
    """Return the recordings in a folder of recordings, or else the subject alone."""
    if isinstance(subject, Machine):
        return [subject]
    path = os.fspath(subject)
    try:
        names = sorted(os.listdir(path))
    except OSError:  # The path is a file, or else `load` will report the error.
        return [path]
    if "sys" in names:  # The folder is itself an unpacked recording.
        return [path]
    names = [n for n in names if not n.startswith(".") and not n.lower().endswith(_NOT_RECORDINGS)]
    paths = [os.path.join(path, name) for name in names if not Path(path, name).is_fifo()]
    if not paths:
        raise FormatError(f"the folder {path} holds no recording")
    return paths


def _profiles(subjects: Sequence[str | Machine]) -> Iterator[Profile | str]:
    """Yield what `_read` gives for each subject, in order. Many files are read in parallel."""
    paths = [subject for subject in subjects if isinstance(subject, str)]
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else 1
    workers = min(cores, len(paths) // _PATHS_PER_WORKER)
    if workers < 2:
        yield from map(_read, subjects)
        return
    # These are slow to import, and a few recordings do not need them.
    from concurrent.futures import ProcessPoolExecutor
    from multiprocessing import get_context

    pool = ProcessPoolExecutor(
        max_workers=workers,
        mp_context=get_context(
            "fork"
        ),  # Unlike spawn, fork does not run the caller's script again.
        initializer=signal.signal,
        initargs=(signal.SIGINT, signal.SIG_IGN),
    )
    try:
        results = pool.map(_read, paths)
        for subject in subjects:
            yield next(results) if isinstance(subject, str) else _read(subject)
    finally:
        pool.shutdown(cancel_futures=True)


def _read(subject: str | Machine) -> Profile | str:
    """Return the profile of a machine or a recording, or else the message of the error."""
    try:
        return profile(load(subject) if isinstance(subject, str) else subject)
    except TopomapError as error:
        return str(error)
