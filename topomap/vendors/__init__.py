"""All that is particular to a maker of GPUs: one module or folder each, and the list of them."""

from collections.abc import Mapping

from topomap.sysfs.files import Files
from topomap.vendors.accelerators import SELECTING_VARIABLES
from topomap.vendors.amd import Amd
from topomap.vendors.base import Vendor
from topomap.vendors.intel import Intel
from topomap.vendors.nvidia import Nvidia

# By default, a job uses the first of these that has a GPU it may open.
VENDORS: list[type[Vendor]] = [Nvidia, Amd, Intel]


def vendor_with_id(pci_id: int | None) -> type[Vendor] | None:
    return next((vendor for vendor in VENDORS if vendor.pci_id == pci_id), None)


def visibility_variables() -> list[str]:
    """Return the names of the variables that choose and order GPUs."""
    names = [name for vendor in VENDORS for name in (*vendor.device_lists, *vendor.other_variables)]
    return [*names, *SELECTING_VARIABLES]


def visibility(env: Mapping[str, str]) -> dict[str, str]:
    """Return the variables in `env` that choose and order GPUs, with their values."""
    return {name: env[name] for name in visibility_variables() if name in env}


def gpu_memory_nodes(files: Files) -> set[int]:
    """Return the ids of the NUMA nodes that are any vendor's GPU memory."""
    return {node for vendor in VENDORS for node in vendor.memory_nodes(files)}
