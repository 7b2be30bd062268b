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
from topomap.binding.prepare import load_for_binding, prepare
from topomap.binding.targets import selectors_for
from topomap.decision.allot import not_pinned
from topomap.decision.following import follower
from topomap.decision.request import Request
from topomap.discovery.locate import locate
from topomap.discovery.machine import Machine
from topomap.environ.ownership import Environment
from topomap.environ.state import FOLLOW, Job
from topomap.model.device import Device
from topomap.model.errors import Notice, Notices, SelectorError, TopomapError, printable
from topomap.placement.options import Options, Policy, with_defaults

_NOT_PINNED = "this process is not pinned"


def follow(
    *, memory: Policy | None = None, strict: bool = False, **options: Unpack[Options]
) -> None:
    """From now on, pin this process and those below as they select GPUs in PyTorch or pyopencl.

    Takes the keywords of `plan`, and `memory` and `strict` as `pin` does. Within a job that
    another process already follows, as when a worker runs the script again, the job's terms stay.
    """
    request = Request(
        options=with_defaults(options, "follow"), memory=memory, stated=frozenset(options)
    )
    job = Environment(os.environ).job
    if not job or (job.pid == os.getpid() and (options or memory)):
        machine, notices = load_for_binding()
        with lock:
            decision = prepare(machine, request, notices, follow=True, strict=strict)
            commit = Commit(decision.bindings[0], strict).keep()
        warn(Notices(decision.warnings, commit.warnings), 3)
    sys.modules.get("_topomap_follow", _topomap_follow).install()


class Follower:
    """A process of a followed job. The hook tells it what the program does."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        self._selected: list[str] = []
        self._is_settled = False  # It has been pinned, or been told why not.

    def select(self, kind: str, device: Any) -> None:
        """PyTorch selects a device. `kind` is the module of torch that was given it."""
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
        """pyopencl makes a context for some GPUs."""
        self._take(lambda machine: map(locate, devices))

    def start_runtime(self, kind: str) -> Callable[[], None] | None:
        """PyTorch starts a GPU runtime. Returns what to do as the process ends, if anything."""
        if self._is_settled:
            return None
        visible = load_for_binding()[0].catalog.visible
        if len(visible) == 1:
            self.select(kind, 0)
            return None
        cause = f"its main thread selected none of the {len(visible)} that it sees"
        way_out = f"call torch.{kind}.set_device there, or make only one visible"
        if not visible:
            cause, way_out = "topomap sees none", "`topomap doctor` may say why"
        return partial(self._say_unpinned, f"{cause}; {way_out}")

    def _say_unpinned(self, why: str) -> None:
        env = Environment(os.environ)
        # It may have called pin(), or have inherited a worker's share of the job's cores.
        held = env.state.placement
        if env.job and not self._is_settled and not (held and held.cpus < env.job.cpus):
            self._say(signed(f"process {os.getpid()} used a GPU, and was never pinned: {why}"))

    def _take(self, find: Callable[[Machine], Iterable[Device]]) -> None:
        self._is_settled = True
        machine, job = load_for_binding()[0], Environment(os.environ).job
        try:
            names = [gpu.name for gpu in find(machine) if gpu.kind == "gpu"]
        except SelectorError as error:
            if job:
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
            with lock:
                decision = prepare(machine, follower(job, self._selected), Notices())
                commit = Commit(decision.bindings[0]).keep()
            self._warn(Notices(decision.warnings, commit.warnings), job)
        elif os.environ.get(FOLLOW):
            self._say(f"{_NOT_PINNED}: {FOLLOW} is damaged")

    def _pin_again(self) -> None:
        """The end of a pinned() block has put back a mask from before the GPU was selected."""
        try:
            self._pin(load_for_binding()[0])
        except TopomapError as error:
            self._say(printable(f"{_NOT_PINNED}: {error}"))

    def _warn(self, notices: Notices, job: Job) -> None:
        """Of all that the job has not warned of already, in one line."""
        if text := "; ".join(each.message for each in notices if each.code not in job.warned):
            self._say(signed(text))


def _numbered_gpu(machine: Machine, target: object) -> Device:
    (selector,) = map(str, selectors_for(machine, target))
    gpu = machine.device(selector)
    if doubt := (vendor := machine.inventory.vendor_of(gpu)) and vendor.numbering.doubt:
        raise SelectorError(doubt)
    return gpu
