"""Arrays on chosen NUMA nodes: making them, moving them, and finding where they are."""

from __future__ import annotations

import contextlib
import errno
import math
import mmap
import operator
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, SupportsIndex

import numpy
from numpy.typing import DTypeLike, NDArray

from topomap.binding.commit import warn
from topomap.binding.memory import policy_restorer, set_memory_policy
from topomap.binding.observe import current_placement
from topomap.binding.prepare import load_for_binding
from topomap.binding.targets import selectors_for
from topomap.discovery.machine import Machine
from topomap.model.cpuset import CpuSet
from topomap.model.errors import BindError, Notices
from topomap.model.parts import cpus_near
from topomap.placement.memory import memory_nodes, nodes_near
from topomap.probe import mempolicy
from topomap.sysfs.own_mask import current_cpus

if TYPE_CHECKING:
    from topomap.binding.targets import Target

Shape = SupportsIndex | Sequence[SupportsIndex]
_PAGE = mmap.PAGESIZE
_BATCH = 1 << 16  # pages in one call
_HUGE = 2 << 20  # Pages are dealt to nodes in runs of this size, so that huge ones stay whole.


def host_array(
    shape: Shape, dtype: DTypeLike = numpy.uint8, near: Target | None = None
) -> NDArray[Any]:
    """A zeroed NumPy array on fresh pages of the NUMA nodes near `near`, or near this thread.

    `near` is whatever `pin` takes. A node without CPUs means its own memory.
    """
    machine, notices = load_for_binding()
    array = fresh_array(machine, shape, dtype, nodes_for(machine, near, notices), notices)
    warn(notices, 3)
    return array


def move_memory(buffer: object, near: Target) -> dict[int, int]:
    """Move the existing pages of a contiguous buffer or CPU tensor to the nodes near `near`.

    It sets no policy, and warns of pages that stayed. Returns the new `memory_location`.
    """
    machine, notices = load_for_binding()
    span, nodes = _span(buffer), nodes_for(machine, near, notices)
    with _refusal("moving pages"):
        found = _move(span, nodes if machine.is_live else (), notices)
    warn(notices, 3)
    return found


def memory_location(buffer: object) -> dict[int, int]:
    """The bytes of a contiguous buffer or CPU tensor on each NUMA node, of the pages that exist."""
    with _refusal("looking for pages"):
        return _locate(_span(buffer))


def nodes_for(machine: Machine, near: Target | None, notices: Notices) -> tuple[int, ...]:
    if near is not None and (selectors := selectors_for(machine, near)):
        return nodes_near(machine, selectors, notices)
    held = current_placement()
    is_ours = held and held.applied and (held.cpus == current_cpus() or not machine.is_live)
    return held.memory_nodes if held and is_ours else memory_nodes(machine, current_cpus())


def fresh_array(
    machine: Machine, shape: Shape, dtype: DTypeLike, nodes: Sequence[int], notices: Notices
) -> NDArray[Any]:
    """It has a mapping of its own: malloc reuses touched pages, and a policy would outlive it."""
    dimensions, kind = array_form(shape, dtype)
    size = math.prod(dimensions) * kind.itemsize
    if not size or not nodes or not machine.is_live:
        return numpy.zeros(dimensions, kind)
    try:
        mapping = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    except (OSError, OverflowError):
        raise MemoryError(f"cannot allocate {size:,} bytes") from None
    with contextlib.suppress(OSError):  # NumPy's own large arrays get huge pages too.
        mapping.madvise(mmap.MADV_HUGEPAGE)
    raw = numpy.frombuffer(mapping, numpy.uint8)
    try:
        _prefer(span := _span(raw), nodes)
    except OSError as error:
        hint = "; a container needs --cap-add SYS_NICE" * (error.errno == errno.EPERM)
        bare = CpuSet(n.id for n in machine.numa_nodes if n.id in nodes and not n.cpus)
        reach = CpuSet().union(*(n.cpus for n in machine.numa_nodes if n.id in nodes))
        outcome = "the array is placed by first touch"
        if bare or reach.isdisjoint(machine.source.cgroup_cpus):
            outcome += f", which cannot reach node {bare or CpuSet(nodes)}"
        notices.add("memory-policy", f"mbind was refused ({error.strerror}), so {outcome}{hint}")
        with allocating_on(machine, nodes):
            raw[::_PAGE] = 0
    else:
        raw[::_PAGE] = 0
        with contextlib.suppress(OSError):  # Docker refuses this even where it allows mbind.
            _check(_locate(span), nodes, "the node is full", notices)
    return numpy.ndarray(dimensions, kind, raw)


def array_form(shape: Shape, dtype: DTypeLike) -> tuple[tuple[int, ...], numpy.dtype[Any]]:
    dimensions = tuple(map(operator.index, numpy.atleast_1d(numpy.array(shape, object))))
    if min(dimensions, default=0) < 0:
        raise ValueError(f"the shape {dimensions} has a negative dimension")
    if (kind := numpy.dtype(dtype)).hasobject:
        raise TypeError("an array of Python objects holds only pointers, so it cannot be placed")
    return dimensions, kind


