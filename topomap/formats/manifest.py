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
    cpus, nodes, withheld = manifest.allowed_cpus, manifest.allowed_nodes, manifest.withheld
    slots = sorted(withheld or (), key=lambda slot: (slot.address, str(slot.partition)))
    document = {
        "format": FORMAT,
        "origin": manifest.origin,
        "allowed_cpus": None if cpus is None else str(cpus),
        "allowed_nodes": None if nodes is None else sorted(nodes),
        "env": manifest.env,
        "withheld": None
        if withheld is None
        else [{"pci": str(slot.address), "partition": slot.partition} for slot in slots],
        "unreadable": manifest.unreadable,
        "overrides": {str(address): str(cpus) for address, cpus in manifest.overrides.items()},
        "answers": [answer._asdict() for answer in manifest.answers],
        "setup": manifest.setup._asdict(),
    }
    switches = {str(address): numbers for address, numbers in manifest.switches.items()}
    rare = {
        "switches": switches,
        "nic_env": manifest.nic_env,
        "priority_cores": str(manifest.priority),
    }
    document |= {key: value for key, value in rare.items() if value}
    return (json.dumps(document, indent=1) + "\n").encode()


def decode_manifest(data: bytes) -> Manifest:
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
    document = {"switches": {}, "nic_env": {}, "priority_cores": ""} | document  # may be absent
    for key, shape in _SHAPE.items():
        if not conforms(document, {key: shape}):
            raise FormatError(f"its {MANIFEST} has a missing or malformed '{key}'")
    try:
        return _decode(document)
    except ParseError as error:
        raise FormatError(f"in its {MANIFEST}, {error}") from None


def _decode(document: Any) -> Manifest:
    answers = tuple(map(_decode_answer, document["answers"]))
    for answer in answers:
        if not answer.error and not conforms(answer.data, shape_of(answer.question) or object):
            raise ParseError(f"the answer from {answer.question} is malformed")
    if not all(0 < code < 4096 for code in document["unreadable"].values()):
        raise ParseError("'unreadable' holds a number that is no errno")
    if not all(0 <= n < 1 << 20 for above in document["switches"].values() for n in above):
        raise ParseError("'switches' holds a number that is out of range")
    cpus, nodes, withheld = (document[k] for k in ("allowed_cpus", "allowed_nodes", "withheld"))
    setup, refusal = document["setup"], document["setup"]["memory_policy_error"]
    if not conforms(closed := setup.get("closed_files", {}), {str: str}):  # It may be absent.
        raise ParseError("'closed_files' is malformed")
    return Manifest(
        document["origin"],
        None if cpus is None else CpuSet(cpus),
        None if nodes is None else frozenset(nodes),
        visibility(document["env"]),
        None
        if withheld is None
        else frozenset(Slot(PciAddress(w["pci"]), w["partition"]) for w in withheld),
        document["unreadable"],
        {PciAddress(address): CpuSet(text) for address, text in document["overrides"].items()},
        answers,
        HostSetup(
            tuple(setup["opencl_installed"]),
            tuple(setup["opencl_registered"]),
            tuple(setup["opencl_named"]),
            # Release 0.1.0 also noted a kernel that has no policies at all.
            None if refusal == "Function not implemented" else refusal,
            closed,
        ),
        {PciAddress(address): tuple(above) for address, above in document["switches"].items()},
        {name: value for name, value in document["nic_env"].items() if name in NIC_VARIABLES},
        CpuSet(document["priority_cores"]),
    )


def _decode_answer(entry: Any) -> Answer:
    # Release 0.1.0 wrote no "crashed", and began the error for a crash or a hang in this way.
    crashed = entry.get("crashed", (entry["error"] or "").startswith("a driver"))
    return Answer(entry["question"], entry["env"], entry["data"], entry["error"], bool(crashed))
