"""Keeps the thread pools of loaded libraries within the mask.

OpenMP, BLAS and PyTorch size their pools as they load, and their threads spin while they wait for
each other. With more of those than CPUs, a program runs tens of times slower.
"""

import _thread
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from typing import Any, NamedTuple

from topomap.decision.state import THREADPOOLCTL
from topomap.model.errors import Notices, listing
from topomap.placement.values import Placement
from topomap.sysfs.process import is_forked, loaded_libraries, openmp_libraries

_LIBRARY = re.compile(r"/lib([gi]?omp5?[-.]|(scipy_)?openblas|mkl_rt|blis|flexiblas)[^/]*$")
_OLDEST = (3, 7)  # Earlier releases of threadpoolctl can deadlock with dlopen.
# The variables that size each kind of pool, before OMP_NUM_THREADS does.
_VARIABLES = {
    "openblas": ("OPENBLAS_NUM_THREADS", "GOTO_NUM_THREADS"),
    "mkl": ("MKL_NUM_THREADS",),
    "torch": ("MKL_NUM_THREADS",),
    "blis": ("BLIS_NUM_THREADS",),
}
_WAY_OUT = "pin before the library loads, as `topomap run` does, or set OMP_NUM_THREADS"


class Pool(NamedTuple):
    name: str
    kind: str  # a key of _VARIABLES, if it has variables of its own
    file: str
    get: Callable[[], int | None]
    set: Callable[[int], object]
    per_thread: bool  # Each thread that calls the library has a count of its own.
    shortfall: str | None = None  # why setting the count does not reach all of the pool
    is_threads_own: bool = False  # It is being fitted to the mask of the calling thread alone.

    @property
    def key(self) -> object:
        return self.file, self.per_thread and _thread.get_ident()


class Change(NamedTuple):
    pool: Pool
    before: int
    after: int
    original: int  # the count before topomap first lowered it
    earlier: "Change | None"  # the change that this one followed
    pid: int

    @property
    def holds(self) -> bool:
        """False once the program has set a count, and in a forked child, where none may grow."""
        return self.pid == os.getpid() and self.pool.get() == self.after


_latest: dict[object, Change] = {}


class Pools:
    """The loaded pools. Make it before the mask changes, which may change their answers.

    With `thread`, only the calling thread's OpenMP count.
    """

    def __init__(self, thread: bool = False) -> None:
        libraries = openmp_libraries() if thread else loaded_libraries()
        self._files = [file for file in libraries if _LIBRARY.search(file)]
        self._unseen = self._files if self._files and not _threadpoolctl() else []
        pools = filter(None, map(_for_one_thread, self._find())) if thread else self._find()
        self._pools = [(pool, pool.get() or 0, self._ours(pool)) for pool in pools]

    def _find(self) -> Iterator[Pool]:
        torch = _torch_pool()
        yield from filter(None, [torch])
        if not self._files or self._unseen:
            return
        import warnings

        with warnings.catch_warnings(action="ignore"):  # Its advice is not about the placement.
            libraries = _threadpoolctl().ThreadpoolController().lib_controllers
        for library in libraries:
            kind, name = library.internal_api, os.path.basename(library.filepath)
            per_thread = "openmp" in (kind, getattr(library, "threading_layer", None))
            if torch and kind == "openmp":  # PyTorch's count is OpenMP's.
                kind = "torch"
            set_count = partial(_set_count, library)
            yield Pool(name, kind, library.filepath, library.get_num_threads, set_count, per_thread)

    @staticmethod
    def _ours(pool: Pool) -> Change | None:
        change = _latest.get(pool.key)
        return change if change and change.holds else None

    def fit(
        self, placement: Placement, narrows: bool, counts: Mapping[str, int], notices: Notices
    ) -> list[Change]:
        """Lower the pools that are too large, and give back what now has room.

        `counts` are the user's variables. A count that they set stays.
        """
        cpus, changes = len(placement.cpus), []
        for pool, count, ours in self._pools:
            original = ours.original if ours else count
            wanted = original if original <= cpus else placement.threads
            may_change = ours or (narrows and count > _users_count(pool.kind, counts))
            if wanted == count or not may_change:
                continue
            _resize(pool, count, wanted)
            changes.append(change := Change(pool, count, wanted, original, ours, os.getpid()))
            _latest[pool.key] = change
        left = [(each.pool.name, why) for each in changes if (why := _still_large(each, cpus))]
        if narrows and self._unseen and "OMP_NUM_THREADS" not in counts:
            names = listing([os.path.basename(file) for file in self._unseen], 2)
            left.append((names, "threadpoolctl 3.7 or later is not installed; install it"))
        for name, why in left[:1]:
            message = (
                f"the thread pool of {name} may be larger than the {cpus} CPU(s) that are left"
            )
            notices.add(
                "pool-oversized", f"{message}, which can be very slow: {why}, or {_WAY_OUT}"
            )
        return changes