def _prefer(span: range, nodes: Sequence[int]) -> None:
    """Under a policy of "bind", a full node would have the process killed."""
    many = len(nodes) > 1
    try:
        mempolicy.mbind(span, mempolicy.PREFERRED_MANY if many else mempolicy.PREFERRED, nodes)
    except OSError as error:
        if not many or error.errno != errno.EINVAL:
            raise
        mempolicy.mbind(span, mempolicy.INTERLEAVE, nodes)  # for Linux before 5.15


@contextlib.contextmanager
def allocating_on(machine: Machine, nodes: Sequence[int]) -> Iterator[None]:
    """Steer this thread's new pages: by policy and, as containers refuse that, by its CPU."""
    homes = (cpus_near(n, machine.numa_nodes) for n in machine.numa_nodes if n.id in nodes)
    cpus, before, restore_policy = CpuSet().union(*homes), current_cpus(), policy_restorer()
    try:
        with contextlib.suppress(BindError):
            set_memory_policy("preferred", nodes)
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, before & cpus or cpus)
        yield
    finally:
        os.sched_setaffinity(0, before)
        restore_policy()


def gather(buffer: object, nodes: Sequence[int], notices: Notices) -> None:
    """As `move_memory`, where the kernel allows it."""
    with contextlib.suppress(OSError):
        _move(_span(buffer), nodes, notices)


def _move(span: range, nodes: Sequence[int], notices: Notices) -> dict[int, int]:
    """Pages that are on one of the nodes stay there."""
    for pages in _batches(span) if nodes else ():
        turns = (pages := _astray(pages, nodes)) // _HUGE % len(nodes)
        for turn in numpy.unique(turns):
            _move_pages(pages[turns == turn], nodes[turn])
        # The kernel gives up on a list after a huge page that it cannot move.
        runs = (pages := _astray(pages, nodes)) // _HUGE
        for run in numpy.unique(runs):
            _move_pages(pages[runs == run], nodes[int(run) % len(nodes)])
    why = "a driver has locked them, another process shares them, or the node is full"
    _check(found := _locate(span), nodes or list(found), why, notices)
    return found


def _astray(pages: NDArray[numpy.uint64], nodes: Sequence[int]) -> NDArray[numpy.uint64]:
    homes = _move_pages(pages)
    return pages[(homes >= 0) & ~numpy.isin(homes, nodes)]


def _check(found: dict[int, int], nodes: Sequence[int], why: str, notices: Notices) -> None:
    if others := {node: size for node, size in found.items() if node not in nodes}:
        share = f"{sum(others.values()):,} of {sum(found.values()):,} bytes"
        message = f"{share} are on node {CpuSet(others)}, and not on {CpuSet(nodes)}"
        notices.add("pages-left", f"{message}: {why}")


def _locate(span: range) -> dict[int, int]:
    found: Counter[int] = Counter()
    for pages in _batches(span):
        homes = _move_pages(pages)
        sizes = numpy.minimum(pages + _PAGE, span.stop) - numpy.maximum(pages, span.start)
        found.update({int(n): int(sizes[homes == n].sum()) for n in numpy.unique(homes) if n >= 0})
    return dict(sorted(found.items()))


def _batches(span: range) -> Iterator[NDArray[numpy.uint64]]:
    """The addresses of the pages that hold any of it."""
    for start in range(span.start // _PAGE * _PAGE, span.stop if span else 0, _PAGE * _BATCH):
        yield numpy.arange(start, min(start + _PAGE * _BATCH, span.stop), _PAGE, dtype="uint64")


def _move_pages(pages: NDArray[numpy.uint64], node: int | None = None) -> NDArray[numpy.int32]:
    """With no node it only looks. Returns each page's node, which is negative if it has none."""
    homes, targets = (numpy.full(len(pages), value, numpy.int32) for value in (-1, node or 0))
    try:
        wanted = 0 if node is None else targets.ctypes.data
        mempolicy.move_pages(len(pages), pages.ctypes.data, wanted, homes.ctypes.data)
    except OSError as error:
        if error.errno not in (errno.ENOMEM, errno.ENOENT):  # The node is full, or none moved.
            raise
    return homes


@contextlib.contextmanager
def _refusal(what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        way_out = "make the array with topomap.host_array, which needs no such call"
        if error.errno == errno.EPERM:
            way_out = f"a container needs a seccomp profile that allows it; or {way_out}"
        raise BindError(f"{what} failed in move_pages: {error.strerror}; {way_out}") from None


def _span(buffer: Any) -> range:
    """The addresses of its bytes."""
    if hasattr(buffer, "data_ptr"):  # a PyTorch tensor
        if buffer.device.type != "cpu":
            raise ValueError(f"the tensor is on {buffer.device}, and not in the host's memory")
        start, item, shape = buffer.data_ptr(), buffer.element_size(), buffer.shape
        strides = tuple(stride * item for stride in buffer.stride())
    else:
        if not isinstance(array := buffer, numpy.ndarray):
            view = memoryview(buffer)
            array = numpy.frombuffer(view, "B") if view.c_contiguous else numpy.asarray(view)
        start, item, shape, strides = array.ctypes.data, array.itemsize, array.shape, array.strides
    size = item * math.prod(shape)
    # In any order of the axes, each step must be as long as all that the smaller steps cover.
    for stride, length in sorted(zip(strides, shape, strict=True)) if size else ():
        if length > 1 and stride != item:
            raise ValueError("the buffer is not contiguous; give the array that it is a view of")
        item *= length
    return range(start, start + size)
