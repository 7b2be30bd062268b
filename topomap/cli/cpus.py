"""Print the CPUs near one or more devices, whether or not they are allowed.

A selector is gpu:N, cuda:N, hip:N, ze:N, opencl0d1, a PCI address, a UUID, a
kernel name such as eth0, or cpu:N, core:N, l3:N, numa:N or package:N. N may be
a range or "all", and numa:1.core:0 is the first core of node 1. A CPU list or
mask is a selector too. Selectors add up from left to right, but ~SELECTOR
removes its CPUs, and xSELECTOR keeps only its CPUs.

examples:
  taskset -c "$(topomap cpus cuda:0)" python train.py
  topomap cpus gpu:0 mlx5_0 --format mask
  topomap cpus numa:1 '~l3:all.core:0' --no-smt
"""

import argparse

from topomap.cli.common import add_machine_arguments, finish, load_machine
from topomap.cli.parser import Parser
from topomap.discovery.selectors.expressions import evaluate
from topomap.discovery.selectors.forms import selector_warnings
from topomap.discovery.warnings import warnings_so_far
from topomap.model.cpuset import CpuSet

_FORMATS = {
    "list": CpuSet.__str__,
    "mask": CpuSet.to_mask,
    "hwloc": CpuSet.to_hwloc,
    "taskset": CpuSet.to_taskset,
}


def add_arguments(parser: Parser) -> None:
    parser.add_argument("selectors", metavar="SELECTOR", nargs="+")
    parser.choice("--format", (*_FORMATS, "count", "nodes"), "default: list", default="list")
    parser.flag("--no-smt", "keep one thread of each core")
    add_machine_arguments(parser)


def main(args: argparse.Namespace) -> int:
    machine = load_machine(args)
    cpus, devices = evaluate(machine, args.selectors)
    if args.no_smt:
        cpus = machine.cpus_near(*args.selectors, smt=False)
    if args.format == "count":
        text = str(len(cpus))
    elif args.format == "nodes":
        text = ",".join(str(node.id) for node in machine.numa_nodes if node.cpus & cpus)
    else:
        text = _FORMATS[args.format](cpus)
    result = {"cpus": str(cpus), "formatted": text} if args.json else text
    return finish(result, warnings_so_far(machine), selector_warnings(machine, devices))
