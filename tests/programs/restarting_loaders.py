"""Runs loaders on one CPU, which start anew for each epoch.

Arguments: thread or process, a loader's pause, the rest between epochs, and how many loaders.
"""

import hashlib
import multiprocessing
import os
import sys
import threading
import time

kind, pause, count, epoch = sys.argv[1], float(sys.argv[2]), int(sys.argv[4]), 0.4
Loader = threading.Thread if kind == "thread" else multiprocessing.get_context("fork").Process


def load(end, data=bytes(1 << 18)):
    while time.monotonic() < end:
        hashlib.sha256(data)  # It releases the GIL.
        if pause:
            time.sleep(pause)


os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
while True:
    loaders = [Loader(target=load, args=[time.monotonic() + epoch]) for _ in range(count)]
    for loader in loaders:
        loader.start()
    print(flush=True)
    for loader in loaders:
        loader.join()
    time.sleep(float(sys.argv[3]))
