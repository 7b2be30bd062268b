"""The variables through which NCCL, UCX and libfabric choose NICs: how each is read and written."""

import re
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from topomap.model.network import HPC, SOCKETS, VERBS, Nic


def _nccl_takes(value: str, nic: Nic) -> bool:
    """[^][=]NAME[:PORT],... Without "=", the names are prefixes."""
    listed = value.removeprefix("^")
    entries = [entry.split(":") for entry in listed.removeprefix("=").split(",")]
    hits = [
        (nic.name == name if listed.startswith("=") else nic.name.startswith(name))
        and (port[:1] in ([], [""]) or bool(re.match(rf"\s*0*{nic.port}(?![0-9])", port[0])))
        for name, *port in entries
        if name
    ]
    return (any(hits) or not hits) != value.startswith("^")


def _ucx_takes(value: str, nic: Nic) -> bool:
    """An optional "^", and NAME[:PORT] entries, each of which may hold one range: mlx5_[0-3]."""

    def names(entry: str, name: str) -> bool:
        if not (span := re.fullmatch(r"(.*)\[([0-9]{1,9})-([0-9]{1,9})\](.*)", entry)):
            return entry == name
        number = re.fullmatch(f"{re.escape(span[1])}([0-9]{{1,9}}){re.escape(span[4])}", name)
        return bool(number and int(span[2]) <= int(number[1]) <= int(span[3]))

    entries = value.removeprefix("^").split(",")
    hit = any(names(entry, name) for entry in entries for name in (nic.name, nic.label))
    return entries[0] == "all" or hit != value.startswith("^")


def ucx_has_transport(listed: str, kind: str) -> bool:
    """Whether a value of UCX_TLS leaves a transport for a kind of NIC.

    >>> [ucx_has_transport(tls, "RoCE") for tls in ("tcp,sm", "rc_x,sm", "^ib", "^dc", "all")]
    [False, True, False, True, True]
    """
    names = {name.strip().lstrip("\\") for name in listed.lower().removeprefix("^").split(",")}
    if listed.startswith("^"):
        return (
            "tcp" not in names if kind in SOCKETS else not ("ib" in names or {"rc", "ud"} <= names)
        )
    own = ("tcp",) if kind in SOCKETS else ("ib", "rc", "ud", "dc")
    return any(name.partition("_")[0] in ("all", *own) for name in names)


def _efa_takes(value: str, nic: Nic) -> bool:
    return value.startswith("all") or nic.name in value.split(",")


def _cxi_takes(value: str, nic: Nic) -> bool:
    """libfabric ignores a value that is not a list of devices."""
    return not re.fullmatch(r"(cxi[0-9]{1,2},?)+", value) or (nic.device or "") in value


def _nccl_value(nics: Sequence[Nic], several_ports: set[str]) -> str:
    return "=" + ",".join(nic.label if nic.name in several_ports else nic.name for nic in nics)


def _ucx_value(nics: Sequence[Nic], several_ports: set[str]) -> str:
    return ",".join(nic.label for nic in nics[:64])  # it aborts on more


def _libfabric_value(nics: Sequence[Nic], several_ports: set[str]) -> str:
    names = [nic.device if nic.kind == "Slingshot" else nic.name for nic in nics]
    return ",".join(filter(None, names)) if all(names) else ""


class Library(NamedTuple):
    variable: str
    narrows: tuple[str, ...]  # the kinds of NIC among which the user's value chooses
    takes: Callable[[str, Nic], bool]
    uses: tuple[str, ...]  # the kinds for which it is exported
    value: Callable[[Sequence[Nic], set[str]], str]
    # NCCL merges what the ranks of a node see by each NIC's position, so they need one list, of
    # at most this many. That goes for libfabric's too, since NCCL's plug-in uses it.
    node_limit: int | None = None


UCX = Library("UCX_NET_DEVICES", HPC + SOCKETS, _ucx_takes, VERBS + SOCKETS, _ucx_value)
LIBRARIES = (
    Library("NCCL_IB_HCA", VERBS, _nccl_takes, VERBS, _nccl_value, 32),
    UCX,
    Library("FI_EFA_IFACE", ("EFA",), _efa_takes, ("EFA",), _libfabric_value, 1024),
    Library("FI_CXI_DEVICE_NAME", ("Slingshot",), _cxi_takes, ("Slingshot",), _libfabric_value, 10),
)


def matches(pattern: str, name: str) -> bool:
    """For `--nics`: a shell pattern for a name, or for its start, but not for half a number.

    >>> [matches(pattern, "mlx5_10") for pattern in ("mlx5_1", "MLX5", "mlx5_1*", "=mlx5")]
    [False, True, True, False]
    """
    tail = "" if pattern.startswith("=") else "[!0-9]*" if pattern[-1:].isdigit() else "*"
    pattern, name = pattern.removeprefix("=").lower(), name.lower()
    return fnmatchcase(name, pattern) or fnmatchcase(name, pattern + tail)
