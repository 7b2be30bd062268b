"""The entry point. Only the chosen command's module is imported."""

import gc
import importlib
import os
import sys
from collections.abc import Sequence

from topomap import __version__
from topomap.cli.common import Parser, UsageError, complain
from topomap.model.errors import TopomapError, quoted

SUMMARY = "Find the cores, memory and NIC near each GPU, and pin workers to them."
COMMANDS = {
    "devices": "every GPU: names, PCI address, NUMA node, nearby CPUs, nearest NIC",
    "show": "the whole machine, as a tree, a picture or a file for another tool",
    "matrix": "GPU-to-GPU and GPU-to-NIC paths",
    "cpus": "the CPUs near a device, for scripts",
    "plan": "who gets which cores, memory and NIC, and why",
    "run": "run a command near its GPU, alone or under any launcher",
    "trial": "whether pinning makes a command faster",
    "ps": "whether running processes are near their GPUs",
    "pin": "move a running process near its GPU",
    "doctor": "what is wrong with this machine",
    "diff": "which machines differ from the rest, and how",
    "info": "OpenCL platforms and devices",
    "bench": "measured transfer speed from each NUMA node",
    "record": "save this machine, to replay with --from",
    "watch": "follow GPUs, NICs and CPUs as they come and go",
}

_HELP = """\
usage: topomap COMMAND [OPTIONS]

{summary}

commands:
{commands}

options:
  -h, --help  show this help; after a command, that command's
  --version   show the version

examples:
  topomap devices
  topomap run --follow -- torchrun --nproc-per-node 8 train.py
  topomap run --per-gpu -- python train.py
  topomap ps"""


def main(arguments: Sequence[str] | None = None) -> int:
    name, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if reconfigure := getattr(sys.stdout, "reconfigure", None):
        reconfigure(errors="backslashreplace")
    failed = 125 if name == "run" else 2
    try:
        status = _dispatch(name, rest)
        if sys.stdout:
            sys.stdout.flush()
    except TopomapError as error:
        complain(str(error))
        return getattr(error, "status", failed) if name == "run" else failed
    except ModuleNotFoundError as error:  # after `pip install --no-deps`
        where = f" for {sys.executable}, without --user" * bool(sys.flags.isolated)
        package = str(error.name).partition(".")[0]
        complain(f"{name} needs the Python package {package}: install it{where}")
        return failed
    except KeyboardInterrupt:
        return 130
    except OSError as error:
        # Python flushes again as it exits, and would report the same failure.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        if isinstance(error, BrokenPipeError):
            return 141
        complain(str(error))
        return failed
    return status


def _dispatch(name: str, arguments: list[str]) -> int:
    if name in ("-h", "--help"):
        lines = (f"  {command:<10}{summary}" for command, summary in COMMANDS.items())
        print(_HELP.format(summary=SUMMARY, commands="\n".join(lines)))
        return 0
    if name == "--version":
        print(f"topomap {__version__}")
        return 0
    if name not in COMMANDS:
        hint = "options go after the command" if name.startswith("-") else "see topomap --help"
        raise UsageError(f"no command {quoted(name)}; {hint}")
    args = parser_of(name).parse_args(arguments)
    status: int = sys.modules[f"topomap.cli.{name}"].main(args)
    return status


def parser_of(name: str) -> Parser:
    if not (module := sys.modules.get(f"topomap.cli.{name}")):
        gc.disable()  # imports make no garbage, and looking for it costs `run` milliseconds
        module = importlib.import_module(f"topomap.cli.{name}")
        gc.freeze()
        gc.enable()
    parser = Parser(name, module.__doc__ or "")
    module.add_arguments(parser)
    return parser
