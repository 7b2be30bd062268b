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
    """One part of a device, as `subdevices` returns it. A `Workspace` takes it as a device.

    For example:

        part = topomap.subdevices("opencl:cpu", by=2)[0]
        context = pyopencl.Context([part.cl_device])
    """

    cl_device: cl.Device
    method: Method  # How the driver was asked to split the device.
    # OpenCL does not say which cores a sub-device has, or in what order domains come. So this
    # is None unless the driver split by affinity and there is only one domain that it can be.
    cpus: CpuSet | None


def subdevices(
    device: Choice = "opencl:cpu", by: str | int | Sequence[int] = "numa"
) -> list[SubDevice]:
    """Split a device, and return its parts.

    `by` is a domain ("numa", "l3" or "next"), the number of compute units in every part, or a list
    with the number in each part. Where the driver cannot split by affinity, the parts get the
    domains' sizes but not their cores.

        for part in topomap.subdevices("opencl:cpu", by="numa"):
            with topomap.Workspace(part) as space:
                ...
    """
    _, handle = choose([device])[0]
    whole: Any = handle  # pyopencl's stubs are wrong about partitioning.
    with opencl_errors(f"partition {whole.name}"):
        by = plain(by)
        if isinstance(by, str):
            return _split_by_domain(whole, by)
        if isinstance(by, int):
            part_count = whole.max_compute_units // by if by > 0 else 0
            return _split_by_counts(whole, [by] * part_count, by)
        return _split_by_counts(whole, list(by), by)


def _split_by_domain(whole: Any, by: str) -> list[SubDevice]:
    """Split a device by affinity, or if its driver cannot, into parts of the domains' sizes."""
    domain = by.strip().lower()
    if domain not in _DOMAINS:
        raise PlanError(f"a device splits by {', '.join(_DOMAINS)} or numbers, not by {by!r}")
    units = whole.max_compute_units
    groups = _cpus_by_domain(load(), domain)
    knows_domain = sum(whole.partition_affinity_domain) & _DOMAINS[domain]
    if _HOW.BY_AFFINITY_DOMAIN in whole.partition_properties and knows_domain:
        request = [_HOW.BY_AFFINITY_DOMAIN, _DOMAINS[domain]]
        parts = _ask_driver(whole, request, is_whole=len(groups) == 1)
        knows_cpus = len(parts) == len(groups) == 1 and len(groups[0]) == units
        return [SubDevice(part, "affinity", groups[0] if knows_cpus else None) for part in parts]
    total = sum(map(len, groups))
    counts = [max(1, units * len(group) // total) for group in groups]
    return _split_by_counts(whole, counts[:units], by)


def _split_by_counts(whole: Any, counts: list[int], by: object) -> list[SubDevice]:
    """Split a device into parts with these numbers of compute units. Errors quote `by`."""
    units = whole.max_compute_units
    if not counts or min(counts) < 1 or sum(counts) > units:
        raise PlanError(f"cannot split the {units} compute units of {whole.name} by {by!r}")
    is_equal_split = counts == [counts[0]] * (units // counts[0])
    method: Method
    if _HOW.EQUALLY in whole.partition_properties and is_equal_split:
        method = "equally"
        request = [_HOW.EQUALLY, counts[0]]
    elif _HOW.BY_COUNTS in whole.partition_properties:
        method = "counts"
        request = [_HOW.BY_COUNTS, *counts, _HOW.BY_COUNTS_LIST_END]
    else:
        raise PlanError(f"the driver of {whole.name} cannot split it by {by!r}")
    parts = _ask_driver(whole, request, is_whole=counts == [units])
    return [SubDevice(part, method, None) for part in parts]


def _ask_driver(whole: Any, request: Sequence[int], *, is_whole: bool) -> list[cl.Device]:
    """Return the sub-devices that the driver makes for a request.

    `is_whole` says that the only part would be the whole device. Intel's driver refuses that, so
    the device itself is returned then.
    """
    try:
        return list(whole.create_sub_devices(request))
    except cl.Error:
        if is_whole:
            return [whole]
        raise


def _cpus_by_domain(machine: Machine, domain: str) -> list[CpuSet]:
    """Return the allowed CPUs of each NUMA node or L3 cache.

    "next" means the first of nodes, L3 caches and cores that divides the allowed CPUs.
    """

    def allowed(groups: Sequence[CpuSet]) -> list[CpuSet]:
        parts = (group & machine.allowed_cpus for group in groups)
        return [cpus for cpus in parts if cpus]

    nodes = allowed([node.cpus for node in machine.numa_nodes]) or [machine.allowed_cpus]
    l3 = allowed(machine.hardware.l3) or nodes
    if domain == "next":
        return next((level for level in (nodes, l3) if len(level) > 1), allowed(machine.cores))
    return nodes if domain == "numa" else l3
