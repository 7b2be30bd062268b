"""Finds the thread pools that this process has loaded, and how to read and set their sizes."""

import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

from topomap.environ.state import THREADPOOLCTL
from topomap.model.thread_libraries import (
    MKL,
    NUMBA,
    OPENMP_RUNTIMES,
    PYTORCH,
    ThreadLibrary,
    library_of,
)
from topomap.sysfs.process import is_forked

_OLDEST = (3, 7)  # Earlier releases of threadpoolctl can deadlock with dlopen.


class Pool(NamedTuple):
    library: ThreadLibrary
    file: str  # the library's file, or the name of its Python module
    get: Callable[[], int]
    set: Callable[[int], object]
    per_thread: bool  # Each thread that calls the library has a count of its own.


def pool_files(libraries: Sequence[str]) -> list[str]:
    """Return the loaded libraries that keep a pool of spinning threads."""
    return [file for file in libraries if (library := library_of(file)) and library.spins]


def find_pools(files: Sequence[str]) -> list[Pool]:
    """Return the pools that can be resized. Reading one may make its library count the CPUs."""
    torch = _torch_pool(files)
    pools = [pool for pool in (torch, _numba_pool()) if pool]
    return pools + list(_threadpoolctl_pools(files, has_torch=torch is not None))


def for_one_thread(pools: Sequence[Pool], files: Sequence[str]) -> list[Pool]:
    """Return the pools in which a thread can change its own count, and no other thread's."""
    own = [pool for pool in pools if pool.library in (PYTORCH, NUMBA, *OPENMP_RUNTIMES)]
    quietly = partial(_set_torch_quietly, files)
    return [pool._replace(set=quietly) if pool.file == "torch" else pool for pool in own]


def for_other_threads(pools: Sequence[Pool], files: Sequence[str]) -> list[Pool]:
    """As `for_one_thread`, for threads that may never have used PyTorch.

    On such a thread, PyTorch's own call would fix the count at the process's present one. So the
    count is read from OpenMP, which is where PyTorch keeps it.
    """
    result = []
    for pool in for_one_thread(pools, files):
        if pool.file != "torch":
            result.append(pool)
        elif get := _torch_function(files, "omp_get_max_threads"):
            result.append(pool._replace(get=get))
    return result


def _torch_pool(files: Sequence[str]) -> Pool | None:
    """Only PyTorch's own call reaches its built-in MKL, and the threads that start later."""
    names = getattr(sys.modules.get("torch"), "__dict__", {})
    if not {"get_num_threads", "set_num_threads"} <= names.keys():
        return None
    pool = Pool(PYTORCH, "torch", names["get_num_threads"], names["set_num_threads"], True)
    # The hook of --follow notes which process imported PyTorch.
    if not is_forked() or names.get("_topomap_importer") == os.getpid():
        return pool
    # set_num_threads starts threads at once, which can deadlock if the parent had used its pool.
    return pool._replace(set=partial(_set_torch_quietly, files))


def _set_torch_quietly(files: Sequence[str], count: int) -> None:
    """Set the calling thread's count. These calls only store the number."""
    for name in ("omp_set_num_threads", "MKL_Set_Num_Threads_Local"):
        if function := _torch_function(files, name):
            function(count)


def _torch_function(files: Sequence[str], name: str) -> Any:
    """Return a C function of PyTorch, or of a library that it links to, or else None."""
    import ctypes

    file = next(filter(PYTORCH.is_file, files), None)
    return getattr(ctypes.CDLL(file), name, None) if file else None


def _numba_pool() -> Pool | None:
    """numba is left alone until it has started its threads, since asking would start them."""
    parallel: Any = sys.modules.get("numba.np.ufunc.parallel")
    if not getattr(parallel, "_is_initialized", False):
        return None

    def set_count(count: int) -> None:
        parallel.set_num_threads(min(count, parallel.NUM_THREADS))  # It refuses any more.

    return Pool(NUMBA, "numba", parallel.get_num_threads, set_count, True)


def _threadpoolctl_pools(files: Sequence[str], has_torch: bool) -> Iterator[Pool]:
    if not files or not _threadpoolctl():
        return
    import warnings

    with warnings.catch_warnings(action="ignore"):  # Its advice is not about the placement.
        controllers = _threadpoolctl().ThreadpoolController().lib_controllers
    for controller in controllers:
        if not (library := library_of(controller.filepath)):
            continue
        is_openmp = library in OPENMP_RUNTIMES
        yield Pool(
            library=PYTORCH if is_openmp and has_torch else library,  # Its count is OpenMP's.
            file=controller.filepath,
            get=partial(_get_count, controller),
            set=partial(_set_count, controller, library),
            per_thread=is_openmp or getattr(controller, "threading_layer", None) == "openmp",
        )


def _get_count(controller: Any) -> int:
    return int(controller.get_num_threads() or 0)


def _set_count(controller: Any, library: ThreadLibrary, count: int) -> None:
    if library is MKL:  # threadpoolctl sets only the calling thread's count.
        controller.dynlib.MKL_Set_Num_Threads(count)
    # MKL's count for one thread outranks the above, so none is set unless there is one already.
    if controller.get_num_threads() != count:
        controller.set_num_threads(count)
    # Otherwise threadpoolctl would ignore the limits that the program sets on other threads.
    getattr(controller, "clear_controlling_thread", lambda: None)()


def has_threadpoolctl() -> bool:
    return _threadpoolctl() is not None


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
