"""Arrays on chosen NUMA nodes: making them, moving them, and finding where they are."""

from __future__ import annotations

import contextlib
import errno
import math
import mmap
import operator
import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, SupportsIndex

import numpy
from numpy.typing import DTypeLike, NDArray

from topomap.binding.commit import warn
from topomap.binding.memory import policy_restorer, set_memory_policy
from topomap.binding.observe import current_placement
from topomap.binding.page_moves import bytes_by_node, move_span, span_of, warn_of_strays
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


def host_array(
    shape: Shape, dtype: DTypeLike = numpy.uint8, near: Target | None = None
) -> NDArray[Any]:
    """Return a zeroed NumPy array on fresh pages of the NUMA nodes near `near`, or this thread.

    `near` is whatever `pin` takes. If it is a node without CPUs, the array goes on that very node.

        batch = topomap.host_array((256, 3, 224, 224), "float32", near="cuda:1")
    """
    machine, notices = load_for_binding()
    array = fresh_array(machine, shape, dtype, nodes_for(machine, near, notices), notices)
    warn(notices, 3)
    return array


def move_memory(buffer: object, near: Target) -> dict[int, int]:
    """Move the existing pages of a contiguous buffer or CPU tensor to the nodes near `near`.

    Return the buffer's new `memory_location`, and warn of pages that stayed. No policy is set, so
    pages that are first touched later may go elsewhere.

        topomap.move_memory(weights, near="cuda:1")  # {1: 4194304}, if all 4 MiB are now on node 1
    """
    machine, notices = load_for_binding()
    span = span_of(buffer)
    nodes = nodes_for(machine, near, notices)
    if not machine.is_live:  # A stand-in's nodes are not this machine's.
        nodes = ()
    with _as_bind_error("moving pages"):
        location = move_span(span, nodes, notices)
    warn(notices, 3)
    return location


def memory_location(buffer: object) -> dict[int, int]:
    """Return how many bytes of a contiguous buffer or CPU tensor are on each NUMA node.

    Pages that have never been touched do not exist yet, and are not counted.

        topomap.memory_location(numpy.ones(4096, "uint8"))  # {0: 4096}, if it is all on node 0
    """
    with _as_bind_error("looking for pages"):
        return bytes_by_node(span_of(buffer))


def gather(buffer: object, nodes: Sequence[int], notices: Notices) -> None:
    """Move a buffer's pages to `nodes`, and warn of any that stay. Ignore a kernel that refuses."""
    with contextlib.suppress(OSError):
        move_span(span_of(buffer), nodes, notices)


def nodes_for(machine: Machine, near: Target | None, notices: Notices) -> tuple[int, ...]:
    """Return the memory nodes near `near` or, if that names nothing, those of the calling thread.

    A thread's nodes are those of its placement while that is in force, or else those of its CPUs.
    """
    if near is not None:
        selectors = selectors_for(machine, near)
        if selectors:
            return nodes_near(machine, selectors, notices)
    placement = current_placement()
    if placement and placement.applied:
        # On a stand-in, a placement is only noted, so the thread's mask never matches it.
        is_in_force = placement.cpus == current_cpus() or not machine.is_live
        if is_in_force:
            return placement.memory_nodes
    return memory_nodes(machine, current_cpus())


def fresh_array(
    machine: Machine, shape: Shape, dtype: DTypeLike, nodes: Sequence[int], notices: Notices
) -> NDArray[Any]:
    """Return a zeroed array whose pages already exist, and are on `nodes` as far as possible."""
    dimensions, item_type = array_form(shape, dtype)
    size = math.prod(dimensions) * item_type.itemsize
    if not size or not nodes or not machine.is_live:
        return numpy.zeros(dimensions, item_type)
    memory = _new_mapping(size)
    span = span_of(memory)
    try:
        _prefer(span, nodes)
    except OSError as error:
        notices.add("memory-policy", _first_touch_warning(machine, nodes, error))
        with allocating_on(machine, nodes):
            _touch_pages(memory)
    else:
        _touch_pages(memory)
        with contextlib.suppress(OSError):  # Docker refuses move_pages even where it allows mbind.
            warn_of_strays(bytes_by_node(span), nodes, "the node is full", notices)
    return numpy.ndarray(dimensions, item_type, memory)


