"""Why OpenCL does not offer a GPU, and what else is wrong with its drivers."""

import os
from collections import Counter
from collections.abc import Iterator

from topomap.discovery.machine import Machine
from topomap.health.findings import Finding, cards_for, listed
from topomap.model.device import Device
from topomap.model.errors import listing, printable
from topomap.vendors import visibility
from topomap.vendors.base import Vendor


def check_opencl(machine: Machine) -> Iterator[Finding]:
    """Yield what is wrong with OpenCL's drivers, and then the GPUs that simply have none."""
    missing = _missing(machine)
    causes = [*_broken(machine), *_unloadable(machine, missing), *_unregistered(machine, missing)]
    yield from causes
    yield from _closed_files(machine)
    yield from _left_out(machine)
    yield from _duplicates(machine)
    explained = {card.address for finding in causes for card in finding.cards}
    yield from _no_driver(machine, [gpu for gpu in missing if gpu.pci not in explained])


def _missing(machine: Machine) -> list[Device]:
    """Return the GPUs that this process may use, and that no OpenCL driver offers."""
    answer = machine.drivers.opencl
    if not answer or answer.error or answer.env != visibility(machine.env):
        return []
    if machine.source.origin == "converted":  # Another tool's file need not list OpenCL's devices.
        return []
    if any(device.kind == "gpu" and not device.pci for device in machine.devices):
        return []  # A driver offers a GPU without saying which, so it may be any of them.
    offered = {device.pci for device in machine.devices if device.opencl}
    for device in machine.devices:
        for entry in device.opencl:
            offered.update(entry.candidates)
    vendors = machine.inventory.vendors
    hidden = {slot.address for vendor in vendors for slot in vendor.hidden_from_opencl}
    usable = (gpu for gpu in machine.gpus if gpu.visible and not gpu.withheld)
    return [gpu for gpu in usable if gpu.pci not in offered and gpu.pci not in hidden]


def _stem(library: str) -> str:
    """Return a library's name without ".so" and the version that follows it."""
    return library.partition(".so")[0]


def _driven_by(machine: Machine, library: str, gpus: list[Device]) -> list[Device]:
    """Return those of the GPUs whose OpenCL driver is this library."""
    driven = []
    for gpu in gpus:
        vendor = machine.inventory.vendor_of(gpu)
        stem = _stem(vendor.opencl_library or "") if vendor else ""
        if stem and os.path.basename(library).startswith(stem):
            driven.append(gpu)
    return driven


def _broken(machine: Machine) -> Iterator[Finding]:
    """Find out whether listing OpenCL's devices crashed, and which driver is to blame."""
    drivers = machine.drivers
    if not drivers.opencl or not drivers.opencl.crashed:
        return
    evidence = str(drivers.why_no_opencl)
    fix = "find the driver with clinfo, then repair it or remove its .icd file"
    if files := [printable(fault["file"]) for fault in drivers.icd_faults if fault["crashed"]]:
        evidence += f"; the driver of {listing(files)} also crashes when it is loaded alone"
        fix = "reinstall that driver, or remove what registers it"
    yield Finding(code="opencl-broken", severity="error", evidence=evidence, fix=fix)


def _unloadable(machine: Machine, missing: list[Device]) -> Iterator[Finding]:
    """Find registered drivers that cannot load, and the `missing` GPUs that each explains."""
    for fault in machine.drivers.icd_faults:
        if fault["crashed"]:
            continue
        cards = cards_for(_driven_by(machine, fault["library"], missing))
        evidence = printable(f"{fault['file']} names a library that cannot load: {fault['error']}")
        if cards:
            evidence += f"; so OpenCL lacks {listed(cards)}"
        yield Finding(
            code="opencl-unloadable",
            severity="warning" if cards else "info",
            evidence=evidence,
            fix="install that driver and what it needs, or correct or remove what names it",
            cards=cards,
        )


