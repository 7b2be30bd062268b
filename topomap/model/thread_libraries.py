"""The libraries that keep a pool of threads: how to recognise each, and what sizes its pool."""

import re
from collections.abc import Mapping
from typing import NamedTuple

OMP_THREADS = "OMP_NUM_THREADS"
MKL_THREADS = "MKL_NUM_THREADS"


class ThreadLibrary(NamedTuple):
    """A library that keeps a pool of threads."""

    name: str
    file_pattern: str  # It matches the start of the shared library's name.
    variables: tuple[str, ...]  # The first of these that is set sizes the pool.
    counts_cores: bool = False  # With none set, it starts a thread for each core, not each CPU.
    spins: bool = True  # Its threads keep their CPUs busy while they wait for each other.

    def is_file(self, path: str) -> bool:
        """Return whether the shared library at `path` is this library."""
        return bool(re.match(self.file_pattern, path.rpartition("/")[2]))

    def sized_by(self, counts: Mapping[str, int]) -> str | None:
        """Return the variable among `counts` that sizes this library's pool, if there is one."""
        return next((name for name in self.variables if name in counts), None)


PYTORCH = ThreadLibrary("PyTorch", r"libtorch_cpu\b", (MKL_THREADS, OMP_THREADS), counts_cores=True)
MKL = ThreadLibrary(
    "MKL", r"libmkl_(rt|\w+_thread)\b", (MKL_THREADS, OMP_THREADS), counts_cores=True
)
OPENBLAS = ThreadLibrary(
    "OpenBLAS", r"lib\w*openblas", ("OPENBLAS_NUM_THREADS", "GOTO_NUM_THREADS", OMP_THREADS)
)
BLIS = ThreadLibrary("BLIS", r"libblis", ("BLIS_NUM_THREADS", OMP_THREADS))
FLEXIBLAS = ThreadLibrary("FlexiBLAS", r"libflexiblas", (OMP_THREADS,))
NUMBA = ThreadLibrary("numba", r"omppool\.", ("NUMBA_NUM_THREADS",))
GNU_OPENMP = ThreadLibrary("GNU OpenMP", r"libgomp[-.]", (OMP_THREADS,))
# Intel's runtime, libiomp5, is built from the same source as LLVM's.
LLVM_OPENMP = ThreadLibrary("LLVM OpenMP", r"libi?omp5?[-.]", (OMP_THREADS,))
POCL = ThreadLibrary(
    "PoCL",
    r"libpocl\b",
    ("POCL_MAX_PTHREAD_COUNT", "POCL_CPU_MAX_CU_COUNT", "POCL_MAX_COMPUTE_UNITS"),
    spins=False,
)

LIBRARIES = (PYTORCH, MKL, OPENBLAS, BLIS, FLEXIBLAS, NUMBA, GNU_OPENMP, LLVM_OPENMP, POCL)
OPENMP_RUNTIMES = (GNU_OPENMP, LLVM_OPENMP)
COUNT_VARIABLES = tuple(dict.fromkeys(name for library in LIBRARIES for name in library.variables))


def library_of(path: str) -> ThreadLibrary | None:
    """Return the library that a file belongs to, if it is one that keeps a pool."""
    return next((library for library in LIBRARIES if library.is_file(path)), None)


def thread_counts(env: Mapping[str, str]) -> dict[str, int]:
    """Return the thread counts that are set. Of a list such as "4,2", the first is the pool's."""
    found = {name: re.match(r"\s*\+?([0-9]{1,9})", env.get(name, "")) for name in COUNT_VARIABLES}
    return {name: int(match[1]) for name, match in found.items() if match and int(match[1])}
