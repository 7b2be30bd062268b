"""The start of each script that asks `ps` and `pin` about itself."""

import contextlib
import ctypes
import json
import os
import subprocess
import sys

TOPOMAP = os.path.join(os.path.dirname(sys.executable), "topomap")


def open_gpus():
    for n in (128, 129):
        os.open(f"/dev/dri/renderD{n}", os.O_RDONLY)


def wipe_environment():  # as setproctitle does
    global environment
    environment = dict(os.environ)
    start, end = map(int, open("/proc/self/stat").read().rpartition(")")[2].split()[47:49])
    ctypes.memset(start, 0, end - start)


def ask(command, *words):
    words = TOPOMAP, command, str(os.getpid()), *words, "--json", "--no-opencl"
    env = {
        "PYTHONPATH": os.environ["PYTHONPATH"].split(":")[0]
    }  # the checkout, without the stand-ins
    return json.loads(subprocess.run(words, env=env, stdout=-1).stdout)


def judged():
    open_gpus()
    wipe_environment()
    (process,) = ask("ps")["processes"]
    return [process["devices"], process["verdict"], process["rank"]]


def state_files():
    return [n for n in range(99) if "memfd:topomap" in os.path.realpath(f"/proc/self/fd/{n}")]


def say(value):
    os.write(1, json.dumps(value).encode() + b"\n")
