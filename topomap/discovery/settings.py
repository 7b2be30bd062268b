"""The configuration files of NCCL, UCX and libfabric, as far as they choose NICs."""

import contextlib
import errno
import re
from collections.abc import Iterator
from typing import NamedTuple

from topomap.discovery.source import Source
from topomap.formats.whole_files import read_file
from topomap.model.errors import FormatError
from topomap.model.network import NIC_VARIABLES
from topomap.sysfs.tree import FILE_LIMIT, Tree, os_error

TOPOLOGY_FILE = "NCCL_TOPO_FILE"
_DEFAULT_TOPOLOGY = "/var/run/nvidia-topologyd/virtualTopology.xml"
_UCX_FILTERS = ("CPU vendor", "CPU model", "Product name")


class Setting(NamedTuple):
    """The value that a configuration file gives to one variable."""

    value: str
    tree: Tree | None  # where the file is: in the machine's own tree or, if None, on this host
    # NCCL trims nothing. This is the value as NCCL reads it, or None if NCCL skips the line.
    as_read: str | None


def read_settings(source: Source) -> dict[str, Setting]:
    """Return the variables that the files set. For each library, the environment wins over them."""
    settings: dict[str, Setting] = {}
    for variable, paths in _users_files(source).items():
        prefix = variable.partition("_")[0]
        files: list[tuple[Tree | None, str]] = [(None, path) for path in paths if path]
        files.append((source.files.tree, NIC_VARIABLES[variable]))  # the system-wide file
        for tree, path in files:
            with contextlib.suppress(FormatError):  # The libraries skip an unreadable file too.
                for name, setting in _settings_in(tree, path, prefix):
                    settings.setdefault(name, setting)
    return settings


def _users_files(source: Source) -> dict[str, list[str | None]]:
    """Return the user's files for each library's variable, the file that wins first."""
    env = source.env
    home = env.get("HOME")
    ucx_folders = ("." if source.live else None, env.get("UCX_CONFIG_DIR"), home)
    return {
        "NCCL_IB_HCA": [env.get("NCCL_CONF_FILE") or (home and f"{home}/.nccl.conf")],
        "UCX_NET_DEVICES": [f"{folder}/ucx.conf" for folder in ucx_folders if folder],
        "FI_EFA_IFACE": [],
    }


def _settings_in(tree: Tree | None, path: str, prefix: str) -> Iterator[tuple[str, Setting]]:
    """Yield one file's settings whose names start with `prefix`, the line that wins first."""
    data = _read(tree, path)
    lines = list(_lines(data.decode("utf-8-sig", "replace")))
    if prefix == "UCX":  # Its last line wins.
        lines.reverse()
    for name, value in lines:
        if not name.startswith(prefix):
            continue
        as_read: str | None = value
        if prefix == "NCCL":
            line = re.search(f"^{name}=(.*)", data.decode(errors="replace"), re.M)
            as_read = line[1] if line else None
        yield name, Setting(value, tree, as_read)


def _lines(text: str) -> Iterator[tuple[str, str]]:
    """Yield the name and the value of each line of the form NAME=VALUE.

    UCX also takes a colon, comments after ";", and sections that hold only on some machines.

    >>> list(_lines("# A=0\\nA = x:1 ; why\\r\\n[Grace]\\nCPU model=Grace\\nB=y"))
    [('A', 'x:1'), ('CPU model', 'all'), ('B', 'all')]
    """
    conditional = False
    for line in text.splitlines():
        if line.startswith("["):
            conditional = False
        if match := re.match(r"\s*(\w[\w ]{0,64})[=:](.*)", line):
            name = match[1].strip()
            if name in _UCX_FILTERS:
                conditional = True
            # A value in such a section is the user's, but whether it holds here is not known.
            value = "all" if conditional else match[2].partition(" ;")[0].strip()
            yield name, value


def topology_file(source: Source, settings: dict[str, Setting]) -> tuple[str, bytes] | None:
    """Return the name and content of the topology file that NCCL would read, if there is one."""
    if TOPOLOGY_FILE in source.env:
        path = source.env[TOPOLOGY_FILE]
        tree = None
    elif TOPOLOGY_FILE in settings:
        path = settings[TOPOLOGY_FILE].value
        tree = settings[TOPOLOGY_FILE].tree
    elif source.files.exists(_DEFAULT_TOPOLOGY.removeprefix("/")):
        path = _DEFAULT_TOPOLOGY
        tree = source.files.tree
    else:
        return None
    return (path, _read(tree, path)) if path else None


def _read(tree: Tree | None, path: str) -> bytes:
    """Return the content of a file in `tree`, or on this host if `tree` is None."""
    try:
        if "\0" in path:
            raise os_error(errno.ENOENT)
        return tree.read(path.lstrip("/")) if tree else read_file(path, FILE_LIMIT)
    except OSError as error:
        raise FormatError(f"cannot read {path}: {error.strerror}") from None
