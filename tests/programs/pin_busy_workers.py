"""Starts workers that each have a GPU open and a loader, and pins the only one, or else all."""

import json
import os
import subprocess
import sys

topomap, jobs, words = json.loads(sys.argv[1])


def start(gpu, job):
    code = f"""import os, subprocess, threading, time
print(subprocess.Popen(["sleep", "600"]).pid, end="")
gpu = open("/dev/dri/renderD{128 + gpu}")
{job}"""
    process = subprocess.Popen([sys.executable, "-uc", code], stdout=-1, start_new_session=True)
    return process.pid, int(process.stdout.readline())


workers = [start(gpu, job) for gpu, job in enumerate(jobs)]
try:
    pid = workers[0][0] if len(jobs) == 1 else os.getpid()
    command = [topomap, "pin", str(pid), "--strict", "--no-opencl", *words]
    result = subprocess.run(command, capture_output=True, text=True)
    masks = [[sorted(os.sched_getaffinity(pid)) for pid in pids] for pids in workers]
    print(json.dumps([masks, result.returncode, result.stdout, result.stderr]))
finally:
    for worker, _ in workers:
        os.killpg(worker, 9)
