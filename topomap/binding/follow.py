"""`follow`: each process takes the share of the GPU that it selects, which hook/ notices."""

import os
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any, Unpack

from topomap.binding.commit import Commit, after_blocks, lock, warn
from topomap.binding.hook import _topomap_follow
from topomap.binding.log import log, signed
from topomap.binding.observe import observe
from topomap.binding.pool_controls import find_threadpoolctl
from topomap.binding.prepare import load_for_binding, prepare
from topomap.binding.targets import selectors_for
from topomap.decision.bindings import not_pinned
from topomap.decision.defaults import Entry
from topomap.decision.entries.follower import decide_for_follower, follower_request
from topomap.decision.entries.job import decide_for_job
from topomap.decision.request import Hook, request_for
from topomap.discovery.locate import locate
from topomap.discovery.machine import Machine
from topomap.environ.ownership import Environment
from topomap.environ.state import FOLLOW, Job
from topomap.model.device import Device
from topomap.model.errors import Notice, Notices, SelectorError, TopomapError, printable
from topomap.placement.options import Options

_NOT_PINNED = "this process is not pinned"


def follow(*, strict: bool = False, **options: Unpack[Options]) -> None:
    """From now on, pin this process and those below as they select GPUs in PyTorch or pyopencl.

    It returns nothing, since no GPU has been selected yet:

        topomap.follow()
        torch.multiprocessing.spawn(train, nprocs=8)

    It takes the keywords of `plan`, and `strict` as `pin` does. Within a job that another process
    already follows, as when a worker runs the script again, that job's options stay.
    """
    request = request_for(options, "follow")
    job = Environment(os.environ).job
    changes_own_job = job is not None and job.pid == os.getpid() and bool(options)
    if not job or changes_own_job:
        machine, notices = load_for_binding()
        with lock:
            decision = prepare(machine, request, entry=job_entry(), notices=notices, strict=strict)
            commit = Commit(decision.bindings[0], strict).keep()
        warn(Notices(decision.warnings, commit.warnings), 3)
    # Under `run --follow`, the hook has already been loaded under its own name.
    sys.modules.get("_topomap_follow", _topomap_follow).install()


def job_entry(*, starts_workers: bool = False) -> Entry:
    """Return the entry for a followed job, which knows where this installation's hook is."""
    folder = os.path.join(os.path.dirname(os.path.abspath(__file__)), "hook")
    hook = Hook(folder=folder, threadpoolctl=find_threadpoolctl())
    return partial(decide_for_job, hook=hook, starts_workers=starts_workers)


class Follower:
    """A process of a followed job. The hook tells it what the program does."""

    def __init__(self, say: Callable[[str], None]) -> None:
        """`say` prints a warning."""
        self._say = say
        self._selected: list[str] = []
        self._is_settled = False  # It has been pinned, or been told why not.

    def select(self, kind: str, device: Any) -> None:
        """Pin for a device that PyTorch selects. `kind` is the module of torch that was called."""
        if isinstance(device, str):  # as in "cuda:1"
            kind, _, number = device.partition(":")
            device = int(number) if number.isdecimal() else None
        elif hasattr(device, "type"):
            kind, device = device.type, device.index
        if device is None or device < 0 or kind == "cpu":  # It selects nothing.
            return
        target = device if kind == "accelerator" else SimpleNamespace(type=kind, index=device)
        self._take(lambda machine: [_numbered_gpu(machine, target)])

    def create_context(self, devices: Sequence[Any]) -> None:
        """Pin for the GPUs for which pyopencl makes a context."""
        self._take(lambda machine: map(locate, devices))

    def start_runtime(self, kind: str) -> Callable[[], None] | None:
        """Pin for the only GPU, as PyTorch starts a runtime. Returns what to do at exit, if any."""
        if self._is_settled:
            return None
        visible = load_for_binding()[0].catalog.visible
        if len(visible) == 1:
            self.select(kind, 0)
            return None
        if visible:
            cause = f"its main thread selected none of the {len(visible)} GPUs that it sees"
            way_out = f"call torch.{kind}.set_device there, or make only one visible"
        else:
            cause = "topomap sees no GPU"
            way_out = "`topomap doctor` may say why"
        return partial(self._say_unpinned, f"{cause}; {way_out}")

    def _say_unpinned(self, why: str) -> None:
        env = Environment(os.environ)
        if not env.job or self._is_settled:
            return
        # The process may have called pin(), or have inherited a worker's share of the job's cores.
        placement = env.state.placement
        if not (placement and placement.cpus < env.job.cpus):
            self._say(signed(f"process {os.getpid()} used a GPU, and was never pinned: {why}"))

    def _take(self, find: Callable[[Machine], Iterable[Device]]) -> None:
        """Add the GPUs that `find` looks up to those selected so far, and pin if any is new."""
        self._is_settled = True
        machine, _ = load_for_binding()
        try:
            names = [gpu.name for gpu in find(machine) if gpu.kind == "gpu"]
        except SelectorError as error:
            if job := Environment(os.environ).job:
                notices = Notices([Notice("numbering-uncertain", f"{_NOT_PINNED}: {error}")])
                log(not_pinned(machine, observe(machine).mask, str(error)), notices)
                self._warn(notices, job)
            return
        if new := [name for name in dict.fromkeys(names) if name not in self._selected]:
            self._selected += new
            after_blocks(self._pin_again)
            self._pin(machine)

    def _pin(self, machine: Machine) -> None:
        if job := Environment(os.environ).job:
            request = follower_request(job, self._selected)
            entry = partial(decide_for_follower, job=job)
            with lock:
                decision = prepare(machine, request, entry=entry, notices=Notices())
                commit = Commit(decision.bindings[0]).keep()
            self._warn(Notices(decision.warnings, commit.warnings), job)
        elif os.environ.get(FOLLOW):
            self._say(f"{_NOT_PINNED}: {FOLLOW} is damaged")

    def _pin_again(self) -> None:
        """Pin anew, since the end of a pinned() block has put back a mask from before."""
        try:
            self._pin(load_for_binding()[0])
        except TopomapError as error:
            self._say(printable(f"{_NOT_PINNED}: {error}"))

    def _warn(self, notices: Notices, job: Job) -> None:
        """Print, in one line, the warnings that the job has not given already."""
        if messages := [notice.message for notice in notices if notice.code not in job.warned]:
            self._say(signed("; ".join(messages)))


def _numbered_gpu(machine: Machine, target: object) -> Device:
    """Return the GPU that a runtime's number means. Raises SelectorError if that is uncertain."""
    (selector,) = map(str, selectors_for(machine, target))
    gpu = machine.device(selector)
    vendor = machine.inventory.vendor_of(gpu)
    if vendor and vendor.numbering.doubt:
        raise SelectorError(vendor.numbering.doubt)
    return gpu
