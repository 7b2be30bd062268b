"""The child process: answers one question as a line of JSON."""

import json
import os
import signal
import threading
from importlib.machinery import PathFinder
from importlib.util import find_spec

from topomap.probe.icd import loading_errors
from topomap.vendors import VENDORS


def main(question: str, seconds: str) -> None:
    """Write {"data": ...} or {"error": ...} to standard output, and exit within `seconds`."""
    signal.alarm(int(seconds))  # This ends a hung child even if its parent is gone.
    with os.fdopen(os.dup(1), "w") as pipe:
        os.dup2(2, 1)  # Drivers print to standard output, which would spoil the JSON.
        try:
            reply: dict[str, object] = {"data": _answer(question)}
        except ModuleNotFoundError as error:
            reply = {"error": f"it needs the Python package {error.name}: install it"}
        except Exception as error:
            reply = {"error": str(error) or type(error).__name__}
        pipe.write(json.dumps(reply) + "\n")
    os._exit(0)  # Skip the exit handlers, in which drivers also crash and hang.


def _start_drivers() -> threading.Thread:
    """Start the OpenCL drivers on a new thread, and return that thread.

    They take about as long to start as pyopencl takes to import, so the caller does both at once.
    """
    import ctypes  # Not every question needs it.

    def list_devices(file: str) -> None:
        loader = ctypes.CDLL(file)
        platforms = (ctypes.c_void_p * 64)()
        loader.clGetPlatformIDs(len(platforms), platforms, None)
        all_types = ctypes.c_uint64(0xFFFFFFFF)
        count = ctypes.byref(ctypes.c_uint32())
        for platform in filter(None, platforms):
            loader.clGetDeviceIDs(ctypes.c_void_p(platform), all_types, 0, None, count)

    # pyopencl's extension module leads to the loader that pyopencl will use.
    package = find_spec("pyopencl")
    folders = list(package.submodule_search_locations or ()) if package else []
    extension = PathFinder.find_spec("_cl", folders)
    if extension:
        # pyopencl sets this too, and its wheel's loader finds bundled drivers by it.
        os.environ["PYOPENCL_HOME"] = os.path.abspath(folders[0])
        thread = threading.Thread(target=list_devices, args=[extension.origin])
    else:
        thread = threading.Thread()  # There is nothing to start, and the import will fail.
    thread.start()
    return thread


def _answer(question: str) -> object:
    """Return the answer to "opencl", to "loading", or to one of a vendor's `questions`."""
    if question == "opencl":
        starter = _start_drivers()
        from topomap.probe import opencl  # This imports pyopencl while the drivers start.

        starter.join()
        return opencl.describe_platforms()
    if question == "loading":
        return loading_errors()
    return next(vendor for vendor in VENDORS if question in vendor.questions).answer(question)
