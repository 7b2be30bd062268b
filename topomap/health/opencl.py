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
    causes = [*_broken(machine), *_unloadable(machine), *_unregistered(machine)]
    yield from causes
    yield from _closed_files(machine)
    yield from _left_out(machine)
    yield from _duplicates(machine)
    explained = {card.address for finding in causes for card in finding.cards}
    yield from _no_driver(machine, [gpu for gpu in _missing(machine) if gpu.pci not in explained])


def _missing(machine: Machine) -> list[Device]:
    """Return the GPUs that this process may use, and that no OpenCL driver offers."""
    asked = machine.drivers.opencl
    if not asked or asked.error or asked.env != visibility(machine.env):
        return []
    if machine.source.origin == "converted":  # Another tool's file need not list OpenCL's devices.
        return []
    if any(device.kind == "gpu" and not device.pci for device in machine.devices):
        return []  # A driver offers a GPU without saying which, so it may be any of them.
    offered = {device.pci for device in machine.devices if device.opencl}
    offered |= {a for device in machine.devices for e in device.opencl for a in e.candidates}
    hidden = {slot.address for v in machine.inventory.vendors for slot in v.hidden_from_opencl}
    usable = (gpu for gpu in machine.gpus if gpu.visible and not gpu.withheld)
    return [gpu for gpu in usable if gpu.pci not in offered | hidden]


def _missing_for(machine: Machine, library: str) -> list[Device]:
    """Return those of the missing GPUs that this library is the driver of."""

    def is_its(vendor: Vendor | None) -> bool:
        stem = vendor and vendor.opencl_library and vendor.opencl_library.partition(".so")[0]
        return bool(stem and os.path.basename(library).startswith(stem))

    return [gpu for gpu in _missing(machine) if is_its(machine.inventory.vendor_of(gpu))]


def _broken(machine: Machine) -> Iterator[Finding]:
    drivers = machine.drivers
    if not drivers.opencl or not drivers.opencl.crashed:
        return
    evidence = str(drivers.why_no_opencl)
    fix = "find the driver with clinfo, then repair it or remove its .icd file"
    if files := [printable(fault["file"]) for fault in drivers.icd_faults if fault["crashed"]]:
        evidence += f"; the driver of {listing(files)} does so on its own"
        fix = "reinstall that driver, or remove what registers it"
    yield Finding("opencl-broken", "error", evidence, fix)


def _unloadable(machine: Machine) -> Iterator[Finding]:
    for fault in machine.drivers.icd_faults:
        if fault["crashed"]:
            continue
        cards = cards_for(_missing_for(machine, fault["library"]))
        evidence = printable(f"{fault['file']} names a library that cannot load: {fault['error']}")
        fix = "install that driver and what it needs, or correct or remove what names it"
        if cards:
            evidence += f"; so OpenCL lacks {listed(cards)}"
        yield Finding("opencl-unloadable", "warning" if cards else "info", evidence, fix, cards)


def _unregistered(machine: Machine) -> Iterator[Finding]:
    setup = machine.drivers.host_setup
    for library in setup.opencl_installed:
        stem = library.partition(".so")[0]
        if any(name.startswith(stem) for name in setup.opencl_registered):
            continue
        by_variable = any(name.startswith(stem) for name in setup.opencl_named)
        needed = any(v.units and v.opencl_library == library for v in machine.inventory.vendors)
        yield Finding(
            "opencl-unregistered",
            "warning" if needed and not by_variable else "info",
            f"{library} is installed, but no .icd file registers it"
            + ("; only an OCL_ICD_ variable brings it in" if by_variable else ""),
            f"write the line {library} to a new .icd file in /etc/OpenCL/vendors",
            () if by_variable else cards_for(_missing_for(machine, library)),
        )


def _duplicates(machine: Machine) -> Iterator[Finding]:
    drivers, setup = machine.drivers, machine.drivers.host_setup
    platforms = Counter(
        (platform.name, platform.version, tuple((d.name, str(d.bus)) for d in platform.devices))
        for platform in drivers.platforms
        if platform.devices
    )
    twice = [
        f"the platform '{name}' is listed {n} times"
        for (name, _, _), n in platforms.items()
        if n > 1
    ]
    repeats = Counter(setup.opencl_registered).items()
    for evidence in twice or [f"{name} is in {n} .icd files" for name, n in repeats if n > 1]:
        fix = "keep one .icd file or OCL_ICD_ variable for its library"
        yield Finding("opencl-duplicate", "warning", evidence, fix)


def _closed_files(machine: Machine) -> Iterator[Finding]:
    by_group: dict[str, dict[str, list[Device]]] = {}
    closed = machine.drivers.host_setup.closed_files
    for gpu in machine.gpus if closed else ():
        if (vendor := machine.inventory.vendor_of(gpu)) and gpu.slot:
            own = [unit.node for unit in vendor.units if unit.slot.address == gpu.pci]
            for file in closed.keys() & {*vendor.common_files, vendor.device_file(gpu.slot), *own}:
                by_group.setdefault(closed[file], {}).setdefault(f"/dev/{file}", []).append(gpu)
    for group, files in by_group.items():
        cards = cards_for(gpu for gpus in files.values() for gpu in gpus)
        evidence = f"this user may not open {listing(sorted(files), 4)}, which {listed(cards)} need"
        fix = f"join the group {group} (usermod -aG {group} $USER), and log in again"
        fix += "; give a container that group with --group-add"
        yield Finding("device-permission", "info", printable(evidence), printable(fix), cards)


def _left_out(machine: Machine) -> Iterator[Finding]:
    for vendor in machine.inventory.vendors:
        for skipped in vendor.left_out():
            cards = cards_for(gpu for gpu in machine.gpus if gpu.pci == skipped.address)
            twins = (gpu for gpu in vendor.gpus if gpu.device_id == skipped.device_id)
            has_working_twin = any(vendor.is_driven(gpu.address) for gpu in twins)
            yield Finding(
                "compute-skipped",
                "warning" if has_working_twin else "info",
                f"{vendor.name}'s compute driver has left out {listed(cards)}, most likely because "
                "the path to it lacks PCIe atomics, as a riser or a chipset's slot may",
                "look for 'kfd' in dmesg, and move the card to one of the processor's own slots",
                cards,
            )


def _no_driver(machine: Machine, gpus: list[Device]) -> Iterator[Finding]:
    by_package: dict[str, list[Device]] = {}
    for gpu in gpus:
        vendor = machine.inventory.vendor_of(gpu) or Vendor
        by_package.setdefault(vendor.opencl_package, []).append(gpu)
    for package, own in by_package.items():
        cards = cards_for(own)
        evidence = f"no OpenCL driver offers {listed(cards)}"
        yield Finding("opencl-missing", "info", evidence, f"for OpenCL, install {package}", cards)
