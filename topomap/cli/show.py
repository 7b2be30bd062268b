"""Show the whole machine: as a tree, as a picture, or as a file for another tool.

examples:
  topomap show
  topomap show --format svg > machine.svg
  topomap show --format gres --from node.xml
"""

import argparse

from topomap.cli.common import Parser, add_machine_arguments, finish, load_machine
from topomap.model.machine import Machine
from topomap.views.documents import machine_document


def add_arguments(parser: Parser) -> None:
    formats = ("tree", "json", "svg", "graphml", "hwloc-xml", "nccl-xml", "gres")
    parser.choice("--format", formats, "default: tree", "tree")
    parser.flag("--all", "put every PCI device and bridge in the tree")
    add_machine_arguments(parser)


def main(args: argparse.Namespace) -> int:
    machine = load_machine(args)
    as_json = args.json or args.format == "json"
    result = machine_document(machine) if as_json else _render(machine, args.format, args.all)
    return finish(result, machine.warnings)


def _render(machine: Machine, form: str, everything: bool) -> str:
    if form == "svg":
        from topomap.views.svg import svg

        return svg(machine)
    if form == "graphml":
        from topomap.views.graphml import graphml

        return graphml(machine)
    if form == "hwloc-xml":
        from topomap.formats.hwloc_write import hwloc_xml

        return hwloc_xml(machine)
    if form == "nccl-xml":
        from topomap.formats.nccl_write import nccl_xml

        return nccl_xml(machine)
    if form == "gres":
        from topomap.placement.exports import gres_conf

        return gres_conf(machine)
    from topomap.views.tree import tree_text

    return tree_text(machine, everything)
