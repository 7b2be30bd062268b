"""Gathers what a recording holds: the kernel's files, the drivers' answers and the manifest."""

from collections.abc import Mapping

from topomap.discovery.source import RECORDING_MARK
from topomap.discovery.topology import Topology
from topomap.formats.archive import write_archive
from topomap.formats.manifest import MANIFEST, Manifest, encode_manifest
from topomap.formats.pseudonyms import Pseudonyms
from topomap.formats.snapshot import Snapshot
from topomap.model.drivers import Answer
from topomap.model.errors import FormatError
from topomap.model.network import NIC_VARIABLES
from topomap.probe.answers import shape_of
from topomap.probe.icd import without_folders
from topomap.sysfs.hardware import SysfsHardware
from topomap.sysfs.tree import MemoryTree
from topomap.vendors import visibility


def capture(machine: Topology, pseudonyms: Pseudonyms) -> bytes:
    """Return a recording of the machine, as the content of a .tar.gz."""
    if not isinstance(machine.source.hardware, SysfsHardware):
        raise FormatError(
            "hwloc's or NCCL's XML cannot be recorded: it has no sysfs. Use it with --from as it is"
        )
    _ask_drivers(machine)
    tree = Snapshot(machine.source.files, pseudonyms).tree
    answers = _answers_to_keep(machine, pseudonyms)
    _add_nic_settings(tree, machine, pseudonyms)
    vendors = machine.inventory.vendors
    manifest = Manifest(
        origin=machine.source.origin,
        allowed_cpus=machine.allowed_cpus,
        allowed_nodes=frozenset(machine.allowed_nodes),
        env=_visibility_variables(machine.env, pseudonyms),
        withheld=frozenset().union(*(vendor.withheld for vendor in vendors)),
        unreadable=tree.unreadable,
        overrides={pci.address: pci.cpus for pci in machine.pci if pci.locality == "override"},
        answers=tuple(
            answer._replace(env=_visibility_variables(answer.env, pseudonyms)) for answer in answers
        ),
        setup=machine.drivers.host_setup,
        switches=machine.hints.switches,
        nic_env=_users_nic_variables(machine.env, pseudonyms),
        priority=machine.hints.given.priority,
    )
    tree.add_file(MANIFEST, encode_manifest(manifest))
    tree.add_file(RECORDING_MARK, b"See ../topomap.json\n")
    return write_archive(tree)


def _ask_drivers(machine: Topology) -> None:
    """Put every question to the drivers now, since a recording cannot ask them later."""
    _ = machine.devices  # Listing the devices asks OpenCL, and a runtime where that is needed.
    for vendor in machine.inventory.vendors:
        if vendor.units:
            vendor.ask_for_recording()


def _answers_to_keep(machine: Topology, pseudonyms: Pseudonyms) -> list[Answer]:
    """Return the drivers' answers that recordings keep, without this host's names and paths."""
    left_out = ("icd",) if machine.source.opencl else ("icd", "opencl")
    answers = []
    for answer in machine.drivers.answers:
        if shape_of(answer.question) and answer.question not in left_out:
            # A failure's text may hold paths. "No platform" is an answer, not a failure.
            error = answer.error and answer.error.partition("/")[0]
            answers.append(answer._replace(data=pseudonyms.json(answer.data), error=error))
    if faults := machine.drivers.icd_faults:
        answers.append(Answer("icd", {}, [without_folders(fault) for fault in faults]))
    return answers


def _add_nic_settings(tree: MemoryTree, machine: Topology, pseudonyms: Pseudonyms) -> None:
    """Write each library's choice of NICs to its system-wide file, whichever file it came from."""
    for name, system_file in NIC_VARIABLES.items():
        if setting := machine.hints.settings.get(name):
            path = system_file.removeprefix("/")
            line = f"{name}={pseudonyms.text(setting.as_read or setting.value)}\n".encode()
            tree.add_file(path, tree.files.get(path, b"") + line)


def _visibility_variables(env: Mapping[str, str], pseudonyms: Pseudonyms) -> dict[str, str]:
    return {name: pseudonyms.device_list(value) for name, value in visibility(env).items()}


def _users_nic_variables(env: Mapping[str, str], pseudonyms: Pseudonyms) -> dict[str, str]:
    """Return the variables that choose NICs, unless `--nic` set them and the user did not."""
    if "TOPOMAP_NIC" in env:
        return {}
    return {name: pseudonyms.text(env[name]) for name in NIC_VARIABLES if name in env}
