"""Starts workers that have some GPUs open, and prints what `pin --children` does to each.

Each worker has a loader with no GPU open. Arguments: topomap, this server's GPUs, each worker's.
"""

import json
import os
import subprocess
import sys


def start(gpus):
    opens = " ".join(f"{3 + int(n)}</dev/dri/renderD{128 + int(n)}" for n in gpus)
    script = f"sleep 60 & exec {opens}; echo $!; wait"
    process = subprocess.Popen(["sh", "-c", script], stdout=-1, start_new_session=True)
    return process.pid, int(process.stdout.readline())


topomap, own, *workers = sys.argv[1:]
workers = list(map(start, workers))
held = [open(f"/dev/dri/renderD{128 + int(n)}") for n in own]
try:
    words = topomap, "pin", str(os.getpid()), "--children", "--strict", "--json", "--no-opencl"
    result = subprocess.run(words, stdout=-1)
    document = json.loads(result.stdout)
    verdicts = {move["pid"]: move["after"]["verdict"] for move in document["moves"]}

    def state(pid):
        return verdicts[pid] + " " + "".join(map(str, sorted(os.sched_getaffinity(pid))))

    assert all(state(worker) == state(loader) for worker, loader in workers)
    states = [state(os.getpid()), *(state(worker) for worker, _ in workers)]
    print(json.dumps([states, result.returncode, [w["code"] for w in document["warnings"]]]))
finally:
    for worker, _ in workers:
        os.killpg(worker, 9)
