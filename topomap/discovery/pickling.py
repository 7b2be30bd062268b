"""Pickles a machine as a recording, since `torch.save` or Ray may carry it anywhere.

The pickle holds none of the environment but the variables that choose devices, and needs no file.
A live machine is live again only where it was made: on that host, under the same variables that
number the GPUs. Anywhere else, it is that recording.
"""

import hashlib
import os
import platform
from collections.abc import Mapping
from typing import NamedTuple

from topomap.discovery.capture import capture
from topomap.discovery.source import Source, open_live, open_tree
from topomap.discovery.topology import Topology
from topomap.formats.archive import read_archive
from topomap.formats.pseudonyms import Pseudonyms, RealNames
from topomap.model.errors import FormatError
from topomap.model.network import NIC_VARIABLES
from topomap.sysfs.files import Files
from topomap.sysfs.hardware import SysfsHardware
from topomap.sysfs.tree import Folder, LiveRoot
from topomap.vendors import visibility, visibility_variables

_NAME = "the pickled machine"


class Packed(NamedTuple):
    """What the pickle of a machine holds."""

    content: bytes | Source  # a recording, or what was read from an XML file
    made_on: str | None  # For a live machine, this tells its host from any other.
    variables: Mapping[str, str | None]  # the variables that the copy must not take from elsewhere
    opencl: bool
    driver_timeout: float


def pack(machine: Topology) -> Packed:
    """Return a picklable value from which `unpack` can make the machine again."""
    source = machine.source
    names = (*visibility_variables(), *NIC_VARIABLES, "TOPOMAP_OPTIONS")
    variables = {name: machine.env.get(name) for name in names}
    if machine.is_live:  # The process that unpickles it has variables of its own.
        variables = {
            name: value for name, value in variables.items() if value != os.environ.get(name)
        }
    if isinstance(source.files.tree, Folder) and not source.files.exists("sys"):
        raise FormatError("cannot pickle this machine: its folder is gone")
    content: bytes | Source
    if isinstance(source.hardware, SysfsHardware):
        content = capture(machine, Pseudonyms() if machine.is_live else RealNames())
    else:
        overrides, switches, priority = machine.hints.given
        content = source._replace(
            env={}, locality=None, overrides=overrides, switches=switches, priority=priority
        )
    return Packed(
        content=content,
        made_on=_this_host() if machine.is_live else None,
        variables=variables,
        opencl=source.opencl,
        driver_timeout=source.driver_timeout,
    )


def unpack(packed: Packed) -> Source:
    """Return the source of a packed machine: a live one, if it was live on this very host."""
    source = packed.content
    if isinstance(source, bytes):
        source = open_tree(read_archive(source, _NAME), _NAME)
    variables = packed.variables
    if packed.made_on == _this_host():
        source = open_live()._replace(
            cpus=source.cpus,
            overrides=source.overrides,
            switches=source.switches,
            priority=source.priority,
        )
    elif packed.made_on:
        variables = {}  # The recording has the variables, with its own names for the devices.
    env = {name: value for name, value in {**source.env, **variables}.items() if value is not None}
    return source._replace(env=env, opencl=packed.opencl, driver_timeout=packed.driver_timeout)


def _this_host() -> str:
    """Return a digest that differs between hosts, boots, containers and visible GPUs."""
    boot = Files(LiveRoot()).get("proc/sys/kernel/random/boot_id", str)
    sysfs = None
    if os.path.exists("/sys"):
        folder = os.stat("/sys")
        sysfs = (folder.st_ino, folder.st_dev)
    identity = (boot, platform.node(), sysfs, visibility(os.environ))
    return hashlib.sha256(repr(identity).encode()).hexdigest()