def _unregistered(machine: Machine, missing: list[Device]) -> Iterator[Finding]:
    """Find installed drivers without an .icd file, and the `missing` GPUs that each explains."""
    setup = machine.drivers.host_setup
    for library in setup.opencl_installed:
        stem = _stem(library)
        if any(name.startswith(stem) for name in setup.opencl_registered):
            continue
        by_variable = any(name.startswith(stem) for name in setup.opencl_named)
        vendors = machine.inventory.vendors
        is_needed = any(vendor.units and vendor.opencl_library == library for vendor in vendors)
        evidence = f"{library} is installed, but no .icd file registers it"
        if by_variable:
            evidence += "; only an OCL_ICD_ variable brings it in"
        yield Finding(
            code="opencl-unregistered",
            severity="warning" if is_needed and not by_variable else "info",
            evidence=evidence,
            fix=f"write the line {library} to a new .icd file in /etc/OpenCL/vendors",
            cards=() if by_variable else cards_for(_driven_by(machine, library, missing)),
        )


def _duplicates(machine: Machine) -> Iterator[Finding]:
    """Find platforms that are listed twice, or else libraries that are registered twice."""
    registered = Counter(machine.drivers.host_setup.opencl_registered)
    platforms = Counter(
        (platform.name, platform.version, tuple((d.name, str(d.bus)) for d in platform.devices))
        for platform in machine.drivers.platforms
        if platform.devices
    )
    repeats = [
        f"the platform '{name}' is listed {count} times"
        for (name, _, _), count in platforms.items()
        if count > 1
    ]
    if not repeats:
        repeats = [f"{name} is in {n} .icd files" for name, n in registered.items() if n > 1]
    for evidence in repeats:
        fix = "keep one .icd file or OCL_ICD_ variable for its library"
        yield Finding(code="opencl-duplicate", severity="warning", evidence=evidence, fix=fix)


def _closed_files(machine: Machine) -> Iterator[Finding]:
    """Find the GPUs' device files that this user may not open, with a finding for each group."""
    group_of = machine.drivers.host_setup.closed_files
    if not group_of:
        return
    by_group: dict[str, dict[str, list[Device]]] = {}  # Each group's files, with each file's GPUs.
    for gpu in machine.gpus:
        vendor = machine.inventory.vendor_of(gpu)
        if not vendor or not gpu.slot:
            continue
        unit_files = [unit.node for unit in vendor.units if unit.slot.address == gpu.pci]
        needed = {*vendor.common_files, vendor.device_file(gpu.slot), *unit_files}
        for file in group_of.keys() & needed:
            by_group.setdefault(group_of[file], {}).setdefault(f"/dev/{file}", []).append(gpu)
    for group, files in by_group.items():
        cards = cards_for(gpu for gpus in files.values() for gpu in gpus)
        evidence = f"this user may not open {listing(sorted(files), 4)}, which {listed(cards)} need"
        fix = f"join the group {group} (usermod -aG {group} $USER), and log in again"
        fix += "; give a container that group with --group-add"
        yield Finding(
            code="device-permission",
            severity="info",
            evidence=printable(evidence),
            fix=printable(fix),
            cards=cards,
        )


def _left_out(machine: Machine) -> Iterator[Finding]:
    """Find the GPUs that their vendor's compute driver has passed over."""
    for vendor in machine.inventory.vendors:
        for skipped in vendor.left_out():
            cards = cards_for(gpu for gpu in machine.gpus if gpu.pci == skipped.address)
            twins = (gpu for gpu in vendor.gpus if gpu.device_id == skipped.device_id)
            has_working_twin = any(vendor.is_driven(gpu.address) for gpu in twins)
            yield Finding(
                code="compute-skipped",
                severity="warning" if has_working_twin else "info",
                evidence=f"{vendor.name}'s compute driver has left out {listed(cards)}, "
                "most likely because the path to it lacks PCIe atomics, "
                "as a riser or a chipset's slot may",
                fix="look for 'kfd' in dmesg, "
                "and move the card to one of the processor's own slots",
                cards=cards,
            )


def _no_driver(machine: Machine, gpus: list[Device]) -> Iterator[Finding]:
    """Say which package to install for each of these GPUs, which OpenCL does not offer."""
    by_package: dict[str, list[Device]] = {}
    for gpu in gpus:
        vendor = machine.inventory.vendor_of(gpu) or Vendor
        by_package.setdefault(vendor.opencl_package, []).append(gpu)
    for package, its_gpus in by_package.items():
        cards = cards_for(its_gpus)
        yield Finding(
            code="opencl-missing",
            severity="info",
            evidence=f"no OpenCL driver offers {listed(cards)}",
            fix=f"for OpenCL, install {package}",
            cards=cards,
        )