def array_form(shape: Shape, dtype: DTypeLike) -> tuple[tuple[int, ...], numpy.dtype[Any]]:
    """Return a shape as a tuple and a type as a dtype, or raise if no such array can be placed."""
    lengths = numpy.atleast_1d(numpy.array(shape, object))  # A shape may be a single number.
    dimensions = tuple(map(operator.index, lengths))
    if min(dimensions, default=0) < 0:
        raise ValueError(f"the shape {dimensions} has a negative dimension")
    item_type = numpy.dtype(dtype)
    if item_type.hasobject:
        raise TypeError("an array of Python objects holds only pointers, so it cannot be placed")
    return dimensions, item_type


def _new_mapping(size: int) -> NDArray[numpy.uint8]:
    """Return `size` untouched bytes, in a mapping of their own.

    malloc will not do. It reuses pages that have been touched, and a policy that was set on its
    memory would outlive the array.
    """
    try:
        mapping = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    except (OSError, OverflowError):
        raise MemoryError(f"cannot allocate {size:,} bytes") from None
    with contextlib.suppress(OSError):  # NumPy's own large arrays get huge pages too.
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return numpy.frombuffer(mapping, numpy.uint8)


def _touch_pages(memory: NDArray[numpy.uint8]) -> None:
    """Write a zero to each page, which makes the kernel allocate the page now."""
    memory[:: mmap.PAGESIZE] = 0


def _prefer(span: range, nodes: Sequence[int]) -> None:
    """Have the kernel put a span's new pages on `nodes`, for as long as those have room.

    The policy is not "bind", under which a full node would have the process killed.
    """
    if len(nodes) == 1:
        mempolicy.mbind(span, mempolicy.PREFERRED, nodes)
        return
    try:
        mempolicy.mbind(span, mempolicy.PREFERRED_MANY, nodes)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        mempolicy.mbind(span, mempolicy.INTERLEAVE, nodes)  # PREFERRED_MANY needs Linux 5.15.


def _first_touch_warning(machine: Machine, nodes: Sequence[int], error: OSError) -> str:
    """Return the warning that mbind was refused, and which nodes the array then cannot reach."""
    wanted = [node for node in machine.numa_nodes if node.id in nodes]
    without_cpus = CpuSet(node.id for node in wanted if not node.cpus)
    their_cpus = CpuSet().union(*(node.cpus for node in wanted))
    message = f"mbind was refused ({error.strerror}), so the array is placed by first touch"
    if without_cpus:
        message += f", which cannot reach node {without_cpus}"
    elif their_cpus.isdisjoint(machine.source.cgroup_cpus):
        message += f", which cannot reach node {CpuSet(nodes)}"
    if error.errno == errno.EPERM:
        message += "; a container needs --cap-add SYS_NICE"
    return message


@contextlib.contextmanager
def allocating_on(machine: Machine, nodes: Sequence[int]) -> Iterator[None]:
    """Within the block, steer the calling thread's new pages to `nodes`.

    This sets a memory policy. Containers refuse that, so it also moves the thread near the nodes.
    """
    wanted = [node for node in machine.numa_nodes if node.id in nodes]
    near_cpus = CpuSet().union(*(cpus_near(node, machine.numa_nodes) for node in wanted))
    old_mask = current_cpus()
    restore_policy = policy_restorer()
    try:
        with contextlib.suppress(BindError):
            set_memory_policy("preferred", nodes)
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, (old_mask & near_cpus) or near_cpus)
        yield
    finally:
        os.sched_setaffinity(0, old_mask)
        restore_policy()


@contextlib.contextmanager
def _as_bind_error(activity: str) -> Iterator[None]:
    """Within the block, turn a failure of move_pages into a BindError that names a way out."""
    try:
        yield
    except OSError as error:
        way_out = "make the array with topomap.host_array, which needs no such call"
        if error.errno == errno.EPERM:
            way_out = f"a container needs a seccomp profile that allows it; or {way_out}"
        raise BindError(f"{activity} failed in move_pages: {error.strerror}; {way_out}") from None
