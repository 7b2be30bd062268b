"""Show the whole machine: as a tree, as a picture, or as a file for another tool.

examples:
  topomap show
  topomap show --format svg > machine.svg
  topomap show --format gres --from example
"""

import argparse

from topomap.cli.common import add_machine_arguments, finish, load_machine
from topomap.cli.parser import Parser
from topomap.discovery.machine import Machine
from topomap.exports import EXPORTS, export, exports_of
from topomap.views.documents import machine_document


def add_arguments(parser: Parser) -> None:
    formats = ("tree", "json", "svg", *exports_of("show"))
    parser.choice("--format", formats, "default: tree", default="tree")
    parser.flag("--all", "add dies, clusters, L2s, memory sizes, and every PCI device and bridge")
    add_machine_arguments(parser)


def main(args: argparse.Namespace) -> int:
    machine = load_machine(args)
    form = "json" if args.json else args.format
    if form in EXPORTS:
        text, warnings = export(form, machine)
        return finish(text, warnings, machine.warnings)
    return finish(_view(machine, form, args.all), machine.warnings)


def _view(machine: Machine, form: str, everything: bool) -> str | dict[str, object]:
    """Return the machine as a JSON document, an SVG picture or a tree. `everything` is --all."""
    if form == "json":
        return machine_document(machine)
    if form == "svg":
        from topomap.views.svg.picture import svg  # a large feature

        return svg(machine)
    from topomap.views.terminal_tree import tree_text  # It imports rich.

    return tree_text(machine, everything)
