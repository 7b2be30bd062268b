"""Notices when a program selects a GPU in PyTorch or pyopencl, and has topomap pin it.

This runs in the program's own Python, which may be as old as 3.6 and may lack topomap. So it is a
single file, with no walrus, and with quotes around newer annotations. Every Python of a job starts
with it, so it imports nothing that is not yet loaded until PyTorch or pyopencl is imported, and
loads topomap only when a GPU is used. That is why all other imports are inside functions.

`install` has the libraries' functions wrapped. Each wrapper calls `_tell`, which loads topomap and
passes the news to `Follower`, in ../follow.py.
"""

import os
import sys

TYPE_CHECKING = False  # Type checkers take this name as true, and `typing` need not be imported.
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

# The functions that select a GPU, each as a module of torch and a name in that module.
_SELECTORS = (
    ("cuda", "set_device"),
    ("xpu", "set_device"),
    ("accelerator", "set_device_index"),
    ("accelerator", "set_device_idx"),
)
_RUNTIMES = ("cuda", "xpu")  # The first use of a GPU calls _lazy_init in these. Counting does not.
_WATCHED_MODULES = {"pyopencl", "torch", *("torch." + kind for kind, _ in _SELECTORS)}
_CL_GPU = 4  # CL_DEVICE_TYPE_GPU
# The folder of the topomap that this file is part of.
_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
_OLDEST_PYTHON = (3, 11)  # for the rest of topomap
_WARNED = "TOPOMAP_FOLLOW_WARNED"

# The devices that the program has selected so far, as it wrote them, by the module of torch.
_selected: "dict[str, set[object]]" = {kind: set() for kind, _ in _SELECTORS}
_started_runtimes: "set[str]" = set()
_follower: "Any" = None  # this process's `Follower`, once it has used a GPU
_own_modules: "dict[str, ModuleType]" = {}  # topomap's, while they are kept out of `sys.modules`


def install() -> None:
    """Wrap the functions of PyTorch and pyopencl, now or as they load, and never twice."""
    # The finder is known by its name, since this file may be loaded twice, under two module names.
    if not any(type(finder).__name__ == _FollowFinder.__name__ for finder in sys.meta_path):
        sys.meta_path.insert(0, _FollowFinder())
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=_forget)
    replaced = _wrap_all()
    if replaced:
        _replace_aliases(replaced)


def _replace_aliases(wrappers: "dict[int, object]") -> None:
    """Put the wrappers into modules that had already imported the old functions by name.

    `wrappers` has each wrapper under the `id` of the function that it replaces.
    """
    for module in list(sys.modules.values()):
        # `isinstance`, or plain access to an attribute, would make a lazy module load.
        if not issubclass(type(module), type(os)):
            continue
        names = object.__getattribute__(module, "__dict__")
        if names.get("__name__") == "pyopencl._cl":  # The real Context stays where it is defined.
            continue
        for name, value in list(names.items()):
            if id(value) in wrappers:
                names[name] = wrappers[id(value)]


def _forget() -> None:
    """In a forked child, forget the parent's GPUs. A child that selects one is a new worker."""
    global _follower
    _follower = None
    _started_runtimes.clear()
    for devices in _selected.values():
        devices.clear()


class _FollowFinder:
    """An import hook that has the functions wrapped as soon as a watched module has loaded."""

    def __init__(self) -> None:
        # The names that are being looked for. That search comes back here, and must pass through.
        self._finding: "set[str]" = set()  # noqa: UP037

    def find_spec(self, name: str, path: object, target: object = None) -> "ModuleSpec | None":
        """Return the spec that the other finders give a watched module, with its loader changed."""
        if name not in _WATCHED_MODULES or name in self._finding:
            return None
        from importlib.util import find_spec

        self._finding.add(name)
        try:
            spec = find_spec(name)
        finally:
            self._finding.discard(name)
        loader: Any = spec and spec.loader
        if hasattr(loader, "exec_module"):
            run_module = loader.exec_module

            def exec_module(module: "ModuleType") -> None:
                run_module(module)
                if name == "torch":  # A forked child must not resize a pool that it inherited.
                    module.__dict__["_topomap_importer"] = os.getpid()
                _wrap_all()

            loader.exec_module = exec_module
        return spec


