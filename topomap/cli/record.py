"""Save a machine as one .tar.gz, which --from replays and hwloc reads unpacked.

It holds no host name, serial number or kernel command line. UUIDs, names made
from MAC addresses and cgroup paths are replaced.

examples:
  topomap record machine.tar.gz
  topomap record example.tar.gz --from example
  ssh node17 topomap record - > node17.tar.gz
"""

import argparse
import os
import sys

from topomap.cli.common import add_machine_arguments, finish, load_machine, warn
from topomap.cli.parser import Parser, UsageError
from topomap.discovery.recording import record, recording
from topomap.model.errors import printable
from topomap.views.text import counted


def add_arguments(parser: Parser) -> None:
    parser.add_argument("file", metavar="FILE", help="the .tar.gz to write, or - for stdout")
    add_machine_arguments(parser)


def main(args: argparse.Namespace) -> int:
    machine = load_machine(args)
    if args.file == "-":
        if args.json or not sys.stdout or sys.stdout.isatty():
            raise UsageError(
                "with - as FILE, the archive goes to stdout: redirect that, and leave out --json"
            )
        sys.stdout.buffer.write(recording(machine))
        warn(machine.warnings)
        return 0
    if args.source and os.path.exists(args.file) and os.path.samefile(args.file, args.source):
        raise UsageError(f"{args.file} is also the source, and would lose what is not recorded")
    record(args.file, machine)
    cpus = counted(len(machine.cpus), "CPU")
    gpus = counted(len(machine.gpus), "GPU")
    text = printable(f"Recorded {cpus} and {gpus} in {args.file}")
    return finish({"file": args.file} if args.json else text, machine.warnings)
