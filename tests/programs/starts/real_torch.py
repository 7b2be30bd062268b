"""The start of each script that counts the threads of real PyTorch."""

import json
import multiprocessing
import os
import re
import threading

import torch

import topomap


def counts():
    torch.ones(64, 64) @ torch.ones(64, 64)
    info = torch.__config__.parallel_info()
    return sorted({int(n) for n in re.findall(r"_(?:num|max)_threads\(\) : (\d+)", info)})


def on_a_thread():
    found = []
    (thread := threading.Thread(target=lambda: found.append(counts()))).start()
    thread.join()
    return found[0]
