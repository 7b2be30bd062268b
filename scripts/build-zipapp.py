#!/usr/bin/env python3
"""Builds topomap as one executable file, for a cluster's shared file system.

usage: .venv/bin/python scripts/build-zipapp.py FILE

The file runs with the Python that this environment was made from.
"""

import compileall
import importlib.metadata
import marshal
import py_compile
import shutil
import sys
import tempfile
import zipapp
from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[1] / "topomap"

# -I ignores the user's Python variables without unsetting them, and -S skips site-packages.
FLAGS = "-IS"
# Followers need the first to fit their thread pools, and --pick the second to see who uses a GPU.
BUNDLED = {"threadpoolctl": "threadpoolctl.py", "nvidia-ml-py": "pynvml.py"}


def bundle(root: Path) -> bytes:
    """Each module's path and code, by its name."""
    modules = {}
    for file in root.glob("topomap/**/*.py"):
        path = file.relative_to(root).as_posix()
        name = path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
        modules[name] = path, marshal.dumps(compile(file.read_bytes(), path, "exec"))
    return marshal.dumps(modules)


def build(target: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        shutil.copytree(PACKAGE, root / "topomap", ignore=shutil.ignore_patterns("__pycache__"))
        for package, module in BUNDLED.items():
            for file in importlib.metadata.files(package) or ():
                if file.name in (module, "LICENSE"):
                    shutil.copy(
                        file.locate(), root / file.name.replace("LICENSE", f"{package}.txt")
                    )
        shutil.copy(PACKAGE.parent / "LICENSE", root)
        shutil.copy(Path(__file__).with_name("zipapp-main.py"), root / "__main__.py")
        (root / sys.implementation.cache_tag).write_bytes(bundle(root))
        # These are for followers. The sources stay, for those that run another version of Python.
        unchecked = py_compile.PycInvalidationMode.UNCHECKED_HASH
        compileall.compile_dir(root, ddir="", quiet=1, legacy=True, invalidation_mode=unchecked)
        # A rank that starts now must not see half a file.
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = target.with_name(f".{target.name}.new")
        zipapp.create_archive(root, partial, f"{Path(sys.executable).resolve()} {FLAGS}")
        partial.chmod(0o755)
        partial.replace(target)


if __name__ == "__main__":
    if len(sys.argv) != 2 or sys.argv[1].startswith("-") or Path(sys.argv[1]).is_dir():
        sys.exit(__doc__)
    try:
        build(Path(sys.argv[1]))
    except importlib.metadata.PackageNotFoundError as error:
        sys.exit(f"this Python needs {error.name}: run scripts/setup, and use .venv/bin/python")
