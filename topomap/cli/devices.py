"""List every GPU and OpenCL device: its names, PCI address, NUMA node, nearby CPUs
and nearest NIC.

examples:
  topomap devices
  topomap devices --json --from machine.tar.gz --env CUDA_VISIBLE_DEVICES=4,5
"""

import argparse

from topomap.cli.common import Parser, add_machine_arguments, finish, load_machine
from topomap.placement.nics import match_nics
from topomap.views.documents import devices_document
from topomap.views.tables import devices_table

_NO_GPU = """\
No GPU found. To try topomap on an 8-GPU server, run this in its checkout:
  topomap devices --from fixtures/sysfs/built-nvidia-8gpu.tar.gz"""


def add_arguments(parser: Parser) -> None:
    add_machine_arguments(parser)


def main(args: argparse.Namespace) -> int:
    machine = load_machine(args)
    devices = machine.devices
    whole = [device for device in devices if device.pci and not device.parent]
    found = match_nics(machine, [[device] for device in whole], [device.cpus for device in whole])
    nearest = {device.pci: nic for device, nic in zip(whole, found, strict=True)}
    nics = [nearest.get(device.pci) for device in devices]
    if args.json:
        return finish(devices_document(machine, nics), machine.warnings)
    parts = [devices_table(devices, nics)] if devices else []
    if not any(device.kind == "gpu" for device in devices):
        parts.append(_NO_GPU)
    return finish("\n\n".join(parts), machine.warnings)
