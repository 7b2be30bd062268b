"""Finds the NUMA node of each page of a buffer, and moves pages, with the kernel's move_pages.

A *span* is the range of the addresses of a buffer's bytes.
"""

import errno
import math
import mmap
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy
from numpy.typing import NDArray

from topomap.model.cpuset import CpuSet
from topomap.model.errors import Notices
from topomap.probe import mempolicy

_Pages = NDArray[numpy.uint64]  # the address of each page
_PAGE = mmap.PAGESIZE
_PAGES_PER_CALL = 1 << 16
_HUGE_PAGE = 2 << 20  # Pages are dealt to nodes in runs of this size, so that huge ones stay whole.


def span_of(buffer: Any) -> range:
    """Return the span of a buffer or CPU tensor. Raise ValueError if it is not contiguous."""
    if hasattr(buffer, "data_ptr"):  # It is a PyTorch tensor.
        if buffer.device.type != "cpu":
            raise ValueError(f"the tensor is on {buffer.device}, and not in the host's memory")
        start = buffer.data_ptr()
        item_size = buffer.element_size()
        shape = buffer.shape
        strides = tuple(stride * item_size for stride in buffer.stride())
    else:
        array = _as_array(buffer)
        start = array.ctypes.data
        item_size = array.itemsize
        shape = array.shape
        strides = array.strides
    size = item_size * math.prod(shape)
    if size and not _is_contiguous(item_size, shape, strides):
        raise ValueError("the buffer is not contiguous; give the array that it is a view of")
    return range(start, start + size)


def _as_array(buffer: Any) -> NDArray[Any]:
    """Return a NumPy array over the buffer's own memory."""
    if isinstance(buffer, numpy.ndarray):
        return buffer
    view = memoryview(buffer)
    return numpy.frombuffer(view, "B") if view.c_contiguous else numpy.asarray(view)


def _is_contiguous(item_size: int, shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Return whether an array's items leave no gaps, in whatever order its axes are."""
    covered = item_size  # the bytes that the axes with smaller strides cover together
    for stride, length in sorted(zip(strides, shape, strict=True)):
        if length > 1 and stride != covered:
            return False
        covered *= length
    return True


def bytes_by_node(span: range) -> dict[int, int]:
    """Return how many of a span's bytes are on each node. Pages that do not exist are left out."""
    totals: Counter[int] = Counter()
    for pages in _batches(span):
        homes = _move_pages(pages, to=None)
        # The span may cover only a part of its first page, and of its last.
        sizes = numpy.minimum(pages + _PAGE, span.stop) - numpy.maximum(pages, span.start)
        for node in numpy.unique(homes):
            if node >= 0:
                totals[int(node)] += int(sizes[homes == node].sum())
    return dict(sorted(totals.items()))


def move_span(span: range, nodes: Sequence[int], notices: Notices) -> dict[int, int]:
    """Move a span's pages to `nodes`, warn of any that stay, and return the new `bytes_by_node`.

    A page that is already on one of the nodes stays there. With no nodes, nothing is moved.
    """
    if not nodes:
        return bytes_by_node(span)
    for pages in _batches(span):
        _move_batch(pages, nodes)
    location = bytes_by_node(span)
    why = "a driver has locked them, another process shares them, or the node is full"
    warn_of_strays(location, nodes, why, notices)
    return location


def warn_of_strays(
    location: dict[int, int], nodes: Sequence[int], why: str, notices: Notices
) -> None:
    """Add a warning if `location`, a result of `bytes_by_node`, has bytes outside `nodes`."""
    strays = {node: size for node, size in location.items() if node not in nodes}
    if strays:
        share = f"{sum(strays.values()):,} of {sum(location.values()):,} bytes"
        message = f"{share} are on node {CpuSet(strays)}, and not on {CpuSet(nodes)}"
        notices.add("pages-left", f"{message}: {why}")


def _move_batch(pages: _Pages, nodes: Sequence[int]) -> None:
    """Deal the pages that are elsewhere to `nodes` in turn, a huge page's worth at a time."""
    astray = _pages_outside(pages, nodes)
    turns = astray // _HUGE_PAGE % len(nodes)
    for turn in numpy.unique(turns):
        _move_pages(astray[turns == turn], to=nodes[turn])
    # The kernel gives up on a list after a huge page that it cannot move. So what is left is tried
    # again, with a call for each run.
    astray = _pages_outside(astray, nodes)
    runs = astray // _HUGE_PAGE
    for run in numpy.unique(runs):
        _move_pages(astray[runs == run], to=nodes[int(run) % len(nodes)])


def _pages_outside(pages: _Pages, nodes: Sequence[int]) -> _Pages:
    """Return the pages that exist, and are on none of `nodes`."""
    homes = _move_pages(pages, to=None)
    return pages[(homes >= 0) & ~numpy.isin(homes, nodes)]


def _batches(span: range) -> Iterator[_Pages]:
    """Yield the pages that hold any of a span's bytes, as many at a time as one call takes."""
    if not span:
        return
    first_page = span.start // _PAGE * _PAGE
    batch_size = _PAGE * _PAGES_PER_CALL
    for start in range(first_page, span.stop, batch_size):
        yield numpy.arange(start, min(start + batch_size, span.stop), _PAGE, dtype="uint64")


def _move_pages(pages: _Pages, to: int | None) -> NDArray[numpy.int32]:
    """Move pages to a node or, if `to` is None, only look at them.

    Return each page's node, which is negative for a page that has none.
    """
    homes = numpy.full(len(pages), -1, numpy.int32)
    targets = numpy.full(len(pages), to or 0, numpy.int32)
    targets_address = 0 if to is None else targets.ctypes.data
    try:
        mempolicy.move_pages(len(pages), pages.ctypes.data, targets_address, homes.ctypes.data)
    except OSError as error:
        # ENOMEM says that the node is full, and ENOENT that no page had to move.
        if error.errno not in (errno.ENOMEM, errno.ENOENT):
            raise
    return homes
