"""The start of each script of tests/binding's `run` fixture. It loads real NumPy and OpenMP."""

import contextlib
import ctypes
import json
import os
import sys
import threading
import time
import warnings

import numpy
import threadpoolctl

import topomap


def team():
    """The number of threads that an OpenMP parallel region gets."""
    return library.team()


def blas():
    return threadpoolctl.ThreadpoolController().select(user_api="blas").info()[0]["num_threads"]


def counts(_=None):
    return [blas(), team()]


def mask(thread=0):
    return sorted(os.sched_getaffinity(int(thread)))


def say(*values):
    print(json.dumps(values), flush=True)


def on_a_thread(function):
    (thread := threading.Thread(target=function)).start()
    thread.join()


def parked():
    """The masks of the threads that block SIGTERM, which are the parked ones and their leader."""
    found = []
    for thread in os.listdir("/proc/self/task"):
        with open(f"/proc/self/task/{thread}/status") as status:
            if int(status.read().partition("SigBlk:")[2].split()[0], 16) >> 14 & 1:
                found.append(mask(thread))
    return found


def settled():
    """Whether the parked threads are gone. Those that were released take a moment to end."""
    for _ in range(1000):
        with contextlib.suppress(OSError):
            if not parked():
                return True
        time.sleep(0.01)
    return False


def every_mask():
    """The CPUs that any thread of this process may use."""
    return sorted({cpu for thread in os.listdir("/proc/self/task") for cpu in mask(thread)})


def in_a_child():
    """What `every_mask` gives in a forked child that has started an OpenMP team."""
    read, write = os.pipe()
    if not os.fork():
        team()
        os.write(write, json.dumps(every_mask()).encode())
        os._exit(0)
    os.wait()
    return json.loads(os.read(read, 999))


library = ctypes.CDLL(os.environ["TEAM"])
