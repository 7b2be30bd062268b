"""A process pool with one pinned worker for each GPU."""

import multiprocessing
import pickle
import threading
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.context import BaseContext
from typing import Any, TypeVar, Unpack

from topomap.binding import job as jobs
from topomap.binding.crew import plan_jobs
from topomap.binding.pin import warn
from topomap.model.errors import Notice, Notices
from topomap.model.machine import Machine
from topomap.placement.values import Options, Placement, PlanOptions

T = TypeVar("T")


class WorkerPool(ProcessPoolExecutor):
    """An executor whose processes are each pinned near their own GPU.

    It takes the keywords of `plan`, and `memory`, `rebind`, `strict` and `machine` as `pin` does.
    `isolate` hides the other GPUs from each worker. `mp_context` is a context or a start
    method's name. A task learns where it runs from `topomap.current_placement()`.
    """

    placements: tuple[Placement, ...]

    def __init__(
        self,
        workers: int | None = None,
        *,
        mp_context: BaseContext | str | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: tuple[object, ...] = (),
        memory: str | None = None,
        isolate: bool = False,
        rebind: bool = False,
        strict: bool = False,
        machine: Machine | None = None,
        **options: Unpack[PlanOptions],
    ) -> None:
        machine = machine or jobs.load_for_binding()
        jobs.require_live(machine)
        request = jobs.Request(None, Options(**options), None, memory, rebind, isolate)
        crew = plan_jobs(machine, workers, request)
        notices = jobs.trouble(machine)
        if strict:
            jobs.insist(notices)
        if not isinstance(mp_context, BaseContext):
            mp_context = multiprocessing.get_context(mp_context)
        shared = mp_context.Value("i", 0), mp_context.Barrier(len(crew))
        super().__init__(len(crew), mp_context, _start, (crew, *shared, initializer, initargs))
        self._size, self._round = len(crew), threading.Lock()
        try:
            reports = self.broadcast(_report)  # starts every worker now
            for notice in (notice for _, theirs in reports for notice in theirs):
                notices.add(*notice)
            if strict:
                jobs.insist(notices)
            warn(notices, 3)
        except BaseException:
            self.shutdown(cancel_futures=True)
            raise
        self.placements = tuple(placement for placement, _ in reports)
        if crew[0].rehearsal:
            jobs.noted.extend(placement for placement in self.placements if placement.applied)

    def broadcast(self, function: Callable[..., T], /, *args: object, **kwargs: object) -> list[T]:
        """Call a function once in every worker, and return the results by rank."""
        # Pickled up front: a worker whose task failed to arrive would leave the others waiting.
        call = pickle.dumps((function, args, kwargs))
        with self._round:
            futures = [self.submit(_in_step, call) for _ in range(self._size)]
        results = dict(future.result() for future in futures)
        return [results[rank] for rank in range(self._size)]


class _Worker:
    """What a worker process knows of itself."""

    placement: Placement
    barrier: Any
    notices = Notices()


def _start(
    crew: list[jobs.Job],
    counter: Any,
    barrier: Any,
    initializer: Callable[..., object] | None,
    initargs: tuple[object, ...],
) -> None:
    with counter.get_lock():
        rank, counter.value = counter.value, counter.value + 1
    _Worker.barrier, _Worker.notices = barrier, Notices()
    _Worker.placement = jobs.carry_out(crew[rank], _Worker.notices)
    if initializer:
        initializer(*initargs)


def _in_step(call: bytes) -> tuple[int, Any]:
    _Worker.barrier.wait()  # no worker can take a second of these until each has one
    function, args, kwargs = pickle.loads(call)
    return _Worker.placement.rank, function(*args, **kwargs)


def _report() -> tuple[Placement, list[Notice]]:
    return _Worker.placement, list(_Worker.notices)
