"""A plan as the flags of `docker run` or `podman run`, a line for each worker."""

import shlex
from collections.abc import Iterable

from topomap.discovery.machine import Machine
from topomap.model.cpuset import CpuSet
from topomap.model.device import Device
from topomap.model.errors import Notices
from topomap.placement.values import Plan
from topomap.vendors.base import Vendor


def docker_lines(plan: Plan, memory: str | None, notices: Notices) -> str:
    """Return a line of flags for `docker run` for each worker."""
    return _lines("docker", plan, memory, notices)


def podman_lines(plan: Plan, memory: str | None, notices: Notices) -> str:
    """Return a line of flags for `podman run` for each worker."""
    return _lines("podman", plan, memory, notices)


def _lines(engine: str, plan: Plan, memory: str | None, notices: Notices) -> str:
    if memory not in (None, "bind"):
        notices.add(
            "left-out", f"a container's cpuset can only bind memory, so '{memory}' is not set"
        )
    lines = []
    for worker, env in zip(plan, plan.env, strict=True):
        flags = _device_flags(engine, plan.machine, worker.devices, notices)
        flags.append(f"--cpuset-cpus={worker.cpus}")
        if memory == "bind" and worker.memory_nodes:
            flags.append(f"--cpuset-mems={CpuSet(worker.memory_nodes)}")
        flags += [f"--env={name}={value}" for name, value in env.items()]
        lines.append(shlex.join(flags))
    return "\n".join(lines)


def _device_flags(
    engine: str, machine: Machine, names: Iterable[str], notices: Notices
) -> list[str]:
    """Return the flags that let a container use these devices."""
    by_vendor: dict[Vendor, list[Device]] = {}
    for device in map(machine.device, names):
        if vendor := machine.inventory.vendor_of(device):
            by_vendor.setdefault(vendor, []).append(device)
        elif device.kind in ("gpu", "accelerator"):
            notices.add("left-out", f"the device files of {device.name} are not known")
    flags: list[str] = []
    for vendor, gpus in by_vendor.items():
        flags += vendor.container_flags(gpus, engine, notices)
    return flags
