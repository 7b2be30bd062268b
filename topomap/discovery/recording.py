"""`record`: saves a machine as a recording."""

import os

from topomap.discovery.capture import capture
from topomap.discovery.load import load
from topomap.discovery.machine import Machine
from topomap.formats.pseudonyms import Pseudonyms
from topomap.formats.whole_files import write_file


def record(path: str | os.PathLike[str], machine: Machine | None = None) -> None:
    """Write `machine`, by default this one, to a .tar.gz that `load` replays. Return nothing.

    For example:

        topomap.record("node7.tar.gz")
        machine = topomap.load("node7.tar.gz")  # on any computer
    """
    write_file(os.fspath(path), recording(machine or load()))


def recording(machine: Machine) -> bytes:
    """Return the content of the file that `record` writes, in which names are pseudonyms."""
    return capture(machine, Pseudonyms())
