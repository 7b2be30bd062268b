"""The entry point. Only the chosen command's module is imported."""

import gc
import importlib
import os
import sys
from collections.abc import Sequence
from types import ModuleType

from topomap import __version__
from topomap.cli.parser import Parser, UsageError, complain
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
  topomap run --per-gpu -- ./simulate
  topomap ps"""


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command line, by default this process's, and return its exit status."""
    if arguments is None:
        arguments = sys.argv[1:]
    name, *rest = arguments or ["--help"]
    if hasattr(sys.stdout, "reconfigure"):  # A name that the terminal cannot show is no error.
        sys.stdout.reconfigure(errors="backslashreplace")
    # `run` passes its command's status on, so its own failures have a rare one, as with `env`.
    failure = 125 if name == "run" else 2
    try:
        status = _dispatch(name, rest)
        if sys.stdout:
            sys.stdout.flush()
    except TopomapError as error:
        complain(str(error))
        if name == "run":  # A command that cannot be started has a status of its own.
            return getattr(error, "status", failure)
        return failure
    except ModuleNotFoundError as error:  # This can happen after `pip install --no-deps`.
        complain(_missing_package(name, error))
        return failure
    except KeyboardInterrupt:
        return 130  # 128 + SIGINT
    except OSError as error:
        # Python flushes stdout again as it exits, and would report the same failure.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        if isinstance(error, BrokenPipeError):
            return 141  # 128 + SIGPIPE
        complain(str(error))
        return failure
    return status


def _missing_package(command: str, error: ModuleNotFoundError) -> str:
    """Return the message that says which package a command lacks."""
    package = str(error.name).partition(".")[0]
    message = f"{command} needs the Python package {package}: install it"
    if sys.flags.isolated:  # The one-file build runs under -I, which ignores the user's packages.
        message += f" for {sys.executable}, without --user"
    return message


def _dispatch(name: str, arguments: list[str]) -> int:
    """Run the command `name`, or print the help or the version. Return the exit status."""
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
    status: int = _module_of(name).main(args)
    return status


def parser_of(name: str) -> Parser:
    """Return the parser of a command's options."""
    module = _module_of(name)
    parser = Parser(name, module.__doc__ or "")
    module.add_arguments(parser)
    return parser


def _module_of(name: str) -> ModuleType:
    """Import and return a command's module."""
    # Imports make no garbage, and looking for it meanwhile would take a tenth of `run`'s time.
    gc.disable()
    try:
        return importlib.import_module(f"topomap.cli.{name}")
    finally:
        # These two calls mark all objects as old, so that the next collection passes over them.
        gc.freeze()
        gc.unfreeze()
        gc.enable()
