"""Reports what a fork server's children get before, within and after a block."""

import multiprocessing
import os

import topomap
from tests.programs.starts.pools import blas, mask, say


def report(_=None):
    return mask(), blas(), os.getppid()


def child():
    with multiprocessing.get_context("forkserver").Pool(1) as pool:
        return pool.apply(report)


if __name__ == "__main__":
    multiprocessing.set_forkserver_preload(["numpy"])
    before = child()
    with topomap.pinned("gpu:1"):
        pass
    same_server = child() == before
    with topomap.pinned("gpu:1"):
        within = child()
    say(before[:2], same_server, within[:2], child()[:2])