def give_back(changes: list[Change]) -> None:
    """Undo the changes of one binding."""
    # All are looked at first, since setting PyTorch's count sets OpenMP's too.
    for change in [change for change in changes if change.holds]:
        _resize(change.pool, change.after, change.before)
        _latest.pop(change.pool.key, None)
        _latest.update({change.pool.key: change.earlier} if change.earlier else {})


def _resize(pool: Pool, old: int, new: int) -> None:
    """A count that each thread has is set for the main thread too, since the mask is."""

    def on_main_thread() -> None:
        now = pool.get() or 0
        if now > new if new < old else now == old:
            pool.set(new)

    pool.set(new)
    if pool.per_thread and not pool.is_threads_own and _thread.get_native_id() != os.getpid():
        from topomap.binding.main_thread import soon

        soon(on_main_thread)


def _users_count(kind: str, counts: Mapping[str, int]) -> int:
    names = (*_VARIABLES.get(kind, ()), "OMP_NUM_THREADS")
    return next((counts[name] for name in names if name in counts), 0)


def _still_large(change: Change, cpus: int) -> str | None:
    """Why a pool that was lowered may still be too large, and what would help."""
    if change.before <= cpus:
        return None
    if change.pool.shortfall:
        return change.pool.shortfall
    if (change.pool.get() or 0) > cpus:
        return "the library did not take a lower count; set one yourself"
    return None


def _set_count(library: Any, count: int) -> None:
    if library.internal_api == "mkl":  # threadpoolctl sets only the calling thread's count.
        library.dynlib.MKL_Set_Num_Threads(count)
    # MKL's count for one thread outranks the above, so none is set unless there is one already.
    if library.get_num_threads() != count:
        library.set_num_threads(count)
    # Otherwise threadpoolctl would ignore the limits that the program sets on other threads.
    getattr(library, "clear_controlling_thread", lambda: None)()


def _for_one_thread(pool: Pool) -> Pool | None:
    """None for a BLAS, whose count is the whole process's."""
    if pool.kind not in ("openmp", "torch"):
        return None
    set_count = _set_torch_quietly if pool.file == "torch" else pool.set
    return pool._replace(set=set_count, shortfall=None, is_threads_own=True)


def _torch_pool() -> Pool | None:
    """Only PyTorch's own call reaches its built-in MKL, and the threads that start later."""
    names = getattr(sys.modules.get("torch"), "__dict__", {})
    if not {"get_num_threads", "set_num_threads"} <= names.keys():
        return None
    pool = Pool(
        "PyTorch", "torch", "torch", names["get_num_threads"], names["set_num_threads"], True
    )
    # The hook of --follow notes which process imported PyTorch.
    if not is_forked() or names.get("_topomap_importer") == os.getpid():
        return pool
    # set_num_threads starts threads at once, which can deadlock if the parent had used its pool.
    why = "in a forked process only this thread's count can be lowered safely; start it by spawn"
    return pool._replace(set=_set_torch_quietly, shortfall=why)


def _set_torch_quietly(count: int) -> None:
    """For the calling thread. These calls only store the number."""
    import ctypes

    for file in loaded_libraries():
        if file.endswith("/libtorch_cpu.so"):
            library = ctypes.CDLL(file)
            for name in ("omp_set_num_threads", "MKL_Set_Num_Threads_Local"):
                getattr(library, name, lambda count: None)(count)


def find_threadpoolctl() -> str | None:
    """Its file: the one that `--follow` named, perhaps in a zip file, or this environment's."""
    spec = _threadpoolctl_spec()
    return spec.origin if spec else None


def _threadpoolctl_spec() -> Any:
    from importlib.machinery import PathFinder
    from importlib.util import find_spec

    named = os.path.dirname(os.environ.get(THREADPOOLCTL, ""))
    return (named and PathFinder.find_spec("threadpoolctl", [named])) or find_spec("threadpoolctl")


@cache
def _threadpoolctl() -> Any:
    """The module, or None. It is loaded under another name, so a program never finds ours."""
    if not (spec := _threadpoolctl_spec()):
        return None
    module = sys.modules["_topomap_threadpoolctl"] = type(sys)("_topomap_threadpoolctl")
    exec(spec.loader.get_code(spec.name), vars(module))
    version = tuple(map(int, re.findall(r"\d+", getattr(module, "__version__", ""))[:2]))
    return module if version >= _OLDEST else None
