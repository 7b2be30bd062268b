"""The start of each script that pins single threads."""

import ctypes
import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import topomap
from topomap import pin, pinned


def cpus():
    return sorted(os.sched_getaffinity(0))


def held():
    return (now := topomap.current_placement()) and sorted(now.cpus)


def say(*values):
    print(json.dumps(values))


def together(function, *arguments):
    with ThreadPoolExecutor(len(arguments)) as pool:
        return list(pool.map(function, arguments))


def on_a_thread(function):
    return together(lambda _: function(), 0)[0]


both = threading.Barrier(2)
