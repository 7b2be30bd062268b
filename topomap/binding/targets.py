"""Turns what a program may give `pin()`, such as a number or a torch.device, into selectors."""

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

    from topomap.discovery.locate import SubDevice

    class TorchDevice(Protocol):
        type: str
        index: int

    OneTarget = Selector | SupportsIndex | TorchDevice
    Target = OneTarget | Sequence[OneTarget] | cl.Device | cl.CommandQueue | cl.Context | SubDevice


def selectors_for(machine: Machine, target: Any) -> list[str | Device]:
    """Return the selectors that a `Target` stands for.

    An empty list means the default, which is this rank's GPU. Raise SelectorError for an object
    that is no target.
    """
    target = plain(target)
    if isinstance(target, Device):
        return [target]
    if is_selector(target):
        return [as_text(target)]
    if hasattr(target, "__index__") and not isinstance(target, bool):
        vendor = machine.catalog.vendor or VENDORS[0]
        return [_numbered(machine, vendor, operator.index(target))]
    is_torch_device = isinstance(getattr(target, "type", None), str) and hasattr(target, "index")
    if is_torch_device:
        return _for_torch(machine, target.type, target.index)
    if type(target) in (list, tuple, range) and target:
        return [selector for item in target for selector in selectors_for(machine, item)]
    if "pyopencl" not in sys.modules:  # Then the target cannot be one of pyopencl's objects.
        raise SelectorError(f"a device is a selector such as 'cuda:0', not {target!r}")
    return [locate(target)]


def _for_torch(machine: Machine, kind: str, index: int | None) -> list[str | Device]:
    """Return the selector for `torch.device(kind, index)`, in a list.

    No index means PyTorch's current device. The list is empty if PyTorch has none yet.
    """
    vendors = [vendor for vendor in machine.inventory.vendors if vendor.torch_type == kind]
    if not vendors:
        raise SelectorError(f"a torch.device of type {kind!r} is no GPU that topomap knows")
    if index is None:
        module: Any = getattr(sys.modules.get("torch"), kind, None)
        if not module or not module.is_initialized():  # Asking must not start the runtime.
            return []
        index = module.current_device()
    vendor = _torch_vendor(machine, vendors)
    # PyTorch may leave out a GPU that its runtime numbers, so the two numbers can differ.
    in_torch = vendor.job_devices
    in_runtime = vendor.numbering.visible
    if 0 <= index < len(in_torch):
        index = in_runtime.index(in_torch[index])
    return [_numbered(machine, vendor, index)]


def _torch_vendor(machine: Machine, vendors: Sequence[Vendor]) -> Vendor:
    """Return the vendor that PyTorch means, among those that share a type of torch.device.

    PyTorch's ROCm build says "cuda" too, and is told apart by `torch.version.hip`. Where PyTorch
    does not say, the machine's own vendor is taken, or else the first.
    """
    version = getattr(sys.modules.get("torch"), "version", None)
    for vendor in vendors:
        if getattr(version, vendor.runtime, None):
            return vendor
    for vendor in vendors:
        if vendor is machine.catalog.vendor:
            return vendor
    return vendors[0]


def _numbered(machine: Machine, vendor: Vendor | type[Vendor], index: int) -> str:
    """Return the selector for a vendor's GPU of this number, such as "cuda:1".

    GPUs of no known runtime go by PCI order, as they do in TOPOMAP_DEVICE_INDEX.
    """
    if not machine.catalog.vendor and 0 <= index < len(machine.catalog.visible):
        return machine.catalog.visible[index].name
    return f"{vendor.runtime}:{index}"
