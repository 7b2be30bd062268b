"""Reads, sets and restores the memory policy, which says on which NUMA nodes new pages go.

A policy belongs to the calling thread, and to the threads and processes that it starts afterwards.
"""

import contextlib
import errno
from collections.abc import Callable, Sequence

from topomap.model.cpuset import CpuSet
from topomap.model.errors import BindError

_MODE_BITS = 0xFF  # The higher bits of the kernel's mode are flags.


def set_memory_policy(policy: str, nodes: Sequence[int]) -> None:
    """Give the calling thread the policy "bind", "interleave" or "preferred" for these nodes.

    Raise BindError if the kernel refuses, or accepts only some of the nodes.
    """
    from topomap.probe import mempolicy  # It imports ctypes.

    if policy == "bind":
        mode = mempolicy.BIND
    elif policy == "interleave":
        mode = mempolicy.INTERLEAVE
    elif policy == "preferred" and len(nodes) > 1:
        # PREFERRED would use only the first node, so it is no fallback for an old kernel.
        mode = mempolicy.PREFERRED_MANY
    else:
        mode = mempolicy.PREFERRED
    try:
        mempolicy.set_policy(mode, nodes)
        _, actual = mempolicy.get_policy()
    except OSError as error:
        message = f"the memory policy '{policy}' was refused: {error.strerror}"
        if error.errno == errno.EPERM:
            message += "; a container needs --cap-add SYS_NICE"
        elif error.errno == errno.EINVAL and mode == mempolicy.PREFERRED_MANY:
            message += "; preferring several nodes needs Linux 5.15"
        raise BindError(message) from None
    if set(actual) != set(nodes):
        raise BindError(f"the kernel narrowed memory nodes {CpuSet(nodes)} to {CpuSet(actual)}")


def policy_in_force() -> str | None:
    """Return the name of the calling thread's policy, as `kernel_policy` does."""
    name, _ = kernel_policy()
    return name


def kernel_policy() -> tuple[str | None, tuple[int, ...]]:
    """Return the name and the nodes of the calling thread's policy, whoever set it.

    The name is None for the default policy, and if the kernel does not say.
    """
    from topomap.probe import mempolicy  # It imports ctypes.

    try:
        mode, nodes = mempolicy.get_policy()
    except OSError:
        return None, ()
    return mempolicy.NAMES.get(mode & _MODE_BITS, "other"), nodes


def policy_restorer() -> Callable[[], None]:
    """Return a function that puts the calling thread's present policy back."""
    from topomap.probe import mempolicy  # It imports ctypes.

    try:
        mode, nodes = mempolicy.get_policy()
    except OSError:  # A policy that cannot be read cannot be changed either.
        return lambda: None

    def restore() -> None:
        with contextlib.suppress(OSError):
            mempolicy.set_policy(mode, nodes)

    return restore
