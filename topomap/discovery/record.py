"""Saves a machine as a recording."""

import os
from collections.abc import Mapping

from topomap.discovery.load import load
from topomap.discovery.reader import Discovery
from topomap.discovery.source import RECORDING_MARK
from topomap.formats.archive import write_archive
from topomap.formats.files import write_file
from topomap.formats.manifest import MANIFEST, Manifest, encode_manifest
from topomap.formats.pseudonyms import Pseudonyms
from topomap.formats.snapshot import Snapshot
from topomap.model.errors import FormatError
from topomap.model.machine import Machine
from topomap.model.parts import NVIDIA
from topomap.model.reader import visibility
from topomap.sysfs.hardware import SysfsHardware


def record(path: str | os.PathLike[str], machine: Machine | None = None) -> None:
    """Write `machine`, by default this one, to a .tar.gz that `load` replays."""
    machine = machine or load()
    reader = machine.reader
    if not isinstance(reader, Discovery) or not isinstance(reader.hardware, SysfsHardware):
        raise FormatError(
            "hwloc XML cannot be recorded: it has no sysfs. Use it with --from as it is"
        )
    env = reader.context.env
    _ = machine.devices  # asks OpenCL, and CUDA where that is needed
    if any(pci.vendor_id == NVIDIA for pci in machine.pci):
        reader.ask("nvml", env)

    pseudonyms = Pseudonyms()
    tree = Snapshot(reader.hardware.files, pseudonyms).tree
    answers = [
        # A failure's text may hold paths. "No platform" is an answer, not a failure.
        a._replace(data=pseudonyms.json(a.data), error=a.error and a.error.partition("/")[0])
        for a in reader.answers
        if a.question != "nvml-processes" and (a.question != "opencl" or reader.settings.opencl)
    ]

    def variables(env: Mapping[str, str]) -> dict[str, str]:
        return {name: pseudonyms.device_list(value) for name, value in visibility(env).items()}

    manifest = Manifest(
        reader.source.origin,
        machine.allowed_cpus,
        frozenset(machine.allowed_nodes),
        variables(env),
        reader.inventory.withheld,
        tree.unreadable,
        {pci.address: pci.cpus for pci in machine.pci if pci.locality == "override"},
        tuple(answer._replace(env=variables(answer.env)) for answer in answers),
        reader.host_setup,
    )
    tree.add_file(MANIFEST, encode_manifest(manifest))
    tree.add_file(RECORDING_MARK, b"See ../topomap.json\n")
    write_file(os.fspath(path), write_archive(tree))
