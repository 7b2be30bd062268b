"""The .icd files that register OpenCL drivers, and which of those drivers do not work."""

import contextlib
import glob
import os
import re
import sys
from collections.abc import Iterator, Mapping

# The JSON shape of what `find_faults` returns.
SHAPE = [{"file": str, "library": str, "error": str, "crashed": bool}]


def registered(env: Mapping[str, str]) -> dict[str, str]:
    """Return the library that each file in the loader's folder names."""
    folder = _folder(env)
    # conda's loader reads the folder under its own prefix.
    files = glob.glob(f"{glob.escape(folder)}/*.icd") or glob.glob(f"{sys.prefix}{folder}/*.icd")
    return {file: library for file in sorted(files) if (library := _library_in(file))}


def named(env: Mapping[str, str]) -> dict[str, str]:
    """Return the libraries that only the loader's variables bring in, each with its variable."""
    found = dict.fromkeys(env.get("OCL_ICD_FILENAMES", "").split(":"), "OCL_ICD_FILENAMES")
    chosen = env.get("OCL_ICD_VENDORS", "")
    if not os.path.isdir(chosen):  # The variable names one library, or one .icd file.
        is_file = chosen.endswith(".icd")
        library = _library_in(os.path.join(_folder(env), chosen)) if is_file else chosen
        found[library] = "OCL_ICD_VENDORS"
    return {library: variable for library, variable in found.items() if library}


def _folder(env: Mapping[str, str]) -> str:
    """Return the folder in which the loader looks for .icd files."""
    chosen = env.get("OCL_ICD_VENDORS", "")
    if os.path.isdir(chosen):
        return chosen
    return env.get("OPENCL_VENDOR_PATH") or "/etc/OpenCL/vendors"


def _library_in(file: str) -> str:
    """Return the library that an .icd file names, or "" if the file cannot be read."""
    with contextlib.suppress(OSError), open(file, errors="replace", newline="\n") as text:
        return text.readline().removesuffix("\n")  # The loader keeps spaces, and a CR.
    return ""


def _in_use(env: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Yield each library that the loader tries, after the file or variable that names it."""
    by_variable = named(env)
    if "OCL_ICD_VENDORS" not in by_variable.values():  # That would replace the folder.
        yield from registered(env).items()
    yield from ((variable, library) for library, variable in by_variable.items())


def loading_errors() -> dict[str, str]:
    """Load each library as the loader would, and return the errors. This runs in a child."""
    import ctypes  # Only the child needs it.

    # A driver has to load beside the libraries that pyopencl brings, such as an older libstdc++.
    import pyopencl  # noqa: F401

    libc = ctypes.CDLL(None)
    # Both are looked up first, since a lookup would clear the error that `dlerror` returns.
    dlopen = libc.dlopen
    dlerror = libc.dlerror
    dlopen.restype = ctypes.c_void_p
    dlerror.restype = ctypes.c_char_p
    errors = {}
    for _, library in _in_use(os.environ):
        if not dlopen(os.fsencode(library), os.RTLD_LAZY):
            errors[library] = os.fsdecode(dlerror() or b"it cannot be loaded")
    return errors


def find_faults(env: Mapping[str, str], timeout: float, crashed: bool) -> list[dict[str, object]]:
    """Return the drivers that cannot load and, if OpenCL `crashed`, those that crash or hang."""
    from topomap.probe.live import ask_child  # It needs subprocess.

    drivers = list(_in_use(env))
    if not drivers:
        return []
    errors = ask_child("loading", env, timeout).data or {}
    faults: list[dict[str, object]] = []
    for file, library in drivers:
        error = errors.get(library)
        is_culprit = False
        if crashed and not error:
            alone = {**env, "OCL_ICD_VENDORS": library, "OCL_ICD_FILENAMES": ""}
            answer = ask_child("opencl", alone, timeout)
            if answer.crashed:
                error = answer.error
                is_culprit = True
        if error:
            faults.append({"file": file, "library": library, "error": error, "crashed": is_culprit})
    return faults


def without_folders(fault: Mapping[str, object]) -> dict[str, object]:
    """Return a fault as a recording keeps it. A folder's name may be a user's."""
    return {
        key: re.sub(r"/(?:[^/:]*/)+", "", value) if isinstance(value, str) else value
        for key, value in fault.items()
    }
