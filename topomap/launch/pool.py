"""A process pool with one pinned worker for each GPU."""

import multiprocessing
import os
import pickle
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, ProcessPoolExecutor
from multiprocessing.context import BaseContext
from typing import Any, NamedTuple, TypeVar, Unpack

from topomap.binding import apply as applying
from topomap.binding.apply import Applier
from topomap.binding.commit import Commit, raise_faults, warn
from topomap.binding.prepare import load_for_binding, prepare
from topomap.decision.entries.workers import decide_for_workers
from topomap.decision.named import for_each_gpu
from topomap.decision.request import Binding, request_for
from topomap.discovery.machine import Machine
from topomap.model.arguments import plain
from topomap.model.errors import Notice, Notices, PlanError
from topomap.placement.options import Options
from topomap.placement.values import Placement

T = TypeVar("T")


class WorkerPool(ProcessPoolExecutor):
    """An executor whose processes are each pinned near their own GPU.

        with topomap.WorkerPool() as pool:  # a worker for each GPU
            results = list(pool.map(simulate, cases))

    It takes the keywords of `plan`, and `rebind`, `strict` and `machine` as `pin` does.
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
        isolate: bool = False,
        strict: bool = False,
        machine: Machine | None = None,
        **options: Unpack[Options],
    ) -> None:
        if None not in (workers, max_workers) and workers != max_workers:
            raise PlanError(f"workers={workers} and max_workers={max_workers} disagree")
        workers = plain(max_workers if workers is None else workers)
        max_tasks_per_child = plain(max_tasks_per_child)
        request = request_for(options, "WorkerPool", takes_rebind=True)
        machine, notices = (machine, Notices()) if machine else load_for_binding()
        request = for_each_gpu(machine, request._replace(size=workers, hides_gpus=isolate))
        decision = prepare(
            machine,
            request,
            entry=decide_for_workers,
            notices=notices,
            before_start=True,
            strict=strict,
        )
        if not isinstance(mp_context, BaseContext):
            default = None if max_tasks_per_child is None else "spawn"  # as in the base class
            mp_context = multiprocessing.get_context(mp_context or default)
        self._size = len(decision.bindings)
        self._lock = threading.Lock()
        self._rounds = _Rounds(mp_context, self._size)
        setup = _Setup(
            bindings=decision.bindings,
            applier=applying.APPLIER,
            pids=mp_context.Array("q", self._size),
            rounds=self._rounds,
            initializer=initializer,
            initargs=initargs,
        )
        super().__init__(
            self._size, mp_context, _start, (setup,), max_tasks_per_child=max_tasks_per_child
        )
        # The first workers run `_report`, which must not count as one of their tasks.
        self._task_limit = max_tasks_per_child
        self._max_tasks_per_child = max_tasks_per_child and max_tasks_per_child + 1
        notices = decision.warnings
        try:
            reports = self.broadcast(_report)  # This starts every worker now.
            notices.extend(notice for _, theirs in reports for notice in theirs)
            if strict:
                raise_faults(notices)
            warn(notices, depth=3)
        except BaseException:
            self.shutdown(cancel_futures=True)
            raise
        self.placements = tuple(placement for placement, _ in reports)

    def _adjust_process_count(self) -> None:
        """Keep a worker for each rank. The base class loses count of idle ones as they retire."""
        pool: Any = self
        while pool._processes is not None and len(pool._processes) < self._size:
            pool._spawn_process()
        # Replacement workers run no `_report`, so they get the real limit.
        self._max_tasks_per_child = self._task_limit

    def broadcast(self, function: Callable[..., T], /, *args: object, **kwargs: object) -> list[T]:
        """Call a function once in every worker, and return the results by rank.

        For example, `pool.broadcast(load_model, path)`.
        """
        # Pickled up front: a worker whose task failed to arrive would leave the others waiting.
        call = pickle.dumps((function, args, kwargs))
        with self._lock:
            number = self._rounds.start()
            futures = []
            try:
                for _ in range(self._size):
                    futures.append(self.submit(_in_step, number, call))
                    # A task ends only once all have arrived, or if it fails. Then none need wait.
                    futures[-1].add_done_callback(lambda _: self._rounds.end(number))
                results = dict(future.result() for future in futures)
            finally:
                self._rounds.end(number)
        return [results[rank] for rank in range(self._size)]


class _Rounds:
    """A barrier for each broadcast. It has no lock that an interrupted worker could leave held."""

    def __init__(self, context: BaseContext, size: int) -> None:
        self._latest = 0
        self._reached = context.RawArray("q", size)  # by rank: the last round that it has reached
        self._ended = context.RawValue("q")  # the last round that has ended

    def start(self) -> int:
        """Return the number of a new round."""
        self._latest += 1
        return self._latest

    def end(self, number: int) -> None:
        """End a round. Any worker that still waits for the others gives up."""
        self._ended.value = max(self._ended.value, number)

    def wait(self, number: int, rank: int) -> None:
        """Return once every worker has reached this round."""
        if self._ended.value < number:
            self._reached[rank] = number
        pause = 0.0001
        while True:
            # This is read first, since a worker that has passed the barrier may end the round.
            has_ended = self._ended.value >= number
            if min(self._reached) >= number:
                return
            if has_ended:
                raise CancelledError("the broadcast was interrupted")
            pause = min(2 * pause, 0.02)
            time.sleep(pause)


class _Setup(NamedTuple):
    """What every worker process is given as it starts."""

    bindings: list[Binding]
    applier: Applier
    pids: Any  # a shared array of the process that has each rank
    rounds: _Rounds
    initializer: Callable[..., object] | None
    initargs: tuple[object, ...]


class _Worker:
    """What a worker process knows of itself."""

    placement: Placement
    rounds: _Rounds
    notices: Notices


def _start(setup: _Setup) -> None:
    """Bind a new worker process, and run the user's initializer."""
    rank = _take_rank(setup.pids)
    commit = Commit(setup.bindings[rank], applier=setup.applier).keep()
    _Worker.rounds = setup.rounds
    _Worker.placement = commit.placement
    _Worker.notices = commit.warnings
    if setup.initializer:
        setup.initializer(*setup.initargs)


def _take_rank(pids: Any) -> int:
    """Take the first rank that has no running worker. A retired one may still be on its way out."""
    while True:
        with pids.get_lock():
            for rank, pid in enumerate(pids):
                if not _is_running(pid):
                    pids[rank] = os.getpid()
                    return rank
        time.sleep(0.02)


def _is_running(pid: int) -> bool:
    if not pid:
        return False
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True


def _in_step(number: int, call: bytes) -> tuple[int, Any]:
    """Wait for all workers, make a broadcast's call, and return the rank and the result."""
    rank = _Worker.placement.rank
    _Worker.rounds.wait(number, rank)  # No worker may take a second of these until each has one.
    function, args, kwargs = pickle.loads(call)
    return rank, function(*args, **kwargs)


def _report() -> tuple[Placement, list[Notice]]:
    return _Worker.placement, list(_Worker.notices)
