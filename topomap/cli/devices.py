"""List every GPU and OpenCL device: its names, PCI address, NUMA node, nearby CPUs
and NICs.

examples:
  topomap devices
  topomap devices --near numa:1
  topomap devices --json --from machine.tar.gz --env CUDA_VISIBLE_DEVICES=4,5
"""

import argparse

from topomap.cli.common import Parser, add_machine_arguments, finish, load_machine
from topomap.decision.plan import network_of
from topomap.discovery.holders import claims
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
        warnings.extend(selector_warnings(machine, evaluate(machine, args.near)[1]))
        if lost := [d.name for d in machine.devices if d.locality == "unknown"]:
            message = f"left out, since not known to be near: {listing(lost)}"
            warnings.add("locality-unknown", message)
        if offline := [d.name for d in machine.devices if not d.cpus]:
            warnings.add("no-near-cpus", f"left out, since near no online CPU: {listing(offline)}")
    network = network_of(machine)
    nics = [network.choice((d.pci,), d.cpus).names if d.pci else () for d in devices]
    holders = claims(machine)
    if args.json:
        return finish(devices_document(devices, nics, holders), warnings)
    platforms = {d.selector: p.name for p in machine.drivers.platforms for d in p.devices}
    parts = [devices_table(devices, nics, platforms)] if devices else []
    whole = (d for d in devices if d.pci and not d.parent)
    if held := [f"{d.name} is {holders[d.pci]}" for d in whole if d.pci in holders]:
        parts.append("\n".join(held))
    if not any(device.kind == "gpu" for device in devices):
        parts.append("No GPU is near that." if machine.gpus else _NO_GPU)
    return finish("\n\n".join(parts), warnings)
