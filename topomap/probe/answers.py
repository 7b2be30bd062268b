"""Drivers' answers as JSON, which is how they leave the child process and enter a recording."""

from typing import Any

from topomap.model.errors import printable
from topomap.model.opencl import ClDevice, ClPlatform
from topomap.probe import icd
from topomap.vendors import VENDORS

# In a shape, a tuple is a choice, a list holds its one item, and {str: X} is a table of X.
_CL_DEVICE = {
    "name": str,
    "kind": ("gpu", "accelerator", "cpu"),
    "bus": {str: [int]},
    "uuid": (str, None),
    "properties": {str: (bool, int, str, [int], [str])},
}
_PLATFORMS = [{"name": str, "vendor": str, "version": str, "devices": [_CL_DEVICE]}]


def shape_of(question: str) -> object:
    """Return the shape of the answer to a question, or None if recordings do not keep it."""
    shapes = {name: shape for vendor in VENDORS for name, shape in vendor.questions.items()}
    return {**shapes, "opencl": _PLATFORMS, "icd": icd.SHAPE}.get(question)


def conforms(value: object, shape: Any) -> bool:
    """Return whether a JSON value has a shape. Keys that the shape does not name are allowed.

    >>> conforms({"ids": [1, 2], "more": 0}, {"ids": [int]}), conforms(1, (str, None))
    (True, False)
    """
    if isinstance(shape, tuple):
        return any(conforms(value, choice) for choice in shape)
    if isinstance(shape, list):
        return isinstance(value, list) and all(conforms(item, shape[0]) for item in value)
    if isinstance(shape, dict):
        if not isinstance(value, dict):
            return False
        if str in shape:
            return all(conforms(item, shape[str]) for item in value.values())
        return all(key in value and conforms(value[key], shape[key]) for key in shape)
    return isinstance(value, shape) if isinstance(shape, type) else bool(value == shape)


def decode_platforms(data: Any) -> tuple[ClPlatform, ...]:
    """Return the platforms and devices in the JSON answer to the question "opencl"."""
    return tuple(_decode_platform(number, entry) for number, entry in enumerate(data))


def _decode_platform(number: int, entry: Any) -> ClPlatform:
    devices = enumerate(entry["devices"])
    return ClPlatform(
        name=printable(entry["name"]),
        vendor=printable(entry["vendor"]),
        version=printable(entry["version"]),
        devices=tuple(_decode_device(number, position, device) for position, device in devices),
    )


def _decode_device(platform: int, position: int, entry: Any) -> ClDevice:
    number = entry.get("index", position)  # hwloc's files can skip numbers, so they give their own.
    return ClDevice(
        selector=printable(f"opencl{platform}d{number}"),
        name=printable(entry["name"]),
        kind=entry["kind"],
        bus=entry["bus"],
        uuid=entry["uuid"],
        properties=entry["properties"],
    )
