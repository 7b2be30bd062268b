"""A plan as the flags of `docker run` or `podman run`, a line for each worker."""

import shlex
from functools import partial

from topomap.model.cpuset import CpuSet
from topomap.model.device import Device
from topomap.model.errors import Notices
from topomap.placement.values import Plan
from topomap.vendors.base import Vendor


def _lines(engine: str, plan: Plan, memory: str | None, notices: Notices) -> str:
    machine, lines = plan.machine, []
    if memory not in (None, "bind"):
        notices.add(
            "left-out", f"a container's cpuset can only bind memory, so '{memory}' is not set"
        )
    for worker, env in zip(plan, plan.env, strict=True):
        gpus: dict[Vendor, list[Device]] = {}
        for device in map(machine.device, worker.devices):
            if vendor := machine.inventory.vendor_of(device):
                gpus.setdefault(vendor, []).append(device)
            elif device.kind in ("gpu", "accelerator"):
                notices.add("left-out", f"the device files of {device.name} are not known")
        flags = [f for v, own in gpus.items() for f in v.container_flags(own, engine, notices)]
        flags.append(f"--cpuset-cpus={worker.cpus}")
        if memory == "bind" and worker.memory_nodes:
            flags.append(f"--cpuset-mems={CpuSet(worker.memory_nodes)}")
        lines.append(shlex.join(flags + [f"--env={name}={value}" for name, value in env.items()]))
    return "\n".join(lines)


docker_lines, podman_lines = partial(_lines, "docker"), partial(_lines, "podman")
