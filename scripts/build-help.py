#!/usr/bin/env python3
"""Writes completion for bash and zsh, and man pages, from topomap's parsers.

usage: .venv/bin/python scripts/build-help.py PREFIX

They go below PREFIX/share, where the shells and man look for those of PREFIX/bin.
"""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path

import shtab
from argparse_manpage.manpage import Manpage

from topomap import __version__
from topomap.cli.main import COMMANDS, SUMMARY, parser_of
from topomap.placement.options import OPTIONS


def command_parser(name: str) -> argparse.ArgumentParser:
    parser = parser_of(name)
    for action in parser._actions:
        if action.metavar in ("FILE", "PATH"):
            action.complete = shtab.FILE
        elif action.nargs == argparse.REMAINDER:  # shtab passes over an argument without help.
            action.help, action.complete = "the command", {"zsh": "_normal"}
        elif action.dest in OPTIONS and (value := OPTIONS[action.dest].value) and value.words:
            action.choices = value.words
    return parser


def whole_parser() -> argparse.ArgumentParser:
    """topomap itself makes only the chosen command's parser."""
    whole = argparse.ArgumentParser("topomap", description=SUMMARY)
    whole.add_argument("--version", action="store_true", help="show the version")
    commands = whole.add_subparsers(metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary, parents=[command_parser(name)], add_help=False)
    return whole


def page(parser: argparse.ArgumentParser, summary: str) -> str:
    data = {"project_name": "topomap", "version": __version__, "description": summary}
    parser.prog = parser.prog.replace(" ", "-")
    parser.usage = parser.usage or parser.format_usage().removeprefix("usage: ").replace(
        "topomap-", "topomap "
    )
    return str(Manpage(parser, format="single-commands-section", _data=data))


def files() -> Iterator[tuple[str, str]]:
    # Where it has nothing to offer, as for a command's arguments, bash goes on to file names.
    bash = shtab.complete(whole_parser(), "bash").replace("complete -o", "complete -o default -o")
    yield "bash-completion/completions/topomap", bash
    yield "zsh/site-functions/_topomap", shtab.complete(whole_parser(), "zsh")
    yield "man/man1/topomap.1", page(whole_parser(), SUMMARY)
    for name, summary in COMMANDS.items():
        yield f"man/man1/topomap-{name}.1", page(command_parser(name), summary)


if __name__ == "__main__":
    if len(sys.argv) != 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    for name, text in files():
        path = Path(sys.argv[1], "share", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
