"""The `__main__` of the file that build-zipapp.py makes."""

import marshal
import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

if sys.version_info < (3, 11):  # noqa: UP036
    print(f"topomap: needs Python 3.11 or later, and {sys.executable} is older", file=sys.stderr)
    sys.exit(125)
if "PYTHONEXECUTABLE" in os.environ:  # Python heeds this one even under -I.
    sys.executable = sys._base_executable
ARCHIVE = __spec__.loader.archive


class Bundle:
    """Imports topomap from one member. zipimport would open the file twice for each module."""

    def __init__(self, data: bytes) -> None:
        self._modules: dict[str, tuple[str, bytes]] = marshal.loads(data)

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name not in self._modules:
            return None
        spec = ModuleSpec(name, self, origin=f"{ARCHIVE}/{self._modules[name][0]}")
        spec.has_location = True
        if spec.origin.endswith("/__init__.py"):
            spec.submodule_search_locations = [spec.origin.rpartition("/")[0]]
        return spec

    def get_data(self, path: str) -> bytes:
        return bytes(__spec__.loader.get_data(path))

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        exec(marshal.loads(self._modules[module.__name__][1]), vars(module))


def main() -> int:
    try:  # noqa: SIM105
        sys.meta_path.insert(0, Bundle(__spec__.loader.get_data(sys.implementation.cache_tag)))
    except OSError:  # Another version of Python must compile the sources.
        pass
    if sys.argv[1:2] != ["run"]:  # Only the other commands can need site-packages.
        import site

        site.main()
    from topomap.cli.main import main

    return main()


sys.exit(main())
