"""Find the cores, memory and NIC near each GPU, and pin workers to them.

The names in `__all__`, and `topomap.testing`, are the public interface. They are imported on
first use, so that `import topomap` costs next to nothing.
"""

import importlib
from typing import TYPE_CHECKING

from topomap.model.forks import restart_imports_after_fork

__version__ = "0.3.0"

restart_imports_after_fork()

if TYPE_CHECKING:
    from topomap.binding.follow import follow
    from topomap.binding.observe import current_binding, current_placement
    from topomap.binding.pages import host_array, memory_location, move_memory
    from topomap.binding.pin import pin, pinned
    from topomap.compute.choice import cl_device
    from topomap.compute.subdevices import SubDevice, subdevices
    from topomap.compute.workspace import Workspace
    from topomap.decision.plan import plan
    from topomap.discovery.load import load
    from topomap.discovery.locate import locate
    from topomap.discovery.machine import Machine
    from topomap.discovery.recording import record
    from topomap.health.fleet import diff
    from topomap.health.watch import Event, watch
    from topomap.launch.picked import claim
    from topomap.launch.pool import WorkerPool
    from topomap.model.address import PciAddress
    from topomap.model.cpuset import CpuSet
    from topomap.model.device import Device
    from topomap.model.errors import (
        BindError,
        BuildError,
        FormatError,
        OpenCLError,
        ParseError,
        PlanError,
        SelectorError,
        TopomapError,
        TopomapWarning,
    )
    from topomap.model.parts import Cache, Locality, NumaNode
    from topomap.placement.options import Policy
    from topomap.placement.values import Fit, Placement, Plan
    from topomap.trials.trial import trial
    from topomap.views.svg.picture import svg

_HOMES = {
    "binding.pin": "pin pinned",
    "binding.follow": "follow",
    "launch.picked": "claim",
    "launch.pool": "WorkerPool",
    "binding.observe": "current_binding current_placement",
    "binding.pages": "host_array memory_location move_memory",
    "compute.choice": "cl_device",
    "compute.subdevices": "SubDevice subdevices",
    "compute.workspace": "Workspace",
    "discovery.load": "load",
    "discovery.locate": "locate",
    "discovery.recording": "record",
    "health.fleet": "diff",
    "health.watch": "Event watch",
    "model.address": "PciAddress",
    "model.cpuset": "CpuSet",
    "model.device": "Device",
    "model.errors": "BindError BuildError FormatError OpenCLError ParseError PlanError "
    "SelectorError TopomapError TopomapWarning",
    "discovery.machine": "Machine",
    "model.parts": "Cache Locality NumaNode",
    "placement.options": "Policy",
    "decision.plan": "plan",
    "placement.values": "Fit Placement Plan",
    "trials.trial": "trial",
    "views.svg.picture": "svg",
}

__all__ = [
    "BindError", "BuildError", "Cache", "CpuSet", "Device", "Event", "Fit", "FormatError",
    "Locality", "Machine", "NumaNode", "OpenCLError", "ParseError", "PciAddress", "Placement",
    "Plan", "PlanError", "Policy", "SelectorError", "SubDevice", "TopomapError", "TopomapWarning",
    "WorkerPool", "Workspace", "cl_device", "claim", "current_binding", "current_placement", "diff",
    "follow", "host_array", "load", "locate", "memory_location", "move_memory", "pin", "pinned",
    "plan", "record", "subdevices", "svg", "trial", "watch",
]  # fmt: skip

if not TYPE_CHECKING:  # so that type checkers still report a misspelt name

    def __getattr__(name: str) -> object:
        for home, names in _HOMES.items():
            if name in names.split():
                return getattr(importlib.import_module(f"topomap.{home}"), name)
        raise AttributeError(f"module 'topomap' has no attribute '{name}'")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
