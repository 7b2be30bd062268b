"""The variables through which NCCL, UCX and libfabric choose NICs: how each is read and written."""

import re
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from topomap.model.network import HPC, SOCKETS, VERBS, Nic


def _nccl_takes(value: str, nic: Nic) -> bool:
    """Say whether NCCL uses a NIC under a value of the form [^][=]NAME[:PORT],...

    Without "=", the names are prefixes. A list without any name matches every NIC.
    """
    listed = value.removeprefix("^")

    def names_nic(name: str, port: str = "", *_ignored: str) -> bool:
        has_name = nic.name == name if listed.startswith("=") else nic.name.startswith(name)
        has_port = not port or re.match(rf"\s*0*{nic.port}(?![0-9])", port) is not None
        return has_name and has_port

    entries = [entry.split(":") for entry in listed.removeprefix("=").split(",")]
    hits = [names_nic(*fields) for fields in entries if fields[0]]
    is_listed = any(hits) or not hits
    return not is_listed if value.startswith("^") else is_listed


def _ucx_takes(value: str, nic: Nic) -> bool:
    """Say whether UCX uses a NIC under a value of the form [^]NAME[:PORT],..."""
    entries = value.removeprefix("^").split(",")
    if entries[0] == "all":
        return True
    is_listed = any(_ucx_names(entry, name) for entry in entries for name in (nic.name, nic.label))
    return not is_listed if value.startswith("^") else is_listed


def _ucx_names(entry: str, name: str) -> bool:
    """Say whether an entry stands for a name. The entry may hold one range, as in mlx5_[0-3]."""
    span = re.fullmatch(r"(.*)\[([0-9]{1,9})-([0-9]{1,9})\](.*)", entry)
    if not span:
        return entry == name
    before, first, last, after = span.groups()
    number = re.fullmatch(f"{re.escape(before)}([0-9]{{1,9}}){re.escape(after)}", name)
    return number is not None and int(first) <= int(number[1]) <= int(last)


def ucx_has_transport(listed: str, kind: str) -> bool:
    """Say whether a value of UCX_TLS leaves a transport for a kind of NIC.

    >>> [ucx_has_transport(tls, "RoCE") for tls in ("tcp,sm", "rc_x,sm", "^ib", "^dc", "all")]
    [False, True, False, True, True]
    """
    names = {name.strip().lstrip("\\") for name in listed.lower().removeprefix("^").split(",")}
    if listed.startswith("^"):
        if kind in SOCKETS:
            return "tcp" not in names
        return "ib" not in names and not {"rc", "ud"} <= names
    own = ("tcp",) if kind in SOCKETS else ("ib", "rc", "ud", "dc")
    return any(name.partition("_")[0] in ("all", *own) for name in names)


def _efa_takes(value: str, nic: Nic) -> bool:
    return value.startswith("all") or nic.name in value.split(",")


def _cxi_takes(value: str, nic: Nic) -> bool:
    """Say whether libfabric uses a Slingshot NIC. It ignores a malformed value."""
    return not re.fullmatch(r"(cxi[0-9]{1,2},?)+", value) or (nic.device or "") in value


def _nccl_value(nics: Sequence[Nic], several_ports: set[str]) -> str:
    return "=" + ",".join(nic.label if nic.name in several_ports else nic.name for nic in nics)


def _ucx_value(nics: Sequence[Nic], several_ports: set[str]) -> str:
    return ",".join(nic.label for nic in nics[:64])  # UCX aborts on more.


def _libfabric_value(nics: Sequence[Nic], several_ports: set[str]) -> str:
    names = [nic.device if nic.kind == "Slingshot" else nic.name for nic in nics]
    return ",".join(filter(None, names)) if all(names) else ""


class Library(NamedTuple):
    """The variable that tells one library its NICs."""

    variable: str
    narrows: tuple[str, ...]  # the kinds of NIC among which the user's value chooses
    takes: Callable[[str, Nic], bool]  # says whether a value of the variable lets a NIC be used
    uses: tuple[str, ...]  # the kinds for which it is exported
    # Writes the value for some NICs, given the names of the devices that have several ports.
    value: Callable[[Sequence[Nic], set[str]], str]
    # NCCL merges what the ranks of a node see by each NIC's position, so they need one list, of
    # at most this many. That goes for libfabric's too, since NCCL's plug-in uses it.
    node_limit: int | None = None


UCX = Library(
    variable="UCX_NET_DEVICES",
    narrows=HPC + SOCKETS,
    takes=_ucx_takes,
    uses=VERBS + SOCKETS,
    value=_ucx_value,
)
LIBRARIES = (
    Library(
        variable="NCCL_IB_HCA",
        narrows=VERBS,
        takes=_nccl_takes,
        uses=VERBS,
        value=_nccl_value,
        node_limit=32,
    ),
    UCX,
    Library(
        variable="FI_EFA_IFACE",
        narrows=("EFA",),
        takes=_efa_takes,
        uses=("EFA",),
        value=_libfabric_value,
        node_limit=1024,
    ),
    Library(
        variable="FI_CXI_DEVICE_NAME",
        narrows=("Slingshot",),
        takes=_cxi_takes,
        uses=("Slingshot",),
        value=_libfabric_value,
        node_limit=10,
    ),
)


def matches(pattern: str, name: str) -> bool:
    """Say whether a shell pattern of `--nics` fits a name or its start, but not half a number.

    A pattern that starts with "=" must fit the whole name.

    >>> [matches(pattern, "mlx5_10") for pattern in ("mlx5_1", "MLX5", "mlx5_1*", "=mlx5")]
    [False, True, True, False]
    """
    if pattern.startswith("="):
        tail = ""
    elif pattern[-1:].isdigit():
        tail = "[!0-9]*"
    else:
        tail = "*"
    pattern = pattern.removeprefix("=").lower()
    name = name.lower()
    return fnmatchcase(name, pattern) or fnmatchcase(name, pattern + tail)