def _wrap_all() -> "dict[int, object]":
    """Wrap the functions that have loaded. Return each new wrapper, by the old function's `id`."""
    replaced = {}

    def replace(module: object, name: str, wrap: "Callable[..., object]", *more: str) -> None:
        """Set `module.name` to `wrap(module.name, *more)`, unless it is missing or wrapped."""
        old = getattr(module, name, None)
        if old and not hasattr(old, "_topomap_follows"):
            replaced[id(old)] = wrap(old, *more)
            setattr(module, name, replaced[id(old)])

    torch = getattr(sys.modules.get("torch"), "__dict__", {})
    for kind, name in _SELECTORS:
        module = sys.modules.get("torch." + kind) or torch.get(kind)
        replace(module, name, _wrap_select, kind)
        if kind in _RUNTIMES:
            replace(module, "_lazy_init", _wrap_start, kind)
    replace(sys.modules.get("pyopencl"), "Context", _wrap_context)
    return replaced


def _wrap_select(function: "Callable[..., object]", kind: str) -> object:
    """Return a wrapper for a function such as `torch.cuda.set_device`, where `kind` is "cuda"."""
    import functools

    selected = _selected[kind]

    @functools.wraps(function)
    def select(*args: object, **kwargs: object) -> object:
        device = args[0] if args else kwargs.get("device")
        # Compiled code selects its GPU again on every run, so only the first time is reported.
        is_new = getattr(device, "__hash__", None) and device not in selected
        if is_new and _on_main_thread():
            selected.add(device)
            _tell(lambda follower: follower.select(kind, device))
        return function(*args, **kwargs)

    select.__dict__["_topomap_follows"] = True
    return select


def _wrap_start(function: "Callable[..., object]", kind: str) -> object:
    """Return a wrapper for `torch.KIND._lazy_init`, which notices the first use of a GPU."""
    import functools

    @functools.wraps(function)
    def start(*args: object, **kwargs: object) -> object:
        if kind in _started_runtimes:
            return function(*args, **kwargs)
        _started_runtimes.add(kind)
        last_words = _tell(lambda follower: follower.start_runtime(kind))
        result = function(*args, **kwargs)  # If this fails, the process has used no GPU.
        if last_words:  # This function warns if the process ends without having been pinned.
            _at_exit(lambda: _tell(lambda follower: last_words()))
        return result

    start.__dict__["_topomap_follows"] = True
    return start


def _wrap_context(real: "Any") -> object:
    """Return a class that passes for `pyopencl.Context`, and notices the GPUs of each new context.

    The real class is written in C++, and would ignore a new `__init__`.
    """

    def follow(devices: "Any") -> None:
        gpus = [device for device in devices if getattr(device, "type", 0) & _CL_GPU]
        if gpus and _on_main_thread():
            _tell(lambda follower: follower.create_context(gpus))

    class StandIn(type):
        """The metaclass, which passes on to the real class whatever is done to the stand-in."""

        def __new__(cls, name: str, bases: "tuple[type, ...]", names: "Any") -> "Any":
            if not bases:  # This is the stand-in itself.
                return super().__new__(cls, name, bases, names)
            # The program derives a class of its own, which gets the real class as its base.
            bases = tuple(real if isinstance(base, cls) else base for base in bases)
            return type(name, bases, names)

        def __call__(cls, *args: object, **kwargs: object) -> object:
            devices = args[0] if args else kwargs.get("devices")
            if isinstance(devices, (list, tuple)):
                follow(
                    devices
                )  # The pin comes before the driver starts threads and touches memory.
                return real(*args, **kwargs)
            context = real(*args, **kwargs)
            follow(context.devices)
            return context

        def __instancecheck__(cls, other: object) -> bool:
            return isinstance(other, real)

        def __subclasscheck__(cls, other: type) -> bool:
            return other is cls or issubclass(other, real)

        def __getattribute__(cls, name: str) -> object:
            if name == "_topomap_follows":  # the mark of a wrapper
                return True
            return getattr(real, name)

        def __dir__(cls) -> "list[str]":
            return dir(real)

        def __eq__(cls, other: object) -> bool:
            return other is cls or other is real

        def __hash__(cls) -> int:
            return hash(real)

        def __setattr__(cls, name: str, value: object) -> None:
            setattr(real, name, value)

    return StandIn("Context", (), {"__module__": "pyopencl"})


def _on_main_thread() -> bool:
    """Return whether this is the main thread, the only one whose choice of a GPU counts.

    A server's front end selects GPUs on helper threads, without becoming a worker of those GPUs.
    """
    import threading

    return threading.current_thread() is threading.main_thread()


def _at_exit(action: "Callable[[], object]") -> None:
    """Have `action` called as this process exits, but not as its forked children do."""
    import atexit

    pid = os.getpid()

    def in_this_process() -> None:
        if os.getpid() == pid:
            action()

    atexit.register(in_this_process)
    if "multiprocessing.util" in sys.modules:  # Its forked workers do not run atexit's functions.
        sys.modules["multiprocessing.util"].Finalize(None, action, exitpriority=0)


