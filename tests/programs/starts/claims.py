"""The start of each script that claims GPUs."""

import json
import os
import subprocess
import sys
import time
import warnings

import topomap

TOPOMAP = os.path.join(os.path.dirname(sys.executable), "topomap")


def start(*words, command=("sh", "-c", "echo $ROCR_VISIBLE_DEVICES; read x")):
    run = [TOPOMAP, "run", "--pick", *words, "--", *command]
    return subprocess.Popen(run, stdin=-1, stdout=-1, stderr=-1, text=True)


def holders(field="pid"):
    listed = subprocess.check_output([TOPOMAP, "devices", "--json", "--no-opencl"])
    return [d["held_by"] and d["held_by"][field] for d in json.loads(listed)["devices"]]
