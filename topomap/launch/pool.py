"""A process pool with one pinned worker for each GPU."""

import multiprocessing
import os
import pickle
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, ProcessPoolExecutor
from multiprocessing.context import BaseContext
from typing import Any, TypeVar, Unpack

from topomap.binding import apply as applying
from topomap.binding.apply import Applier
from topomap.binding.commit import Commit, raise_faults, warn
from topomap.binding.prepare import load_for_binding, prepare
from topomap.decision.named import for_each_gpu
from topomap.decision.request import Binding, Request
from topomap.discovery.machine import Machine
from topomap.model.arguments import plain
from topomap.model.errors import Notice, Notices, PlanError
from topomap.placement.options import Options, Policy, with_defaults
from topomap.placement.values import Placement

T = TypeVar("T")


class WorkerPool(ProcessPoolExecutor):
    """An executor whose processes are each pinned near their own GPU.

    It takes the keywords of `plan`, and `memory`, `rebind`, `strict` and `machine` as `pin` does.
    `isolate` hides the other GPUs from each worker. `mp_context` is a context or a start
    method's name. A task learns where it runs from `topomap.current_placement()`.
    `max_workers` is another name for `workers`. A worker that `max_tasks_per_child` retires is
    replaced by one with the same placement.
    """

    placements: tuple[Placement, ...]

    def __init__(
        self,
        workers: int | None = None,
        *,
        max_workers: int | None = None,
        max_tasks_per_child: int | None = None,
        mp_context: BaseContext | str | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: tuple[object, ...] = (),
        memory: Policy | None = None,
        isolate: bool = False,
        rebind: bool = False,
        strict: bool = False,
        machine: Machine | None = None,
        **options: Unpack[Options],
    ) -> None:
        if None not in (workers, max_workers) and workers != max_workers:
            raise PlanError(f"workers={workers} and max_workers={max_workers} disagree")
        workers = plain(max_workers if workers is None else workers)
        max_tasks_per_child = plain(max_tasks_per_child)
        settings = with_defaults(options, "WorkerPool")
        request = Request("workers", None, settings, None, workers, memory, rebind, isolate)
        request = request._replace(stated=frozenset(options))
        machine, notices = (machine, Notices()) if machine else load_for_binding()
        request = for_each_gpu(machine, request)
        decision = prepare(machine, request, notices, before_start=True, strict=strict)
        bindings, notices = decision.bindings, decision.warnings
        if not isinstance(mp_context, BaseContext):
            default = None if max_tasks_per_child is None else "spawn"  # as in the base class
            mp_context = multiprocessing.get_context(mp_context or default)
        self._size, self._lock = len(bindings), threading.Lock()
        self._rounds = _Rounds(mp_context, self._size)
        owners = mp_context.Array("q", self._size)
        arguments = bindings, applying.APPLIER, owners, self._rounds, initializer, initargs
        super().__init__(
            self._size, mp_context, _start, arguments, max_tasks_per_child=max_tasks_per_child
        )
        # The first workers' report does not count as one of their tasks.
        self._task_limit = max_tasks_per_child
        self._max_tasks_per_child = max_tasks_per_child and max_tasks_per_child + 1
        try:
            reports = self.broadcast(_report)  # starts every worker now
            notices.extend(notice for _, theirs in reports for notice in theirs)
            if strict:
                raise_faults(notices)
            warn(notices, 3)
        except BaseException:
            self.shutdown(cancel_futures=True)
            raise
        self.placements = tuple(placement for placement, _ in reports)

    def _adjust_process_count(self) -> None:
        """Keep a worker for each rank. The base class loses count of idle ones as they retire."""
        pool: Any = self
        while pool._processes is not None and len(pool._processes) < self._size:
            pool._spawn_process()
        self._max_tasks_per_child = self._task_limit

    def broadcast(self, function: Callable[..., T], /, *args: object, **kwargs: object) -> list[T]:
        """Call a function once in every worker, and return the results by rank."""
        # Pickled up front: a worker whose task failed to arrive would leave the others waiting.
        call = pickle.dumps((function, args, kwargs))
        with self._lock:
            number, futures = self._rounds.start(), []
            try:
                for _ in range(self._size):
                    futures.append(self.submit(_in_step, number, call))
                    futures[-1].add_done_callback(lambda _: self._rounds.end(number))
                results = dict(future.result() for future in futures)
            finally:
                self._rounds.end(number)
        return [results[rank] for rank in range(self._size)]


class _Rounds:
    """A barrier for each broadcast. It has no lock that an interrupted worker could leave held."""

    def __init__(self, context: BaseContext, size: int) -> None:
        self._latest = 0
        self._reached, self._ended = context.RawArray("q", size), context.RawValue("q")

    def start(self) -> int:
        self._latest += 1
        return self._latest

    def end(self, number: int) -> None:
        """Whoever still waits for the others gives up."""
        self._ended.value = max(self._ended.value, number)

    def wait(self, number: int, rank: int) -> None:
        if self._ended.value < number:
            self._reached[rank] = number
        pause = 0.0001
        while True:
            ended = self._ended.value >= number  # read first: one that has finished ends the round
            if min(self._reached) >= number:
                return
            if ended:
                raise CancelledError("the broadcast was interrupted")
            time.sleep(pause := min(2 * pause, 0.02))


class _Worker:
    """What a worker process knows of itself."""

    placement: Placement
    rounds: _Rounds
    notices: Notices


def _start(
    bindings: list[Binding],
    applier: Applier,
    owners: Any,
    rounds: _Rounds,
    initializer: Callable[..., object] | None,
    initargs: tuple[object, ...],
) -> None:
    with owners.get_lock():  # a new worker takes the rank of one that has retired
        rank = next(rank for rank, pid in enumerate(owners) if not _is_running(pid))
        owners[rank] = os.getpid()
    _Worker.rounds = rounds
    commit = Commit(bindings[rank], applier=applier).keep()
    _Worker.placement, _Worker.notices = commit.placement, commit.warnings
    if initializer:
        initializer(*initargs)


def _is_running(pid: int) -> bool:
    try:
        if pid:
            os.kill(pid, 0)
    except OSError:
        return False
    return bool(pid)


def _in_step(number: int, call: bytes) -> tuple[int, Any]:
    rank = _Worker.placement.rank
    _Worker.rounds.wait(number, rank)  # no worker can take a second of these until each has one
    function, args, kwargs = pickle.loads(call)
    return rank, function(*args, **kwargs)


def _report() -> tuple[Placement, list[Notice]]:
    return _Worker.placement, list(_Worker.notices)
