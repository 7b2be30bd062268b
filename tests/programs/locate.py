"""Prints, for each OpenCL device, whether `locate` and its selector agree."""

import contextlib
import json
import os
import sys

import pyopencl

import topomap
import topomap.testing
from topomap.discovery.load import with_opencl
from topomap.probe.live import ask_child

built = topomap.testing.build(packages=4, gpus=4, vendor="amd", domain_per_gpu=True, opencl=False)
with topomap.testing.stand_in(built) if sys.argv[1] == "built" else contextlib.nullcontext():
    child = ask_child("opencl", os.environ, 60).data
    machine = with_opencl(topomap.load(), child)
    pairs = [
        (topomap.locate(device), machine.device(f"opencl{p}d{d}"))
        for p, platform in enumerate(pyopencl.get_platforms())
        for d, device in enumerate(platform.get_devices())
    ]
print(json.dumps([[a == b, a.kind, str(a.pci)] for a, b in pairs]))
