"""Finds the thread pools that this process has loaded, and how to read and set their sizes."""

import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from importlib.machinery import PathFinder
from importlib.util import find_spec
from types import ModuleType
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

_OLDEST_THREADPOOLCTL = (3, 7)  # Earlier releases can deadlock with dlopen.
_DUPLICATES_OK = "KMP_DUPLICATE_LIB_OK"
_PRIVATE_NAME = "_topomap_threadpoolctl"


class Pool(NamedTuple):
    """A loaded library's thread pool, with the functions that get and set its size."""

    library: ThreadLibrary
    file: str  # the library's file, or the name of its Python module
    get: Callable[[], int]
    set: Callable[[int], object]
    per_thread: bool  # Each thread that calls the library has a count of its own.


def pool_files(libraries: Sequence[str]) -> list[str]:
    """Return the files, among those of loaded libraries, that keep a pool of spinning threads."""
    files = []
    for file in libraries:
        library = library_of(file)
        if library and library.spins:
            files.append(file)
    return files


def find_pools(files: Sequence[str]) -> list[Pool]:
    """Return the pools that can be resized. `files` is a result of `pool_files`.

    Reading a pool's size may make its library count the CPUs, once and for all.
    """
    torch = _torch_pool(files)
    pools = [pool for pool in (torch, _numba_pool()) if pool]
    return pools + list(_threadpoolctl_pools(files, has_torch=torch is not None))


def for_one_thread(pools: Sequence[Pool], files: Sequence[str]) -> list[Pool]:
    """Return the pools in which a thread can change its own count, and no other thread's."""
    own = [pool for pool in pools if pool.library in (PYTORCH, NUMBA, *OPENMP_RUNTIMES)]
    quietly = partial(_set_torch_quietly, files)
    return [pool._replace(set=quietly) if pool.file == "torch" else pool for pool in own]


def for_other_threads(pools: Sequence[Pool], files: Sequence[str]) -> list[Pool]:
    """Return the pools of `for_one_thread`, made safe for threads that have never used PyTorch.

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
    """Return PyTorch's pool, or None if PyTorch is not imported.

    It is set through `torch.set_num_threads`, since only that reaches PyTorch's built-in MKL, and
    the threads that start later.
    """
    names = getattr(sys.modules.get("torch"), "__dict__", {})
    if not {"get_num_threads", "set_num_threads"} <= names.keys():
        return None
    pool = Pool(
        library=PYTORCH,
        file="torch",
        get=names["get_num_threads"],
        set=names["set_num_threads"],
        per_thread=True,
    )
    # The hook of --follow notes which process imported PyTorch.
    if not is_forked() or names.get("_topomap_importer") == os.getpid():
        return pool
    # set_num_threads starts threads at once, which can deadlock if the parent had used its pool.
    return pool._replace(set=partial(_set_torch_quietly, files))


def _set_torch_quietly(files: Sequence[str], count: int) -> None:
    """Set PyTorch's count for the calling thread, by C calls that start no threads."""
    for name in ("omp_set_num_threads", "MKL_Set_Num_Threads_Local"):
        if function := _torch_function(files, name):
            function(count)


def _torch_function(files: Sequence[str], name: str) -> Any:
    """Return a C function of PyTorch, or of a library that it links to, or else None."""
    import ctypes  # It is slow to import, and only a program with PyTorch needs it here.

    file = next(filter(PYTORCH.is_file, files), None)
    return getattr(ctypes.CDLL(file), name, None) if file else None


def _numba_pool() -> Pool | None:
    """Return numba's pool, or None until numba has started its threads, which asking would do."""
    parallel: Any = sys.modules.get("numba.np.ufunc.parallel")
    if not getattr(parallel, "_is_initialized", False):
        return None

    def set_count(count: int) -> None:
        parallel.set_num_threads(min(count, parallel.NUM_THREADS))  # numba refuses any more.

    return Pool(
        library=NUMBA, file="numba", get=parallel.get_num_threads, set=set_count, per_thread=True
    )


def _threadpoolctl_pools(files: Sequence[str], has_torch: bool) -> Iterator[Pool]:
    """Yield the pools that threadpoolctl finds: those of OpenMP and of the BLAS libraries."""
    if not files or not _threadpoolctl():
        return
    with warnings.catch_warnings(action="ignore"):  # Its advice is not about the placement.
        controllers = _threadpoolctl().ThreadpoolController().lib_controllers
    for controller in controllers:
        library = library_of(controller.filepath)
        if not library:
            continue
        is_openmp = library in OPENMP_RUNTIMES
        yield Pool(
            # PyTorch keeps its count in OpenMP, so that pool is sized as PyTorch's is.
            library=PYTORCH if is_openmp and has_torch else library,
            file=controller.filepath,
            get=partial(_get_count, controller),
            set=partial(_set_count, controller, library),
            per_thread=is_openmp or getattr(controller, "threading_layer", None) == "openmp",
        )


def _get_count(controller: Any) -> int:
    """Return the size of a threadpoolctl controller's pool, or 0 if the library does not say."""
    return int(controller.get_num_threads() or 0)


def _set_count(controller: Any, library: ThreadLibrary, count: int) -> None:
    """Set the size of a threadpoolctl controller's pool."""
    if library is MKL:  # threadpoolctl would set only the calling thread's count.
        controller.dynlib.MKL_Set_Num_Threads(count)
    # MKL's count for one thread outranks the above, so none is set unless there is one already.
    if controller.get_num_threads() != count:
        controller.set_num_threads(count)
    if hasattr(controller, "clear_controlling_thread"):
        # Without this, threadpoolctl would ignore limits that the program sets on other threads.
        controller.clear_controlling_thread()


def has_threadpoolctl() -> bool:
    """Return whether a recent enough threadpoolctl can be loaded."""
    return _threadpoolctl() is not None


def find_threadpoolctl() -> str | None:
    """Return the path of the threadpoolctl that topomap would load, or None if there is none."""
    spec = _threadpoolctl_spec()
    return spec.origin if spec else None


def _threadpoolctl_spec() -> Any:
    """Return threadpoolctl's import spec, or None.

    The copy that `--follow` named, which may be in a zip file, goes before this environment's own.
    """
    folder = os.path.dirname(os.environ.get(THREADPOOLCTL, ""))
    named = PathFinder.find_spec("threadpoolctl", [folder]) if folder else None
    return named or find_spec("threadpoolctl")


@cache
def _threadpoolctl() -> Any:
    """Return the module threadpoolctl, or None if it is missing or too old.

    It is loaded under a private name, so that the program's own import never finds topomap's copy.
    """
    spec = _threadpoolctl_spec()
    if not spec:
        return None
    module = ModuleType(_PRIVATE_NAME)
    sys.modules[_PRIVATE_NAME] = module
    # threadpoolctl sets this variable as it loads, which would hide a clash of OpenMP libraries.
    was_set = _DUPLICATES_OK in os.environ
    exec(spec.loader.get_code(spec.name), vars(module))
    if not was_set:
        os.environ.pop(_DUPLICATES_OK, None)
    major_and_minor = re.findall(r"\d+", getattr(module, "__version__", ""))[:2]
    return module if tuple(map(int, major_and_minor)) >= _OLDEST_THREADPOOLCTL else None
