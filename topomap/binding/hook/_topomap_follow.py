"""Notices when a program selects a GPU in PyTorch or pyopencl, and has topomap pin it.

This runs in the program's own Python, which may be as old as 3.6 and may lack topomap. It
imports nothing more until one of those is imported, and loads topomap only when a GPU is used.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

_SELECTORS = (
    ("cuda", "set_device"),
    ("xpu", "set_device"),
    ("accelerator", "set_device_index"),
    ("accelerator", "set_device_idx"),
)
_RUNTIMES = ("cuda", "xpu")  # The first use of a GPU calls _lazy_init in these. Counting does not.
_MODULES = {"pyopencl", "torch", *("torch." + kind for kind, _ in _SELECTORS)}
_CL_GPU = 4  # CL_DEVICE_TYPE_GPU
_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
_OLDEST = (3, 11)
_WARNED = "TOPOMAP_FOLLOW_WARNED"

_seen: "dict[str, set[object]]" = {kind: set() for kind, _ in _SELECTORS}  # the arguments so far
_started: "set[str]" = set()  # the runtimes
_follower: "list[Any]" = []  # topomap's object for this process, once there is one
_own_modules: "dict[str, ModuleType]" = {}


def install() -> None:
    if not any(type(finder).__name__ == _FollowFinder.__name__ for finder in sys.meta_path):
        sys.meta_path.insert(0, _FollowFinder())
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=_forget)
    replaced = _wrap_all()
    # A library was here first, so modules may hold its functions under names of their own.
    for module in list(sys.modules.values()) if replaced else ():
        # Plain access would make a lazy module load.
        names = (
            object.__getattribute__(module, "__dict__")
            if issubclass(type(module), type(os))
            else {}
        )
        for name, value in list(names.items()):
            if id(value) in replaced and names.get("__name__") != "pyopencl._cl":
                names[name] = replaced[id(value)]


def _forget() -> None:
    """A child that selects a GPU is a worker of its own."""
    _follower.clear()
    _started.clear()
    for arguments in _seen.values():
        arguments.clear()


class _FollowFinder:
    """Leaves the finding to the others, and wraps the functions as soon as they exist."""

    def __init__(self) -> None:
        self._finding: "set[str]" = set()  # noqa: UP037

    def find_spec(self, name: str, path: object, target: object = None) -> "ModuleSpec | None":
        if name not in _MODULES or name in self._finding:
            return None
        from importlib.util import find_spec

        self._finding.add(name)
        try:
            spec = find_spec(name)
        finally:
            self._finding.discard(name)
        loader: Any = spec and spec.loader
        if hasattr(loader, "exec_module"):
            run = loader.exec_module

            def exec_module(module: "ModuleType") -> None:
                run(module)
                if name == "torch":  # A forked child must not resize a pool that it inherited.
                    module.__dict__["_topomap_importer"] = os.getpid()
                _wrap_all()

            loader.exec_module = exec_module
        return spec


def _wrap_all() -> "dict[int, object]":
    """Wrap the functions of whatever has loaded. Returns each new wrapper, by the old one's id."""
    replaced = {}

    def replace(module: object, name: str, wrap: "Callable[..., object]", *more: str) -> None:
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
    import functools

    seen = _seen[kind]

    @functools.wraps(function)
    def select(*args: object, **kwargs: object) -> object:
        device = args[0] if args else kwargs.get("device")
        # Compiled code selects its GPU again on every run.
        if getattr(device, "__hash__", None) and device not in seen and _on_main_thread():
            seen.add(device)
            _tell(lambda follower: follower.select(kind, device))
        return function(*args, **kwargs)

    select.__dict__["_topomap_follows"] = True
    return select


def _wrap_start(function: "Callable[..., object]", kind: str) -> object:
    import functools

    @functools.wraps(function)
    def start(*args: object, **kwargs: object) -> object:
        if kind in _started:
            return function(*args, **kwargs)
        _started.add(kind)
        ending = _tell(lambda follower: follower.start_runtime(kind))
        result = function(*args, **kwargs)  # If this fails, the process has used no GPU.
        if ending:
            _at_exit(lambda: _tell(lambda follower: ending()))
        return result

    start.__dict__["_topomap_follows"] = True
    return start