def _tell(action: "Callable[[Any], Any]") -> "Any":
    """Call `action` with this process's `Follower`, and return the result.

    Return None outside a followed job. A failure gives a warning and None, and never an exception.
    """
    # Within a pinned() block, the variable may be unset for now.
    may_be_in_block = "topomap.binding.commit" in sys.modules
    if not os.environ.get("TOPOMAP_FOLLOW") and not may_be_in_block:
        return None

    def call(follow_module: "Any") -> object:
        global _follower
        if _follower is None:
            _follower = follow_module.Follower(_warn)
        return action(_follower)

    with _HeldSignals():
        try:
            if sys.version_info[:2] < _OLDEST_PYTHON:
                raise RuntimeError(f"--follow needs Python 3.11, and {sys.executable} is older")
            return _with_topomap(call)
        except Exception as error:
            _warn("this process is not pinned: " + (str(error) or type(error).__name__))
            return None


class _HeldSignals:
    """Puts off the program's signal handlers until the block ends.

    An exception from a handler would otherwise be taken for a failure of topomap's, and be lost.
    """

    def __enter__(self) -> None:
        import signal

        # The number and the frame of each signal that has arrived.
        self._held: "list[tuple[int, Any]]" = []  # noqa: UP037
        # By a signal's number: its Python handler, and the kernel's action.
        self._handlers: "dict[int, tuple[Any, Any]]" = {}  # noqa: UP037
        if not _on_main_thread():  # Handlers run only on the main thread.
            return
        try:
            for number in range(1, signal.NSIG):
                handler = signal.getsignal(number)
                # Ctrl-C's own exception passes through, and must not have to wait.
                if callable(handler) and handler is not signal.default_int_handler:
                    self._handlers[number] = handler, _sigaction(number)
                    signal.signal(number, lambda *received: self._held.append(received))
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *error: object) -> None:
        import contextlib
        import signal

        # The stack takes every step, the last first, even if a handler raises on the way.
        with contextlib.ExitStack() as steps:
            steps.callback(self._deliver)
            for number, (handler, action) in self._handlers.items():
                steps.callback(_sigaction, number, action)
                steps.callback(signal.signal, number, handler)

    def _deliver(self) -> None:
        """Call the handler of each held signal, in order of arrival, even if one raises."""
        import contextlib

        with contextlib.ExitStack() as steps:
            for number, frame in reversed(self._held):
                handler, _ = self._handlers[number]
                steps.callback(handler, number, frame)


def _sigaction(number: int, action: object = None) -> object:
    """Return what the kernel does on a signal, and then set that to `action` if one is given.

    `signal.signal` replaces the kernel's action, which a C library may have set.
    """
    import ctypes

    old = ctypes.create_string_buffer(512)  # room for any system's struct sigaction
    ctypes.CDLL(None).sigaction(number, action, old)
    return old


def _with_topomap(call: "Callable[[Any], object]") -> object:
    """Return `call(topomap.binding.follow)`, from the topomap that this file is part of.

    Unless the program has imported that very topomap, its modules are in `sys.modules` only during
    the call. So the program sees no change in what it can import, even if it has another topomap.
    """
    from importlib import import_module
    from importlib.machinery import PathFinder
    from importlib.util import module_from_spec

    if _PACKAGE in getattr(sys.modules.get("topomap"), "__path__", ()):
        return call(import_module("topomap.binding.follow"))
    programs_modules = _remove_topomap_modules()
    try:
        sys.modules.update(_own_modules)
        if not _own_modules:
            spec: Any = PathFinder.find_spec("topomap", [os.path.dirname(_PACKAGE)])
            sys.modules["topomap"] = module_from_spec(spec)
            spec.loader.exec_module(sys.modules["topomap"])
        return call(import_module("topomap.binding.follow"))
    finally:
        _own_modules.update(_remove_topomap_modules())
        sys.modules.update(programs_modules)


def _remove_topomap_modules() -> "dict[str, ModuleType]":
    """Take the modules of any topomap out of `sys.modules`, and return them by name."""
    names = [name for name in list(sys.modules) if name.partition(".")[0] == "topomap"]
    return {name: sys.modules.pop(name) for name in names}


def _warn(message: str) -> None:
    """Print a warning, unless this process or an ancestor has printed one. Never raise."""
    if not os.environ.get(_WARNED):
        os.environ[_WARNED] = "1"
        try:  # noqa: SIM105
            os.write(2, f"topomap: warning: {message}\n".encode(errors="replace"))
        except OSError:
            pass
