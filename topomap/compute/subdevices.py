"""Splits a CPU device into sub-devices."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import pyopencl as cl

from topomap.compute.choice import Choice, choose
from topomap.compute.errors import opencl_errors
from topomap.discovery.load import load
from topomap.discovery.machine import Machine
from topomap.model.arguments import plain
from topomap.model.cpuset import CpuSet
from topomap.model.errors import PlanError

Method = Literal["affinity", "equally", "counts"]
_HOW = cl.device_partition_property
_DOMAINS = {
    "numa": cl.device_affinity_domain.NUMA,
    "l3": cl.device_affinity_domain.L3_CACHE,
    "next": cl.device_affinity_domain.NEXT_PARTITIONABLE,
}


class SubDevice(NamedTuple):
    cl_device: cl.Device
    method: Method
    # OpenCL does not say which cores a sub-device has, or in what order domains come. So this
    # is None unless the driver split by affinity and there is only one domain that it can be.
    cpus: CpuSet | None


def subdevices(
    device: Choice = "opencl:cpu", by: str | int | Sequence[int] = "numa"
) -> list[SubDevice]:
    """Split a device by "numa", "l3" or "next"; into parts of N compute units; or by counts.

    Where the driver cannot split by affinity, the parts get the domains' sizes but not their cores.
    """
    whole: Any = choose([device])[0][1]  # pyopencl's stubs are wrong about partitioning
    with opencl_errors(f"partition {whole.name}"):
        ways, units = whole.partition_properties, whole.max_compute_units
        if isinstance(by := plain(by), str):
            if (domain := by.strip().lower()) not in _DOMAINS:
                raise PlanError(
                    f"a device splits by {', '.join(_DOMAINS)} or numbers, not by {by!r}"
                )
            groups = _groups(load(), domain)
            offered = sum(whole.partition_affinity_domain) & _DOMAINS[domain]
            if _HOW.BY_AFFINITY_DOMAIN in ways and offered:
                parts = _split(whole, [_HOW.BY_AFFINITY_DOMAIN, _DOMAINS[domain]], len(groups) == 1)
                known = len(parts) == len(groups) == 1 and len(groups[0]) == units
                return [SubDevice(part, "affinity", groups[0] if known else None) for part in parts]
            total = sum(map(len, groups))
            counts = [max(1, units * len(group) // total) for group in groups][:units]
        elif isinstance(by, int):
            counts = [by] * (units // by) if by > 0 else []
        else:
            counts = list(by)
        if not counts or min(counts) < 1 or sum(counts) > units:
            raise PlanError(f"cannot split the {units} compute units of {whole.name} by {by!r}")
        method: Method
        is_whole = counts == [units]
        if _HOW.EQUALLY in ways and counts == [counts[0]] * (units // counts[0]):
            parts, method = _split(whole, [_HOW.EQUALLY, counts[0]], is_whole), "equally"
        elif _HOW.BY_COUNTS in ways:
            request = [_HOW.BY_COUNTS, *counts, _HOW.BY_COUNTS_LIST_END]
            parts, method = _split(whole, request, is_whole), "counts"
        else:
            raise PlanError(f"the driver of {whole.name} cannot split it by {by!r}")
    return [SubDevice(part, method, None) for part in parts]


def _split(whole: Any, request: list[int], is_whole: bool) -> list[cl.Device]:
    """`is_whole` says that the one part would be the whole device, which Intel's driver refuses."""
    try:
        return list(whole.create_sub_devices(request))
    except cl.Error:
        if is_whole:
            return [whole]
        raise


def _groups(machine: Machine, domain: str) -> list[CpuSet]:
    def allowed(groups: Sequence[CpuSet]) -> list[CpuSet]:
        return [cpus for group in groups if (cpus := group & machine.allowed_cpus)]

    nodes = allowed([node.cpus for node in machine.numa_nodes]) or [machine.allowed_cpus]
    l3 = allowed(machine.hardware.l3) or nodes
    if domain == "next":
        return next((level for level in (nodes, l3) if len(level) > 1), allowed(machine.cores))
    return nodes if domain == "numa" else l3
