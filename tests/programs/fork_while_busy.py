"""Forks children that call pin(), while another thread imports and uses topomap."""

import json
import os
import signal
import threading
import time
import warnings

import topomap


def use_topomap():
    while True:
        machine = topomap.load(opencl=False)
        topomap.plan(machine)
        with topomap.pinned("core:0", thread=True):
            _ = machine.pci


warnings.simplefilter("ignore")
threading.Thread(target=use_topomap, daemon=True).start()
statuses = []
for _ in range(2):  # The first children meet the thread's imports, and the rest its work.
    children = []
    for _child in range(10):
        time.sleep(0.005)
        if not (pid := os.fork()):
            signal.alarm(30)
            os._exit(0 if topomap.pin("core:0").applied else 1)
        children.append(pid)
    statuses += [os.waitpid(pid, 0)[1] for pid in children]
print(json.dumps(statuses), flush=True)
os._exit(0)
