"""Reads and writes whole files, with errors that name the file and the cause."""

import contextlib
import os

from topomap.model.errors import FormatError


def read_file(path: str, limit: int) -> bytes:
    """Return a file's bytes. Raises FormatError if it is unreadable or longer than `limit`."""
    try:
        with open(path, "rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise FormatError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > limit:
        raise FormatError(f"{path} is past the limit of {limit >> 20} MiB")
    return data


def write_file(path: str, data: bytes) -> None:
    """Write all of `data` or, on failure, leave whatever was there."""
    target = os.path.realpath(path)
    if os.path.exists(path) and not os.path.isfile(path):
        raise FormatError(f"cannot write {path}: it is not a regular file")
    draft = f"{target}.{os.urandom(4).hex()}.tmp"
    try:
        with open(draft, "xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    except OSError as error:
        raise FormatError(f"cannot write {path}: {error.strerror}") from None
    finally:
        with contextlib.suppress(OSError):
            os.unlink(draft)
