"""Reports how children end, of which the first came from a fork server that a pin replaced."""

import multiprocessing
import sys

import topomap
from tests.programs.starts.pools import say


def child(status, go):
    go.recv()
    sys.exit(status)


def start(status):
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("forkserver").Process(target=child, args=(status, theirs))
    process.start()
    return process, ours


def end(process, pipe):
    pipe.send(None)
    process.join()
    return process.exitcode


if __name__ == "__main__":
    first = start(7)
    topomap.pin("gpu:1")
    say(end(*start(8)), end(*start(9)), end(*first), end(*start(0)))
