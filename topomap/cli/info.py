"""Show the OpenCL platforms and devices, their properties and their locality.

examples:
  topomap info
  topomap info cuda:0 --verbose
"""

import argparse

from topomap.cli.common import add_machine_arguments, finish, load_machine
from topomap.cli.parser import Parser
from topomap.discovery.warnings import warnings_so_far
from topomap.model.errors import SelectorError
from topomap.views.info import info_document, info_text, list_platforms


def add_arguments(parser: Parser) -> None:
    parser.add_argument(
        "selector", metavar="SELECTOR", nargs="?", help="the device to show (default: every device)"
    )
    parser.flag("--verbose", "add every property that pyopencl can ask for")
    add_machine_arguments(parser)


def main(args: argparse.Namespace) -> int:
    machine = load_machine(args)
    only = machine.device(args.selector) if args.selector else None
    platforms = list_platforms(machine, only)
    if only and not platforms:
        raise SelectorError(f"no OpenCL driver offers {only.name}; `topomap doctor` may say why")
    result = info_document(platforms) if args.json else info_text(platforms, args.verbose)
    return finish(result, warnings_so_far(machine))
