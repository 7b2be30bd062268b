"""Installs the hook of `topomap run --follow`, which puts this folder on PYTHONPATH.

Every Python below that command starts by importing this file, so any version must parse it.
"""

import os
import sys

try:
    __import__("_topomap_follow").install()
except Exception:
    sys.stderr.write("topomap: warning: --follow cannot load in " + sys.executable + "\n")

# Take this folder off the path, and run any other sitecustomize that this file has hidden.
_here = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [_folder for _folder in sys.path if os.path.abspath(_folder) != _here]
_ours = sys.modules.pop(__name__)
try:
    __import__("sitecustomize")
except ImportError as _error:
    if getattr(_error, "name", "sitecustomize") != "sitecustomize":
        raise  # There is another sitecustomize, and one of its own imports has failed.
finally:  # The import that is running this file expects to find a module under its name.
    sys.modules.setdefault(__name__, _ours)
