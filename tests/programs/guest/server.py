"""Forks two workers that each select a GPU, touch memory, and print their CPUs and maps."""

import json
import mmap
import multiprocessing
import os

import torch


def worker(gpu):
    torch.cuda.set_device(gpu)
    data = mmap.mmap(-1, 16 << 20, mmap.MAP_PRIVATE, mmap.PROT_WRITE)  # so no other joins it
    data.write(b"x" * len(data))
    maps = open("/proc/self/numa_maps").read()
    print(json.dumps([gpu, sorted(os.sched_getaffinity(0)), maps]), flush=True)


for gpu in (1, 0):
    (process := multiprocessing.get_context("fork").Process(target=worker, args=[gpu])).start()
    process.join()
