"""The configuration files of NCCL, UCX and libfabric, as far as they choose NICs."""

import contextlib
import errno
import re
from collections.abc import Iterator
from typing import NamedTuple

from topomap.discovery.source import Source
from topomap.formats.files import read_file
from topomap.model.errors import FormatError
from topomap.model.network import NIC_VARIABLES
from topomap.sysfs.tree import FILE_LIMIT, Tree, os_error

TOPOLOGY_FILE = "NCCL_TOPO_FILE"
_DEFAULT_TOPOLOGY = "/var/run/nvidia-topologyd/virtualTopology.xml"
_UCX_FILTERS = ("CPU vendor", "CPU model", "Product name")


class Setting(NamedTuple):
    value: str
    tree: Tree | None  # where its file is: the machine's own, or this host's if a variable names it
    # NCCL trims nothing. This is the value as it reads it, or None if it skips the line.
    as_read: str | None


def read_settings(source: Source) -> dict[str, Setting]:
    """What the files say. For each library, the environment wins over them."""
    env, home = source.env, source.env.get("HOME")
    ucx_folders = ("." if source.live else None, env.get("UCX_CONFIG_DIR"), home)
    # The user's files, the one that wins first. The system-wide one comes after them.
    libraries = {
        "NCCL_IB_HCA": [env.get("NCCL_CONF_FILE") or (home and f"{home}/.nccl.conf")],
        "UCX_NET_DEVICES": [folder and f"{folder}/ucx.conf" for folder in ucx_folders],
        "FI_EFA_IFACE": [],
    }
    settings: dict[str, Setting] = {}
    for variable, paths in libraries.items():
        prefix = variable.partition("_")[0]
        files: list[tuple[Tree | None, str]] = [(None, path) for path in paths if path]
        for tree, path in (*files, (source.files.tree, NIC_VARIABLES[variable])):
            with contextlib.suppress(FormatError):  # the libraries pass over it too
                data = _read(tree, path)
                lines = list(_lines(data.decode("utf-8-sig", "replace")))
                for name, value in reversed(lines) if prefix == "UCX" else lines:
                    if name.startswith(prefix):
                        line = re.search(f"^{name}=(.*)", data.decode(errors="replace"), re.M)
                        as_read = line and line[1] if prefix == "NCCL" else value
                        settings.setdefault(name, Setting(value, tree, as_read))
    return settings


def _lines(text: str) -> Iterator[tuple[str, str]]:
    """NAME=VALUE. UCX also takes a colon, comments after ";", and sections for some machines.

    >>> list(_lines("# A=0\\nA = x:1 ; why\\r\\n[Grace]\\nCPU model=Grace\\nB=y"))
    [('A', 'x:1'), ('CPU model', 'all'), ('B', 'all')]
    """
    conditional = False
    for line in text.splitlines():
        conditional &= not line.startswith("[")
        if match := re.match(r"\s*(\w[\w ]{0,64})[=:](.*)", line):
            conditional |= match[1].strip() in _UCX_FILTERS
            # Such a value is the user's, but whether it holds here is not known.
            yield match[1].strip(), "all" if conditional else match[2].partition(" ;")[0].strip()


def topology_file(source: Source, settings: dict[str, Setting]) -> tuple[str, bytes] | None:
    """The name and content of the topology file that NCCL would read."""
    if TOPOLOGY_FILE in source.env:
        path, tree = source.env[TOPOLOGY_FILE], None
    elif TOPOLOGY_FILE in settings:
        path, tree, _ = settings[TOPOLOGY_FILE]
    else:
        path, tree = (
            _DEFAULT_TOPOLOGY if source.files.exists(_DEFAULT_TOPOLOGY[1:]) else "",
            source.files.tree,
        )
    return (path, _read(tree, path)) if path else None


def _read(tree: Tree | None, path: str) -> bytes:
    try:
        if "\0" in path:
            raise os_error(errno.ENOENT)
        return tree.read(path.lstrip("/")) if tree else read_file(path, FILE_LIMIT)
    except OSError as error:
        raise FormatError(f"cannot read {path}: {error.strerror}") from None
