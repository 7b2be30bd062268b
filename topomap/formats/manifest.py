"""topomap.json: what a recording knows beyond its files."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from topomap.model.address import PciAddress
from topomap.model.cpuset import CpuSet
from topomap.model.drivers import Answer, HostSetup, Slot
from topomap.model.errors import FormatError, ParseError
from topomap.model.network import NIC_VARIABLES
from topomap.probe.answers import conforms, shape_of
from topomap.vendors import visibility

MANIFEST = "topomap.json"
FORMAT = 1

# The shape of each of the document's values, in the notation of `conforms`.
_SHAPE = {
    "origin": str,
    "allowed_cpus": (str, None),
    "allowed_nodes": ([int], None),
    "env": {str: str},
    "withheld": ([{"pci": str, "partition": (int, None)}], None),
    "unreadable": {str: int},
    "overrides": {str: str},
    "switches": {str: [int]},
    "nic_env": {str: str},
    "priority_cores": str,
    "answers": [{"question": str, "env": {str: str}, "data": object, "error": (str, None)}],
    "setup": {
        "opencl_installed": [str],
        "opencl_registered": [str],
        "opencl_named": [str],
        "memory_policy_error": (str, None),
    },
}


class Manifest(NamedTuple):
    """What the recorded process could see and use, and what its drivers answered."""

    origin: str  # live | converted | built
    allowed_cpus: CpuSet | None = None
    allowed_nodes: frozenset[int] | None = None
    env: Mapping[str, str] = {}
    withheld: frozenset[Slot] | None = None  # None: go by the files
    unreadable: Mapping[str, int] = {}  # the errno that reading each of these paths gave
    overrides: Mapping[PciAddress, CpuSet] = {}
    answers: tuple[Answer, ...] = ()
    setup: HostSetup = HostSetup()
    switches: Mapping[PciAddress, tuple[int, ...]] = {}  # from a cloud's file
    nic_env: Mapping[str, str] = {}
    priority: CpuSet = CpuSet()  # from an override file


def encode_manifest(manifest: Manifest) -> bytes:
    """Return the contents of topomap.json."""
    cpus = manifest.allowed_cpus
    nodes = manifest.allowed_nodes
    document = {
        "format": FORMAT,
        "origin": manifest.origin,
        "allowed_cpus": None if cpus is None else str(cpus),
        "allowed_nodes": None if nodes is None else sorted(nodes),
        "env": manifest.env,
        "withheld": _encode_slots(manifest.withheld),
        "unreadable": manifest.unreadable,
        "overrides": {str(address): str(near) for address, near in manifest.overrides.items()},
        "answers": [answer._asdict() for answer in manifest.answers],
        "setup": manifest.setup._asdict(),
    }
    optional = {
        "switches": {str(address): numbers for address, numbers in manifest.switches.items()},
        "nic_env": manifest.nic_env,
        "priority_cores": str(manifest.priority),
    }
    document |= {key: value for key, value in optional.items() if value}
    return (json.dumps(document, indent=1) + "\n").encode()


def _encode_slots(slots: frozenset[Slot] | None) -> list[dict[str, object]] | None:
    if slots is None:
        return None
    in_order = sorted(slots, key=lambda slot: (slot.address, str(slot.partition)))
    return [{"pci": str(slot.address), "partition": slot.partition} for slot in in_order]


def decode_manifest(data: bytes) -> Manifest:
    """Return the manifest in topomap.json's contents. Raises FormatError if it is not valid."""
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"its {MANIFEST} is not JSON: {error}") from None
    if not conforms(document, {"format": int}):
        raise FormatError(f"its {MANIFEST} states no format version")
    if document["format"] != FORMAT:
        raise FormatError(
            f"it has format {document['format']}, and this topomap reads format {FORMAT}; "
            "upgrade topomap"
        )
    optional = {"switches": {}, "nic_env": {}, "priority_cores": ""}
    document = optional | document
    for key, shape in _SHAPE.items():
        if not conforms(document, {key: shape}):
            raise FormatError(f"its {MANIFEST} has a missing or malformed '{key}'")
    try:
        return _decode(document)
    except ParseError as error:
        raise FormatError(f"in its {MANIFEST}, {error}") from None


def _decode(document: Any) -> Manifest:
    """Return the manifest in a document of the right shape. Raises ParseError for a bad value."""
    answers = tuple(map(_decode_answer, document["answers"]))
    for answer in answers:
        if not answer.error and not conforms(answer.data, shape_of(answer.question) or object):
            raise ParseError(f"the answer from {answer.question} is malformed")
    if not all(0 < code < 4096 for code in document["unreadable"].values()):
        raise ParseError("'unreadable' holds a number that is no errno")
    switches = document["switches"]
    if not all(0 <= number < 1 << 20 for above in switches.values() for number in above):
        raise ParseError("'switches' holds a number that is out of range")
    setup = _decode_setup(document["setup"])
    cpus = document["allowed_cpus"]
    nodes = document["allowed_nodes"]
    return Manifest(
        origin=document["origin"],
        allowed_cpus=None if cpus is None else CpuSet(cpus),
        allowed_nodes=None if nodes is None else frozenset(nodes),
        env=visibility(document["env"]),
        withheld=_decode_slots(document["withheld"]),
        unreadable=document["unreadable"],
        overrides={
            PciAddress(address): CpuSet(text) for address, text in document["overrides"].items()
        },
        answers=answers,
        setup=setup,
        switches={PciAddress(address): tuple(above) for address, above in switches.items()},
        nic_env={
            name: value for name, value in document["nic_env"].items() if name in NIC_VARIABLES
        },
        priority=CpuSet(document["priority_cores"]),
    )


def _decode_slots(entries: Any) -> frozenset[Slot] | None:
    if entries is None:
        return None
    return frozenset(Slot(PciAddress(entry["pci"]), entry["partition"]) for entry in entries)


def _decode_setup(setup: Any) -> HostSetup:
    closed_files = setup.get("closed_files", {})  # This key may be absent.
    if not conforms(closed_files, {str: str}):
        raise ParseError("'closed_files' is malformed")
    refusal = setup["memory_policy_error"]
    # Release 0.1.0 also noted a kernel that has no policies at all.
    if refusal == "Function not implemented":
        refusal = None
    return HostSetup(
        opencl_installed=tuple(setup["opencl_installed"]),
        opencl_registered=tuple(setup["opencl_registered"]),
        opencl_named=tuple(setup["opencl_named"]),
        memory_policy_error=refusal,
        closed_files=closed_files,
    )


def _decode_answer(entry: Any) -> Answer:
    # Release 0.1.0 wrote no "crashed", and began the error for a crash or a hang in this way.
    crashed = entry.get("crashed", (entry["error"] or "").startswith("a driver"))
    return Answer(
        question=entry["question"],
        env=entry["env"],
        data=entry["data"],
        error=entry["error"],
        crashed=bool(crashed),
    )
