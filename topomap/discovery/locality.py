"""Checks an override file against the machine, and turns it into CPUs for each address."""

from collections.abc import Callable, Sequence

from topomap.formats.overrides import Override
from topomap.model.address import PciAddress
from topomap.model.cpuset import CpuSet
from topomap.model.device import Device
from topomap.model.errors import (
    AmbiguousSelectorError,
    FormatError,
    Notices,
    SelectorError,
    listing,
)
from topomap.model.hardware import Hardware
from topomap.model.parts import cpus_near


def apply_overrides(
    path: str,
    overrides: Sequence[Override],
    select: Callable[[str], Device],
    hardware: Hardware,
    notices: Notices,
) -> dict[PciAddress, CpuSet]:
    """Return the CPUs that the file at `path` puts near each address, and warn of any conflict.

    `select` looks a name up on the machine as it is without any override.
    """
    placed: dict[PciAddress, CpuSet] = {}
    by_root: dict[PciAddress, CpuSet] = {}
    missing = []
    contradicted = []
    for override in overrides:
        try:
            device = select(override.selector)
        except AmbiguousSelectorError as error:
            raise FormatError(f"{path}: {error}") from None
        except SelectorError:
            device = None
        if device and device.name.startswith("pci"):  # A root complex stands for all below it.
            below = [
                d for d in map(hardware.pci_device, hardware.pci_classes) if d.root == device.name
            ]
            if cpus := _cpus(override, hardware, path, notices):
                by_root |= {top.address: cpus for top in below if not top.parent}
                if not cpus <= device.cpus:
                    contradicted.append(f"{device.name} (CPUs {cpus}, not {device.cpus})")
        elif not device or not device.pci:
            missing.append(override.selector)
        elif cpus := _cpus(override, hardware, path, notices):
            if placed.setdefault(device.pci, cpus) != cpus:
                raise FormatError(f"{path} puts {device.pci} in two places")
            # Narrowing what firmware says is no contradiction.
            if not cpus <= device.cpus:
                contradicted.append(f"{device.pci} (CPUs {cpus}, not {device.cpus})")
    if missing:
        notices.add(
            "override-missing",
            f"{path} names {listing(missing, 4)}, which this machine does not have",
        )
    if contradicted:
        notices.add("override-conflict", f"{path} contradicts sysfs on {listing(contradicted, 2)}")
    return by_root | placed


def _cpus(override: Override, hardware: Hardware, path: str, notices: Notices) -> CpuSet:
    """Return the online CPUs that an entry names. Where its CPUs and nodes differ, nodes win."""
    nodes = [node for node in hardware.nodes if node.id in override.nodes]
    of_nodes = CpuSet().union(*(cpus_near(node, hardware.nodes) for node in nodes))
    stated = (override.cpus or CpuSet()) & hardware.online
    ids = ",".join(map(str, override.nodes))
    if override.cpus and of_nodes and not (stated and stated <= of_nodes):
        notices.add(
            "override-conflict",
            f"{path} contradicts sysfs: it gives node {ids} the CPUs {override.cpus}, "
            f"but that node has {of_nodes}, which are used",
        )
        return of_nodes
    if not stated and (override.cpus or len(nodes) < len(override.nodes)):
        what = f"CPUs {override.cpus}" if override.cpus else f"node {ids}"
        notices.add("override-missing", f"{path} names {what}, which this machine does not have")
    return stated or of_nodes
