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
    """The shape of an answer. None for one that recordings do not keep."""
    shapes = {name: shape for vendor in VENDORS for name, shape in vendor.questions.items()}
    return {**shapes, "opencl": _PLATFORMS, "icd": icd.SHAPE}.get(question)


def conforms(value: object, shape: Any) -> bool:
    """Whether JSON has a shape. Keys that the shape does not name are allowed."""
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
    def device(platform: int, position: int, entry: Any) -> ClDevice:
        # hwloc's files can skip numbers, so their devices carry their own.
        selector = printable(f"opencl{platform}d{entry.get('index', position)}")
        name = printable(entry["name"])
        return ClDevice(
            selector, name, entry["kind"], entry["bus"], entry["uuid"], entry["properties"]
        )

    return tuple(
        ClPlatform(
            printable(platform["name"]),
            printable(platform["vendor"]),
            printable(platform["version"]),
            tuple(device(p, d, entry) for d, entry in enumerate(platform["devices"])),
        )
        for p, platform in enumerate(data)
    )
