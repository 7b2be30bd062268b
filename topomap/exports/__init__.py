"""Files and options for other programs. Each is a function, and a row of this table."""

import importlib
from typing import Literal, NamedTuple

from topomap.model.errors import Notices


class Export(NamedTuple):
    """Where the function is that writes one format."""

    # A writer for "show" takes a machine. One for "plan" takes a plan and a memory policy.
    command: Literal["show", "plan"]
    module: str  # It is imported on use, since some modules need networkx or xml.
    writer: str


EXPORTS = {
    "graphml": Export("show", "graphml", "graphml"),
    "hwloc-xml": Export("show", "hwloc", "hwloc_xml"),
    "nccl-xml": Export("show", "nccl", "nccl_xml"),
    "gres": Export("show", "launchers", "gres_conf"),
    "slurm": Export("plan", "launchers", "slurm_option"),
    "pals": Export("plan", "launchers", "pals_option"),
    "rankfile": Export("plan", "launchers", "rankfile"),
    "numactl": Export("plan", "launchers", "numactl_lines"),
    "docker": Export("plan", "containers", "docker_lines"),
    "podman": Export("plan", "containers", "podman_lines"),
}


def exports_of(command: str) -> list[str]:
    """Return the names of the formats that `show` or `plan` can export."""
    return [name for name, row in EXPORTS.items() if row.command == command]


def export(name: str, *subject: object) -> tuple[str, Notices]:
    """Return the text of a format, and the warnings about what the format could not express."""
    row = EXPORTS[name]
    notices = Notices()
    module = importlib.import_module(f"topomap.exports.{row.module}")
    return getattr(module, row.writer)(*subject, notices), notices
