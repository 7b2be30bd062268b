"""The start of each script that the `run` fixture runs. It loads real NumPy and OpenMP."""

import ctypes
import json
import os
import sys  # noqa: F401
import threading
import warnings  # noqa: F401

import numpy  # noqa: F401
import threadpoolctl

import topomap  # noqa: F401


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


library = ctypes.CDLL(os.environ["TEAM"])
