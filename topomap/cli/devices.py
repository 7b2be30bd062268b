"""List every GPU and OpenCL device: its names, PCI address, NUMA node, nearby CPUs
and NICs.

examples:
  topomap devices
  topomap devices --near numa:1
  topomap devices --json --from example --env CUDA_VISIBLE_DEVICES=4,5
"""

import argparse
from collections.abc import Sequence

from topomap.cli.common import add_machine_arguments, finish, load_machine
from topomap.cli.parser import Parser
from topomap.decision.nics import network_of
from topomap.discovery.holders import claims
from topomap.discovery.machine import Machine
from topomap.discovery.selectors.expressions import evaluate
from topomap.discovery.selectors.forms import selector_warnings
from topomap.model.errors import Notices, listing
from topomap.views.documents import devices_document
from topomap.views.tables import devices_table

_NO_GPU = """\
No GPU found. To try topomap on a built server with 8 GPUs, run:
  topomap devices --from example"""


def add_arguments(parser: Parser) -> None:
    parser.add_argument(
        "--near", metavar="SELECTOR", action="append", help="only those near these CPUs or devices"
    )
    add_machine_arguments(parser)


def main(args: argparse.Namespace) -> int:
    machine = load_machine(args)
    devices = machine.devices_near(*args.near) if args.near else machine.devices
    warnings = Notices(machine.warnings)
    if args.near:
        warnings.extend(_near_warnings(machine, args.near))
    network = network_of(machine)
    nics = [
        network.choice((device.pci,), device.cpus).names if device.pci else () for device in devices
    ]
    holders = claims(machine)
    if args.json:
        return finish(devices_document(devices, nics, holders), warnings)

    platform_names = {
        device.selector: platform.name
        for platform in machine.drivers.platforms
        for device in platform.devices
    }
    paragraphs = []
    if devices:
        paragraphs.append(devices_table(devices, nics, platform_names))
    claimed = [
        f"{device.name} is {holders[device.pci]}"
        for device in devices
        if device.pci and not device.parent and device.pci in holders
    ]
    if claimed:
        paragraphs.append("\n".join(claimed))
    if not any(device.kind == "gpu" for device in devices):
        paragraphs.append("No GPU is near that." if machine.gpus else _NO_GPU)
    return finish("\n\n".join(paragraphs), warnings)


def _near_warnings(machine: Machine, near: Sequence[str]) -> Notices:
    """Return the warnings about the selectors of --near, and the devices that it cannot judge."""
    _, named = evaluate(machine, near)
    warnings = Notices(selector_warnings(machine, named))
    if unknown := [device.name for device in machine.devices if device.locality == "unknown"]:
        message = f"some devices are left out, since their locality is unknown: {listing(unknown)}"
        warnings.add("locality-unknown", message)
    if offline := [device.name for device in machine.devices if not device.cpus]:
        warnings.add(
            "no-near-cpus",
            f"some devices are left out, since all their CPUs are offline: {listing(offline)}",
        )
    return warnings