def _wrap_context(real: "Any") -> object:
    """pyopencl's class ignores a new __init__, so a class that passes for it takes its name."""

    def follow(devices: "Any") -> None:
        gpus = [each for each in devices if getattr(each, "type", 0) & _CL_GPU]
        if gpus and _on_main_thread():
            _tell(lambda follower: follower.create_context(gpus))

    class StandIn(type):
        def __new__(cls, name: str, bases: "tuple[type, ...]", names: "Any") -> "Any":
            if not bases:
                return super().__new__(cls, name, bases, names)
            bases = tuple(real if isinstance(base, cls) else base for base in bases)
            return type(name, bases, names)  # The program derives a class of its own.

        def __call__(cls, *args: object, **kwargs: object) -> object:
            devices = args[0] if args else kwargs.get("devices")
            if isinstance(devices, (list, tuple)):
                follow(devices)  # The driver has yet to start its threads and touch its memory.
                return real(*args, **kwargs)
            context = real(*args, **kwargs)
            follow(context.devices)
            return context

        def __instancecheck__(cls, other: object) -> bool:
            return isinstance(other, real)

        def __subclasscheck__(cls, other: type) -> bool:
            return other is cls or issubclass(other, real)

        def __getattribute__(cls, name: str) -> object:
            return name == "_topomap_follows" or getattr(real, name)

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
    """Servers' front ends select GPUs on helper threads, without becoming their workers."""
    import threading

    return threading.current_thread() is threading.main_thread()


def _at_exit(action: "Callable[[], object]") -> None:
    import atexit

    pid = os.getpid()
    atexit.register(lambda: os.getpid() == pid and action())
    if "multiprocessing.util" in sys.modules:  # Its forked workers do not run atexit's functions.
        sys.modules["multiprocessing.util"].Finalize(None, action, exitpriority=0)


def _tell(action: "Callable[[Any], Any]") -> "Any":
    """Call `action` with this process's follower. A failure costs a warning."""
    # Within a pinned() block, the variable may be unset for now.
    if not os.environ.get("TOPOMAP_FOLLOW") and "topomap.binding.commit" not in sys.modules:
        return None

    def call(module: "Any") -> object:
        if not _follower:
            _follower.append(module.Follower(_warn))
        return action(_follower[0])

    with _HeldSignals():
        try:
            if sys.version_info[:2] < _OLDEST:
                raise RuntimeError(f"--follow needs Python 3.11, and {sys.executable} is older")
            return _with_topomap(call)
        except Exception as error:
            _warn("this process is not pinned: " + (str(error) or type(error).__name__))
            return None


class _HeldSignals:
    """Puts off the program's signal handlers, whose exceptions topomap would take for its own."""

    def __enter__(self) -> None:
        import signal

        self._held: "list[tuple[int, Any]]" = []  # noqa: UP037
        self._handlers: "dict[int, tuple[Any, Any]]" = {}  # noqa: UP037
        try:
            for number in range(1, signal.NSIG) if _on_main_thread() else ():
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
        import contextlib

        with contextlib.ExitStack() as steps:
            for number, frame in reversed(self._held):
                steps.callback(self._handlers[number][0], number, frame)


def _sigaction(number: int, action: object = None) -> object:
    """Get or set what the kernel does on a signal, which a C library may have changed."""
    import ctypes

    old = ctypes.create_string_buffer(512)  # room for any system's struct sigaction
    ctypes.CDLL(None).sigaction(number, action, old)
    return old


def _with_topomap(call: "Callable[[Any], object]") -> object:
    """The program sees no change in what it can import, even if it has a topomap of its own."""
    from importlib import import_module
    from importlib.machinery import PathFinder
    from importlib.util import module_from_spec

    def take() -> "dict[str, ModuleType]":
        names = [name for name in list(sys.modules) if name.partition(".")[0] == "topomap"]
        return {name: sys.modules.pop(name) for name in names}

    if _PACKAGE in getattr(sys.modules.get("topomap"), "__path__", ()):
        return call(import_module("topomap.binding.follow"))
    theirs = take()
    try:
        sys.modules.update(_own_modules)
        if not _own_modules:
            spec: Any = PathFinder.find_spec("topomap", [os.path.dirname(_PACKAGE)])
            sys.modules["topomap"] = module_from_spec(spec)
            spec.loader.exec_module(sys.modules["topomap"])
        return call(import_module("topomap.binding.follow"))
    finally:
        _own_modules.update(take())
        sys.modules.update(theirs)


def _warn(message: str) -> None:
    """Once for a process and its later children, and never as an exception."""
    if not os.environ.get(_WARNED):
        os.environ[_WARNED] = "1"
        try:  # noqa: SIM105
            os.write(2, f"topomap: warning: {message}\n".encode(errors="replace"))
        except OSError:
            pass
