"""Starts two workers that each select a GPU, and prints their CPUs and then its own.

The first argument is the start method. With a second one, the server selects a GPU too.
"""

import json
import multiprocessing
import os
import sys

import torch


def cpus():
    return sorted(os.sched_getaffinity(0))


def worker(gpu, results):
    torch.accelerator.set_device_index(gpu)
    loader = os.popen("awk '/^Cpus_allowed_list/ {print $2}' /proc/self/status").read()
    results.put([gpu, cpus(), int(loader), os.environ.get("OMP_NUM_THREADS")])


if __name__ == "__main__":
    context = multiprocessing.get_context(sys.argv[1])
    results = context.SimpleQueue()
    if sys.argv[2:]:
        torch.accelerator.set_device_index(1)
    for gpu in (1, 0):
        (process := context.Process(target=worker, args=(gpu, results))).start()
        process.join()
        assert process.exitcode == 0  # Otherwise its result would never come.
    print(json.dumps([results.get(), results.get(), cpus()]))
