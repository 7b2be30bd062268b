"""Saves a machine as a recording."""

import os
from collections.abc import Mapping

from topomap.discovery.load import load
from topomap.discovery.machine import Machine
from topomap.discovery.source import RECORDING_MARK
from topomap.formats.archive import write_archive
from topomap.formats.files import write_file
from topomap.formats.manifest import MANIFEST, Manifest, encode_manifest
from topomap.formats.pseudonyms import Pseudonyms
from topomap.formats.snapshot import Snapshot
from topomap.model.drivers import Answer
from topomap.model.errors import FormatError
from topomap.model.network import NIC_VARIABLES
from topomap.probe.answers import shape_of
from topomap.probe.icd import without_folders
from topomap.sysfs.hardware import SysfsHardware
from topomap.vendors import visibility


def record(path: str | os.PathLike[str], machine: Machine | None = None) -> None:
    """Write `machine`, by default this one, to a .tar.gz that `load` replays."""
    write_file(os.fspath(path), recording(machine or load()))


def recording(machine: Machine, pseudonyms: Pseudonyms | None = None) -> bytes:
    pseudonyms = pseudonyms or Pseudonyms()
    source = machine.source
    if not isinstance(source.hardware, SysfsHardware):
        raise FormatError(
            "hwloc's or NCCL's XML cannot be recorded: it has no sysfs. Use it with --from as it is"
        )
    _ = machine.devices  # asks OpenCL, and a runtime where that is needed
    for vendor in machine.inventory.vendors:
        if vendor.units:
            vendor.ask_for_recording()

    tree = Snapshot(source.files, pseudonyms).tree
    answers = [
        # A failure's text may hold paths. "No platform" is an answer, not a failure.
        a._replace(data=pseudonyms.json(a.data), error=a.error and a.error.partition("/")[0])
        for a in machine.drivers.answers
        if shape_of(a.question)
        and (a.question != "opencl" or source.opencl)
        and a.question != "icd"
    ]
    if faults := machine.drivers.icd_faults:
        answers.append(Answer("icd", {}, [without_folders(fault) for fault in faults]))

    def variables(env: Mapping[str, str]) -> dict[str, str]:
        return {name: pseudonyms.device_list(value) for name, value in visibility(env).items()}

    for name, file in NIC_VARIABLES.items():  # wherever it was set, in the system-wide file
        if setting := machine.hints.settings.get(name):
            line = f"{name}={pseudonyms.text(setting.as_read or setting.value)}\n".encode()
            tree.add_file(file[1:], tree.files.get(file[1:], b"") + line)
    env = {} if "TOPOMAP_NIC" in machine.env else machine.env  # there they are not the user's
    manifest = Manifest(
        source.origin,
        machine.allowed_cpus,
        frozenset(machine.allowed_nodes),
        variables(machine.env),
        frozenset().union(*(vendor.withheld for vendor in machine.inventory.vendors)),
        tree.unreadable,
        {pci.address: pci.cpus for pci in machine.pci if pci.locality == "override"},
        tuple(answer._replace(env=variables(answer.env)) for answer in answers),
        machine.drivers.host_setup,
        machine.hints.switches,
        {name: pseudonyms.text(env[name]) for name in NIC_VARIABLES if name in env},
        machine.hints.given.priority,
    )
    tree.add_file(MANIFEST, encode_manifest(manifest))
    tree.add_file(RECORDING_MARK, b"See ../topomap.json\n")
    return write_archive(tree)
