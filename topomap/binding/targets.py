"""What a program may give `pin()`, besides a selector."""

from __future__ import annotations

import operator
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol, SupportsIndex

from topomap.discovery.locate import locate
from topomap.discovery.machine import Machine
from topomap.model.arguments import Selector, as_text, is_selector, plain
from topomap.model.device import Device
from topomap.model.errors import SelectorError
from topomap.vendors import VENDORS
from topomap.vendors.base import Vendor

if TYPE_CHECKING:
    import pyopencl as cl

    from topomap.compute.subdevices import SubDevice

    class TorchDevice(Protocol):
        type: str
        index: int

    One = Selector | SupportsIndex | TorchDevice
    Target = One | Sequence[One] | cl.Device | cl.CommandQueue | cl.Context | SubDevice


def selectors_for(machine: Machine, target: Any) -> list[str | Device]:
    """Empty for the default: this rank's GPU."""
    if is_selector(target := plain(target)):
        return [target if isinstance(target, Device) else as_text(target)]
    if hasattr(target, "__index__") and not isinstance(target, bool):
        return [_numbered(machine, machine.catalog.vendor or VENDORS[0], operator.index(target))]
    if isinstance(getattr(target, "type", None), str) and hasattr(target, "index"):
        return _for_torch(machine, target.type, target.index)
    if type(target) in (list, tuple, range) and target:
        return [selector for each in target for selector in selectors_for(machine, each)]
    if "pyopencl" not in sys.modules:
        raise SelectorError(f"a device is a selector such as 'cuda:0', not {target!r}")
    return [locate(target)]


def _for_torch(machine: Machine, kind: str, index: int | None) -> list[str | Device]:
    vendors = [vendor for vendor in machine.inventory.vendors if vendor.torch_type == kind]
    if not vendors:
        raise SelectorError(f"a torch.device of type {kind!r} is no GPU that topomap knows")
    torch = sys.modules.get("torch")
    if index is None:  # the current device; asking for it must not start the runtime
        module: Any = getattr(torch, kind, None)
        if not (module and module.is_initialized()):
            return []
        index = module.current_device()
    # PyTorch's ROCm build says "cuda" too, and tells by torch.version.hip.
    built = [v for v in vendors if getattr(getattr(torch, "version", None), v.runtime, None)]
    vendor = next(iter(built or [v for v in vendors if v is machine.catalog.vendor] or vendors))
    listed, numbered = vendor.job_devices, vendor.numbering.visible
    if 0 <= index < len(listed):  # PyTorch may leave out a GPU that its runtime numbers.
        index = numbered.index(listed[index])
    return [_numbered(machine, vendor, index)]


def _numbered(machine: Machine, vendor: Vendor | type[Vendor], index: int) -> str:
    """GPUs of no known runtime go by PCI order, as they do in TOPOMAP_DEVICE_INDEX."""
    if not machine.catalog.vendor and 0 <= index < len(machine.catalog.visible):
        return machine.catalog.visible[index].name
    return f"{vendor.runtime}:{index}"
