"""Claims: kernel locks on GPUs, which end when their holder does."""

import contextlib
import fcntl
import os
import time
from collections.abc import Callable, Iterator, Mapping

from topomap.discovery.holders import GpuHolder, claim_path, claims, computing
from topomap.discovery.machine import Machine
from topomap.model.address import PciAddress
from topomap.model.errors import BindError, Notices, PlanError
from topomap.placement.options import Options
from topomap.placement.picking import TooFewFree, pick
from topomap.placement.values import Picked
from topomap.sysfs.pci import PCI
from topomap.sysfs.process import ancestors

_PAUSE = 0.5  # seconds between looks
_TURN = 5.0  # how long to wait for others to finish choosing; one of them may be stopped


@contextlib.contextmanager
def claimed(
    machine: Machine, options: Options, wait: float, notices: Notices, say: Callable[[str], None]
) -> Iterator[Picked]:
    """Pick GPUs and hold them. While it waits, for up to `wait` seconds, it holds nothing."""
    deadline = time.monotonic() + wait
    told = None  # the last reason for waiting that the user was given
    with contextlib.ExitStack() as locks:
        while True:
            # A machine keeps its driver's answers, so each look takes a new one.
            busy = computing(Machine(machine.source), notices)
            try:
                picked = _take(machine, options, busy, locks)
                break
            except TooFewFree as error:
                _check_not_ours(machine, options, busy | claims(machine))
                if (left := deadline - time.monotonic()) <= 0:
                    advice = f"gave up after {wait:g} s" if wait else "add --wait to wait for them"
                    raise TooFewFree(f"{error} ({advice})") from None
                if told != str(error):
                    told = str(error)
                    say(f"waiting: {told}")
            time.sleep(min(_PAUSE, left))
        yield picked


def _check_not_ours(
    machine: Machine, options: Options, holders: Mapping[PciAddress, GpuHolder]
) -> None:
    """Raise PlanError if the GPUs are held by this process or an ancestor, which waits for it."""
    family = {os.getpid(), *ancestors(os.getpid())}
    try:
        pick(machine, options, {gpu: by for gpu, by in holders.items() if by.pid in family})
    except TooFewFree as error:
        raise PlanError(f"{error}, which is part of this very job; pick only once") from None


def _take(
    machine: Machine,
    options: Options,
    busy: dict[PciAddress, GpuHolder],
    locks: contextlib.ExitStack,
) -> Picked:
    """Pick free GPUs and lock them. The locks go into `locks`."""
    _ = machine.inventory.peer_links  # This may ask a driver, which others need not wait for.
    # Jobs choose in turn, so that none is refused for GPUs that another holds only in passing.
    with contextlib.ExitStack() as turn:
        deadline = time.monotonic() + _TURN
        while not _lock(f"/{PCI}", turn) and time.monotonic() < deadline:
            time.sleep(0.01)
        holders = busy | claims(machine)
        while True:
            picked = pick(machine, options, holders)
            with contextlib.ExitStack() as attempt:
                refused = [a for a in picked.addresses if not _lock(claim_path(a), attempt)]
                if not refused:
                    locks.enter_context(attempt.pop_all())
                    return picked
            # /proc/locks leaves out the processes of other namespaces.
            holders |= dict.fromkeys(refused, GpuHolder("claimed"))


def _lock(path: str, stack: contextlib.ExitStack) -> bool:
    """Lock a folder until the stack closes. Returns False if another process has the lock."""
    try:
        folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    except OSError as error:
        raise BindError(f"cannot claim a GPU through {path}: {error.strerror}") from None
    try:
        fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        os.close(folder)
        if isinstance(error, BlockingIOError):
            return False
        raise BindError(f"cannot lock {path}: {error.strerror}") from None
    stack.callback(_unlock, folder, os.getpid())
    return True


def _unlock(folder: int, owner: int) -> None:
    """End a lock. A forked child shares the lock, and so only closes its own descriptor."""
    with contextlib.suppress(OSError):  # The program may have closed the descriptor.
        if os.getpid() == owner:
            fcntl.flock(folder, fcntl.LOCK_UN)
        os.close(folder)
