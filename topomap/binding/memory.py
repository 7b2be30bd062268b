"""Memory policy. It belongs to the calling thread, and to what that thread starts afterwards."""

import contextlib
import errno
from collections.abc import Callable, Sequence

from topomap.model.cpuset import CpuSet
from topomap.model.errors import BindError


def set_memory_policy(policy: str, nodes: Sequence[int]) -> None:
    from topomap.probe import mempolicy

    # Plain "preferred" would use only the first of several nodes, so it is never a fallback.
    many = policy == "preferred" and len(nodes) > 1
    modes = {"bind": mempolicy.BIND, "interleave": mempolicy.INTERLEAVE}
    mode = mempolicy.PREFERRED_MANY if many else modes.get(policy, mempolicy.PREFERRED)
    try:
        mempolicy.set_policy(mode, nodes)
        actual = mempolicy.get_policy()[1]
    except OSError as error:
        hint = ""
        if error.errno == errno.EPERM:
            hint = "; a container needs --cap-add SYS_NICE"
        elif error.errno == errno.EINVAL and many:
            hint = "; preferring several nodes needs Linux 5.15"
        raise BindError(
            f"the memory policy '{policy}' was refused: {error.strerror}{hint}"
        ) from None
    if set(actual) != set(nodes):
        raise BindError(f"the kernel narrowed memory nodes {CpuSet(nodes)} to {CpuSet(actual)}")


def policy_in_force() -> str | None:
    """The calling thread's, whoever set it. None for the default, or if the kernel does not say."""
    return kernel_policy()[0]


def kernel_policy() -> tuple[str | None, tuple[int, ...]]:
    """The same, with its nodes."""
    from topomap.probe import mempolicy

    try:
        mode, nodes = mempolicy.get_policy()
    except OSError:
        return None, ()
    return mempolicy.NAMES.get(mode & 0xFF, "other"), nodes  # The higher bits are flags.


def policy_restorer() -> Callable[[], None]:
    """A function that puts the calling thread's present policy back."""
    from topomap.probe import mempolicy

    try:
        before = mempolicy.get_policy()
    except OSError:  # then it cannot be changed either
        return lambda: None

    def restore() -> None:
        with contextlib.suppress(OSError):
            mempolicy.set_policy(*before)

    return restore
