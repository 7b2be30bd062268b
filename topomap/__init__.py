"""Find the cores, memory and NIC near each GPU, and pin workers to them.

At the top of a worker's script:

    import topomap

    placement = topomap.pin()  # moves this process to the cores near its GPU
    print(placement.cpus, placement.reason)

To look without changing anything, here at a built server with 8 GPUs (`load()` reads this machine):

>>> import topomap
>>> machine = topomap.load("example")
>>> print(machine.device("gpu:5").cpus)  # the CPUs near a GPU
64-127,192-255
>>> print(topomap.plan(machine)[5].cpus)  # the part of them that its worker would get
80-95,208-223

The names in `__all__`, and `topomap.testing`, are the public interface. Each name is imported on
first use, so that `import topomap` costs next to nothing.
"""

import importlib
from typing import TYPE_CHECKING

from topomap.model.forks import restart_imports_after_fork

__version__ = "0.4.0"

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

# The module that defines each public name. A new name goes here, in `__all__`, and in the imports
# above, since type checkers and editors read only those two.
_MODULE_OF = {
    "follow": "topomap.binding.follow",
    "current_binding": "topomap.binding.observe",
    "current_placement": "topomap.binding.observe",
    "host_array": "topomap.binding.pages",
    "memory_location": "topomap.binding.pages",
    "move_memory": "topomap.binding.pages",
    "pin": "topomap.binding.pin",
    "pinned": "topomap.binding.pin",
    "cl_device": "topomap.compute.choice",
    "SubDevice": "topomap.compute.subdevices",
    "subdevices": "topomap.compute.subdevices",
    "Workspace": "topomap.compute.workspace",
    "plan": "topomap.decision.plan",
    "load": "topomap.discovery.load",
    "locate": "topomap.discovery.locate",
    "Machine": "topomap.discovery.machine",
    "record": "topomap.discovery.recording",
    "diff": "topomap.health.fleet",
    "Event": "topomap.health.watch",
    "watch": "topomap.health.watch",
    "claim": "topomap.launch.picked",
    "WorkerPool": "topomap.launch.pool",
    "PciAddress": "topomap.model.address",
    "CpuSet": "topomap.model.cpuset",
    "Device": "topomap.model.device",
    "BindError": "topomap.model.errors",
    "BuildError": "topomap.model.errors",
    "FormatError": "topomap.model.errors",
    "OpenCLError": "topomap.model.errors",
    "ParseError": "topomap.model.errors",
    "PlanError": "topomap.model.errors",
    "SelectorError": "topomap.model.errors",
    "TopomapError": "topomap.model.errors",
    "TopomapWarning": "topomap.model.errors",
    "Cache": "topomap.model.parts",
    "Locality": "topomap.model.parts",
    "NumaNode": "topomap.model.parts",
    "Policy": "topomap.placement.options",
    "Fit": "topomap.placement.values",
    "Placement": "topomap.placement.values",
    "Plan": "topomap.placement.values",
    "trial": "topomap.trials.trial",
    "svg": "topomap.views.svg.picture",
}

__all__ = [
    "BindError", "BuildError", "Cache", "CpuSet", "Device", "Event", "Fit", "FormatError",
    "Locality", "Machine", "NumaNode", "OpenCLError", "ParseError", "PciAddress", "Placement",
    "Plan", "PlanError", "Policy", "SelectorError", "SubDevice", "TopomapError", "TopomapWarning",
    "WorkerPool", "Workspace", "cl_device", "claim", "current_binding", "current_placement", "diff",
    "follow", "host_array", "load", "locate", "memory_location", "move_memory", "pin", "pinned",
    "plan", "record", "subdevices", "svg", "trial", "watch",
]  # fmt: skip

if not TYPE_CHECKING:  # A type checker that saw `__getattr__` would accept a misspelt name.

    def __getattr__(name: str) -> object:
        """Return a public name, and import its module if this is the first use."""
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'topomap' has no attribute '{name}'")
        return getattr(importlib.import_module(_MODULE_OF[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
