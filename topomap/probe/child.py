"""The child process: answers one question as a line of JSON."""

import json
import os
import signal
import threading


def main(question: str, seconds: str) -> None:
    signal.alarm(int(seconds))  # ends a hung child even if its parent is gone
    with os.fdopen(os.dup(1), "w") as pipe:
        os.dup2(2, 1)  # drivers print to stdout
        try:
            reply: dict[str, object] = {"data": _answer(question)}
        except ModuleNotFoundError as error:
            reply = {"error": f"it needs the Python package {error.name}: install it"}
        except Exception as error:
            reply = {"error": str(error) or type(error).__name__}
        pipe.write(json.dumps(reply) + "\n")
    os._exit(0)  # drivers also crash and hang in their exit handlers


def _start_drivers() -> threading.Thread:
    """Have pyopencl's loader start the drivers, which takes about as long as importing pyopencl."""
    import ctypes
    from importlib.machinery import PathFinder
    from importlib.util import find_spec

    def start(file: str) -> None:
        loader, platforms = ctypes.CDLL(file), (ctypes.c_void_p * 64)()
        loader.clGetPlatformIDs(len(platforms), platforms, None)
        for platform in filter(None, platforms):
            every, count = ctypes.c_uint64(0xFFFFFFFF), ctypes.byref(ctypes.c_uint32())
            loader.clGetDeviceIDs(ctypes.c_void_p(platform), every, 0, None, count)

    package = find_spec("pyopencl")
    folders = list(package.submodule_search_locations or ()) if package else []
    extension = PathFinder.find_spec("_cl", folders)
    if extension:  # pyopencl sets this too, and its wheel's loader finds bundled drivers by it.
        os.environ["PYOPENCL_HOME"] = os.path.abspath(folders[0])
    thread = threading.Thread(
        target=start if extension else None, args=[extension and extension.origin]
    )
    thread.start()
    return thread


def _answer(question: str) -> object:
    if question == "opencl":
        starter = _start_drivers()
        from topomap.probe import opencl

        starter.join()
        return opencl.describe_platforms()
    if question == "loading":
        from topomap.probe.icd import loading_errors

        return loading_errors()
    from topomap.vendors import VENDORS

    return next(vendor for vendor in VENDORS if question in vendor.questions).answer(question)
