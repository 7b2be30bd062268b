"""Turns pyopencl's errors into ours, under OpenCL's own name for the code."""

import contextlib
from collections.abc import Iterator
from typing import Any

import pyopencl as cl

from topomap.model.errors import BuildError, OpenCLError

_STATUS: Any = cl.status_code  # pyopencl's stubs lack `to_string`.


@contextlib.contextmanager
def opencl_errors(doing: str) -> Iterator[None]:
    """Raise pyopencl's errors as OpenCLError or BuildError, which say "cannot <doing>"."""
    try:
        yield
    except cl.Error as error:
        code = getattr(error, "code", None)
        name = "CL_" + _STATUS.to_string(code, "ERROR_%d") if code else None
        if code != cl.status_code.BUILD_PROGRAM_FAILURE:
            raise OpenCLError(f"cannot {doing}: {name} ({error})", code, name) from error
        failure = BuildError(f"cannot {doing}: {name}\n{error}", code, name)
        failure.log = str(error)  # pyopencl puts each device's log in its message.
        raise failure from None
