"""Measure transfers and launches for each OpenCL device, from each NUMA node.

Where locality is unknown and one node is clearly fastest, it suggests an
override. Run it on an idle machine.

examples:
  topomap bench
  topomap bench gpu:0 --size 64 --rounds 9
"""

import argparse
import sys

from rich.console import Console
from rich.progress import Progress

from topomap.cli.common import add_machine_arguments, count, finish, load_machine
from topomap.cli.parser import Parser
from topomap.compute.bench import run_bench
from topomap.discovery.warnings import warnings_so_far
from topomap.views.bench import bench_document, bench_text


def add_arguments(parser: Parser) -> None:
    parser.add_argument(
        "selectors",
        metavar="SELECTOR",
        nargs="*",
        help="the devices to measure (default: every GPU)",
    )
    parser.add_argument(
        "--size", metavar="MIB", type=count, default=256, help="the size of each copy (default 256)"
    )
    parser.add_argument(
        "--rounds",
        metavar="N",
        type=count,
        default=5,
        help="how often to measure each device from each node (default 5)",
    )
    add_machine_arguments(parser, why_live_only="bench measures this machine")


def main(args: argparse.Namespace) -> int:
    machine = load_machine(args)
    size = args.size * 2**20  # in bytes
    on_terminal = sys.stderr.isatty()
    with Progress(
        console=Console(stderr=True), transient=True, disable=not on_terminal
    ) as progress:
        task = progress.add_task("measuring", total=None)

        def advance(done: int, total: int) -> None:
            progress.update(task, completed=done, total=total)

        results = run_bench(machine, args.selectors, size, args.rounds, advance)
    result = bench_document(results, size) if args.json else bench_text(results)
    return finish(result, warnings_so_far(machine))
