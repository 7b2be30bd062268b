"""Starts a worker on each GPU, and prints what `ps` says before and after `pin --children`."""

import json
import os
import subprocess
import sys


def worker(gpu):
    script = f"exec 3</dev/dri/renderD{128 + gpu}; sleep 60 & echo; wait"
    process = subprocess.Popen(["sh", "-c", script], stdout=-1, start_new_session=True)
    process.stdout.readline()
    return process


def topomap(*words):
    return subprocess.run([sys.argv[1], *map(str, words), "--no-opencl"], stdout=-1, text=True)


workers = [worker(1), worker(0)]
held = [open(f"/dev/dri/renderD{128 + gpu}") for gpu in (0, 1)]
try:
    before = topomap("ps", "--check").returncode
    topomap("pin", os.getpid(), "--children").check_returncode()
    masks = [sorted(os.sched_getaffinity(pid)) for pid in (0, *(w.pid for w in workers))]
    after = topomap("ps", "--check", "--json")
    print(json.dumps([before, masks, after.returncode, len(json.loads(after.stdout)["processes"])]))
finally:
    for process in workers:
        os.killpg(process.pid, 9)
