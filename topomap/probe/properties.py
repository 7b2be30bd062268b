"""Every property that pyopencl can ask of a device, as JSON. Constants are spelt as in OpenCL."""

import re
from collections.abc import Callable
from typing import Any

import pyopencl as cl

from topomap.model.opencl import Property

# These queries are not asked, since their answers are objects or say nothing of the hardware.
_OBJECTS = ("PLATFORM", "PARENT_DEVICE", "REFERENCE_COUNT", "TOPOLOGY_AMD")
# This matches the names of the properties that are true or false.
_BOOLEAN = (
    r".*(_SUPPORT|_SUPPORTED_AMD|AVAILABLE|_FORWARD_PROGRESS|_USER_SYNC)|ENDIAN_LITTLE"
    r"|HOST_UNIFIED_MEMORY|(GPU_OVERLAP|INTEGRATED_MEMORY|KERNEL_EXEC_TIMEOUT)_NV"
)


def _flags(prefix: str, names: str) -> Callable[[int], list[str]]:
    """Return a function that names a bit field's set bits. `names` starts with the lowest bit's."""

    def convert(bits: int) -> list[str]:
        return [prefix + name for bit, name in enumerate(names.split()) if bits & (1 << bit)]

    return convert


def _partitions(values: list[int]) -> list[str]:
    """Return the names of the ways of partitioning a device that are among `values`."""
    names = {0x1086: "EQUALLY", 0x1087: "BY_COUNTS", 0x1088: "BY_AFFINITY_DOMAIN"}
    return [f"CL_DEVICE_PARTITION_{names[value]}" for value in values if value in names]


_TYPES = _flags("CL_DEVICE_TYPE_", "DEFAULT CPU GPU ACCELERATOR CUSTOM")
_DOMAINS = _flags(
    "CL_DEVICE_AFFINITY_DOMAIN_", "NUMA L4_CACHE L3_CACHE L2_CACHE L1_CACHE NEXT_PARTITIONABLE"
)
_CACHE_TYPES = {1: "CL_READ_ONLY_CACHE", 2: "CL_READ_WRITE_CACHE"}
# How to convert each property whose name matches a pattern. The first pattern that matches counts.
_CONVERSIONS: dict[str, Callable[[Any], Property]] = {
    _BOOLEAN: bool,
    "TYPE": lambda bits: " | ".join(_TYPES(bits)),
    "LOCAL_MEM_TYPE": lambda value: {1: "CL_LOCAL", 2: "CL_GLOBAL"}.get(value, "CL_NONE"),
    "GLOBAL_MEM_CACHE_TYPE": lambda value: _CACHE_TYPES.get(value, "CL_NONE"),
    "QUEUE.*_PROPERTIES": _flags("CL_QUEUE_", "OUT_OF_ORDER_EXEC_MODE_ENABLE PROFILING_ENABLE"),
    "PARTITION_(PROPERTIES|TYPE)": _partitions,
    "PARTITION_AFFINITY_DOMAIN": lambda values: _DOMAINS(sum(values)),
    ".*_FP_CONFIG": _flags(
        "CL_FP_",
        "DENORM INF_NAN ROUND_TO_NEAREST ROUND_TO_ZERO ROUND_TO_INF FMA SOFT_FLOAT "
        "CORRECTLY_ROUNDED_DIVIDE_SQRT",
    ),
    "EXECUTION_CAPABILITIES": _flags("CL_EXEC_", "KERNEL NATIVE_KERNEL"),
    "SVM_CAPABILITIES": _flags(
        "CL_DEVICE_SVM_", "COARSE_GRAIN_BUFFER FINE_GRAIN_BUFFER FINE_GRAIN_SYSTEM ATOMICS"
    ),
    "ATOMIC_.*_CAPABILITIES": _flags(
        "CL_DEVICE_ATOMIC_",
        "ORDER_RELAXED ORDER_ACQ_REL ORDER_SEQ_CST SCOPE_WORK_ITEM SCOPE_WORK_GROUP SCOPE_DEVICE "
        "SCOPE_ALL_DEVICES",
    ),
    "DEVICE_ENQUEUE_CAPABILITIES": _flags("CL_DEVICE_QUEUE_", "SUPPORTED REPLACEABLE_DEFAULT"),
    ".*_WITH_VERSION|OPENCL_C_(ALL_VERSIONS|FEATURES)": lambda entries: [
        f"{entry.name}:{entry.version:#x}" for entry in entries
    ],
}


def queries() -> dict[str, int]:
    """Return the number of each query to ask of a device, by pyopencl's name for it."""
    names = (name for name in dir(cl.device_info) if name.isupper() and name not in _OBJECTS)
    return {name: getattr(cl.device_info, name) for name in names}


def as_property(name: str, value: Any) -> tuple[str, Property]:
    """Return OpenCL's name for one of pyopencl's queries, and its answer as a JSON value."""
    key = f"CL_{name}" if name == "DRIVER_VERSION" else f"CL_DEVICE_{name}"
    for pattern, convert in _CONVERSIONS.items():
        if re.fullmatch(pattern, name):
            return key, convert(value)
    if isinstance(value, list | tuple):
        return key, [int(item) for item in value]
    return key, value if isinstance(value, int) else str(value)
